import pytest

from agentflow import ChatResult, RunBusy
from agentflow._store import claim_chats, control, shared
from agentflow._values.records import ChatRecord
from agentflow.temporal._steps import _status_after
from tests.store.samples import begin_on, question, said, spec, types

pytestmark = pytest.mark.anyio


async def begun(store):
    await control.create(store, spec(), engine="remote")
    await begin_on(store, "remote", spec())
    cursor = await shared.cursor(store, "r", None, "remote")
    return shared.StoredAttempt(store, "r", None, cursor.seq), cursor


async def due(store):
    return (await shared.scan(store, "remote", 10)).due


async def test_an_answer_is_news_once_whether_the_run_works_or_waits(store):
    attempt, cursor = await begun(store)
    log = await claim_chats(store, "r", None, [[1]])
    for question_id in ("first", "second"):
        await log.ask(question(question_id))
    await log.release(None)
    await control.answer(store, "r", None, "first", "yes")
    assert await due(store) == [("r", None)]
    chats, cursor = await attempt.news(cursor, park=True)
    assert (chats, await due(store)) == ([1], [])
    assert [await attempt.news(cursor, park=True) for _ in range(2)] == [None, None]
    assert (await control.status(store, "r", None), await due(store)) == ("waiting", [])
    await control.answer(store, "r", None, "second", "yes")
    assert await due(store) == [("r", None)]
    assert await types(store) == ["run_started", "question", "question", "answer", "run_waiting", "answer"]


async def test_finishing_can_be_repeated_and_fences_off_a_chat(store):
    attempt, _ = await begun(store)
    log, text = await claim_chats(store, "r", None, [[1]]), "a text that is long enough to be shared"
    histories = {("user", "bot"): [{"content": text}]}
    log.post(said(text), ChatRecord(ChatResult(1, summary="gist", stop_reason="max_turns"), histories))
    await log.flush()
    await attempt.finish(_status_after, is_complete=False)
    assert await control.status(store, "r", None) == "running"
    for _ in range(2):
        await attempt.finish(_status_after, is_complete=True)
    with pytest.raises(RunBusy):
        await log.release(None)
    assert await shared.cursor(store, "r", None, "remote") is None
    assert await types(store) == ["run_started", "message", "run_ended"]
    assert await control.outcomes(store, "r", None) == {1: ("done", "max_turns")}
    assert [record.histories for record in (await attempt.records([1, 2])).values()] == [histories]


async def test_the_first_error_stands_and_an_attempt_has_no_say_in_the_next(store):
    old, cursor = await begun(store)
    assert [await old.stop(error) for error in ("BudgetExceeded: none left", "ValueError: later")] == [True, False]
    with pytest.raises(RunBusy):  # A new attempt would forget why the run is to end.
        await begin_on(store, "remote", spec())
    await old.finish(_status_after, is_complete=True)
    assert await control.status(store, "r", None) == "over_budget"
    await control.reopen(store, "r", None)
    new, _ = await begun(store)
    await old.finish(_status_after, is_complete=True)
    assert (await old.stop("stale"), await old.goes_on(0), await old.news(cursor, park=True)) == (False, None, None)
    assert await new.goes_on(0) == 3
