"""A planner splits a topic, a reader studies each part, a writer and a critic take turns, and a report ends it.

    agentflow run examples/research.py --input topic="ocean tides" --budget-usd 0.50

That needs OPENAI_API_KEY or OPENAI_BASE_URL.
"""

import asyncio
import os

from pydantic import BaseModel, Field

import agentflow

MODEL = {"model": os.environ.get("OPENAI_MODEL") or "gpt-5.4-mini"}
planner = agentflow.AssistantAgent("planner", "Split the topic into three short questions.", llm_config=MODEL)
reader = agentflow.AssistantAgent("reader", "Answer in one sentence.", llm_config=MODEL)
writer = agentflow.AssistantAgent("writer", "Write one short paragraph.", llm_config=MODEL)
editor = agentflow.AssistantAgent("editor", "Give the text a short title.", llm_config=MODEL)
critic = agentflow.AssistantAgent("critic", "Judge the paragraph. Give one sentence of advice.", llm_config=MODEL)


class Plan(BaseModel):
    questions: list[str] = Field(min_length=1, max_length=3)


class Review(BaseModel):
    advice: str
    is_good: bool


@agentflow.flow
async def research(topic: str, rounds: int = 2) -> str:
    plan = (await planner.a_ask(topic, output_type=Plan)).output
    notes = await asyncio.gather(*(reader.a_ask(question) for question in plan.questions))
    draft = (await writer.a_ask("Sum up these notes:\n" + "\n".join(note.summary for note in notes))).summary
    for _ in range(rounds):
        review = (await critic.a_ask(draft, output_type=Review)).output
        if review.is_good:
            return f"{(await editor.a_ask(draft)).summary}\n\n{draft}"
        draft = (await writer.a_ask(f"{draft}\n\nWrite this again. {review.advice}")).summary
    return f"A draft that the critic has not approved:\n{draft}"
