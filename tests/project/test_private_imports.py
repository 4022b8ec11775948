"""Tests go through the public API, so that they check what users get and outlast changes to the inside."""

import ast
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PURE = "It feeds generated or damaged input to pure functions, far more of it than runs or servers could take."
RACES = "It needs an order of events that no program or server can bring about on purpose."
WORKER = "It runs a Temporal worker inside the test. The public way is a process, which cannot share the test's agents."

# This list only shrinks. To lower a built-in limit, use tests/support/limits.py.
ALLOWED = {
    "cli/test_batch.py": PURE,
    "cli/test_main.py": PURE,
    "compat/conftest.py": "It forgets which vocabularies the process has found.",
    "compat/test_left_out.py": "It walks the table of what is left out.",
    "console/test_text.py": PURE,
    "durability/crashes.py": "It kills the process at each boundary of the journal.",
    "durability/test_digests.py": "Stored runs depend on these digests.",
    "durability/test_released_journal.py": "It builds a PostgreSQL store of the first format.",
    "durability/test_stored_errors.py": PURE,
    "engine/test_scheduler.py": "It runs the scheduler on generated graphs, in every order.",
    "executors/test_sandbox_limits.py": "It stands in for a bubblewrap of another version.",
    "mcp_tools/test_translation.py": PURE,
    "models/test_limits.py": "It gives the rate limits a clock that jumps ahead, and seeded dice.",
    "models/test_reading.py": PURE,
    "project/surface.py": "It lists the commands, options and keys that are promised.",
    "runtime/test_relay.py": RACES,
    "service/test_chat.py": PURE,
    "store/samples.py": "It makes the store's own records, for the tests below.",
    "store/test_codec.py": PURE,
    "store/test_loopback.py": "It sends the datagrams that other processes would, and some that they would not.",
    "store/test_races.py": RACES,
    "store/test_schema.py": "It pins the released migrations, and tries one that does not exist yet.",
    "store/test_search.py": "It counts the rows that a search reads, and sets its page sizes.",
    "store/test_shared.py": RACES,
    "store/test_worker.py": RACES,
    "store/test_writers.py": RACES,
    "temporal/conftest.py": WORKER,
    "temporal/servers.py": "It imports the worker's modules ahead, so that each worker starts quickly.",
    "temporal/service.py": "It reports the moment at which a worker starts to drain.",
    "temporal/test_chats.py": RACES,
    "temporal/test_engine.py": WORKER,
    "temporal/test_outages.py": RACES,
    "temporal/test_shares.py": "It deals generated graphs, and starts a workflow of the first release.",
    "temporal/test_workflow.py": "It replays the workflow's histories.",
    "test_parsers.py": PURE,
    "transport/test_pool.py": RACES,
    "transport/test_routing.py": "A real call could not show its route without leaving loopback.",
    "viewer/test_app.py": "It calls the viewer's app in the test's own process, with any Host header.",
    "viewer/test_shapes.py": PURE,
}
PRIVATE = re.compile(r"\bagentflow(\.\w+)*\._[a-z]|\bfrom agentflow[\w.]* import _[a-z]", re.IGNORECASE)


def reaches_inside(source):
    """By an import, an attribute, or a name in a string, as in a patch or in a program that a test starts."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and any(PRIVATE.search(f"{node.module}.{n.name}") for n in node.names):
            return True
    return bool(PRIVATE.search(source))


def test_only_the_listed_files_import_private_modules():
    paths = (path for path in TESTS.rglob("*.py") if path != Path(__file__) and "node_modules" not in path.parts)
    found = {path.relative_to(TESTS).as_posix() for path in paths if reaches_inside(path.read_text("utf-8"))}
    assert found - ALLOWED.keys() == set(), "Go through the public API."
    assert ALLOWED.keys() - found == set(), "Take these off the list."


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import agentflow._store", True),
        ("from agentflow._store.log import claim_run", True),
        ("from agentflow.fastapi import router, _stream", True),
        ("patch('agentflow.temporal._worker.IDLE_SECONDS')", True),
        ("run('from agentflow import _cli')", True),
        ("from agentflow.__main__ import main; agentflow.__version__", False),
    ],
)
def test_each_way_in_is_found(source, is_private):
    assert reaches_inside(source) == is_private
