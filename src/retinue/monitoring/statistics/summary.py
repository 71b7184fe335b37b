"""The figures of a set of runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, get_args

from retinue.coordinator.runtime import Runtime
from retinue.cost.money import to_usd
from retinue.cost.preview import Usd
from retinue.journal.feedback import Feedback
from retinue.learning.summary import Learned, summarise_learning
from retinue.monitoring.access import access_to
from retinue.monitoring.funnel.turns import Outcome, is_funnel_used
from retinue.monitoring.run_metrics import RunMetrics
from retinue.monitoring.statistics.definitions import (
    METRICS,
    OF_THE_FUNNEL,
    Sample,
    Statistic,
    Subject,
    funnel_samples,
    samples_of,
    value_of,
)
from retinue.monitoring.statistics.regressions import Regression, regressions
from retinue.monitoring.statistics.selection import RunSelector, feedback_for
from retinue.monitoring.statistics.whole_conversations import Chosen, ConversationSelector
from retinue.protocol.errors import ConfigError, clip
from retinue.store.journal import adapter_for
from retinue.util.checks import require_amount, require_count, require_type

if TYPE_CHECKING:
    from rich.console import RenderableType

_ALWAYS_KNOWN = ("tokens_per_turn", "containment_rate")


@dataclass(frozen=True)
class Funnel:
    """What became of the conversations behind the funnel's figures. It is `Stats.funnel`."""

    conversations: dict[str, int]
    """How many are `resolved`, `unresolved` and `unknown`."""
    turns: dict[str, int]
    """The turns of each of those."""
    usd: dict[str, Usd]
    """What each of those cost."""
    causes: dict[str, int]
    """How many were left unresolved for each cause, the commonest first."""
    needed_person: int
    returns: int
    """How many were begun by a user whose last conversation was unresolved."""
    unpriced: tuple[str, ...]
    """The models that they used, whose price is not known."""
    unconfirmed: int
    """Requests whose usage never arrived, and that count at their worst case."""
    cut: int
    """How many more are left out, because their first turns may be too far back to find."""


@dataclass(frozen=True, repr=False)
class Stats:
    """Figures over a set of runs, as `stats` gives them. Print it for a table."""

    runs: int
    statuses: dict[str, int]
    usd: Usd
    tokens: int
    figures: tuple[Statistic, ...]
    """Only those that some run bears on."""
    worsening: tuple[Regression, ...] = ()
    """The figures that are worse in the latest runs than in those before."""
    learned: tuple[Learned, ...] = ()
    """What has been learned in the whole store, or for the tenant, whichever runs were chosen."""
    funnel: Funnel | None = None
    """None if no run has a conversation id, feedback or a final state, or was handed over."""
    funnel_figures: tuple[Statistic, ...] = ()
    """Those over turns and conversations, which `value` finds too."""

    def value(self, metric: str, about: str | None = None) -> float | None:
        """One metric, for the whole team or `about` a part such as `tool:NAME`.

        It is None if no run bears on it, as for `plan_validity` where nothing plans.
        """
        figure = figure_of(self, metric, about)
        return figure.value if figure else None

    def to_json(self) -> str:
        """The figures as JSON."""
        return adapter_for(Stats).dump_json(self, indent=2).decode()

    def __rich__(self) -> RenderableType:
        from retinue.monitoring.statistics.terminal import stats_view

        return stats_view(self)

    def __repr__(self) -> str:
        from retinue.reports.terminal import as_text

        return as_text(self)


def figure_of(stats: Stats, metric: str, about: str | None) -> Statistic | None:
    require_metric(metric)
    figures = (*stats.figures, *stats.funnel_figures)
    return next((f for f in figures if (f.metric, f.about) == (metric, about)), None)


