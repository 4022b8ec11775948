"""OpenAI's Agents SDK: two agents, each with its input list."""

from agents import Agent, OpenAIChatCompletionsModel, Runner
from script import CALLS, INSTRUCTIONS, MODEL, prompt_for

from . import Base


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        model = OpenAIChatCompletionsModel(MODEL, self.openai_client())
        self._agents = [Agent(name=name, instructions=text, model=model) for name, text in INSTRUCTIONS.items()]

    async def chat(self, opening):
        text, histories = opening, [[], []]
        for call in range(CALLS):
            items = [*histories[call % 2], {"role": "user", "content": prompt_for(opening, text, call)}]
            result = await Runner.run(self._agents[call % 2], items)
            text, histories[call % 2] = result.final_output, result.to_input_list()
        return text

    async def stream(self, opening):
        text, histories = opening, [[], []]
        for call in range(CALLS):
            items = [*histories[call % 2], {"role": "user", "content": prompt_for(opening, text, call)}]
            result = Runner.run_streamed(self._agents[call % 2], items)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    yield event.data.delta
            text, histories[call % 2] = result.final_output, result.to_input_list()
