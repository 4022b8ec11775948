import pytest

from agentflow import GroupChat, GroupChatManager


class Team:
    """A user who says "ok", two echoing models `a` and `b`, and their manager. With `chair`, a model picks."""

    def __init__(self, lab, rounds=3, *, chair=None, cls=GroupChat, manager=None, **options):
        self.user, self.a, self.b = lab.plain("user", default_auto_reply="ok"), lab.bot("a"), lab.bot("b")
        options.setdefault("speaker_selection_method", "round_robin" if chair is None else "auto")
        self.group = cls([self.user, self.a, self.b], [], rounds, **options)
        llm_config = chair is not None and lab.config("chair", *chair)
        self.manager = GroupChatManager(self.group, llm_config=llm_config, **manager or {})

    def entry(self, message="go", **keys):
        return {"sender": self.user, "recipient": self.manager, "message": message, "silent": True} | keys

    def chat(self, message="go", **keys):
        return self.user.initiate_chat(self.manager, message=message, **keys)

    @property
    def speakers(self):
        return [message["name"] for message in self.group.messages]


@pytest.fixture
def team(lab):
    return lambda *args, **options: Team(lab, *args, **options)
