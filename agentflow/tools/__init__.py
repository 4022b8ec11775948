"""AG2's tool objects: a function with its name and description, sets of them, and parameters that models never see."""

from .._values.left_out import explaining_missing
from ..function_utils import get_function_schema, load_basemodels_if_needed, serialize_to_str
from .dependency_injection import BaseContext, ChatContext, Depends
from .tool import Tool, tool
from .toolkit import Toolkit

__all__ = [
    "BaseContext",
    "ChatContext",
    "Depends",
    "Tool",
    "Toolkit",
    "get_function_schema",
    "load_basemodels_if_needed",
    "serialize_to_str",
    "tool",
]

__getattr__ = explaining_missing(__name__)
