import asyncio
import json
import socket
from pathlib import Path

import pytest

import agentflow
from agentflow._runtime import previews
from agentflow._values.events import Retry, Token
from tests.support.lab import eventually

pytestmark = pytest.mark.anyio


async def test_a_viewer_hears_only_its_run_and_leaves_nothing_behind():
    store, folder, heard = agentflow.Store("runs.db"), Path("runs.db-viewers"), []
    receiving = asyncio.create_task(previews.receive(store, ("r", "acme"), lambda *reply: heard.append(reply)))
    [file] = await eventually(lambda: list(folder.glob("*")))
    assert folder.stat().st_mode & 0o077 == 0

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as without_secret:
        data = "0" * 32 + json.dumps([0, "c", "bot", "no secret"])
        without_secret.sendto(data.encode(), ("127.0.0.1", int(file.name.split("-")[1])))
    call = {"chat_id": 0, "call_id": "c", "agent": "bot"}
    previews.Previews(previews.Viewers(store), ("r", "globex")).put(Token(text="another scope", **call))
    own = previews.Previews(previews.Viewers(store), ("r", "acme"))
    for event in (Token(text="a", **call), Token(text="😀" * 3000, **call), Retry(error="503", delay=0, **call)):
        own.put(event)
    await eventually(lambda: len(heard) >= 3)
    assert [reply[-1] for reply in heard] == ["a", "😀" * previews.SHOWN_CHARACTERS, ""]

    receiving.cancel()
    await asyncio.wait([receiving])
    assert not folder.exists()
