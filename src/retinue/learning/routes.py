"""What complaints about a fan-out's cheaper routes do to its next check."""

from __future__ import annotations

from collections.abc import Sequence

from retinue.learning.evidence import Trial

AS_WRITTEN, CHEAPER = "as written", "cheaper"
RUNS_CONSIDERED = 5
_MOST_COMPLAINTS = 2
_LESS_RISK = 5


def complaints_in(trials: Sequence[Trial]) -> int:
    recent = trials[-RUNS_CONSIDERED:]
    return sum(each.option == CHEAPER and each.outcome < 0.5 for each in recent)


def raised(confidence: float, complaints: int) -> float:
    """A check reaches a higher confidence by a larger sample."""
    if not complaints:
        return confidence
    return 1 - (1 - confidence) / float(_LESS_RISK ** min(complaints, _MOST_COMPLAINTS))
