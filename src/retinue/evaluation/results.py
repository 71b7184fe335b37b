"""What an evaluation found: each trial, each team's score, and the gaps between teams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from retinue.coordinator.run import Run, cost_json, reader_of
from retinue.cost.budget import Cost, total_cost
from retinue.cost.preview import Allowance, Preview
from retinue.evaluation.cases.case import Case
from retinue.evaluation.confidence import Interval, gap_in_mean, gap_in_share, share
from retinue.evaluation.trajectory import Trajectory

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class ForecastRange:
    """An expected value, with the likely range around it."""

    low: float
    expected: float
    high: float


@dataclass(frozen=True)
class Forecast:
    """The previews of all the runs, added up."""

    runs: int
    usd: ForecastRange
    tokens: ForecastRange
    budget: Allowance
    refusal: str | None
    prices: tuple[str, ...]
    unpriced: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """For each team, and the judge, any of its models that have no known price."""
    _whole: Annotated[Preview | None, Field(exclude=True)] = field(
        default=None, repr=False, compare=False
    )
    """All the runs as one, from which the views say whether they fit the budget."""

    def to_html(self) -> str:
        """One self-contained page."""
        from retinue.evaluation.views.html import forecast_page

        return forecast_page(self)


@dataclass(frozen=True)
class Trial:
    """One team's try at one case."""

    team: str
    case: Case
    outcome: Literal["passed", "failed", "undecided"]
    """`undecided` is no fault of the team's: the budget ran out, or the judge gave no ruling."""
    problems: tuple[str, ...] = ()
    run: Run[Any] | None = None
    accuracy: float | None = None
    """The share of the case's expected fields that are right, if it expects any."""
    reasons: str = ""
    """The judge's."""
    judge_cost: Cost = field(default_factory=Cost)
    trajectory: Trajectory = field(default_factory=Trajectory)
    first_token: float | None = None
    """Seconds from the start of the run."""

    @property
    def cost(self) -> Cost:
        """What the team's run cost, without the judge."""
        return self.run.cost if self.run else Cost()

    @property
    def seconds(self) -> float:
        """How long the run took, or 0 if there was none."""
        return (self.run and self.run.seconds) or 0


@dataclass(frozen=True)
class Score:
    """One team's figures, over the trials that were decided. A mean is for one run."""

    team: str
    passed: int
    failed: int
    undecided: int
    pass_rate: Interval | None
    accuracy: Interval | None
    usd: float | None
    usd_per_success: float | None
    tokens: float | None
    tokens_per_success: float | None
    seconds: float | None
    first_token: float | None
    """The median."""
    tool_calls: float | None
    unused_results: float | None
    """A share of the tool results that told a model something new."""
    replans: float | None
    at_limit: float | None
    """The share of runs in which some task met a limit."""
    depth: float | None
    max_depth: int | None
    unconfirmed: int = 0
    """Requests that reported no usage. With any, the dollars and tokens are upper bounds."""

    @classmethod
    def of(cls, team: str, trials: Sequence[Trial]) -> Score:
        """Works out a team's figures from its trials."""
        decided = [each for each in trials if each.outcome != "undecided"]
        passed = sum(each.outcome == "passed" for each in decided)
        usd = float(sum(_full_cost(each).usd for each in decided))
        tokens = sum(_full_cost(each).tokens for each in decided)
        timed = [each for each in decided if _seconds(each) is not None]
        waits = [each.first_token for each in timed if each.first_token is not None]
        rates, accuracies = (list(_by_case(decided, m).values()) for m in (_success, _accuracy))

        def total(name: str) -> int:
            return sum(getattr(each.trajectory, name) for each in decided)

        return cls(
            team=team,
            passed=passed,
            failed=len(decided) - passed,
            undecided=len(trials) - len(decided),
            pass_rate=share(rates) if rates else None,
            accuracy=share(accuracies) if accuracies else None,
            usd=_ratio(usd, len(decided)),
            usd_per_success=_ratio(usd, passed),
            tokens=_ratio(tokens, len(decided)),
            tokens_per_success=_ratio(tokens, passed),
            seconds=_ratio(sum(each.seconds for each in timed), len(timed)),
            first_token=median(waits) if waits else None,
            tool_calls=_ratio(total("tool_calls"), len(decided)),
            unused_results=_ratio(total("unused_results"), total("tool_results")),
            replans=_ratio(total("replans"), len(decided)),
            at_limit=_ratio(total("hit_a_limit"), len(decided)),
            depth=_ratio(total("depth"), len(decided)),
            max_depth=max((each.trajectory.depth for each in decided), default=None),
            unconfirmed=sum(_full_cost(each).unconfirmed for each in decided),
        )


