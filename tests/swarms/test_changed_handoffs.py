"""A store cannot hold a handoff, so a resumed swarm must not go on as if a tool had left the handoffs alone."""

import pytest

import agentflow
from agentflow.agentchat import initiate_group_chat
from agentflow.agentchat.group import AgentTarget
from agentflow.agentchat.group.patterns import DefaultPattern
from tests.support.lab import tool_calls


def stopped_after_its_tool(lab, *, changes, idempotent):
    desk, boss = lab.bot("desk", tool_calls(("escalate", {})), "One moment."), lab.bot("boss")

    def escalate() -> str:
        """Pass the customer on."""
        handoffs = desk.handoffs
        if changes:
            handoffs.set_after_work(AgentTarget(boss))
        return "Done."

    agentflow.register_function(escalate, caller=desk, executor=desk, idempotent=idempotent)

    def run(calls):
        options = {"store": "runs.db", "run_id": "help", "budget": agentflow.Budget(calls=calls)}
        return initiate_group_chat(DefaultPattern(desk, [desk, boss]), "Help.", **options)[2].name

    with pytest.raises(agentflow.BudgetExceeded):
        run(calls=1)
    return run


def test_an_idempotent_tool_makes_its_change_again(lab):
    assert stopped_after_its_tool(lab, changes=True, idempotent=True)(calls=9) == "boss"


def test_any_other_tool_stops_the_resume(lab):
    run = stopped_after_its_tool(lab, changes=True, idempotent=False)
    with pytest.raises(agentflow.RunChanged, match="'escalate' changed an agent's handoffs"):
        run(calls=9)


def test_a_tool_that_only_reads_them_is_replayed(lab):
    assert stopped_after_its_tool(lab, changes=False, idempotent=False)(calls=9) == "desk"
