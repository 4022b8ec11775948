"""AG2 Classic, with the program that agentflow runs."""

import autogen
from autogen.agentchat.chat import a_initiate_chats
from script import CALLS, INSTRUCTIONS, MODEL

from . import Base


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        self._llm_config = autogen.LLMConfig({"model": MODEL})
        self._agents()

    def _agents(self):
        return [
            autogen.ConversableAgent(
                name,
                instructions,
                llm_config=self._llm_config,
                human_input_mode="NEVER",
                max_consecutive_auto_reply=CALLS // 2,
            )
            for name, instructions in INSTRUCTIONS.items()
        ]

    def _entry(self, message, **keys):
        # Its agents hold the history, so chats that run at once cannot share them.
        writer, critic = self._agents()
        return {"sender": critic, "recipient": writer, "message": message, "silent": True, **keys}

    async def chats(self, openings):
        results = await a_initiate_chats([self._entry(text, chat_id=n) for n, text in enumerate(openings)])
        return [result.summary for result in results.values()]

    async def graph(self, nodes, limit):
        await a_initiate_chats(
            [
                self._entry(node.opening, chat_id=number, prerequisites=node.prerequisites, max_turns=1)
                for number, node in enumerate(nodes)
            ]
        )
