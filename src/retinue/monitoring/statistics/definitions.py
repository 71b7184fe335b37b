"""The named figures, and what each run contributes to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from retinue.cost.money import NANOS_PER_USD, format_usd
from retinue.journal.feedback import Feedback
from retinue.monitoring.feedback import parts_of
from retinue.monitoring.funnel.conversations import Conversation
from retinue.monitoring.funnel.turns import Turn
from retinue.monitoring.run_metrics import Key, RunMetrics
from retinue.reports.formats import format_count, format_seconds

Subject: TypeAlias = tuple[str, str | None]
"""A metric, and the part of a team that it is about, or None for the whole."""


class Metric(NamedTuple):
    unit: Literal["share", "seconds", "usd", "tokens", "ratio", "turns"]
    parts: tuple[str, ...] = ()
    """The kinds of part that have a figure of their own."""
    more_is_better: bool = False
    percentile: int | None = None
    """Without one, the figure is a total over a count."""
    over: Literal["runs", "turns", "conversations"] = "runs"
    """What `Statistic.runs` counts. Those that are not over runs make up the funnel."""


METRICS = {
    "success_rate": Metric("share", ("role",), more_is_better=True),
    "plan_validity": Metric("share", ("role",), more_is_better=True),
    "tool_availability": Metric("share", ("tool",), more_is_better=True),
    "memory_hit_rate": Metric("share", ("role", "memory"), more_is_better=True),
    "fallback_rate": Metric("share", ("role", "tool")),
    "latency_p50": Metric("seconds", ("role", "tool", "model"), percentile=50),
    "latency_p90": Metric("seconds", ("role", "tool", "model"), percentile=90),
    "latency_p99": Metric("seconds", ("role", "tool", "model"), percentile=99),
    "usd_per_run": Metric("usd", ("role",)),
    "tokens_per_run": Metric("tokens", ("role",)),
    "preview_coverage": Metric("share", more_is_better=True),
    "cost_over_preview": Metric("ratio", percentile=50),
    "satisfaction": Metric("share", more_is_better=True),
    "complaint_rate": Metric("share", ("role", "tool", "plan")),
    "tokens_per_turn": Metric("tokens", over="turns"),
    "turns_per_resolution": Metric("turns", over="conversations"),
    "resolution_rate": Metric("share", more_is_better=True, over="conversations"),
    "first_contact_rate": Metric("share", more_is_better=True, over="conversations"),
    "containment_rate": Metric("share", more_is_better=True, over="conversations"),
    "usd_per_resolution": Metric("usd", over="conversations"),
}
OF_THE_FUNNEL = tuple(name for name, metric in METRICS.items() if metric.over != "runs")
OF_FEEDBACK = ("satisfaction", "complaint_rate")

# For each family of counts: a metric, the outcome that it counts, and the others that it is out of.
_SHARES: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {
    "plans": [("plan_validity", "valid", ("invalid",))],
    "tool_calls": [
        ("tool_availability", "served", ("fallback", "failed")),
        ("fallback_rate", "fallback", ("served", "failed")),
    ],
    "model_requests": [("fallback_rate", "fallback", ("answered",))],
    "memory_reads": [("memory_hit_rate", "hit", ("miss",))],
    "previews": [("preview_coverage", "within", ("below", "above"))],
}
_TIMED = {"task_seconds": "role", "tool_seconds": "tool", "model_seconds": "model"}


@dataclass
class Sample:
    """One run's part in one figure."""

    total: float = 0
    count: int = 0
    samples: Sequence[float] = ()


@dataclass(frozen=True)
class Statistic:
    """The value of one metric, for the whole team or for a part of it."""

    metric: str
    about: str | None
    value: float
    runs: int
    """How many runs bear on it. In the funnel, how many turns or conversations."""


def samples_of(run: RunMetrics, feedback: Sequence[Feedback]) -> dict[Subject, Sample]:
    found: defaultdict[Subject, Sample] = defaultdict(Sample)
    for metric, about, total, count in (*_totals(run), *_feedback_totals(run, feedback)):
        found[metric, about].total += total
        found[metric, about].count += count
    for key, samples in run.samples.items():
        if key.family == "cost_over_preview":
            found[key.family, None] = Sample(samples=samples)
        elif key.family in _TIMED or run.is_decided:
            about = f"{_TIMED[key.family]}:{key.role or key.name}" if key.family in _TIMED else None
            for metric in ("latency_p50", "latency_p90", "latency_p99"):
                # A run's own time includes that of its earlier endings.
                found[metric, about] = Sample(samples=samples if about else samples[-1:])
    return dict(found)


