"""An evaluation's figures in words, the same in a terminal and on a page."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from retinue.cost.budget import Cost
from retinue.cost.money import format_usd
from retinue.evaluation.confidence import Interval
from retinue.evaluation.results import Comparison, Evaluation, Forecast, Score
from retinue.reports import preview_wording
from retinue.reports.formats import format_count, format_seconds
from retinue.util.text import counted

NO_PRICE = "No price"


class Gap(NamedTuple):
    label: str
    mean: str
    interval: str
    finding: str
    is_good: bool | None
    """None where the cases do not show a difference."""


def percent(share: float) -> str:
    """Never rounded to all or none, unless it is."""
    places = 1 if 0 < share < 0.01 or 0.99 < share < 1 else 0
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.{places}%}"


def _share(share: Interval) -> str:
    return f"{percent(share.mean)} ({share.low * 100:.0f}-{share.high * 100:.0f})"


def _points(gap: float) -> str:
    return f"{gap * 100:.0f} pts"


_ROWS: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("pass rate (95% interval)", "pass_rate", _share),
    ("fields right (95% interval)", "accuracy", _share),
    ("cost a run", "usd", format_usd),
    ("cost a success", "usd_per_success", format_usd),
    ("tokens a run", "tokens", format_count),
    ("tokens a success", "tokens_per_success", format_count),
    ("time a run", "seconds", format_seconds),
    ("time to first token", "first_token", format_seconds),
    ("tool calls a run", "tool_calls", format_count),
    ("tool results never used", "unused_results", percent),
    ("replans a run", "replans", format_count),
    ("runs at a limit", "at_limit", percent),
    ("loop depth, mean", "depth", format_count),
    ("loop depth, most", "max_depth", format_count),
)
_GAPS: tuple[tuple[str, str, Callable[[float], str], str, str], ...] = (
    ("pass rate", "pass_rate", _points, "worse", "better"),
    ("fields right", "accuracy", _points, "worse", "better"),
    ("cost a run", "usd", format_usd, "cheaper", "dearer"),
    ("tokens a run", "tokens", format_count, "fewer", "more"),
    ("time a run", "seconds", format_seconds, "faster", "slower"),
)


def outcome(evaluation: Evaluation) -> str:
    """How the team under test did. Every share is of the runs that were decided."""
    score = evaluation.scores[0]
    decided = score.passed + score.failed
    total = decided + score.undecided
    if not decided:
        return f"No run of {score.team} was decided."
    if score.undecided:
        return (
            f"Only {decided:,} of {counted(total, 'run')} of {score.team} could be decided, and "
            f"{score.passed:,} of those {decided:,} passed."
        )
    line = f"{score.team} passed {score.passed:,} of {counted(total, 'run')}"
    if evaluation.min_pass == 1:
        return f"{line}."
    meets = "meets" if evaluation.passed else "is short of"
    return f"{line}, which {meets} the {evaluation.min_pass * 100:g}% that must pass."


def which_is_better(evaluation: Evaluation, comparison: Comparison) -> str:
    ours, theirs = comparison.team, comparison.against
    if comparison.pass_rate is None:
        return f"No case was decided for both {ours} and {theirs}, so they cannot be compared."
    cases = counted(comparison.cases, "case")
    line = f"On {cases}, neither {ours} nor {theirs} is clearly better at passing."
    for gap, what in (
        (comparison.accuracy, "share of right fields"),
        (comparison.pass_rate, "pass rate"),
    ):
        # More right fields do not make a team better if it passed fewer cases.
        if gap and gap.sign and gap.sign * comparison.pass_rate.mean >= 0:
            better, worse = (ours, theirs) if gap.sign > 0 else (theirs, ours)
            points = f"{abs(gap.mean) * 100:.0f} points"
            line = f"On {cases}, {better} is better than {worse}: its {what} is {points} higher."
    if why := _why_no_cost(evaluation, comparison):
        return f"{line} Their costs cannot be compared: {why}."
    if comparison.usd and comparison.usd.sign:
        cheaper, dearer = (ours, theirs) if comparison.usd.sign < 0 else (theirs, ours)
        saved = format_usd(abs(comparison.usd.mean))
        return f"{line} {cheaper} costs {saved} a run less than {dearer}."
    return line


def score_rows(evaluation: Evaluation) -> Iterator[tuple[str, list[str]]]:
    """A label, and a figure for each team. What applies to none of them is left out."""
    scores, unpriced = evaluation.scores, evaluation.forecast.unpriced
    yield "passed", [f"{s.passed:,} of {s.passed + s.failed:,}" for s in scores]
    if any(score.undecided for score in scores):
        yield "undecided", [f"{score.undecided:,} more" for score in scores]
    for label, name, show in _ROWS:
        figures = [getattr(score, name) for score in scores]
        if name.startswith("usd"):
            applies = any(figures) or any(score.team in unpriced for score in scores)
        else:
            applies = any(figure is not None for figure in figures)
        if applies:
            yield label, [figure_of(evaluation, score, name, show) for score in scores]


def figure_of(evaluation: Evaluation, score: Score, name: str, show: Callable[[Any], str]) -> str:
    if name.startswith("usd") and score.team in evaluation.forecast.unpriced:
        return NO_PRICE
    if (figure := getattr(score, name)) is None:
        return "-"
    is_bound = bool(score.unconfirmed) and name.startswith(("usd", "tokens"))
    return "at most " * is_bound + show(figure)


def gaps(comparison: Comparison) -> Iterator[Gap]:
    for label, name, show, below, above in _GAPS:
        gap: Interval | None = getattr(comparison, name)
        if gap is None or (name == "usd" and gap.mean == 0):
            continue
        mean, low, high = (_signed(n, show) for n in (gap.mean, gap.low, gap.high))
        interval = f"{low} to {high}" if math.isfinite(gap.low) else "unknown"
        finding = {-1: below, 0: "no clear difference", 1: above}[gap.sign]
        is_good = (gap.sign > 0) == (show is _points) if gap.sign else None
        yield Gap(label, mean, interval, finding, is_good)


def forecast_line(forecast: Forecast) -> str:
    """What it should cost, whether that fits the budget, and the most that it can cost."""
    usd, tokens = forecast.usd, forecast.tokens
    parts = [f"{format_count(tokens.expected)} tokens"]
    if usd.high:
        parts.insert(0, f"{format_usd(usd.expected)} ({_between(usd, format_usd)})")
    else:
        parts[0] += f" ({_between(tokens, format_count)})"
    cost = f"{counted(forecast.runs, 'run')} should take {' and '.join(parts)}."
    return " ".join([cost + _missing_prices(forecast), *_against_the_budget(forecast)])


def forecast_fit(forecast: Forecast) -> preview_wording.Fit | None:
    """None where the only limit is on time, which is not forecast."""
    fit = preview_wording.fit(forecast._whole) if forecast._whole else None
    return None if fit == "unlimited" and math.isfinite(forecast.budget.seconds) else fit


def _against_the_budget(forecast: Forecast) -> Iterator[str]:
    if forecast._whole and forecast_fit(forecast):
        yield from preview_wording.against_the_budget(forecast._whole)
    if math.isfinite(seconds := forecast.budget.seconds):
        yield f"Its time is not estimated, so the limit of {format_seconds(seconds)} may stop it."


def spending_line(evaluation: Evaluation) -> str:
    cost, judge, forecast = evaluation.cost, evaluation.judge_cost, evaluation.forecast

    def amount(spent: Cost) -> str:
        dollars = f"{format_usd(spent.usd)} and " * bool(spent.usd or not forecast.unpriced)
        return f"{'at most ' * bool(spent.unconfirmed)}{dollars}{spent.tokens:,} tokens"

    line = f"Spent {amount(cost)}"
    if judge.calls:
        line += f", of which the judge took {amount(judge)}"
    if cost.unconfirmed:
        requests = counted(cost.unconfirmed, "request")
        line += f". No usage arrived for {requests}, so the worst case was counted"
    return f"{line}.{_missing_prices(forecast)}"


def _missing_prices(forecast: Forecast) -> str:
    models = sorted({model for each in forecast.unpriced.values() for model in each})
    if not models:
        return ""
    return f" No price is known for {', '.join(models)}, so the cost in dollars is not known."


def _why_no_cost(evaluation: Evaluation, comparison: Comparison) -> str | None:
    for score in evaluation.scores:
        if score.team in (comparison.team, comparison.against):
            if score.team in evaluation.forecast.unpriced:
                return f"{score.team} has a model with no price"
            if score.unconfirmed:
                return f"some of {score.team}'s requests reported no usage"
    return None


def _between(bounds: Any, show: Callable[[float], str]) -> str:
    return f"{show(bounds.low)} to {show(bounds.high)}"


def _signed(figure: float, show: Callable[[float], str]) -> str:
    text = show(abs(figure))
    return text if text == show(0) else f"{'-' if figure < 0 else '+'}{text}"
