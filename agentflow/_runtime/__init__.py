"""Runs inside a service.

A `Runtime` checks and stores runs, and its `Engine` gets them run. A `RunHandle` needs only the store, so it
works in any process; `live` adds what the store lacks while a run is at work in this one.
"""

from .handle import RunHandle
from .runtime import Runtime

__all__ = ["RunHandle", "Runtime"]
