"""The store's own records, for the few tests that need an order of writes which no program can bring about."""

import asyncio
from contextlib import asynccontextmanager

from agentflow import Question, Usage
from agentflow._store import claim_run, control
from agentflow._values.budget import Quote
from agentflow._values.events import MessageSent, RunResumed, RunStarted
from agentflow._values.records import Charge, Effect, PlannedChat, RunSpec

ONE_DOLLAR = Quote(10, 5, lambda prompt, completion: 1.0)


def spec(run_id="r", scope=None, chats=(1,), **more):
    return RunSpec(run_id, scope, "graph", [PlannedChat(chat, (), "user", "bot") for chat in chats], **more)


def said(text, chat=1, **more):
    return MessageSent(chat_id=chat, sender="user", recipient="bot", message={"content": text, **more})


def effect(key="k", state="done", value=None, chat=1):
    return Effect(chat, key, "/lane", 1, "tool", "order", {"name": "ab12"}, state, '{"item": "ink"}', value)


def charge(charge_id, kind="paid", usd=1.0, chat=1, agent="bot", model="m"):
    return Charge(charge_id, chat, agent, kind, Usage(model, 10, 5, usd))


def question(question_id="q", chat=1, **more):
    return Question(id=question_id, chat_id=chat, prompt="Ship it?", **more)


@asynccontextmanager
async def running(store, *args, status="done", **more):
    log = await claim_run(store, spec(*args, **more))
    try:
        yield log
    finally:
        await log.release(status)


async def finished(store, run_id="r", *records, **more):
    async with running(store, run_id, **more) as log:
        log.post(*records)


async def texts(store, run_id="r", scope=None):
    events = await control.events(store, run_id, scope, limit=10**6)
    return [event.message["content"] for event in events if event.type == "message"]


async def types(store, run_id="r", scope=None):
    return [event.type for event in await control.events(store, run_id, scope)]


async def until_status(store, status, run_id="r"):
    async with asyncio.timeout(30):
        while await control.status(store, run_id, None) != status:
            await asyncio.sleep(0.02)


async def begin_on(store, engine, run):
    """Begin a queued run, and leave its chats for that engine's workers to claim."""
    log = await claim_run(store, run, unattended=True, engine=engine)
    await log.begin(run)
    log.post(RunResumed() if log.last_seq else RunStarted(chats=len(run.chats)))
    await log.release(None)
