"""`agentflow batch FILE.py[:NAME] ROWS`."""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from .._console.text import counted, dollars, one_line
from .._queue.batch import Batch, folded, input_names
from .._queue.flow import FlowFunction
from .._queue.options import Options
from .._replay.errors import described
from .._run.execute import Job, check, execute
from .._store import Store
from .._store.codec import dumps, loads
from .._values.errors import BudgetExceeded, ConfigError, RunBusy, RunChanged, RunNotFound, ToolInDoubt
from .._values.private_files import DEFAULT_STORE, make_default_folder
from .._values.rows import RowResult, StoredRow
from .._values.usage import paid_usd
from ..agentchat._batch import work_of
from . import estimates, launch, numbers, output, sheets, sources, stores, summaries, values
from .batch_output import Outcome, OutputFile
from .exits import Exit, code_for, message_of, report

_MOST_FAILURES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a flow or a queue for each row of a file. The same command again does only what is left."
    parser.add_argument("source", metavar="FILE.py[:NAME]", help="a flow, a queue, or a function from a row to a queue")
    parser.add_argument("rows", metavar="ROWS", type=Path, help="a CSV or JSON Lines file")
    parser.add_argument("--key", metavar="COLUMN", help="the column that names each row (default: its position)")
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .csv, .tsv or .jsonl (default: ROWS.out.csv)")
    parser.add_argument(
        "--sample", metavar="N", type=values.positive, help="run N rows, and estimate the whole batch's cost and time"
    )
    parser.add_argument("--encoding", help="that of ROWS, if it is not UTF-8 or UTF-16")
    parser.add_argument("--all-rows", action="store_true", help="also run rows that look like totals or units")
    parser.add_argument("--run-id", metavar="ID", help="names the run (default: made from the two files' paths)")
    stores.add_arguments(parser, scope="the tenant that the run belongs to")
    launch.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # Before the user's file runs, which may change the folder or the environment.
    store = stores.chosen(arguments, create=True)
    rows = arguments.rows.absolute()
    is_default = stores.address(arguments) == DEFAULT_STORE
    suffix = ".jsonl" if rows.suffix.lower() in sheets.JSON_LINES else ".csv"
    target = (arguments.output or rows.with_suffix(f".out{suffix}")).absolute()
    with output.stdout_reserved(arguments.json):
        command = _Command(arguments, store, sources.load(arguments.source), rows, target)
        asyncio.run(check(command.job.plan(), command.job.options))  # A bad queue is refused before a store is made.
        if is_default:
            make_default_folder(str(store))
        command.run()
    return command.conclude()


