import pytest

from agentflow import Runtime
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401


@pytest.fixture
def make_runtime(where):  # noqa: F811
    """`async with make_runtime(flows, **options)` gives an open runtime. All those of a test share one store.

    Another engine's tests override this fixture, and import those of test_behaviour.py.
    """
    return lambda flows, **options: Runtime(flows, store=where, **options)
