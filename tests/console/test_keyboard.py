import asyncio
import io
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import agentflow
from agentflow.io import IOStream
from tests.support.lab import entry, eventually

pytestmark = pytest.mark.anyio


async def test_parallel_questions_come_one_at_a_time_and_say_whose_they_are(lab, monkeypatch):
    busy = threading.Lock()

    def typed(prompt):
        assert busy.acquire(blocking=False)
        time.sleep(0.02)
        busy.release()
        return prompt.split()[0]

    monkeypatch.setattr("builtins.input", typed)
    person = lab.plain("person", human_input_mode="ALWAYS")
    results = await agentflow.a_initiate_chats([entry(lab.plain("u"), person, chat_id=n) for n in "abc"])
    assert [result.summary for result in results.values()] == ["[a]", "[b]", "[c]"]


def ask(prompt):
    return agentflow.ConversableAgent("person").a_get_human_input(prompt)


async def test_a_prompt_is_shown_and_not_obeyed(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: prompt)
    assert await ask("ok?\r\x1b[K") == "ok?\\r\\x1b[K"


async def test_an_own_stream_is_asked():
    class Stream:
        def input(self, prompt="", *, password=False):
            return f"to {prompt}"

    with IOStream.set_default(Stream()):
        assert await ask("you") == "to you"


async def test_runs_on_an_own_stream_do_not_wait_for_each_other():
    both = threading.Barrier(2, timeout=20)

    class Stream:
        def input(self, prompt="", *, password=False):
            both.wait()
            return prompt

    with IOStream.set_default(Stream()):
        assert await asyncio.gather(ask("a"), ask("b")) == ["a", "b"]


async def test_a_replaced_input_that_outlives_its_question_serves_the_next(monkeypatch, capsys):
    lines, prompts = queue.Queue(), []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or lines.get())
    first, waiting = (asyncio.create_task(ask(prompt)) for prompt in ("first", "never"))
    await eventually(lambda: prompts)
    waiting.cancel()
    first.cancel()
    second = asyncio.create_task(ask("second"))
    await eventually(lambda: "second" in capsys.readouterr().out)
    lines.put("line")
    assert (await second, prompts) == ("line", ["first"])


@pytest.mark.parametrize("state", ["missing", "closed", "empty", "captured"])
async def test_no_stdin_is_an_error(monkeypatch, state):
    stdin = io.StringIO()
    if state == "closed":
        stdin.close()
    if state != "captured":
        monkeypatch.setattr(sys, "stdin", None if state == "missing" else stdin)
    with pytest.raises(agentflow.InputUnavailable, match="human="):
        await ask("well?")


@pytest.mark.parametrize("stdin", [subprocess.DEVNULL, subprocess.PIPE])
def test_the_end_of_a_real_stdin_is_an_error(program, stdin):
    _, err = program("person().get_human_input('well?')", stdin=stdin).communicate()
    assert b"InputUnavailable: A chat needs a typed answer, and stdin is closed" in err


def test_piped_lines_are_shared_with_the_program_while_the_pipe_stays_open(program):
    child = program("print([input(), person().get_human_input('?'), input(), person().get_human_input('?')])")
    child.stdin.write(b"a\nb\nc\nha")
    child.stdin.flush()
    assert child.stdout.read(3) == b"?\n?"
    child.stdin.write(b"lf\n")
    child.stdin.flush()
    assert child.stdout.read() == b"\n['a', 'b', 'c', 'half']\n"


def test_a_question_that_timed_out_swallows_no_line(terminal):
    screen = terminal("""
        results = af.initiate_chats([chat(1, person(), timeout=0.3)], on_error="continue")
        print(results[0].status, repr(input("mine: ")))
    """)
    screen.wait_for("\nmine:")
    screen.type("later\n")
    assert screen.finish().endswith("\nmine: later\nfailed 'later'")


def test_other_chats_go_on_unseen_while_a_question_is_open(terminal):
    screen = terminal("""
        async def mark():
            open("went_on", "w").close()
            return "marked"
        async def ask():
            return await person().a_get_human_input("Well? ")
        af.initiate_chats([
            chat("asks", agent("a", ask)),
            chat("other", agent("b", lambda: until("go"))),
            chat("next", agent("c", mark), prerequisites=["other"]),
        ])
    """)
    screen.wait_for("[asks] Well?")
    screen.type("ye")
    Path("go").touch()
    while not Path("went_on").exists():
        assert screen.read()
    screen.wait_for("Well? ye")
    assert screen.text.endswith("[asks] Well? ye")
    screen.type("s\n")
    text = screen.finish()
    assert "[asks] Well? yes\n[other] b (to user):" in text and "[asks] yes" in text and "[next] marked" in text


WAYS = {
    "sync": "af.initiate_chats(queue)",
    "async": "asyncio.run(af.a_initiate_chats(queue))",
    "wrapped": "builtins.input = lambda prompt, real=input: real(prompt); asyncio.run(af.a_initiate_chats(queue))",
}
INTERRUPTED = """
    import builtins
    queue = [chat(n, person()) for n in (1, 2)]
    try:
        {}
    except KeyboardInterrupt:
        print("stopped")
"""


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_at_a_question_on_a_terminal(terminal, way):
    screen = terminal(INTERRUPTED.format(WAYS[way]))
    screen.wait_for("exit")
    screen.child.send_signal(signal.SIGINT)
    assert screen.finish().endswith("stopped") and "cancelled" in screen.text


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_at_a_question_on_a_pipe(program, way):
    child, out = program(INTERRUPTED.format(WAYS[way])), b""
    while b"exit" not in out:
        out += (more := os.read(child.stdout.fileno(), 4096))
        assert more
    child.send_signal(signal.SIGINT)
    assert (child.wait(30), child.stderr.read()) == (0, b"")
    assert child.stdout.read().endswith(b"stopped\n")
