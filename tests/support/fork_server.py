"""The process that `tests.support.python` forks its programs from. Its arguments are a socket and modules to import."""

import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
from pathlib import Path
from types import ModuleType

import anyio
from pydantic import BaseModel

CORE = ("_run", "_group", "_models", "_http", "_store", "_tools", "_executors", "_console", "_runtime", "_cli")


def import_the_core():
    for name in CORE:
        import_whole(f"agentflow.{name}")


def import_whole(name):
    package = importlib.import_module(name)
    for module in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{name}."):
        if "postgres" not in module.name:
            import_whole(module.name)


def do_first_uses():
    """anyio loads its backend, and pydantic builds a model's validator, only when it is first needed."""
    anyio.run(anyio.sleep, 0)
    models = BaseModel.__subclasses__()
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("agentflow."):
            model.model_rebuild(raise_errors=False)


def serve(requests):
    """Returns only in a new process, with what that process was asked to run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 4)
        if not descriptors:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, line = descriptors
    with socket.socket(fileno=line) as client:
        with client.makefile() as lines:
            request = json.loads(lines.readline())
        if pid := os.fork():
            report_its_end(pid, client, streams)
        take_over(streams, request)
        client.sendall(b"%10d" % os.getpid())
    return request["arguments"]


def report_its_end(pid, client, streams):
    """Only a process's parent can learn its exit code, and the test is not its parent."""
    try:
        for descriptor in streams:
            os.close(descriptor)
        client.sendall(b"%10d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def take_over(streams, request):
    """Does what Python does when it starts."""
    if request["start_new_session"]:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    encoding = os.environ.get("PYTHONIOENCODING")
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(binary(0, "rb"), encoding, newline="\n")
    sys.stdout = sys.__stdout__ = io.TextIOWrapper(binary(1, "wb"), encoding, line_buffering=unbuffered or os.isatty(1))
    sys.stderr = sys.__stderr__ = io.TextIOWrapper(binary(2, "wb"), encoding, "backslashreplace", line_buffering=True)


def binary(descriptor, mode):
    return open(descriptor, mode, closefd=False)


def run(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        main.__file__ = os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(main.__file__))
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    gc.disable()
    import_the_core()
    for name in ("genai_prices.data", "json5", "dotenv", *sys.argv[2:]):
        importlib.import_module(name)
    do_first_uses()
    gc.freeze()  # A collection would touch, and so copy, every page of the server.
    gc.enable()
    run(*serve(socket.socket(fileno=int(sys.argv[1]))))
