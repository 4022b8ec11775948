"""AG2 Classic's `agent.run(...)`: a chat that happens when its response is first used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from .._engine.model_replies import lending_tools
from .._values.errors import ConfigError
from .._values.messages import Message, copied, text_of
from .._values.results import ChatResult
from .._values.usage import Cost
from ._tooling import plain_schema_of
from .conversable_agent import ConversableAgent


class _Response:
    def __init__(
        self, agent: ConversableAgent, recipient: ConversableAgent | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.uuid = uuid4()
        self._result: ChatResult | None = None
        executor_kwargs, tools = kwargs.pop("executor_kwargs", None) or {}, kwargs.pop("tools", None) or ()
        asks, msg_to = kwargs.pop("user_input", False), kwargs.pop("msg_to", "agent")
        lent = [tools] if callable(tools) else list(tools)
        self._schemas = [plain_schema_of(tool) for tool in lent]
        self._agent, self._args, self._kwargs = agent, args, kwargs
        self._user: ConversableAgent | None = None
        if recipient is None:
            self._user = user = _stand_in_user(asks, executor_kwargs, [*agent._own_functions, *lent])
            self._sender, self._recipient = (user, agent) if msg_to == "agent" else (agent, user)
        else:
            self._sender, self._recipient, self._schemas = agent, recipient, []

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Each run has a stand-in user with its own tools, which takes over the conversation from the one before."""
        agent, user = self._agent, self._user
        settings = agent._live_settings
        if user is not None and (earlier := settings.stand_in) in agent.chat_messages:
            agent.chat_messages[user] = copied(agent.chat_messages[earlier])
            user.chat_messages[agent] = copied(earlier.chat_messages[agent])
        try:
            with lending_tools(agent, self._schemas):
                yield
        finally:
            if user is not None and settings.stand_in is not user:
                if settings.stand_in in agent.chat_messages:
                    del agent.chat_messages[settings.stand_in]
                settings.stand_in = user

    @property
    def events(self) -> Any:
        raise ConfigError("agentflow leaves out AG2's event stream. Call process(), or use initiate_chats(on_event=).")


class RunResponse(_Response):
    def process(self, processor: Any = None) -> None:
        self._finished()

    def _finished(self) -> ChatResult:
        if self._result is None:
            with self._running():
                self._result = self._sender.initiate_chat(self._recipient, *self._args, **self._kwargs)
        return self._result

    @property
    def messages(self) -> list[Message]:
        return self._finished().chat_history

    @property
    def summary(self) -> Any:
        return self._finished().summary

    @property
    def cost(self) -> Cost:
        return _cost_of(self._finished())

    @property
    def last_speaker(self) -> str | None:
        return _last_speaker(self._finished())


class AsyncRunResponse(_Response):
    async def process(self, processor: Any = None) -> None:
        await self._finished()

    async def _finished(self) -> ChatResult:
        if self._result is None:
            with self._running():
                self._result = await self._sender.a_initiate_chat(self._recipient, *self._args, **self._kwargs)
        return self._result

    @property
    async def messages(self) -> list[Message]:
        return (await self._finished()).chat_history

    @property
    async def summary(self) -> Any:
        return (await self._finished()).summary

    @property
    async def cost(self) -> Cost:
        return _cost_of(await self._finished())

    @property
    async def last_speaker(self) -> str | None:
        return _last_speaker(await self._finished())


def _stand_in_user(asks: bool, options: dict[str, Any], tools: Iterable[Callable[..., Any]]) -> ConversableAgent:
    defaults: dict[str, Any] = {
        "human_input_mode": "ALWAYS" if asks else "NEVER",
        "is_termination_msg": lambda message: "TERMINATE" in text_of(message.get("content")),
        "llm_config": False,
    }
    user = ConversableAgent("user", **defaults | options)
    for tool in tools:
        user.register_for_execution(silent_override=True)(tool)
    return user


class _Fields(dict[str, Any]):
    """A part of a cost, whose keys are attributes too, as in AG2."""

    def __getattr__(self, name: str) -> Any:
        if name == "models" and "total_cost" in self:
            return {model: _Fields(row) for model, row in self.items() if model != "total_cost"}
        if name not in self:
            raise AttributeError(f"This cost has no {name!r}.")
        return self[name]


def _cost_of(result: ChatResult) -> Cost:
    return _Fields({kind: _Fields(summary) for kind, summary in result.cost.items()})


def _last_speaker(result: ChatResult) -> str | None:
    return result.chat_history[-1].get("name") if result.chat_history else None
