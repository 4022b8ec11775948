"""What a chat changes on an agent belongs to that chat, and to those that wait for it."""

import asyncio
import contextvars
import random
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import agentflow
from agentflow import Budget, ConfigError, a_initiate_chats, initiate_chats, register_function
from agentflow.testing import ScriptedModel
from tests.support.lab import contents, entry, tool_calls

pytestmark = pytest.mark.anyio


def system_messages(lab, model="bot"):
    return {request["messages"][1]["content"]: request["messages"][0]["content"] for request in lab.requests[model]}


def offered(request):
    return sorted(tool["function"]["name"] for tool in request.get("tools", ()))


def doing(action, text="hi"):
    """A callable message that first acts on its chat's agents."""

    def message(sender, recipient, context):
        action(sender, recipient)
        return text

    return message


def adding(name):
    return lambda user, bot: register_function(lambda: name, name=name, description="A.", caller=bot, executor=user)


@pytest.mark.parametrize("options", [{}, {"store": "runs.db"}, {"scope": "acme"}])
async def test_parallel_chats_are_sent_their_own_system_message(lab, options):
    def personalise(agent, messages):
        agent.update_system_message(f"customer {messages[0]['content']}")

    user, bot = lab.plain("user"), lab.bot("bot", update_agent_state_before_reply=personalise)
    await a_initiate_chats([entry(user, bot, str(n), chat_id=n) for n in range(20)], **options)
    assert system_messages(lab) == {str(n): f"customer {n}" for n in range(20)}
    assert bot.system_message == ("You are bot." if "scope" in options else "customer 19")


async def test_a_run_that_ends_does_not_change_one_that_is_under_way(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    has_begun, other_has_ended = asyncio.Event(), asyncio.Event()

    async def slow(sender, recipient, context):
        assert recipient.system_message == "You are bot."
        has_begun.set()
        await other_has_ended.wait()
        return "slow"

    first = asyncio.create_task(a_initiate_chats([entry(user, bot, slow)]))
    await has_begun.wait()
    await a_initiate_chats([entry(user, bot, doing(lambda _, bot: bot.update_system_message("Ana's"), "quick"))])
    other_has_ended.set()
    await first
    assert system_messages(lab) == {"quick": "Ana's", "slow": "You are bot."}


async def test_a_chat_gets_the_tools_of_all_that_it_waits_for_and_of_no_other(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    queue = [entry(user, bot, doing(adding(name), name), chat_id=name) for name in "abc"]
    queue.append(entry(user, bot, doing(lambda user, _: seen.extend(user.function_map), "d"), chat_id="d"))
    queue[-1]["prerequisites"], seen = ["a", "b"], []
    await a_initiate_chats(queue)
    tools = {request["messages"][1]["content"]: offered(request) for request in lab.requests["bot"]}
    assert tools == {"a": ["a"], "b": ["b"], "c": ["c"], "d": ["a", "b"]}
    assert sorted(seen) == ["a", "b"]
    user.initiate_chat(bot, message="later", max_turns=1, silent=True)
    assert offered(lab.requests["bot"][-1]) == ["a", "b", "c"]


async def test_a_reply_functions_config_is_the_chats_and_ends_in_the_programs_list(lab):
    async def note(recipient, messages, sender, config):
        config["log"].append(messages[-1]["content"][0])
        await asyncio.sleep(0)
        return True, "".join(config["log"])

    log, user, clerk = [], lab.plain("user"), lab.plain("clerk")
    clerk.register_reply(user, note, config={"log": log})
    queue = [entry(user, clerk, name, chat_id=name) for name in "abc"]
    results = await a_initiate_chats([*queue, entry(user, clerk, "d", chat_id="d", prerequisites=["a", "c"])])
    assert [result.summary for result in results.values()] == ["a", "b", "c", "acd"]
    assert log == ["a", "b", "c", "d"]


async def test_nested_chats_keep_their_changes_apart_and_hand_them_to_their_parent(lab):
    user, desk, bot = lab.plain("user"), lab.plain("desk"), lab.bot("bot")

    def opening(name):
        return lambda *_: name

    def personalise(agent, messages):
        agent.update_system_message(f"for {messages[0]['content']}")

    bot.register_hook("update_agent_state", personalise)
    nested = [{"chat_id": n, "recipient": bot, "message": opening(n), "max_turns": 1} for n in "xy"]
    desk.register_nested_chats(nested, trigger=user, use_async=True)
    results = await a_initiate_chats([entry(user, desk, summary_method=lambda *_: bot.system_message)], scope="acme")
    assert system_messages(lab) == {"x": "for x", "y": "for y"}
    assert (results[0].summary, bot.system_message) == ("for y", "You are bot.")


@pytest.mark.parametrize("seed", range(25))
async def test_in_any_graph_a_chat_sees_exactly_the_changes_of_its_ancestors(seed):
    chance, seen, ancestors = random.Random(seed), {}, {}
    user, clerk = (agentflow.ConversableAgent(name, human_input_mode="NEVER") for name in ("user", "clerk"))

    def opening(n, changes, pauses):
        async def message(sender, recipient, context):
            for _ in range(pauses):
                await asyncio.sleep(0)
            seen[n] = {int(name) for name in recipient.function_map}
            if changes:
                recipient.register_function({str(n): print})
            return "hi"

        return message

    changers, queue = {n for n in range(12) if chance.random() < 0.6}, []
    for n in range(12):
        needed = chance.sample(range(n), min(n, chance.randrange(4)))
        ancestors[n] = set(needed).union(*(ancestors[earlier] for earlier in needed))
        queue.append(
            entry(user, clerk, opening(n, n in changers, chance.randrange(9)), chat_id=n, prerequisites=needed)
        )
    await a_initiate_chats(queue)
    assert seen == {n: ancestors[n] & changers for n in range(12)}
    assert set(map(int, clerk.function_map)) == changers


def test_a_failed_stored_run_resumes_in_the_same_process_with_the_settings_that_it_began_with(lab):
    user, bot = lab.plain("user"), lab.bot("bot", "one", 400, "two")
    bot.register_hook("update_agent_state", lambda agent, _: agent.update_system_message(agent.system_message + "!"))
    queue = [entry(user, bot), entry(user, bot)]
    with pytest.raises(agentflow.ModelError):
        initiate_chats(queue, store="runs.db", run_id="r")
    assert [result.summary for result in initiate_chats(queue, store="runs.db", run_id="r")] == ["one", "two"]
    assert bot.system_message == "You are bot.!!"


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_resumed_chat_never_goes_on_without_a_tool_that_a_tool_added(lab, idempotent):
    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("load", {})), 400, "done")
    load = {"name": "load", "description": "Load.", "caller": bot, "executor": user, "idempotent": idempotent}
    register_function(lambda: adding("more")(user, bot) or "loaded", **load)
    queue = [entry(user, bot, max_turns=2)]
    with pytest.raises(agentflow.ModelError):
        initiate_chats(queue, store="runs.db", run_id="r")
    if idempotent:
        initiate_chats(queue, store="runs.db", run_id="r")
        assert offered(lab.requests["bot"][-1]) == ["load", "more"]
    else:
        with pytest.raises(agentflow.RunChanged, match="idempotent"):
            initiate_chats(queue, store="runs.db", run_id="r")


