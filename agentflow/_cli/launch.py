"""What `run`, `exec` and `resume` share: their flags, carrying the run out, and saying how it ended."""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from .._concurrency.bridge import block, on_each_call
from .._console.text import one_line
from .._queue.flow import FlowFunction
from .._queue.options import Options
from .._run.execute import Job, check, execute
from .._store import StoredRun
from .._values.budget import Budget
from .._values.errors import AgentflowError, BudgetExceeded, RunBusy, RunCancelled, RunChanged
from .._values.private_files import DEFAULT_STORE, make_default_folder
from . import documents, output, sources, stores, summaries, values
from .exits import Exit, Terminated, code_for, message_of, report
from .script import Script

_CAPS = {
    "usd": (values.amount, "the most that the run may cost, over all its attempts"),
    "tokens": (values.count, "the most tokens"),
    "calls": (values.count, "the most model calls"),
    "scope_usd_per_day": (values.amount, "the most that all of the scope's runs may cost in a UTC day"),
}
_SPIN_SECONDS = 2.0
_SPIN_CALLS = 3
"""A script that makes so many calls, for so long, after its run has ended is in a loop that catches everything."""
_SETTINGS = ("max_concurrency", "on_error", "on_change", "batch_api", "reuse")
_MOST_FAILURES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print the results, and not the chats")
    parser.add_argument("--max-concurrency", metavar="N", type=values.positive, help="the most chats at once")
    parser.add_argument(
        "--on-error", choices=("raise", "continue"), help="when a chat fails: stop the others, or skip its dependants"
    )
    parser.add_argument(
        "--on-change",
        choices=("raise", "rerun", "keep"),
        help="when a request differs from the stored one: stop, pay for what changed, or keep the stored answer",
    )
    parser.add_argument(
        "--batch-api", action="store_true", help="use the provider's batch API: half the price, and up to a day a step"
    )
    parser.add_argument("--reuse", metavar="RUN", help="take that run's answer to each request that is the same")
    budget = parser.add_argument_group("budget")
    for name, (kind, purpose) in _CAPS.items():
        budget.add_argument(_flag(name), metavar="N" if kind is values.count else "USD", type=kind, help=purpose)


