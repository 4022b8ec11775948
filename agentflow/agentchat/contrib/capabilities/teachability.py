"""Memory that lasts from one chat to the next."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from agentflow import ConfigError, ConversableAgent, step
from agentflow.io import IOStream

from .._support import Message, ask, digest, for_plain_text, is_tool_traffic, journalled, text_of
from ..vectordb._protocol import EmbeddingFunction
from ..vectordb.base import Document
from ..vectordb.sqlite import SQLiteVectorDB
from .agent_capability import AgentCapability

__all__ = ["MemoStore", "Teachability"]

_DEFAULT_PATH = "./tmp/teachable_agent_db"
_COLLECTION = "memos"
_ABILITY = "\nYou remember what the user taught you in earlier chats. Notes from then may follow a message."
_NOTES = "\n\nNotes from earlier chats, oldest first, which may help:\n"
_IS_WORTH_KEEPING = (
    "Do not reply to the user's message. Decide whether it states a fact, a preference or advice that would be worth "
    "knowing in a later conversation. A question or a request alone is not. Answer with one word: yes or no."
)
_WRITE_NOTE = (
    "Do not reply to the user's message. Write down the facts, preferences and advice in it as a short note that makes "
    "sense by itself. Keep names and numbers exact. For advice, say which kind of task it is for. Write only the note."
)
_EXAMPLES = {
    "How should I report a measurement?": "Give a measurement with its unit.",
    "How should I solve a problem that has several steps?": "Work through the steps in order, and check the result.",
}

Memo = tuple[str, str, float]
"""What it is found by, what it says, and its distance from the query."""


class MemoStore:
    """Pairs of texts, found by the meaning of the first. Scopes work as in `SQLiteVectorDB`."""

    def __init__(
        self,
        verbosity: int | None = 0,
        reset: bool | None = False,
        path_to_db_dir: str | os.PathLike[str] = _DEFAULT_PATH,
        *,
        embedding_function: EmbeddingFunction | None = None,
        scope: Any = ...,
    ) -> None:
        self.verbosity, self.path_to_db_dir = verbosity, path_to_db_dir
        self._db = SQLiteVectorDB(path=path_to_db_dir, embedding_function=embedding_function, scope=scope)
        if reset:
            self.reset_db()

    def reset_db(self) -> None:
        """Forget this scope's memos."""
        self._db.create_collection(_COLLECTION, overwrite=True)

    def add_input_output_pair(self, input_text: str, output_text: str) -> None:
        """A pair that is there already becomes the newest."""
        metadata = {"output": output_text, "time": time.time()}
        memo: Document = {"id": digest(input_text, output_text), "content": input_text, "metadata": metadata}
        self._db.insert_docs([memo], self._db.create_collection(_COLLECTION), upsert=True)

    def get_related_memos(self, query_text: str, n_results: int, threshold: float) -> list[Memo]:
        """The nearest memos within `threshold`, oldest first, so that a correction follows what it corrects."""
        [hits] = self._db.retrieve_docs([query_text], self._db.create_collection(_COLLECTION), n_results)
        hits.sort(key=lambda hit: _details(hit[0])["time"])
        return [(doc["content"], _details(doc)["output"], distance) for doc, distance in hits if distance < threshold]

    def get_nearest_memo(self, query_text: str) -> Memo | None:
        """None if there are no memos."""
        return next(iter(self.get_related_memos(query_text, 1, float("inf"))), None)

    def list_memos(self) -> list[tuple[str, str]]:
        """Print this scope's memos, and return them."""
        documents = self._db.get_docs_by_ids(None, self._db.create_collection(_COLLECTION))
        memos = [(doc["content"], _details(doc)["output"]) for doc in documents]
        for memo in memos:
            IOStream.get_default().print(repr(memo))
        return memos

    def prepopulate(self) -> None:
        """Add a few harmless examples."""
        for question, answer in _EXAMPLES.items():
            self.add_input_output_pair(question, answer)


def _details(document: Document) -> Mapping[str, Any]:
    return document.get("metadata") or {}


