"""Swarms: groups whose agents hand the conversation to each other, and share context variables."""

from ..._values.left_out import explaining_missing
from ._conditions import (
    ContextStrLLMCondition,
    ExpressionAvailableCondition,
    ExpressionContextCondition,
    StringAvailableCondition,
    StringContextCondition,
    StringLLMCondition,
)
from .context_expression import ContextExpression
from .context_str import ContextStr
from .context_variables import ContextVariables
from .group_tool_executor import ReplyResult
from .handoffs import Handoffs, OnCondition, OnContextCondition
from .targets.function_target import FunctionTarget, FunctionTargetResult
from .targets.group_chat_target import GroupChatConfig, GroupChatTarget
from .targets.transition_target import (
    AgentNameTarget,
    AgentTarget,
    AskUserTarget,
    NestedChatTarget,
    RevertToUserTarget,
    SpeakerSelectionResult,
    StayTarget,
    TerminateTarget,
)

__all__ = [
    "AgentNameTarget",
    "AgentTarget",
    "AskUserTarget",
    "ContextExpression",
    "ContextStr",
    "ContextStrLLMCondition",
    "ContextVariables",
    "ExpressionAvailableCondition",
    "ExpressionContextCondition",
    "FunctionTarget",
    "FunctionTargetResult",
    "GroupChatConfig",
    "GroupChatTarget",
    "Handoffs",
    "NestedChatTarget",
    "OnCondition",
    "OnContextCondition",
    "ReplyResult",
    "RevertToUserTarget",
    "SpeakerSelectionResult",
    "StayTarget",
    "StringAvailableCondition",
    "StringContextCondition",
    "StringLLMCondition",
    "TerminateTarget",
]

__getattr__ = explaining_missing(__name__)
