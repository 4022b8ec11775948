from pathlib import Path

import pytest

import agentflow
from agentflow.coding import LocalCommandLineCodeExecutor
from tests.executors.test_processes import HANGS, all_ended
from tests.support.clock import skip_ahead
from tests.support.lab import contents, entry

pytestmark = pytest.mark.anyio

SUCCEEDED = "exitcode: 0 (execution succeeded)\nCode output: "


def fenced(language, code):
    return f"Run this:\n```{language}\n{code}\n```"


def test_a_user_proxy_runs_code_in_the_sandbox_by_default(lab, sandbox):
    user = agentflow.UserProxyAgent("user", human_input_mode="NEVER")
    result = user.initiate_chat(lab.bot("bot", fenced("sh", "pwd"), "TERMINATE"), message="go", silent=True)
    assert contents(result)[2] == SUCCEEDED + "\n/workspace\n"


async def test_an_async_chat_runs_code_with_an_executor(lab):
    user = lab.plain("user", code_execution_config={"executor": LocalCommandLineCodeExecutor()})
    bot = lab.bot("bot", fenced("python", "print(6 * 7)"), fenced("sh", "exit 3"), "TERMINATE")
    result = await user.a_initiate_chat(bot, message="go", silent=True)
    assert contents(result)[2::2] == [SUCCEEDED + "42\n", "exitcode: 3 (execution failed)\nCode output: "]


def test_tenants_do_not_share_the_default_folder(lab, sandbox):
    user, runner = lab.plain("user"), lab.plain("runner", code_execution_config={})
    queue = [entry(user, runner, fenced("sh", "echo x >> note; wc -l < note")) for _ in range(2)]
    for tenant in ("a", "b"):
        results = agentflow.initiate_chats(queue, scope=tenant)
        assert [result.summary for result in results] == [SUCCEEDED + "\n1\n", SUCCEEDED + "\n2\n"]


def test_a_chats_timeout_ends_the_code(lab, monkeypatch):
    skip_ahead(monkeypatch, 30, once=Path("work/ready").exists)
    runner = lab.plain("runner", code_execution_config={"executor": LocalCommandLineCodeExecutor(work_dir="work")})
    with pytest.raises(TimeoutError):
        agentflow.initiate_chats([entry(lab.plain("user"), runner, fenced("python", HANGS), timeout=30)])
    assert all_ended()


def test_a_subclass_can_wrap_run_code(lab):
    class Shouting(agentflow.ConversableAgent):
        def run_code(self, code, **kwargs):
            exit_code, logs, image = super().run_code(code, **kwargs)
            return exit_code, logs.upper(), image

    runner = Shouting("runner", human_input_mode="NEVER", code_execution_config={"use_docker": False, "work_dir": "w"})
    [result] = agentflow.initiate_chats([entry(lab.plain("user"), runner, fenced("sh", "echo hi | tee said"))])
    assert (result.summary, Path("w/said").read_text()) == (SUCCEEDED + "\nHI\n", "hi\n")


def test_without_isolation_the_chat_fails_with_the_choices(lab, broken_sandbox, docker):
    docker.stop_engine()
    runner = lab.plain("runner", code_execution_config={})
    with pytest.raises(RuntimeError, match="install bubblewrap"):
        agentflow.initiate_chats([entry(lab.plain("user"), runner, fenced("sh", "true"))])
