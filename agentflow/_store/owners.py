"""Who holds claims, and whether they still live. An owner is one process's use of one store, with one lease."""

from __future__ import annotations

import os
import socket
import sys
from functools import cache
from pathlib import Path

from .transaction import Transaction

LEASE_SECONDS = 15.0

open_here: set[str] = set()
"""The owners in this process."""


def renew(tx: Transaction, owner: str) -> None:
    pid = os.getpid()
    row = (owner, _host(pid), pid, _own_birth(pid), tx.now + LEASE_SECONDS)
    tx.insert("owners", [row], "ON CONFLICT (owner) DO UPDATE SET expires_at = excluded.expires_at")


def living(tx: Transaction) -> list[str]:
    # Nobody could renew while the server was down.
    in_grace = tx.now < tx.clocks.up_since + LEASE_SECONDS
    return [
        owner
        for owner, host, pid, born, expires_at in tx.rows("SELECT owner, host, pid, born, expires_at FROM owners")
        if owner in open_here or ((in_grace or expires_at > tx.now) and not _died_here(host, pid, born))
    ]


def forget_the_dead(tx: Transaction) -> None:
    leases, alive = tx.rows("SELECT owner, expires_at FROM owners ORDER BY owner"), living(tx)
    for owner, expires_at in leases:
        if owner not in alive:  # It stays if it renews its lease meanwhile.
            tx.defer("DELETE FROM owners WHERE owner = ? AND expires_at <= ?", owner, expires_at + 0.001)


def _died_here(host: str, pid: int, born: str) -> bool:
    if host != _host(os.getpid()):
        return False
    if pid == os.getpid():
        return True  # it is not among those open here
    if sys.platform == "win32":  # where a signal would end the process
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _birth(pid) not in ("", born) and born != ""


def _birth(pid: int) -> str:
    """Tells a process from a later one with its pid. Empty if the system does not say."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "ended" if fields[0] in (b"Z", b"X") else fields[19].decode()


_own_birth = cache(_birth)


@cache
def _host(pid: int) -> str:
    """Equal only where pids mean the same. Containers can share a host name, and differ in their pids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
