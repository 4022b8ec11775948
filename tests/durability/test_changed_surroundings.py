"""What changes beside the queue itself: the inputs of its tools, and the store's file."""

import datetime
import enum
import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import pytest

import agentflow
from agentflow import RunChanged, Store, StoreError, ToolContext, a_initiate_chats
from tests.support.lab import entry, tool_calls
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio

Size = enum.Enum("Size", "SMALL LARGE")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Path("a"), Path("b")),
        (datetime.date(2030, 1, 1), datetime.date(2030, 1, 2)),
        (uuid.UUID(int=1), uuid.UUID(int=2)),
        (Decimal("1.5"), Decimal("2.5")),
        (Size.SMALL, Size.LARGE),
    ],
)
async def test_a_tools_inputs_count_by_value(lab, tmp_path, first, second):
    def look(context: ToolContext) -> str:
        return str(context.inputs["what"])

    user, bot = lab.plain("user"), lab.bot("bot", tool_calls(("look", {})))
    agentflow.register_function(look, caller=bot, executor=user, description="Look")

    def run(what):
        queue = [entry(user, bot, max_turns=2)]
        return a_initiate_chats(queue, inputs={"what": what}, store=tmp_path / "runs.db", run_id="r")

    assert await run(first) == await run(first)
    with pytest.raises(RunChanged, match="inputs"):
        await run(second)
    assert lab.calls == 2


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_nothing_is_paid_for_on_a_store_whose_file_is_gone(lab, tmp_path, monkeypatch, is_replaced):
    set_limits(monkeypatch, UNCHECKED_SECONDS=0)
    path, queue = tmp_path / "runs.db", [entry(lab.plain("user"), lab.bot("bot"))]
    await a_initiate_chats(queue, store=tmp_path / "other.db")
    async with Store(path) as store:
        await a_initiate_chats(queue, store=store)
        for file in tmp_path.glob("runs.db*"):
            file.unlink()
        if is_replaced:
            shutil.copy(tmp_path / "other.db", path)
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await a_initiate_chats(queue, store=store)
    assert lab.calls == 2
    await a_initiate_chats(queue, store=path, run_id="anew")
    assert (await Store(path).load("anew")).status == "done"
