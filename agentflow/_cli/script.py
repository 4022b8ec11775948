"""An unchanged AutoGen script as a flow's function.

The process belongs to the script alone, so this may change how it imports, starts threads and reads the keyboard.
"""

from __future__ import annotations

import asyncio
import atexit
import builtins
import importlib
import inspect
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import Context, copy_context
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

from .._chat.step import step
from .._concurrency.bridge import block
from .._state.context import current, here
from .._state.lines import context_of_new_line, name_new_tasks
from .._state.user_values import fingerprint
from .._values.errors import ConfigError, InputUnavailable, RunCancelled
from .._values.secrets import HIDDEN, SHORTEST_KEY, names_a_credential, remember, scrub
from ._imports import NEW, OLD
from .exits import BrokenFile, ScriptExit, Terminated, read_bytes

MAIN = "__main__"
"""What follows the file's name in the source of a script's run."""

_RANDOM_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d]{20,}")


class Script:
    def __init__(self, file: str, arguments: Sequence[str], folder: str) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(file)))
        self.source = f"{self.path}:{MAIN}"
        self.inputs = {"arguments": _without_keys(arguments), "folder": folder}
        self.stopped_by: KeyboardInterrupt | None = None
        """The script may catch this, but its run has been stopped all the same."""
        self._arguments = arguments
        text = read_bytes(self.path)
        try:
            self._code = compile(text, self.path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise BrokenFile(f"{self.path} is not a Python program.") from error

    @classmethod
    def stored(cls, file: str, inputs: Mapping[str, Any] | None, *, has_moved: bool) -> Script:
        if inputs is None or set(inputs) != {"arguments", "folder"}:
            raise ConfigError("This run is not one of `agentflow exec`, so its source cannot be a script.")
        folder = inputs["folder"]
        if any(HIDDEN in argument for argument in inputs["arguments"]):
            raise ConfigError(
                "The script's arguments held a key, which was not stored. "
                "To go on, give the same `agentflow exec` command again, with this run's --run-id."
            )
        if not os.path.isdir(folder):
            if not has_moved:
                raise ConfigError(f"The script ran in {folder}, which is gone. Pass --source to go on in this folder.")
            folder = os.getcwd()
        return cls(file, inputs["arguments"], folder)

    def run(self, arguments: list[str], folder: str) -> None:
        """The flow's function. The parameters are its stored inputs, in which keys are hidden."""
        run = current().chat.run
        # The same script in another folder asks its tools and steps for the same things.
        run.inputs_fingerprint = fingerprint({"arguments": arguments})
        os.chdir(folder)
        sys.argv = [str(self.path), *self._arguments]
        sys.path.insert(0, str(self.path.resolve().parent))
        sys.meta_path.insert(0, _Alias())
        # Chats take this `input` for Python's own, so that they still read the keyboard in a way that can be cancelled.
        builtins.input = MethodType(partial(_recorded_input, input), builtins)
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, partial(self._stop, run.halt))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_leave_run_to_parent, run.halt))
        try:
            self._run_with_threads()
        finally:
            atexit.register(_stay_in, copy_context())  # It runs before the script's own exit handlers.
            if self.stopped_by is not None:
                raise self.stopped_by

    def _run_with_threads(self) -> None:
        module = sys.modules[MAIN] = ModuleType(MAIN)
        module.__file__ = str(self.path)
        threads = _Threads()
        # The command has used a loop on this thread, after which `get_event_loop` would refuse to make one.
        asyncio.set_event_loop(asyncio.new_event_loop())
        try:
            exec(self._code, vars(module))
        except SystemExit as error:
            if error.code not in (None, 0):
                raise ScriptExit(error.code) from None
        except _NoInput as error:
            raise InputUnavailable(f"{error}. Resume the run where you can type the answer.") from None
        finally:
            if self.stopped_by is None:
                threads.join()

    def _stop(self, halt: Callable[[BaseException], None], number: int, frame: object) -> None:
        self.stopped_by = KeyboardInterrupt()
        if number == signal.SIGTERM:
            self.stopped_by = Terminated()
            signal.signal(number, signal.SIG_DFL)  # A second one kills.
        # Only this thread hears of the signal, and a pool would go on to pay for all its jobs.
        halt(RunCancelled("The script was stopped."))
        raise self.stopped_by


