"""Caches of model replies, at AutoGen's import paths."""

from .abstract_cache_base import AbstractCache
from .cache import Cache

__all__ = ["AbstractCache", "Cache"]
