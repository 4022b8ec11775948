"""`agent.ask`: a chat with a stand-in who only has the agent's tool calls run."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from itertools import groupby, takewhile
from typing import Any

from .._chat import tool_reply
from .._chat.reply import Reply, mark_stock_reply
from .._queue.entry import read_entry
from .._queue.graph import Graph
from .._queue.options import Options
from .._queue.participant import own_method
from .._queue.plan import Plan
from .._run.api import run_queue
from .._run.execute import Job
from .._run.flow import run_alone
from .._state.context import current
from .._state.flow_record import calling_flow
from .._state.history import Memory
from .._state.sessions import reply_with
from .._tools.tool import options_of
from .._values.errors import AgentflowError, ConfigError
from .._values.messages import Message, copied
from .._values.records import FLOW_ID
from .._values.results import ChatId, ChatResult
from ._tooling import Tooling, approval_of, executors
from .agent import Agent

_LIMIT = "ask: limit"
_ONE_CHAT = Graph("chain", [0], [()])


def asker_of(agent: Tooling, agent_class: Callable[..., Any]) -> Tooling:
    """The stand-in who puts all questions to this agent. It is made on first use."""
    if "_asker" not in vars(agent):
        # All runs share it, so it is built outside this one. Another thread may make one meanwhile.
        vars(agent).setdefault("_asker", Context().run(_new_asker, agent, agent_class))
    known: Tooling = vars(agent)["_asker"]
    return known


def _new_asker(agent: Tooling, agent_class: Callable[..., Any]) -> Any:
    asker = agent_class("asker" if agent.name == "user" else "user", llm_config=False, human_input_mode="NEVER")
    asker._only_asks = True
    asker.register_reply([Agent, None], _run_tools, remove_other_reply_funcs=True)
    for function in agent._own_functions:
        asker.register_for_execution(silent_override=True, needs_approval=approval_of(function))(function)
    executors.discard(asker)
    return asker


async def ask(
    asker: Tooling,
    agent: Tooling,
    message: Any,
    output_type: Any,
    chat_id: ChatId | None,
    max_tool_rounds: int,
    options: Options,
    *,
    is_async: bool,
) -> ChatResult[Any]:
    if not isinstance(message, str | list | dict):
        raise ConfigError(f"A question must be a str, a dict or a list of parts, not {message!r:.80}.")
    if type(max_tool_rounds) is not int or max_tool_rounds < 0:
        raise ConfigError(f"`max_tool_rounds` must be a whole number, not {max_tool_rounds!r:.80}.")
    continues = options.session is not None
    flow = None if options.need_a_run else calling_flow()
    if flow is not None:
        of_the_run = flow.context.chat.run.options
        continues = bool(of_the_run.session or of_the_run.history)
        if of_the_run.history:
            _begin_with(of_the_run.history, flow.context.chat.memory, agent, asker)
    keys = {
        "sender": asker,
        "recipient": agent,
        "message": message,
        "chat_id": chat_id,
        "output_type": output_type,
        "clear_history": not continues,
        "silent": True,
        "summary_method": "last_answer",
    }
    if flow is not None and options.deps is None and (chat_id is None or (type(chat_id) is str and chat_id != FLOW_ID)):
        # A flow may ask a great many questions, and one entry needs none of a queue's checks.
        entry = read_entry(keys, chat_id or "", None, ())
        entry.context[_LIMIT] = max_tool_rounds
        return await run_alone(flow, Plan([entry], _ONE_CHAT, lone=True), is_async)
    job = Job([keys | {_LIMIT: max_tool_rounds}], options, is_async, fills_inputs=False, lone=True)
    [result] = (await run_queue(job)).values()
    return result


def _begin_with(history: list[Message], memory: Memory, agent: Tooling, asker: Tooling) -> None:
    for holder, peer in ((agent, asker), (asker, agent)):
        link = memory.link(holder._home, peer)
        if not link.messages:
            for message in copied(history):
                author = asker if message["role"] == "user" else agent
                link.messages.append(
                    message | {"role": "assistant" if author is holder else "user", "name": author.name}
                )


async def _run_tools(asker: Tooling, messages: list[Message], sender: Any, config: Any = None) -> Reply:
    chat, last = current().chat, messages[-1]
    if not _calls_tools(last):
        chat.stop_reason = "answer"
        return True, None
    assert chat.entry is not None
    limit = chat.entry.context[_LIMIT]
    since_the_question = takewhile(lambda m: _calls_tools(m) or m["role"] in ("tool", "function"), reversed(messages))
    if sum(map(_calls_tools, since_the_question)) > limit:
        raise AgentflowError(
            f"{sender.name!r} gave no answer in {limit} rounds of tool calls. Raise `max_tool_rounds`."
        )
    if not last.get("tool_calls"):
        executor = _executor(asker, sender, last["function_call"])
        return await tool_reply.generate_function_call_reply(executor, messages, sender)
    results: list[Message] = []
    for executor, calls in groupby(last["tool_calls"], lambda call: _executor(asker, sender, call.get("function"))):
        _, reply = await tool_reply.generate_tool_calls_reply(executor, [last | {"tool_calls": list(calls)}], sender)
        results += reply["tool_responses"]
    return True, reply_with(results)


mark_stock_reply(_run_tools, _run_tools)


def _calls_tools(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("function_call"))


def _executor(asker: Tooling, agent: Tooling, call: Message | None) -> Any:
    """The agent that was told to run this tool, whose options and approvals then hold."""
    name = (call or {}).get("name") or ""
    for known in (agent._executor_of.get(name), agent):
        if known is not None and name in known._seen_settings.function_map:
            return known
    offered = agent._seen_settings.offered.get(name)
    if offered is None:
        return asker  # It tells the model that there is no such tool.
    found: list[Any] = [other for other in executors.copy() if _function_of(other, name) == offered]
    if not found and name not in asker._seen_settings.function_map:
        raise ConfigError(
            f"{agent.name!r} called the tool {name!r}, which no agent runs. "
            "Pass it in the agent's `functions`, or use register_function(f, caller=, executor=)."
        )
    if len({_how_it_runs(other, name) for other in found}) > 1:
        raise ConfigError(
            f"Several agents run the tool {name!r}, in different ways. "
            f"Say which one runs it for {agent.name!r} with register_function(f, caller=, executor=)."
        )
    return min(found, key=lambda other: other.name, default=asker)


def _function_of(executor: Any, name: str) -> Any:
    tool = executor._seen_settings.function_map.get(name)
    return getattr(tool, "function", tool)


def _how_it_runs(executor: Tooling, name: str) -> tuple[Any, ...]:
    overridden = ("execute_function", "a_execute_function", "get_human_input", "a_get_human_input")
    options = options_of(executor._seen_settings.function_map[name])
    return options, *(own_method(executor, method) for method in overridden)
