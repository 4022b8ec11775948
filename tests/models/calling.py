"""Model calls with any messages and options, made in a chat whose middleware puts them in."""

import re
import uuid

import httpx
import pytest

from agentflow import Budget, BudgetExceeded, ConversableAgent, OpenAIWrapper, Store, a_initiate_chats
from tests.models.vendors import Raw, Said, Vendor
from tests.support.lab import entry

HI = [{"role": "user", "content": "hi"}]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}
AT_ONCE = {"Retry-After-Ms": "1"}
RUN_OPTIONS = ("on_event", "budget", "store", "scope")
ENTRY_KEYS = ("output_type", "max_turns", "cache")


class Watcher:
    """An `on_event`. With one, a call streams unless it is told not to."""

    def __init__(self):
        self.tokens, self.delays, self.costs = [], [], []

    async def __call__(self, event):
        if event.type == "token":
            self.tokens.append(event.text)
        elif event.type == "cost":
            self.costs.append(event)
        elif event.type == "retry":
            self.delays.append(event.delay)
            self.tokens.clear()


async def replies(config, messages=HI, *, before_next=lambda call: None, **options):
    """Each `ModelReply` of a chat that starts with `messages`. Its user answers `add` with 3, and text with "hi".

    Options that belong to neither the run nor its entry go to each call. `before_next` may edit the later calls.
    """

    async def put_in(call, proceed):
        if call.kind != "model":
            return await proceed(call)
        call.messages = [*messages, *call.messages[2:]]
        call.options |= options
        if made:
            before_next(call)
        made.append(await proceed(call))
        return made[-1]

    made = []
    run = {name: options.pop(name) for name in RUN_OPTIONS if name in options}
    keys = {name: options.pop(name) for name in ENTRY_KEYS if name in options}
    await a_initiate_chats([entry(*pair(config), **keys)], middleware=[put_in], **run)
    return made


def pair(config):
    async def add(**numbers):
        return 3

    user = ConversableAgent("user", human_input_mode="NEVER", default_auto_reply="hi", function_map={"add": add})
    return user, ConversableAgent("bot", llm_config=as_llm_config(config), human_input_mode="NEVER")


def as_llm_config(config):
    return {"config_list": config} if isinstance(config, list) else config


async def ask(config, messages=HI, **options):
    return (await replies(config, messages, **options))[0]


async def ask_twice(config, messages=HI, **options):
    return await replies(config, messages, max_turns=2, **options)


async def create(config, messages=HI, **options):
    """One call outside any chat."""
    return await OpenAIWrapper(**as_llm_config(config)).a_create(messages=messages, **options)


def refuse(request):
    raise LookupError(request)


async def request_for(config, messages=HI, **options):
    """What would be sent. A mock stands in for the network, so nothing reaches the config's address."""
    with pytest.raises(LookupError) as caught:
        await create({"price": [0, 0], "http_client": httpx.MockTransport(refuse)} | config, messages, **options)
    [request] = caught.value.args
    return request


async def reserved(config, messages=HI, unit="tokens"):
    """The most that the call could take, as a budget with no room for it says."""
    with pytest.raises(BudgetExceeded) as caught:
        await ask(config, messages, budget=Budget(**{unit: 0}))
    return float(re.search(r"could take (\S+)\. ", str(caught.value))[1])


async def attempts(path="runs.db"):
    """How each request of the latest stored run was billed."""
    async with Store(path) as store:
        [run] = await store.runs(limit=1)
        return [request.status for request in await store.requests(run.run_id)]


async def reasoning_of(name):
    """The keys in which a message carries a model's reasoning to its next call. That reasoning is signed FOREIGN."""
    carried = {}
    with Vendor(name, Said(calls=[("add", {})]), model="elsewhere") as vendor:
        vendor.sign = lambda: "FOREIGN"
        vendor.signatures.add("FOREIGN")
        await ask_twice(vendor.config(), tools=[ADD], before_next=lambda call: carried.update(call.messages[1]))
    keys = {key: value for key, value in carried.items() if "FOREIGN" in str(value)}
    assert keys
    return keys


def new_model(family):
    """Each warning about a model comes once in a process, so a test of one needs a name of its own."""
    return f"{family}-x{uuid.uuid4().hex}"


def error(status, message="no", headers=AT_ONCE, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers)


def with_results(messages, reply):
    """A history as a program would write it, which lacks the reply's reasoning."""
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in reply.message["tool_calls"]]
    return [*messages, reply.message, *results]
