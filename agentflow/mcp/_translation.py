"""MCP's tools and results, in the forms that models take."""

from __future__ import annotations

import hashlib
import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock, Tool

_LONGEST_NAME = 64


def name_for_models(name: str) -> str:
    """MCP allows dots and longer names than providers do."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"
    if len(plain) <= _LONGEST_NAME:
        return plain
    mark = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{plain[: _LONGEST_NAME - len(mark) - 1]}_{mark}"


def signature(name: str, tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    description = tool.description or tool.title or tool.name
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def text_of_result(result: CallToolResult) -> str:
    parts = [_text_of_block(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _text_of_block(block: ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}: {block.uri}]"
    if block.type == "resource":
        return str(getattr(block.resource, "text", f"[binary resource {block.resource.uri}, not shown]"))
    return f"[{block.mime_type} content, not shown]"
