"""Programs as users write them. They are not run: `mypy` and `pyright` must accept them, and see these types."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, assert_type

from pydantic import BaseModel

import agentflow
from agentflow import (
    Agent,
    AssistantAgent,
    Budget,
    BudgetExceeded,
    Cache,
    ChatResult,
    ConversableAgent,
    Event,
    GroupChat,
    GroupChatManager,
    LLMConfig,
    Question,
    Runtime,
    Store,
    UserProxyAgent,
)
from agentflow.coding import LocalCommandLineCodeExecutor

config = {"config_list": [{"model": "gpt-4o-mini"}], "temperature": 0}
writer = AssistantAgent("writer", llm_config=config, silent=True)
critic = ConversableAgent("critic", "Find faults.", llm_config=LLMConfig(model="gpt-4o"), human_input_mode="NEVER")
user = UserProxyAgent(
    "user",
    is_termination_msg=lambda message: "DONE" in message["content"],
    code_execution_config={"executor": LocalCommandLineCodeExecutor(work_dir="work")},
)
assert_type(writer, AssistantAgent)
assert_type(critic, ConversableAgent)
assert_type(user.name, str)


@user.register_for_execution(idempotent=True)
@writer.register_for_llm(description="Today's price of a share.")
def price(symbol: Annotated[str, "Such as ACME"]) -> float:
    return 12.5


assert_type(price("ACME"), float)


def two_agents() -> None:
    with Cache.disk() as cache:
        result = user.initiate_chat(writer, message="Write a poem.", max_turns=2, cache=cache)
    assert_type(result, ChatResult)
    print(result.summary, result.chat_history[-1]["content"])


def group() -> None:
    chat = GroupChat([user, writer, critic], messages=[], max_round=6, speaker_selection_method="round_robin")
    manager = GroupChatManager(chat, llm_config=config)
    assert_type(manager.groupchat.agent_names, list[str])
    user.initiate_chat(manager, message="Begin.")


async def queue() -> None:
    def show(event: Event) -> None:
        if event.type == "token":
            assert_type(event.text, str)

    async def approve(question: Question) -> str:
        return "yes"

    try:
        results = await agentflow.a_initiate_chats(
            [
                {"chat_id": 1, "sender": user, "recipient": writer, "message": "Draft it.", "max_turns": 1},
                {"chat_id": 2, "sender": user, "recipient": critic, "message": "Review it.", "prerequisites": [1]},
            ],
            store=Store("runs.db"),
            budget=Budget(calls=20),
            on_error="continue",
            on_event=show,
            human=approve,
        )
    except BudgetExceeded as error:
        assert_type(error.results[1], ChatResult)
    else:
        assert_type(results[2], ChatResult)


def queue_in_a_variable() -> None:
    chats = [{"recipient": agent, "message": "Hello", "max_turns": 1} for agent in (writer, critic)]
    assert_type(user.initiate_chats(chats), list[ChatResult])


class Verdict(BaseModel):
    score: int


async def typed_answers() -> None:
    assert_type(critic.ask("Score it.", output_type=Verdict).output, Verdict)
    assert_type((await critic.a_ask("List its faults.", output_type=list[str])).output, list[str])


class Echo(ConversableAgent):
    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, llm_config=False, **options)
        self.register_reply([Agent, None], Echo.echo)

    def echo(self, messages: list[dict[str, Any]], sender: Agent, config: None) -> tuple[bool, str]:
        return True, messages[-1]["content"]


participant: Agent = assert_type(Echo("echo"), Echo)


def names_that_load_on_first_use(runtime: agentflow.Runtime) -> None:
    assert_type(runtime, Runtime)
    assert_type(runtime.store, Store)
    assert_type(agentflow.coding.CodeBlock(code="1", language="python").code, str)
    assert_type(agentflow.token_count_utils.count_token("Hello"), int)


class Parrot:
    async def complete(self, request: agentflow.ModelRequest) -> AsyncIterator[str | agentflow.ModelReply]:
        yield request.messages[-1]["content"]
        yield agentflow.ModelReply({"role": "assistant"}, agentflow.Usage("parrot", 1, 1))


async def count(call: agentflow.ModelCall | agentflow.FunctionCall, proceed: Callable[[Any], Awaitable[Any]]) -> Any:
    if call.kind == "tool":
        state = agentflow.current_chat().state
        state[call.name] = state.get(call.name, 0) + 1
    return await proceed(call)


model: agentflow.Model = Parrot()
ConversableAgent("parrot", llm_config={"model_client": model}).ask("Hello", middleware=[count])


class InAutoGensStyle:
    def create(self, params: dict[str, Any]) -> agentflow.ModelClient.ModelClientResponseProtocol:
        raise NotImplementedError

    def message_retrieval(self, response: Any) -> list[str]:
        return [response.choices[0].message.content]

    def cost(self, response: Any) -> float:
        return 0

    @staticmethod
    def get_usage(response: Any) -> dict[str, Any]:
        return dict.fromkeys(agentflow.ModelClient.RESPONSE_USAGE_KEYS)


client: agentflow.ModelClient = InAutoGensStyle()
