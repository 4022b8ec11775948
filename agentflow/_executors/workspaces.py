"""Which folder a run's code works in, and whether the files that its earlier code left are still there."""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import EllipsisType

import anyio

from .._concurrency import bridge
from .._values.errors import ConfigError
from .._values.places import note_place, noting_places
from .._values.private_files import make_folder
from .._values.records import Place, RunLog

SCOPES = "_scopes"
"""The subfolder of a `work_dir` that holds each scope's folder."""
SCRIPT_PREFIX = "tmp_code_"


@dataclass(slots=True)
class _Workspace:
    scope: str | None = None
    log: RunLog | None = None
    temporary_name: str = "outside-any-run"
    has_temporary_folder: bool = False
    replayed: dict[str, bool | None] = field(default_factory=dict)
    """`Files.were_left` for each agent, until its next code has found the folder."""


@dataclass(slots=True)
class Files:
    """What is known of the files in the folder that an agent's code works in."""

    were_left: bool | None = False
    """By code whose result was replayed. None if its record does not say."""
    are_left: bool = False
    """By the code that has just run."""


# These are context variables, because they have to pass through users' overrides and tools.
_workspace: ContextVar[_Workspace | None] = ContextVar("agentflow_workspace", default=None)
_files: ContextVar[Files | None] = ContextVar("agentflow_files", default=None)
_row: ContextVar[str | None] = ContextVar("agentflow_row", default=None)


def _current() -> _Workspace:
    return _workspace.get() or _Workspace()


@asynccontextmanager
async def run_workspace(scope: str | None, log: RunLog | None) -> AsyncIterator[None]:
    """Code in this block belongs to one run. If no store keeps the run, its default folder ends with the block."""
    workspace = _Workspace(scope, log, uuid.uuid4().hex)
    token = _workspace.set(workspace)
    try:
        with noting_places(scope, log):
            yield
    finally:
        _workspace.reset(token)
        if workspace.has_temporary_folder:
            with anyio.CancelScope(shield=True):
                await bridge.in_thread(remove_folder, _temporary_root(os.getpid()) / workspace.temporary_name)


@contextmanager
def own_subfolder(row: str) -> Iterator[None]:
    """Code in this block belongs to one row of a batch, whose files the other rows must not overwrite."""
    token = _row.set(row)
    try:
        yield
    finally:
        _row.reset(token)


def _row_folder(folder: Path) -> Path:
    """Inside a batch, the subfolder of the current row."""
    row = _row.get()
    if row is None:
        return folder
    return make_folder(folder / hashlib.sha256(row.encode()).hexdigest()[:32])


def note_replayed_code(agent: str, left_files: bool | None) -> None:
    if workspace := _workspace.get():
        workspace.replayed[agent] = left_files


@contextmanager
def tracking_files(agent: str) -> Iterator[Files]:
    replayed = _current().replayed
    files = Files(replayed.get(agent, False))
    token = _files.set(files)
    try:
        yield files
    finally:
        _files.reset(token)
    replayed.pop(agent, None)


@asynccontextmanager
async def work_folder(chosen: Path | str | None) -> AsyncIterator[Path]:
    """This scope's part of the folder that the program chose, or else the run's own folder."""
    workspace = _current()
    files = _files.get() or Files()
    if chosen is not None:
        folder = _chosen_folder(Path(chosen), workspace.scope, files)
        files.were_left = False  # The check is made once, since a message's first block may remove the files.
        yield folder
        files.are_left = _has_files(folder)
    elif workspace.log is not None:
        async with _stored_folder(workspace.log) as folder:
            yield _row_folder(folder)
    else:
        workspace.has_temporary_folder = True
        yield _row_folder(make_folder(_temporary_root(os.getpid()) / workspace.temporary_name))


def _chosen_folder(chosen: Path, scope: str | None, files: Files) -> Path:
    folder = _scope_path(chosen, scope)
    # The first release had no subfolders, so the files of a run that it stored are in the `work_dir` itself.
    if files.were_left is None and scope is not None and not folder.exists() and _has_files(chosen):
        raise _lost(folder, "create it empty")
    if files.were_left and not _has_files(folder):
        raise _lost(folder, "put any file in it")
    return scope_folder(chosen).resolve()


