"""One request and its answer, as users see them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from retinue.journal.transcript.stored import Kind
from retinue.protocol.chat import ToolCall, ToolSpec, Usage


class SentFile(NamedTuple):
    """An image or a document that went with a turn."""

    name: str
    media_type: str
    size: int | None
    """In bytes. None for one that a gateway's client gave by its address."""


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: Literal["user", "assistant", "tool", "system"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """For a tool's result: the call that it answers."""
    failed: bool = False
    files: tuple[SentFile, ...] = ()


@dataclass(frozen=True)
class Exchange:
    """One request to a model, and what came of it."""

    role: str
    step: str
    model: str
    at: datetime
    seconds: float
    usage: Usage
    usd: Decimal
    is_unconfirmed: bool = False
    """No usage arrived, so `usage` and `usd` are the worst case, which was charged."""
    kind: Kind = "task"
    items: tuple[Any, ...] = ()
    """The keys of the items that it was for, in the outermost fan-out."""
    outcome: Literal["answered", "rejected", "failed", "reused"] = "answered"
    reason: str = ""
    """Why the request failed, or why its answer was not used."""
    task_failure: str = ""
    """Why its task ended without a result, unless a resume has finished it since."""
    is_fallback: bool = False
    is_batched: bool = False
    instructions: str | None = None
    """None if they are not known, and then `notes` says why."""
    tools: tuple[ToolSpec, ...] = ()
    must_answer: bool = False
    """The tools were listed, but could not be called."""
    schema: dict[str, Any] | None = None
    output_cap: int | None = None
    turns: tuple[Turn, ...] = ()
    answer: Turn | None = None
    notes: tuple[str, ...] = ()
    """Whatever is missing here, or is not shown as it was sent."""

    @property
    def went_wrong(self) -> bool:
        """Whether it failed, its answer was not used, or its task failed."""
        return self.outcome in ("failed", "rejected") or bool(self.task_failure)
