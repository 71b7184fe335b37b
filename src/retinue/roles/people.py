"""Where a run turns to a person: requests that it waits on, and handover packets."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from retinue.protocol.errors import Stop, Suspended
from retinue.protocol.status import Cause
from retinue.store.journal import Journal, record

PENDING = "pending"
DECISIONS = "decisions"


@dataclass(frozen=True)
class Pending:
    """Something that a waiting run needs a person to approve, reject or answer."""

    id: str
    kind: Literal["tool", "fan_out", "question", "unknown_outcome", "tool_failure"]
    role: str
    text: str
    arguments: dict[str, Any] | None = None
    """The whole arguments of the tool call, if it is about one."""


@dataclass(frozen=True)
class Decision:
    id: str
    approved: bool
    text: str
    """The answer to a question, or the reason for a rejection."""
    at: float


@dataclass(frozen=True)
class Handover:
    """What a person needs to take over a task that did not finish."""

    role: str
    step: str
    cause: Cause
    reason: str
    task: Any
    trajectory: tuple[str, ...]
    """What was tried, in order."""
    best_answer: Any = None


def pending_id(step: str) -> str:
    """Short enough to type."""
    return hashlib.sha256(step.encode()).hexdigest()[:10]


async def decide(journal: Journal, pending: Pending) -> Decision:
    """A person's decision. Until there is one, the request is recorded and the task suspended."""
    if decision := await journal.get(Decision, DECISIONS, pending.id):
        return decision
    await journal.commit(record(PENDING, pending.id, pending))
    raise Suspended(Stop(Cause.PERSON, f"Waiting for a person ({pending.id}): {pending.text}"))
