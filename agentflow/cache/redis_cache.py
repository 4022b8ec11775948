"""A cache on a Redis server."""

from .._services.caching.backends import RedisCache

__all__ = ["RedisCache"]
