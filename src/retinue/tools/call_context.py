"""What a tool call needs from the run that makes it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from retinue.tools.controls import Controls
from retinue.tools.tool import Tool


class CallContext(Protocol):
    """Where a call is made: the run that pays for it, approves it and journals it."""

    async def cache_scope(self) -> str:
        """Keeps apart the remembered results of tools that see the context."""

    async def controls(self) -> Controls: ...

    async def attempt(
        self, tool: Tool, arguments: dict[str, Any], run: Callable[[object], Awaitable[Any]]
    ) -> Any:
        """Makes one real attempt, usually by awaiting `run(context)`."""

    async def ranked(self, tool: Tool, options: Sequence[Tool]) -> list[Tool] | None:
        """A tool's alternatives, and perhaps itself, best first. None if nothing is learned."""

    def note_outcome(self, tool: Tool, option: Tool, worked: bool) -> None:
        """How a tool, or one of its alternatives, did."""
