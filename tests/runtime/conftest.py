import pytest

from agentflow import Runtime


@pytest.fixture
def make_runtime(tmp_path):
    """`async with make_runtime(flows, **options)` gives an open runtime. All those of a test share one store.

    Another engine's tests override this fixture and `has_tokens`, and import those of test_behaviour.py.
    """
    return lambda flows, **options: Runtime(flows, store=tmp_path / "runs.db", **options)


@pytest.fixture
def has_tokens():
    """Chats run in the runtime's own process, so its readers get tokens."""
    return True
