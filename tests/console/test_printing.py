import asyncio
import io
import os
import sys
import threading
from pathlib import Path

import pytest

import agentflow
from agentflow.io import IOStream
from tests.support.lab import entry, eventually, tool_calls
from tests.support.limits import set_limits

RULE = "-" * 80
pytestmark = pytest.mark.anyio


class Recorder:
    def __init__(self):
        self.parts, self.threads = [], set()

    def print(self, *objects, sep=" ", end="\n", flush=False):
        self.threads.add(threading.current_thread())
        self.parts.append(sep.join(objects) + end)


class Speaking:
    """A model that streams what a test says: text, an error, or None for the end."""

    def __init__(self):
        self._pieces = asyncio.Queue()

    def __deepcopy__(self, memo):
        return self

    def chat(self, lab, name, to):
        bot = lab.plain(name, llm_config={"model_client": self, "stream": True})
        return lab.plain(to).a_initiate_chat(bot, message="hi", max_turns=1)

    async def say(self, *pieces):
        for piece in pieces:
            self._pieces.put_nowait(piece)
        await self._pieces.join()

    async def complete(self, request):
        while True:
            piece = await self._pieces.get()
            try:
                if piece is None:
                    return
                if isinstance(piece, Exception):
                    raise piece
                yield piece
            finally:
                self._pieces.task_done()


def streaming(lab, name, *replies):
    return lab.plain(name, llm_config={"config_list": [lab.config(name, *replies)], "stream": True})


def test_a_chat_has_autogens_shape(lab, capsys):
    lab.plain("a").initiate_chat(lab.bot("b", "two\nlines"), message="hi", max_turns=1)
    assert capsys.readouterr().out == f"a (to b):\n\nhi\n\n{RULE}\nb (to a):\n\ntwo\nlines\n\n{RULE}\n"


async def test_each_line_of_parallel_chats_names_its_chat(lab, capsys):
    user = lab.plain("user")
    await agentflow.a_initiate_chats([entry(user, lab.bot(n, f"{n}1\n{n}2"), chat_id=n, silent=False) for n in "xy"])
    lines = capsys.readouterr().out.splitlines()
    assert {line[:3] for line in lines} == {"[x]", "[y]"}
    for n in "xy":
        start = lines.index(f"[{n}] {n} (to user):")
        assert lines[start + 1 : start + 6] == [f"[{n}]", f"[{n}] {n}1", f"[{n}] {n}2", f"[{n}]", f"[{n}] {RULE}"]


def test_calls_results_and_images_are_put_in_words(lab, capsys):
    user = lab.plain("user", function_map={"add": lambda a, b: a + b})
    parts = [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}},
    ]
    bot = lab.bot("bot", tool_calls(("add", {"a": 1, "b": 2})), "three")
    user.initiate_chat(bot, message={"content": parts}, max_turns=2)
    out = capsys.readouterr().out
    assert "\n\nlook\n<image>\n\n" in out
    assert '\n\nCalls add (call_0) with {"a": 1, "b": 2}\n\n' in out
    assert "\n\nResult of call_0:\n3\n\n" in out


async def test_nothing_in_a_message_or_a_name_is_obeyed(lab, capsys):
    evil = "\x1b]0;x\x07\r\x9b\u202e\n"
    calls = [{"id": evil, "function": {"name": evil, "arguments": evil}}, "not a call"]
    results = {"content": evil, "role": "tool", "tool_responses": [{"tool_call_id": evil, "content": evil}]}
    speaker, other = lab.plain(evil), lab.plain("other")
    other.register_reply(agentflow.Agent, lambda *_, **__: (True, results))
    loud = entry(speaker, other, {"content": evil, "tool_calls": calls}, chat_id=evil, silent=False)
    await agentflow.a_initiate_chats([loud, entry(lab.plain("a"), lab.plain("b"), chat_id="silent")])
    lines = capsys.readouterr().out.split("\n")[:-1]
    assert all(line.isprintable() and line.startswith("[\\x1b]0;x\\x07\\r\\x9b\\u202e\\n]") for line in lines)
    assert len(lines) > 10


def test_a_streamed_reply_comes_in_pieces_and_once(lab):
    with IOStream.set_default(stream := Recorder()):
        lab.plain("a").initiate_chat(streaming(lab, "b", "abcdefgh"), message="hi", max_turns=1)
    assert stream.parts[1:] == ["abcd", "efgh", f"\n\nb (to a): (streamed above)\n\n{RULE}\n"]


def test_a_lone_streamed_reply_ends_its_line(lab, capsys):
    streaming(lab, "b", "abcd\x1bfgh").generate_reply([{"role": "user", "content": "hi"}])
    assert capsys.readouterr().out == "abcd\\x1bfgh\n"


def test_a_reply_that_a_hook_changed_is_printed_as_sent(lab, capsys):
    bot = streaming(lab, "b", "draft")
    bot.register_hook("process_message_before_send", lambda message, **_: "final")
    lab.plain("a").initiate_chat(bot, message="hi", max_turns=1)
    assert capsys.readouterr().out.endswith(f"draft\n\nb (to a):\n\nfinal\n\n{RULE}\n")


