# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "agentflow-chats[server]",
#     "gguf>=0.17",
#     "huggingface-hub>=1.0",
#     "platformdirs>=4",
#     "xllamacpp>=2026.10",
# ]
#
# [tool.uv.sources]
# agentflow-chats = { path = "..", editable = true }
# ///
"""A support service for any chat front end: handoffs, refunds that staff approve, memory and erasure.

    uv run examples/support_service.py

Point a front end at URL/v1, URL/ag-ui or URL/ai-sdk, or try:

    curl -N URL/ai-sdk -H 'X-Customer: kim' \\
      --json '{"id": "help", "messages": [{"role": "user", "parts": [{"type": "text", "text": "Refund B52."}]}]}'

That refund waits for staff, and its `approvalId` is RUN:QUESTION. Approve it, read the answer, and erase the customer:

    curl URL/runs/RUN/answers -H 'X-Customer: kim' -H 'X-Role: staff' \\
      --json '{"question_id": "QUESTION", "answer": "yes"}'
    curl URL/runs/RUN -H 'X-Customer: kim'
    curl -X DELETE URL/me -H 'X-Customer: kim'

The model is OPENAI_MODEL if OPENAI_API_KEY or OPENAI_BASE_URL is set, and otherwise a small one on this machine.
`customer` and `staff` believe the request's headers. Put your own login there before you serve beyond loopback.
"""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, Header

from agentflow import Budget, ConversableAgent, Runtime, ToolContext, flow, register_function
from agentflow.agentchat import a_initiate_group_chat
from agentflow.agentchat.group import AgentTarget, OnCondition, ReplyResult, StringLLMCondition, TerminateTarget
from agentflow.agentchat.group.patterns import DefaultPattern
from agentflow.fastapi import chat_router, router

MODEL = {"model": os.environ.get("OPENAI_MODEL") or "gpt-4o-mini", "max_tokens": 200, "parallel_tool_calls": False}
PAID = {"kim": {"A17": 20, "B52": 400}}  # It stands for your shop's database.


def refund(order: str, context: ToolContext) -> ReplyResult:
    said = f"Refunded {context.deps.pop(order)} euros." if order in context.deps else "There is no such order."
    return ReplyResult(message=said, target=TerminateTarget())  # This is the turn's answer.


def is_large(context: ToolContext, arguments: dict) -> bool:
    return context.deps.get(arguments["order"], 0) > 50


triage = ConversableAgent("triage", "You greet a shop's customers. Be brief.", llm_config=MODEL)
billing = ConversableAgent("billing", "You refund a shop's orders. Be brief.", llm_config=MODEL)
register_function(refund, caller=billing, executor=billing, description="Refund an order.", needs_approval=is_large)
triage.handoffs.add(OnCondition(target=AgentTarget(billing), condition=StringLLMCondition("It is about a refund.")))
billing.handoffs.add(OnCondition(target=AgentTarget(triage), condition=StringLLMCondition("It is not about money.")))


@flow
async def support(message: str) -> str:
    result, _, _ = await a_initiate_group_chat(DefaultPattern(triage, [triage, billing]), message)
    return result.summary


async def customer(x_customer: Annotated[str, Header()]) -> str:
    return x_customer


async def staff(x_role: Annotated[str, Header()] = "") -> bool:
    return x_role == "staff"


runtime = Runtime({"support": support}, "support.db", budget=Budget(calls=10), deps=lambda name: PAID.get(name, {}))
chat = chat_router(runtime, "support", scope=customer, approver=staff)


@chat.delete("/me", status_code=204)
async def forget_me(name: Annotated[str, Depends(customer)]) -> None:
    await runtime.store.delete_scope(name)


app = FastAPI()
app.include_router(chat)
app.include_router(router(runtime, scope=customer, approver=staff))

if __name__ == "__main__":
    from serving import main

    main("support_service", __doc__)
