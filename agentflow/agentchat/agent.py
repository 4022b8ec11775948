"""What every agent can do."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

__all__ = ["Agent", "LLMAgent"]


@runtime_checkable
class Agent(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def send(self, message: dict[str, Any] | str, recipient: Agent, request_reply: bool | None = None) -> None: ...

    async def a_send(
        self, message: dict[str, Any] | str, recipient: Agent, request_reply: bool | None = None
    ) -> None: ...

    def receive(self, message: dict[str, Any] | str, sender: Agent, request_reply: bool | None = None) -> None: ...

    async def a_receive(
        self, message: dict[str, Any] | str, sender: Agent, request_reply: bool | None = None
    ) -> None: ...

    def generate_reply(
        self, messages: list[dict[str, Any]] | None = None, sender: Agent | None = None, **kwargs: Any
    ) -> str | dict[str, Any] | None: ...

    async def a_generate_reply(
        self, messages: list[dict[str, Any]] | None = None, sender: Agent | None = None, **kwargs: Any
    ) -> str | dict[str, Any] | None: ...


@runtime_checkable
class LLMAgent(Agent, Protocol):
    @property
    def system_message(self) -> Any: ...

    def update_system_message(self, system_message: str) -> None: ...
