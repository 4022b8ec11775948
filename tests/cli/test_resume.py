import os
import shlex
from pathlib import Path

import pytest

import agentflow
from tests.support.lab import entry, tool_calls

CRASHING = """
    def pay(amount: int) -> str:
        is_first = not os.path.exists("paid")
        with open("paid", "a") as file:
            file.write("x")
        if is_first:
            os._exit(9)
        return "paid again"
    agentflow.register_function(pay, caller=bot, executor=user, description="Pays.")
    queue = [chat(1, max_turns=2)]
"""


def test_a_run_resumes_from_anywhere_with_its_inputs_and_a_larger_budget(cli, lab, tmp_path):
    cli.write()
    where = ["--scope", "my team", "--store", str(tmp_path / "s.db")]
    caps = ["--budget-calls", "1", "--budget-usd", "50", "--max-concurrency", "1"]
    advice = cli("run", "flow.py", "--run-id", "r", "--input", "topic=x", *where, *caps, code=3).err.splitlines()[-1]
    assert shlex.split(advice)[3:8] == ["agentflow", "resume", "r", "--scope=my team", "--store"]
    cli("resume", "r", *where, code=3)
    os.mkdir("elsewhere")
    done = cli("resume", "r", *where, "--budget-calls", "3", "--json", cwd="elsewhere").json
    assert (done["status"], done["chats"][0]["summary"], lab.calls) == ("done", "bot(about x)", 3)
    assert (done["options"]["budget"]["usd"], done["options"]["max_concurrency"]) == (50, 1)


@pytest.mark.parametrize(
    ("flag", "suffix", "summary", "runs"),
    [("--result", "=by hand", "by hand", "x"), ("--retry", "", "paid again", "xx")],
)
def test_a_tool_in_doubt_is_listed_and_settled(cli, lab, flag, suffix, summary, runs):
    lab.config("bot", tool_calls(("pay", {"amount": 5})))
    cli.write(CRASHING)
    cli("run", "flow.py", "--run-id", "r", code=9)
    stuck = cli("resume", "r", "--json", code=4)
    call_id = stuck.json["in_doubt"][0]["call_id"]
    assert f'{call_id}  in chat 1: pay {{"amount": 5}}' in stuck.err
    assert call_id in cli("resume", "r", flag, f"wrong{suffix}", code=7).err
    assert cli("resume", "r", flag, call_id + suffix, "--json").json["chats"][0]["summary"] == f"bot({summary})"
    assert Path("paid").read_text() == runs


def test_a_file_that_moved(cli):
    cli.write("other = [chat(9)]; mine = [chat(1)]")
    cli("run", "flow.py:mine", "--run-id", "r", "--budget-calls", "0", code=3)
    os.rename("flow.py", "moved.py")
    assert "--source" in cli("resume", "r", code=2).err
    done = cli("resume", "r", "--source", "moved.py", "--budget-calls", "1", "--json").json
    assert done["source"].endswith("moved.py:mine")


def test_a_programs_run_says_how_it_resumes(cli, lab):
    agentflow.initiate_chats([entry(lab.plain("user"), lab.bot("bot"))], store="s.db", run_id="r")
    assert "run that program again with run_id='r'" in cli("resume", "r", "--store", "s.db", code=2).err


def pasted(line):
    words = shlex.split(line)
    return words[words.index("agentflow") + 1 :]


@pytest.mark.parametrize("name", ["-r", "--json", "two words"])
def test_the_commands_that_it_suggests_work_for_any_id_scope_and_store(cli, lab, name):
    lab.config("bot", tool_calls(("pay", {"amount": 5})))
    cli.write(CRASHING)
    where = [f"--scope={name}", f"--store={name}.db"]
    over_budget = cli("run", "flow.py", f"--run-id={name}", *where, "--budget-calls", "0", code=3)
    cli(*pasted(over_budget.err.splitlines()[-1].replace("MORE", "9")), code=9)
    give, retry = cli("show", *where, "--", name).out.splitlines()[-2:]
    assert "bot(TEXT)" in cli(*pasted(give)).out
    assert "no call" in cli(*pasted(retry), code=7).err
