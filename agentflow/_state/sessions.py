"""A chat's turn in its session: the history that it begins with, and the messages that it adds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._queue.graph import Graph
from .._replay.journal import Journal, digest
from .._values.approvals import NOT_RUN
from .._values.messages import Message, copied
from .._values.records import SESSION_STATE, Histories, RunLog, Turn
from .._values.results import ChatId
from .context import Chat
from .history import STATE, Changes, Home, Link, Memory, Pair, Source
from .run import Run
from .settings import Change, patch_between
from .user_values import pin

NO_RESULT = "The turn stopped before this call had a result. It may or may not have run."


class Session:
    """The session as one pass through a queue sees it."""

    def __init__(self, run: Run, log: RunLog, graph: Graph) -> None:
        self._run, self._log, self._graph = run, log, graph
        self._before: Histories = {}
        self._turns: dict[ChatId, Histories] = {}
        """What each of this run's chats has added, by its id."""
        self._is_loaded = False

    async def load(self) -> None:
        if not self._is_loaded:
            self._before = await self._log.session()
            stored = {} if self._run.is_new else await self._log.turns()
            self._turns = stored | self._turns
            self._is_loaded = True

    def has_turn_of(self, chat_id: ChatId) -> bool:
        return chat_id in self._turns

    def memory(self, chat: int, journal: Journal, behind: Source) -> TurnMemory:
        # A chat that was begun in store format 1 saw only its nearest prerequisite, and must ask the same again.
        if self._graph.prerequisites[chat] and pin(self._run, journal, "sees every turn", not journal.has_effects):
            behind = _History(self, chat, behind)
        self._doubt_again(chat, journal)
        return TurnMemory(behind)

    def _doubt_again(self, chat: int, journal: Journal) -> None:
        """This attempt may run a call that waited for approval, and crash before it can store its turn."""
        stored = self._turns.get(journal.chat_id)
        if not stored or self._run.is_closed or journal.is_final:
            return
        turn = {names: [*messages[:-1], *map(_in_doubt, messages[-1:])] for names, messages in stored.items()}
        if turn != stored:
            self._turns[journal.chat_id] = turn
            self._run.post(Turn(journal.chat_id, self._graph.rank[chat], turn, {}, False))

    def history(self, chat: int, home: Home, peer: Any) -> list[Message]:
        """The session when the run began, and then the turns of the chats that this one waited for."""
        names = (home.name, peer.name)
        messages = list(self._before.get(names, _given(home, peer)))
        for ancestor in reversed(list(self._graph.ancestors(chat))):
            messages += self._turns.get(self._graph.ids[ancestor], {}).get(names, ())
        return messages

    def save(self, index: int, chat: Chat, *, is_whole: bool) -> None:
        """Store the chat's turn, in place of what an earlier attempt stored."""
        journal, memory = chat.journal, chat.memory
        assert isinstance(memory, TurnMemory)
        if self._run.is_closed or (journal.is_final and (journal.chat_id in self._turns or not is_whole)):
            return
        if journal.holds_back_a_change and not is_whole:
            return
        added: Histories = {}
        beginnings: Histories = {}
        for (home, peer), messages in memory.turn().items():
            names = (home.name, peer.name)
            added.setdefault(names, []).extend(copied(messages))
            if names not in self._before and (given := _given(home, peer)):
                beginnings[names] = given
        change = dict(chat.changes or ()).get(STATE)
        if isinstance(change, Change):
            added[SESSION_STATE] = [patch_between(change.before.state, change.after.state)]
        # An opening that got no answer is left out, since it may be the very thing that the provider refuses.
        if is_whole or any(len(messages) > 1 for messages in added.values()):
            self._turns[journal.chat_id] = added
            self._run.post(Turn(journal.chat_id, self._graph.rank[index], added, beginnings, is_whole))


def _in_doubt(message: Message) -> Message:
    results = message.get("tool_responses") if message else None
    if not results or all(result.get("content") != NOT_RUN for result in results):
        return message
    return reply_with([r | {"content": NO_RESULT} if r.get("content") == NOT_RUN else r for r in results])


def reply_with(results: list[Message]) -> Message:
    return {"role": "tool", "tool_responses": results, "content": "\n\n".join(str(r["content"]) for r in results)}


def _given(home: Any, peer: Any) -> list[Message]:
    """The history that the agent's constructor was given."""
    return (home.initial or {}).get(peer, []) if isinstance(home, Home) else []