def scope_folder(parent: Path | str, scope: str | EllipsisType | None = ...) -> Path:
    """The scope's subfolder of `parent`, or `parent` itself if there is no scope. It exists afterwards.

    The scope is the running chat's, unless one is given. If that chat is stored, `delete_scope` removes the subfolder.
    """
    own = _current().scope
    scope = own if scope is ... else scope
    folder = _scope_path(Path(parent), scope)
    if scope is not None and scope == own:
        note_place(Place("folder", os.path.abspath(folder.parent.parent)))
    if scope is not None and (folder.is_symlink() or folder.parent.is_symlink()):
        # Code that ran with no scope could have made it, to lead a scope's code to any folder of the machine.
        raise ConfigError(f"A scope's work folder cannot be reached through a link: {folder}")
    return make_folder(folder)


def remove_scope_folder(parent: Path, scope: str) -> None:
    folder = _scope_path(parent, scope)
    if not (folder.is_symlink() or folder.parent.is_symlink()):
        remove_folder(folder)
        if folder.exists():
            raise OSError(f"some of the files in {folder} could not be removed")


def _scope_path(chosen: Path, scope: str | None) -> Path:
    if scope is None:
        return chosen
    name = scope
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", scope):
        # File systems fold letter cases and refuse some characters. No plain name has a dot, so none equals this one.
        readable = re.sub(r"[^a-z0-9]", "_", scope.lower())[:32]
        name = f"{readable}.{hashlib.sha256(scope.encode()).hexdigest()[:32]}"
    if chosen.parts[-2:] == (SCOPES, name):
        return chosen
    return chosen / SCOPES / name


@asynccontextmanager
async def _stored_folder(log: RunLog) -> AsyncIterator[Path]:
    """Each machine makes a copy under a name of its own. The store knows the name of the one that has the files."""
    parent, holder = await log.code_folder()
    if holder is not None and not (parent / holder).is_dir():
        raise _lost(parent / holder, "create it empty")
    folder = parent / (holder or _local_copy(parent))
    try:
        yield folder
    finally:
        if holder is None and _has_files(folder):
            with anyio.CancelScope(shield=True):
                _, holder = await log.code_folder(folder.name)
    if holder not in (None, folder.name):  # A chat on another machine left files at the same time.
        raise _lost(parent / holder, "create it empty")


def _local_copy(parent: Path) -> str:
    """The one subfolder of `parent`. They appear together, so that processes which start at once agree on it."""
    if not parent.is_dir():
        draft = Path(tempfile.mkdtemp(dir=make_folder(parent.parent)))
        make_folder(draft / uuid.uuid4().hex)
        try:
            draft.rename(parent)
        except OSError:
            remove_folder(draft)
    return next(child.name for child in parent.iterdir() if child.is_dir())


def _lost(folder: Path, to_do_without: str) -> ConfigError:
    return ConfigError(
        f"Earlier code of this run or session may have left files, but they are not in {folder.absolute()}. Resume "
        f"where that code ran, or copy its folder there. To go on without the files, {to_do_without}. "
        "Workers on several machines need AGENTFLOW_CODE_DIR, or the `work_dir`, on a volume that they share."
    )


def _has_files(folder: Path) -> bool:
    """The scripts that an executor saved in order to run them do not count."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(not entry.name.startswith(SCRIPT_PREFIX) and entry.name != SCOPES for entry in entries)
    return False


def remove_folder(folder: Path) -> None:
    """Also the subfolders that the code made read-only."""
    for parent, subfolders, _ in os.walk(folder):
        for subfolder in (Path(parent, name) for name in subfolders):
            if not subfolder.is_symlink():
                with suppress(OSError):
                    subfolder.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@cache
def _temporary_root(owner: int) -> Path:
    root = Path(tempfile.mkdtemp(prefix="agentflow-code-")).resolve()
    atexit.register(_remove_root, root, owner)
    return root


def _remove_root(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        remove_folder(root)