async def test_a_retried_stream_starts_a_new_line(lab, capsys, monkeypatch):
    set_limits(monkeypatch, backoff=lambda retries: 0)
    model = Speaking()
    chat = asyncio.create_task(model.chat(lab, "b", "a"))
    await model.say("bro", agentflow.ModelUnavailable("cut"), "whole", None)
    await chat
    assert "\nbro\nwhole\n\nb (to a): (streamed above)" in capsys.readouterr().out


async def test_streams_at_the_same_time_do_not_mix(lab, capsys):
    first, second = Speaking(), Speaking()
    x, y = asyncio.create_task(first.chat(lab, "x", "z")), asyncio.create_task(second.chat(lab, "y", "z"))
    await first.say("")
    await second.say("")
    capsys.readouterr()
    for _ in range(2):
        await first.say("A")
        await second.say("B")
    await second.say(None)
    await y
    await first.say("A", None)
    await x
    assert capsys.readouterr().out == f"AA\ny (to z):\n\nBB\n\n{RULE}\nx (to z):\n\nAAA\n\n{RULE}\n"


async def test_parallel_chats_print_streamed_replies_whole(lab, capsys):
    queue = [entry(lab.plain("u"), streaming(lab, n, n * 20), chat_id=n, silent=False) for n in "XY"]
    await agentflow.a_initiate_chats(queue)
    out = capsys.readouterr().out
    assert f"[X] {'X' * 20}\n" in out and out.count("XXXX") == 5


async def test_an_own_stream_gets_everything_off_the_loop(lab, capsys):
    with IOStream.set_default(stream := Recorder()):
        await lab.plain("a").a_initiate_chat(lab.bot("b", "yes"), message="hi", max_turns=1)
    assert "".join(stream.parts) == f"a (to b):\n\nhi\n\n{RULE}\nb (to a):\n\nyes\n\n{RULE}\n"
    assert threading.current_thread() not in stream.threads
    assert capsys.readouterr().out == ""


def test_a_replaced_print_is_called(lab, monkeypatch):
    monkeypatch.setattr("builtins.print", (stream := Recorder()).print)
    lab.plain("a").send("hi", lab.plain("b"))
    assert stream.parts == [f"a (to b):\n\nhi\n\n{RULE}\n"]


@pytest.mark.parametrize("state", ["missing", "closed"])
def test_a_chat_needs_no_stdout(lab, monkeypatch, state):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", None if state == "missing" else closed)
    assert lab.plain("a").initiate_chat(lab.bot("b", "yes"), message="hi", max_turns=1).summary == "yes"


def test_text_that_the_encoding_lacks_is_spelt_out_and_keeps_its_place(program):
    source = "print('before'); agent('a').send('é \\ud800', agent('b')); print('after')"
    out, err = program(source, {"PYTHONIOENCODING": "ascii"}).communicate()
    assert (out.decode(), err) == (f"before\na (to b):\n\n\\xe9 \\ud800\n\n{RULE}\nafter\n", b"")


def test_a_closed_pipe_does_not_fail_a_run(program):
    reading, writing = os.pipe()
    os.close(reading)
    child = program("sys.stderr.write(af.initiate_chats([chat(1, agent('b', 'ok'))])[0].summary)", stdout=writing)
    os.close(writing)
    assert (child.communicate()[1], child.returncode) == (b"ok", 0)


FLOOD = """
    async def beat():
        await asyncio.sleep(0.3)
        open("alive", "w").close()
    async def main():
        await asyncio.gather(af.a_initiate_chats([chat(1, agent("b", "é" * 200_000))]), beat())
    asyncio.run(main())
"""


async def test_a_stalled_pipe_does_not_stall_the_loop_and_loses_nothing(program):
    child = program(FLOOD, {"PYTHONIOENCODING": "utf-8"})
    await eventually(Path("alive").exists)
    assert child.poll() is None
    out, _ = await asyncio.to_thread(child.communicate)
    assert out.decode().count("é") == 200_000


async def test_nor_does_a_stalled_terminal(terminal):
    screen = terminal(FLOOD, PYTHONIOENCODING="utf-8")
    await eventually(Path("alive").exists)
    assert screen.child.poll() is None
    screen.finish()
    assert screen.raw.decode().count("é") == 200_000


async def test_ctrl_c_ends_a_program_whose_pipe_has_stalled(program):
    child = program(FLOOD)
    await eventually(Path("alive").exists)
    child.send_signal(2)
    await eventually(lambda: child.poll() is not None)
    assert child.stderr.read().endswith(b"KeyboardInterrupt\n")


@pytest.mark.parametrize("streams", [False, True])
def test_a_replaced_stdout_is_written_on_the_thread_of_a_sync_chats_caller(lab, monkeypatch, streams):
    threads, window = set(), io.StringIO()
    window.write = lambda text: threads.add(threading.current_thread()) or io.StringIO.write(window, text)
    monkeypatch.setattr(sys, "stdout", window)
    lab.plain("a").initiate_chat(streaming(lab, "b") if streams else lab.bot("b"), message="hi", max_turns=1)
    reply = "b(hi)\n\nb (to a): (streamed above)" if streams else "b (to a):\n\nb(hi)"
    assert window.getvalue() == f"a (to b):\n\nhi\n\n{RULE}\n{reply}\n\n{RULE}\n"
    assert threads == {threading.current_thread()}
