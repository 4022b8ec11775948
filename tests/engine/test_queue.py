import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentflow
from agentflow import a_initiate_chats, initiate_chats
from tests.support.lab import CALL_COST, contents, entry, eventually, paid, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


async def test_a_graph_carries_prerequisites_in_the_order_listed(lab):
    user = lab.plain("user")
    queue = [entry(user, lab.bot("join"), "sum", chat_id="join", prerequisites=["b", "a"], carryover="own")]
    queue += [entry(user, lab.bot(name, f"said {name}"), chat_id=name) for name in "abc"]
    results = await a_initiate_chats(queue)
    assert list(results) == ["join", "a", "b", "c"]
    assert contents(results["join"])[0] == "sum\nContext: \nown\nsaid b\nsaid a"
    assert [paid(result) for result in results.values()] == [CALL_COST] * 4


async def test_concurrent_chats_on_shared_agents_see_only_themselves(lab):
    user, bot = lab.plain("user"), lab.plain("bot")

    async def read_back(recipient, messages, sender, config):
        await asyncio.sleep(0)
        return True, "+".join(message["content"] for message in recipient.chat_messages[sender])

    bot.register_reply(user, read_back)
    results = await a_initiate_chats([entry(user, bot, f"t{n}", chat_id=n) for n in range(50)])
    assert [result.summary for result in results.values()] == [f"t{n}" for n in range(50)]


async def test_a_chat_sees_its_prerequisites_and_not_its_neighbours(lab):
    user, before, beside = lab.plain("user"), lab.bot("before"), lab.plain("beside")

    def opening(sender, recipient, context):
        return " ".join(sorted(peer.name for peer in sender.chat_messages))

    queue = [entry(user, beside, chat_id=0), entry(user, before, chat_id=1)]
    results = await a_initiate_chats([*queue, entry(user, lab.plain("last"), opening, chat_id=2, prerequisites=[1])])
    assert contents(results[2])[0] == "before last"


