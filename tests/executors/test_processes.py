import fcntl
import signal
from pathlib import Path

import anyio
import pytest

from agentflow.coding import CodeBlock, LocalCommandLineCodeExecutor
from tests.executors.test_runner import run, runner
from tests.support.clock import skip_ahead
from tests.support.lab import eventually
from tests.support.python import Python

pytestmark = pytest.mark.anyio

# A daemon leaves its session and loses its parent. The lock is free only when every process has ended.
DAEMON = """
import fcntl, os, time
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
script_ended, script = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    os.close(script)
    os.read(script_ended, 1)
    open("ready", "w").close()
    time.sleep(60)
"""
HANGS = DAEMON + "os.close(script); time.sleep(60)"


def all_ended():
    assert Path("work/ready").exists()
    with open("work/lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def execute(language, code):
    executor = LocalCommandLineCodeExecutor(work_dir="work", timeout=30)
    return executor.execute_code_blocks([CodeBlock(language=language, code=code)])


async def cancel_when_ready(config):
    async with anyio.create_task_group() as group:
        group.start_soon(runner(config).a_generate_reply, [{"role": "user", "content": f"```python\n{HANGS}\n```"}])
        await eventually(Path("work/ready").exists)
        assert not all_ended()
        group.cancel_scope.cancel()


async def test_a_timeout_ends_the_tree(place, monkeypatch):
    skip_ahead(monkeypatch, 30, once=Path("work/ready").exists)
    assert await run(place | {"timeout": 30}, ("python", HANGS)) == (1, "\nTimeout")
    assert all_ended()


def test_a_timeout_ends_a_daemon_that_outlives_the_script(monkeypatch):
    skip_ahead(monkeypatch, 30, once=Path("work/ready").exists)
    Path("work").mkdir()
    assert execute("python", DAEMON).exit_code == 124
    assert all_ended()


async def test_cancelling_ends_the_tree(place):
    await cancel_when_ready(place)
    assert all_ended()


@pytest.mark.parametrize("name", ["commandline-local", "commandline-sandbox"])
async def test_cancelling_an_executor_ends_the_tree(name, sandbox):
    await cancel_when_ready({"executor": name, name: {"work_dir": "work"}})
    assert all_ended()


async def test_killing_the_program_ends_the_tree(place):
    program = f"from agentflow.code_utils import execute_code; execute_code({HANGS!r}, **{place})"
    with Python("-c", program) as process:
        try:
            await eventually(Path("work/ready").exists)
        finally:
            process.kill()
    await eventually(all_ended)


def test_long_output_keeps_its_start_and_end():
    output = execute("sh", "printf first; yes 2>&- | head -c 20000000; printf last").output
    assert (output[:5], output[-4:]) == ("first", "last")
    assert f"[{20_000_009 - 100_000} bytes of output left out]" in output
    assert len(output) < 100_100


@pytest.mark.parametrize(
    ("code", "exit_code", "output"),
    [
        ("cat; echo no input", 0, "no input\n"),
        (r"printf '\377a\r\n'", 0, "\ufffda\n"),
        ("kill -TERM $$", -signal.SIGTERM, ""),
        ("exec >&- 2>&-; sleep 0.1; exit 7", 7, ""),
    ],
)
def test_outcomes(code, exit_code, output):
    result = execute("sh", code)
    assert (result.exit_code, result.output) == (exit_code, output)


def test_a_missing_program_fails_its_block(monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    assert execute("bash", "true").exit_code == 127
