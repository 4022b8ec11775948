"""Queues inside a chat. They run on the same scheduler, and count towards that chat's cost and journal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._chat.callbacks import call_user, invoke
from .._chat.reply import Reply
from .._chat.summary import _reflection_with_llm
from .._queue.options import Options
from .._queue.participant import Participant
from .._queue.plan import Plan, Queue, check_models, make_plan
from .._queue.scheduler import Scheduler, Suspended
from .._state.context import current
from .._values.errors import ConfigError
from .._values.files import with_parts
from .._values.messages import Message, copied, text_of
from .._values.results import ChatId, ChatResult
from .chat_task import QueuePass


async def run_nested(plan: Plan, options: Options) -> dict[ChatId, ChatResult]:
    context = current()
    check_models(plan)
    chats = QueuePass(context.chat.run, plan, is_async=context.is_async, parent=context, on_error=options.on_error)
    limit = options.max_concurrency or context.chat.run.options.chat_limit
    scheduler = Scheduler(plan.graph, chats.run_chat, limit=limit, on_error=options.on_error)
    try:
        async with context.chat.run.limiter.waiting(context.chat):
            await scheduler.run()
    finally:
        chats.hand_to_parent()
    if scheduler.waiting:
        raise Suspended(scheduler.open_questions)
    return plan.by_id(scheduler.results)


class NestedReply:
    """The reply function that `register_nested_chats` adds."""

    def __init__(self, queue: Queue, own_reply: Callable[..., Any] | None, is_async: bool) -> None:
        self.queue, self._own_reply, self._is_async = queue, own_reply, is_async

    async def __call__(
        self, recipient: Participant, messages: list[Message], sender: Any = None, config: Any = None
    ) -> Any:
        if self._own_reply is not None:
            return await call_user(self._own_reply, self.queue, recipient, messages, sender, config)
        return await summary_from_nested_chats(self.queue, recipient, messages, sender, config, self._is_async)

    def agents(self) -> list[Participant]:
        named = (keys.get(side) for keys in self.queue for side in ("sender", "recipient"))
        return [agent for agent in named if agent is not None and hasattr(agent, "_home")]


async def summary_from_nested_chats(
    queue: Queue, recipient: Participant, messages: list[Message], sender: Any, config: Any, is_async: bool
) -> Reply:
    to_run = await chats_to_run(queue, recipient, messages, sender, config)
    results = await run_nested(make_plan(to_run, is_async=is_async), Options())
    done = [result for result in results.values() if result.status == "done"]
    return True, done[-1].summary if done else None


async def chats_to_run(
    queue: Queue, recipient: Participant, messages: list[Message], sender: Any, config: Any
) -> list[dict[str, Any]]:
    """The first entry's default message is the one just received. An entry with no message is left out."""
    to_run = []
    for position, keys in enumerate(queue):
        message = keys.get("message")
        if position == 0 and keys.get("carryover_config") is not None:
            opening = await call_user(message, recipient, messages, sender, config) if callable(message) else message
            context = await _carried(keys, recipient, copied(messages[:-2]))
            message = _with_context(opening, context)
        elif message is None and position == 0:
            content = messages[-1].get("content")
            message = {"content": content} if isinstance(content, list) else content
        elif callable(message):
            message = await call_user(message, recipient, messages, sender, config)
        if message:
            to_run.append({**keys, "sender": keys.get("sender") or recipient, "message": message})
    return to_run


def _with_context(opening: Any, context: Any) -> Any:
    opening = with_parts(opening)
    if isinstance(opening, dict) and isinstance(opening.get("content"), list):
        return opening | {"content": [*opening["content"], {"type": "text", "text": f"Context:\n{context}"}]}
    return (f"{opening}\n" if opening else "") + f"Context:\n{context}"


async def _carried(keys: Mapping[str, Any], agent: Participant, earlier: list[Message]) -> Any:
    """AG2 Classic's `carryover_config`: what the first nested chat is told of the outer chat."""
    wanted = keys["carryover_config"]
    method = wanted.get("summary_method") if isinstance(wanted, Mapping) else None
    if not (callable(method) or method in ("all", "last_msg", "reflection_with_llm")):
        raise ConfigError(
            "`carryover_config` needs a `summary_method`: 'all', 'last_msg', 'reflection_with_llm' or a callable."
        )
    arguments = wanted.get("summary_args") or {}
    if callable(method):
        return await call_user(method, agent, earlier, arguments)
    if method == "reflection_with_llm":
        prompt = arguments.get("summary_prompt") or agent.DEFAULT_SUMMARY_PROMPT
        details = {"llm_agent": keys.get("recipient"), "role": arguments.get("summary_role")}
        return await invoke(agent, _reflection_with_llm, prompt, earlier, cache=agent.client_cache, **details)
    texts = [text_of(message["content"]) for message in earlier if message.get("content") is not None]
    return "\n".join(texts if method == "all" else texts[-1:])