async def test_a_scope_keeps_history_and_settings_from_the_agents(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    bot.register_hook("process_last_received_message", lambda text: bot.update_system_message(text) or text)
    await a_initiate_chats([entry(user, bot, "secret")], scope="acme")
    assert lab.requests["bot"][0]["messages"][0]["content"] == "secret"
    assert (bot.system_message, dict(bot.chat_messages)) == ("You are bot.", {})


async def test_a_shared_agent_does_not_keep_its_visitors_alive(lab):
    bot, visitors = lab.plain("bot"), []
    for _ in range(5):
        visitor = lab.plain("visitor")
        await a_initiate_chats([entry(visitor, bot)])
        visitors.append(weakref.ref(visitor))
    gc.collect()
    assert [ref() is not None for ref in visitors] == [False] * 4 + [True]


async def test_overlapping_chats_that_continue_a_history_warn(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    with pytest.warns(UserWarning, match="session="):
        await a_initiate_chats([entry(user, bot, chat_id=n, clear_history=False) for n in range(2)])


async def test_a_failure_is_raised_as_itself_with_its_chat_and_the_finished_results(lab):
    user = lab.plain("user")
    queue = [entry(user, lab.bot("good"), chat_id="good"), entry(user, lab.bot("slow", lab.hang), chat_id="slow")]
    queue += [entry(user, lab.bot(f"bad{n}", 401), chat_id=f"bad{n}", prerequisites=["good"]) for n in range(2)]
    with pytest.raises(agentflow.ModelAccessDenied) as caught:
        await a_initiate_chats(queue)
    assert "In chat 'bad" in caught.value.__notes__[0]
    assert caught.value.results["good"].summary == "good(hi)"
    assert "slow" not in caught.value.results


async def test_a_failure_passes_through_skipped_chats_but_a_condition_does_not(lab):
    a, b = lab.plain("a"), lab.plain("b")
    queue = [
        entry(a, b, chat_id="ok"),
        entry(a, b, lambda *_: 1 / 0, chat_id="bad"),
        entry(a, b, chat_id="off", prerequisites=["ok"], when=lambda results: list(results) != ["ok"]),
        entry(a, b, chat_id="blocked", prerequisites=["bad"]),
        entry(a, b, chat_id="also blocked", prerequisites=["ok", "blocked"]),
        entry(a, b, chat_id="only off", prerequisites=["off"]),
        entry(a, b, chat_id="join", prerequisites=["ok", "off"]),
    ]
    results = await a_initiate_chats(queue, on_error="continue")
    assert [r.status for r in results.values()] == ["done", "failed", *["skipped"] * 4, "done"]
    assert isinstance(results["bad"].error, ZeroDivisionError)


def test_a_timeout_ends_a_sync_chat_whose_tool_hangs(lab):
    release = threading.Event()
    user = lab.plain("user", function_map={"wait": lambda: release.wait(60)})
    queue = [entry(user, lab.bot("bot", tool_calls(("wait", {}))), chat_id="stuck", max_turns=2, timeout=0.3)]
    with pytest.raises(TimeoutError, match="stuck"):
        initiate_chats(queue)
    release.set()


async def test_cancelling_leaves_no_task_or_thread_and_marks_the_run(lab, monkeypatch):
    set_limits(monkeypatch, LAST_EVENTS_SECONDS=60)
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    queue = [entry(lab.plain("user"), lab.bot("bot", lab.hang), chat_id=n) for n in range(5)]
    events = []
    run = asyncio.create_task(a_initiate_chats(queue, store="runs.db", run_id="r", on_event=events.append))
    await eventually(lambda: lab.calls == 5)
    run.cancel()
    await asyncio.wait([run])
    assert run.cancelled()
    assert asyncio.all_tasks() == tasks
    await eventually(lambda: not [t for t in set(threading.enumerate()) - threads if t.name.startswith("agentflow")])
    assert (events[-1].type, events[-1].status) == ("run_ended", "cancelled")
    stored = await agentflow.Store("runs.db").load("r")
    assert (stored.status, len(stored.possibly_billed)) == ("cancelled", 5)


async def test_max_concurrency_holds(lab):
    user, bot, now, most = lab.plain("user"), lab.plain("bot"), set(), []

    async def reply(recipient, messages, sender, config):
        now.add(messages[-1]["content"])
        most.append(len(now))
        await asyncio.sleep(0.01)
        now.remove(messages[-1]["content"])
        return True, "ok"

    bot.register_reply(user, reply)
    await a_initiate_chats([entry(user, bot, str(n), chat_id=n) for n in range(12)], max_concurrency=3)
    assert max(most) == 3


@pytest.mark.parametrize("store", [None, "runs.db"])
async def test_events_come_in_order_with_tokens_before_their_message(lab, store):
    user, bot, events = lab.plain("user"), lab.bot("bot", tool_calls(("ping", {})), "all is well"), []
    user.register_function({"ping": lambda: "pong"})
    await a_initiate_chats([entry(user, bot, chat_id="c", max_turns=2)], on_event=events.append, store=store)
    kinds = "run_started chat_started message cost message tool_started tool_ended message token token token cost"
    assert [event.type for event in events] == [*kinds.split(), "message", "chat_ended", "run_ended"]
    assert [event.seq for event in events if event.type != "token"] == list(range(1, 13))


async def test_a_failing_observer_does_not_fail_the_run(lab, caplog):
    results = await a_initiate_chats([entry(lab.plain("user"), lab.bot("bot"))], on_event=lambda event: 1 / 0)
    assert results[0].status == "done"
    assert "on_event failed" in caplog.text


async def test_the_human_callback_answers_in_place_of_the_keyboard(lab):
    async def human(question):
        return f"yes to {question.messages[-1]['content']} in {question.chat_id}"

    queue = [entry(lab.plain("lead"), lab.plain("boss", human_input_mode="ALWAYS"), "ship?", chat_id="review")]
    result = (await a_initiate_chats(queue, human=human))["review"]
    assert (result.summary, result.human_input) == ("yes to ship? in review", ["yes to ship? in review"])


async def test_either_sides_stop_word_ends_a_chat_with_turns_left(lab):
    queue = [entry(lab.bot("ann", "TERMINATE"), lab.bot("bob", "hello"), max_turns=5)]
    result = (await a_initiate_chats(queue))[0]
    assert (contents(result), result.stop_reason) == (["hi", "hello", "TERMINATE"], "termination_message")


async def test_a_cut_off_reply_is_marked(lab):
    config = lab.config("bot", {"content": "half a", "finish_reason": "length"}, "whole")
    bot = lab.plain("bot", llm_config=config | {"max_tokens": 2})
    results = await a_initiate_chats([entry(lab.plain("user"), bot)] * 2)
    assert [result.truncated for result in results.values()] == [True, False]


async def test_the_sync_call_works_inside_a_running_loop(lab):
    assert initiate_chats([entry(lab.plain("user"), lab.bot("bot"))])[0].summary == "bot(hi)"


def test_the_sync_call_works_from_several_threads_on_one_store(lab):
    user, bot = lab.plain("user"), lab.bot("bot")
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda n: initiate_chats([entry(user, bot, f"t{n}")], store="runs.db"), range(16))
        assert [contents(results[0]) for results in runs] == [[f"t{n}", f"bot(t{n})"] for n in range(16)]


async def test_the_environments_store_covers_lone_chats(lab, monkeypatch):
    monkeypatch.setenv("AGENTFLOW_STORE", "all.db")
    result = await lab.plain("user").a_initiate_chat(lab.bot("bot"), message="hi", max_turns=1, silent=True)
    stored = await agentflow.Store("all.db").load(result.run_id)
    assert stored.results[0].chat_history == result.chat_history


async def test_a_cancelled_chat_leaves_its_history_on_the_agents(lab):
    user = lab.plain("user")
    run = asyncio.create_task(a_initiate_chats([entry(user, bot := lab.bot("bot", "one", lab.hang), max_turns=2)]))
    await eventually(lambda: lab.calls == 2)
    run.cancel()
    await asyncio.wait([run])
    assert [message["content"] for message in user.chat_messages[bot]] == ["hi", "one", ""]
