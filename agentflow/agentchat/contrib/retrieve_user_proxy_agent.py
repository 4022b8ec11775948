"""An agent that puts a question to a model together with the passages that may answer it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

from agentflow import Agent, ConfigError, ConversableAgent, GroupChatManager, UserProxyAgent, current_chat
from agentflow.coding import MarkdownCodeExtractor
from agentflow.token_count_utils import count_token

from ._corpus import Corpus
from ._support import Message, digest, is_tool_traffic, journalled, text_of

__all__ = ["PROMPT_CODE", "PROMPT_DEFAULT", "PROMPT_QA", "RetrieveUserProxyAgent"]

_ASK_FOR_MORE = "If they are not enough, write only `UPDATE CONTEXT`, and you will get other passages."
_USE_PASSAGES = f"Answer the question below with the help of the passages that follow it. {_ASK_FOR_MORE}\n"
_CODE = "Put any code in a fenced block that names its language. Install nothing: all that you need is there.\n"
_QUESTION = "\nQuestion: {input_question}\n\nPassages:\n{input_context}"
PROMPT_QA = f"{_USE_PASSAGES}Keep the answer as short as you can.\n{_QUESTION}"
PROMPT_CODE = f"{_USE_PASSAGES}{_CODE}{_QUESTION}"
PROMPT_DEFAULT = f"{_USE_PASSAGES}{_CODE}End by naming the sources you used.\n{_QUESTION}\nSources: {{input_sources}}"

_PROMPTS = {"default": PROMPT_DEFAULT, "qa": PROMPT_QA, "code": PROMPT_CODE}
_MORE = "UPDATE CONTEXT"
_WIDENINGS = (1, 3, 9)
"""When all that was found has been shown, a search is repeated for this many times as many results."""

_own_search: ContextVar[tuple[object, dict[str, Any]] | None] = ContextVar("agentflow_search", default=None)
"""The agent and the state of the search that is being set up. Parallel tools of one chat each have their own."""


class _InSearch:
    """An attribute that AutoGen keeps on the agent, and that here belongs to the chat's search."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: RetrieveUserProxyAgent | None, owner: type) -> Any:
        return self if agent is None else agent._search.get(self._name, self._default)

    def __set__(self, agent: RetrieveUserProxyAgent, value: Any) -> None:
        agent._search[self._name] = value


