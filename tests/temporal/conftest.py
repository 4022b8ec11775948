import uuid
from contextlib import asynccontextmanager

import pytest

from agentflow import Runtime
from agentflow.temporal import Temporal
from agentflow.temporal._worker import working
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.temporal.servers import Server


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
def task_queue():
    return uuid.uuid4().hex


@pytest.fixture
def store(postgres_url):  # noqa: F811
    return postgres_url


@pytest.fixture
def make_service(temporal, task_queue, store):
    """A runtime that only starts and follows runs."""
    return lambda flows, **options: Runtime(
        flows, store=store, engine=Temporal(temporal.address, task_queue=task_queue), **options
    )


@pytest.fixture
def make_runtime(make_service):
    """A runtime that is a worker too, if it has flows."""

    @asynccontextmanager
    async def make_runtime(flows, max_chats=None, **options):
        async with make_service(flows, **options) as runtime:
            if flows:
                async with working(runtime, max_chats):
                    yield runtime
            else:
                yield runtime

    return make_runtime
