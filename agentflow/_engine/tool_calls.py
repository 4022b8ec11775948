"""Answering a model's tool calls. One message's calls run at the same time."""

from __future__ import annotations

import inspect
import json
import time
from functools import partial
from typing import Any

from .._services.bridge import call
from .._services.observers import ToolCutOff
from .._services.tools import Tool, ToolContext, parse_arguments
from .._values.errors import CONTROL_ERRORS
from .._values.events import ToolEnded, ToolStarted
from .._values.messages import Message
from .effects import Step, perform
from .human import refusal_of
from .journal import digest
from .overrides import call_user, override
from .participant import Participant
from .place import current
from .replies import NO_REPLY, Reply, messages_or_transcript
from .scheduler import run_together

Outcome = tuple[bool, Message]


async def generate_tool_calls_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    read = messages_or_transcript(agent, messages, sender)
    calls = read[-1].get("tool_calls") if read else None
    if not calls:
        return NO_REPLY
    place = current()
    path, in_order = place.lane.branch("tools", calls), place.lane.in_order

    async def answer(index: int, tool_call: Message) -> Message:
        with place.branched(f"{path}/{index}") as branch:
            branch.can_unwind &= in_order
            _, result = await _execute(agent, tool_call.get("function") or {}, tool_call.get("id"))
        call_id = {} if tool_call.get("id") is None else {"tool_call_id": tool_call["id"]}
        return {**call_id, "role": "tool", "content": result.get("content") or ""}

    results = await run_together([partial(answer, index, tool_call) for index, tool_call in enumerate(calls)])
    return True, {"role": "tool", "tool_responses": results, "content": "\n\n".join(str(r["content"]) for r in results)}


async def generate_function_call_reply(
    agent: Participant, messages: list[Message] | None = None, sender: Any = None, config: Any = None
) -> Reply:
    read = messages_or_transcript(agent, messages, sender)
    if not (read and read[-1].get("function_call")):
        return NO_REPLY
    return True, (await _execute(agent, read[-1]["function_call"]))[1]


async def _execute(agent: Participant, func_call: Message, call_id: str | None = None) -> Outcome:
    method = override(agent, "execute_function")
    if method is None:
        return await execute_function(agent, func_call)
    # An override that was written for AG2 takes this, and one for AutoGen 0.2 does not.
    keywords = {"call_id": call_id} if "call_id" in inspect.signature(method).parameters else {}

    async def work(_: Step) -> list[Any]:
        return list(await call_user(method, func_call, **keywords))

    ok, result = await perform("executor", func_call.get("name", ""), func_call, work)
    return ok, dict(result)


async def execute_function(agent: Participant, func_call: Message) -> Outcome:
    name = func_call.get("name") or ""
    value = await _result_of(agent, name, func_call.get("arguments"))
    failed = isinstance(value, dict)
    return not failed, {"name": name, "role": "function", "content": value["error"] if failed else value}


async def _result_of(agent: Participant, name: str, given: Any) -> Any:
    """The tool's text, or {"error": text}. Either goes back to the model."""
    function = agent._live_settings.function_map.get(name)
    if function is None:
        return {"error": f"Error: Function {name} not found."}
    tool = function if isinstance(function, Tool) else Tool(function, typed=False)
    try:
        arguments = parse_arguments(given)
        keywords = tool.checked(arguments)
    except ValueError as error:
        return {"error": f"Error: {error}"}
    shown = json.dumps(arguments, ensure_ascii=False, default=str)
    if tool.needs_approval and (refusal := await refusal_of(agent, name, shown)) is not None:
        return {"error": f"Error: this call was not approved, so it did not run. The answer was: {refusal}"}
    work = partial(_run, agent, name, tool, keywords, shown)
    request: dict[str, Any] = {"tool": name, "arguments": arguments}
    if tool.context_parameter is not None:
        request["inputs"] = current().chat.run.options.inputs or {}
    return await perform(
        "tool", name, request, work, repeatable=tool.idempotent, arguments=shown, can_unwind=tool.idempotent
    )


async def _run(agent: Participant, name: str, tool: Tool, keywords: dict[str, Any], shown: str, step: Step) -> Any:
    chat = current().chat
    run, began = chat.run, time.monotonic()
    about: dict[str, Any] = {"chat_id": chat.id, "call_id": step.key, "agent": agent.name, "tool": name}
    run.post(ToolStarted(arguments=shown, **about))
    if tool.context_parameter is not None:
        key = digest([run.scope, run.id, step.key]) + digest([step.key, run.id, run.scope])
        context = ToolContext(key, dict(run.options.inputs or {}), run.scope, run.public_id, chat.id)
        keywords = keywords | {tool.context_parameter: context}
    try:
        ok, text = True, tool.text_of(await call(tool.function, **keywords))
    except BaseException as error:
        if isinstance(error, CONTROL_ERRORS) or not isinstance(error, Exception):
            run.observe(ToolCutOff(chat_id=chat.id, call_id=step.key, error=error))
            raise
        ok, text = False, f"Error: {error if str(error) else type(error).__name__}"
    step.records.append(ToolEnded(ok=ok, result=text, seconds=time.monotonic() - began, **about))
    return text if ok else {"error": text}
