import pytest

from agentflow import ChatResult, RunBusy, RunCancelled, RunNotFound
from agentflow._store import claim_chats, claim_run, control, shared
from agentflow._store.writer import Writer
from agentflow._values.records import ChatRecord
from agentflow.temporal._steps import _status_after
from tests.store.samples import begin_on, charge, finished, question, running, said, spec, texts, types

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


async def test_chats_are_claimed_one_by_one_and_share_the_numbering(store):
    await control.create(store, spec(chats=(1, "1")), engine="temporal")
    await begin_on(store, "temporal", spec(chats=(1, "1")))
    one, other = await claim_chats(store, "r", None, [[1]]), await claim_chats(store, "r", None, [["1"]])
    for attempt in (lambda: claim_chats(store, "r", None, [[1]]), lambda: claim_run(store, spec())):
        with pytest.raises(RunBusy):
            await attempt()
    one.on_commit = (seen := []).extend
    for log, text in ((one, "a"), (other, "b"), (one, "c")):
        log.post(said(text))
        await log.flush()
    await one.release("failed")
    await other.release(None)
    assert [event.seq for event in seen] == [2, 4]
    assert (await control.state(store, "r", None))[:2] == ("running", 4)


async def test_a_share_takes_the_chains_that_are_free_and_lets_chats_go_one_by_one(store):
    await control.create(store, spec(chats=(1, 2, 3, 4)), engine="temporal")
    first = await claim_chats(store, "r", None, [[1], [2]])
    second = await claim_chats(store, "r", None, [[3, 2], [4]])
    assert [second.holds(chat) for chat in (2, 3, 4)] == [False, False, True]
    first.post(said("kept"))
    await first.let_go([1])
    third = await claim_chats(store, "r", None, [[1, 3], [2]])
    assert [third.holds(chat) for chat in (1, 2, 3)] == [True, False, True]
    assert [len((await third.recorded(chat)).messages) for chat in (1, 3)] == [1, 0]
    for log in (first, second, third):
        await log.release(None)


async def test_force_fences_a_chats_living_owner_but_not_a_runs(store):
    await control.create(store, spec(), engine="temporal")
    old = await claim_chats(store, "r", None, [[1]])
    old.post(charge("c", "reserved"))
    await old.flush()
    new = await claim_chats(store, "r", None, [[1]], patience=-1)
    with pytest.raises(RunBusy):
        await old.keep_alive()
    old.post(said("stale"))
    with pytest.raises(RunBusy):
        await old.release(None)
    await new.release(None)
    assert (await texts(store), len((await store.load("r")).possibly_billed)) == ([], 1)
    async with running(store, "local"):
        with pytest.raises(RunBusy):
            await claim_chats(store, "local", None, [[1]], patience=-1)


async def test_a_shared_run_is_cancelled_when_its_last_chat_lets_go(store):
    await control.create(store, spec(chats=(1, 2, 3)), engine="temporal")
    logs = [await claim_chats(store, "r", None, [[chat]]) for chat in (1, 2)]
    await control.cancel(store, "r", None)
    for log in logs:
        with pytest.raises(RunCancelled):
            await log.keep_alive()
        log.post(said("last words"))
        await log.release(None)
        with pytest.raises(RunCancelled):
            await claim_chats(store, "r", None, [[3]], patience=-1)
    assert await types(store) == ["message", "message", "run_ended"]


async def test_a_chat_of_a_missing_or_ended_run_cannot_be_claimed(store):
    await finished(store, status="failed")
    with pytest.raises(RunBusy, match="has ended"):
        await claim_chats(store, "r", None, [[1]])
    with pytest.raises(RunNotFound):
        await claim_chats(store, "r", "acme", [[1]])


async def test_the_write_itself_is_fenced_before_the_old_owner_hears_of_it(store, monkeypatch):
    monkeypatch.setattr(Writer, "poll", lambda *_: None)
    await control.create(store, spec(), engine="temporal")
    poster, asker, owner = [await claim_chats(store, "r", None, [[1]], patience=-1) for _ in range(3)]
    poster.post(said("stale"), charge("c"))
    for attempt in (poster.flush, lambda: asker.ask(question())):
        with pytest.raises(RunBusy):
            await attempt()
    for log in (poster, asker, owner):
        await log.release("failed")
    assert (await types(store), await store.ledger()) == ([], [])
