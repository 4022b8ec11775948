import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

import agentflow
from examples import advice
from examples import local_model as launcher
from tests.support.lab import contents
from tests.support.local_model import local_model  # noqa: F401
from tests.support.programs import free_port
from tests.support.python import run_python

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parents[1] / "examples"
CHATS = ["benefit", "risk", "first_step", "draft", "answer"]


def python(*arguments, **variables):
    return run_python(*arguments, env=os.environ | variables)


async def stored_results(run_id=None):
    async with agentflow.Store(".agentflow/runs.db") as store:
        [run] = await store.runs()
        assert run_id in (None, run.run_id)
        return (await store.load(run.run_id)).results


async def test_runs_on_the_provider_in_the_environment_and_stores_the_history(lab):
    lab.config("gpt-4o", "note", "note", "note", "draft", "criticism", "rewrite", "Yes.\x1b[2J")
    done = python(EXAMPLES / "quickstart.py", "Why {not}?", OPENAI_BASE_URL=lab.url, OPENAI_MODEL="gpt-4o")
    assert done.returncode == 0, done.stderr
    assert "\nWhy {not}?\nYes." in done.stdout
    assert "\x1b" not in done.stdout
    results = await stored_results(re.search(r"agentflow show (\S+)", done.stdout)[1])
    assert list(results) == CHATS
    brief, *exchange = contents(results["draft"])
    assert (brief.endswith("note\nnote\nnote"), exchange) == (True, ["draft", "criticism", "rewrite"])
    assert "rewrite" in contents(results["answer"])[0]


async def test_the_command_line_runs_the_same_queue(lab):
    command = ["-m", "agentflow", "run", EXAMPLES / "advice.py"]
    done = python(*command, "--input", "question=Piano?", OPENAI_BASE_URL=lab.url)
    assert done.returncode == 0, done.stderr
    assert "Piano?" in (await stored_results())["answer"].summary


def test_a_refusal_is_a_message_without_a_traceback_or_the_key(lab):
    lab.config("gpt-5.4-mini", lambda request: 401)
    done = python(EXAMPLES / "quickstart.py", OPENAI_BASE_URL=lab.url, OPENAI_API_KEY="sk-very-secret")
    assert (done.returncode, "401" in done.stderr) == (1, True)
    assert not re.search("Traceback|very-secret", done.stdout + done.stderr)


def test_the_script_installs_what_the_local_model_needs():
    block = (EXAMPLES / "quickstart.py").read_text(encoding="utf-8").split("# ///")[1].removeprefix(" script")
    dependencies = tomllib.loads(re.sub(r"(?m)^#", "", block))["dependencies"]
    assert dependencies == ["agentflow-chats", *(EXAMPLES / "local_model" / "requirements.txt").read_text().split()]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(launcher.LocalModelError, match=r"xllamacpp.*pip install -r"):
        launcher.prepared(launcher.DEFAULT_MODEL)


@pytest.mark.real_model
@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_a_failed_download_says_what_to_do(tmp_path):
    pytest.importorskip("xllamacpp")
    elsewhere = {"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = python(EXAMPLES / "quickstart.py", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}", **elsewhere)
    assert done.returncode == 1
    assert re.search(r"(?s)error: Could not download.*set OPENAI_API_KEY", done.stderr)


@pytest.mark.real_model
@pytest.mark.timeout(900)
async def test_a_real_model_answers_the_queue(local_model):  # noqa: F811
    model = {"model": "small", "base_url": local_model, "api_key": "none", "price": [0, 0], "max_tokens": 24}
    queue = [chat | {"silent": True} for chat in advice.queue({}, model)]
    Path(".agentflow").mkdir()
    # The server batches requests that happen to overlap, and a batch can change the words.
    results = await agentflow.a_initiate_chats(queue, store=".agentflow/runs.db", max_concurrency=1)
    assert [(chat_id, result.status) for chat_id, result in results.items()] == [(name, "done") for name in CHATS]
    assert all(results[name].summary in contents(results["draft"])[0] for name in advice.ANGLES)
    assert re.search("cycl|driv|bik", results["draft"].summary.lower())
    assert all(result.cost["usage_excluding_cached_inference"].keys() - {"total_cost"} for result in results.values())
    assert [contents(result) for result in (await stored_results()).values()] == list(map(contents, results.values()))
