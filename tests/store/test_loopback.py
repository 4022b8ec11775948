"""Notices between the processes of a SQLite store."""

import os
import select
import socket
from pathlib import Path

import pytest

from agentflow._store import loopback

FOLDER = Path(".runs.db-listeners")


def heard(line):
    assert select.select([line], [], [], 30)[0]
    return line.receive()


def test_a_notice_reaches_only_those_who_listen_to_its_topic_and_nothing_is_left():
    with loopback.line("runs.db") as sender, loopback.line("runs.db") as reader:
        sender.listen({"other"})
        reader.listen({"news"})
        sender.send([("unheard", "[0]"), ("news", '["two words"]')])
        assert (heard(reader), sender.receive()) == ([("news", '["two words"]')], [])
        assert FOLDER.stat().st_mode & 0o077 == 0
    assert not FOLDER.exists()


def test_a_datagram_without_the_secret_is_dropped():
    with loopback.line("runs.db") as line, socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        line.listen({"news"})
        [file] = FOLDER.iterdir()
        stranger.sendto(b"0" * 32 + b" news [\xff]", ("127.0.0.1", int(file.name.split("-")[1])))
        assert heard(line) == []


def test_the_files_of_a_process_that_died_are_removed():
    with loopback.line("runs.db") as line:
        line.listen({"news"})
        left = FOLDER / f"news-1-{'0' * 32}"
        left.touch()
        os.utime(left, (0, 0))
    assert not FOLDER.exists()


def test_a_folder_that_others_can_read_gets_no_secret():
    FOLDER.mkdir()
    FOLDER.chmod(0o755)
    with pytest.raises(PermissionError), loopback.line("runs.db") as line:
        line.listen({"news"})
    assert list(FOLDER.iterdir()) == []