def test_a_replayed_tool_brings_back_the_data_that_it_changed(lab):
    user, bot, helper = lab.plain("user"), lab.bot("bot", tool_calls(("lock", {})), 400, "done"), lab.plain("helper")

    def lock() -> str:
        """Take this tool away."""
        bot.update_tool_signature("lock", is_remove=True)
        helper.update_system_message("Locked.")
        return "locked"

    register_function(lock, caller=bot, executor=user)
    queue = [entry(user, bot, max_turns=2, summary_method=lambda *_: helper.system_message)]
    with pytest.raises(agentflow.ModelError):
        initiate_chats(queue, store="runs.db", run_id="r")
    assert initiate_chats(queue, store="runs.db", run_id="r")[0].summary == "Locked."
    assert offered(lab.requests["bot"][-1]) == []


@pytest.mark.parametrize("first", [{"run_id": "alice"}, {}])
@pytest.mark.parametrize("store", ["runs.db", None])
def test_a_named_run_does_not_continue_another_runs_history(lab, first, store):
    user, bot = lab.plain("user"), lab.bot("bot")
    initiate_chats([entry(user, bot, "my card", clear_history=False)], store=store, **first)
    for _ in range(2):
        with pytest.raises(ConfigError, match="session"):
            initiate_chats([entry(user, bot, clear_history=False)], store=store, run_id="bob")
    assert lab.calls == 1
    own = initiate_chats([entry(user, bot, "a"), entry(user, bot, "b", clear_history=False)], store=store, run_id="eve")
    assert contents(own[1])[:2] == ["a", "bot(a)"]


def test_a_named_run_sees_no_other_runs_history_and_continues_what_the_program_put_there(lab):
    user, bot, other = lab.plain("user"), lab.bot("bot"), lab.plain("other")
    initiate_chats([entry(user, bot, "my card")], run_id="alice")
    peek = entry(other, bot, summary_method=lambda *_: str(list(bot.chat_messages.values())))
    assert "my card" not in initiate_chats([peek], run_id="bob")[0].summary
    user.reset()
    bot.reset()
    user.send("seed", bot, request_reply=False, silent=True)
    assert contents(initiate_chats([entry(user, bot, clear_history=False)], run_id="eve")[0])[:2] == ["seed", "hi"]


