"""The cache that programs pass to a chat."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, ClassVar, Self

from .._cache.backends import DEFAULT_ROOT, InMemoryCache
from .._values.errors import ConfigError
from .abstract_cache_base import AbstractCache
from .cache_factory import _NO_COSMOS_DB, CacheFactory

__all__ = ["Cache"]

_DEFAULT_SEED = 42


class Cache(AbstractCache):
    """Keeps model replies, so that a request which comes again is not paid for again.

    Parallel chats and threads may share one. Caches with different seeds share nothing.

    A reply is reused only for the same model, messages, tools, parameters and scope. Errors are never cached. A cache
    that cannot be read or written gives a `RuntimeWarning`, and the chat goes on.
    """

    ALLOWED_CONFIG_KEYS: ClassVar[list[str]] = ["cache_seed", "redis_url", "cache_path_root", "cosmos_db_config"]

    def __init__(self, config: dict[str, Any]) -> None:
        if unknown := [key for key in config if key not in self.ALLOWED_CONFIG_KEYS]:
            raise ConfigError(f"A cache has no setting {unknown[0]!r}. It has {', '.join(self.ALLOWED_CONFIG_KEYS)}.")
        seed, root = str(config.get("cache_seed", _DEFAULT_SEED)), config.get("cache_path_root")
        self.config = config | {"cache_seed": seed}
        self.cache = CacheFactory.cache_factory(
            seed, config.get("redis_url"), DEFAULT_ROOT if root is None else root, config.get("cosmos_db_config")
        )

    @staticmethod
    def disk(cache_seed: str | int = _DEFAULT_SEED, cache_path_root: str = DEFAULT_ROOT) -> Cache:
        """Files under `cache_path_root/cache_seed`, which several processes may share."""
        return Cache({"cache_seed": cache_seed, "cache_path_root": cache_path_root})

    @staticmethod
    def in_memory(cache_seed: str | int = _DEFAULT_SEED) -> Cache:
        """Entries that last as long as the object that this returns."""
        cache = Cache({"cache_seed": cache_seed})
        cache.cache = InMemoryCache(cache_seed)
        return cache

    @staticmethod
    def redis(cache_seed: str | int = _DEFAULT_SEED, redis_url: str = "redis://localhost:6379/0") -> Cache:
        """Entries on a Redis server. Needs the `redis` extra."""
        return Cache({"cache_seed": cache_seed, "redis_url": redis_url})

    @staticmethod
    def cosmos_db(
        connection_string: str | None = None,
        container_id: str | None = None,
        cache_seed: str | int = _DEFAULT_SEED,
        client: Any | None = None,
    ) -> Cache:
        """Left out: raises an error that says what to use."""
        raise ConfigError(_NO_COSMOS_DB)

    def get(self, key: str, default: Any | None = None) -> Any | None:
        """The value under this key, or `default`."""
        return self.cache.get(key, default)

    def set(self, key: str, value: Any) -> None:
        """Keep a value that JSON can hold."""
        self.cache.set(key, value)

    def close(self) -> None:
        """Release any connection. The entries stay, and the cache may be used again."""
        self.cache.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copied config still means the same cache

    @property
    def _place(self) -> Hashable:
        return getattr(self.cache, "_place", None)