class RetrieveUserProxyAgent(UserProxyAgent):
    """Start a chat with `message=agent.message_generator, problem=...`, and perhaps `n_results` and `search_string`.

    If the model answers `UPDATE CONTEXT`, it gets the next chunks. These are the keys of `retrieve_config`:

    - `docs_path`: folders, files and URLs, of which a download may have 50 MB. Without it, the collection must
        exist.
    - `custom_text_types`, `recursive`: which files of a folder are read. Hidden files and links out of it never are.
    - `task`, `customized_prompt`: `"qa"`, `"code"`, or your text with `{input_question}` and `{input_context}`.
    - `collection_name`: if it holds documents from elsewhere, `get_or_create` adds to them and `overwrite` replaces
        them.
    - `new_docs`: False embeds every chunk again.
    - `chunk_token_size` (400), `chunk_mode`, `must_break_at_empty_line`, `custom_text_split_function`: how text is
        split.
    - `context_max_tokens`, `custom_token_count_function`: the most that one prompt's chunks add up to.
    - `distance_threshold`: leaves out chunks at this distance or more, where 0 is the same meaning and 2 is
        unrelated.
    - `update_context`, `customized_answer_prefix`: whether the model can ask for more, and how an answer must begin.
    - `embedding_model`, `embedding_function`: an ONNX model's repository or folder, or your function from texts to
        vectors. A budget does not see what that function spends.
    - `vector_db`, `db_config`: any `VectorDB`, or the arguments of `SQLiteVectorDB`, which `"chroma"` also means.
        For Chroma itself, install the `chroma` extra and give a `ChromaVectorDB` or a `client`. There, every scope
        reads the collection that you name, unless there is a `docs_path`.

    The default model turns off the telemetry of ONNX Runtime and Hugging Face. If you import either first, set
    `ORT_DISABLE_TELEMETRY=1` and `HF_HUB_DISABLE_TELEMETRY=1` yourself.
    """

    problem = _InSearch("")
    n_results = _InSearch(20)
    search_string = _InSearch("")
    _results = _InSearch(())
    _doc_ids = _InSearch(())

    def __init__(
        self,
        name: str = "RetrieveChatAgent",
        human_input_mode: Literal["ALWAYS", "NEVER", "TERMINATE"] = "ALWAYS",
        is_termination_msg: Callable[[Message], Any] | None = None,
        retrieve_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        is_last = is_termination_msg or self._is_an_answer
        super().__init__(name, is_termination_msg=is_last, human_input_mode=human_input_mode, **kwargs)
        self._retrieve_config = config = dict(retrieve_config or {})
        self._task = config.get("task", "default").lower()
        self._model = config.get("model", "gpt-4")
        self.customized_prompt = config.get("customized_prompt")
        if self._task not in _PROMPTS and not self.customized_prompt:
            raise ConfigError(f"The `task` is 'default', 'qa' or 'code', not {self._task!r}.")
        self.customized_answer_prefix = config.get("customized_answer_prefix", "").upper()
        self.update_context = config.get("update_context", True)
        self.custom_token_count_function = config.get("custom_token_count_function", count_token)
        self._context_max_tokens = int(config.get("context_max_tokens", self.get_max_tokens(self._model) * 0.8))
        self._corpus = Corpus(config, self._context_max_tokens)
        self._vector_db = self._corpus.db
        self._outside_chats: dict[str, Any] = {}
        self.register_reply(Agent, RetrieveUserProxyAgent._generate_retrieve_user_reply, position=2)
        self.register_hook("process_message_before_send", self._pass_on_a_persons_request)

    @staticmethod
    def get_max_tokens(model: str = "gpt-3.5-turbo") -> int:
        """The size that the default `context_max_tokens` is four fifths of."""
        sizes = {"32k": 32_000, "16k": 16_000, "gpt-4": 8000}
        return next((size for part, size in sizes.items() if part in model), 4000)

    @staticmethod
    def message_generator(sender: RetrieveUserProxyAgent, recipient: Any, context: Mapping[str, Any]) -> str:
        """The opening message for the context's `problem`, `n_results` and `search_string`."""
        problem = context.get("problem")
        if not isinstance(problem, str) or not problem.strip():
            raise ConfigError("`message_generator` needs a `problem`: the question to search for.")
        search = {key: context[key] for key in ("problem", "n_results", "search_string") if key in context}
        token = _own_search.set((sender, search))
        try:
            message = sender._generate_message(sender._next_passages(problem) or "(Nothing was found.)")
        finally:
            _own_search.reset(token)
        sender._search.clear()
        sender._search.update(search)
        return message

    def retrieve_docs(self, problem: str, n_results: int = 20, search_string: str = "") -> None:
        """Search, and leave the `QueryResults` in `self._results`. Override this to search somewhere else."""
        self._results = _as_data(self._corpus.search(problem, n_results, search_string))

    @property
    def _search(self) -> dict[str, Any]:
        own, chat = _own_search.get(), current_chat()
        if own is not None and own[0] is self:
            return own[1]
        if chat is None:
            return self._outside_chats
        # A program may write the opening message first, and start the chat with it afterwards.
        begun = dict(self._outside_chats) if chat.scope is None else {}
        search: dict[str, Any] = chat.state.setdefault(f"agentflow.retrieval:{self.name}", begun)
        return search

    def _next_passages(self, query: str) -> str:
        """The nearest passages that the model has not seen. The journal has them, whatever becomes of the files."""
        for factor in _WIDENINGS:
            wanted = (query, self.n_results * factor, self.search_string)
            self._results = journalled(f"retrieve {digest(self.name, wanted)}", partial(self._found, *wanted))
            passages = self._get_context(self._results)
            if passages or len(self._results[0]) < wanted[1]:
                break
        return passages

    def _found(self, query: str, n_results: int, search_string: str) -> Any:
        self.retrieve_docs(query, n_results, search_string)
        self._results = results = _as_data(self._results)
        return results

    def _get_context(self, results: Any) -> str:
        passages: list[str] = []
        sources, room = [], self._context_max_tokens
        for document, _ in results[0]:
            if document["id"] in self._doc_ids:
                continue
            text = document["content"]
            tokens = self.custom_token_count_function(text, self._model)
            if tokens > room and passages:
                break
            while tokens > room and text:  # Part of the best passage is more use than none.
                text = text[: len(text) * 9 // 10]
                tokens = self.custom_token_count_function(text, self._model)
            room -= tokens
            passages.append(text)
            sources.append((document.get("metadata") or {}).get("source"))
            self._doc_ids = [*self._doc_ids, document["id"]]
        self._search["sources"] = [str(source) for source in dict.fromkeys(sources) if source]
        return "\n\n".join(passages)

    def _generate_message(self, doc_contents: str, task: str | None = None) -> str:
        if not doc_contents:
            return "TERMINATE"
        prompt: str = self.customized_prompt or _PROMPTS[task or self._task]
        sources = ", ".join(self._search.get("sources", ()))
        return prompt.format(input_question=self.problem, input_context=doc_contents, input_sources=sources)

    def _check_update_context(self, message: Message | str) -> tuple[bool, bool]:
        """Whether it asks for other passages, and whether it lacks the `customized_answer_prefix`."""
        text = _text(message).upper()
        asks = _MORE in text[:20] or _MORE in text[-20:]
        return asks, self.customized_answer_prefix not in text

    def _is_an_answer(self, message: Message) -> bool:
        blocks = MarkdownCodeExtractor().extract_code_blocks(_text(message))
        if is_tool_traffic(message) or any(block.language == "python" for block in blocks):
            return False
        return not (self.update_context and any(self._check_update_context(message)))

    def _generate_retrieve_user_reply(
        self, messages: list[Message] | None = None, sender: Any = None, config: Any = None
    ) -> tuple[bool, str | None]:
        last = (messages or self.chat_messages[sender])[-1]
        asks, is_partial = self._check_update_context(last)
        if not (self.update_context and self.problem and (asks or is_partial)) or is_tool_traffic(last):
            return False, None
        if asks:
            return True, self._start_over(sender, self._next_passages(self.problem))
        # A partial answer is a step on the way, so the next search is for its first sentence.
        finding = re.split(r"(?<=[.!?])\s+", _text(last).strip())[0]
        findings = self._search["findings"] = list(dict.fromkeys([*self._search.get("findings", ()), finding]))
        passages = self._next_passages(finding or self.problem)
        return True, self._start_over(sender, passages and "\n".join([passages, *findings]))

    def _pass_on_a_persons_request(self, sender: Any, message: Any, recipient: Any, silent: bool) -> Any:
        if not (self.update_context and self.problem and _text(message).strip().upper() == _MORE):
            return message
        return self._start_over(recipient, self._next_passages(self.problem))

    def _start_over(self, peer: Any, passages: str) -> str:
        """The old passages leave the history, since the model has room for only one set."""
        if passages and isinstance(peer, ConversableAgent) and not isinstance(peer, GroupChatManager):
            self.clear_history(peer)
            peer.clear_history(self)
        return self._generate_message(passages)

    def run_code(self, code: str | None, **kwargs: Any) -> Any:
        """Refuses to install packages."""
        if re.match(r"\s*!?\s*pip3?\s+install\b", code or ""):
            return 0, "Nothing was installed. All the packages that you need are there.", None
        return super().run_code(code, **kwargs)


def _text(message: Message | str) -> str:
    return text_of(message.get("content") if isinstance(message, dict) else message)


def _as_data(results: Any) -> list[list[Any]]:
    """The results as JSON values, without vectors. An override may also give them in Chroma's columns."""
    if isinstance(results, Mapping):
        rows = zip(results["ids"][0], results["documents"][0], strict=True)
        results = [[({"id": id, "content": content}, 0) for id, content in rows]]
    hits = results[0] if results else ()
    return [[[{key: doc.get(key) for key in ("id", "content", "metadata")}, float(distance)] for doc, distance in hits]]
