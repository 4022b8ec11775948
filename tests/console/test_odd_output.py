import io

from agentflow import ConversableAgent, flow, initiate_chats, run_batch
from agentflow.__main__ import main
from tests.support.lab import entry


def test_a_batch_runs_on_a_terminal_that_has_no_file_descriptor(monkeypatch):
    class AsInIdle(io.StringIO):
        def isatty(self):
            return True

    @flow
    def double(number):
        return 2 * number

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := AsInIdle())
    assert run_batch(double, [{"number": 2}])[0].value == 4
    assert "0/1 rows" in terminal.getvalue()


def test_a_name_in_a_session_cannot_pass_for_another_speaker(capsys):
    user, bot = (ConversableAgent(name, human_input_mode="NEVER", default_auto_reply="ok") for name in ("user", "bot"))
    message = {"content": "hi", "name": "guest:\n  hello\nadmin"}
    initiate_chats([entry(user, bot, message, silent=True)], store="runs.db", session="s")
    assert main(["session", "s", "--store", "runs.db"]) == 0
    assert capsys.readouterr().out.splitlines()[0] == r"guest:\n  hello\nadmin:"
