"""`agentflow plan FILE.py[:NAME]`, and `agentflow plan --run RUN`."""

from __future__ import annotations

import argparse
import asyncio
from collections import defaultdict
from collections.abc import Container
from dataclasses import asdict, dataclass

from .._console.text import counted, one_line
from .._queue.graph import Graph
from .._queue.plan import check_models, make_plan
from .._values.errors import ConfigError
from .._values.records import PlannedChat
from .._values.results import ChatId
from . import output, sources, stores
from .exits import Exit
from .output import mermaid_label


@dataclass
class _Drawing:
    source: str | None
    graph: Graph
    chats: list[PlannedChat]
    with_when: Container[ChatId] = ()
    with_for_each: Container[ChatId] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser, is_required=False)
    parser.add_argument(
        "--run", dest="run_id", metavar="RUN", help="draw a stored run, with the chats that it made as it ran"
    )
    parser.add_argument("--format", choices=("text", "mermaid"), default="text", help="default: text")
    stores.add_arguments(parser, scope="the run's scope, if it has one")


def run(arguments: argparse.Namespace) -> int:
    if (arguments.source is None) == (arguments.run_id is None):
        raise ConfigError("Give either FILE.py[:NAME] or --run RUN.")
    if arguments.run_id is not None:
        _write(_of_run(arguments), arguments)
        return Exit.DONE
    with output.stdout_reserved():
        source = sources.load(arguments.source)
        inputs = source.inputs_from(dict(arguments.inputs))
        queue = [] if source.function else asyncio.run(source.queue(inputs))
        plan = make_plan(queue, is_async=True, inputs=None if source.is_callable else inputs)
    if source.function is None:
        with_when = {entry.chat_id for entry in plan.entries if entry.when is not None}
        with_for_each = {entry.chat_id for entry in plan.entries if entry.for_each is not None}
        _write(_Drawing(source.location, plan.graph, plan.outline(), with_when, with_for_each), arguments)
    elif arguments.json:
        output.write_json({"source": source.location, "mode": "flow", "chats": []})
    else:
        output.write(f"The flow {source.function} makes its chats as it runs. `agentflow plan --run RUN` draws them.")
    try:
        check_models(plan)
    except ConfigError as error:  # A queue is often drawn on a machine that lacks its API keys.
        output.note(f"agentflow: warning: it cannot run here as it is. {error}")
    return Exit.DONE


def _of_run(arguments: argparse.Namespace) -> _Drawing:
    """An entry with `for_each` follows its items."""
    stored = stores.load(arguments)
    items: dict[ChatId | None, list[ChatId]] = defaultdict(list)
    for chat in stored.chats.values():
        items[chat.item_of].append(chat.chat_id)
    chats = [
        PlannedChat(chat.chat_id, tuple(items.get(chat.chat_id, chat.prerequisites)), chat.sender, chat.recipient)
        for chat in stored.chats.values()
    ]
    positions = {chat.chat_id: position for position, chat in enumerate(chats)}
    prerequisites = [tuple(positions[earlier] for earlier in chat.prerequisites) for chat in chats]
    return _Drawing(stored.spec.source, Graph(stored.spec.mode, list(positions), prerequisites), chats)


def _write(drawing: _Drawing, arguments: argparse.Namespace) -> None:
    if arguments.json:
        steps = _steps(drawing.graph)
        chats = [asdict(chat) | {"step": step} for chat, step in zip(drawing.chats, steps, strict=True)]
        output.write_json({"source": drawing.source, "mode": drawing.graph.mode, "chats": chats})
    elif arguments.format == "mermaid":
        output.write(_mermaid(drawing))
    else:
        output.write(_text(drawing))


def _steps(graph: Graph) -> list[int]:
    """For each chat, the length of the longest chain that ends with it."""
    steps = [0] * len(graph.ids)
    for chat in graph.order:
        steps[chat] = 1 + max((steps[earlier] for earlier in graph.prerequisites[chat]), default=0)
    return steps


def _text(drawing: _Drawing) -> str:
    steps = _steps(drawing.graph)
    chats = drawing.chats
    by_step: list[list[str]] = [[] for _ in range(max(steps, default=0))]
    for step, chat in zip(steps, chats, strict=True):
        line = f"{chat.chat_id} ({chat.sender} to {chat.recipient})"
        if chat.prerequisites:
            line += f"  <- {', '.join(map(str, chat.prerequisites))}"
        if chat.chat_id in drawing.with_when:
            line += "  (if its `when` holds)"
        if chat.chat_id in drawing.with_for_each:
            line += "  (one chat for each item)"
        by_step[step - 1].append(one_line(line))
    lines = [f"A {drawing.graph.mode} of {counted(len(chats), 'chat')}, in {counted(len(by_step), 'step')}."]
    for step, members in enumerate(by_step, 1):
        lines += [f"\nStep {step}", *(f"  {member}" for member in members)]
    return "\n".join(lines)


def _mermaid(drawing: _Drawing) -> str:
    """Nodes are named by position, since an id may be any text, Mermaid's keywords too."""
    lines = ["flowchart LR"]
    for position, chat in enumerate(drawing.chats):
        agents = mermaid_label(f"{chat.sender} to {chat.recipient}")
        lines.append(f'    c{position}["{mermaid_label(chat.chat_id)}<br/>{agents}"]')
    for position, chat in enumerate(drawing.chats):
        arrow = "-.->" if chat.chat_id in drawing.with_when else "-->"
        lines += [f"    c{earlier} {arrow} c{position}" for earlier in drawing.graph.prerequisites[position]]
    return "\n".join(lines)
