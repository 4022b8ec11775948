"""A cache on disk."""

from .._services.caching.backends import DiskCache

__all__ = ["DiskCache"]
