"""Answering a model's tool calls. One message's calls run in order, but for those that may overlap."""

from __future__ import annotations

import asyncio
import inspect
import json
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import anyio

from .._concurrency.bridge import is_async, sparing_the_caller
from .._console.listener import listener
from .._queue.participant import Participant
from .._queue.scheduler import run_together
from .._replay.journal import digest
from .._state.context import current
from .._state.deps import deps_of
from .._state.event_bus import ToolCutOff
from .._state.sessions import reply_with, tool_results
from .._state.user_values import changed_inputs
from .._tools.arguments import parse_arguments
from .._tools.files import WithFiles
from .._tools.schemas import ToolContext
from .._tools.tool import Tool, ToolCall, options_of
from .._values.approvals import NOT_APPROVED, NOT_RUN
from .._values.calls import FunctionCall, wrapped
from .._values.errors import CONTROL_ERRORS
from .._values.events import ToolEnded, ToolStarted
from .._values.files import FILES
from .._values.messages import Message, copied
from .._values.secrets import scrub
from .callbacks import call_user, override
from .effect import Step, perform
from .human import refusal_of
from .messages import tell_listener
from .reply import NO_REPLY, Reply, messages_or_transcript

Outcome = tuple[bool, Message]
Result = str | dict[str, Any]
"""Text, {"error": text}, {"content": text, "files": parts} or an override's {"outcome": [ok, message]}."""


@dataclass(slots=True)
class _Handed:
    """A call that an override of `execute_function` is carrying out. It has been approved and announced."""

    name: str
    arguments: str
    step: Step
    is_taken_up: bool = False
    """The override has passed it on to the stock method. A second time would be another call."""


@dataclass(slots=True)
class _Progress:
    """How far one of a message's calls came, for a session whose turn stops there."""

    has_begun: bool = False
    was_left_unapproved: bool = False


_progress: ContextVar[_Progress | None] = ContextVar("agentflow_tool_call", default=None)


async def generate_tool_calls_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    read = messages_or_transcript(agent, messages, sender)
    calls = read[-1].get("tool_calls") if read else None
    if not calls:
        return NO_REPLY
    context = current()
    path, in_order = context.lane.branch("tools", calls), context.lane.in_order
    finished = tool_results(context.chat.memory, calls)
    reached: dict[int, _Progress] = {}

    async def answer(index: int) -> Message:
        tool_call = calls[index]
        token = _progress.set(reached[index])
        try:
            with context.branched(f"{path}/{index}") as branch:
                branch.can_unwind &= in_order
                _, result = await _execute(agent, tool_call.get("function") or {}, tool_call.get("id"))
        finally:
            _progress.reset(token)
        call_id = {} if tool_call.get("id") is None else {"tool_call_id": tool_call["id"]}
        finished[index] = {**call_id, "role": "tool", "content": result.get("content") or ""}
        if FILES in result:
            finished[index][FILES] = result[FILES]
        return finished[index]

    results: list[Message] = []
    try:
        for may_overlap, indexes in groupby(range(len(calls)), lambda index: _may_overlap(agent, calls[index])):
            if may_overlap:
                together = {index: _Progress() for index in indexes}
                reached.update(together)
                with sparing_the_caller():
                    results += await run_together([partial(answer, index) for index in together])
            else:
                for index in indexes:
                    reached[index] = _Progress()
                    results.append(await answer(index))
    except BaseException:
        if unapproved := [index for index, call in reached.items() if call.was_left_unapproved and not call.has_begun]:
            for index in [*unapproved, *range(len(reached), len(calls))]:
                finished[index] = {"tool_call_id": calls[index].get("id"), "role": "tool", "content": NOT_RUN}
        raise
    return True, reply_with(results)


async def generate_function_call_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    read = messages_or_transcript(agent, messages, sender)
    if not (read and read[-1].get("function_call")):
        return NO_REPLY
    return True, (await _execute(agent, read[-1]["function_call"]))[1]


async def execute_function(agent: Participant, func_call: Message) -> Outcome:
    name = func_call.get("name") or ""
    return _outcome(name, await _result_of(agent, name, func_call.get("arguments")))


