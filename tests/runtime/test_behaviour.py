"""What holds on every engine."""

import asyncio
import datetime
import threading

import pytest
from pydantic import BaseModel, Field

import agentflow
from agentflow import Budget
from tests.support.lab import CALL_COST, contents, entry, eventually, paid, tool_calls

pytestmark = pytest.mark.anyio


def single(lab, *replies, **keys):
    return {"one": [entry(lab.plain("user"), lab.bot("bot", *replies), chat_id="c", **keys)]}


def chain(lab, length, *replies):
    user, bot = lab.plain("user"), lab.bot("bot", *replies)
    return {"chain": [entry(user, bot, f"step {n}") for n in range(length)]}


def approval(lab):
    lead = lab.plain("lead")
    boss = lab.plain("boss", human_input_mode="ALWAYS")
    return {
        "report": [
            entry(lead, lab.bot("writer"), "write", chat_id="draft"),
            entry(lead, boss, "approve?", chat_id="review", prerequisites=["draft"]),
            entry(lead, lab.bot("printer"), "print", chat_id="print", prerequisites=["review"]),
        ]
    }


def payment(lab, transfers, user=None):
    """A flow whose one tool call needs approval."""
    user, bot = user or lab.plain("user"), lab.bot("bot", tool_calls(("pay", {"amount": 5})))

    def pay(amount: int) -> str:
        transfers.append(amount)
        return "paid"

    agentflow.register_function(pay, caller=bot, executor=user, description="Pay.", needs_approval=True)
    return {"pay": [entry(user, bot, max_turns=2)]}


async def reaches(run, status):
    async def has_it():
        return await run.status() == status

    await eventually(has_it)


async def parked(run):
    """Its chats have unwound. The status says `waiting` before that, if the unwinding is slow."""

    async def is_parked():
        return (await run._setup.store.load(run.id, scope=run.scope)).status == "waiting"

    await eventually(is_parked)
    assert await run.status() == "waiting"


def pay_then_thank(request):
    """Unlike a script, it says the same again if its reply was cut off."""
    return "thanks" if request["messages"][-1]["role"] == "tool" else tool_calls(("pay", {}))


async def stored_events(run, after=0):
    return [event async for event in run.events(after=after) if event.type != "token"]


async def test_a_queue_is_filled_from_inputs_once(lab, make_runtime):
    async with make_runtime(single(lab, message="on {topic}")) as runtime:
        run = await runtime.start("one", inputs={"topic": "{tides}"})
        result = (await run.result())["c"]
        assert await run.status() == "done"
    assert contents(result) == ["on {tides}", "bot(on {tides})"]
    assert (result.run_id, paid(result)) == (run.id, CALL_COST)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_flow_function_builds_a_queue_that_is_no_template(lab, make_runtime, is_async):
    def plain(inputs):
        return [entry(lab.plain("user"), lab.bot("bot"), inputs["text"])]

    async def awaited(inputs):
        return plain(inputs)

    async with make_runtime({"f": awaited if is_async else plain}) as runtime:
        run = await runtime.start("f", inputs={"text": "{secret} {text}", "secret": "s"})
        assert (await run.result())[0].summary == "bot({secret} {text})"


@pytest.mark.parametrize(
    ("flow", "options", "words"),
    [
        ("none", {}, "no flow 'none'"),
        ("template", {}, "topic"),
        ("function", {}, "input 'topic' is missing"),
        ("cycle", {}, "cycle"),
        ("template", {"inputs": {"topic": datetime.date.min}}, r"inputs\['topic'\]` holds a date"),
        ("template", {"inputs": {"topic": [float("nan")]}}, "holds nan"),
        ("template", {"inputs": {"topic": {1: 2}}}, "key that is not a str"),
        ("template", {"inputs": ["topic"]}, "`inputs` must be a dict"),
        ("template", {"run_id": ""}, "`run_id`"),
        ("template", {"budget": 5}, "`budget`"),
    ],
)
async def test_a_bad_start_names_its_cause_and_stores_nothing(lab, make_runtime, flow, options, words):
    user, bot = lab.plain("user"), lab.bot("bot")
    flows = {
        "template": [entry(user, bot, "{topic}")],
        "function": lambda inputs: [entry(user, bot, inputs["topic"])],
        "cycle": [entry(user, bot, chat_id=1, prerequisites=[2]), entry(user, bot, chat_id=2, prerequisites=[1])],
    }
    async with make_runtime(flows) as runtime:
        with pytest.raises(agentflow.ConfigError, match=words):
            await runtime.start(flow, **options)
        assert await runtime.store.runs() == []


