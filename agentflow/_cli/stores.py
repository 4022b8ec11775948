"""Which store a command means, and the arguments that name a run in it."""

from __future__ import annotations

import argparse
import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from .._values.errors import RunNotFound
from .._values.private_files import DEFAULT_STORE

if TYPE_CHECKING:
    from .._store import Store, StoredRun

T = TypeVar("T")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store", metavar="PATH_OR_URL", help=f"where runs are kept (default: $AGENTFLOW_STORE, or {DEFAULT_STORE})"
    )


def add_arguments(parser: argparse.ArgumentParser, *, scope: str) -> None:
    add_argument(parser)
    parser.add_argument("--scope", help=scope)
    add_json_argument(parser)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write JSON, and nothing else, to stdout")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_id", metavar="RUN", help="the run's id")
    add_arguments(parser, scope="the run's scope, if it has one")


def address(arguments: argparse.Namespace) -> str:
    """It may hold a password, so it is never printed: `str(store)` is."""
    given: str | None = arguments.store
    return given if given is not None else os.environ.get("AGENTFLOW_STORE") or DEFAULT_STORE


def chosen(arguments: argparse.Namespace, *, create: bool = False) -> Store:
    from .._store import Store

    return Store(address(arguments), create=create)


def consult(arguments: argparse.Namespace, work: Callable[[Store], Awaitable[T]], *, unused: T | None = None) -> T:
    """Never creates the store. `unused` is the answer in a folder where nothing has run yet."""
    if unused is not None and address(arguments) == DEFAULT_STORE and not os.path.lexists(DEFAULT_STORE):
        return unused

    async def opened() -> T:
        async with chosen(arguments) as store:
            return await work(store)

    return asyncio.run(opened())


def load(arguments: argparse.Namespace) -> StoredRun:
    async def load(store: Store) -> StoredRun:
        try:
            return await store.load(arguments.run_id, scope=arguments.scope)
        except RunNotFound as error:
            error.add_note(f"`agentflow runs` lists the runs in {store}, with the --scope of each.")
            raise

    return consult(arguments, load)
