"""Replies that are being written, on their way to a viewer of a SQLite store, which has no notices.

While a viewer shows a run, it keeps an empty file in a private folder beside the store. The file's name holds the run,
a port on loopback and a secret. Each datagram has the whole end of a reply, so a lost one leaves no hole.
"""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._store import Store
from .._values import private_files
from .._values.events import BaseEvent, Token
from .live import Key

SHOWN_CHARACTERS = 2000
"""So many fit in a datagram on every system."""
LOOK_SECONDS = 0.25
WANTED_SECONDS = 5.0
"""A file that has not been touched for so long was left by a viewer that died."""

_LOOPBACK = "127.0.0.1"


def _folder_of(store: Store) -> Path:
    return Path(f"{store}-viewers")


def _name_of(key: Key) -> str:
    return hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()


class Viewers:
    """Who watches the runs of a store. It looks for the folder now and then while tokens come, once for all runs."""

    def __init__(self, store: Store) -> None:
        self._folder = _folder_of(store)
        self._by_name: dict[str, list[tuple[int, str]]] = {}
        self._look_at = 0.0

    def of(self, name: str) -> Sequence[tuple[int, str]]:
        """The port and the secret of each."""
        if time.monotonic() >= self._look_at:
            self._look_at, self._by_name = time.monotonic() + LOOK_SECONDS, self._find()
        return self._by_name.get(name, ())

    def _find(self) -> dict[str, list[tuple[int, str]]]:
        found: dict[str, list[tuple[int, str]]] = {}
        with suppress(OSError):
            for file in self._folder.glob("*-*-*"):
                name, port, secret = file.name.split("-", 2)
                if port.isdecimal() and file.stat().st_mtime > time.time() - WANTED_SECONDS:
                    found.setdefault(name, []).append((int(port), secret))
        return found


class Previews:
    """Sends one attempt's replies."""

    def __init__(self, viewers: Viewers, key: Key) -> None:
        self._viewers, self._name = viewers, _name_of(key)
        self._ends: dict[tuple[Any, str], str] = {}

    def put(self, event: BaseEvent) -> None:
        if type(event) is Token:
            call = (event.chat_id, event.call_id)
            text = self._ends[call] = (self._ends.get(call, "") + event.text)[-SHOWN_CHARACTERS:]
            self._send(*call, event.agent, text)
        elif event.type in ("cost", "retry"):
            call = (event.chat_id, event.call_id)  # type: ignore[attr-defined]
            if self._ends.pop(call, None):
                self._send(*call, "", "")

    def _send(self, *reply: Any) -> None:
        for port, secret in self._viewers.of(self._name):
            data = secret + json.dumps(reply, ensure_ascii=False)
            with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.sendto(data.encode(errors="replace"), (_LOOPBACK, port))


class _Receiver(asyncio.DatagramProtocol):
    def __init__(self, secret: bytes, hear: Callable[..., None]) -> None:
        self._secret, self._hear = secret, hear

    def datagram_received(self, data: bytes, _: Any) -> None:
        if hmac.compare_digest(data[: len(self._secret)], self._secret):
            self._hear(*json.loads(data[len(self._secret) :]))


async def receive(store: Store, key: Key, hear: Callable[[Any, str, str, str], None]) -> None:
    """Until cancelled, give `hear` each reply's chat, call, agent and text. The text is empty once it is over."""
    secret, folder = os.urandom(16).hex(), _folder_of(store)
    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: _Receiver(secret.encode(), hear), local_addr=(_LOOPBACK, 0)
    )
    file = folder / f"{_name_of(key)}-{transport.get_extra_info('sockname')[1]}-{secret}"
    try:
        while True:
            with suppress(OSError):  # The store may be in a folder that cannot be written.
                private_files.make_folder(folder)
                file.touch()
            await asyncio.sleep(1)
    finally:
        with suppress(OSError):
            file.unlink()
            folder.rmdir()
        transport.close()