class _History:
    def __init__(self, session: Session, chat: int, behind: Source) -> None:
        self._session, self._chat, self._behind = session, chat, behind

    def find(self, home: Home, peer: Any) -> Link | None:
        link = self._behind.find(home, peer)
        messages = self._session.history(self._chat, home, peer)
        if link is None or len(link.messages) >= len(messages):
            return link
        # A prerequisite started afresh, or ran beside another.
        return link.snapshot(messages)

    def peers(self, home: Home) -> Iterable[Any]:
        return self._behind.peers(home)


class TurnMemory(Memory):
    """It also keeps all that the chat and its nested chats add to each transcript, even if they clear it later."""

    __slots__ = ("_added", "_counted", "tool_results")

    def __init__(self, behind: Source) -> None:
        super().__init__(behind)
        self._added: dict[Pair, list[Message]] = {}
        self._counted: dict[Pair, list[Message]] = {}
        """Each transcript as it was when `_added` was last brought up to date."""
        self.tool_results: dict[str, dict[int, Message]] = {}
        """By the digest of a message's tool calls, and then by the call's position."""

    def link(self, home: Home, peer: Any) -> Link:
        is_new = (home, peer) not in self.own
        link = super().link(home, peer)
        if is_new:
            self._counted[home, peer] = list(link.messages)
        return link

    def emptied(self, home: Home, peer: Any) -> Link:
        if (home, peer) in self.own:
            self._count((home, peer))
        self._counted[home, peer] = []
        return super().emptied(home, peer)

    def stop_borrowing(self, pair: Pair) -> None:
        """The old messages are known by their identity, in case a callback removes some."""
        self._count(pair)
        super().stop_borrowing(pair)
        self._counted[pair] = list(self.own[pair].messages)

    def absorb(self, changes: Changes) -> None:
        """The nested chats have handed in their turns already."""
        super().absorb(changes)
        self._counted.update((pair, list(self.own[pair].messages)) for pair in changes)

    def inherited(self, pair: Pair) -> int:
        """How many messages at the start of this transcript were there before the chat."""
        before = self._behind.find(*pair) if isinstance(pair[0], Home) else None
        if before is None or self.own[pair].messages[: len(before.messages)] != before.messages:
            return 0
        return len(before.messages)

    def inherit(self, link: Link, count: int) -> None:
        """Take the first messages of a transcript that a replay has restored as older than the chat."""
        pair = next(pair for pair, own in self.own.items() if own is link)
        self._counted.setdefault(pair, link.messages[:count])

    def take_turn_of(self, nested: Memory) -> None:
        assert isinstance(nested, TurnMemory)
        for pair, messages in nested.turn().items():
            if pair in self.own:
                self._count(pair)
            self._added.setdefault(pair, []).extend(messages)

    def turn(self) -> dict[Pair, list[Message]]:
        for pair in list(self.own):
            self._count(pair)
        return {pair: messages + self._closing(messages[-1]) for pair, messages in self._added.items() if messages}

    def _count(self, pair: Pair) -> None:
        messages = self.own[pair].messages
        self._added.setdefault(pair, []).extend(_after(self._counted.get(pair, []), messages))
        self._counted[pair] = list(messages)

    def _closing(self, last: Message) -> list[Message]:
        """The results of tool calls that were begun, if the chat stopped before it could send them."""
        calls = last.get("tool_calls")
        finished = self.tool_results.get(digest(calls)) if calls else None
        if not calls or finished is None:
            return []
        results = [
            finished.get(index) or {"tool_call_id": call.get("id"), "role": "tool", "content": NO_RESULT}
            for index, call in enumerate(calls)
        ]
        return [reply_with(results)]


def _after(old: list[Message], messages: list[Message]) -> list[Message]:
    """The messages that follow the old ones, of which a callback may have removed some, or made copies."""
    if messages[: len(old)] == old or list(map(_said, messages[: len(old)])) == list(map(_said, old)):
        return messages[len(old) :]
    known = set(map(id, old))
    start = max((index + 1 for index, message in enumerate(messages) if id(message) in known), default=0)
    return messages[start:]


def _said(message: Message) -> tuple[Any, Any]:
    return message.get("content"), message.get("tool_calls")


def tool_results(memory: Memory, calls: list[Message]) -> dict[int, Message]:
    """Where to put each call's result as it comes, so that a session has it even if another call stops the chat."""
    results: dict[int, Message] = {}
    if isinstance(memory, TurnMemory):
        memory.tool_results[digest(calls)] = results
    return results
