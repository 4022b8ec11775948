import os
from pathlib import Path

import anyio
import pytest

from agentflow.code_utils import execute_code, is_docker_running
from agentflow.coding import CodeBlock, DockerCommandLineCodeExecutor
from tests.executors.test_runner import runner
from tests.support.clock import skip_ahead
from tests.support.lab import eventually


def shell(executor, code):
    result = executor.execute_code_blocks([CodeBlock(language="sh", code=code)])
    return result.exit_code, result.output


def test_one_container_serves_all_blocks(docker, tmp_path):
    with DockerCommandLineCodeExecutor("image:1", "box", work_dir="work") as executor:
        assert docker.calls() == []
        assert shell(executor, "echo a > note") == (0, "")
        assert shell(executor, "cat note; echo b >&2; exit 3") == (3, "a\nb\n")
        executor.restart()
    [start] = docker.calls("run")
    assert f"{tmp_path}/work:/workspace" in start and start[-1] == "image:1"
    assert [call[0] for call in docker.calls() if "box" in call] == ["run", "exec", "exec", "restart", "stop"]


def test_a_timeout_restarts_the_container(docker, monkeypatch):
    skip_ahead(monkeypatch, 30, once=Path("ready").exists)
    with DockerCommandLineCodeExecutor(container_name="box", timeout=30, work_dir=".") as executor:
        assert shell(executor, "echo begun; touch ready; sleep 60") == (124, "begun\n\nTimeout")
        assert docker.calls()[-1] == ["restart", "-t", "0", "box"]


@pytest.mark.anyio
async def test_cancelling_removes_a_scripts_container(docker):
    agent = runner({"use_docker": True, "work_dir": "."})
    async with anyio.create_task_group() as group:
        group.start_soon(agent.a_generate_reply, [{"role": "user", "content": "```sh\ntouch ready; sleep 60\n```"}])
        await eventually(Path("ready").exists)
        group.cancel_scope.cancel()
    start, removal = docker.calls("run", "rm")
    assert removal == ["rm", "--force", start[start.index("--name") + 1]]


def test_the_first_image_that_exists_is_used():
    assert execute_code("print(1)", use_docker=["absent:1", "there:2"]) == (0, "1\n", "there:2")
    with pytest.raises(ValueError, match="absent:1"):
        execute_code("print(1)", use_docker="absent:1")


def test_docker_is_the_default_without_a_sandbox(broken_sandbox):
    assert execute_code("print(1)") == (0, "1\n", "python:3-slim")


def test_asking_for_docker_never_falls_back(docker):
    assert is_docker_running()
    docker.stop_engine()
    assert not is_docker_running()
    with pytest.raises(RuntimeError, match="Docker is not running"):
        execute_code("print(1)", use_docker=True)
    with pytest.raises(RuntimeError, match="Docker is not running"):
        shell(DockerCommandLineCodeExecutor(), "true")


@pytest.mark.parametrize("is_rootless", [False, True])
def test_files_are_left_as_this_user(docker, is_rootless):
    (docker.home / "info").write_text("Security Options:\n  rootless\n" if is_rootless else "  rootless: false\n")
    execute_code("true", lang="sh", use_docker=True)
    with DockerCommandLineCodeExecutor() as executor:
        shell(executor, "true")
    users = [call[call.index("--user") + 1] for call in docker.calls("run") if "--user" in call]
    assert users == ([] if is_rootless else [f"{os.getuid()}:{os.getgid()}"] * 2)
