"""Prices the changes that might make a run cheaper, by estimating the run again with each."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.function_role import PastCounts
from retinue.coordinator.estimation.preview import estimate_run
from retinue.cost.advice import Advice, Saving, advice_of
from retinue.cost.budget import Budget
from retinue.cost.estimate import Estimate, Size
from retinue.cost.history import History, PastRun
from retinue.cost.preview import Preview, RoleRow, as_usd
from retinue.models.caller import ModelTarget
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.role import BaseRole, Role
from retinue.roles.team import Team
from retinue.util.text import counted

_MOST_TRIED = 3
"""Of each kind of change, so that showing a large team's preview stays quick."""
_OTHER_ANSWERS = "The answers may be worse, so compare them first."


class _Change(NamedTuple):
    text: str
    caveat: str
    models: Mapping[str, Model] = {}
    """By role."""
    widths: Mapping[str, int] = {}
    """By fan-out."""


def advise(
    estimator: Estimator, history: History, preview: Preview, budget: Budget | None
) -> Advice:
    """Prices nothing yet. It keeps the history as it is now, which later runs would change."""
    price_changes = partial(_price_changes, estimator, history.snapshot(), preview, budget)
    return replace(advice_of(preview), price_changes=price_changes)


def _price_changes(
    estimator: Estimator, history: History, preview: Preview, budget: Budget | None
) -> list[Saving]:
    """A change may turn out to cost more."""
    as_is = Estimator(
        estimator.resolved, history, estimator.seeded, estimator.premium, estimator.scope
    )
    as_is.take_limits_of(estimator)
    models = _models_by_cost(as_is, preview)
    changes = [
        *_packs(as_is, preview),
        *(_batches(models) if math.isinf(preview.budget.seconds) else ()),
        *_other_model(models),
        *_less_reasoning(models),
    ]
    savings, cut = [], _cut(estimate_run(as_is, budget))
    for change in changes:
        changed = _ChangedEstimator(as_is, history, change)
        one = estimate_run(changed, budget)
        if _cut(one) > cut:
            continue  # leaving a part of the input out is no saving
        nanos, tokens, _ = one.expected.scaled(preview.runs)
        savings.append(Saving(change.text, change.caveat, as_usd(nanos), round(tokens)))
    return savings


def _cut(estimate: Estimate) -> float:
    return sum(spend.cut_bytes for spend in estimate.roles.values())


class _ChangedEstimator(Estimator):
    """It keeps what the team's history taught, or the two prices could not be compared."""

    def __init__(self, as_is: Estimator, history: History, change: _Change) -> None:
        resolved = copy.copy(as_is.resolved)
        resolved._history_keys = {}
        resolved.targets = resolved.targets | {
            name: (ModelTarget(model, model.resolved()), *resolved.targets[name][1:])
            for name, model in change.models.items()
        }
        super().__init__(resolved, history, as_is.seeded, as_is.premium, as_is.scope)
        self.take_limits_of(as_is)
        self._as_is, self._widths = as_is, change.widths

    def estimate(
        self, team: Team, size: Size, context: EstimateContext, kind: TaskKind = TaskKind()
    ) -> Estimate:
        if team._kind == "FanOut" and team.name in self._widths:
            team = copy.copy(team)
            vars(team)["width"] = self._widths[team.name]
        return super().estimate(team, size, context, kind)

    def past_counts(self, team: Team) -> PastCounts | None:
        return self._as_is.past_counts(team)

    def past_checks(self, role: Role[Any]) -> list[Mapping[str, float]]:
        return self._as_is.past_checks(role)

    def _past_runs(self, role: BaseRole[Any], kind: TaskKind = TaskKind()) -> tuple[PastRun, ...]:
        return self._as_is._past_runs(role, kind)


def _models_by_cost(estimator: Estimator, preview: Preview) -> dict[str, Model]:
    """Those of the model roles that have a price of their own, dearest role first."""
    resolved = estimator.resolved

    def is_priced(row: RoleRow) -> bool:
        is_real = isinstance(resolved.roles[row.name], Role) and row.name not in resolved.scripted
        return is_real and resolved.targets[row.name][0].model.resolved().pricing is not None

    rows = sorted(filter(is_priced, preview.roles), key=lambda row: row.usd, reverse=True)
    return {row.name: resolved.targets[row.name][0].model for row in rows if row.calls}


def _packs(estimator: Estimator, preview: Preview) -> Iterator[_Change]:
    fan_outs = [each for each in estimator.resolved.teams if each._kind == "FanOut"]
    names = Counter(each.name for each in fan_outs)
    free_to_pack = {e.name for e in fan_outs if names[e.name] == 1 and not vars(e)["quality"]}
    verdicts = {each.team: each for each in preview.fan_outs if each.team in free_to_pack}
    for verdict in [*verdicts.values()][:_MOST_TRIED]:
        if possible := [each for each in verdict.options if each.exceeds is None]:
            best = min(possible, key=lambda each: (each.usd, each.tokens))
            if best.width < verdict.width:
                yield _Change(
                    f'Set width={best.width} on "{verdict.team}", so that up to '
                    f"{counted(best.pack, 'item')} share a prompt",
                    "Items in one prompt can see each other, and nothing checks their answers.",
                    widths={verdict.team: best.width},
                )


def _batches(models: Mapping[str, Model]) -> Iterator[_Change]:
    batched = {}
    for name, model in models.items():
        if not (model.batch or model.base_url):  # another server may have no batch API
            try:
                batched[name] = replace(model, batch=True)
            except ConfigError:
                continue
    if batched:
        names = ", ".join([*batched][:_MOST_TRIED])
        more = f" and {len(batched) - _MOST_TRIED:,} more" * (len(batched) > _MOST_TRIED)
        yield _Change(
            f"Set batch=True on the model{'s' * (len(batched) > 1)} of {names}{more}",
            "Each batch may take up to 24 hours.",
            batched,
        )


def _other_model(models: Mapping[str, Model]) -> Iterator[_Change]:
    """Only one that the team uses already, which the user has a key for and some trust in."""

    def rate(model: Model) -> float:
        pricing = model.resolved().pricing
        return pricing.tiers[0].input + pricing.tiers[0].output if pricing else 0

    for name, own in [*models.items()][:_MOST_TRIED]:
        others = [each for each in models.values() if each.name != own.name and not each.batch]
        if others and rate(cheapest := min(others, key=rate)) < rate(own):
            yield _Change(
                f"Run {name} on {cheapest.name}, in place of {own.name}",
                _OTHER_ANSWERS,
                {name: _with_effort_of(own, cheapest)},
            )


def _with_effort_of(own: Model, other: Model) -> Model:
    """The advice names only a model, so the role reasons as much as it did."""
    settings = {k: v for k, v in (other.settings or {}).items() if k != "reasoning_effort"}
    if effort := (own.settings or {}).get("reasoning_effort"):
        settings["reasoning_effort"] = effort
    return replace(other, settings=settings)


def _less_reasoning(models: Mapping[str, Model]) -> Iterator[_Change]:
    for name, model in [*models.items()][:_MOST_TRIED]:
        settings = dict(model.settings or {})
        if settings.get("reasoning_effort") not in (None, "none", "minimal", "low"):
            lower = replace(model, settings=settings | {"reasoning_effort": "low"})
            yield _Change(
                f'Set reasoning_effort to "low" for {name}', _OTHER_ANSWERS, {name: lower}
            )
