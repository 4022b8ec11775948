"""A real Temporal server on loopback, workers as processes, and replies that wait."""

import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from tests.support.programs import free_port, need
from tests.support.python import Python

ROOT = Path(__file__).parents[2]
HISTORY_EVENTS = 300
"""The server suggests a new history past these, so that small graphs need several."""


class Server:
    def __init__(self, folder):
        self._program, self._folder = need("temporal"), folder
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, database="temporal.db"):
        settings = {
            "frontend.enableServerVersionCheck": "false",
            "limit.historyCount.suggestContinueAsNew": HISTORY_EVENTS,
        }
        command = [self._program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--db-filename", self._folder / database, "--namespace", "other"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        command += [f"--dynamic-config-value={name}={value}" for name, value in settings.items()]
        with open(self._folder / "temporal.log", "a") as log:
            environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        deadline = time.monotonic() + 60
        while not self._is_listening():
            assert self._process.poll() is None, (self._folder / "temporal.log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ready = [self._program, "operator", "namespace", "describe", "-n", "other", "--address", self.address]
        while subprocess.run(ready, capture_output=True, env=environment).returncode:
            assert time.monotonic() < deadline

    @property
    def has_ended(self):
        return self._process.poll() is not None

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self._process.kill()
        self._process.wait()


class Gate(threading.Event):
    """A reply that is held back until the test lets it go."""

    def __init__(self, text):
        super().__init__()
        self.text = text

    def __call__(self, _):
        self.wait(90)
        return self.text


def agentflow_command(*arguments, environment=None, **options):
    preload = ("agentflow.temporal._command", "agentflow.temporal._worker", "agentflow._store.postgres")
    preload += ("tests.support.lab", "tests.support.postgres", "tests.store.runs")
    return Python("-m", "agentflow", *arguments, env=os.environ | (environment or {}), preload=preload, **options)
