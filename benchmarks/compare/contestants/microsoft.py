"""Microsoft Agent Framework: two agents, each with a session for each chat."""

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient
from script import CALLS, INSTRUCTIONS, MODEL, prompt_for

from . import Base


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        client = OpenAIChatCompletionClient(MODEL, async_client=self.openai_client())
        self._agents = [Agent(client, text, name=name) for name, text in INSTRUCTIONS.items()]

    async def chat(self, opening):
        text, sessions = opening, [agent.create_session() for agent in self._agents]
        for call in range(CALLS):
            response = await self._agents[call % 2].run(prompt_for(opening, text, call), session=sessions[call % 2])
            text = response.text
        return text

    async def stream(self, opening):
        text, sessions = opening, [agent.create_session() for agent in self._agents]
        for call in range(CALLS):
            prompt, tokens = prompt_for(opening, text, call), []
            async for update in self._agents[call % 2].run(prompt, session=sessions[call % 2], stream=True):
                if token := update.text:
                    tokens.append(token)
                    yield token
            text = "".join(tokens)
