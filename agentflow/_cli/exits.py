"""How a command ends: its exit code, and one clear message."""

from __future__ import annotations

import importlib
import os
import traceback
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from .._values import errors
from .._values.secrets import scrub
from . import output

_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    OVER_BUDGET = 3
    NEEDS_A_PERSON = 4
    CHANGED = 5
    BUSY = 6
    NOT_FOUND = 7
    STORE = 8
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


class Terminated(KeyboardInterrupt):
    """The process got SIGTERM."""


class BrokenFile(errors.ConfigError):
    """The user's file raised this error's cause."""


class ScriptExit(errors.AgentflowError):
    """A script called `sys.exit` to say that it failed. The command ends with the same code."""

    def __init__(self, reason: object) -> None:
        self.code = reason if isinstance(reason, int) else Exit.FAILED
        super().__init__(f"The script exited with code {reason}." if isinstance(reason, int) else str(reason))


_CODES: list[tuple[type[BaseException], Exit]] = [
    (errors.ConfigError, Exit.USAGE),
    (errors.BudgetExceeded, Exit.OVER_BUDGET),
    (errors.ToolInDoubt, Exit.NEEDS_A_PERSON),
    (errors.InputUnavailable, Exit.NEEDS_A_PERSON),
    (errors.RunChanged, Exit.CHANGED),
    (errors.RunBusy, Exit.BUSY),
    (errors.RunNotFound, Exit.NOT_FOUND),
    (errors.StoreError, Exit.STORE),
    (errors.RunCancelled, Exit.INTERRUPTED),
    (Terminated, Exit.TERMINATED),
    (KeyboardInterrupt, Exit.INTERRUPTED),
]


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise errors.ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def code_for(error: BaseException) -> int:
    if isinstance(error, ScriptExit):
        return error.code
    if isinstance(error, ImportError) and _speaks_for_itself(error):  # An extra is not installed.
        return Exit.USAGE
    return next((code for kind, code in _CODES if isinstance(error, kind)), Exit.FAILED)


def report(error: BaseException, *, as_json: bool = False) -> int:
    """Only what is not one of our errors gets a traceback."""
    origin = error.__cause__ if isinstance(error, BrokenFile) else error
    if isinstance(origin, Exception) and not _speaks_for_itself(origin):
        output.note(_traceback(origin, whole=origin is error))
    output.note(f"agentflow: {message_of(error)}")
    if as_json:
        with suppress(OSError):
            output.write_json({"error": message_of(error)})
    try:
        output.flush()
    except OSError:
        output.give_up_stdout()
    return code_for(error)


def message_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Stopped."
    text = str(error) if isinstance(error, errors.AgentflowError) else f"{type(error).__name__}: {error}"
    return scrub(" ".join([text, *getattr(error, "__notes__", ())]))


def _speaks_for_itself(error: Exception) -> bool:
    """Whether it is ours, or one of the system's that none of the user's code led to, such as a full disk."""
    if isinstance(error, errors.AgentflowError):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, OSError | ImportError) and all(map(_is_ours, frames))


def _traceback(error: Exception, *, whole: bool) -> str:
    """The user's frames. If there are none, the fault is ours, and with `whole` our frames are shown."""
    described = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in described.stack if not _is_ours(frame)]
    if theirs or not whole:
        described.stack[:] = theirs
    return scrub("".join(described.format()).rstrip())


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith((_OUR_FOLDER, importlib.__file__, "<frozen importlib"))
