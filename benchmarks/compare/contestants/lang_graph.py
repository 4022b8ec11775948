"""LangGraph: a `StateGraph` with a node for each agent, and with a store its SQLite saver."""

import operator
import uuid
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from openai import DefaultAioHttpClient
from script import CALLS, INSTRUCTIONS, MODEL

from . import Base


class Summaries(TypedDict):
    summaries: Annotated[dict[int, str], operator.or_]


class Contestant(Base):
    def __init__(self, **setup):
        super().__init__(**setup)
        self._model = ChatOpenAI(model=MODEL, http_async_client=DefaultAioHttpClient() if self.tuned else None)
        self._builder = builder = StateGraph(MessagesState)
        for name in INSTRUCTIONS:
            builder.add_node(name, self._agent(name))
        builder.add_edge(START, "writer").add_edge("writer", "critic")
        builder.add_conditional_edges("critic", lambda state: END if len(state["messages"]) > CALLS else "writer")
        self._chat = builder.compile()

    def _agent(self, name):
        async def speak(state):
            seen = [(AIMessage if m.name == name else HumanMessage)(m.content) for m in state["messages"]]
            reply = await self._model.ainvoke([SystemMessage(INSTRUCTIONS[name]), *seen])
            reply.name = name
            return {"messages": [reply]}

        return speak

    async def open(self, exits):
        if self.store:
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = await exits.enter_async_context(AsyncSqliteSaver.from_conn_string(self.store))
            self._chat = self._builder.compile(checkpointer=saver)

    def _arguments(self, opening):
        return {"messages": [HumanMessage(opening)]}, {"configurable": {"thread_id": uuid.uuid4().hex}}

    async def chat(self, opening):
        return (await self._chat.ainvoke(*self._arguments(opening)))["messages"][-1].content

    async def stream(self, opening):
        async for chunk, _ in self._chat.astream(*self._arguments(opening), stream_mode="messages"):
            if chunk.content:
                yield chunk.content

    async def graph(self, nodes, limit):
        builder = StateGraph(Summaries)
        for number, node in enumerate(nodes):
            builder.add_node(str(number), self._step(number, node))
        for number, node in enumerate(nodes):
            builder.add_edge([str(earlier) for earlier in node.prerequisites] or START, str(number))
        await builder.compile().ainvoke({"summaries": {}}, {"recursion_limit": len(nodes) + 1})

    def _step(self, number, node):
        async def step(state):
            prompt = "\n".join([node.opening, *(state["summaries"][earlier] for earlier in node.prerequisites)])
            reply = await self._model.ainvoke([SystemMessage(INSTRUCTIONS["writer"]), HumanMessage(prompt)])
            return {"summaries": {number: reply.content}}

        return step
