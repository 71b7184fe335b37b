"""A real MCP server: over stdio, or with `--http PORT` on loopback."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("sums", log_level="CRITICAL")
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(name="math.add", annotations=READ_ONLY)
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool(annotations=READ_ONLY, structured_output=False)
def pid() -> str:
    return str(os.getpid())


@server.tool(annotations=READ_ONLY)
def refuse(ctx: Context) -> str:
    token = ctx.headers["authorization"] if ctx.headers else os.environ["TOKEN"]
    raise ToolError(f"{token} has expired; leaked: {'UNSHARED' in os.environ}")


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    if "--http" in sys.argv:
        listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([listener])
    else:
        server.run()
