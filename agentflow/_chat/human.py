"""Asking a person: through the `human` callback, a durable question, or the keyboard."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio

from .._concurrency.bridge import call, is_async
from .._console.iostream import IOStream
from .._queue.participant import Participant
from .._state.context import Chat, current
from .._state.questions import POLL_SECONDS
from .._values.approvals import HOW_TO_ANSWER, approves, clear_answer
from .._values.errors import ConfigError, InputUnavailable
from .._values.events import Question, QuestionAnswered, QuestionAsked
from .._values.messages import Message, copied
from .._values.records import RunLog
from .._values.usage import Tally
from .callbacks import call_user, override
from .changes import Cast
from .effect import Step, perform

MOST_UNCLEAR_ANSWERS = 5
"""So many in a row refuse the call, since a callback may give the same answer for ever."""
LAST_ANSWER_SECONDS = 2.0
"""How long a question stays open once its run has halted."""


async def ask_as(agent: Participant, prompt: str, inputs: dict[str, Any] | None = None, **details: Any) -> str:
    """Ask through the agent's own `get_human_input`, if it has one. `details` are fields of the `Question`."""
    # Not the prompt: a new wording of ours must not make stored runs look changed.
    request = {"agent": agent.name, "question": details or current().chat.subject, **(inputs or {})}
    method = override(agent, "get_human_input")
    if method is None:
        return await _ask(agent, prompt, request, details)

    async def work(_: Step) -> Any:
        with current().moved() as inside, _until_the_run_halts(method):
            inside.handed_question = details
            return await _until_clear(lambda wording: call_user(method, wording), prompt, details.get("kind"))

    answer: str = await perform("human", agent.name, request, work)
    return answer


async def get_human_input(agent: Participant, prompt: str, iostream: IOStream | None = None) -> str:
    # An approval that an override passes on is still one, in any wording.
    details = current().handed_question or {}
    with IOStream.set_default(iostream or IOStream.get_default()):
        return await _ask(agent, prompt, {"agent": agent.name, "question": [prompt, current().chat.subject]}, details)


async def refusal_of(agent: Participant, tool: str, arguments: str, inputs: dict[str, Any]) -> str | None:
    """None if a person approves this call; otherwise what they said."""
    prompt = f"Allow {agent.name} to call {tool} with {arguments}? (yes/no): "
    answer = await ask_as(agent, prompt, inputs, kind="approval", tool=tool, arguments=arguments)
    return None if approves(str(answer)) else str(answer or "")


async def _until_clear(ask: Callable[[str], Awaitable[Any]], prompt: str, kind: str | None) -> Any:
    """Ask once, or for an approval until the answer is a yes or a refusal."""
    if kind != "approval":
        return await ask(prompt)
    wording = prompt
    for _ in range(MOST_UNCLEAR_ANSWERS):
        answer = str(await ask(wording))
        clear = clear_answer(answer)
        if clear is not None:
            return clear
        wording = f"That was neither a yes nor a no. {HOW_TO_ANSWER}\n{prompt}"
    return answer


async def _ask(agent: Participant, prompt: str, request: dict[str, Any], details: dict[str, Any]) -> str:
    chat = current().chat

    async def work(step: Step) -> str:
        question = Question(
            # A question that expired is asked afresh when its run resumes.
            id=f"{step.key}-{step.failures}" if step.failures else step.key,
            chat_id=chat.id,
            prompt=prompt,
            messages=_with_roles(chat),
            agent=agent.name,
            **details,
        )
        answer = await _answer(question, step)
        current().tally.add(Tally(answers=[answer]))
        return answer

    answer: str = await perform("human", agent.name, request, work)
    return answer


def _with_roles(chat: Chat) -> list[Message]:
    """Each speaker keeps its own words as the assistant's. A person who reads them takes only a model's for that."""
    agents, messages = Cast(chat.entry).agents, copied(chat.recent)
    for message in messages:
        settings = getattr(agents.get(message.get("name", "")), "_seen_settings", None)
        if message.get("role") == "assistant" and settings is not None and settings.client is None:
            message["role"] = "user"
    return messages


async def _answer(question: Question, step: Step) -> str:
    run = current().chat.run
    if run.options.human is None and run.host is not None and run.log is not None:
        if run.room is not None and run.room.is_stopped:
            error = ConfigError(
                "A sync call in async code asks a person, and would block the whole runtime until they answer. "
                "Await the `a_` method there."
            )
            run.halt(error)
            raise error
        timeout = run.host.question_timeout
        question.expires_at = None if timeout is None else time.time() + timeout
        step.keep_place()
        return await _durable_answer(run.log, question)
    run.post(QuestionAsked(chat_id=question.chat_id, question=question))
    await run.flush()

    async def ask(prompt: str) -> str:
        if run.options.human is None:
            return await run.console.ask(question.chat_id, prompt)
        answer = await call(run.options.human, question.model_copy(update={"prompt": prompt}, deep=True))
        if not isinstance(answer, str):
            raise ConfigError(f"The answer to a question must be a str, not {answer!r:.80}.")
        return answer

    # An override may translate the answer, so only what it returns has to be clear.
    kind = question.kind if current().handed_question is None else None
    with _until_the_run_halts(run.options.human or run.console.reader()):
        answer: str = await _until_clear(ask, question.prompt, kind)
    step.records.append(QuestionAnswered(chat_id=question.chat_id, question_id=question.id, answer=answer))
    return answer


@contextmanager
def _until_the_run_halts(asker: Callable[..., Any] | None) -> Iterator[None]:
    """A person may take for ever, and nobody hears why the run has halted until every chat has ended."""
    context, loop, scope = current(), asyncio.get_running_loop(), anyio.CancelScope()
    run = context.chat.run
    # A sync caller may be the one who runs a plain callback, and giving up on it would only lose its answer.
    holds_caller = not context.is_async and asker is not None and not is_async(asker)

    def give_up() -> None:
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(lambda: loop.call_later(LAST_ANSWER_SECONDS, scope.cancel))

    try:
        if context.can_unwind and not holds_caller:  # a tool that asks would be left in doubt
            run.on_halt.add(give_up)
            run.raise_if_halted()
        with scope:
            yield
    finally:
        run.on_halt.discard(give_up)
    if scope.cancelled_caught:
        run.raise_if_halted()


async def _durable_answer(log: RunLog, question: Question) -> str:
    context = current()
    while (answer := await log.ask(question)) is None:
        if not context.can_unwind:
            while not await log.answered([question.id]):
                await anyio.sleep(POLL_SECONDS)
        else:
            await context.chat.wait_for_answer(question.id)
    if answer.text is not None:
        return answer.text
    if question.kind == "approval":
        return "nobody answered in time"
    raise InputUnavailable(f"Nobody answered question {question.id} of chat {question.chat_id!r} in time.")
