"""A group that looks like one agent from outside."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from agentflow import ConfigError, ConversableAgent, GroupChatManager, step

from ._support import Message, ask, digest, journalled, text_of

__all__ = ["SocietyOfMindAgent"]

_STOP_WORD = re.compile(r"^[ \t]*TERMINATE[ \t.!]*$|(?<![A-Za-z0-9_-])TERMINATE[\s.!]*\Z", re.MULTILINE)
"""It counts only on a line of its own or at the end, since an answer may also use the word."""
_PREPARE = "Write the reply to the request, from what the team found. Do not mention the team or its discussion."


class SocietyOfMindAgent(ConversableAgent):
    """Replies by running the group of `chat_manager`, which sees the outer conversation so far.

    `response_preparer` turns the group's messages into the reply. It is an instruction for this agent's model, or a
    function `(agent, messages)`. With neither it nor a model, the reply is the group's last message.
    """

    def __init__(
        self,
        name: str,
        chat_manager: GroupChatManager | None,
        response_preparer: str | Callable[..., Any] | None = None,
        is_termination_msg: Callable[[Message], Any] | None = None,
        max_consecutive_auto_reply: int | None = None,
        human_input_mode: Literal["ALWAYS", "NEVER", "TERMINATE"] = "TERMINATE",
        function_map: Mapping[str, Callable[..., Any]] | None = None,
        code_execution_config: dict[str, Any] | Literal[False] = False,
        llm_config: Mapping[str, Any] | Literal[False] | None = False,
        default_auto_reply: Message | str | None = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            name,
            kwargs.pop("system_message", ""),
            is_termination_msg,
            max_consecutive_auto_reply,
            human_input_mode,
            function_map,
            code_execution_config,
            llm_config,
            default_auto_reply,
            **kwargs,
        )
        if isinstance(response_preparer, str) and self.client is None:
            raise ConfigError("A `response_preparer` that is text needs an `llm_config`.")
        self.response_preparer = response_preparer
        self.update_chat_manager(chat_manager)
        reply: Callable[..., Any] = type(self).generate_inner_monologue_reply
        if reply is SocietyOfMindAgent.generate_inner_monologue_reply:
            reply = SocietyOfMindAgent._run_group
        self.replace_reply_func(ConversableAgent.generate_oai_reply, reply)

    @property
    def chat_manager(self) -> GroupChatManager | None:
        """The manager of the inner group."""
        return self._chat_manager

    def update_chat_manager(self, chat_manager: GroupChatManager | None) -> None:
        """Use another group from now on."""
        self._chat_manager = chat_manager

    def generate_inner_monologue_reply(
        self, messages: list[Message] | None = None, sender: Any = None, config: Any = None
    ) -> tuple[bool, Any]:
        """Run the group, and return `(True, reply)`."""
        is_final, reply = journalled(f"society {self.name}", partial(self._run_group, messages, sender))
        return is_final, reply

    async def _run_group(
        self, messages: list[Message] | None = None, sender: Any = None, config: Any = None
    ) -> tuple[bool, Any]:
        manager = self.chat_manager
        outer = self.chat_messages[sender] if messages is None else messages
        if manager is None or not outer:
            return False, None
        *earlier, request = map(_as_speech, outer)
        group = manager.groupchat
        group.reset()
        for member in (self, *group.agents):
            member.clear_history(manager)
            manager.clear_history(member)
        for message in earlier:
            group.messages.append(message)
            for member in group.agents:
                await manager.a_send(message, member, request_reply=False, silent=True)
        await self.a_initiate_chat(manager, message={"content": request["content"]}, clear_history=False)
        return True, await self._prepared(list(group.messages[len(earlier) :]))

    async def _prepared(self, inner: list[Message]) -> Any:
        preparer = self.response_preparer
        if callable(preparer):
            return await step(f"prepare {digest(self.name, inner)}", partial(preparer, self, inner), idempotent=True)
        if self.client is not None:
            lines = (f"{message.get('name', 'tool')}: {text_of(_as_speech(message)['content'])}" for message in inner)
            return await ask(self.client, preparer or _PREPARE, "\n\n".join(lines), self)
        answers = (_STOP_WORD.sub("", text_of(message.get("content"))).strip() for message in reversed(inner[1:]))
        return next(filter(None, answers), "")


def _as_speech(message: Message) -> Message:
    """Tool calls and their results become text, since the readers have not got those tools."""
    content = message.get("content") or ""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    if message.get("function_call"):
        calls.append(message["function_call"])
    if calls:
        content = "\n".join([text_of(content), *(f"Called {call['name']}({call['arguments']})" for call in calls)])
    speech = {"role": "user", "content": content}
    if message.get("name"):
        speech["name"] = message["name"]
    return speech
