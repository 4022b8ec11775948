"""AutoGen's log of agents, messages, model calls and tools, for the whole process. It never holds a key.

Model calls go to the table `chat_completions`, messages to `events`, and tool calls to `function_calls`. A replayed
call is not logged again. `logger_type="file"` writes lines of JSON under `autogen_logs/` instead.
"""

from __future__ import annotations

import json
import logging
import sqlite3
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from ._state.event_bus import CallEnded, ToolCutOff, observers
from ._values import events
from ._values.calls import NATIVE, ModelReply
from ._values.secrets import scrub
from .agentchat.conversable_agent import creation_watchers
from .logger import LoggerFactory
from .logger.base_logger import BaseLogger
from .logger.logger_utils import TIME_FORMAT, to_dict
from .oai._response import completion_of

__all__ = [
    "get_connection",
    "log_chat_completion",
    "log_event",
    "log_function_use",
    "log_new_agent",
    "log_new_client",
    "log_new_wrapper",
    "logging_enabled",
    "start",
    "stop",
]

autogen_logger: BaseLogger | None = None

_log = logging.getLogger("agentflow")
_arguments: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()
"""Those of each run's tools that are at work."""


def start(
    logger: BaseLogger | None = None,
    logger_type: Literal["sqlite", "file"] = "sqlite",
    config: dict[str, Any] | None = None,
) -> str:
    """Log from now on, in place of any session before, and return the new session's id."""
    global autogen_logger
    stop()
    chosen = logger or LoggerFactory.get_logger(logger_type, config)
    session_id = chosen.start()
    autogen_logger = chosen
    observers.append(_observe)
    creation_watchers.append(_log_creation)
    return session_id


def stop() -> None:
    """End the session, and close its file."""
    global autogen_logger
    stopped, autogen_logger = autogen_logger, None
    if stopped is not None:
        observers.remove(_observe)
        creation_watchers.remove(_log_creation)
        stopped.stop()


def logging_enabled() -> bool:
    """Whether a session is open."""
    return autogen_logger is not None


def get_connection() -> sqlite3.Connection | None:
    """The open session's connection, if it logs to SQLite."""
    return autogen_logger.get_connection() if autogen_logger else None


def log_chat_completion(
    invocation_id: Any,
    client_id: int,
    wrapper_id: int,
    agent: Any,
    request: dict[str, Any],
    response: Any,
    is_cached: int,
    cost: float,
    start_time: str,
) -> None:
    """Add a model call that the program made itself."""
    _tell(
        "log_chat_completion",
        invocation_id,
        client_id,
        wrapper_id,
        agent,
        request,
        response,
        is_cached,
        cost,
        start_time,
    )


def log_new_agent(agent: Any, init_args: dict[str, Any]) -> None:
    """Add an agent that is no `ConversableAgent`."""
    _tell("log_new_agent", agent, init_args)


def log_event(source: Any, name: str, **kwargs: Any) -> None:
    """Add an event of the program's own. `source` is an agent or a name."""
    _tell("log_event", source, name, **kwargs)


def log_function_use(agent: Any, function: Any, args: dict[str, Any], returns: Any) -> None:
    """Add a call of a function that the program made itself."""
    _tell("log_function_use", agent, function, args, returns)


def log_new_wrapper(wrapper: Any, init_args: dict[str, Any]) -> None:
    """Add an `OpenAIWrapper` that belongs to no agent."""
    _tell("log_new_wrapper", wrapper, init_args)


def log_new_client(client: Any, wrapper: Any, init_args: dict[str, Any]) -> None:
    """Add a model client of the program's own."""
    _tell("log_new_client", client, wrapper, init_args)


def _tell(method: str, /, *args: Any, **kwargs: Any) -> None:
    """A log that cannot be written must not cost a chat its answer."""
    if (logger := autogen_logger) is not None:
        try:
            getattr(logger, method)(*args, **kwargs)
        except Exception as error:
            _log.error("The runtime log failed in %s: %s", method, scrub(repr(error)))


def _log_creation(agent: Any) -> None:
    names = ("name", "system_message", "description", "human_input_mode", "llm_config")
    init_args = to_dict({name: getattr(agent, name, None) for name in names})
    if agent.client is not None:
        log_new_wrapper(agent.client, init_args["llm_config"])
    log_new_agent(agent, init_args)


def _observe(run: object, event: events.BaseEvent) -> None:
    match event:
        case events.MessageSent():
            message = to_dict(event.message)
            log_event(event.recipient, "received_message", message=message, sender=event.sender, valid=True)
        case events.ToolStarted():
            _arguments.setdefault(run, {})[event.call_id] = event.arguments
        case events.ToolEnded():
            arguments = json.loads(_arguments.get(run, {}).pop(event.call_id, "{}"))
            log_function_use(event.agent, SimpleNamespace(__name__=event.tool), to_dict(arguments), scrub(event.result))
        case ToolCutOff():
            _arguments.get(run, {}).pop(event.call_id, None)
        case CallEnded():
            _log_call(event)


def _log_call(call: CallEnded) -> None:
    reply, wrapper_id = call.outcome, call.client.wrapper_id
    if isinstance(reply, ModelReply):
        response = to_dict(completion_of(replace(reply, raw=None)))
        model, is_cached, cost = reply.usage.model, reply.usage.cached, reply.usage.cost
    else:
        response, is_cached, cost = scrub(f"{type(reply).__name__}: {reply}"), False, 0
        model = call.attempt and call.attempt.model
    messages = [to_dict(message, exclude=(NATIVE,)) for message in call.request.messages]
    request = {"model": model, "messages": messages} | to_dict(call.request.options)
    began = datetime.fromtimestamp(call.time - call.seconds, UTC).strftime(TIME_FORMAT)
    log_chat_completion(
        uuid.uuid4(), wrapper_id, wrapper_id, call.agent, request, response, int(is_cached), cost, began
    )
