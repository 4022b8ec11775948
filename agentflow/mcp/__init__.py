"""The tools of MCP servers as agents' tools. Needs the `mcp` extra."""

from ._connection import ServerError
from ._server import Server, connect

__all__ = ["Server", "ServerError", "connect"]
