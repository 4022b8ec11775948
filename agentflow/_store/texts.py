"""Each long text is stored once in its scope, and the rows that hold it refer to it.

A row's JSON is stored with references in place of its long parts. A reference is the character U+0001, which JSON
never holds unescaped, and a hash of the scope and the part. A very long part is itself made of references, cut at
places that depend only on the text nearby. So a text that carries or continues another adds only what is new.

Each text counts the other texts and the holders (runs and sessions) that refer to it, and is deleted with the last.
"""

from __future__ import annotations

import re
from binascii import b2a_base64
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

from .._values.errors import StoreError
from .transaction import Row, Transaction, chunks, marks

SHORTEST_SHARED = 256
"""For a shorter text, a row of its own costs more than it saves."""
SHORTEST_PACKED = 450
"""A shorter row is stored as it is, with no work at all. Most rows are."""
LONGEST_UNCUT = 4096

MARK = "\x01"
_REFERENCE = re.compile(f"{MARK}(.{{22}})")
_LONG_STRING = re.compile(rb'"([^"]{%d,}+)' % SHORTEST_SHARED)
_REFERENCE_AND_NEXT = re.compile(f"{MARK}(.{{22}})(?=(.?))")
_FILE = re.compile(rf'"((?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=]{{{SHORTEST_SHARED},}}+)"')
_SMALLEST_GROUP, _USUAL_GROUP, _LARGEST_GROUP = 96, 256, 1024
_LARGEST_TOP = 384
"""It is more than a line that is not shared, so that grouping always ends."""
_IN_JSON = (b"},", b",")
_IN_TEXT = (b"\\n", b". ", b" ", b";base64,")
"""Where to cut, in order of preference. The last makes a file's data one text, in a data URL or on its own."""


class Holder(NamedTuple):
    """What keeps texts in the store until it is deleted."""

    scope: str
    name: str


def of_run(scope: str, number: int) -> Holder:
    return Holder(scope, f"run {number}")


def of_session(scope: str, session: str) -> Holder:
    return Holder(scope, f"session {session}")


def of_snapshot(scope: str, session: str) -> Holder:
    return Holder(scope, f"snapshot {session}")


class Packer:
    """Takes the long parts out of rows that are to be written together. It does no I/O."""

    __slots__ = ("_held", "holder", "new", "roots")

    def __init__(self, holder: Holder, held: set[str]) -> None:
        self.holder = holder
        self.new: dict[str, bytes] = {}
        """By id, the parts that the holder is not known to have."""
        self.roots: set[str] = set()
        """Those of them that the rows refer to directly."""
        self._held = held

    def pack(self, data: str) -> str:
        """Return the JSON `data` with references in place of its long parts."""
        if len(data) < SHORTEST_PACKED:
            return data
        # With the escaped quotes hidden, each string of the JSON ends at the next quote.
        hidden, shared = _LONG_STRING.subn(self._share_string, data.encode().replace(b'\\"', b"\2"))
        if len(data) <= LONGEST_UNCUT and not shared:
            return data
        packed = self._shorten(hidden.replace(b"\2", b'\\"'), _IN_JSON).decode()
        if self.new:
            self.roots.update(self.new.keys() & _REFERENCE.findall(packed))
        return packed

    def pack_files(self, data: str) -> str:
        """Take out only the data of files, so that the row can be read back without many others."""
        packed = _FILE.sub(lambda file: f'"{self._share(file[1].encode(), _IN_TEXT).decode()}"', data)
        self.roots.update(self.new.keys() & _REFERENCE.findall(packed))
        return packed

    def _share_string(self, found: re.Match[bytes]) -> bytes:
        return b'"' + self._share(found[1].replace(b"\2", b'\\"'), _IN_TEXT)

    def _share(self, text: bytes, separators: Sequence[bytes]) -> bytes:
        """Return a reference to the text."""
        if len(text) > LONGEST_UNCUT:
            text = self._shorten(text, separators)
        digest = sha256(self.holder.scope.encode() + b"\0" + text).digest()
        reference = b"\1" + b2a_base64(digest)[:22]
        text_id = reference[1:].decode()
        if text_id not in self._held:
            self.new[text_id] = text
        return reference

    def _shorten(self, text: bytes, separators: Sequence[bytes]) -> bytes:
        """Replace groups of lines by references, and then groups of those, until little is left."""
        if len(text) <= LONGEST_UNCUT or not separators:
            return text
        separator, finer = separators[0], separators[1:]
        lines = text.split(separator)
        if len(lines) == 1:
            return self._shorten(text, finer)
        lines = [line if len(line) < SHORTEST_SHARED else self._share(line, finer) for line in lines]
        while len(lines) * len(separator) + sum(map(len, lines)) > _LARGEST_TOP:
            lines = [self._share(separator.join(group), ()) for group in _groups(lines)]
        return separator.join(lines)


def _groups(lines: list[bytes]) -> Iterator[list[bytes]]:
    """A line's own hash says whether it ends a group, so the same lines form the same groups in any text."""
    start = size = 0
    for end, line in enumerate(lines, 1):
        length = len(line) + 2
        size += length
        if size >= _SMALLEST_GROUP and (crc32(line) % _USUAL_GROUP < length or size >= _LARGEST_GROUP):
            yield lines[start:end]
            start, size = end, 0
    if start < len(lines):
        yield lines[start:]


