"""`agentflow resume RUN`."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from .._console.text import counted
from .._queue.options import Options
from .._store import Store, StoredRun
from .._values.errors import ConfigError, RunNotFound, ToolInDoubt
from . import documents, launch, output, sources, stores, summaries, values
from .exits import Exit
from .script import MAIN, Script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Go on with a run, from its stored file, inputs and options. No recorded call is paid for again."
    )
    stores.add_run_arguments(parser)
    parser.add_argument("--source", metavar="FILE.py[:NAME]", help="the run's queue, if it has moved")
    launch.add_arguments(parser)
    doubts = parser.add_argument_group("calls that a crash cut off (each flag is repeatable)")
    doubts.add_argument(
        "--result", metavar="CALL=TEXT", type=values.pair, action="append", default=[], help="it ran, with this result"
    )
    doubts.add_argument("--retry", metavar="CALL", action="append", default=[], help="let it run again")


def run(arguments: argparse.Namespace) -> int:
    stored = stores.load(arguments)
    store = stores.chosen(arguments)
    spec = stored.spec
    options = Options(
        inputs=spec.inputs,
        run_id=spec.run_id,
        scope=spec.scope,
        session=spec.session,
        **launch.settings(arguments, spec.options),
    )
    if settled := _settle(arguments, stored):
        output.note(f"Settled {counted(settled, 'call')}.")
        stored = stores.load(arguments)
    if stored.in_doubt and stored.status != "done" and options.on_change != "rerun":
        output.note(summaries.doubts(stored, arguments, store))
        if arguments.json:
            error = f"{ToolInDoubt.__name__}: give each call's --result, or --retry it."
            output.write_json(documents.of_run(stored, store) | {"error": error})
        return Exit.NEEDS_A_PERSON
    source = _source(arguments, stored)
    if source is not None:
        file, name = sources.split(source)
        if name == MAIN:
            script = Script.stored(file, spec.inputs, has_moved=arguments.source is not None)
            return launch.carry_out_script(arguments, script, replace(options, inputs=script.inputs))
        return launch.carry_out(arguments, source, options)
    if not settled:
        raise ConfigError(_how_else(stored))
    output.note(_how_else(stored))
    if arguments.json:
        output.write_json(documents.of_run(stored, store))
    return Exit.DONE


def _settle(arguments: argparse.Namespace, stored: StoredRun) -> int:
    named = [*(call_id for call_id, _ in arguments.result), *arguments.retry]
    in_doubt = [call.call_id for call in stored.in_doubt]
    for call_id in named:
        if named.count(call_id) > 1:
            raise ConfigError(f"Give the call {call_id!r} one --result or one --retry.")
        if call_id not in in_doubt:
            known = ", ".join(in_doubt) or "none"
            raise RunNotFound(f"Run {stored.run_id!r} has no call {call_id!r} in doubt. In doubt: {known}.")

    async def settle(store: Store) -> int:
        for call_id, text in arguments.result:
            await store.resolve_tool(stored.run_id, call_id, result=text, scope=stored.scope)
        for call_id in arguments.retry:
            await store.resolve_tool(stored.run_id, call_id, retry=True, scope=stored.scope)
        return len(named)

    return stores.consult(arguments, settle) if named else 0


def _source(arguments: argparse.Namespace, stored: StoredRun) -> str | None:
    if stored.flow is not None or stored.spec.mode == "batch":
        return None
    file, name = sources.split(stored.spec.source or "")
    if arguments.source is not None:
        file, other = sources.split(arguments.source)
        return f"{file}:{other or name}" if other or name else file
    if file and not os.path.exists(file):
        raise ConfigError(f"Run {stored.run_id!r} came from {file}, which is gone. Say where it is with --source.")
    return stored.spec.source


def _how_else(stored: StoredRun) -> str:
    if stored.spec.mode == "batch":
        return f"Run {stored.run_id!r} is a batch. To go on with it, run the same command or program again."
    if stored.flow is not None:
        return (
            f"Run {stored.run_id!r} belongs to the flow {stored.flow!r} of a Runtime, so that service resumes it: "
            "call its run.resume(), or POST to its /resume route."
        )
    return (
        f"Run {stored.run_id!r} was started by a program, so the store does not know its file. To resume it, run that "
        f"program again with run_id={stored.run_id!r}, or name its queue with --source FILE.py:NAME."
    )
