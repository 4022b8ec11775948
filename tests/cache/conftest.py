import subprocess

import pytest

from tests.support.programs import free_port, need


@pytest.fixture
def redis_server(tmp_path):
    """The process and its URL."""
    pytest.importorskip("redis")
    port = free_port()
    command = [
        need("redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
        "--requirepass",
        "hunter2",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            yield server, f"redis://:hunter2@127.0.0.1:{port}/0"
        finally:
            server.kill()


@pytest.fixture
def redis_url(redis_server):
    return redis_server[1]