def _without_keys(arguments: Sequence[str]) -> list[str]:
    """The arguments with any keys hidden. From now on, errors hide those keys too."""
    for earlier, argument in zip(["", *arguments], arguments, strict=False):
        name, _, value = argument.partition("=")
        if not value:
            name = earlier if earlier.startswith("-") else ""
            value = argument
        if names_a_credential(name) or _RANDOM_WORD.fullmatch(value):
            remember(value)
    return [scrub(argument) for argument in arguments]


class _Alias(Loader):
    """It gives agentflow's own modules under AutoGen's names, so that each class exists once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != OLD:
            return None
        return ModuleSpec(name, self, loader_state=importlib.import_module(NEW + name.removeprefix(OLD)))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


class _NoInput(EOFError):
    pass


def _recorded_input(read: Callable[[object], str], _: object, prompt: object = "") -> str:
    """An answer is a step of the run. One that may be a key is not stored, so a resumed script asks for it again."""
    if here() is None:
        return read(prompt)
    question, typed = scrub(str(prompt)), []

    def read_line() -> str:
        try:
            answer = read(prompt)
        except EOFError:
            raise _NoInput(f"The script asks {question!r}, and stdin is closed") from None
        typed.append(answer)
        return answer

    def keeps(answer: str) -> bool:
        if any(map(names_a_credential, re.findall(r"\w+", question))) and len(answer) >= SHORTEST_KEY:
            remember(answer)
        return _without_keys([answer]) == [answer] and "passw" not in question.lower()

    def answer_to_store() -> str | None:
        answer = read_line()
        return answer if keeps(answer) else None

    stored: str | None = block(lambda: step(f"input: {question}", answer_to_store, idempotent=True))
    if typed:
        return typed[0]
    if stored is None:
        answer = read_line()
        keeps(answer)  # If it is a key, errors hide it from now on.
        return answer
    print(f"{prompt}{stored}", flush=True)
    return stored


class _Threads:
    """New threads and a pool's jobs get the context of whoever starts them, so that their calls belong to the run."""

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()
        self._jobs: set[Future[Any]] = set()
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def start_in_context(thread: threading.Thread) -> None:
            frame = inspect.currentframe()
            starter = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
            # Our own threads are given their context, and a pool's threads end only when Python exits.
            if starter.partition(".")[0] in (NEW, "aiosqlite", "concurrent"):
                start(thread)
                return
            thread.run = partial(self._run, context_of_new_line(), thread.run)  # type: ignore[method-assign]
            start(thread)
            if not thread.daemon:
                self._threads.add(thread)

        def submit_in_context(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            future = submit(pool, context_of_new_line().run, job, *args, **kwargs)
            self._jobs.add(future)
            future.add_done_callback(self._jobs.discard)
            return future

        def new_loop(make: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop) -> Any:
            loop = make()
            name_new_tasks(loop)
            return loop

        asyncio.new_event_loop = asyncio.events.new_event_loop = new_loop
        threading.Thread.start = start_in_context  # type: ignore[method-assign,assignment]
        ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign,assignment]

    def _run(self, context: Context, run: Callable[[], None]) -> None:
        try:
            context.run(run)
        finally:
            self._threads.discard(threading.current_thread())

    def join(self) -> None:
        """Python would wait for the same work before it exits."""
        while self._threads or self._jobs:
            for thread in self._threads.copy():
                thread.join()
                self._threads.discard(thread)
            wait(self._jobs.copy())


def _leave_run_to_parent(halt: Callable[[BaseException], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Script):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    halt(ConfigError("A child process of the script uses an agent, outside the run's record and budget. Use threads."))


def _stay_in(context: Context) -> None:
    """A call that comes after the run's end is then refused, where it would otherwise be made with no budget."""
    for variable, value in context.items():
        variable.set(value)
