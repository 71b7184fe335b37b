"""The stored form of feedback."""

from __future__ import annotations

from dataclasses import dataclass

from retinue.store.base import Store
from retinue.store.journal import Journal, Topic


@dataclass(frozen=True)
class Feedback:
    """A score that was given to a run, as `give_feedback` stored it."""

    id: str
    run_id: str
    score: float
    """From 0 to 1. Under a half is a complaint."""
    about: str | None
    """`plan`, `role:NAME` or `tool:NAME`."""
    inferred: bool
    """Whether `about` is a guess from the journal."""
    comment: str
    at: float

    @property
    def is_complaint(self) -> bool:
        """Whether the score is under a half."""
        return self.score < 0.5


FEEDBACK = Topic("feedback", Feedback)


async def read_feedback(store: Store, run_id: str) -> list[Feedback]:
    return await Journal(store, run_id).all(FEEDBACK)