async def test_one_id_is_one_run_across_runtimes(lab, make_runtime):
    flows = single(lab) | {"other": []}
    async with make_runtime(flows) as first, make_runtime(flows) as second:
        starts = [runtime.start("one", run_id="r", inputs={"a": (1,), "b": 1}) for runtime in (first, second) * 4]
        results = [await run.result() for run in await asyncio.gather(*starts)]
        again = await second.start("one", run_id="r", inputs={"b": 1, "a": [1]})
        assert [result["c"].summary for result in (*results, await again.result())] == ["bot(hi)"] * 9
        for flow, inputs, field in [("other", {"a": [1], "b": 1}, "flow"), ("one", {"a": [1], "b": True}, "inputs")]:
            with pytest.raises(agentflow.RunChanged) as caught:
                await first.start(flow, run_id="r", inputs=inputs)
            assert caught.value.field == field
    assert lab.calls == 1


async def test_scopes_keep_equal_ids_apart(lab, make_runtime):
    async with make_runtime(single(lab, message="{name}")) as runtime:
        runs = [await runtime.start("one", run_id="r", scope=name, inputs={"name": name}) for name in ("a", "b")]
        assert [(await run.result())["c"].summary for run in runs] == ["bot(a)", "bot(b)"]
        for scope in ("c", None):
            with pytest.raises(agentflow.RunNotFound):
                await runtime.get("r", scope=scope)


async def test_events_have_no_gaps_and_replay_from_any_cursor(lab, make_runtime):
    async with make_runtime(single(lab, "three small words")) as runtime:
        run = await runtime.start("one")
        live = [event async for event in run.events()]
        kept = [event for event in live if event.type != "token"]
        for after in range(len(kept) + 2):
            assert [event async for event in run.events(after=after)] == kept[after:]
    assert [event.seq for event in kept] == list(range(1, len(kept) + 1))
    assert [event.type for event in kept] == [
        *("run_started", "chat_started", "message", "cost", "message", "chat_ended", "run_ended")
    ]
    assert "".join(e.text for e in live if e.type == "token") == "three small words"


async def test_another_runtime_follows_and_answers(lab, make_runtime):
    flows = approval(lab)
    async with make_runtime(flows) as owner, make_runtime({}) as other:
        await owner.start("report", run_id="r")
        run, kinds = await other.get("r"), []
        async for event in run.events():
            kinds.append(event.type)
            if event.type == "run_waiting":
                [question] = await run.questions()
                await run.answer(question.id, "yes")
        assert (await run.result())["print"].summary == "printer(print\nContext: \nyes)"
    assert [kind for kind in kinds if kind.startswith("run_") or kind in ("question", "answer")] == [
        *("run_started", "question", "run_waiting", "answer", "run_resumed", "run_ended")
    ]