def _may_overlap(agent: Participant, tool_call: Message) -> bool:
    """Unless the tool says otherwise, only async code in an async chat does, as in AutoGen."""
    function = agent._seen_settings.function_map.get((tool_call.get("function") or {}).get("name") or "")
    if (parallel := options_of(function).parallel) is not None:
        return parallel
    if isinstance(function, Tool):
        function = function.function
    runners = [runner for runner in (function, override(agent, "execute_function")) if runner is not None]
    return current().is_async and all(map(is_async, runners))


async def _execute(agent: Participant, func_call: Message, call_id: str | None = None) -> Outcome:
    if listener() is None:
        return await _carry_out(agent, func_call, call_id)
    about: dict[str, Any] = {"func_name": func_call.get("name") or "", "call_id": call_id, "recipient": agent}
    try:
        about["arguments"] = parse_arguments(func_call.get("arguments"))
    except ValueError:
        about["arguments"] = None
    else:
        await tell_listener("execute_function", **about)
    ok, result = await _carry_out(agent, func_call, call_id)
    await tell_listener("executed_function", content=result.get("content"), is_exec_success=bool(ok), **about)
    return ok, result


async def _carry_out(agent: Participant, func_call: Message, call_id: str | None) -> Outcome:
    method = override(agent, "execute_function")
    if method is None:
        return await execute_function(agent, func_call)
    # An override that was written for AG2 takes this, and one for AutoGen 0.2 does not.
    keywords = {"call_id": call_id} if "call_id" in inspect.signature(method).parameters else {}
    name = func_call.get("name", "")

    async def work(_: Step) -> list[Any]:
        run_override = partial(call_user, method, **keywords)
        return list(_outcome(name, await _result_of_override(agent, func_call, run_override)))

    ok, result = await perform("executor", name, func_call, work)
    return ok, dict(result)


def _outcome(name: str, result: Result) -> Outcome:
    if isinstance(result, str):
        return True, {"name": name, "role": "function", "content": result}
    if "error" in result:
        return False, {"name": name, "role": "function", "content": result["error"]}
    if FILES in result:
        return True, {"name": name, "role": "function", **result}
    ok, message = result["outcome"]
    return ok, message


def _tool_named(agent: Participant, name: str) -> Tool | None:
    function = agent._seen_settings.function_map.get(name)
    if function is None or isinstance(function, Tool):
        return function
    return Tool(function, typed=False)


async def _result_of(agent: Participant, name: str, given: Any) -> Result:
    tool = _tool_named(agent, name)
    if tool is None:
        return {"error": f"Error: Function {name} not found."}
    try:
        arguments = parse_arguments(given)
    except ValueError as error:
        return {"error": f"Error: {scrub(str(error))}"}
    context, request = current(), _request(name, tool, arguments)
    try:
        keywords, arguments = tool.checked(arguments)
    except ValueError as error:
        fault = {"error": f"Error: {scrub(str(error))}"}
        # They may have been valid when the call was made, as is the path of a file that it then deleted.
        if not context.chat.journal.has_next(context.lane, "tool", request):
            return fault
        return await _perform(agent, tool, request, _shown(arguments), lambda _: _at_once(fault))
    shown, handed = _shown(arguments), context.handed_call
    if handed is None or handed.name != name or handed.is_taken_up:
        run = partial(_run, agent, tool, keywords)
        if context.chat.run.options.middleware:
            call = FunctionCall(agent.name, context.chat.id, name, copied(arguments))
            run = partial(_through_middleware, agent, call, tool, partial(_run_with, agent, tool))
        return await _perform(agent, tool, request, shown, run)
    handed.is_taken_up = True
    is_changed = _shown(request["arguments"]) != handed.arguments
    if is_changed and (refusal := await _refusal(agent, tool, request, shown)):
        return refusal
    # The override's own record guards against a second run, so a crash leaves one call in doubt and not two.
    handed.step.has_acted = True  # The override may give up on the tool part of the way, and raise.
    result: Result = await perform(
        "tool", name, request, lambda _: _run(agent, tool, keywords, handed.step), arguments=shown
    )
    handed.step.has_acted = False
    return result


