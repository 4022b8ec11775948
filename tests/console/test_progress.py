import re
from pathlib import Path

import pytest

QUEUE = """
    async def fail():
        raise ValueError("no\\x1b[2J")
    bot = agent("bot", llm_config={{"config_list": [{config!r}]}})
    queue = [
        chat("paid", bot),
        chat("slow", agent("b", lambda: until("go"))),
        chat("bad", agent("c", fail)),
        chat("last", bot, prerequisites=["bad"]),
    ]
    af.initiate_chats(queue, on_error="continue")
    print("after")
"""
TWO = "af.initiate_chats([chat(n, agent('b', 'ok'), silent={}) for n in range({})])"


def test_progress_gives_way_to_a_table(terminal, lab):
    screen = terminal(QUEUE.format(config=lab.config("bot", "fine")))
    screen.wait_for("3/4 chats (1 failed)")
    screen.wait_for("110 tokens | $0.1200 | 1 running: slow")
    Path("go").touch()
    text = screen.finish()
    assert "running" not in text and "[slow] saw go" in text
    assert [re.sub(r"\d+\.\ds", "T", line).split() for line in text.split("\n")[-8:]] == [
        ["chat", "status", "time", "tokens", "cost"],
        ["paid", "done", "T", "110", "$0.1200"],
        ["slow", "done", "T", "0", "$0.0000"],
        ["bad", "failed", "T", "0", "$0.0000"],
        ["last", "skipped", "0", "$0.0000"],
        ["total", "T", "110", "$0.1200"],
        ["bad:", "ValueError:", "no\\x1b[2J"],
        ["after"],
    ]
    assert b"\x1b[32mdone" in screen.raw


def test_a_tools_own_print_has_a_clean_line(terminal):
    screen = terminal("""
        async def noisy():
            for n in range(3):
                await asyncio.sleep(0.25)
                print(n, flush=True)
            return "ok"
        af.initiate_chats([chat(n, agent("b", noisy if n == 3 else "ok")) for n in range(4)])
    """)
    assert "\n0\n1\n2\nb (to user):" in screen.finish()
    assert b"1 running" in screen.raw


def test_no_color(terminal):
    screen = terminal(TWO.format(False, 2), NO_COLOR="1")
    assert "total" in screen.finish()
    assert not re.search(rb"\x1b\[[\d;]*m", screen.raw)


def test_a_dumb_terminal_gets_the_table_and_no_escapes(terminal):
    screen = terminal(TWO.format(False, 2), TERM="dumb")
    assert "total" in screen.finish() and b"\x1b" not in screen.raw


def test_a_pipe_gets_the_chats_alone(program):
    out, _ = program(TWO.format(False, 2)).communicate()
    assert out.endswith(b"ok\n\n" + b"-" * 80 + b"\n") and b"\x1b" not in out


@pytest.mark.parametrize(("silent", "chats", "lines"), [(True, 2, 0), (False, 1, 10)])
def test_a_silent_queue_and_a_lone_chat_have_neither(terminal, silent, chats, lines):
    screen = terminal(TWO.format(silent, chats))
    assert len(screen.finish().splitlines()) == lines and b"chats" not in screen.raw


def test_a_long_table_is_cut_and_keeps_the_failures(terminal):
    text = terminal("""
        async def fail():
            raise ValueError("no")
        queue = [chat(n, agent("b", fail if n == 99 else "ok"), silent=n > 0) for n in range(100)]
        af.initiate_chats(queue, on_error="continue")
    """).finish()
    assert re.search(r"\n99 +failed.*\n\(60 more\)\ntotal", text)
