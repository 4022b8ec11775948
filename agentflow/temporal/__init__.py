"""Runs a `Runtime`'s chats on workers, through Temporal. Needs the `temporal` extra."""

import importlib.util as _util

if _util.find_spec("temporalio") is None:
    raise ImportError("agentflow.temporal needs the `temporal` extra: install agentflow-chats[temporal].")

from ._engine import Temporal

__all__ = ["Temporal"]
