import json
from pathlib import Path

import pytest

from agentflow import ConfigError, ConversableAgent, GroupChat, GroupChatManager, LLMConfig, initiate_chats
from agentflow.agentchat.contrib.captainagent.agent_builder import AgentBuilder
from agentflow.agentchat.contrib.society_of_mind_agent import SocietyOfMindAgent
from agentflow.testing import ScriptedModel, http_error
from tests.support.lab import contents, entry

MEMBER = {"name": "Poet", "description": "Writes.", "system_message": "Rhyme."}


def society(model, **options):
    members = [ConversableAgent(name, llm_config=model.llm_config, human_input_mode="NEVER") for name in "ab"]
    group = GroupChat(members, [], max_round=3, speaker_selection_method="round_robin")
    return SocietyOfMindAgent("society", GroupChatManager(group, silent=True), **options)


def heard(request):
    return "(" + " ".join(message["content"] for message in request["messages"][1:]) + ")"


def test_concurrent_chats_share_a_society_and_pay_for_its_group():
    agent, user = society(ScriptedModel(default=heard, price=(1, 1))), ConversableAgent("user")
    results = initiate_chats(
        [entry(user, agent, f"q{n}", chat_id=n, prerequisites=[]) for n in range(20)], max_concurrency=20
    )
    assert [result.summary for result in results] == [f"(q{n} (q{n}))" for n in range(20)]
    assert all(result.cost["usage_excluding_cached_inference"]["total_cost"] > 0 for result in results)


def test_the_group_hears_the_outer_chat_and_not_its_own_earlier_talk():
    model = ScriptedModel("inner1", "inner2", "inner3", "inner4")
    agent = society(model, response_preparer=lambda agent, messages: f"{len(messages)} said")
    [result] = initiate_chats([entry(ConversableAgent("user", default_auto_reply="more"), agent, max_turns=2)])
    assert contents(result) == ["hi", "3 said", "more", "3 said"]
    assert heard(model.requests[2]) == "(hi 3 said more)"


def test_a_failure_in_the_group_is_raised_and_the_run_resumes():
    with ScriptedModel("one", http_error(400), "two", heard) as model:
        queue = [entry(ConversableAgent("user"), society(model, llm_config=model.llm_config))]
        with pytest.raises(Exception, match="scripted error"):
            initiate_chats(queue, run_id="r", store="runs.db")
        assert initiate_chats(queue, run_id="r", store="runs.db")[0].summary == "(society: hi\n\na: one\n\nb: two)"


def test_a_team_is_built_saved_without_keys_and_loaded():
    with ScriptedModel(
        "Here:\n1. Data Analyst\n2. Poet, Cook", "Count.", "Counts.", "Rhyme.", "Rhymes.", "YES"
    ) as model:
        builder = AgentBuilder(llm_config=model.llm_config, max_agents=2)
        agents, config = builder.build("A task", {"temperature": 0, "api_key": "secret"})
    assert [agent.name for agent in agents] == ["Data_Analyst", "Poet", "Computer_terminal"]
    assert config["coding"] is True
    path = builder.save()
    assert "secret" not in Path(path).read_text()
    again, _ = builder.load(path)
    assert [(a.system_message, a.description) for a in again] == [(a.system_message, a.description) for a in agents]
    assert again[0].llm_config["temperature"] == 0


def test_a_built_team_can_talk(lab, monkeypatch):
    monkeypatch.setenv("OAI_CONFIG_LIST", json.dumps([lab.config("big", "Poet", "Rhyme.", "Rhymes."), lab.config("s")]))
    [poet], _ = AgentBuilder(builder_model=["big"], agent_model="s").build("A task", {}, coding=False)
    assert initiate_chats([entry(ConversableAgent("user"), poet)])[0].summary == "s(hi)"


def test_a_function_goes_to_the_member_that_the_model_chooses():
    def add(a: int) -> int:
        return a + 1

    builder = AgentBuilder(llm_config=ScriptedModel("A, B", "s", "d", "s", "d", "B").llm_config)
    tools = [{"name": "add", "description": "Adds", "function": add}]
    (a, b, terminal), _ = builder.build("A task", {}, tools, coding=False)
    assert ("tools" in a.llm_config, "tools" in b.llm_config, "add" in terminal.function_map) == (False, True, True)


def test_a_file_cannot_name_a_class_a_server_or_the_host(lab):
    builder = AgentBuilder(llm_config=LLMConfig(lab.config("m")))
    team = {
        "agent_configs": [MEMBER],
        "coding": True,
        "default_llm_config": {"base_url": "http://127.0.0.1:1", "top_p": 1},
        "code_execution_config": {"use_docker": False, "work_dir": "/", "timeout": 5},
    }
    _, config = builder.load(config_json=json.dumps(team))
    assert (config["default_llm_config"], config["code_execution_config"]) == ({"top_p": 1}, {"timeout": 5})
    with pytest.raises(ConfigError, match="agent_path"):
        builder.load(config_json=json.dumps(team | {"agent_configs": [MEMBER | {"agent_path": "os/system"}]}))
    with pytest.raises(ConfigError, match="JSON"):
        builder.load(config_json="{")


@pytest.mark.real_model
def test_a_library_offers_the_nearest_profiles():
    library = json.dumps([MEMBER, {"name": "Doctor", "description": "Treats illness."}])
    builder = AgentBuilder(llm_config=ScriptedModel("Physician", "Doctor, Poet").llm_config)
    agents, _ = builder.build_from_library("A task", library, {}, top_k=1, coding=False)
    assert [agent.name for agent in agents] == ["Doctor"]


def test_a_society_goes_on_in_a_session_and_can_be_called_directly():
    model = ScriptedModel("a1", "b1", "a2", "b2", "a3", "b3")
    for message in ("one", "two"):
        initiate_chats(
            [entry(ConversableAgent("user"), society(model), message, clear_history=False)],
            session="s",
            store="runs.db",
        )
    assert heard(model.requests[2]) == "(one b1 two)"
    assert society(model).generate_inner_monologue_reply([{"role": "user", "content": "three"}]) == (True, "b3")


@pytest.mark.parametrize("ending", [" TERMINATE", "\nTERMINATE\n", ""])
def test_a_society_drops_only_the_stop_word_from_its_answer(ending):
    answer = "The lease was TERMINATED. Type TERMINATE to end another."
    agent = society(ScriptedModel("draft", answer + ending))
    assert agent.generate_inner_monologue_reply([{"role": "user", "content": "hi"}]) == (True, answer)
