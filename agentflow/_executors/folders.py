"""Saving a model's file in a work folder without ever writing outside it."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

from .workspaces import SCOPES

_holders: dict[Hashable, object] = {}


class BadFileName(ValueError):
    """Its text goes back to the model."""


def digest(text: str) -> str:
    return hashlib.md5(text.encode(errors="replace"), usedforsecurity=False).hexdigest()


def inside(folder: Path, name: str) -> Path:
    """`name` relative to `folder`, with its links followed."""
    try:
        path = (folder / name).resolve().relative_to(folder)
    except (ValueError, OSError, RuntimeError):
        path = Path()
    if not path.parts or path.parts[0].lower() == SCOPES:
        raise BadFileName("Filename is not in the workspace")
    return path


def save(folder: Path, path: Path, text: str) -> None:
    """Replace the file in one step, so that another chat that runs it never reads a part."""
    draft = f".{uuid.uuid4().hex}"
    data = text.encode(errors="replace")
    try:
        with _parent_of(folder, path) as (parent, handle):
            with open(parent / draft, "xb", opener=partial(os.open, mode=0o666, dir_fd=handle)) as file:
                file.write(data)
            try:
                os.replace(parent / draft, parent / path.name, src_dir_fd=handle, dst_dir_fd=handle)
            except OSError:
                os.unlink(parent / draft, dir_fd=handle)
                raise
    except OSError as error:
        raise BadFileName(f"Cannot save {path}: {error.strerror}") from error


@contextmanager
def _parent_of(folder: Path, path: Path) -> Iterator[tuple[Path, int | None]]:
    """Walks down by handles, because code that is running could swap a checked folder for a link."""
    if os.open not in os.supports_dir_fd:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        yield (folder / path).parent, None
        return
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in path.parent.parts:
            with suppress(FileExistsError):
                os.mkdir(part, 0o700, dir_fd=handle)
            outer = handle
            handle = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=handle)
            os.close(outer)
        yield Path(), handle
    finally:
        os.close(handle)


@asynccontextmanager
async def exclusive_use(thing: Hashable) -> AsyncIterator[None]:
    """A lock that holds across threads and event loops, as shared agents need."""
    me = object()
    while _holders.setdefault(thing, me) is not me:
        await anyio.sleep(0.02)
    try:
        yield
    finally:
        del _holders[thing]
