"""Finds the figures that have got worse by more than chance would explain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import comb

from retinue.monitoring.statistics.definitions import (
    METRICS,
    Sample,
    Subject,
    format_value,
    title_of,
    value_of,
)

FALSE_ALARMS = 0.01
"""The most that the chance may be of any report at all, when nothing has changed."""
LEAST_RUNS = 5
_NEWEST = (0.1, 0.25, 0.5)
_LEAST_POINTS = 0.05
_LEAST_GROWTH = 1.2
_LEAST_SECONDS = 0.1
_FOLLOWS_THE_MEDIAN = ("latency_p90", "latency_p99")


@dataclass(frozen=True)
class Regression:
    """A metric that is worse in the latest runs than in those before."""

    team: str
    metric: str
    about: str | None
    before: float
    now: float
    runs_before: int
    runs_now: int

    def __str__(self) -> str:
        before, now = (format_value(self.metric, each) for each in (self.before, self.now))
        return (
            f"{title_of(self.metric, self.about, self.team)} is {now} in the latest "
            f"{self.runs_now:,} runs, and was {before} in the {self.runs_before:,} before."
        )


def regressions(series: Mapping[tuple[str, Subject], Sequence[Sample]]) -> tuple[Regression, ...]:
    """Takes each team's samples, oldest first, and gives the surest regression first.

    The unit is the run, because a thousand calls that fail in one run are one event. Teams are
    kept apart, because a change in their mix is no change in any of them.
    """
    tests, candidates = 0, []
    for (team, (metric, about)), parts in series.items():
        if metric in _FOLLOWS_THE_MEDIAN or len(parts) < 2 * LEAST_RUNS:
            continue
        is_bad = _worse_half(metric, parts)
        sizes = {max(int(len(parts) * share), LEAST_RUNS) for share in _NEWEST}
        for size in sizes if any(is_bad) else ():
            tests += 1
            before, now = value_of(metric, parts[:-size]), value_of(metric, parts[-size:])
            if _matters(metric, before, now):
                regression = Regression(team, metric, about, before, now, len(parts) - size, size)
                candidates.append((_p_value(is_bad, size), regression))
    found: dict[object, Regression] = {}
    for p_value, regression in sorted(candidates, key=lambda each: each[0]):
        if p_value * tests <= FALSE_ALARMS:  # Bonferroni's correction
            found.setdefault((regression.team, regression.metric, regression.about), regression)
    return tuple(found.values())


def _worse_half(metric: str, parts: Sequence[Sample]) -> list[bool]:
    """Splits the runs as evenly as ties allow, without looking at their order."""
    sign = -1 if METRICS[metric].more_is_better else 1
    badness = [sign * value_of(metric, [part]) for part in parts]
    levels, counts = zip(*sorted(Counter(badness).items()), strict=True)
    imbalance = [abs(2 * below - len(parts)) for below in accumulate(counts)]
    cut = levels[imbalance.index(min(imbalance))]
    return [each > cut for each in badness]


def _p_value(is_bad: Sequence[bool], size: int) -> float:
    """Fisher's exact test: that a random order puts so many bad runs among the last `size`."""
    runs, bad, seen = len(is_bad), sum(is_bad), sum(is_bad[-size:])
    ways = term = comb(bad, seen) * comb(runs - bad, size - seen)
    for k in range(seen, min(bad, size)):
        term = term * (bad - k) * (size - k) // ((k + 1) * (runs - bad - size + k + 1))
        ways += term
    return ways / comb(runs, size)


def _matters(metric: str, before: float, now: float) -> bool:
    unit, more_is_better = METRICS[metric].unit, METRICS[metric].more_is_better
    if unit == "share":
        return (before - now if more_is_better else now - before) >= _LEAST_POINTS
    least = _LEAST_SECONDS if unit == "seconds" else 0
    return now >= before * _LEAST_GROWTH and now - before > least
