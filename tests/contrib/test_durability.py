"""Retrieval, memory, a society and images in one queue: under a `Runtime`, and after a kill."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from PIL import Image

from agentflow import AssistantAgent, ConversableAgent, GroupChat, GroupChatManager, Runtime, initiate_chats
from agentflow.agentchat.contrib.capabilities.teachability import MemoStore, Teachability
from agentflow.agentchat.contrib.multimodal_conversable_agent import MultimodalConversableAgent
from agentflow.agentchat.contrib.retrieve_user_proxy_agent import RetrieveUserProxyAgent
from agentflow.agentchat.contrib.society_of_mind_agent import SocietyOfMindAgent
from agentflow.testing import ScriptedModel
from tests.contrib.conftest import by_words
from tests.support.lab import entry
from tests.support.python import run_python

SUMMARIES = ["nine days", "noted", "inner", "1 image"]
CALLS = 7


@pytest.fixture(autouse=True)
def files(docs):
    Path("public").mkdir()
    Image.new("RGB", (2, 2)).save("public/dot.png")


def answer(request):
    first, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    if isinstance(last, list):
        return f"{sum(part['type'] == 'image_url' for part in last)} image"
    if first in ("inner", "noted"):
        return first
    if "yes or no" in first:
        return "yes"
    return "nine days" if "nine days" in last else last


def desk(model, who="Kim"):
    def agent(name, kind=ConversableAgent, **options):
        return kind(name, llm_config=model.llm_config, human_input_mode="NEVER", **options)

    config = {"task": "qa", "embedding_function": by_words, "docs_path": "docs"}
    librarian = RetrieveUserProxyAgent("librarian", "NEVER", retrieve_config=config, code_execution_config=False)
    pupil, user = agent("pupil", system_message="noted"), ConversableAgent("user")
    Teachability(embedding_function=by_words).add_to_agent(pupil)
    pupil.update_system_message("noted")
    members = [agent(name, system_message="inner") for name in "ab"]
    manager = GroupChatManager(GroupChat(members, max_round=3, speaker_selection_method="round_robin"))
    viewer = agent("viewer", MultimodalConversableAgent, allow_images=["public"])
    queue = [
        entry(librarian, agent("bot", AssistantAgent), librarian.message_generator, problem="refunds", n_results=1),
        entry(user, pupil, f"Remember that my name is {who}."),
        entry(user, SocietyOfMindAgent("society", manager)),
        entry(user, viewer, "See <img public/dot.png>"),
    ]
    return [keys | {"chat_id": n, "prerequisites": []} for n, keys in enumerate(queue)]


def memos(scope=None):
    return [note for note, _ in MemoStore(scope=scope, embedding_function=by_words).list_memos()]


@pytest.mark.anyio
async def test_under_a_runtime_each_scope_keeps_its_own_memos():
    model, people = ScriptedModel(default=answer), ["Kim", "Lee"]
    async with Runtime({"desk": desk(model, "{who}")}, store="runs.db") as runtime:
        runs = [await runtime.start("desk", inputs={"who": who}, scope=who) for who in people]
        for results in await asyncio.gather(*(run.result() for run in runs)):
            assert [results[n].summary for n in range(4)] == SUMMARIES
    assert [memos(who) for who in people] == [[f"Remember that my name is {who}."] for who in people]


def run_desk(fatal_call=None):
    def reply(request):
        if len(model.requests) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer(request)

    model = ScriptedModel(default=reply)
    results = initiate_chats(desk(model), run_id="r", store="runs.db", max_concurrency=1)
    return [result.summary for result in results], len(model.requests)


@pytest.mark.slow
@pytest.mark.parametrize("fatal_call", [1, 4, 6], ids=["retrieval", "memory", "society"])
def test_a_killed_run_pays_only_for_what_is_left(fatal_call):
    program = f"from tests.contrib.test_durability import run_desk; run_desk({fatal_call})"
    assert run_python("-c", program, preload=(__name__,)).returncode == -signal.SIGKILL
    assert run_desk() == (SUMMARIES, CALLS - fatal_call + 1)
    assert memos() == ["Remember that my name is Kim."]
