"""Notices between the processes of a SQLite store. They share a host, so datagrams on loopback carry them.

For each topic that it listens to, a process keeps an empty file in a private folder beside the store. The file's name
holds the topic, the process's port, and a secret that each datagram has to begin with.
"""

from __future__ import annotations

import hmac
import os
import re
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .notices import Line, Parcel

RENEW_SECONDS = 2.0
STALE_SECONDS = 10.0
"""A file that has not been touched for so long was left by a process that died."""

_HOST = "127.0.0.1"
_FILE = re.compile(r"(\w+)-([0-9]{1,5})-([0-9a-f]{32})", re.ASCII)
_BUFFER_BYTES = 2**21


@contextmanager
def line(store: str) -> Iterator[Line]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        port.setblocking(False)
        port.bind((_HOST, 0))
        # The dot keeps it out of `runs.db*`, with which people copy or search a store's files.
        datagrams = _Datagrams(Path(store).with_name(f".{Path(store).name}-listeners"), port)
        try:
            yield datagrams
        finally:
            datagrams.listen(())


class _Datagrams:
    def __init__(self, folder: Path, port: socket.socket) -> None:
        self._folder, self._port = folder, port
        self._secret = os.urandom(16).hex()
        self._files: set[Path] = set()
        self._topics: set[str] = set()
        self._renew_at = 0.0

    def fileno(self) -> int:
        return self._port.fileno()

    def listen(self, topics: Collection[str]) -> None:
        if self._topics == set(topics) and time.monotonic() < self._renew_at:
            return
        self._topics, self._renew_at = set(topics), time.monotonic() + RENEW_SECONDS
        before = self._files
        self._files = {self._folder / f"{topic}-{self._port.getsockname()[1]}-{self._secret}" for topic in topics}
        for file in before - self._files:
            file.unlink(missing_ok=True)
        if not topics:
            with suppress(OSError):  # Others still listen.
                self._listeners()
                self._folder.rmdir()
            return
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._refuse_an_open_folder()
        for file in self._files:
            file.touch(mode=0o600)

    def _refuse_an_open_folder(self) -> None:
        """Whoever can list it can ask for tokens."""
        found = self._folder.lstat()
        if sys.platform != "win32" and (found.st_uid != os.geteuid() or found.st_mode & 0o077):
            raise PermissionError(f"{self._folder} is not private to this user.")

    def _listeners(self) -> dict[str, list[tuple[int, str]]]:
        """By topic, the port and the secret of each. The files of the dead are removed."""
        self._refuse_an_open_folder()
        found, oldest = defaultdict(list), time.time() - STALE_SECONDS
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if not (match := _FILE.fullmatch(file.name)):
                    continue
                if file.stat().st_mtime < oldest:
                    file.unlink()
                else:
                    found[match[1]].append((int(match[2]), match[3]))
        return found

    def send(self, parcels: Sequence[Parcel]) -> None:
        listeners = self._listeners()
        for topic, payload in parcels:
            for port, secret in listeners.get(topic, ()):
                with suppress(OSError, OverflowError):
                    self._port.sendto(f"{secret} {topic} {payload}".encode(), (_HOST, port))

    def receive(self) -> list[Parcel]:
        parcels = []
        # On Windows, a datagram that found no listener makes the next read fail.
        with suppress(BlockingIOError, ConnectionResetError):
            while True:
                secret, _, rest = self._port.recv(65536).partition(b" ")
                if hmac.compare_digest(secret, self._secret.encode()):
                    topic, _, payload = rest.decode().partition(" ")
                    parcels.append((topic, payload))
        return parcels
