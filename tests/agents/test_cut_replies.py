"""A reply that the user's own `max_tokens` cut off is kept and marked, and its code never runs."""

import json
from types import SimpleNamespace

import pytest

import agentflow
from agentflow import Cache, GroupChat, GroupChatManager, initiate_chats
from agentflow.__main__ import main
from agentflow.coding import CodeResult, MarkdownCodeExtractor
from tests.support.lab import contents, entry

PLAN = "```sh\nrm data\n```\nNow write it anew:\n```sh\necho new > da"
CUT = {"content": PLAN, "finish_reason": "length"}


class Recorder:
    code_extractor = MarkdownCodeExtractor()

    def __init__(self):
        self.ran = []

    def __deepcopy__(self, memo):
        return self

    def execute_code_blocks(self, code_blocks):
        self.ran += [block.code.strip() for block in code_blocks]
        return CodeResult(exit_code=0, output="")

    def restart(self):
        pass


@pytest.fixture
def executor():
    return Recorder()


@pytest.fixture
def runner(lab, executor):
    return lab.plain("runner", code_execution_config={"executor": executor})


def writer(lab, *replies):
    return lab.plain("writer", llm_config=lab.config("writer", *replies) | {"max_tokens": 20})


def test_the_code_runs_only_when_the_model_has_sent_all_of_it(lab, runner, executor, capsys):
    result = runner.initiate_chat(writer(lab, CUT, PLAN + "ta\n```", "Done."), message="go", max_turns=3)
    assert executor.ran == ["rm data", "echo new > data"]
    assert contents(result)[1] == PLAN and "none of its code was run" in contents(result)[2]
    assert [message.get("truncated") for message in result.chat_history[:4]] == [None, True, None, None]
    assert "truncated" not in json.dumps(lab.requests["writer"])
    assert capsys.readouterr().out.count("This reply was cut off") == 1


def test_a_reply_that_is_cut_off_in_its_thoughts_is_an_error(lab):
    bot = writer(lab, {"content": "<think>\nFirst I", "finish_reason": "length"})
    with pytest.raises(agentflow.ModelError, match="before any answer"):
        initiate_chats([entry(lab.plain("user"), bot)])


def test_a_hook_that_rewrites_the_reply_does_not_make_it_whole(lab, runner, executor):
    bot = writer(lab, CUT)
    bot.register_hook("process_message_before_send", lambda message, **_: message.replace("data", "notes"))
    initiate_chats([entry(runner, bot, max_turns=2)])
    assert not executor.ran


def test_in_a_group_also_after_another_speaker(lab, runner, executor):
    members = [lab.plain("user"), writer(lab, CUT), lab.bot("critic", "Fine."), runner]
    group = GroupChat(members, [], 4, speaker_selection_method="round_robin")
    [result] = initiate_chats([entry(members[0], GroupChatManager(group, llm_config=False))])
    assert not executor.ran and "none of its code was run" in result.summary


def test_as_the_summary_of_a_nested_chat(lab, runner, executor):
    front = lab.plain("front")
    front.register_nested_chats([{"recipient": writer(lab, CUT), "max_turns": 1}], trigger=runner)
    [result] = initiate_chats([entry(runner, front, max_turns=2)])
    assert not executor.ran and "none of its code was run" in contents(result)[2]


def test_as_carryover(lab, runner, executor):
    user = lab.plain("user")
    results = initiate_chats([entry(user, writer(lab, CUT)), entry(user, runner, "Run this.")])
    assert not executor.ran and "none of its code was run" in results[1].summary


def test_from_a_cache(lab, runner, executor):
    bot = writer(lab, CUT)
    with Cache.disk() as cache:
        results = [initiate_chats([entry(runner, bot, max_turns=2, cache=cache)])[0] for _ in range(2)]
    assert (executor.ran, lab.calls, results[1].truncated) == ([], 2, True)


def test_after_a_resume(lab, runner, executor):
    queue = [entry(runner, writer(lab, CUT, 401, "Sorry."), max_turns=2)]
    with pytest.raises(agentflow.ModelAccessDenied):
        initiate_chats(queue, store="runs.db", run_id="r")
    [result] = initiate_chats(queue, store="runs.db", run_id="r")
    assert (executor.ran, result.summary, result.truncated) == ([], "Sorry.", True)


def test_in_a_later_run_of_the_session(lab, runner, executor):
    bot = writer(lab, CUT)
    options = {"store": "runs.db", "session": "s"}
    initiate_chats([entry(runner, bot, clear_history=False)], **options)
    [result] = initiate_chats([entry(bot, runner, "Go on.", clear_history=False)], **options)
    assert not executor.ran and "none of its code was run" in result.summary


@pytest.mark.parametrize("command", [["show"], ["show", "--messages"], ["export", "--format", "md"]])
def test_the_command_line_says_so(lab, capsys, command):
    initiate_chats([entry(lab.plain("user"), writer(lab, CUT))], store="runs.db", run_id="r")
    assert main([*command, "r", "--store", "runs.db"]) == 0
    said = capsys.readouterr().out
    assert "a reply was cut off at its output limit" in said
    assert ("This reply was cut off" in said) == (len(command) > 1)


def test_a_client_of_the_users_own_is_held_to_the_same_rule(lab):
    class Client:
        def __init__(self, config):
            self.message_retrieval = lambda response: ["half"]
            self.cost = self.get_usage = lambda response: None

        def create(self, params):
            return SimpleNamespace(choices=[SimpleNamespace(finish_reason="length")])

    def ask(**limit):
        bot = lab.plain("bot", llm_config={"config_list": [{"model": "m", "model_client_cls": "Client", **limit}]})
        bot.register_model_client(Client)
        return initiate_chats([entry(lab.plain("user"), bot)])[0]

    assert ask(max_tokens=5).truncated
    with pytest.raises(agentflow.ModelError, match="cut off"):
        ask()
