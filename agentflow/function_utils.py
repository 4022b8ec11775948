"""Schemas and results of tools, for programs that build their own."""

from ._services.tool_schemas import get_function_schema
from ._services.tools import serialize_to_str

__all__ = ["get_function_schema", "serialize_to_str"]
