"""A run that a release stored resumes in every later one, so the digests of its requests must never change.

Write the fixture of a new format with: python -m tests.durability.test_released_journal FILE
"""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import agentflow
from tests.durability.crashes import build_queue, model
from tests.support.lab import Lab


def attempt(lab, folder, store, answer):
    lab.config("released", answer)
    queue, _ = build_queue(lab.url, "released", folder)
    return agentflow.initiate_chats(queue, store=store, run_id="r", on_error="continue", human=lambda _: "yes")


@pytest.mark.parametrize("version", [1])
def test_it_resumes_and_pays_only_for_what_was_left(lab, tmp_path, version):
    fixture = Path(__file__).parents[1] / f"fixtures/journal-v{version}.db"
    results = attempt(lab, tmp_path, shutil.copy(fixture, tmp_path), model)
    assert [result.status for result in results] == ["done"] * 5
    assert (lab.calls, Path("done.log").exists()) == (1, False)


if __name__ == "__main__":
    with Lab() as lab, tempfile.TemporaryDirectory() as folder:
        # All but the last chat's summary, which alone has no system message.
        attempt(
            lab, folder, sys.argv[1], lambda request: model(request) if "You" in str(request["messages"][0]) else 400
        )