@dataclass(frozen=True)
class Comparison:
    """`team` minus `against`, paired on the cases that were decided for both.

    `usd` and `tokens` are None where they are not known: a price or some usage is missing.
    """

    team: str
    against: str
    cases: int
    pass_rate: Interval | None
    accuracy: Interval | None
    usd: Interval | None
    tokens: Interval | None
    seconds: Interval | None

    @classmethod
    def of(cls, ours: Sequence[Trial], theirs: Sequence[Trial]) -> Comparison:
        """Compares the trials of two teams, case by case."""

        def gaps(metric: Callable[[Trial], float | None]) -> list[float]:
            one, other = _by_case(ours, metric), _by_case(theirs, metric)
            return [one[name] - other[name] for name in one if name in other]

        shares = [gaps(_success), gaps(_accuracy)]
        amounts = [
            gaps(lambda trial: float(_full_cost(trial).usd)),
            gaps(lambda trial: _full_cost(trial).tokens),
            gaps(_seconds),
        ]
        if any(_full_cost(t).unconfirmed for t in (*ours, *theirs) if t.outcome != "undecided"):
            amounts[:2] = [], []  # the gap between two upper bounds bounds nothing
        return cls(
            ours[0].team,
            theirs[0].team,
            len(shares[0]),
            *(gap_in_share(each) if each else None for each in shares),
            *(gap_in_mean(each) if each else None for each in amounts),
        )


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found. Print it for a summary."""

    trials: tuple[Trial, ...]
    """By case. The team under test comes before those that it is compared against."""
    forecast: Forecast
    stopped: str | None = None
    """Why some trials were not run."""
    min_pass: float = 1
    """The share of runs that must pass."""

    @cached_property
    def teams(self) -> dict[str, list[Trial]]:
        """The trials of each team, by its name."""
        teams: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in self.trials:
            teams[trial.team].append(trial)
        return dict(teams)

    @cached_property
    def scores(self) -> tuple[Score, ...]:
        """The figures of each team, starting with the team under test."""
        scores = (Score.of(team, trials) for team, trials in self.teams.items())
        unpriced = self.forecast.unpriced
        return tuple(
            replace(each, usd=None, usd_per_success=None) if each.team in unpriced else each
            for each in scores
        )

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        """The team under test against each of the others."""
        ours, *others = self.teams.values()
        unpriced = self.forecast.unpriced.keys()
        return tuple(
            replace(each, usd=None) if unpriced & {each.team, each.against} else each
            for each in (Comparison.of(ours, theirs) for theirs in others)
        )

    @property
    def passed(self) -> bool:
        """Whether every run of the team under test was decided, and `min_pass` of them passed."""
        return not (self.failed or self.scores[0].undecided)

    @property
    def failed(self) -> bool:
        """Whether too few would pass, even if every undecided run did."""
        score = self.scores[0]
        could_pass = score.passed + score.undecided
        return could_pass / (could_pass + score.failed) < self.min_pass

    @property
    def cost(self) -> Cost:
        """What every team and the judge cost together."""
        return total_cost([*(each.cost for each in self.trials), self.judge_cost])

    @property
    def judge_cost(self) -> Cost:
        """What the judge cost."""
        return total_cost([each.judge_cost for each in self.trials])

    def to_json(self) -> str:
        """The outcome, costs, scores, comparisons and trials as JSON."""
        trials = [
            vars(trial)
            | {
                "case": trial.case.name,
                "run": trial.run and trial.run.id,
                "status": trial.run and trial.run.status,
                "output": trial.run and reader_of(trial.run).output.data,
                "seconds": trial.seconds,
                "cost": cost_json(trial.cost),
                "judge_cost": cost_json(trial.judge_cost),
            }
            for trial in self.trials
        ]
        fields = {
            "passed": self.passed,
            "stopped": self.stopped,
            "cost": cost_json(self.cost),
            "judge_cost": cost_json(self.judge_cost),
            "scores": self.scores,
            "comparisons": self.comparisons,
            "trials": trials,
        }
        return to_json(fields, indent=2, inf_nan_mode="null", fallback=str).decode()

    def to_html(self) -> str:
        """One self-contained page."""
        from retinue.evaluation.views.html import evaluation_page

        return evaluation_page(self)

    def to_junit(self) -> str:
        """JUnit XML for the team under test."""
        from retinue.evaluation.views.junit import junit_xml

        return junit_xml(self)

    def __rich__(self) -> RenderableType:
        from retinue.evaluation.views.terminal import evaluation_view

        return evaluation_view(self)

    def __repr__(self) -> str:
        from retinue.reports.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from retinue.reports.html import inline

        return inline(self.to_html())


def _success(trial: Trial) -> float:
    return trial.outcome == "passed"


def _accuracy(trial: Trial) -> float | None:
    return trial.accuracy


def _by_case(trials: Sequence[Trial], metric: Callable[[Trial], float | None]) -> dict[str, float]:
    """Repeats of one case are averaged first, since they are not independent evidence."""
    figures: defaultdict[str, list[float]] = defaultdict(list)
    for trial in trials:
        if trial.outcome != "undecided" and (figure := metric(trial)) is not None:
            figures[trial.case.name].append(figure)
    return {name: fmean(each) for name, each in figures.items()}


def _ratio(amount: float, count: int) -> float | None:
    return amount / count if count else None


def _full_cost(trial: Trial) -> Cost:
    """A team is no cheaper for having had its answers reused."""
    return total_cost([trial.run.cost, trial.run.reused]) if trial.run else Cost()


def _seconds(trial: Trial) -> float | None:
    return None if trial.run and trial.run.reused.calls else trial.seconds
