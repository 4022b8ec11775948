import asyncio
import threading
from pathlib import Path

import anyio
import pytest

from agentflow import ConversableAgent
from agentflow.coding import CodeResult, LocalCommandLineCodeExecutor, MarkdownCodeExtractor
from tests.support.clock import skip_ahead

pytestmark = pytest.mark.anyio


def runner(config):
    return ConversableAgent("runner", code_execution_config=config, human_input_mode="NEVER")


def code_found(config, messages):
    found, agent = [], runner(config)
    agent.execute_code_blocks = lambda blocks: found.extend(code for _, code in blocks) or (0, "")
    agent.generate_code_execution_reply(messages)
    return found


async def run(config, *blocks):
    return await asyncio.to_thread(runner(config).execute_code_blocks, blocks)


def said(code, role="user"):
    return {"role": role, "content": f"```sh\n{code}\n```" if code else "words"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (True, "dict or False"),
        ({"executor": "nowhere"}, "commandline-local"),
        ({"executor": LocalCommandLineCodeExecutor}, "an object with"),
        ({"executor": "commandline-local", "work_dir": "w"}, "work_dir"),
        ({"executor": "commandline-local", "commandline-local": {"timeout": 0}}, "at least 1"),
        ({"last_n_messages": -1}, "last_n_messages"),
        ({"last_n_messages": "all"}, "last_n_messages"),
    ],
)
def test_bad_configs(config, cause):
    with pytest.raises(ValueError, match=cause):
        code_found(config, [])


@pytest.mark.parametrize("config", [{}, {"executor": "commandline-local"}])
@pytest.mark.parametrize(
    ("last_n", "messages", "found"),
    [
        ("auto", [said("a"), said("b"), said("")], ["b"]),
        ("auto", [said("a"), said("", "assistant"), said("")], []),
        ("auto", [said("a"), said("", "tool")], []),
        ("auto", [], []),
        (0, [said("a")], []),
        (1, [said("a"), said("")], []),
        (float("inf"), [said("a"), {"content": None}, said("")], ["a"]),
    ],
)
def test_which_messages_are_searched(config, last_n, messages, found):
    assert code_found(config | {"last_n_messages": last_n}, messages) == found


async def test_output_is_stdout_on_success_and_stderr_on_failure(place):
    blocks = [("", "print(1)"), ("sh", "echo 2; echo e >&2"), ("bash", "echo 3; echo f >&2; exit 4"), ("py", "1")]
    assert await run(place, *blocks) == (4, "\n1\n\n2\n\nf\n")
    assert await run(place, ("rust", "x")) == (1, "\nunknown language rust")
    assert list(Path("work").iterdir()) == []


async def test_tracebacks_do_not_show_the_folder(place):
    assert 'File "", line 1' in (await run(place, ("python", "1/0")))[1]
    assert 'File "a/b.py", line 2' in (await run(place, ("python", "# filename: a/b.py\n1/0")))[1]
    assert Path("work/a/b.py").read_text() == "# filename: a/b.py\n1/0"


@pytest.mark.parametrize("name", ["../x.py", "{outside}/x.py", "folder_link/x.py", "file_link", ".", "a\0b"])
@pytest.mark.parametrize("with_executor", [False, True])
async def test_a_file_name_cannot_leave_the_folder(tmp_path, name, with_executor):
    Path("work").mkdir()
    Path("work/folder_link").symlink_to(tmp_path)
    Path("work/file_link").symlink_to(tmp_path / "x.py")
    config = {"use_docker": False, "work_dir": "work"}
    if with_executor:
        config = {"executor": LocalCommandLineCodeExecutor(work_dir="work")}
    exit_code, output = await run(config, ("python", f"# filename: {name.format(outside=tmp_path)}\nprint(1)"))
    assert (exit_code, output.strip()) == (1, "Filename is not in the workspace")
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


async def test_awkward_file_names(place):
    assert await run(place, ("python", "# filename: -V\nprint(1)")) == (0, "\n1\n")
    Path("work/taken").mkdir()
    assert await run(place, ("python", "# filename: taken\n")) == (1, "\nCannot save taken: Is a directory")
    assert sorted(path.name for path in Path("work").iterdir()) == ["-V", "taken"]


@pytest.mark.parametrize("config", [{"use_docker": False}, {"executor": "commandline-local"}])
async def test_chats_that_choose_one_file_name_run_their_own_code(config):
    outputs = {}

    async def chat(number):
        outputs[number] = int((await run(config, ("python", f"# filename: main.py\nprint({number})")))[1])

    async with anyio.create_task_group() as group:
        for number in range(5):
            group.start_soon(chat, number)
    assert outputs == {number: number for number in range(5)}


async def test_an_override_of_run_code_gets_the_config():
    calls = []

    async def run_code(code, **options):
        calls.append((code, options))
        return 0, "ran", None

    agent = runner({"timeout": 5, "last_n_messages": 2})
    agent.run_code = run_code
    assert agent.execute_code_blocks([("py", "1"), ("sh", "2")]) == (0, "\nran\nran")
    assert calls == [("1", {"lang": "python", "filename": None, "timeout": 5}), ("2", {"lang": "sh", "timeout": 5})]


async def test_a_plain_executor_runs_off_the_loop():
    class Own:
        code_extractor = MarkdownCodeExtractor()

        def execute_code_blocks(self, code_blocks):
            return CodeResult(exit_code=threading.get_ident() == loop_thread, output=code_blocks[0].code)

        def restart(self):
            pass

    loop_thread = threading.get_ident()
    assert await run({"executor": Own()}, ("sql", "select 1")) == (0, "select 1")


@pytest.mark.parametrize("config", [{}, {"use_docker": None}, {"use_docker": ""}, {"use_docker": []}])
async def test_without_isolation_nothing_runs(config, broken_sandbox, docker, tmp_path):
    docker.stop_engine()
    agent = runner(config)
    assert docker.calls() == []
    with pytest.raises(RuntimeError, match=r"(?s)no user namespaces.*Docker is not running.*'use_docker': False"):
        agent.execute_code_blocks([("sh", f"touch {tmp_path}/ran")])
    assert not Path("ran").exists()


async def test_the_variable_can_choose_the_host(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOGEN_USE_DOCKER", "False")
    await run({}, ("sh", f"touch {tmp_path}/ran"))
    assert Path("ran").exists()
    monkeypatch.setenv("AUTOGEN_USE_DOCKER", "perhaps")
    with pytest.raises(ValueError, match="perhaps"):
        runner({})


@pytest.mark.parametrize("config", [{"use_docker": False}, {"executor": "commandline-local"}])
async def test_a_data_block_does_not_stop_the_code(config):
    exit_code, output = await run(config, ("json", "{}"), ("sh", "echo 1"), ("", "It prints one"), ("sh", "echo 2"))
    assert (exit_code, output.split()) == (0, ["1", "2"])
    assert await run(config, ("json", "{}")) == (1, "\nunknown language json")


@pytest.mark.parametrize("name", [None, "commandline-local", "commandline-sandbox"])
async def test_output_from_before_a_timeout_is_kept(monkeypatch, sandbox, name):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    skip_ahead(monkeypatch, 30, once=Path("ready").exists)
    options = {"work_dir": ".", "timeout": 30}
    config = {"executor": name, name: options} if name else options
    _, output = await run(
        config, ("python", "import time; print('begun'); time.sleep(0.05); open('ready', 'w'); time.sleep(60)")
    )
    assert output.split() == ["begun", "Timeout"]
