"""Where tools come from, when they are not Python functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Protocol

from retinue.tools.tool import Tool


class Connection(Protocol):
    """A source's live state in one actor. Any task of its loop may use it, or close it."""

    def tools(self) -> tuple[Tool, ...]:
        """The tools as they are now: the same tuple for as long as nothing changes."""

    async def aclose(self) -> None: ...


class ToolSource(ABC):
    """The definition of a set of tools. It holds no live state."""

    complete: bool = True
    """False when connecting may reveal tools that `declared` does not know."""

    @abstractmethod
    def declared(self) -> tuple[Tool, ...]:
        """What is known without connecting."""

    @abstractmethod
    async def connect(self) -> Connection:
        """Raises ConfigError if the source cannot be used."""
