from functools import partial

import pytest

from agentflow import a_initiate_chats
from tests.support.postgres import postgres, postgres_url, where  # noqa: F401


@pytest.fixture
def stored(where):  # noqa: F811
    """`await stored(queue, **options)` starts or resumes the run "r"."""
    return partial(a_initiate_chats, store=where, run_id="r")
