"""Scores a plan by how others of its shape have fared, once such scores have proved right."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from retinue.learning.evidence import Trial
from retinue.learning.ranking import FADING, Tally

MIN_RUNS = 30
POOR = 0.5
_STANDARD_ERRORS = 3
"""The test is made again after every run, so it must be strict."""
_TYPICAL_TRIALS = 2


@dataclass(frozen=True)
class PlanScores:
    scores: dict[str, float]
    """By shape: the chance that such a plan goes well."""
    accuracy: float | None
    """How often a plan that went well had scored above one that did not. Chance is a half."""
    beats_chance: bool

    @classmethod
    def fit(cls, trials: Sequence[Trial]) -> PlanScores:
        """Each plan is scored from the runs before it alone, so every one is held out."""
        shapes: dict[str, tuple[Tally, int]] = {}
        overall = Tally()

        def faded(shape: str, now: int) -> Tally:
            tally, then = shapes.get(shape, (Tally(), now))
            return Tally(*(each * FADING ** (now - then) for each in tally))

        def score(shape: str, now: int) -> float:
            good, bad = faded(shape, now)
            return (good + _TYPICAL_TRIALS * overall.rate) / (good + bad + _TYPICAL_TRIALS)

        well: list[float] = []
        badly: list[float] = []
        for now, each in enumerate(trials):
            (well if each.outcome >= POOR else badly).append(score(each.option, now))
            shapes[each.option] = faded(each.option, now).plus(each.outcome, 1 - each.outcome), now
            overall = overall.plus(each.outcome, 1 - each.outcome)
        scores = {shape: score(shape, len(trials)) for shape in shapes}
        if not (well and badly):
            return cls(scores, None, False)
        # The Mann-Whitney test.
        badly.sort()
        pairs = len(well) * len(badly)
        accuracy = sum(bisect_left(badly, s) + bisect_right(badly, s) for s in well) / (2 * pairs)
        error = math.sqrt((len(trials) + 1) / (12 * pairs))
        is_clear = accuracy > 0.5 + _STANDARD_ERRORS * error
        return cls(scores, accuracy, is_clear and len(trials) >= MIN_RUNS)

    @property
    def poor(self) -> dict[str, float]:
        """The shapes that are more likely to go badly than well."""
        return {s: p for s, p in self.scores.items() if p < POOR and self.beats_chance}
