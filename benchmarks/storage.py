"""How a store grows with a chat's length: python benchmarks/storage.py"""

from __future__ import annotations

import argparse
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import agentflow
from agentflow.testing import ScriptedModel


def stored_bytes(turns: int, folder: Path) -> int:
    model = ScriptedModel(*(f"Reply {turn}. " + "Some words of an answer. " * 20 for turn in range(turns)))
    user = agentflow.ConversableAgent("user", None, None, turns, "NEVER", default_auto_reply="Go on.")
    bot = agentflow.AssistantAgent("bot", llm_config=model.llm_config, max_consecutive_auto_reply=turns)
    path = folder / f"{turns}.db"
    chat = {"sender": user, "recipient": bot, "message": "Begin.", "max_turns": turns, "silent": True}
    [result] = agentflow.initiate_chats([chat], store=path)
    assert len(result.chat_history) == 2 * turns
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200, help="of the shorter chat")
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as folder:
        empty, short, long = (stored_bytes(count, Path(folder)) for count in (0, turns, 10 * turns))
    print(f"empty store: {empty:,} bytes")
    print(f"{turns} turns: {short - empty:,} bytes more; {10 * turns} turns: {long - empty:,} bytes more")
    print(f"ten times the turns take {(long - empty) / (short - empty):.1f} times the storage")


if __name__ == "__main__":
    main()