class _Command:
    def __init__(
        self, arguments: argparse.Namespace, store: Store, source: sources.Source, rows: Path, target: Path
    ) -> None:
        self._arguments, self._store, self._target = arguments, store, target
        work = work_of(source.value)
        names = input_names(work)
        needed = [*([arguments.key] if arguments.key else []), *(name for name in names if names[name])]
        sheet = sheets.read(rows, needed, arguments.encoding)
        if not arguments.all_rows:
            sheets.check_rows_are_data(sheet)
        given = sheet.rows
        if sheet.separator is not None and isinstance(work, FlowFunction):
            given = numbers.made_plain(sheet, _numeric_inputs(work))
        if sheet.separator is not None and (optional := {folded(name) for name in names if not names[name]}):
            # A CSV cannot leave a cell out, so an empty one stands for the parameter's default.
            given = [{k: cell for k, cell in row.items() if cell or folded(k) not in optional} for row in given]
        self._batch = batch = Batch(work, given, arguments.key, arguments.sample, locate=sheet.locate)
        batch.on_row, batch.keeps_chats = self._on_row, False
        self._file = OutputFile(target, sheet, is_queue=not isinstance(work, FlowFunction))
        self._run_id = _default_id(source, rows) if arguments.run_id is None else arguments.run_id
        settings = launch.settings(arguments, {"on_error": "continue"})
        options = Options(store=store, run_id=self._run_id, scope=arguments.scope, **settings)
        self.job = Job(batch, options, source=source.location)
        self._sampled: list[RowResult] = []
        self._error: BaseException | None = None
        self._has_begun = False

    def run(self) -> None:
        try:
            asyncio.run(launch.until_terminated(self._execute()))
        except BaseException as error:
            is_refused = isinstance(error, RunBusy) or (isinstance(error, RunNotFound) and not self._file.outcomes)
            if is_refused or not self._has_begun:
                raise
            self._error = error
        if self._file.outcomes or not self._target.exists():
            self._file.write()

    async def _execute(self) -> None:
        async with self._store:
            await self._take_stored_rows()
            output.note(f"Run {self._run_id} of {counted(len(self._batch.chosen), 'row')}, stored in {self._store}")
            self._has_begun = True
            with self._file.kept_current():
                await execute(self.job)

    async def _take_stored_rows(self) -> None:
        """The output then keeps the rows of earlier attempts, even if this one stops before it has replayed them."""
        try:
            stored = await self._store.rows(self._run_id, scope=self._arguments.scope)
        except RunNotFound:
            return
        positions = {str(key): position for position, key in enumerate(self._batch.keys)}
        for row in stored:
            position = positions.get(str(row.key))
            if position is not None and row.status != "pending" and row.inputs == self._batch.rows[position]:
                self._file.outcomes[position] = Outcome(row.status, row.error, _usd(row), row.value)

    def _on_row(self, position: int, result: RowResult, value: Any) -> None:
        if result.status != "pending":
            error = None if result.error is None else described(result.error)
            self._file.add(position, Outcome(result.status, error, _usd(result), loads(dumps(value))))
            if self._arguments.sample is not None:
                self._sampled.append(result)

    def conclude(self) -> int:
        batch, error, outcomes = self._batch, self._error, self._file.outcomes
        failed = [position for position in sorted(outcomes) if outcomes[position].status == "failed"]
        counts = {"done": len(outcomes) - len(failed), "failed": len(failed), "left": len(batch.rows) - len(outcomes)}
        usd = sum(outcome.usd or 0.0 for outcome in outcomes.values())
        unpriced = sum(outcome.usd is None for outcome in outcomes.values())
        estimate = None
        if self._sampled and error is None:
            estimate = estimates.of_batch(self._sampled, len(batch.rows), self.job.options)
        if self._arguments.json:
            about = {"run_id": self._run_id, "output": str(self._target), "rows": len(batch.rows), **counts}
            ending = {"usd": usd, "estimate": estimate and asdict(estimate), "error": error and message_of(error)}
            output.write_json(about | ending)
        else:
            said = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "done")
            where = f" The rows that have ended are in {self._target}." if outcomes else ""
            output.write(f"{counted(len(batch.rows), 'row')}: {said}, for {dollars(usd, unpriced)}.{where}")
            if estimate is not None:
                output.write(estimate.in_words())
        self._advise(failed)
        if error is not None:
            return code_for(error)
        return Exit.FAILED if failed else Exit.DONE

    def _advise(self, failed: Sequence[int]) -> None:
        error = self._error
        for position in failed[:_MOST_FAILURES]:
            output.note(one_line(f"Row {self._batch.keys[position]} failed: {self._file.outcomes[position].error}"))
        if error is not None:
            report(error)
        if isinstance(error, RunChanged):
            reuse = f"--run-id NEW --reuse {self._run_id}"
            output.note(f"To pay only for what changed, add {reuse} (which keeps this run) or --on-change rerun.")
        elif isinstance(error, ToolInDoubt):
            stored = asyncio.run(self._store.load(self._run_id, scope=self._arguments.scope))
            output.note(summaries.doubts(stored, self._arguments, self._store))
        elif isinstance(error, BudgetExceeded):
            output.note("To go on, run the same command with a larger budget.")
        elif (error is not None or failed) and not isinstance(error, ConfigError):
            output.note("To do what is left or failed, run the same command again.")


def _numeric_inputs(flow: FlowFunction) -> list[str]:
    def kinds(hint: Any) -> set[Any]:
        if get_origin(hint) is Annotated:
            return kinds(get_args(hint)[0])
        if get_origin(hint) in (Union, UnionType):
            return {kind for part in get_args(hint) for kind in kinds(part)}
        return {get_origin(hint) or hint} - {NoneType}

    fields = flow.inputs_model.model_fields.items()
    return [field.alias or name for name, field in fields if kinds(field.annotation) <= {int, float, Decimal}]


def _usd(row: RowResult | StoredRow) -> float | None:
    return None if row.unpriced_calls else round(paid_usd(row.cost), 9)


def _default_id(source: sources.Source, rows: Path) -> str:
    digest = hashlib.sha256(ascii([source.location, str(rows.resolve())]).encode()).hexdigest()
    return re.sub(r"[^\w-]", "_", f"{source.path.stem[:40]}-{rows.stem[:40]}-{digest[:6]}")
