"""Stored runs in each state, for the store's tests and for the programs that they start."""

import asyncio
import io
import json
import sqlite3
from contextlib import aclosing, asynccontextmanager, closing, redirect_stdout, suppress

from agentflow import Agent, ConversableAgent, ModelError, ModelReply, Runtime, Usage, a_initiate_chats
from agentflow.__main__ import main
from tests.support.lab import entry, eventually

TOKENS_PER_DOLLAR = 10_000


class Meter:
    """A model whose calls each reserve and cost a dollar. Past its script, it says "ok".

    A step of the script is text, a message, a `ModelReply`, an error to raise, or an async function of the request.
    """

    def __init__(self, *script, then="ok"):
        self.script, self.then, self.requests = list(script), then, []

    def __deepcopy__(self, memo):
        return self

    async def complete(self, request):
        self.requests.append(request)
        step = self.script.pop(0) if self.script else self.then
        if callable(step):
            step = await step(request)
        if isinstance(step, Exception):
            raise step
        return step if isinstance(step, ModelReply) else costing(1, step)

    def agent(self, name="bot", functions=(), **config):
        own = {"model": "m", "model_client": self, "price": [0, 0.1], "max_tokens": TOKENS_PER_DOLLAR, "max_retries": 0}
        return ConversableAgent(name, llm_config=own | config, human_input_mode="NEVER", functions=list(functions))

    def chat(self, message="hi", **keys):
        return entry(plain("user"), self.agent(), message, **keys)


class Gate:
    """A step of a script that waits until the test opens it."""

    def __init__(self):
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def __call__(self, request):
        self.reached.set()
        await self.open.wait()
        return "ok"


def costing(usd, said="ok"):
    message = said if isinstance(said, dict) else {"content": said}
    return ModelReply(message, Usage("", 10, round(usd * TOKENS_PER_DOLLAR)))


def refusal():
    return ModelError("Refused.", status=400)


def cut_off():
    return ModelError("Nobody knows whether this was billed.")


def plain(name, **options):
    return ConversableAgent(name, **{"llm_config": False, "human_input_mode": "NEVER"} | options)


def saying(first="hi", *rest, **keys):
    """A chat of just these messages, with no model."""

    async def say_the_rest(recipient, messages, sender, config):
        for text in rest:
            await recipient.a_send(text, sender, request_reply=False, silent=True)
        return True, None

    bot = plain("bot")
    bot.register_reply(Agent, say_the_rest)
    return entry(plain("user"), bot, lambda *_: first, **keys)


def asking(message="Ship it?", **keys):
    return entry(plain("user"), plain("boss", human_input_mode="ALWAYS"), message, **keys)


async def run(store, *queue, run_id="r", **options):
    return await a_initiate_chats(list(queue), store=store, run_id=run_id, **options)


async def finished(store, run_id="r", *said, **options):
    return await run(store, saying(*said), run_id=run_id, **options)


async def paid(store, run_id="r", usd=1, **options):
    return await run(store, Meter(costing(usd)).chat(), run_id=run_id, **options)


async def failed(store, run_id="r", **options):
    with suppress(ModelError):
        await run(store, Meter(refusal()).chat(), run_id=run_id, **options)


async def crashed(store, run_id="r", flow="f", **options):
    """Its runtime leaves it in the middle of a model call."""
    gate = Gate()
    async with Runtime({flow: [Meter(gate).chat()]}, store, drain_timeout=0) as runtime:
        await runtime.start(flow, run_id=run_id, **options)
        await gate.reached.wait()


@asynccontextmanager
async def at_work(store, run_id="r", **options):
    """The run is in a model call until the block ends."""
    gate = Gate()
    task = asyncio.create_task(run(store, Meter(gate).chat(), run_id=run_id, **options))
    task.add_done_callback(lambda _: gate.reached.set())
    try:
        await gate.reached.wait()
        yield
    finally:
        gate.open.set()
        await task


@asynccontextmanager
async def handle(store, run_id="r", scope=None):
    async with Runtime({}, store) as runtime:
        yield await runtime.get(run_id, scope=scope)


async def events(store, run_id="r", scope=None):
    """Those that are stored now."""
    found, last = [], (await store.load(run_id, scope=scope)).last_seq
    async with handle(store, run_id, scope) as stored, aclosing(stored.events()) as stream:
        while len(found) < last:
            event = await anext(stream)
            if event.type != "token":
                found.append(event)
    return found


async def types(store, run_id="r", scope=None):
    return [event.type for event in await events(store, run_id, scope)]


async def texts(store, run_id="r", scope=None):
    chats = (await store.load(run_id, scope=scope)).chats.values()
    return [event.message["content"] for chat in chats for event in chat.messages]


async def until_status(store, status, run_id="r", scope=None):
    async def has_it():
        return (run_id, scope) in [(found.run_id, found.scope) for found in await store.runs(status=status)]

    await eventually(has_it)


async def copy(source, target):
    """How many runs `agentflow copy` copied, or its error."""
    with redirect_stdout(io.StringIO()) as out:
        await asyncio.to_thread(main, ["copy", str(source), str(target), "--json"])
    outcome = json.loads(out.getvalue())
    return outcome.get("copied", outcome.get("error"))


async def line_from(child):
    return (await asyncio.to_thread(child.stdout.readline)).strip() or child.stderr.read()


async def output_of(child):
    out, errors = await asyncio.to_thread(child.communicate, timeout=60)
    assert (child.returncode, errors) == (0, "")
    return out.strip()


def sql(where, statement):
    """Run plain SQL, as another program would."""
    if str(where).startswith("postgres"):
        import psycopg

        with psycopg.connect(where, autocommit=True, options="-c search_path=agentflow") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(where, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def tables(where):
    if str(where).startswith("postgres"):
        return [name for (name,) in sql(where, "SELECT tablename FROM pg_tables WHERE schemaname = 'agentflow'")]
    return [name for (name,) in sql(where, "SELECT name FROM sqlite_master WHERE type = 'table'")]
