"""A real MCP server. `python mcp_server.py` speaks stdio, and `python mcp_server.py PORT` streamable HTTP."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import BlobResourceContents, EmbeddedResource

server = MCPServer("shop", log_level="CRITICAL")
arrived = []


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    with Path("added").open("a") as log:
        print(a, b, file=log)
    return a + b


@server.tool(name="shop.refuse")
def refuse(why: str = "out of stock") -> str:
    raise ToolError(why)


@server.tool()
def picture(is_leaflet: bool = False):
    if is_leaflet:
        pdf = BlobResourceContents(uri="shop://leaflet", mime_type="application/pdf", blob="JVBERi0xLjQ=")
        return [EmbeddedResource(resource=pdf), Audio(data=b"a jingle", format="wav")]
    return Image(data=b"not really", format="png")


@server.tool()
def variable(name: str) -> str:
    return str(os.getpid()) if name == "pid" else os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers.get(name, "unset")


@server.tool()
async def meet(party: int) -> str:
    arrived.append(None)
    while len(arrived) < party:
        await anyio.sleep(0.01)
    return "met"


@server.tool()
async def hang(mark: str) -> str:
    Path(f"{mark}.started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(f"{mark}.stopped").touch()


@server.tool()
async def restock(context: Context) -> str:
    server.add_tool(lambda: "42 left", name="count")
    server.remove_tool("die")
    await context.notify_tools_changed()
    return "restocked"


@server.resource("shop://hours")
def hours() -> str:
    return "nine to five"


@server.resource("shop://prices/{item}")
def price(item: str) -> str:
    return f"{item} costs 3"


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
