import pytest

from agentflow import Runtime
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401


@pytest.fixture
def make_runtime(where):  # noqa: F811
    """`async with make_runtime(flows, **options)` gives an open runtime. All those of a test share one store.

    Another engine's tests override this fixture and `has_tokens`, and import those of test_behaviour.py.
    """
    return lambda flows, **options: Runtime(flows, store=where, **options)


@pytest.fixture
def has_tokens():
    """Chats run in the runtime's own process, so its readers get tokens."""
    return True
