"""Throwaway Temporal and PostgreSQL servers, and workers, on loopback. Each stops when its `with` block ends."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

HOW_TO_INSTALL = "Both servers are on conda-forge: conda install -c conda-forge temporalio-cli postgresql"


class ClusterError(Exception):
    pass


def require_programs():
    if missing := [name for name in ("temporal", "initdb", "postgres", "pg_isready") if not shutil.which(name)]:
        raise ClusterError(f"These programs are not on the PATH: {', '.join(missing)}. {HOW_TO_INSTALL}")


def free_port():
    """A connection that has just ended keeps the system from giving the port to another socket for a while."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


@contextmanager
def running(command, stop=signal.SIGTERM, **options):
    # In a session of its own, so that Ctrl-C does not stop the servers before the workers have drained.
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def _server(command, is_ready, folder, **options):
    log_path, deadline = Path(folder, "log"), time.monotonic() + 60
    with open(log_path, "w") as log, running(command, stdout=log, stderr=log, cwd=folder, **options) as process:
        while subprocess.run(is_ready, capture_output=True, env=options.get("env")).returncode:
            if process.poll() is not None or time.monotonic() > deadline:
                raise ClusterError(f"{command[0]} did not start:\n{log_path.read_text()[-2000:]}")
            time.sleep(0.1)
        yield process


@contextmanager
def temporal():
    """Gives its address and its process. This development server keeps its data in memory."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    is_ready = ["temporal", "operator", "namespace", "describe", "--namespace", "default", "--address", address]
    environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with tempfile.TemporaryDirectory() as folder, _server(command, is_ready, folder, env=environment) as process:
        yield address, process


@contextmanager
def postgres():
    """Gives its URL and its process."""
    port, password, account = str(free_port()), secrets.token_hex(16), {}
    with tempfile.TemporaryDirectory() as folder:
        secret = Path(folder, "password")
        secret.write_text(password)
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, secret):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        login = ["-U", "agentflow", "-A", "scram-sha-256", "--pwfile", secret]
        create = ["initdb", "-D", "data", "-E", "UTF8", "--no-locale", "--no-sync", *login]
        if (made := subprocess.run(create, cwd=folder, capture_output=True, text=True, **account)).returncode:
            raise ClusterError(f"initdb failed:\n{made.stderr}")
        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-c", "unix_socket_directories="]
        is_ready = ["pg_isready", "-h", "127.0.0.1", "-p", port]
        with _server(command, is_ready, folder, stop=signal.SIGINT, **account) as process:
            yield f"postgresql://agentflow:{password}@127.0.0.1:{port}/postgres", process


@contextmanager
def worker(runtime, folder, *options):
    """Gives its process, once it is at work. `runtime` is MODULE:NAME."""
    command = [sys.executable, "-m", "agentflow", "worker", runtime, *options]
    with running(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        if not process.stdout.readline():
            raise ClusterError(f"A worker of {runtime} did not start.")
        yield process
