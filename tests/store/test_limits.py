"""Rate limits that processes share."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import ConversableAgent, a_initiate_chats
from agentflow._models import rate_limit
from agentflow._store import limits
from tests.store.runs import line_from, sql
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

KEY = "sk-never-in-the-store"


def config_of(lab):
    return {"config_list": [lab.config("bot") | {"api_key": KEY, "requests_per_minute": 1}]}


def queue_on(lab, config):
    return [entry(lab.plain("user"), ConversableAgent("bot", llm_config=config), max_turns=1)]


async def test_a_process_alone_keeps_its_limits_to_itself(lab, where):
    await a_initiate_chats(queue_on(lab, config_of(lab)), store=where)
    assert sql(where, "SELECT * FROM rate_limits") == []


async def test_a_call_waits_for_what_another_process_has_used(lab, where, store, program, monkeypatch):
    config = config_of(lab)
    other = program(
        where,
        f"""
        import agentflow
        from tests.store.samples import running
        async with running(store, "other") as log:
            print("ready")
            input()
            while not log.is_shared:  # Its next poll finds the other process.
                await asyncio.sleep(0.01)
            bot = agentflow.ConversableAgent("bot", llm_config={config!r})
            user = agentflow.ConversableAgent("user", llm_config=False, human_input_mode="NEVER")
            from agentflow._store import limits
            take_turns = limits.take_turns
            limits.take_turns = lambda *args: (turns := take_turns(*args), print(turns[0], round(turns[1] / 60)))[0]
            chat = dict(sender=user, recipient=bot, message="hi", max_turns=1, silent=True)
            await agentflow.a_initiate_chats([chat], store=store)
        """,
    )
    assert await line_from(other) == "ready"
    monkeypatch.setattr(rate_limit, "_gates", {})
    await a_initiate_chats(queue_on(lab, config), store=store)
    other.stdin.write("go\n")
    other.stdin.flush()
    assert (await line_from(other), lab.calls) == ("[] 1", 1)
    [row] = sql(where, "SELECT * FROM rate_limits")
    assert KEY not in str(row)


class OneRow:
    now, saved = 1000.0, None

    def lock(self, *names):
        pass

    execute = lock

    def row(self, *_):
        return self.saved

    def insert(self, table, rows, conflict):
        self.saved = rows[0][1:]


@given(st.lists(st.tuples(st.floats(0, 0.6), st.lists(st.floats(0.05, 2), min_size=3, max_size=9)), min_size=1))
def test_turns_keep_their_distance_and_no_minute_has_more_than_its_tokens(asks):
    tx, calls = OneRow(), []
    for pause, costs in asks * (400 // len(asks)):
        tx.now += pause
        delays, _ = limits.take_turns(tx, "limit", [(0.1, cost) for cost in costs], 0)
        calls += [(tx.now + delay, cost) for delay, cost in zip(delays, costs, strict=False)]
    assert all(later - earlier > 0.0999 for (earlier, _), (later, _) in pairwise(calls))
    for start, _ in calls[::20]:
        minute = [cost for moment, cost in calls if start <= moment < start + 60]
        assert sum(minute[:-1]) <= 60


def test_tokens_that_were_not_used_are_given_back():
    tx = OneRow()
    assert limits.take_turns(tx, "limit", [(0, 30), (0, 30)], 0)[0] == [0]
    assert limits.take_turns(tx, "limit", [(0, 30)], -29)[0] == [0]
