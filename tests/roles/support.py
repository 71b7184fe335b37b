"""What the tests of roles share."""

from retinue.protocol.chat import ToolResult
from retinue.testing import Answer


def results(prompt):
    """The text of each tool result in a prompt."""
    return [turn.text for turn in prompt.turns if isinstance(turn, ToolResult)]


def together(*replies):
    """One reply that makes all of these tool calls."""
    return Answer(tool_calls=tuple(call for reply in replies for call in reply.tool_calls))


def look(query: str) -> str:
    """Looks something up."""
    return f"found {query}"


def broken(query: str) -> str:
    """Always fails."""
    raise OSError("the disk is on fire")
