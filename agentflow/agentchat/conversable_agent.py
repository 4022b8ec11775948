"""`ConversableAgent`: configuration, and thin methods over the engine. A chat's state is never kept here."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from .._chat import summary
from .._chat.hooks import STATE_HOOK
from .._concurrency.bridge import block
from .._console.listener import report
from .._queue.options import OptionKeywords, Options
from .._queue.participant import stock_methods
from .._queue.plan import Queue
from .._run.api import blocking, run_queue
from .._run.execute import Job
from .._tools.tool import NeedsApproval
from .._values.answers import STOP_WORD
from .._values.errors import ConfigAssertion, ConfigError
from .._values.left_out import NO_SUBMODULES, explain_missing
from .._values.messages import Message, copied, text_of
from .._values.results import ChatId, ChatResult
from .._values.usage import UsageSummary
from ..llm_config import LLMConfig
from ..oai.client import OpenAIWrapper
from ._ask import ask, asker_of
from ._messaging import Messaging
from ._replying import STOCK_REPLIES, STOCK_REPLIES_WITH_CODE, Replying, as_patched
from ._swarming import Swarming
from ._tooling import Tooling, _name_of, plain_schema_of
from .agent import Agent, LLMAgent
from .chat import _as_list, a_initiate_chats, initiate_chats

if TYPE_CHECKING:
    from ..io.run_response import AsyncRunIterResponse, AsyncRunResponse, RunIterResponse, RunResponse
    from ._run_calls import RunCall
    from .group.context_variables import ContextVariables
    from .group.handoffs import Handoffs

__all__ = ["Agent", "ConversableAgent", "register_function"]
__path__ = NO_SUBMODULES

T = TypeVar("T")

Prompt = str | Message | list[Any]
HumanInputMode = Literal["ALWAYS", "NEVER", "TERMINATE"]
SummaryMethod = str | Callable[..., Any] | None
Opening = Message | str | Callable[..., Any] | None

creation_watchers: list[Callable[[Any], None]] = []
"""Each is called with every new agent."""


class AgentKeywords(TypedDict, total=False):
    """The arguments that every stock subclass passes on to `ConversableAgent`."""

    chat_messages: Mapping[Any, list[Message]] | None
    functions: Callable[..., Any] | Iterable[Callable[..., Any]] | None
    update_agent_state_before_reply: Callable[..., Any] | Iterable[Callable[..., Any]] | None


class ReplyKeywords(AgentKeywords, total=False):
    """`AgentKeywords`, and the arguments that `UserProxyAgent` has in its own signature."""

    function_map: Mapping[str, Callable[..., Any]] | None
    code_execution_config: dict[str, Any] | Literal[False] | None
    default_auto_reply: Message | str | None


@stock_methods
class ConversableAgent(Messaging, Replying, Tooling, Swarming, LLMAgent):
    """An agent that replies from a person, a tool, code or a model. Any number of chats may share it at once."""

    DEFAULT_CONFIG: Any = False
    MAX_CONSECUTIVE_AUTO_REPLY = 100
    DEFAULT_SUMMARY_METHOD = "last_msg"

    def __init__(
        self,
        name: str,
        system_message: str | list[Any] | None = "You are a helpful AI Assistant.",
        is_termination_msg: Callable[[Message], Any] | None = None,
        max_consecutive_auto_reply: int | None = None,
        human_input_mode: HumanInputMode = "TERMINATE",
        function_map: Mapping[str, Callable[..., Any]] | None = None,
        code_execution_config: dict[str, Any] | Literal[False] | None = False,
        llm_config: Mapping[str, Any] | Literal[False] | None = None,
        default_auto_reply: Message | str | None = "",
        description: str | None = None,
        chat_messages: Mapping[Any, list[Message]] | None = None,
        silent: bool | None = None,
        *,
        functions: Callable[..., Any] | Iterable[Callable[..., Any]] | None = None,
        update_agent_state_before_reply: Callable[..., Any] | Iterable[Callable[..., Any]] | None = None,
        context_variables: ContextVariables | None = None,
        handoffs: Handoffs | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"An agent's name must be a str, not {type(name).__name__}.")
        if human_input_mode not in ("ALWAYS", "NEVER", "TERMINATE"):
            raise ConfigError(f"`human_input_mode` is 'ALWAYS', 'NEVER' or 'TERMINATE', not {human_input_mode!r}.")
        self._name, self.silent, self._default_auto_reply = name, silent, default_auto_reply
        self._home.start(name, chat_messages)
        if context_variables is not None:
            self._own_variables = context_variables
        if handoffs is not None:
            self.handoffs = handoffs
        self._is_termination_msg = is_termination_msg or _says_terminate
        code = code_execution_config
        self._code_execution_config = dict(code) if isinstance(code, dict) else code
        settings = self._live_settings
        settings.system_message = [{"content": system_message, "role": "system"}]
        settings.description = system_message if description is None else description  # type: ignore[assignment]
        settings.human_input_mode = human_input_mode
        limit = max_consecutive_auto_reply
        settings.max_auto_replies = self.MAX_CONSECUTIVE_AUTO_REPLY if limit is None else limit
        stock = STOCK_REPLIES if code is False else STOCK_REPLIES_WITH_CODE
        settings.reply_entries = as_patched(ConversableAgent, stock)
        settings.function_map = {self._assert_valid_name(key): value for key, value in (function_map or {}).items()}
        self._validate_llm_config(llm_config)
        for hook in _listed(update_agent_state_before_reply):
            self.register_hook(STATE_HOOK, hook)
        self._own_functions = tuple(_listed(functions))
        for function in self._own_functions:
            schema = plain_schema_of(function)
            self.update_tool_signature(schema, is_remove=False)
            settings.offered[schema["function"]["name"]] = function
        for watcher in creation_watchers:
            watcher(self)

    def _validate_llm_config(self, llm_config: Any) -> None:
        if llm_config is None:
            llm_config = LLMConfig.get_current_llm_config() or self.DEFAULT_CONFIG
        if llm_config is not False and not isinstance(llm_config, Mapping):
            raise ConfigAssertion(f"`llm_config` must be a dict, False or None, not {type(llm_config).__name__}.")
        if llm_config is False:
            self.llm_config, self.client = False, None
            return
        config = llm_config.model_dump() if isinstance(llm_config, LLMConfig) else copied(dict(llm_config))
        if not config or config.get("config_list") == [] or config.get("model") == "":
            raise ConfigError(f"The `llm_config` of {self.name!r} names no model. For an agent with none, pass False.")
        self.llm_config = llm_config.copy() if isinstance(llm_config, LLMConfig) else config
        self.client = OpenAIWrapper(**config)

    def initiate_chat(
        self,
        recipient: ConversableAgent,
        clear_history: bool = True,
        silent: bool | None = False,
        cache: Any = None,
        max_turns: int | None = None,
        summary_method: SummaryMethod = DEFAULT_SUMMARY_METHOD,
        summary_args: dict[str, Any] | None = {},  # noqa: B006
        message: Opening = None,
        **kwargs: Any,
    ) -> ChatResult:
        """One chat, to its end. `kwargs` are the other keys of a queue's entry."""
        keys = (recipient, clear_history, silent, cache, max_turns, summary_method, summary_args, message)
        return block(lambda: _lone_chat(self, keys, kwargs, is_async=False))

    async def a_initiate_chat(
        self,
        recipient: ConversableAgent,
        clear_history: bool = True,
        silent: bool | None = False,
        cache: Any = None,
        max_turns: int | None = None,
        summary_method: SummaryMethod = DEFAULT_SUMMARY_METHOD,
        summary_args: dict[str, Any] | None = {},  # noqa: B006
        message: Opening = None,
        **kwargs: Any,
    ) -> ChatResult:
        """The async form of `initiate_chat`."""
        keys = (recipient, clear_history, silent, cache, max_turns, summary_method, summary_args, message)
        return await _lone_chat(self, keys, kwargs, is_async=True)

    @overload
    def ask(
        self,
        message: Prompt,
        *,
        output_type: type[T],
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[T]: ...
    @overload
    def ask(
        self,
        message: Prompt,
        *,
        output_type: Any = None,
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[Any]: ...
    def ask(
        self,
        message: Prompt,
        *,
        output_type: Any = None,
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[Any]:
        """`a_ask` for plain code."""
        given = Options.from_keywords(options)
        asker = asker_of(self, ConversableAgent)
        return block(lambda: ask(asker, self, message, output_type, chat_id, max_tool_rounds, given, is_async=False))

    @overload
    async def a_ask(
        self,
        message: Prompt,
        *,
        output_type: type[T],
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[T]: ...
    @overload
    async def a_ask(
        self,
        message: Prompt,
        *,
        output_type: Any = None,
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[Any]: ...
    async def a_ask(
        self,
        message: Prompt,
        *,
        output_type: Any = None,
        chat_id: ChatId | None = None,
        max_tool_rounds: int = 25,
        **options: Unpack[OptionKeywords],
    ) -> ChatResult[Any]:
        """Ask this agent one question, in one silent chat. Its tool calls are run until it answers.

        The result's `summary` is the answer's text, and its `output` is the answer as `output_type`. The options are
        those of `a_initiate_chats`. With a `session`, the question continues this agent's conversation.
        """
        given = Options.from_keywords(options)
        asker = asker_of(self, ConversableAgent)
        return await ask(asker, self, message, output_type, chat_id, max_tool_rounds, given, is_async=True)

    def initiate_chats(self, chat_queue: Queue, **options: Unpack[OptionKeywords]) -> list[ChatResult]:
        """`agentflow.initiate_chats`, with this agent as each missing `sender`."""
        results = initiate_chats(self._check_chat_queue_for_sender(chat_queue), **options)
        self._keep_results(results, options)
        return results

    async def a_initiate_chats(self, chat_queue: Queue, **options: Unpack[OptionKeywords]) -> dict[ChatId, ChatResult]:
        """The async form of `initiate_chats`."""
        results = await a_initiate_chats(self._check_chat_queue_for_sender(chat_queue), **options)
        self._keep_results(results, options)
        return results

    def _check_chat_queue_for_sender(self, chat_queue: Queue) -> Queue:
        chat_queue = _as_list(chat_queue)
        if not isinstance(chat_queue, Sequence):
            return chat_queue  # The planner says what is wrong with it.
        return [{**c, "sender": c.get("sender") or self} if isinstance(c, Mapping) else c for c in chat_queue]

    def _keep_results(self, results: Any, options: OptionKeywords) -> None:
        if options.get("scope") is None and options.get("session") is None:
            self._live_settings.finished_chats = results

    def get_chat_results(self, chat_index: Any = None) -> Any:
        """The results of this agent's latest `initiate_chats`, or one of them."""
        results = self._live_settings.finished_chats
        if results is None:
            raise AttributeError(f"{self.name!r} has not run initiate_chats.")
        return results if chat_index is None else results[chat_index]

    def run(self, recipient: ConversableAgent | None = None, *args: Any, **kwargs: Any) -> RunResponse:
        """AG2's `initiate_chat` in the background. With no `recipient`, a stand-in user runs the agent's tools."""
        from ..io.run_response import RunResponse

        call = self._call(recipient, args, kwargs)
        return RunResponse(call.run, call.agents)

    async def a_run(self, recipient: ConversableAgent | None = None, *args: Any, **kwargs: Any) -> AsyncRunResponse:
        """The async form of `run`."""
        from ..io.run_response import AsyncRunResponse

        call = self._call(recipient, args, kwargs)
        return AsyncRunResponse(call.a_run, call.agents)

    def run_iter(
        self,
        recipient: ConversableAgent | None = None,
        *args: Any,
        yield_on: Sequence[type] | None = None,
        **kwargs: Any,
    ) -> RunIterResponse:
        """`run`, a step at a time: the chat waits at each event of the classes in `yield_on`, by default at all."""
        from ..io.run_response import RunIterResponse

        call = self._call(recipient, args, kwargs)
        return RunIterResponse(call.run, call.agents, yield_on)

    def a_run_iter(
        self,
        recipient: ConversableAgent | None = None,
        *args: Any,
        yield_on: Sequence[type] | None = None,
        **kwargs: Any,
    ) -> AsyncRunIterResponse:
        """The async form of `run_iter`."""
        from ..io.run_response import AsyncRunIterResponse

        call = self._call(recipient, args, kwargs)
        return AsyncRunIterResponse(call.a_run, call.agents, yield_on)

    def _call(self, recipient: ConversableAgent | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RunCall:
        from ._run_calls import RunCall

        return RunCall(self, recipient, args, kwargs, ConversableAgent)

    def sequential_run(self, chat_queue: Queue) -> list[RunResponse]:
        """The chats in the background, one after another, each with the summaries before it and its own response."""
        from ._run_calls import in_sequence

        return in_sequence(self._check_chat_queue_for_sender(chat_queue), is_async=False)

    async def a_sequential_run(self, chat_queue: Queue) -> list[AsyncRunResponse]:
        """The async form of `sequential_run`."""
        from ._run_calls import in_sequence

        return in_sequence(self._check_chat_queue_for_sender(chat_queue), is_async=True)

    def _summarize_chat(
        self, summary_method: SummaryMethod, summary_args: Any, recipient: Any = None, cache: Any = None
    ) -> Any:
        return blocking(summary._summarize_chat, self, summary_method, summary_args, recipient, cache)

    def _reflection_with_llm(
        self, prompt: str, messages: list[Message], llm_agent: Any = None, cache: Any = None, role: str | None = None
    ) -> Any:
        return blocking(summary._reflection_with_llm, self, prompt, messages, llm_agent, cache, role)

    @staticmethod
    def _last_msg_as_summary(sender: Any, recipient: Any, summary_args: Any) -> str:
        return summary.last_message(sender, recipient)

    @staticmethod
    def _reflection_with_llm_as_summary(sender: Any, recipient: Any, summary_args: dict[str, Any]) -> Any:
        return blocking(summary.reflection, sender, recipient, summary_args)

    def reset(self) -> None:
        """Forget every conversation and all usage, and put each reply function's `config` back."""
        self.clear_history()
        self.reset_consecutive_auto_reply_counter()
        self.stop_reply_at_receive()
        if self.client is not None:
            self.client.clear_usage_summary()
        for entry in self._live_settings.reply_entries:
            if entry["reset_config"] is not None:
                entry["reset_config"](entry["config"])
            elif entry["init_config"] is not None:
                entry["config"] = copy.copy(entry["init_config"])

    def register_model_client(self, model_client_cls: type, **kwargs: Any) -> None:
        """Serve the configs whose `model_client_cls` names this class. `kwargs` go to its constructor."""
        if self.client is None:
            raise ConfigError(f"Agent {self.name!r} has no `llm_config` that names {model_client_cls.__name__}.")
        self.client.register_model_client(model_client_cls, **kwargs)

    def get_actual_usage(self) -> UsageSummary | None:
        """What this agent's model calls have cost over its lifetime, without cached replies."""
        return self.client.actual_usage_summary if self.client else None

    def get_total_usage(self) -> UsageSummary | None:
        """What this agent's model calls would have cost over its lifetime if none had been cached."""
        return self.client.total_usage_summary if self.client else None

    def print_usage_summary(self, mode: str | list[str] = ["actual", "total"]) -> None:  # noqa: B006
        """Print cost and tokens by model: "actual" leaves out cached replies, and "total" includes them."""
        if self.client is None:
            text = f"Agent {self.name!r} has no model, and so no cost."
            report("conversable_agent_usage_summary_no_cost_incurred", text, recipient=self.name)
        else:
            report("conversable_agent_usage_summary", f"Agent {self.name!r}:", recipient=self.name)
            self.client.print_usage_summary(mode)


_NAMED = ("recipient", "clear_history", "silent", "cache", "max_turns", "summary_method", "summary_args", "message")


async def _lone_chat(sender: Any, named: tuple[Any, ...], more: dict[str, Any], *, is_async: bool) -> ChatResult:
    keys = {**more, **dict(zip(_NAMED, named, strict=True)), "sender": sender}
    [result] = (await run_queue(Job([keys], Options(), is_async, lone=True))).values()
    return replace(result, chat_id=more.get("chat_id"))


def _listed(given: Callable[..., Any] | Iterable[Callable[..., Any]] | None) -> Iterable[Callable[..., Any]]:
    return [given] if callable(given) else given or ()


def _says_terminate(message: Message) -> bool:
    return text_of(message.get("content")) == STOP_WORD


def register_function(
    f: Callable[..., Any],
    *,
    caller: ConversableAgent,
    executor: ConversableAgent,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool = False,
    needs_approval: NeedsApproval = False,
    parallel: bool | None = None,
    timeout: float | None = None,
) -> None:
    """Offer `f` to the caller's model, and let the executor run it. The options are `register_for_execution`'s.

    A tool never gets a value that the model did not send. So NaN, infinity, `true` for a number, a fraction for a
    `str`, a number for a date, a key with two values and a number that a `float` would change all go back to the model
    as errors.
    """
    caller.register_for_llm(name=name, description=description)(f)
    executor.register_for_execution(
        name=name, idempotent=idempotent, needs_approval=needs_approval, parallel=parallel, timeout=timeout
    )(f)
    caller._executor_of = {**caller._executor_of, name or _name_of(f): executor}


def __getattr__(name: str) -> Any:
    if name != "UpdateSystemMessage":
        raise explain_missing(__name__, name)
    from .group.context_str import UpdateSystemMessage

    return UpdateSystemMessage