def funnel_samples(
    turns: Sequence[Turn], conversations: Sequence[Conversation]
) -> dict[str, list[Sample]]:
    """A conversation with no outcome is in neither the top nor the bottom of a resolution's."""
    known = [(c, c.outcome == "resolved") for c in conversations if c.outcome != "unknown"]
    is_priced = not any(turn.unpriced for each, _ in known for turn in each.turns)
    has_cost = is_priced and any(each.nanos or won for each, won in known)
    samples = {
        "tokens_per_turn": [Sample(turn.tokens, 1) for turn in turns],
        "turns_per_resolution": [Sample(each.turns_to_outcome, 1) for each, won in known if won],
        "resolution_rate": [Sample(won, 1) for _, won in known],
        "first_contact_rate": [Sample(won, 1) for each, won in known if not each.is_return],
        "containment_rate": [
            Sample(not c.needs_person, 1) for c in conversations if c.needs_person is not None
        ],
        "usd_per_resolution": [
            Sample(c.nanos / NANOS_PER_USD, won) for c, won in known if has_cost
        ],
    }
    return {metric: own for metric, own in samples.items() if own}


def value_of(metric: str, parts: Iterable[Sample]) -> float:
    parts = list(parts)
    if percentile := METRICS[metric].percentile:
        samples = np.sort(np.concatenate([part.samples for part in parts]))
        return float(samples[math.ceil(len(samples) * percentile / 100) - 1])
    total, count = sum(part.total for part in parts), sum(part.count for part in parts)
    if metric == "usd_per_resolution" and not count:  # so that it is above any threshold
        return math.inf
    return total / max(count, 1)


def format_value(metric: str, value: float) -> str:
    match METRICS[metric].unit:
        case "share":
            return f"{value:.1%}"
        case "seconds":
            return format_seconds(value)
        case "usd":
            return format_usd(value)
        case "tokens":
            return format_count(value)
        case "ratio":
            return f"{value:.2f}x"
        case "turns":
            return f"{value:.2f}"


def title_of(metric: str, about: str | None, team: str | None) -> str:
    return metric + (f" of {about}" if about else "") + (f" in {team}" if team else "")


def _totals(run: RunMetrics) -> Iterator[tuple[str, str | None, float, int]]:
    if run.is_decided:
        yield "success_rate", None, run.has_succeeded, 1
        yield "usd_per_run", None, float(run.cost.usd), 1
        yield "tokens_per_run", None, run.cost.tokens, 1
        for family, metric in (("tokens", "tokens_per_run"), ("spend_usd", "usd_per_run")):
            for role in {key.role for key in run.counts if key.family == family}:
                yield metric, f"role:{role}", 0, 1
    for role, amount in run.resolved_tasks.items():
        yield "success_rate", f"role:{role}", amount, 0
    for key, amount in run.counts.items():
        role = f"role:{key.role}"
        if key.family == "tasks":
            yield "success_rate", role, amount * (key.outcome == "completed"), amount
        elif key.family == "spend_usd" and run.is_decided:
            yield "usd_per_run", role, amount / NANOS_PER_USD, 0
        elif key.family == "tokens" and run.is_decided:
            yield "tokens_per_run", role, amount, 0
        for metric, counted, others in _SHARES.get(key.family, ()):
            if key.outcome in (counted, *others):
                for about in (None, *_parts_in(key)):
                    yield metric, about, amount * (key.outcome == counted), amount


def _parts_in(key: Key) -> list[str]:
    if key.family == "tool_calls":
        return [f"tool:{key.name}"]
    layer = [f"memory:{key.name}"] if key.family == "memory_reads" else []
    return [f"role:{key.role}", *layer] if key.role else []


def _feedback_totals(
    run: RunMetrics, feedback: Sequence[Feedback]
) -> Iterator[tuple[str, str | None, float, int]]:
    """A run counts once, however many people gave feedback on it."""
    if feedback:
        yield "satisfaction", None, sum(each.score for each in feedback) / len(feedback), 1
        blamed = {each.about for each in feedback if each.is_complaint}
        yield "complaint_rate", None, bool(blamed), 1
        for part in parts_of(run):
            yield "complaint_rate", part, part in blamed, 1