def settings(arguments: argparse.Namespace, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `Options`: the flags, laid over what a run was stored with."""
    flags = {name: getattr(arguments, f"budget_{name}") for name in _CAPS}
    caps = (stored.get("budget") or {}) | {name: cap for name, cap in flags.items() if cap is not None}
    given = {name: getattr(arguments, name) or stored.get(name) for name in _SETTINGS}
    chosen = {name: value for name, value in given.items() if value}
    return chosen | {"budget": Budget(**caps) if caps else None}


def carry_out(arguments: argparse.Namespace, location: str, options: Options) -> int:
    launch = _Launch(arguments, options)
    with output.stdout_reserved(arguments.json):
        source = sources.load(location)
        with launch.keeping_error():
            asyncio.run(until_terminated(launch.run(source)))
    return launch.conclude()


def carry_out_script(arguments: argparse.Namespace, script: Script, options: Options) -> int:
    launch = _Launch(arguments, options)
    flow = FlowFunction(script.run)
    flow.is_silent = arguments.quiet
    stack = ExitStack()
    refused = list[float]()
    is_concluding = threading.Lock()

    async def execute_script() -> None:
        try:
            await launch.store_and_execute(Job(flow, options, source=script.source))
        except Exception as error:
            launch.error = error
            lingering.start()
            raise

    def say_why_it_lingers() -> None:
        """It may be saving what it has, so it is not ended."""
        assert launch.error is not None
        output.note(f"agentflow: {message_of(launch.error)}")
        output.note("The run has ended, but the script has not. If it waits for workers that have died, press Ctrl-C.")

    lingering = threading.Timer(_SPIN_SECONDS, say_why_it_lingers)
    lingering.daemon = True

    def conclude_and_exit() -> None:
        code: int = Exit.FAILED
        try:
            stack.close()
            output.note("The script catches every error and goes on calling, so it is ended here.")
            code = launch.conclude(writes_results=False)
            output.flush()
        finally:
            os._exit(code)  # No exception gets past a bare `except:`.

    def end_a_spinning_script() -> None:
        if launch.error is None:
            return
        refused[_SPIN_CALLS - 1 :] = [time.monotonic()]
        is_spinning = len(refused) == _SPIN_CALLS and refused[-1] - refused[0] > _SPIN_SECONDS
        if is_spinning and is_concluding.acquire(blocking=False):
            thread = threading.Thread(target=conclude_and_exit)  # The script's own may be running a loop.
            thread.start()
            thread.join()

    on_each_call.set(end_a_spinning_script)
    with stack:
        stack.enter_context(output.stdout_reserved(arguments.json))
        try:
            with launch.keeping_error():
                # The bridge runs plain code on the thread that waits for it, so the script gets the main thread.
                block(execute_script)
        finally:
            lingering.cancel()
            is_concluding.acquire()
    if isinstance(launch.error, RunCancelled):
        launch.error = script.stopped_by or launch.error
    return launch.conclude(writes_results=False)


class _Launch:
    def __init__(self, arguments: argparse.Namespace, options: Options) -> None:
        self.has_begun = False
        self.error: BaseException | None = None
        self._arguments, self._options = arguments, options
        # Before the user's file runs, which may change the folder or the environment.
        self._store = stores.chosen(arguments, create=arguments.command != "resume")
        self._is_default = stores.address(arguments) == DEFAULT_STORE

    @contextmanager
    def keeping_error(self) -> Iterator[None]:
        """An error of a run that has begun is kept for `conclude`, which says how to go on. Any other is raised."""
        try:
            yield
        except BaseException as error:
            if not self.has_begun or isinstance(error, RunBusy):
                raise
            self.error = error

    async def run(self, source: sources.Source) -> None:
        inputs = source.inputs_from(self._options.inputs)
        if source.function is not None:
            source.function.arguments(inputs)  # Bad inputs are refused before a store is made.
            source.function.is_silent = self._arguments.quiet
            await self.store_and_execute(
                Job(source.function, replace(self._options, inputs=inputs), source=source.location)
            )
            return
        queue = await source.queue(inputs)
        job = Job(queue, replace(self._options, inputs=inputs, store=self._store), True, not source.is_callable)
        await check(job.plan(), job.options)  # A bad queue is refused before a store is made.
        name = sources.unfilled(queue) if inputs is None else None
        if name:
            output.note(f"agentflow: warning: {{{name}}} is sent as it stands. To fill it, pass --input {name}=VALUE.")
        if self._arguments.quiet:
            queue = [{**keys, "silent": True} for keys in queue]
        await self.store_and_execute(replace(job, queue=queue, source=source.location))

    async def store_and_execute(self, job: Job) -> None:
        if self._is_default:
            make_default_folder(str(self._store))
        async with self._store:
            output.note(f"Run {job.options.run_id} of {job.source}, stored in {self._store}")
            self.has_begun = True
            results = await execute(replace(job, options=replace(job.options, store=self._store)))
        self.error = next((result.error for result in results.values() if result.error), None)

    def conclude(self, *, writes_results: bool = True) -> int:
        error = self.error
        try:
            run = asyncio.run(self._store.load(str(self._options.run_id), scope=self._options.scope))
        except AgentflowError as unreadable:
            raise error or unreadable from None
        if error is None and run.status != "done":
            error = AgentflowError(run.error or f"The run is {run.status}.")
        if self._arguments.json:
            output.write_json(documents.of_run(run, self._store) | {"error": error and message_of(error)})
        elif writes_results and not isinstance(error, RunChanged):
            _write_results(run)
        if error is not None:
            report(error)
            self._advise(run, error)
        else:
            output.note(f"Run {run.run_id}: {summaries.totals(run)}")
        return Exit.DONE if error is None else code_for(error)

    def _advise(self, run: StoredRun, error: BaseException) -> None:
        if isinstance(error, RunChanged):
            output.note("To go on, add --on-change rerun (pay for what changed) or --on-change keep.")
            return
        failed = [chat for chat in run.chats.values() if chat.status == "failed"]
        for chat in failed[:_MOST_FAILURES] if len(failed) > 1 else ():
            output.note(one_line(f"Chat {chat.chat_id} failed: {chat.error}"))
        output.note(f"Run {run.run_id}: {summaries.totals(run)}")
        if run.in_doubt:
            output.note(summaries.doubts(run, self._arguments, self._store))
            return
        budget = self._options.budget if isinstance(error, BudgetExceeded) else None
        caps = [word for name in _CAPS if getattr(budget, name, None) is not None for word in (_flag(name), "MORE")]
        output.note(f"To go on: {summaries.resume_command(run, self._arguments, self._store, *caps)}")


def _flag(cap: str) -> str:
    return f"--budget-{cap.replace('_', '-')}"


def _write_results(run: StoredRun) -> None:
    """Write the results of the chats that no other waits for, or a flow's value."""
    if run.spec.mode == "flow":
        if isinstance(run.value, str):
            output.write(run.value)
        elif run.value is not None:
            output.write_json(run.value)
        return
    awaited = {earlier for chat in run.chats.values() for earlier in chat.prerequisites}
    for chat_id, result in run.results.items():
        if chat_id not in awaited and run.chats[chat_id].item_of is None and result.status == "done":
            output.write(f"\n{summaries.result_of(result)}")


async def until_terminated(work: Coroutine[Any, Any, None]) -> None:
    """SIGTERM ends a run as cleanly as Ctrl-C does."""
    task = asyncio.ensure_future(work)
    is_terminated = False

    def terminate() -> None:
        nonlocal is_terminated
        is_terminated = True
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)  # A second SIGTERM kills the process.
        task.cancel()

    with suppress(NotImplementedError, RuntimeError):  # This fails on Windows, and off the main thread.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
    try:
        await task
    except asyncio.CancelledError:
        if is_terminated:
            raise Terminated from None
        raise