def save(tx: Transaction, packers: Iterable[Packer]) -> None:
    """Store the parts that the store lacks, and count the new references."""
    new: dict[str, bytes] = {}
    roots: dict[Holder, set[str]] = defaultdict(set)
    for packer in packers:
        new.update(packer.new)
        roots[packer.holder] |= packer.roots
    for (text_id,) in tx.rows_among("SELECT id FROM texts WHERE id IN ({})" + tx.keeping, new):
        del new[text_id]
    added: dict[str, str] = {}
    uses: Counter[str] = Counter()
    referred = [text_id for ids in roots.values() for text_id in ids]
    while referred:
        text_id = referred.pop()
        uses[text_id] += 1
        if text_id in new:
            added[text_id] = new.pop(text_id).decode()
            referred += parts_of(added[text_id])
    # If another writer adds one of these first, the transaction starts again and finds it.
    tx.insert("texts", [(text_id, uses.pop(text_id), text) for text_id, text in sorted(added.items())])
    _add_uses(tx, uses, 1)
    tx.insert("holders", [(*holder, " ".join(ids)) for holder, ids in roots.items() if ids])


def put(tx: Transaction, holder: Holder, data: str) -> str:
    """Store the long parts of the JSON `data` at once, and return what its row is to hold."""
    packer = Packer(holder, set())
    packed = packer.pack(data)
    if packer.new:
        save(tx, [packer])
    return packed


def keep(tx: Transaction, holder: Holder, data: str) -> None:
    """Store JSON that no row refers to, for a holder that has nothing else."""
    packer = Packer(holder, set())
    packer.roots.add(packer._share(data.encode(), ())[1:].decode())
    save(tx, [packer])


def kept_by(tx: Transaction, holder: Holder) -> list[str]:
    held = tx.rows("SELECT ids FROM holders WHERE scope = ? AND name = ?", *holder)
    return [data for (data,) in unpacked(tx, [(MARK + text_id,) for (text_id,) in held])]


def release(tx: Transaction, holder: Holder) -> None:
    """Delete the texts that only this holder has."""
    held = tx.rows("SELECT ids FROM holders WHERE scope = ? AND name = ?", *holder)
    tx.execute("DELETE FROM holders WHERE scope = ? AND name = ?", *holder)
    lost = Counter(text_id for (ids,) in held for text_id in ids.split())
    while lost:
        _add_uses(tx, lost, -1)
        tx.run_deferred()
        unused: dict[str, str] = dict(tx.rows_among("SELECT id, data FROM texts WHERE uses = 0 AND id IN ({})", lost))
        tx.execute_among("DELETE FROM texts WHERE id IN ({})", unused)
        lost = Counter(text_id for text in unused.values() for text_id in parts_of(text))


def keep_only(tx: Transaction, holder: Holder, rows: Iterable[str]) -> None:
    """Delete the holder's texts that none of its packed `rows` refers to any more."""
    kept = {text_id for row in rows for text_id in parts_of(row)}
    _add_uses(tx, Counter(kept), 1)
    release(tx, holder)
    if kept:
        tx.insert("holders", [(*holder, " ".join(kept))])


def parts_of(text: str) -> set[str]:
    return set(_REFERENCE.findall(text)) if MARK in text else set()


def parts_and_next(text: str) -> list[tuple[str, str]]:
    """Each part with the character that follows it, if one does."""
    return _REFERENCE_AND_NEXT.findall(text)


def _add_uses(tx: Transaction, uses: Counter[str], sign: int) -> None:
    by_count = defaultdict(list)
    for text_id, times in uses.items():
        by_count[times].append(text_id)
    for times, ids in by_count.items():
        for part in chunks(sorted(ids)):
            tx.defer(f"UPDATE texts SET uses = uses + ? WHERE id IN ({marks(part)})", sign * times, *part)


def select(tx: Transaction, sql: str, *values: Any) -> Iterator[Row]:
    """The rows of a query whose last column is packed JSON, with that column made whole."""
    return unpacked(tx, tx.rows(sql, *values))


def unpacked(tx: Transaction, rows: Sequence[Row]) -> Iterator[Row]:
    """Make the last column whole, one row at a time, since all of them at once may not fit in memory."""
    found = _fetch(tx, {text_id for row in rows for text_id in parts_of(row[-1])})
    for row in rows:
        if MARK in row[-1]:
            pieces: list[str] = []
            _gather(_REFERENCE.split(row[-1]), found, pieces)
            yield (*row[:-1], "".join(pieces))
        else:
            yield row


def beginnings(tx: Transaction, packed: Sequence[str], size: int) -> list[str]:
    """About the first `size` characters of each row's JSON. A large file or input further on is not read."""
    starts = [data[:size] for data in packed]
    while wanted := {text_id for start in starts for text_id in parts_of(start)}:
        found = _read(tx, wanted)
        starts = [_with_parts(start, found)[:size] for start in starts]
    return [start.partition(MARK)[0] for start in starts]


def _with_parts(text: str, parts: dict[str, str]) -> str:
    return _REFERENCE.sub(lambda reference: parts[reference[1]], text)


def _read(tx: Transaction, wanted: set[str]) -> dict[str, str]:
    found: dict[str, str] = dict(tx.rows_among("SELECT id, data FROM texts WHERE id IN ({})", wanted))
    if len(found) < len(wanted):
        raise StoreError("The store is damaged: a row refers to a text that is missing from the table `texts`.")
    return found


def _fetch(tx: Transaction, wanted: set[str]) -> dict[str, list[str]]:
    """Read these texts and all their parts. In each list, plain text and ids alternate."""
    found: dict[str, list[str]] = {}
    while wanted:
        found.update((text_id, _REFERENCE.split(text)) for text_id, text in _read(tx, wanted).items())
        wanted = {part for text_id in wanted for part in found[text_id][1::2] if part not in found}
    return found


def _gather(text: list[str], found: dict[str, list[str]], pieces: list[str]) -> None:
    pieces.append(text[0])
    for index in range(1, len(text), 2):
        _gather(found[text[index]], found, pieces)
        pieces.append(text[index + 1])