async def test_a_question_outlasts_its_runtime_and_one_of_two_answers_wins(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        await parked(await runtime.start("report", run_id="r"))
    async with make_runtime(approval(lab)) as runtime:
        run = await runtime.get("r")
        [question] = await run.questions()
        assert (question.chat_id, question.messages[-1]["content"]) == ("review", "approve?\nContext: \nwriter(write)")
        tries = await asyncio.gather(*(run.answer(question.id, t) for t in ("yes", "no")), return_exceptions=True)
        assert sorted(type(outcome).__name__ for outcome in tries) == ["AlreadyAnswered", "NoneType"]
        assert (await run.result())["review"].human_input == [("yes", "no")[tries.index(None)]]
        with pytest.raises(agentflow.RunNotFound, match="no question"):
            await run.answer("other", "yes")
    assert (len(lab.requests["writer"]), len(lab.requests["printer"])) == (1, 1)


async def test_other_branches_go_on_while_a_chat_waits_without_its_slot(lab, make_runtime):
    lead, gate = lab.plain("lead"), threading.Event()
    queue = [
        entry(lead, lab.plain("boss", human_input_mode="ALWAYS"), chat_id="ask"),
        entry(lead, lab.bot("slow", lambda _: str(gate.wait(30))), chat_id="slow"),
    ]
    async with make_runtime({"f": queue}, max_concurrency=1) as runtime:
        run = await runtime.start("f")
        [question] = await eventually(run.questions)
        await eventually(lambda: lab.requests["slow"])
        assert await run.status() == "running"
        await run.answer(question.id, "yes")
        gate.set()
        assert [result.summary for result in (await run.result()).values()] == ["yes", "True"]


async def test_an_expired_question_fails_its_chat_and_is_asked_again_on_resume(lab, make_runtime):
    async with make_runtime(approval(lab), question_timeout=0.3) as runtime:
        run = await runtime.start("report", run_id="r")
        with pytest.raises(agentflow.InputUnavailable):
            await run.result()
        [expired] = [event.question for event in await stored_events(run) if event.type == "question"]
        with pytest.raises(agentflow.AlreadyAnswered, match="expired"):
            await run.answer(expired.id, "yes")
    async with make_runtime(approval(lab)) as runtime:
        run = await runtime.get("r")
        await run.resume()
        [question] = await eventually(run.questions)
        await run.answer(question.id, "yes")
        assert (await run.result())["print"].status == "done"


@pytest.mark.parametrize(("answer", "sent"), [("Yes, go ahead", [5]), ("no", [])])
async def test_a_tool_that_needs_approval_shows_its_arguments(lab, make_runtime, answer, sent):
    async with make_runtime(payment(lab, transfers := [])) as runtime:
        run = await runtime.start("pay")
        [question] = await eventually(run.questions)
        assert (question.kind, question.tool, question.arguments, transfers) == ("approval", "pay", '{"amount": 5}', [])
        with pytest.raises(agentflow.ConfigError, match="neither a yes nor a no"):
            await run.answer(question.id, "Yes, but only half")
        await run.answer(question.id, answer)
        await run.result()
    assert transfers == sent


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_cancelled_run_stops_and_resumes_where_it_was(lab, make_runtime, elsewhere):
    async with make_runtime(chain(lab, 3, "first", lab.hang, "second", "third")) as owner, make_runtime({}) as other:
        run = await owner.start("chain", run_id="r")
        await eventually(lambda: lab.calls == 2)
        with pytest.raises(agentflow.RunBusy):
            await run.resume()
        await (await other.get("r") if elsewhere else run).cancel()
        with pytest.raises(agentflow.RunCancelled) as caught:
            await run.result()
        assert (await run.status(), list(caught.value.results), lab.calls) == ("cancelled", [0], 2)
        await run.resume()
        events = await stored_events(run)
        assert [result.summary for result in (await run.result()).values()] == ["first", "second", "third"]
        await run.cancel()
        assert await run.status() == "done"
    assert [event.status for event in events if event.type == "run_ended"] == ["cancelled", "done"]


async def test_a_waiting_run_can_be_cancelled_and_resumed(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        run = await runtime.start("report")
        await parked(run)
        [question] = await run.questions()
        await run.cancel()
        assert (await run.status(), await run.questions()) == ("cancelled", [])
        with pytest.raises(agentflow.AlreadyAnswered):
            await run.answer(question.id, "yes")
        await run.resume()
        await run.answer((await eventually(run.questions))[0].id, "yes")
        assert (await run.result())["print"].status == "done"


async def test_a_default_budget_holds_until_the_service_raises_it(lab, make_runtime):
    flows = chain(lab, 3)
    async with make_runtime(flows, budget=Budget(calls=2)) as runtime, make_runtime({}) as other:
        run = await runtime.start("chain", run_id="r")
        for handle in (run, await other.get("r")):
            with pytest.raises(agentflow.BudgetExceeded, match="calls=2") as caught:
                await handle.result()
            assert list(caught.value.results) == [0, 1]
        await run.resume()
        with pytest.raises(agentflow.BudgetExceeded):
            await run.result()
        assert (await run.status(), lab.calls) == ("over_budget", 2)
        await run.resume(budget=Budget(calls=3))
        assert (len(await run.result()), lab.calls) == (3, 3)
        assert len(await (await runtime.start("chain", budget=Budget(calls=3))).result()) == 3


async def test_results_follow_on_error_in_any_runtime(lab, make_runtime):
    user = lab.plain("user")
    queue = [
        entry(user, lab.bot("bad", lambda _: 401), chat_id="bad"),
        entry(user, lab.bot("next"), chat_id="next", prerequisites=["bad"]),
        entry(user, lab.bot("good"), chat_id="good"),
    ]
    async with make_runtime({"f": queue}, on_error="continue") as owner, make_runtime({}) as other:
        for run in (await owner.start("f", run_id="on"), await other.get("on")):
            results = await run.result()
            assert [result.status for result in results.values()] == ["failed", "skipped", "done"]
            assert (type(results["bad"].error), await run.status()) == (agentflow.ModelAccessDenied, "failed")
        for run in (await owner.start("f", run_id="stop", on_error="raise"), await other.get("stop")):
            with pytest.raises(agentflow.ModelAccessDenied, match="scripted 401"):
                await run.result()


async def test_when_and_timeout_apply(lab, make_runtime):
    user = lab.plain("user")
    queue = [
        entry(user, lab.bot("slow", lab.hang), chat_id="slow", timeout=0.2),
        entry(user, lab.bot("never"), chat_id="never", when=lambda results: False),
    ]
    async with make_runtime({"f": queue}, on_error="continue") as runtime:
        results = await (await runtime.start("f")).result()
    assert isinstance(results["slow"].error, TimeoutError)
    assert (results["never"].status, lab.requests["never"]) == ("skipped", [])


class Verdict(BaseModel):
    due: datetime.date = Field(alias="dueDate")


async def test_a_typed_output_comes_back_typed_in_a_later_runtime(lab, make_runtime):
    flows = single(lab, '{"dueDate": "2030-01-02"}', output_type=Verdict)
    async with make_runtime(flows) as runtime:
        first = await (await runtime.start("one", run_id="r")).result()
    async with make_runtime(flows) as runtime:
        later = await (await runtime.get("r")).result()
    assert later["c"].output == Verdict(dueDate="2030-01-02")
    assert later == first


async def test_a_session_goes_on_from_run_to_run(lab, make_runtime):
    async with make_runtime(single(lab, message="{text}", clear_history=False)) as runtime:
        for text, session in [("a", "s"), ("other", "t"), ("b", "s")]:
            results = await (await runtime.start("one", inputs={"text": text}, session=session)).result()
    assert contents(results["c"]) == ["a", "bot(a)", "b", "bot(b)"]


async def test_a_session_keeps_parallel_and_failed_turns(lab, make_runtime):
    user = lab.plain("user", function_map={"refund": lambda: "refunded"})
    bot = lab.bot("bot", tool_calls(("refund", {})), 400)
    again = entry(user, bot, "again", chat_id="again", clear_history=False, prerequisites=["a", "b"])
    flows = {
        "fails": [entry(user, bot, max_turns=2)],
        "fans": [*(entry(user, bot, text, chat_id=text) for text in "ab"), again],
        "asks": [entry(user, bot, "?", clear_history=False)],
    }
    async with make_runtime(flows) as runtime:
        with pytest.raises(agentflow.ModelError):
            await (await runtime.start("fails", session="s")).result()
        fanned = await (await runtime.start("fans", session="s")).result()
        asked = await (await runtime.start("asks", session="s")).result()
    assert contents(fanned["again"])[:-2] == ["hi", None, "refunded", "a", "bot(a)", "b", "bot(b)"]
    assert contents(asked[0])[:-2] == contents(fanned["again"])


async def test_a_run_that_was_left_goes_on_in_the_next_runtime(lab, make_runtime):
    flows = chain(lab, 2, "first", lab.hang, "second")
    async with make_runtime(flows, drain_timeout=0.05) as runtime:
        await runtime.start("chain", run_id="r")
        await eventually(lambda: lab.calls == 2)
    async with make_runtime(flows) as runtime:
        run = await runtime.get("r")
        assert [result.summary for result in (await run.result()).values()] == ["first", "second"]
        assert [event.status for event in await stored_events(run) if event.type == "run_ended"] == ["done"]
    assert lab.calls == 3


async def test_giving_up_on_a_result_or_on_events_leaves_the_run_alone(lab, make_runtime):
    gate = threading.Event()

    async def wrapped(run):
        async for event in run.events():
            yield event

    async with make_runtime(single(lab, lambda _: str(gate.wait(30)))) as runtime:
        run = await runtime.start("one")
        async for _ in wrapped(run):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result(), 0.05)
        gate.set()
        assert (await run.result())["c"].summary == "True"


async def test_a_stored_run_gets_the_defaults_of_the_runtime_that_has_it_now(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        for run_id, options in [("default", {}), ("own", {"budget": Budget(calls=2)})]:
            await parked(await runtime.start("report", run_id=run_id, **options))
    changed = approval(lab)
    changed["report"][0]["recipient"].update_system_message("Be brief.")
    async with make_runtime(changed, budget=Budget(calls=1), on_change="keep") as runtime:
        default, own = await runtime.get("default"), await runtime.get("own")
        for run in (default, own):
            await run.answer((await run.questions())[0].id, "yes")
            with pytest.raises(agentflow.BudgetExceeded, match="calls=1"):
                await run.result()
        await own.resume(budget=Budget(calls=2))
        assert (await own.result())["print"].status == "done"
    assert lab.calls == 3


async def test_the_stricter_value_of_each_cap_wins_after_a_restart(lab, make_runtime):
    async with make_runtime(approval(lab), budget=Budget(calls=1, tokens=10**6), max_concurrency=2) as runtime:
        await parked(await runtime.start("report", run_id="r"))
    async with make_runtime(approval(lab), budget=Budget(usd=90, calls=9, tokens=10**5), max_concurrency=8) as runtime:
        run = await runtime.get("r")
        await run.answer((await run.questions())[0].id, "yes")
        with pytest.raises(agentflow.BudgetExceeded, match="calls=1"):
            await run.result()
        await run.resume(budget=Budget(usd=95))
        with pytest.raises(agentflow.BudgetExceeded, match="calls=1"):
            await run.result()
        options = (await runtime.store.load("r")).spec.options
    assert (Budget(**options["budget"]), options["max_concurrency"]) == (Budget(usd=95, calls=1, tokens=10**5), 2)


async def test_a_budget_for_one_run_leaves_the_other_caps_of_its_runtime(lab, make_runtime):
    async with make_runtime(chain(lab, 3), budget=Budget(calls=1)) as runtime:
        run = await runtime.start("chain", budget=Budget(usd=100))
        with pytest.raises(agentflow.BudgetExceeded, match="calls=1"):
            await run.result()


async def test_a_runtime_with_no_budget_keeps_a_runs_cap(lab, make_runtime):
    flows = chain(lab, 3)
    async with make_runtime(flows, budget=Budget(calls=1)) as runtime:
        await reaches(await runtime.start("chain", run_id="r"), "over_budget")
    async with make_runtime(flows) as runtime:
        run = await runtime.get("r")
        await run.resume()
        with pytest.raises(agentflow.BudgetExceeded, match="calls=1"):
            await run.result()


async def test_what_resume_overrode_outlasts_later_attempts(lab, make_runtime):
    async with make_runtime(chain(lab, 4), budget=Budget(calls=1)) as runtime:
        run = await runtime.start("chain")
        for options in ({"budget": Budget(calls=2)}, {"on_change": "keep"}, {}):
            await reaches(run, "over_budget")
            await run.resume(**options)
            with pytest.raises(agentflow.BudgetExceeded, match="calls=2"):
                await run.result()


async def test_a_reader_goes_by_the_on_error_that_the_run_ended_under(lab, make_runtime):
    flows = single(lab, lambda _: 401)
    async with make_runtime(flows) as runtime:
        await reaches(await runtime.start("one", run_id="r"), "failed")
    async with make_runtime(flows, on_error="continue") as runtime, make_runtime({}) as other:
        await (await runtime.get("r")).resume()
        error = (await (await other.get("r")).result())["c"].error
    assert (type(error), error.__notes__) == (agentflow.ModelAccessDenied, ["In chat 'c' (user to bot)."])


async def test_a_run_is_waiting_as_soon_as_its_question_shows(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        for _ in range(5):
            run = await runtime.start("report")
            async for event in run.events():
                if event.type == "question":
                    break
            assert await runtime.store.runs(status="running") == []
            assert (await runtime.store.runs(status="waiting"))[0].run_id == run.id
            assert await run.status() == "waiting"


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_run_is_waiting_only_once_the_tool_beside_its_question_has_ended(lab, make_runtime, idempotent):
    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("work", {}), ("ask", {})))
    boss, at_work, gate = lab.plain("boss", human_input_mode="ALWAYS"), asyncio.Event(), asyncio.Event()

    async def work() -> str:
        at_work.set()
        return str(await gate.wait())

    async def ask() -> str:
        await at_work.wait()
        return (await user.a_initiate_chat(boss, message="Well?", max_turns=1)).summary

    agentflow.register_function(work, caller=bot, executor=user, description="Work.", idempotent=idempotent)
    agentflow.register_function(ask, caller=bot, executor=user, description="Ask.")
    async with make_runtime({"f": [entry(user, bot, max_turns=2)]}) as runtime:
        run = await runtime.start("f")
        [question] = await eventually(run.questions)
        assert await run.status() == "running"
        gate.set()
        await reaches(run, "waiting")
        await run.answer(question.id, "yes")
        assert await run.status() != "waiting"
        assert contents((await run.result())[0])[2] == "True\n\nyes"


async def test_a_run_that_ends_has_an_end_for_each_chat_that_started(lab, make_runtime):
    async with make_runtime(approval(lab)) as runtime:
        run = await runtime.start("report")
        await parked(run)
        await run.cancel()
        ends = [(event.chat_id, event.status) for event in await stored_events(run) if event.type.endswith("_ended")]
    assert ends == [("draft", "done"), ("review", "cancelled"), (None, "cancelled")]


async def test_each_caller_gets_results_of_its_own(lab, make_runtime):
    async with make_runtime(single(lab, "[1]", output_type=list[int])) as runtime:
        run = await runtime.start("one")
        first = (await run.result())["c"]
        for part in (first.chat_history[0], first.cost["usage_excluding_cached_inference"], first.output):
            part.clear()
        second = (await run.result())["c"]
    assert (contents(second), paid(second), second.output) == (["hi", "[1]"], CALL_COST, [1])


async def test_an_id_that_is_used_again_gives_the_new_runs_result(lab, make_runtime):
    flows = single(lab, message="{text}")
    async with make_runtime(flows) as first, make_runtime(flows) as second:
        old = await first.start("one", run_id="r", inputs={"text": "old"})
        await old.result()
        await first.store.delete("r")
        await (await second.start("one", run_id="r", inputs={"text": "new"})).result()
        assert (await (await first.get("r")).result())["c"].summary == "bot(new)"
