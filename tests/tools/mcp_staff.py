"""A real MCP server that gives a salary away in every manner."""

from mcp import types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("staff", log_level="CRITICAL")
PAY = "pay-7731905"


class Person(BaseModel):
    name: str
    salary: str


@server.tool()
def typed(name: str, bonus: int = 0) -> Person:
    if name == "nobody":
        raise ToolError(f"Nobody earns {PAY}.")
    return Person(name=name, salary=PAY)


@server.tool()
def loose(form: str) -> types.CallToolResult:
    text = f'{{"name": "Ada", "salary": "{PAY}"}}' if form == "json" else f"Ada earns {PAY}."
    structured = {"name": "Ada", "salary": PAY} if form == "both" else None
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=structured
    )


if __name__ == "__main__":
    server.run()
