"""Figures in a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from rich.console import Group, RenderableType

from retinue.cost.money import format_usd
from retinue.monitoring.statistics.definitions import METRICS, format_value
from retinue.monitoring.statistics.summary import Stats
from retinue.reports.terminal import plain, table
from retinue.util.text import counted

_LATENCY = {"p50": "latency_p50", "p99": "latency_p99"}
_COMPLAINTS = {"complaints": "complaint_rate"}
_COLUMNS = {
    "role": {"success": "success_rate", "valid plans": "plan_validity"}
    | {"fallback": "fallback_rate", "a run": "usd_per_run", **_LATENCY, **_COMPLAINTS},
    "tool": {"available": "tool_availability", "fallback": "fallback_rate"}
    | {**_LATENCY, **_COMPLAINTS},
    "model": _LATENCY,
    "memory": {"hits": "memory_hit_rate"},
    "plan": _COMPLAINTS,
}


def stats_view(stats: Stats) -> RenderableType:
    if not stats.runs:
        return Group(plain("No run that has ended matches."), *_learned(stats))
    statuses = ", ".join(f"{count:,} {status}" for status, count in stats.statuses.items())
    whole = table("metric", "value", "runs", right=[1, 2])
    for each in stats.figures:
        if each.about is None:
            whole.add_row(each.metric, format_value(each.metric, each.value), f"{each.runs:,}")
    sections: list[RenderableType] = [
        plain(f"{counted(stats.runs, 'run')}: {statuses}", "bold"),
        plain(f"Spent {format_usd(stats.usd)} and {stats.tokens:,} tokens."),
    ]
    for grid in (whole, *_parts(stats)):
        sections += ["", grid]
    sections += _funnel(stats)
    sections += _learned(stats)
    if stats.worsening:
        lines = (plain(f"- {each}") for each in stats.worsening)
        return Group(*sections, "", plain("Getting worse", "bold red"), *lines)
    return Group(*sections, "", plain("Nothing has got worse by more than chance would explain."))


def _funnel(stats: Stats) -> Iterator[RenderableType]:
    if (funnel := stats.funnel) is None:
        return
    outcomes = table("outcome", "conversations", "turns", "spent", right=[1, 2, 3])
    for name, count in funnel.conversations.items():
        outcomes.add_row(
            name, f"{count:,}", f"{funnel.turns[name]:,}", format_usd(funnel.usd[name])
        )
    figures = table("metric", "value", "over", right=[1])
    for each in stats.funnel_figures:
        over = counted(each.runs, METRICS[each.metric].over.removesuffix("s"))
        figures.add_row(each.metric, format_value(each.metric, each.value), over)
    yield from ("", plain("Funnel", "bold"), outcomes, "", figures)
    if funnel.causes:
        causes = table("left unresolved by", "conversations", "share", right=[1, 2])
        for cause, count in funnel.causes.items():
            share = count / funnel.conversations["unresolved"]
            causes.add_row(plain(cause), f"{count:,}", f"{share:.1%}")
        yield from ("", causes)
    if funnel.unpriced:
        yield plain(f"No price is known for {', '.join(funnel.unpriced)}, so the true cost is not.")
    if funnel.unconfirmed:
        requests = counted(funnel.unconfirmed, "request")
        yield plain(f"The usage of {requests} never arrived, so the worst case is counted.")
    if funnel.cut:
        cut = counted(funnel.cut, "conversation")
        yield plain(f"This leaves out {cut} that may have begun too far back. Use more runs.")


def _learned(stats: Stats) -> Iterator[RenderableType]:
    for tenant, group in groupby(stats.learned, lambda each: each.tenant):
        rows = list(group)
        heading = "Learned" + f" for {tenant}" * bool(tenant) + " (frozen)" * rows[0].frozen
        yield from ("", plain(heading, "bold"))
        for each in rows:
            yield plain(f"- {each.kind} {each.name}, {counted(each.runs, 'run')}: {each.finding}")


def _parts(stats: Stats) -> Iterator[RenderableType]:
    values = {(each.about, each.metric): each.value for each in stats.figures if each.about}
    for kind, all_columns in _COLUMNS.items():
        parts = sorted({about for about, _ in values if about.partition(":")[0] == kind})
        columns = {
            heading: metric
            for heading, metric in all_columns.items()
            if any((part, metric) in values for part in parts)
        }
        if columns:
            grid = table(kind, *columns, right=range(1, len(columns) + 1))
            for part in parts:
                cells = (
                    format_value(metric, values[part, metric]) if (part, metric) in values else ""
                    for metric in columns.values()
                )
                grid.add_row(plain(part.partition(":")[2] or "any"), *cells)
            yield grid