async def _result_of_override(
    agent: Participant, func_call: Message, run_override: Callable[[Message], Awaitable[Outcome]]
) -> Result:
    """An override may do the tool's work itself, so it runs under the tool's options, whatever the arguments are."""
    name, given = func_call.get("name", ""), func_call.get("arguments")
    tool = _tool_named(agent, name)
    arguments: Any
    try:
        arguments = parse_arguments(given)
    except ValueError:
        arguments = given
    shown = _shown(arguments)

    async def run_with(changed: Any, step: Step) -> Result:
        with current().moved() as inside:
            inside.handed_call = _Handed(name, _shown(changed), step)
            asked = func_call if changed == arguments else func_call | {"arguments": _shown(changed)}
            return {"outcome": list(await run_override(asked))}

    chat, run = current().chat, partial(run_with, arguments)
    if chat.run.options.middleware:
        call = FunctionCall(agent.name, chat.id, name, copied(arguments))
        run = partial(_through_middleware, agent, call, tool, run_with)
    return await _perform(agent, tool, _request(name, tool, arguments), shown, run)


async def _through_middleware(
    agent: Participant,
    call: FunctionCall,
    tool: Tool | None,
    run_with: Callable[[Any, Step], Awaitable[Result]],
    step: Step,
) -> Result:
    """Middleware sees the result as text. If it hands that back unchanged, an error stays one and files are kept."""
    results: dict[str, Result] = {}
    name, approved = call.name, [_shown(call.arguments)]

    async def proceed(call: FunctionCall) -> str:
        if call.name != name:
            raise ValueError(f"Middleware cannot turn a call of {name} into one of {call.name}, so neither ran.")
        shown, refusal = _shown(call.arguments), None
        if shown in approved:
            approved.clear()
        else:  # An approval holds for one call with its very arguments.
            refusal = await _refusal(agent, tool, _request(name, tool, call.arguments), shown)
        result = refusal or await run_with(call.arguments, step)
        text = str(_outcome(call.name, result)[1].get("content") or "")
        results[text] = result
        return text

    try:
        answer = await wrapped(proceed, current().chat.run.options.middleware)(call)
        text = str(answer) if tool is None else tool.text_of(answer)
    except CONTROL_ERRORS:
        raise
    except Exception as error:
        return {"error": f"Error: {scrub(str(error)) or type(error).__name__}"}
    return _as_result(text) if isinstance(text, WithFiles) else results.get(text, text)


async def _run_with(agent: Participant, tool: Tool, arguments: dict[str, Any], step: Step) -> Result:
    keywords, _ = tool.checked(arguments)
    return await _run(agent, tool, keywords, step)


def _request(name: str, tool: Tool | None, arguments: Any) -> dict[str, Any]:
    request = {"tool": name, "arguments": arguments}
    if tool is not None and tool.parameters.context is not None:
        chat = current().chat
        request["inputs"] = chat.run.options.inputs or {}
        request |= changed_inputs(chat.run, chat.journal)
    return request


def _shown(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)


async def _at_once(result: Result) -> Result:
    return result


async def _refusal(agent: Participant, tool: Tool | None, request: dict[str, Any], shown: str) -> Result | None:
    """What the model is told if the call may not run."""
    if tool is None or not tool.options.needs_approval:
        return None
    name, chat = request["tool"], current().chat
    if callable(tool.options.needs_approval):
        decide = partial(_verdict, tool, tool.options.needs_approval, request["arguments"])
        asked = {"approval": name, "arguments": shown, **changed_inputs(chat.run, chat.journal)}
        verdict: bool | Result = await perform("step", f"needs_approval of {name}", asked, decide, can_unwind=False)
        if verdict is False:
            return None
        if verdict is not True:
            return verdict
    # With other inputs the tool runs again, which the earlier approval does not cover.
    inputs = changed_inputs(chat.run, chat.journal) if tool.parameters.context is not None else {}
    answer = await refusal_of(agent, name, shown, inputs)
    if answer is None:
        return None
    return {"error": f"{NOT_APPROVED} The answer was: {answer}"}


