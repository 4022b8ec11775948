"""The part of `ConversableAgent` that holds its reply functions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from .._chat import code_reply, hooks, model_reply, reply, termination, tool_reply
from .._chat.callbacks import call_user
from .._chat.reply import PLACEHOLDER, Reply
from .._concurrency.bridge import is_async
from .._console.iostream import IOStream
from .._queue.participant import own_method, stock_methods
from .._queue.plan import check_nested
from .._run import nested
from .._run.api import awaited, blocking
from .._state.settings import ReplyEntry
from .._values.errors import ConfigError
from .._values.messages import Message
from ._state import AgentState
from .agent import Agent

Messages = list[Message] | None


@stock_methods
class Replying(AgentState):
    def generate_reply(
        self, messages: Messages = None, sender: Agent | None = None, exclude: Any = (), **kwargs: Any
    ) -> Any:
        return blocking(reply.generate_reply, self, messages, sender, exclude, **kwargs)

    async def a_generate_reply(
        self, messages: Messages = None, sender: Agent | None = None, exclude: Any = (), **kwargs: Any
    ) -> Any:
        return await awaited(reply.generate_reply, self, messages, sender, exclude, **kwargs)

    def update_agent_state_before_reply(self, messages: list[Message]) -> None:
        """Run the hooks of that name. Each reply starts with this."""
        blocking(hooks.update_agent_state_before_reply, self, messages)

    @property
    def _reply_func_list(self) -> list[ReplyEntry]:
        settings = self._live_settings
        if not isinstance(settings.reply_entries, list):
            settings.reply_entries = [entry | {"trigger": list(entry["trigger"])} for entry in settings.reply_entries]
        return settings.reply_entries

    @_reply_func_list.setter
    def _reply_func_list(self, entries: list[ReplyEntry]) -> None:
        self._live_settings.reply_entries = entries

    def register_reply(
        self,
        trigger: Any,
        reply_func: Callable[..., Any],
        position: int = 0,
        config: Any = None,
        reset_config: Callable[[Any], object] | None = None,
        *,
        ignore_async_in_sync_chat: bool = False,
        remove_other_reply_funcs: bool = False,
    ) -> None:
        """`reply_func(recipient, messages, sender, config)` returns `(final, reply)`, and may be plain or async.

        The trigger is an agent, a name, a class, a predicate on the sender, or a list of these. A subclass's version of
        a stock reply function takes effect only once it is registered.
        """
        if not (isinstance(trigger, str | list) or callable(trigger) or hasattr(trigger, "generate_reply")):
            raise reply.bad_trigger(trigger)
        entries = self._reply_func_list
        if remove_other_reply_funcs:
            entries.clear()
        entry = _entry(reply_func, trigger, ignore_async_in_sync_chat)
        entries.insert(
            position, entry | {"config": copy.copy(config), "init_config": config, "reset_config": reset_config}
        )

    def replace_reply_func(self, old_reply_func: Callable[..., Any], new_reply_func: Callable[..., Any]) -> None:
        """Put a new reply function in the place of a registered one, with the same trigger and config."""
        for entry in self._reply_func_list:
            if entry["reply_func"] == old_reply_func:
                entry["reply_func"] = new_reply_func
                entry.pop(PLACEHOLDER, None)

    def _match_trigger(self, trigger: Any, sender: Agent | None) -> bool:
        return reply.matches(trigger, sender)

    def register_nested_chats(
        self,
        chat_queue: list[dict[str, Any]],
        trigger: Any,
        reply_func_from_nested_chats: str | Callable[..., Any] = "summary_from_nested_chats",
        position: int = 2,
        use_async: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Reply to `trigger` by running these chats. With `use_async`, entries with ids form a graph.

        A later entry with no message is left out. A callable `message` gets `(recipient, messages, sender, config)`. A
        first entry with `"carryover_config": {"summary_method": "all"}` is also told the outer chat. The other methods
        are `"last_msg"`, `"reflection_with_llm"` and a callable `(agent, messages, summary_args)`.
        """
        own_reply = reply_func_from_nested_chats
        if own_reply != "summary_from_nested_chats" and not callable(own_reply):
            raise ConfigError("`reply_func_from_nested_chats` must be a callable or 'summary_from_nested_chats'.")
        if not callable(own_reply):  # A function of the user's may read any key.
            check_nested(chat_queue)
        if use_async and any(keys.get("chat_id") is None for keys in chat_queue):
            raise ConfigError("With `use_async`, every nested chat needs a `chat_id`.")
        self.register_reply(
            trigger,
            nested.NestedReply(chat_queue, own_reply if callable(own_reply) else None, bool(use_async)),
            position,
            kwargs.get("config"),
            kwargs.get("reset_config"),
            ignore_async_in_sync_chat=bool(use_async and kwargs.get("ignore_async_in_sync_chat")),
        )

    @staticmethod
    def _get_chats_to_run(chat_queue: Any, recipient: Any, messages: Any, sender: Any, config: Any) -> list[Message]:
        return blocking(nested.chats_to_run, chat_queue, recipient, messages, sender, config)

    @staticmethod
    def _summary_from_nested_chats(chat_queue: Any, recipient: Any, messages: Any, sender: Any, config: Any) -> Reply:
        return blocking(nested.summary_from_nested_chats, chat_queue, recipient, messages, sender, config, False)

    @staticmethod
    async def _a_summary_from_nested_chats(
        chat_queue: Any, recipient: Any, messages: Any, sender: Any, config: Any
    ) -> Reply:
        return await awaited(nested.summary_from_nested_chats, chat_queue, recipient, messages, sender, config, True)

    def _companions(self) -> Iterable[Any]:
        functions = (entry["reply_func"] for entry in self._seen_settings.reply_entries)
        return [agent for f in functions if isinstance(f, nested.NestedReply) for agent in f.agents()]

    def check_termination_and_human_reply(
        self,
        messages: Messages = None,
        sender: Agent | None = None,
        config: Any = None,
        iostream: IOStream | None = None,
    ) -> Reply:
        """The reply function that ends the chat or asks a person, as `human_input_mode` says."""
        with IOStream.set_default(iostream or IOStream.get_default()):
            return blocking(termination.check_termination_and_human_reply, self, messages, sender, config)

    async def a_check_termination_and_human_reply(
        self,
        messages: Messages = None,
        sender: Agent | None = None,
        config: Any = None,
        iostream: IOStream | None = None,
    ) -> Reply:
        """The async form of `check_termination_and_human_reply`."""
        with IOStream.set_default(iostream or IOStream.get_default()):
            return await awaited(termination.check_termination_and_human_reply, self, messages, sender, config)

    def generate_function_call_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The reply function that runs the last message's `function_call`."""
        return blocking(tool_reply.generate_function_call_reply, self, messages, sender, config)

    async def a_generate_function_call_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The async form of `generate_function_call_reply`."""
        return await awaited(tool_reply.generate_function_call_reply, self, messages, sender, config)

    def generate_tool_calls_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The reply function that runs the last message's `tool_calls`."""
        return blocking(tool_reply.generate_tool_calls_reply, self, messages, sender, config)

    async def a_generate_tool_calls_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The async form of `generate_tool_calls_reply`."""
        return await awaited(tool_reply.generate_tool_calls_reply, self, messages, sender, config)

    def generate_code_execution_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The reply function that runs the code blocks in the latest messages."""
        return blocking(code_reply.generate_code_execution_reply, self, messages, sender, config)

    _generate_code_execution_reply_using_executor = generate_code_execution_reply

    def generate_oai_reply(self, messages: Messages = None, sender: Agent | None = None, config: Any = None) -> Reply:
        """The reply function that asks the agent's model. It returns `(False, None)` if there is no model."""
        return blocking(model_reply.generate_oai_reply, self, messages, sender, config)

    async def a_generate_oai_reply(
        self, messages: Messages = None, sender: Agent | None = None, config: Any = None
    ) -> Reply:
        """The async form of `generate_oai_reply`."""
        method = own_method(self, reply.MODEL_REPLY)
        if method is not None:
            outcome: Reply = await awaited(call_user, method, messages=messages, sender=sender, config=config)
            return outcome
        return await awaited(model_reply.generate_oai_reply, self, messages, sender, config)

    def _generate_oai_reply_from_client(self, llm_client: Any, messages: list[Message], cache: Any) -> Any:
        return blocking(model_reply._generate_oai_reply_from_client, self, llm_client, messages, cache)