@pytest.mark.parametrize("limit", [1, 3])
async def test_max_concurrency_covers_nested_graphs(lab, limit):
    now = peak = 0

    async def work(*_, **__):
        nonlocal now, peak
        now += 1
        peak = max(peak, now)
        await asyncio.sleep(0.002)
        now -= 1
        return True, "ok"

    user, desk, inner, worker = map(lab.plain, ("user", "desk", "inner", "worker"))
    worker.register_reply(inner, work)
    for agent, trigger, recipient in ((desk, user, inner), (inner, desk, worker)):
        nested = [{"chat_id": n, "recipient": recipient, "message": "x", "max_turns": 1} for n in range(4)]
        agent.register_nested_chats(nested, trigger=trigger, use_async=True)
    results = await a_initiate_chats([entry(user, desk, chat_id=n) for n in range(2)], max_concurrency=limit)
    assert (peak, [result.summary for result in results.values()]) == (limit, ["ok", "ok"])


def reading_in_threads(lab, wrap):
    model = ScriptedModel(default="gist", price=(1, 1))
    clerk, reader = lab.plain("clerk"), lab.plain("reader", llm_config=model.llm_config)

    def read_all() -> str:
        """Read in parallel."""
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(*wrap(clerk.initiate_chat), reader, message="secret", max_turns=1) for _ in range(4)]
        return " ".join(job.result().summary for job in jobs)

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("read_all", {})), "done")
    register_function(read_all, caller=bot, executor=user)
    return [entry(user, bot, max_turns=2)], model, reader


@pytest.mark.parametrize("options", [{"scope": "acme"}, {"budget": Budget(calls=3)}])
def test_a_tools_own_thread_cannot_escape_the_scope_or_the_cap(lab, options):
    queue, model, reader = reading_in_threads(lab, lambda function: [function])
    with pytest.raises(ConfigError, match="copy_context"):
        initiate_chats(queue, **options)
    assert (model.requests, dict(reader.chat_messages)) == ([], {})
    assert contents(initiate_chats(reading_in_threads(lab, lambda f: [f])[0])[0])[2] == "gist gist gist gist"


async def test_a_tools_job_on_the_loops_own_pool_cannot_escape_the_scope(lab):
    model = ScriptedModel(default="gist")
    reader, loop = lab.plain("reader", llm_config=model.llm_config), asyncio.get_running_loop()

    async def read() -> str:
        """Read on a thread."""
        return (await loop.run_in_executor(None, reader.ask, "secret")).summary

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("read", {})), "done")
    register_function(read, caller=bot, executor=user)
    with pytest.raises(ConfigError, match="copy_context"):
        await a_initiate_chats([entry(user, bot, max_turns=2)], scope="acme")
    assert model.requests == []
    assert (await loop.run_in_executor(None, reader.ask, "hello")).summary == "gist"


def test_a_thread_that_gets_the_context_is_a_part_of_the_run(lab):
    queue, model, reader = reading_in_threads(lab, lambda function: [contextvars.copy_context().run, function])
    with pytest.raises(agentflow.BudgetExceeded):
        initiate_chats(queue, scope="acme", budget=Budget(calls=3), max_concurrency=1)
    assert (len(model.requests), dict(reader.chat_messages)) == (2, {})


async def test_containers_of_any_kind_in_a_config_belong_to_their_chat(lab):
    def note(recipient, messages, sender, config):
        text = messages[-1]["content"]
        config["lists"]["seen"].append(text)
        config["counts"][text] += 1
        config["latest"].append(text)
        config["pair"][0].append(text)
        return True, "".join([*config["lists"]["seen"], *config["counts"], *config["latest"], *config["pair"][0]])

    user, clerk = lab.plain("user"), lab.plain("clerk")
    config = {"lists": defaultdict(list), "counts": Counter(), "latest": deque(maxlen=3), "pair": ([], 1)}
    clerk.register_reply(user, note, config=config)
    for scope in "ab":
        assert (await a_initiate_chats([entry(user, clerk, scope)], scope=scope))[0].summary == scope * 4


async def test_a_config_with_slots_belongs_to_its_chat_and_is_handed_on(lab):
    @dataclass(slots=True)
    class Notes:
        seen: list
        count: int = 0

    def note(recipient, messages, sender, config):
        config.seen.append(messages[-1]["content"][0])
        config.count += 1
        return True, f"{config.seen} {config.count}"

    user, clerk = lab.plain("user"), lab.plain("clerk")
    clerk.register_reply(user, note, config=Notes([]))
    queue = [entry(user, clerk, name, chat_id=name) for name in "ab"]
    queue.append(entry(user, clerk, "c", chat_id="c", prerequisites=["a", "b"]))
    for scope in "xy":
        assert (await a_initiate_chats(queue, scope=scope))["c"].summary == "['a', 'b', 'c'] 2"