async def _verdict(tool: Tool, predicate: Callable[..., Any], arguments: Any, step: Step) -> bool | Result:
    """Whether a person must approve this call. If the predicate fails, the call does not run."""
    try:
        values = tool.values_for(arguments)
    except (ValueError, TypeError, AttributeError):
        return True  # An override of `execute_function` may run it all the same.
    try:
        verdict = await call_user(predicate, _tool_context(step), values)
        if verdict is None:
            raise TypeError("it returned None, not True or False")
        return bool(verdict)
    except CONTROL_ERRORS:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {scrub(str(error))}"
        return {"error": f"Error: this call did not run, because its `needs_approval` failed with {cause}"}


async def _perform(
    agent: Participant,
    tool: Tool | None,
    request: dict[str, Any],
    shown: str,
    run: Callable[[Step], Awaitable[Result]],
) -> Result:
    """Get the call approved, journalled, announced and timed."""
    name, chat, options = request["tool"], current().chat, options_of(tool)
    progress = _progress.get() or _Progress()
    try:
        if refusal := await _refusal(agent, tool, request, shown):
            return refusal
    except BaseException:
        # A replay may stop before it comes to an approval that an earlier attempt got.
        asked = current().lane.latest
        progress.was_left_unapproved = asked is not None and (asked.recorded is None or asked.recorded.state != "done")
        raise
    progress.has_begun = True

    async def work(step: Step) -> Result:
        began = time.monotonic()
        about: dict[str, Any] = {"chat_id": chat.id, "call_id": step.key, "agent": agent.name, "tool": name}
        chat.run.post(ToolStarted(arguments=shown, **about))
        try:
            result = await _in_time(options.timeout, partial(run, step))
        except BaseException as error:
            chat.run.observe(ToolCutOff(chat_id=chat.id, call_id=step.key, error=error))
            raise
        ok, message = _outcome(name, result)
        text = str(message.get("content") or "")
        step.records.append(ToolEnded(ok=bool(ok), result=text, seconds=time.monotonic() - began, **about))
        return result

    repeatable = options.idempotent
    result: Result = await perform(
        "tool", name, request, work, repeatable=repeatable, arguments=shown, can_unwind=repeatable
    )
    return result


async def _in_time(seconds: float | None, run: Callable[[], Awaitable[Result]]) -> Result:
    if seconds is None:
        return await run()
    with anyio.move_on_after(seconds), sparing_the_caller():
        return await run()
    return {"error": f"Error: the tool did not finish within {seconds:g} s, and may or may not have done its work."}


def _tool_context(step: Step) -> ToolContext:
    chat = current().chat
    run = chat.run
    idempotency_key = digest([run.scope, run.id, step.key]) + digest([step.key, run.id, run.scope])
    return ToolContext(idempotency_key, dict(run.options.inputs or {}), run.scope, run.public_id, chat.id, deps_of(run))


async def _run(agent: Participant, tool: Tool, keywords: dict[str, Any], step: Step) -> Result:
    context = None if tool.parameters.context is None else _tool_context(step)
    cancels = _cancels()
    try:
        return _as_result(tool.text_of(await ToolCall(agent, keywords, context).make(tool.function, tool.parameters)))
    except CONTROL_ERRORS:
        raise
    except (Exception, asyncio.CancelledError) as error:
        # Otherwise it was something of the tool's own that was cancelled, such as a request whose connection dropped.
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled(since=cancels):
            raise
        return {"error": f"Error: {scrub(str(error)) or type(error).__name__}"}


def _as_result(text: str) -> Result:
    return {"content": str(text), FILES: text.files} if isinstance(text, WithFiles) else text


def _cancels() -> int:
    task = asyncio.current_task()
    return 0 if task is None else task.cancelling()


def _is_being_cancelled(*, since: int) -> bool:
    return _cancels() > since or anyio.current_effective_deadline() == -math.inf
