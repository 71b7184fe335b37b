"""What an evaluation will run, checked and priced before anything is spent."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, product
from typing import Any

from retinue.coordinator.resolved_team import ResolvedTeam, default_cap
from retinue.coordinator.runtime import Runtime, driver_of
from retinue.cost.advice import Advice, Blocked, Cap, advice_of, advised
from retinue.cost.budget import Budget
from retinue.cost.money import format_usd
from retinue.cost.preview import Allowance, Figure, Preview, Range
from retinue.evaluation import judge
from retinue.evaluation.cases.case import Case
from retinue.evaluation.results import Forecast, ForecastRange
from retinue.models.model import Model
from retinue.protocol.chat import BYTES_PER_TOKEN
from retinue.protocol.errors import ConfigError, clip
from retinue.roles.team import Team
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools
from retinue.util.checks import require_count
from retinue.util.files import prefixed

MAX_RUNS = 100_000
_LONGEST_GUESS_TOKENS = 1000


@dataclass(frozen=True)
class Candidate:
    label: str
    team: Team
    source: str | None = None


class Suite:
    def __init__(
        self,
        runtime: Runtime,
        candidates: Sequence[Candidate],
        cases: Sequence[Case],
        judge_model: Model | str | None = None,
        repeat: int = 1,
        reuse: bool = False,
    ) -> None:
        require_count("repeat", repeat)
        self.candidates = candidates
        self.cases = _named(cases)
        self.repeat = repeat
        self.reuse = reuse
        self._alike = 1 if reuse else repeat
        """How many runs one preview stands for. With reuse, each repeat has its own answers."""
        if (runs := len(candidates) * len(cases) * repeat) > MAX_RUNS:
            raise ConfigError(f"That would be {runs:,} runs, and the limit is {MAX_RUNS:,}.")
        judged = [case for case in self.cases if case.judge]
        if judged and judge_model is None:
            raise ConfigError(f"{_about(judged[0])} needs a judge. Name its model with --judge.")
        self.judge = judge.make_judge(judge_model) if judged and judge_model else None
        teams = [*(candidate.team for candidate in candidates), *filter(None, [self.judge])]
        self.driver = driver_of(runtime)
        self.resolved_teams = {id(team): ResolvedTeam(team, self.driver.models) for team in teams}
        self._check_names()

    @property
    def default_budget(self) -> Budget:
        """The usual cap, for the whole evaluation. It needs prices, unless nothing has one."""
        return default_cap(*self.resolved_teams.values())

    def budget_of(self, team: Team, budget: Budget) -> Budget:
        roles = self.resolved_teams[id(team)].roles
        return replace(budget, per_role={r: n for r, n in budget.per_role.items() if r in roles})

    def forecast(self, budget: Budget) -> Forecast:
        known = {name for resolved in self.resolved_teams.values() for name in resolved.roles}
        if unknown := budget.per_role.keys() - known:
            raise ConfigError(f"The budget caps {min(unknown)!r}, but no team has such a role.")
        for resolved in self.resolved_teams.values():
            resolved.check_budget(self.budget_of(resolved.team, budget))
        previews: list[Preview] = []
        rulings: list[Preview] = []
        for case, repeat in product(self.cases, range(self.repeat // self._alike)):
            with prefixed(_about(case)):
                who: dict[str, Any] = {
                    "user": case.user,
                    "caller": case.caller,
                    "reuse": self.reuse,
                    "repeat": repeat,
                }
                for candidate in self.candidates:
                    team, own = candidate.team, self.budget_of(candidate.team, budget)
                    previews.append(self.driver.preview(team, case.task, own, case.shared, **who))
                    if self.judge and case.judge:
                        rulings.append(self._preview_ruling(case, previews[-1], budget))
        whole = _as_one(previews, rulings, self._alike)
        usd, tokens = (
            ForecastRange(float(each.low), float(each.expected), float(each.high))
            for each in (whole.usd, whole.tokens)
        )
        allowance = previews[0].budget
        prices = tuple(sorted({price for each in (*previews, *rulings) for price in each.prices}))
        refusal = None if budget.partial else _refusal(usd, tokens, allowance)
        runs = len(previews) * self._alike
        whole = advised(replace(whole, refusal=refusal), _on_limits(previews, rulings, self._alike))
        return Forecast(runs, usd, tokens, allowance, refusal, prices, self._unpriced(), whole)

    def _unpriced(self) -> dict[str, tuple[str, ...]]:
        teams = {each.label: each.team for each in self.candidates}
        unpriced = {}
        for label, team in (teams | ({"the judge": self.judge} if self.judge else {})).items():
            targets = chain.from_iterable(self.resolved_teams[id(team)].targets.values())
            if names := {model.name for model, profile in targets if profile.pricing is None}:
                unpriced[label] = tuple(sorted(names))
        return unpriced

    def _preview_ruling(self, case: Case, run: Preview, budget: Budget) -> Preview:
        assert self.judge
        tokens = min(max(row.output_tokens for row in run.roles), _LONGEST_GUESS_TOKENS)
        output = "x" * math.ceil(tokens * BYTES_PER_TOKEN)
        brief = judge.brief(case.judge, case.task, output)
        own = self.budget_of(self.judge, budget)
        return self.driver.preview(self.judge, brief, own, reuse=self.reuse)

    def _check_names(self) -> None:
        """A misspelt name would make a fault that never fires, or a check that cannot fail."""
        teams = [self.resolved_teams[id(candidate.team)] for candidate in self.candidates]
        roles = [role for team in teams for role in team.roles.values()]
        if any(isinstance(t, ToolSource) and not t.complete for role in roles for t in role.tools):
            return
        declared = (each for role in roles for each in declared_tools(role.tools))
        tools = {tool.name for each in declared for tool in each.reachable()}
        with_models = {name for team in teams for name, models in team.targets.items() if models}
        for case in self.cases:
            for named, known, kind in (
                ({*case.calls, *case.never_calls}, tools, "tool"),
                (set(case.faults), tools | with_models, "tool or role with a model"),
            ):
                if unknown := named - known:
                    raise ConfigError(
                        f"{_about(case)} names {clip(min(unknown), 64)!r}, but the team has no "
                        f"such {kind}. It has: {', '.join(sorted(known)) or 'none'}."
                    )


def _named(cases: Sequence[Case]) -> list[Case]:
    named: dict[str, Case] = {}
    for number, case in enumerate(cases, 1):
        if not isinstance(case, Case):
            raise ConfigError(f"Cases are a file's path or a list of Case, not {case!r:.80}.")
        case = case if case.name else replace(case, name=f"case {number}")
        if case.name in named:
            raise ConfigError(f"Two cases are named {clip(case.name, 64)!r}.")
        named[case.name] = case
    if not named:
        raise ConfigError("There are no cases.")
    return list(named.values())


def _about(case: Case) -> str:
    return f"The case {clip(case.name, 64)!r}"


def _as_one(previews: list[Preview], rulings: list[Preview], times: int) -> Preview:
    """Every run under the one budget, which is judged as that of a single run is.

    An output that fails its assertions is not judged, so no ruling counts at the low end. Time is
    left out, since it depends on how many runs go at once.
    """
    every = [*previews, *rulings]

    def total(name: str) -> Range[Any]:
        columns = zip(*(vars(getattr(each, name)).values() for each in every), strict=True)
        low, *rest = columns
        return Range(*(sum(each) * times for each in (low[: len(previews)], *rest)))

    worst = [each.worst_request for each in every]
    return replace(
        previews[0],
        usd=total("usd"),
        tokens=total("tokens"),
        roles=tuple({(r.name, r.model): r for each in every for r in each.roles}.values()),
        worst_request=Figure(max(w.usd for w in worst), max(w.tokens for w in worst)),
        budget=replace(previews[0].budget, seconds=math.inf),
    )


def _on_limits(previews: list[Preview], rulings: list[Preview], times: int) -> Advice:
    """A role's cap and an account are shared by all the runs too."""
    every = [*previews, *rulings]
    caps: defaultdict[str | None, list[Cap]] = defaultdict(list)
    for cap in (cap for each in every for cap in advice_of(each).caps):
        caps[cap.role].append(cap)
    summed = (
        own[0]._replace(
            expected=sum((cap.expected for cap in own), Decimal()) * times,
            high=sum((cap.high for cap in own), Decimal()) * times,
            reserved=max(cap.reserved for cap in own),
        )
        for own in caps.values()
    )
    blocked = _always_blocked(every, len(previews))
    is_default = advice_of(previews[0]).is_default_cap
    return Advice(caps=tuple(summed), blocked=blocked, is_default_cap=is_default)


def _always_blocked(every: list[Preview], runs: int) -> Blocked | None:
    """A role that can send nothing in any run. The previews after the first `runs` are rulings."""
    found = [advice_of(each).blocked for each in every]
    is_first = all(each and each.is_first for each in found[:runs])
    able = {
        row.name
        for each, blocked in zip(every, found, strict=True)
        for row in each.roles
        if row.calls and not (blocked and blocked.role == row.name)
    }
    always = [
        each
        for each in found[: runs if is_first else None]
        if each and (is_first or each.role not in able)
    ]
    least = min(always, key=lambda each: each.least, default=None)
    return least and least._replace(is_first=is_first)


def _refusal(usd: ForecastRange, tokens: ForecastRange, budget: Allowance) -> str | None:
    if usd.low > float(budget.usd):
        need, have = format_usd(usd.low), format_usd(budget.usd)
    elif tokens.low > budget.tokens:
        need, have = f"{tokens.low:,.0f} tokens", f"{budget.tokens:,.0f}"
    else:
        return None
    return (
        f"The evaluation needs at least {need}, and the budget is {have}. Raise the budget, or "
        "set partial=True (--partial) to run as many cases as it pays for."
    )
