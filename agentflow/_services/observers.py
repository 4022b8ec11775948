"""Watchers of every run in the process, such as a tracer."""

from __future__ import annotations

from collections.abc import Callable

from .._values.events import BaseEvent

observers: list[Callable[[object, BaseEvent], None]] = []
"""Each gets the run, as an opaque key, and the event as it happens, in that code's context.

They are quick and never raise. They see no tokens, and nothing that is replayed.
"""