class Teachability(AgentCapability):
    """Notes what an agent is told, and adds the notes that bear on a later message to that message.

    Each message costs one short model call, and a second one if there is something to note.

    Each scope has its own memories, which `MemoStore` lists. `reset_db` clears those of runs with no scope. The output
    of tools and code is never noted, and AutoGen's pickled memos are not read.
    """

    def __init__(
        self,
        verbosity: int | None = 0,
        reset_db: bool | None = False,
        path_to_db_dir: str | os.PathLike[str] = _DEFAULT_PATH,
        recall_threshold: float = 1.5,
        max_num_retrievals: int = 10,
        llm_config: Mapping[str, Any] | None = None,
        *,
        embedding_function: EmbeddingFunction | None = None,
    ) -> None:
        self.verbosity, self.path_to_db_dir, self.llm_config = verbosity, path_to_db_dir, llm_config
        self.recall_threshold, self.max_num_retrievals = recall_threshold, max_num_retrievals
        self.memo_store = MemoStore(verbosity, reset_db, path_to_db_dir, embedding_function=embedding_function)
        self.teachable_agent: ConversableAgent | None = None
        self.analyzer: ConversableAgent | None = None

    def add_to_agent(self, agent: ConversableAgent) -> None:
        llm_config = self.llm_config or agent.llm_config
        if not llm_config:
            raise ConfigError(f"Teachability needs an `llm_config`, since {agent.name!r} has none.")
        self.teachable_agent = agent
        self.analyzer = ConversableAgent("analyzer", llm_config=for_plain_text(llm_config))
        agent.update_system_message(text_of(agent.system_message) + _ABILITY)
        if type(self).process_last_received_message is Teachability.process_last_received_message:
            agent.register_hook("process_all_messages_before_reply", self._before_reply)
        else:
            agent.register_hook("process_last_received_message", self.process_last_received_message)

    def prepopulate_db(self) -> None:
        """Add a few harmless example memos."""
        self.memo_store.prepopulate()

    def process_last_received_message(self, text: Any) -> Any:
        """Learn from this content, and return it with the notes that bear on it."""
        return journalled(f"teachability {digest(text)}", partial(self._with_notes, text))

    async def _before_reply(self, messages: list[Message]) -> list[Message]:
        """What tools and code return is not learned, or any web page could plant a memory."""
        last = messages[-1] if messages else {}
        if last.get("role", "user") == "user" and last.get("content") and not is_tool_traffic(last):
            last["content"] = await self._with_notes(last["content"])
        return messages

    async def _with_notes(self, content: Any) -> Any:
        text = text_of(content)
        if _NOTES in text or text.strip() in ("", "exit", "TERMINATE") or text.startswith("exitcode: "):
            return content
        recall = partial(self.memo_store.get_related_memos, text, self.max_num_retrievals, self.recall_threshold)
        memos = await step(f"recall {digest(text)}", recall, idempotent=True)
        await self._learn(text)
        if not memos or text.rstrip().endswith("TERMINATE"):  # Notes after the stop word would hide it.
            return content
        notes = _NOTES + "\n".join(dict.fromkeys(f"- {note}" for _, note, _ in memos))
        if isinstance(content, list):
            return [*content, {"type": "text", "text": notes}]
        return content + notes

    async def _learn(self, text: str) -> None:
        if self.analyzer is None or self.analyzer.client is None:
            raise ConfigError("Call `add_to_agent` first.")
        verdict = await ask(self.analyzer.client, _IS_WORTH_KEEPING, text, self.teachable_agent)
        if not re.match(r"\W*yes\b", verdict, re.IGNORECASE):
            return
        note = await ask(self.analyzer.client, _WRITE_NOTE, text, self.teachable_agent) or text
        remember = partial(self.memo_store.add_input_output_pair, note, note)
        await step(f"remember {digest(note)}", remember, idempotent=True)
        if self.verbosity:
            IOStream.get_default().print(f"Noted: {note!r}")
