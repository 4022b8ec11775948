"""The part of `ConversableAgent` that sends and receives, and its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._chat import hooks, human, loop, messages
from .._chat.callbacks import call_user
from .._queue.participant import own_method, stock_methods
from .._run.api import awaited, blocking
from .._values.errors import ConfigAssertion, InvalidCarryOverType
from .._values.files import as_message
from .._values.messages import Message
from ._state import AgentState
from .agent import Agent


@stock_methods
class Messaging(AgentState):
    def send(
        self, message: Message | str, recipient: Agent, request_reply: bool | None = None, silent: bool | None = False
    ) -> None:
        blocking(messages.send, self, message, recipient, request_reply, silent)

    async def a_send(
        self, message: Message | str, recipient: Agent, request_reply: bool | None = None, silent: bool | None = False
    ) -> None:
        await awaited(messages.send, self, message, recipient, request_reply, silent)

    def receive(
        self, message: Message | str, sender: Agent, request_reply: bool | None = None, silent: bool | None = False
    ) -> None:
        blocking(messages.receive, self, message, sender, request_reply, silent)

    async def a_receive(
        self, message: Message | str, sender: Agent, request_reply: bool | None = None, silent: bool | None = False
    ) -> None:
        await awaited(messages.receive, self, message, sender, request_reply, silent)

    def _process_received_message(self, message: Message | str, sender: Agent, silent: bool | None) -> None:
        blocking(messages._process_received_message, self, message, sender, silent)

    def _print_received_message(self, message: Message | str, sender: Agent, skip_head: bool = False) -> None:
        blocking(messages._print_received_message, self, message, sender)

    def _append_oai_message(self, message: Message | str, role: str, conversation_id: Agent, is_sending: bool) -> bool:
        return messages.append_message(self, message, role, conversation_id, is_sending)

    _message_to_dict = staticmethod(as_message)

    @staticmethod
    def _is_silent(agent: Any, silent: bool | None = False) -> bool | None:
        return silent if agent.silent is None else bool(agent.silent)

    def get_human_input(self, prompt: str, *, iostream: Any = None) -> str:
        """Ask a person and return the answer. Override it to take answers from somewhere else."""
        return blocking(human.get_human_input, self, prompt, iostream)

    async def a_get_human_input(self, prompt: str, *, iostream: Any = None) -> str:
        """The async form of `get_human_input`."""
        method = own_method(self, "get_human_input")
        if method is not None:
            return str(await awaited(call_user, method, prompt))
        return await awaited(human.get_human_input, self, prompt, iostream)

    def generate_init_message(self, message: Message | str | None, **kwargs: Any) -> Any:
        """A chat's first message, with the `carryover` in `kwargs` added. For None, a person is asked."""
        return blocking(loop.generate_init_message, self, message, **kwargs)

    async def a_generate_init_message(self, message: Message | str | None, **kwargs: Any) -> Any:
        """The async form of `generate_init_message`."""
        return await awaited(loop.generate_init_message, self, message, **kwargs)

    def _handle_carryover(self, message: Any, kwargs: dict[str, Any]) -> Any:
        if not kwargs.get("carryover"):
            return message
        if isinstance(message, str):
            return self._process_carryover(message, kwargs)
        if not isinstance(message, dict):
            raise InvalidCarryOverType("Carryover can be joined only to a message that is a str or a dict.")
        content = message.get("content")
        if isinstance(content, str):
            return message | {"content": self._process_carryover(content, kwargs)}
        if isinstance(content, list):
            return message | {"content": self._process_multimodal_carryover(content, kwargs)}
        return message

    def _process_carryover(self, content: str, kwargs: dict[str, Any]) -> str:
        return loop.with_carryover(content, kwargs.get("carryover"))

    def _process_multimodal_carryover(self, content: list[Message], kwargs: dict[str, Any]) -> list[Message]:
        if not kwargs.get("carryover"):
            return content
        return [{"type": "text", "text": self._process_carryover("", kwargs)}, *content]

    @property
    def hook_lists(self) -> dict[str, list[Callable[..., Any]]]:
        """The hooks that `register_hook` has added, by the name of the point at which they run."""
        lists = self._live_settings.hooks
        if not lists:
            lists.update({name: [] for name in (*hooks.HOOK_NAMES, hooks.STATE_HOOK)})
        return lists

    @hook_lists.setter
    def hook_lists(self, lists: dict[str, list[Callable[..., Any]]]) -> None:
        for name in self.hook_lists:
            lists.setdefault(name, [])
        self._live_settings.hooks = lists

    def register_hook(self, hookable_method: str, hook: Callable[..., Any]) -> None:
        """A hook may be plain or async. One under an `a_` name runs only in async chats."""
        if hookable_method not in self.hook_lists:
            raise ConfigAssertion(f"There is no hook {hookable_method!r}. There are: {', '.join(self.hook_lists)}.")
        if hook in self.hook_lists[hookable_method]:
            raise ConfigAssertion(f"{hook!r} is a {hookable_method} hook already.")
        self.hook_lists[hookable_method].append(hook)

    def _process_message_before_send(self, message: Message | str, recipient: Agent, silent: bool) -> Any:
        return blocking(hooks._process_message_before_send, self, message, recipient, silent)

    async def _a_process_message_before_send(self, message: Message | str, recipient: Agent, silent: bool) -> Any:
        return await awaited(hooks._process_message_before_send, self, message, recipient, silent)

    def process_all_messages_before_reply(self, messages: list[Message]) -> list[Message]:
        """The messages after the hooks of this name have changed them."""
        return blocking(hooks.process_all_messages_before_reply, self, messages)

    async def a_process_all_messages_before_reply(self, messages: list[Message]) -> list[Message]:
        """The async form of `process_all_messages_before_reply`."""
        return await awaited(hooks.process_all_messages_before_reply, self, messages)

    def process_last_received_message(self, messages: list[Message]) -> list[Message]:
        """The messages after the hooks of this name have changed the last one's content."""
        return blocking(hooks.process_last_received_message, self, messages)

    async def a_process_last_received_message(self, messages: list[Message]) -> list[Message]:
        """The async form of `process_last_received_message`."""
        return await awaited(hooks.process_last_received_message, self, messages)