def stats(
    runtime: Runtime,
    *,
    runs: Sequence[str] | None = None,
    team: str | None = None,
    last: int = 1000,
    within: float | None = None,
    tenant: str | None = None,
) -> Stats:
    """Works out figures, such as the success rate, from stored runs.

    Args:
        runtime: A runtime whose store holds the runs.
        runs: The ids of the runs to use. It cannot go with `team`, `within` or `tenant`.
        team: Uses only the runs of the team with this name.
        last: Uses at most this many of the latest runs.
        within: Uses only the runs that began in the last so many seconds.
        tenant: Uses only the runs whose caller has this tenant, and what was learned for it.
    """
    require_count("last", last)
    if within is not None:
        require_amount("within", within, zero=False)
    require_type("tenant", tenant, str | None)
    access, selector = access_to(runtime), RunSelector()
    if runs is None:
        chosen = selector.latest(access, last, team, within, tenant)
    elif isinstance(runs, str) or not all(isinstance(id, str) for id in runs):
        raise ConfigError("runs= takes a list of run ids.")
    elif (team, within, tenant) != (None, None, None):
        raise ConfigError("runs= names the runs, so it cannot go with team=, within= or tenant=.")
    else:
        chosen = selector.named(access, runs)
    feedback = feedback_for(access, chosen)
    whole = ConversationSelector(selector).around(access, chosen, feedback)
    summary = summarise(chosen, feedback, whole, with_trends=True)
    return replace(summary, learned=access(lambda store: summarise_learning(store, tenant)))


def figures_for(runtime: Runtime, run_ids: Sequence[str], metrics: Sequence[str]) -> Stats:
    """Enough to check a version against thresholds on these metrics.

    The rest of each conversation is left out, since another version may have answered it.
    """
    access, selector = access_to(runtime), RunSelector()
    runs = selector.named(access, run_ids)
    in_funnel = any(metric in OF_THE_FUNNEL for metric in metrics)
    feedback, conversations = feedback_for(access, runs), ConversationSelector(selector)
    chosen = conversations.within(access, runs, feedback) if in_funnel else Chosen()
    return summarise(runs, feedback, chosen, with_trends=False)


def summarise(
    runs: Sequence[RunMetrics],
    feedback: Mapping[str, Sequence[Feedback]],
    chosen: Chosen,
    *,
    with_trends: bool,
) -> Stats:
    parts: defaultdict[Subject, list[Sample]] = defaultdict(list)
    by_team: defaultdict[tuple[str, Subject], list[Sample]] = defaultdict(list)
    for run in runs:
        for subject, sample in samples_of(run, feedback.get(run.id, ())).items():
            parts[subject].append(sample)
            by_team[run.team, subject].append(sample)
    funnel = _funnel_of(chosen)
    funnel_figures = tuple(
        Statistic(metric, None, value_of(metric, own), len(own))
        for metric, own in funnel_samples(chosen.turns, chosen.conversations).items()
        # Where nobody gives outcomes, failures would be the only ones, and look like all there is.
        if funnel or metric in _ALWAYS_KNOWN
    )
    order = list(METRICS)
    figures = sorted(
        (Statistic(m, about, value_of(m, own), len(own)) for (m, about), own in parts.items()),
        key=lambda figure: (figure.about or "", order.index(figure.metric)),
    )
    return Stats(
        len(runs),
        dict(Counter(run.status.value for run in runs).most_common()),
        sum((run.cost.usd for run in runs), Decimal(0)),
        sum(run.cost.tokens for run in runs),
        tuple(figures),
        regressions(by_team) if with_trends else (),
        funnel=funnel,
        funnel_figures=funnel_figures,
    )


def _funnel_of(chosen: Chosen) -> Funnel | None:
    if not is_funnel_used(chosen.turns):
        return None
    every = chosen.conversations
    groups = {name: [c for c in every if c.outcome == name] for name in get_args(Outcome)}
    turns = [turn for each in every for turn in each.turns]
    causes = Counter(each.cause for each in groups["unresolved"])
    return Funnel(
        {name: len(group) for name, group in groups.items()},
        {name: sum(len(each.turns) for each in group) for name, group in groups.items()},
        {name: to_usd(sum(each.nanos for each in group)) for name, group in groups.items()},
        dict(sorted(causes.items(), key=lambda each: (-each[1], each[0]))),
        sum(bool(each.needs_person) for each in every),
        sum(each.is_return for each in every),
        tuple(sorted({model for turn in turns for model in turn.unpriced})),
        sum(turn.unconfirmed for turn in turns),
        chosen.cut,
    )


def require_metric(metric: object) -> None:
    if not (isinstance(metric, str) and metric in METRICS):
        raise ConfigError(
            f"There is no metric {clip(repr(metric), 80)}. There are: {', '.join(METRICS)}."
        )
