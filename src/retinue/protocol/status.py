"""How runs and tasks end."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

Limit = Literal["usd", "tokens", "seconds", "role", "account"]
"""Which of a budget's limits was reached: one of its totals, a role's cap, or its account."""


class Status(StrEnum):
    """Whether a run is still going and, if not, how it ended. `Cause` gives more detail."""

    RUNNING = "running"
    COMPLETED = "completed"
    OVER_BUDGET = "over_budget"
    EXHAUSTED = "exhausted"
    WAITING = "waiting"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Cause(StrEnum):
    """Why a task or a run ended without an output."""

    BUDGET = "budget"
    DEADLINE = "deadline"
    OVERRUN = "overrun"
    STEPS = "steps"
    TIME = "time"
    STALL = "stall"
    REPEATED_FAILURE = "repeated_failure"
    REPEATED_CALL = "repeated_call"
    LOW_CONFIDENCE = "low_confidence"
    FINAL_STATE = "final_state"
    REFLECTION = "reflection"
    CUT_OFF = "cut_off"
    INVALID_OUTPUT = "invalid_output"
    REFUSAL = "refusal"
    CONTEXT = "context"
    PROVIDER = "provider"
    OUTAGE = "outage"
    """A task's model is out of reach for the whole run. The run itself reports `PROVIDER`."""
    TOOL = "tool"
    ERROR = "error"
    CRASH = "crash"
    STORE = "store"
    PERSON = "person"
    REJECTED = "rejected"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"

    @property
    def status(self) -> Status:
        """The status of a run that ends for this cause."""
        return _STATUS_OF.get(self, Status.FAILED)


def as_reported(cause: Cause) -> Cause:
    """Programs look for one cause whenever a model gave no answer."""
    return Cause.PROVIDER if cause is Cause.OUTAGE else cause


_STATUS_OF = {
    Cause.BUDGET: Status.OVER_BUDGET,
    Cause.DEADLINE: Status.OVER_BUDGET,
    Cause.STEPS: Status.EXHAUSTED,
    Cause.TIME: Status.EXHAUSTED,
    Cause.STALL: Status.EXHAUSTED,
    Cause.REPEATED_FAILURE: Status.EXHAUSTED,
    Cause.REPEATED_CALL: Status.EXHAUSTED,
    Cause.LOW_CONFIDENCE: Status.EXHAUSTED,
    Cause.FINAL_STATE: Status.EXHAUSTED,
    Cause.REFLECTION: Status.EXHAUSTED,
    Cause.CUT_OFF: Status.EXHAUSTED,
    Cause.PERSON: Status.WAITING,
    Cause.CANCELLED: Status.CANCELLED,
}


@dataclass(frozen=True)
class Failed:
    """Stands in for an item that `FanOut(on_error="keep")` could not finish."""

    reason: str


@dataclass(frozen=True)
class Partial:
    """The best answer that a role could give when it ran out of steps or money."""

    answer: Any
