"""A store whose rows refer to shared texts reads, resumes and is erased in every later release.

Write the fixture of a new format with: python -m tests.durability.test_released_texts FILE
"""

import asyncio
import shutil
import sys
from pathlib import Path

import agentflow
from tests.store.runs import sql
from tests.support.lab import Lab, entry

REPLIES = ["\n".join(f'Line {line} of the "{chat}" answer \u00e9.' for line in range(120)) for chat in "abc"]


def attempt(lab, store, *replies):
    user, bot = lab.plain("user"), lab.bot("bot", *replies)
    queue = [entry(user, bot, f"Step {step}.") for step in range(4)]
    return agentflow.initiate_chats(queue, store=store, run_id="r", scope="acme", session="ana", on_error="continue")


def test_it_reads_back_resumes_and_is_erased(lab, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures/texts-v2.db", tmp_path)
    stored = asyncio.run(agentflow.Store(path).load("r", scope="acme"))
    assert stored.results[2].chat_history[0]["content"] == f"Step 2.\nContext: \n{REPLIES[0]}\n{REPLIES[1]}"
    assert [result.summary for result in attempt(lab, path, "The end.")] == [*REPLIES, "The end."]
    assert lab.calls == 1
    asyncio.run(agentflow.Store(path).delete("r", scope="acme"))
    assert sql(path, "SELECT id FROM texts") == []


if __name__ == "__main__":
    with Lab() as lab:
        attempt(lab, sys.argv[1], *REPLIES, 400)
