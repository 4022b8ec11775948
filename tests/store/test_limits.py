"""Rate limits that processes share."""

import uuid

import pytest

from agentflow import ConversableAgent, a_initiate_chats
from tests.store.runs import at_work, line_from, sql
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

KEY = "sk-never-in-the-store"


def config_of(lab):
    return {"config_list": [lab.config("bot") | {"api_key": KEY + uuid.uuid4().hex, "requests_per_minute": 1}]}


def queue_on(lab, config):
    return [entry(lab.plain("user"), ConversableAgent("bot", llm_config=config), max_turns=1)]


async def test_a_process_alone_keeps_its_limits_to_itself(lab, where):
    await a_initiate_chats(queue_on(lab, config_of(lab)), store=where)
    assert sql(where, "SELECT * FROM rate_limits") == []


async def test_a_call_waits_for_what_another_process_has_used(lab, where, store, program):
    config = config_of(lab)
    unlimited = lab.config("other") | {"requests_per_minute": 10**6}
    other = program(
        where,
        f"""
        async with at_work(store, "other"):
            print("ready")
            input()
            # Its next poll finds the other process, and then it shares each limit that it uses.
            while len(sql({where!r}, "SELECT * FROM rate_limits")) < 2:
                await plain("bot", llm_config={unlimited!r}).a_ask("hi", store=store)
                await asyncio.sleep(0.02)
            try:
                await run(store, entry(plain("user"), plain("bot", llm_config={config!r}), timeout=0.3))
            except ChatTimeout:
                print("held back")
        """,
    )
    assert await line_from(other) == "ready"
    await a_initiate_chats(queue_on(lab, config), store=store)
    async with at_work(store, "own"):
        print(file=other.stdin, flush=True)
        assert (await line_from(other), len(lab.requests["bot"])) == ("held back", 1)
    assert KEY not in str(sql(where, "SELECT * FROM rate_limits"))
