"""A real PostgreSQL server on loopback. Import the fixtures `postgres`, `postgres_url` and `where` to use it."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tests.support.programs import free_port, need

PASSWORD = "tiger-lily-42"


class Postgres:
    def __init__(self):
        self._initdb, self._pg_ctl = need("initdb"), need("pg_ctl")
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="agentflow-postgres-"))
        self._data = self._folder / "data"
        self._names = itertools.count(1)
        self._account = {}
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self):
        secret = self._folder / "password"
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        login = ["-U", "tester", "-A", "password", "--pwfile", secret]
        self._run(self._initdb, "-D", self._data, "-E", "UTF8", "--no-locale", "--no-sync", *login)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, *command):
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._account)
        assert done.returncode == 0, done.stdout + done.stderr

    @property
    def is_running(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        # Without fsync a crash of the server still loses nothing; only one of the machine would.
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off -c shared_buffers=32MB"
        self._run(self._pg_ctl, "-D", self._data, "-l", self._folder / "log", "-o", options, "-w", "start")

    def stop(self, mode="immediate"):
        """`immediate` is a crash, and `fast` a clean stop."""
        if self.is_running:
            self._run(self._pg_ctl, "-D", self._data, "-m", mode, "-w", "stop")

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    @contextmanager
    def frozen(self, *, sessions_only=False):
        """Its connections stay open, and nothing answers on them."""
        master = int((self._data / "postmaster.pid").read_text().split()[0])
        others = self._sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'agentflow'")
        pids = [*([] if sessions_only else [master]), *(pid for (pid,) in others)]
        try:
            _signal(pids, signal.SIGSTOP)
            yield
        finally:
            _signal(pids, signal.SIGCONT)

    def url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{next(self._names)}"
        self._sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        if self.is_running:
            with suppress(psycopg.errors.ObjectInUse):  # it goes with the server
                self._sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _sql(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    if not postgres.is_running:
        postgres.start()
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)  # each takes 8 MB


@pytest.fixture(params=["sqlite", "postgres"])
def where(request, tmp_path):
    """The test runs once on each kind of store."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")
