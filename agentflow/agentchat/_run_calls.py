"""The chats behind AG2's `run`, `run_iter` and `sequential_run`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._chat.loop import telling_last_speaker
from .._chat.model_reply import lending_tools
from .._console.iostream import IOStream
from .._console.listener import listener
from .._values.errors import ConfigError
from .._values.messages import copied, text_of
from .._values.results import ChatResult
from ..events.agent_events import PostCarryoverProcessingEvent
from ..io.run_response import AsyncRunResponse, Ending, RunResponse
from ._tooling import approval_of, plain_schema_of

_EXCLUDED = "finished_chat_indexes_to_exclude_from_carryover"
_handing_over = threading.Lock()


class RunCall:
    """One chat. With no recipient, the agent talks with a stand-in user, which runs its tools."""

    def __init__(
        self, agent: Any, recipient: Any, args: tuple[Any, ...], kwargs: dict[str, Any], user_class: Callable[..., Any]
    ) -> None:
        options = kwargs.pop("executor_kwargs", None) or {}
        tools = kwargs.pop("tools", None) or ()
        asks = kwargs.pop("user_input", False)
        msg_to = kwargs.pop("msg_to", "agent")
        lent = [tools] if callable(tools) else list(tools)
        self.agents = [agent] if recipient is None else [agent, recipient]
        self._agent, self._args, self._kwargs = agent, args, kwargs
        self._last_speakers: list[str | None] = []
        self._user = None
        if recipient is None:
            self._schemas = [plain_schema_of(tool) for tool in lent]
            self._user = user = _stand_in_user(user_class, asks, options)
            _let_run(user, agent, lent)
            self._sender, self._recipient = (user, agent) if msg_to == "agent" else (agent, user)
        else:
            self._sender, self._recipient, self._schemas = agent, recipient, []

    def run(self) -> Ending:
        with self._running():
            return self._ending(self._sender.initiate_chat(self._recipient, *self._args, **self._kwargs))

    async def a_run(self) -> Ending:
        with self._running():
            return self._ending(await self._sender.a_initiate_chat(self._recipient, *self._args, **self._kwargs))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Each run has a stand-in user with its own tools, which takes over the conversation from the one before."""
        agent, user = self._agent, self._user
        with _handing_over:
            if user is not None and (earlier := agent._seen_settings.stand_in) in agent.chat_messages:
                agent.chat_messages[user] = copied(agent.chat_messages[earlier])
                user.chat_messages[agent] = copied(earlier.chat_messages[agent])
        try:
            with lending_tools(agent, self._schemas), telling_last_speaker(self._note_last_speaker):
                yield
        finally:
            with _handing_over:
                settings = agent._live_settings
                if user is not None and settings.stand_in is not user:
                    if settings.stand_in in agent.chat_messages:
                        del agent.chat_messages[settings.stand_in]
                    settings.stand_in = user

    def _note_last_speaker(self, entry: Any, name: str | None) -> None:
        if entry.sender is self._sender and entry.recipient is self._recipient:  # An override may hold other chats.
            self._last_speakers.append(name)

    def _ending(self, result: ChatResult) -> Ending:
        # If an override made the result, there is only its history to go by.
        names = self._last_speakers or [message.get("name") for message in result.chat_history] or [None]
        return Ending(result, names[-1], sender=self._sender.name, recipient=self._recipient.name)


def _stand_in_user(user_class: Callable[..., Any], asks: bool, options: dict[str, Any]) -> Any:
    defaults: dict[str, Any] = {
        "human_input_mode": "ALWAYS" if asks else "NEVER",
        "is_termination_msg": lambda message: "TERMINATE" in text_of(message.get("content")),
        "llm_config": False,
    }
    return user_class("user", **defaults | options)


def _let_run(user: Any, agent: Any, lent: list[Any]) -> None:
    """A tool keeps the options under which the agent itself would run it, and any need for approval."""
    offered = agent._offered_tools()
    for tool in (*offered, *lent):
        name = plain_schema_of(tool)["function"]["name"]
        if name in agent.function_map and any(tool in (one, one.func) for one in offered):
            user.register_function({name: agent.function_map[name]}, silent_override=True)
        else:
            user.register_for_execution(silent_override=True, needs_approval=approval_of(tool))(tool)


def in_sequence(queue: Any, *, is_async: bool) -> list[Any]:
    """A response for each entry, whose chat starts when the one before has ended. A failure is that of the rest too."""
    if not isinstance(queue, list) or not all(isinstance(keys, Mapping) and "recipient" in keys for keys in queue):
        raise ConfigError("`sequential_run` takes a list of dicts, each with a `recipient`.")
    for position, keys in enumerate(queue):
        if unknown := [index for index in keys.get(_EXCLUDED) or () if index not in range(len(queue))]:
            raise ConfigError(f"Chat {position} excludes the carryover of chat {unknown[0]!r}, and there is none.")

    def run(keys: dict[str, Any], earlier: list[Any]) -> Ending:
        return _call_after(keys, [chat.join() for chat in earlier]).run()

    async def a_run(keys: dict[str, Any], earlier: list[Any]) -> Ending:
        return await _call_after(keys, [await chat.join() for chat in earlier]).a_run()

    responses: list[Any] = []
    for keys in queue:
        earlier = [response._chat for response in responses]
        agents = [keys["sender"], keys["recipient"]]
        if is_async:
            responses.append(AsyncRunResponse(partial(a_run, dict(keys), earlier), agents))
        else:
            responses.append(RunResponse(partial(run, dict(keys), earlier), agents))
    return responses


def _call_after(keys: dict[str, Any], endings: list[Ending]) -> RunCall:
    sender = keys.pop("sender")
    recipient = keys.pop("recipient")
    excluded = keys.pop(_EXCLUDED, None) or ()
    own = keys.get("carryover") or []
    summaries = [ending.result.summary for index, ending in enumerate(endings) if index not in excluded]
    keys["carryover"] = [*([own] if isinstance(own, str) else own), *summaries]
    if listener() is not None and not keys.get("silent"):
        method = keys.get("summary_method") or ""
        message = keys.get("message")
        stream: Any = IOStream.get_default()
        same: dict[str, Any] = {key: copied(keys.get(key)) for key in ("carryover", "summary_args", "max_turns")}
        stream.send(
            PostCarryoverProcessingEvent(
                sender=sender,
                recipient=recipient,
                message=getattr(message, "__name__", message),
                summary_method=getattr(method, "__name__", str(method)),
                **same,
            )
        )
    return RunCall(sender, recipient, (), keys, type(sender))
