import asyncio
import copy
from pathlib import Path

import pytest

from agentflow import ConversableAgent, LLMConfig

A, B = {"model": "a", "api_key": "hush", "tags": ["x"]}, {"model": "b", "base_url": "http://u:hush@127.0.0.1:1"}


def test_every_spelling_gives_the_same_dict():
    Path("list").write_text(repr(A))
    for config in [
        LLMConfig(A, temperature=0),
        LLMConfig(config_list=[A], temperature=0, timeout=None),
        LLMConfig(config_list=A, temperature=0),
        LLMConfig(**A, temperature=0),
        LLMConfig.from_json(path=Path("list"), temperature=0),
        LLMConfig.ensure_config({"config_list": [A], "temperature": 0}),
        LLMConfig(A, B, temperature=0).where(tags="x"),
        LLMConfig(A, B, temperature=0).where(model="b", exclude=True),
    ]:
        assert dict(config) == config.model_dump() == {"temperature": 0, "config_list": [A]}


def test_attributes_and_copies():
    config = LLMConfig(A)
    other = copy.deepcopy(config)
    other.temperature = 1
    other.config_list[0].tags.append("y")
    assert (config.temperature, other["temperature"], config.config_list[0].tags, A["tags"]) == (None, 1, ["x"], ["x"])
    assert not hasattr(config, "nonsense")


def test_secrets_do_not_print():
    config = LLMConfig(A, B, default_headers={"Authorization": "hush"}, max_tokens=5)
    shown = f"{config} {config!r} {config.config_list}"
    assert "hush" not in shown and "'model': 'a'" in shown and "max_tokens=5" in shown


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (LLMConfig, "at least one"),
        (lambda: LLMConfig("gpt-4o"), "must be a dict"),
        (lambda: LLMConfig({"config_list": [A]}), "whole llm_config"),
        (lambda: LLMConfig(A).where(model="z"), "No model is left"),
        (LLMConfig.from_json, "either"),
    ],
)
def test_mistakes(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.anyio
async def test_with_blocks_nest_and_belong_to_their_task():
    async def current_in(config):
        with config:
            with LLMConfig(model="inner"):
                await asyncio.sleep(0)
            return LLMConfig.get_current_llm_config(), LLMConfig.get_current_llm_config(False)

    configs = [LLMConfig(A), LLMConfig(B)]
    assert await asyncio.gather(*map(current_in, configs)) == [(config, False) for config in configs]
    assert LLMConfig.get_current_llm_config() is None


def test_agents_take_it_directly_or_from_a_with_block(lab):
    config = LLMConfig(lab.config("m"), temperature=0.25)
    with config:
        inside = ConversableAgent("inside", human_input_mode="NEVER")
    for agent in (inside, lab.plain("direct", llm_config=config)):
        assert agent.generate_reply([{"role": "user", "content": "hi"}]) == "m(hi)"
    assert [request["temperature"] for request in lab.requests["m"]] == [0.25, 0.25]
