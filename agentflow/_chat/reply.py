"""Finding an agent's reply: its reply functions are tried in order until one says that its answer is final."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import Any

from .._concurrency.bridge import is_async
from .._queue.participant import Participant, overrides_a_turn, own_method
from .._state.context import current, make_editable, transcript
from .._state.settings import has_own_config
from .._values.errors import ConfigAssertion, ConfigError, SenderRequired
from .._values.messages import Message
from .callbacks import Stock, call_user, invoke
from .hooks import process_all_messages_before_reply, process_last_received_message, update_agent_state_before_reply
from .step import verdict_of

Reply = tuple[bool, Any]
NO_REPLY: Reply = (False, None)
PLACEHOLDER = "_placeholder"
"""Marks the stock `a_` entries. They only keep AutoGen's positions: their plain twins do the work."""
MODEL_REPLY = "generate_oai_reply"
"""AutoGen calls an unregistered override of this in async chats alone. We never do, so we say so there."""

_stock_replies: dict[int, Stock] = {}


def mark_stock_reply(stock: Stock, *methods: Callable[..., Any]) -> None:
    """These methods only wrap `stock`, which can be awaited in their place."""
    _stock_replies.update((id(method), stock) for method in methods)


async def generate_reply(
    agent: Participant,
    messages: list[Message] | None = None,
    sender: Any = None,
    exclude: Collection[Callable[..., Any]] | None = None,
    **_: Any,
) -> Any:
    if messages is None and sender is None:
        raise ConfigAssertion("generate_reply needs `messages` or a `sender`.")
    read = messages_or_transcript(agent, messages, sender)
    settings = agent._seen_settings
    if settings.hooks or overrides_a_turn(agent):
        make_editable(agent, sender, read)
        await invoke(agent, update_agent_state_before_reply, read)
        read = await invoke(agent, process_last_received_message, read)
        read = await invoke(agent, process_all_messages_before_reply, read)
        settings = agent._seen_settings
    entries = settings.reply_entries
    if type(entries) is list and any(map(has_own_config, entries)):
        entries = agent._live_settings.reply_entries
    for entry in tuple(entries):
        if PLACEHOLDER in entry:
            continue
        function = entry["reply_func"]
        if exclude and function in exclude:
            continue
        if entry.get("ignore_async_in_sync_chat") and not current().is_async and is_async(function):
            continue
        if not matches(entry["trigger"], sender):
            continue
        stock = _stock_replies.get(id(function))
        if stock is None:
            make_editable(agent, sender, read)
            outcome = await call_user(function, agent, messages=read, sender=sender, config=entry["config"])
        else:
            if stock.__name__ == MODEL_REPLY and own_method(agent, MODEL_REPLY) and current().is_async:
                _warn_if_unregistered(agent)
            outcome = await stock(agent, read, sender, entry["config"])
        if outcome is NO_REPLY:
            continue
        if not (isinstance(outcome, (tuple, list)) and len(outcome) == 2):
            name = getattr(function, "__name__", repr(function))
            raise TypeError(f"The reply function {name} must return (final, reply), not {outcome!r:.80}.")
        if outcome[0]:
            return outcome[1]
    return _default_reply(agent)


def _warn_if_unregistered(agent: Participant) -> None:
    functions = (entry["reply_func"] for entry in agent._seen_settings.reply_entries)
    if not any(getattr(f, "__name__", None) == MODEL_REPLY and id(f) not in _stock_replies for f in functions):
        warnings.warn(
            f"The `{MODEL_REPLY}` of {agent.name!r} is not called, as in a sync chat. "
            f"To use it, pass it to replace_reply_func(ConversableAgent.{MODEL_REPLY}, ...).",
            stacklevel=1,
        )


def _default_reply(agent: Participant) -> Any:
    chat, reply = current().chat, agent._seen_settings.default_auto_reply
    if chat.output and chat.entry is not None and agent is chat.entry.sender and not reply:
        # A typed answer cannot hold a stop word, and this side has nothing to add.
        chat.stop_reason = "output"
        return None
    return reply


def messages_or_transcript(agent: Participant, messages: list[Message] | None, sender: Any) -> list[Message]:
    return transcript(agent._home, sender) if messages is None else messages


def matches(trigger: Any, sender: Any) -> bool:
    if type(trigger) is list and trigger and isinstance(trigger[0], type) and trigger[0] in type(sender).__mro__:
        return True  # as for `[Agent, None]`, the trigger of every stock reply function
    if trigger is None:
        return sender is None
    if isinstance(trigger, list):
        return any(matches(part, sender) for part in trigger)
    if isinstance(trigger, type):
        # The first test spares a slow check against a protocol.
        return trigger in type(sender).__mro__ or isinstance(sender, trigger)
    if isinstance(trigger, str):
        if sender is None:
            raise SenderRequired
        return bool(trigger == sender.name)
    if hasattr(trigger, "generate_reply"):
        return bool(trigger == sender)
    if callable(trigger):
        verdict = verdict_of(trigger, sender, can_await=False)
        if verdict not in (True, False):
            raise ConfigAssertion(f"A trigger must return True or False, not {verdict!r:.80}.")
        return bool(verdict)
    raise bad_trigger(trigger)


def bad_trigger(trigger: object) -> ConfigError:
    return ConfigError(f"A trigger is a class, a name, an agent, a callable or a list of them, not {trigger!r:.80}.")
