import json

import agentflow
from tests.support.python import run_python


def test_a_flow_is_planned_run_and_shown(lab, tmp_path):
    (tmp_path / "f.py").write_text(f"""
import agentflow
bot = agentflow.AssistantAgent("bot", llm_config={lab.config("bot", "ok", "ok")!r})
@agentflow.flow
def count(times: int):
    return [bot.ask(str(n), chat_id=f"q{{n}}").summary for n in range(times)]
""")

    def cli(*words):
        return run_python("-m", "agentflow", *words).stdout

    assert "times" in cli("plan", str(tmp_path / "f.py"))
    assert json.loads(cli("run", str(tmp_path / "f.py"), "--input", "times=2", "--run-id", "r")) == ["ok", "ok"]
    shown = json.loads(cli("show", "r", "--json"))
    assert (shown["value"], [chat["chat_id"] for chat in shown["chats"]]) == (["ok", "ok"], ["q0", "q1"])
    assert "q1" in cli("cost", "r") and "Value:\n  [" in cli("show", "r")
    assert "Step 2\n  q1 (user to bot)  <- q0" in cli("plan", "--run", "r")


def test_plan_marks_an_entry_whose_chats_are_made_at_run_time(cli, tmp_path):
    (tmp_path / "q.py").write_text("""
import agentflow
a, b = (agentflow.ConversableAgent(name, llm_config=False, human_input_mode="NEVER") for name in "ab")
chat = {"sender": a, "recipient": b, "message": "hi", "max_turns": 1}
each = {"chat_id": "read", "prerequisites": ["plan"], "for_each": lambda done: [1, 2], "message": "{item}"}
queue = [chat | {"chat_id": "plan"}, chat | each]
""")
    assert "read (a to b)  <- plan  (one chat for each item)" in cli("plan", str(tmp_path / "q.py")).out
    assert "warning" not in cli("run", str(tmp_path / "q.py"), "--run-id", "r").err
    assert "read/1" in cli("show", "r").out
    steps = {chat["chat_id"]: chat["step"] for chat in cli("plan", "--run", "r", "--json").json["chats"]}
    assert steps == {"plan": 1, "read": 3, "read/0": 2, "read/1": 2}
    assert "either" in cli("plan", code=2).err


def test_show_names_the_flow_that_a_program_ran(cli):
    @agentflow.flow
    def digest() -> int:
        return 1

    digest.run(store="runs.db", run_id="r")
    assert "flow digest" in " ".join(cli("show", "r", "--store", "runs.db").out.split())
