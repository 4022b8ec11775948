import pytest

from tests.support.local_model import local_model  # noqa: F401
from tests.support.python import ROOT

COMMAND = ("run", str(ROOT / "examples/research.py"), "--input", "topic=ocean tides", "--budget-usd", "0.50")


def test_the_research_example_plans_fans_out_revises_and_reports(cli, lab):
    reviews = '{"advice": "Be exact.", "is_good": false}', '{"advice": "", "is_good": true}'
    plan, title = '{"questions": ["a", "b"]}', "Tides."
    lab.config("gpt-5.4-mini", plan, "note", "note", "draft", reviews[0], "better", reviews[1], title)
    assert cli(*COMMAND, env={"OPENAI_BASE_URL": lab.url}).out == "Tides.\n\nbetter\n"
    assert lab.calls == 8


@pytest.mark.timeout(900)
def test_the_research_example_runs_on_the_local_model(cli, local_model):  # noqa: F811
    child = cli.start(*COMMAND, "--run-id", "r", env={"OPENAI_BASE_URL": local_model})
    report, errors = child.communicate(timeout=800)
    assert child.returncode == 0 and "tide" in report.lower(), errors
    chats = cli("show", "r", "--json").json["chats"]
    assert {chat["recipient"] for chat in chats} >= {"planner", "reader", "writer", "critic"}
    assert {chat["status"] for chat in chats} == {"done"}
