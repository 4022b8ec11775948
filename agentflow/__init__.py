"""Queues of LLM-agent chats, run as parallel, durable graphs, with AutoGen 0.2's API."""

import importlib as _importlib
import typing as _typing

from ._chat.state import CurrentChat, current_chat
from ._chat.step import step
from ._executors.workspaces import scope_folder
from ._queue.entry import QueueEntry
from ._tools.schemas import ToolContext
from ._values.budget import Budget
from ._values.calls import FunctionCall, Model, ModelCall, ModelReply, ModelRequest
from ._values.errors import (
    AgentflowError,
    AlreadyAnswered,
    BudgetExceeded,
    ChatTimeout,
    ConfigError,
    ContextOverflow,
    InputUnavailable,
    InvalidOutput,
    ModelAccessDenied,
    ModelError,
    ModelRefusal,
    ModelTimeout,
    ModelUnavailable,
    RunBusy,
    RunCancelled,
    RunChanged,
    RunNotFound,
    StoreError,
    ToolInDoubt,
)
from ._values.events import Event, Question
from ._values.files import File
from ._values.left_out import explain_missing as _explain_missing
from ._values.rows import RowResult
from ._values.usage import Usage
from .agentchat import (
    Agent,
    AssistantAgent,
    ChatResult,
    ConversableAgent,
    GroupChat,
    GroupChatManager,
    UserProxyAgent,
    a_initiate_chats,
    gather_usage_summary,
    initiate_chats,
    register_function,
)
from .agentchat._batch import a_run_batch, run_batch
from .agentchat._flow import Flow, flow
from .cache import Cache
from .exception_utils import (
    AgentNameConflict,
    AgentNameConflictError,
    InvalidCarryOverType,
    InvalidCarryOverTypeError,
    NoEligibleSpeaker,
    NoEligibleSpeakerError,
    SenderRequired,
    SenderRequiredError,
    UndefinedNextAgent,
    UndefinedNextAgentError,
)
from .llm_config import LLMConfig
from .oai import (
    ModelClient,
    OpenAIWrapper,
    config_list_from_dotenv,
    config_list_from_json,
    config_list_from_models,
    config_list_gpt4_gpt35,
    config_list_openai_aoai,
    filter_config,
    get_config_list,
)

if _typing.TYPE_CHECKING:
    from . import code_utils as code_utils
    from . import coding as coding
    from . import events as events
    from . import fastapi as fastapi
    from . import formatting_utils as formatting_utils
    from . import function_utils as function_utils
    from . import graph_utils as graph_utils
    from . import io as io
    from . import mcp as mcp
    from . import otel as otel
    from . import temporal as temporal
    from . import testing as testing
    from . import token_count_utils as token_count_utils
    from . import tools as tools
    from . import types as types
    from ._runtime import RunHandle, Runtime
    from ._store import Store
    from .agentchat import AgentDescriptionGuard, AgentEligibilityPolicy, SelectionContext, UpdateSystemMessage
    from .agentchat.group import ContextExpression
    from .code_utils import DEFAULT_MODEL, FAST_MODEL

__version__ = "0.2.0"

__all__ = [
    "DEFAULT_MODEL",
    "FAST_MODEL",
    "Agent",
    "AgentDescriptionGuard",
    "AgentEligibilityPolicy",
    "AgentNameConflict",
    "AgentNameConflictError",
    "AgentflowError",
    "AlreadyAnswered",
    "AssistantAgent",
    "Budget",
    "BudgetExceeded",
    "Cache",
    "ChatResult",
    "ChatTimeout",
    "ConfigError",
    "ContextExpression",
    "ContextOverflow",
    "ConversableAgent",
    "CurrentChat",
    "Event",
    "File",
    "Flow",
    "FunctionCall",
    "GroupChat",
    "GroupChatManager",
    "InputUnavailable",
    "InvalidCarryOverType",
    "InvalidCarryOverTypeError",
    "InvalidOutput",
    "LLMConfig",
    "Model",
    "ModelAccessDenied",
    "ModelCall",
    "ModelClient",
    "ModelError",
    "ModelRefusal",
    "ModelReply",
    "ModelRequest",
    "ModelTimeout",
    "ModelUnavailable",
    "NoEligibleSpeaker",
    "NoEligibleSpeakerError",
    "OpenAIWrapper",
    "Question",
    "QueueEntry",
    "RowResult",
    "RunBusy",
    "RunCancelled",
    "RunChanged",
    "RunHandle",
    "RunNotFound",
    "Runtime",
    "SelectionContext",
    "SenderRequired",
    "SenderRequiredError",
    "Store",
    "StoreError",
    "ToolContext",
    "ToolInDoubt",
    "UndefinedNextAgent",
    "UndefinedNextAgentError",
    "UpdateSystemMessage",
    "Usage",
    "UserProxyAgent",
    "a_initiate_chats",
    "a_run_batch",
    "config_list_from_dotenv",
    "config_list_from_json",
    "config_list_from_models",
    "config_list_gpt4_gpt35",
    "config_list_openai_aoai",
    "current_chat",
    "filter_config",
    "flow",
    "gather_usage_summary",
    "get_config_list",
    "initiate_chats",
    "register_function",
    "run_batch",
    "scope_folder",
    "step",
]

# Loaded on first use, to keep `import agentflow` quick.
_LAZY_NAMES = {
    "AgentDescriptionGuard": ".agentchat",
    "AgentEligibilityPolicy": ".agentchat",
    "SelectionContext": ".agentchat",
    "UpdateSystemMessage": ".agentchat",
    "ContextExpression": ".agentchat.group",
    "RunHandle": "._runtime",
    "Runtime": "._runtime",
    "Store": "._store",
    "DEFAULT_MODEL": ".code_utils",
    "FAST_MODEL": ".code_utils",
}
_LAZY_MODULES = (
    "code_utils",
    "coding",
    "events",
    "fastapi",
    "formatting_utils",
    "function_utils",
    "graph_utils",
    "io",
    "logger",
    "mcp",
    "opentelemetry",
    "otel",
    "runtime_logging",
    "retrieve_utils",
    "temporal",
    "testing",
    "token_count_utils",
    "tools",
    "types",
)


# Type checkers would accept any misspelt name if they saw this function.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name in _LAZY_NAMES:
            return getattr(_importlib.import_module(_LAZY_NAMES[name], __name__), name)
        if name in _LAZY_MODULES:
            return _importlib.import_module(f".{name}", __name__)
        raise _explain_missing(__name__, name)
