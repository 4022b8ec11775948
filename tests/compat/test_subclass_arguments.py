"""What an override is called with, as AutoGen 0.2.40 and AG2 0.14.1 call it."""

import agentflow
from tests.support.lab import contents, tool_calls


def test_only_outside_a_group_is_generate_reply_given_messages(lab):
    given = []

    class Member(agentflow.ConversableAgent):
        def generate_reply(self, messages=None, sender=None, **keywords):
            given.append(messages and messages[-1]["content"])
            return super().generate_reply(messages, sender, **keywords)

    user, member = lab.plain("user"), Member("bot", llm_config=lab.config("bot"), human_input_mode="NEVER")
    group = agentflow.GroupChat([user, member], max_round=2, speaker_selection_method="round_robin")
    assert user.initiate_chat(member, message="alone", max_turns=1).summary == "bot(alone)"
    assert user.initiate_chat(agentflow.GroupChatManager(group), message="all").summary == "bot(all)"
    assert given == ["alone", None]


def test_overrides_with_ag2s_signatures(lab):
    call_ids = []

    class Runner(agentflow.ConversableAgent):
        def execute_function(self, func_call, call_id=None, verbose=False):
            call_ids.append(call_id)
            return super().execute_function(func_call, call_id=call_id, verbose=verbose)

        def _print_received_message(self, message, sender, skip_head=False):
            super()._print_received_message(message, sender, skip_head)

    runner = Runner("runner", function_map={"f": lambda: "done"}, human_input_mode="NEVER")
    result = runner.initiate_chat(lab.bot("bot", tool_calls(("f", {}))), message="hi", max_turns=2)
    assert (contents(result)[2], call_ids) == ("done", ["call_0"])


def test_an_agent_in_a_text_is_its_name(lab):
    assert f"Ask {lab.plain('Ann')}." == "Ask Ann."
