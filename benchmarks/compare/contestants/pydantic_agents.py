"""pydantic-ai: two agents, each with its message history."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from script import CALLS, INSTRUCTIONS, MODEL, prompt_for

from . import Base


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=self.openai_client()))
        self._agents = [Agent(model, name=name, instructions=text) for name, text in INSTRUCTIONS.items()]

    async def chat(self, opening):
        text, histories = opening, [[], []]
        for call in range(CALLS):
            result = await self._agents[call % 2].run(
                prompt_for(opening, text, call), message_history=histories[call % 2]
            )
            text, histories[call % 2] = result.output, result.all_messages()
        return text

    async def stream(self, opening):
        text, histories = opening, [[], []]
        for call in range(CALLS):
            agent, prompt = self._agents[call % 2], prompt_for(opening, text, call)
            async with agent.run_stream(prompt, message_history=histories[call % 2]) as result:
                async for token in result.stream_text(delta=True, debounce_by=None):
                    yield token
                text = await result.get_output()
            histories[call % 2] = result.all_messages()
