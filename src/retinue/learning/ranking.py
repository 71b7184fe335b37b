"""Ranks options by Thompson sampling, on evidence that fades."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from retinue.learning.evidence import Trial

FADING = 0.993
"""What is left of a trial's weight after each later run, so half goes in about a hundred."""
_SHARPNESS = 2
"""Counts each trial twice in a draw. Faded evidence would otherwise be explored too much."""
_HEAD_START = 10
"""The successes that a tool has in hand over its alternatives."""
_TYPICAL_TRIALS = 10
"""A passage starts with so many trials at the average of all passages."""
_NEXT_PLACE = 0.8
"""A passage must fare this much worse than the next in relevance to fall behind it."""

chance = random.Random()
"""Tests and benchmarks seed it."""


class Tally(NamedTuple):
    good: float = 0
    bad: float = 0

    @property
    def rate(self) -> float:
        return (self.good + 1) / (self.good + self.bad + 2)

    @property
    def share(self) -> float:
        """Of the trials alone, where `rate` also allows for how few they are."""
        return self.good / (self.good + self.bad)

    def plus(self, good: float, bad: float = 0) -> Tally:
        return Tally(self.good + good, self.bad + bad)


def tallies(trials: Sequence[Trial]) -> dict[str, Tally]:
    ages: dict[str, int] = {}
    counted: defaultdict[str, Tally] = defaultdict(Tally)
    for each in reversed(trials):
        weight = FADING ** ages.setdefault(each.run, len(ages))
        good = weight * each.outcome
        counted[each.option] = counted[each.option].plus(good, weight - good)
    return dict(counted)


class Ranking(NamedTuple):
    """Each method gives positions in `options`, best first. Ties keep their order."""

    tallies: Mapping[str, Tally]
    explores: bool

    def of_equals(self, options: Sequence[str], favourite: str | None = None) -> list[int]:
        own = (self._tally(each).plus(_HEAD_START * (each == favourite)) for each in options)
        return _best_first([self._draw(each) for each in own])

    def of_passages(self, options: Sequence[str]) -> list[int]:
        """They come in order of relevance, which still counts for most."""
        overall = Tally(*map(sum, zip(*self.tallies.values(), strict=True))).rate
        start = _TYPICAL_TRIALS * overall, _TYPICAL_TRIALS * (1 - overall)
        draws = [self._draw(self._tally(each).plus(*start)) for each in options]
        # With no evidence, there is nothing to explore for.
        draws = draws if self.tallies else [1] * len(options)
        return _best_first([draw * _NEXT_PLACE**place for place, draw in enumerate(draws)])

    def _tally(self, option: str) -> Tally:
        return self.tallies.get(option, Tally())

    def _draw(self, tally: Tally) -> float:
        if not self.explores:
            return tally.rate
        return chance.betavariate(1 + _SHARPNESS * tally.good, 1 + _SHARPNESS * tally.bad)


def _best_first(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda position: -scores[position])
