"""Places that keep JSON by key. Each is safe between threads, and the disk and Redis between processes too."""

from __future__ import annotations

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast
from urllib.parse import urlsplit
from weakref import WeakSet

from .._values import private_files
from .._values.errors import ConfigError
from .._values.places import note_place
from .._values.records import Place

DEFAULT_ROOT = ".cache"
LAYOUT = "agentflow-v1"
"""Names our folder and our Redis keys, so that they stay apart from AutoGen's pickles and from any later layout."""

_REDIS_TIMEOUT = 5.0

_open: WeakSet[JsonCache] = WeakSet()
"""Those that a store's note is not enough to reach, since they are in memory or have a password."""


class JsonCache(ABC):
    _place: Hashable = None
    """Equal for caches that hold the same entries, or None if only this object holds them."""
    _noted_as: Place

    def get(self, key: str, default: Any | None = None) -> Any | None:
        """The value under this key, or `default` if there is none or it is damaged."""
        text = self._read(key)
        if text is not None:
            note_place(replace(self._noted_as, key=str(key)))
        with suppress(ValueError, RecursionError):
            return default if text is None else json.loads(text)
        return default

    def set(self, key: str, value: Any) -> None:
        """Keep a value that JSON can hold."""
        try:
            text = json.dumps(value)
        except TypeError as error:
            raise TypeError(f"A cache holds only JSON values, because it never uses pickle: {error}") from None
        note_place(replace(self._noted_as, key=str(key)))
        self._write(key, text.encode())

    def close(self) -> None:  # noqa: B027
        """Release any connection. The entries stay, and the cache may be used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exc_type: type[BaseException] | None, exc_value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A copied config still means the same cache.

    @abstractmethod
    def _read(self, key: str) -> bytes | None: ...

    @abstractmethod
    def _write(self, key: str, text: bytes) -> None: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...


class InMemoryCache(JsonCache):
    """Entries that last as long as this object."""

    def __init__(self, seed: str | int = "") -> None:
        self._entries: dict[str, bytes] = {}
        self._noted_as = Place("memory cache", "")
        _open.add(self)

    def _read(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def _write(self, key: str, text: bytes) -> None:
        self._entries[key] = text

    def _delete(self, key: str) -> None:
        self._entries.pop(key, None)


class DiskCache(JsonCache):
    """One file for each entry, under the folder that `seed` names. A file appears whole, so nothing is locked."""

    def __init__(self, seed: str | int) -> None:
        self._place = self._folder = Path(os.path.abspath(os.path.expanduser(str(seed))), LAYOUT)
        self._noted_as = Place("disk cache", str(self._folder.parent))

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(str(key).encode(errors="surrogatepass")).hexdigest()
        return self._folder / name[:2] / f"{name}.json"

    def _read(self, key: str) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _write(self, key: str, text: bytes) -> None:
        path = self._path(key)
        private_files.make_folder(path.parent)
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            with open(draft, "wb", opener=private_files.opener) as file:
                file.write(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)


class RedisCache(JsonCache):
    """Entries on a Redis server."""

    def __init__(self, seed: str | int, redis_url: str) -> None:
        try:
            import redis
        except ImportError as error:
            raise ImportError("A Redis cache needs the `redis` extra: install agentflow-chats[redis].") from error
        try:
            self._redis = redis.Redis.from_url(
                redis_url, socket_timeout=_REDIS_TIMEOUT, socket_connect_timeout=_REDIS_TIMEOUT
            )
        except ValueError:
            # The URL is left out, because it may hold a password.
            raise ConfigError("`redis_url` must look like redis://HOST:PORT/DB, rediss://… or unix://PATH.") from None
        self._prefix = f"{LAYOUT}:{seed}:"
        self._place = (redis_url, self._prefix)
        url = urlsplit(redis_url)
        database = self._redis.connection_pool.connection_kwargs.get("db", 0)
        server = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}?db={database}"
        self._noted_as = Place("redis cache", f"{server}#{seed}")
        _open.add(self)

    def _read(self, key: str) -> bytes | None:
        return cast("bytes | None", self._redis.get(f"{self._prefix}{key}"))

    def _write(self, key: str, text: bytes) -> None:
        self._redis.set(f"{self._prefix}{key}", text)

    def _delete(self, key: str) -> None:
        self._redis.delete(f"{self._prefix}{key}")

    def close(self) -> None:
        # Other chats may be using this cache, so their connections stay.
        self._redis.connection_pool.disconnect(inuse_connections=False)


def forget(place: Place, keys: Collection[str]) -> None:
    """Delete these entries from the cache that was noted as `place`."""
    caches = [cache for cache in _open.copy() if cache._noted_as == place]
    if place.kind == "disk cache":
        caches = [DiskCache(place.address)]
    elif place.kind == "redis cache":
        server, _, seed = place.address.partition("#")
        caches = caches[:1] or [RedisCache(seed, server)]
    for cache in caches:
        with cache:
            for key in keys:
                cache._delete(key)


def cache_for_seed(seed: str | int, root: str | os.PathLike[str] = DEFAULT_ROOT) -> DiskCache:
    """The cache that a config's `cache_seed` means. It touches no file until it is used."""
    return DiskCache(os.path.join(root, str(seed)))