def _entry(function: Callable[..., Any], trigger: Any, ignore_async: bool) -> ReplyEntry:
    return {
        "trigger": trigger,
        "reply_func": function,
        "config": None,
        "init_config": None,
        "reset_config": None,
        "ignore_async_in_sync_chat": ignore_async and is_async(function),
    }


def stock_entries(owner: type, *stock: Callable[..., Any]) -> tuple[ReplyEntry, ...]:
    """Entries for the methods of `owner` that wrap these engine functions, laid out as in AutoGen."""
    entries = []
    for function in stock:
        method = getattr(owner, function.__name__)
        reply.mark_stock_reply(function, method)
        twin = getattr(owner, f"a_{function.__name__}", None)
        if twin is not None:
            reply.mark_stock_reply(function, twin)
            entries.append(_entry(twin, [Agent, None], True) | {PLACEHOLDER: True})
        entries.append(_entry(method, [Agent, None], False))
    return tuple(entries)


def as_patched(owner: type, entries: tuple[ReplyEntry, ...]) -> tuple[ReplyEntry, ...]:
    """AutoGen registers what its class holds when an agent is built, so a patch on the class counts from then."""
    methods = [getattr(owner, entry["reply_func"].__name__) for entry in entries]
    if all(method is entry["reply_func"] for method, entry in zip(methods, entries, strict=True)):
        return entries
    return tuple(
        entry if method is entry["reply_func"] else _entry(method, entry["trigger"], PLACEHOLDER in entry)
        for method, entry in zip(methods, entries, strict=True)
    )


_FIRST = (
    termination.check_termination_and_human_reply,
    tool_reply.generate_function_call_reply,
    tool_reply.generate_tool_calls_reply,
)
STOCK_REPLIES = stock_entries(Replying, *_FIRST, model_reply.generate_oai_reply)
STOCK_REPLIES_WITH_CODE = stock_entries(
    Replying, *_FIRST, code_reply.generate_code_execution_reply, model_reply.generate_oai_reply
)
