"""Durable runs, in SQLite or PostgreSQL.

`store`, `log` and `control` are the three doors: for users, for the engine, and for services. Behind them, the
logic is plain functions over a `Transaction`, which the `writer` and the `reader` run on their own threads.
"""

from .._values.rows import StoredRow
from . import control
from .comparison import Change, ComparedRun, Comparison, Difference
from .copying import copy_store
from .log import claim_chats, claim_new_run, claim_run
from .requests import StoredRequest
from .store import Store, open_store
from .views import CallInDoubt, LedgerLine, OpenQuestion, PossiblyBilled, RunSummary, StoredChat, StoredRun

__all__ = [
    "CallInDoubt",
    "Change",
    "ComparedRun",
    "Comparison",
    "Difference",
    "LedgerLine",
    "OpenQuestion",
    "PossiblyBilled",
    "RunSummary",
    "Store",
    "StoredChat",
    "StoredRequest",
    "StoredRow",
    "StoredRun",
    "claim_chats",
    "claim_new_run",
    "claim_run",
    "control",
    "copy_store",
    "open_store",
]
