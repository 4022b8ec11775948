"""A cache in memory."""

from .._services.caching.backends import InMemoryCache

__all__ = ["InMemoryCache"]
