from agentflow import ConversableAgent


class KnownByName(ConversableAgent):
    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


def test_an_agent_in_a_list_of_triggers_is_compared_with_the_sender_alone(lab):
    friend, stranger = (KnownByName(name, llm_config=False) for name in ("friend", "stranger"))
    bot, said = lab.plain("bot", default_auto_reply="who?"), [{"role": "user", "content": "hi"}]
    bot.register_reply([friend], lambda *_, **__: (True, "hello"))
    assert [bot.generate_reply(said, sender) for sender in (friend, stranger)] == ["hello", "who?"]
