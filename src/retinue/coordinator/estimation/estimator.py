"""Estimates any team, by sizing the prompts that its roles would really send."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol, cast

import numpy as np

from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.function_role import FunctionCostModel, PastCounts
from retinue.coordinator.estimation.memory import recalled, with_embeddings
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.cost.estimate import FIRM, Estimate, Size, Spend, mean, shuffle
from retinue.cost.forecast import SCENARIOS
from retinue.cost.history import History, PastRun
from retinue.cost.learning import Columns, relevant_runs
from retinue.cost.workload import Workload
from retinue.memory.scope import Scope
from retinue.roles.estimation.prompt_size import PromptSize
from retinue.roles.estimation.task_cost import ContextSizes, TaskCostModel, bounds_of
from retinue.roles.prompting import prompts
from retinue.roles.prompting.drafts import model_of
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.history import HISTORY
from retinue.roles.role import BaseRole, FunctionRole, Role
from retinue.roles.team import Team

_BYTES_AROUND_AN_ENTRY = 32


class _Topology(Protocol):
    def _estimate(self, estimator: Estimator, size: Size, context: EstimateContext) -> Estimate: ...


class Estimator:
    """Serves one preview, or one run with all its decisions."""

    def __init__(
        self,
        resolved: ResolvedTeam,
        history: History,
        seeded: Mapping[str, Size],
        premium: float,
        scope: Scope,
    ) -> None:
        self.resolved = resolved
        self.scope = scope
        self.premium = premium
        self.is_partial = False
        self.bases: dict[str, str] = {}
        self.seeded = seeded
        self.account_left = math.inf
        """What the budget's account can still spend, in billionths of a dollar."""
        self.reused: Mapping[str, tuple[int, int]] | None = None
        """In a preview with reuse: each role's tasks that have answers, and that were looked up."""
        self.route_complaints: Mapping[str, int] = {}
        """By role: the recent complaints about runs in which it took a cheaper route."""
        self._history = history
        self._cost_models: dict[tuple[str, TaskKind], TaskCostModel] = {}
        self._workloads: dict[tuple[str, str, int], Workload] = {}
        self._functions: dict[str, FunctionCostModel] = {}
        self._past_counts: dict[Team, PastCounts | None] = {}

    def take_limits_of(self, other: Estimator) -> None:
        """What `make_estimator` learned from the budget and the store."""
        self.is_partial, self.account_left = other.is_partial, other.account_left
        self.route_complaints = other.route_complaints

    def estimate(
        self, team: Team, size: Size, context: EstimateContext, kind: TaskKind = TaskKind()
    ) -> Estimate:
        if isinstance(team, Role):
            own = self.cost_model(team, kind).estimate(size, self.shown(team, context, size))
            if self.reused is not None:
                own = _only_new(own, team.name, *self.reused.get(team.name, (0, 0)))
            return with_embeddings(own, team, size)
        if isinstance(team, FunctionRole):
            of_member = partial(self.estimate, context=replace(context.within(), attached=()))
            own = self._function(team).estimate(size, of_member, self.past_counts(team))
            return with_embeddings(own, team, size)
        estimate = cast(_Topology, team)._estimate(self, size, context)
        if not self.resolved.learns_counts(team):
            return estimate
        # Its members' turns are not counted one by one, so neither is what they leave to read.
        roles = {n: spend._replace(result_ceiling=math.inf) for n, spend in estimate.roles.items()}
        return replace(estimate, roles=roles)

    def cost_model(self, role: Role[Any], kind: TaskKind) -> TaskCostModel:
        if (cost_model := self._cost_models.get((role.name, kind))) is None:
            targets = self.resolved.targets_for(role.name, kind)
            prompt_size = self._history.remembered(
                (role, kind),
                lambda: PromptSize(role, kind, targets),
                basis=(targets, role.instructions, role.limits),
            )
            seed = list(self.resolved.roles).index(role.name) + len(kind.name)
            cost_model = TaskCostModel(prompt_size, self._workload(prompt_size, kind), seed)
            self._cost_models[role.name, kind] = cost_model
        return cost_model

    def shown(self, role: BaseRole[Any], context: EstimateContext, task: Size) -> ContextSizes:
        """What the role is shown beside its task, which is not shown twice."""
        read = [
            (name, self.seeded.get(name) or self._written(name, context, task))
            for name in role.reads
        ]
        shown = [(name, size) for name, size in read if size is not task]
        if HISTORY in self.seeded:  # as JSON, which is no smaller than the turns and their template
            shown.append((HISTORY, self.seeded[HISTORY]))
        return [*shown, *context.attached, *recalled(role, self.scope)]

    def past_counts(self, team: Team) -> PastCounts | None:
        """For each thing that the team has counted in past runs, scenarios of the count."""
        if not team.members:
            return None
        if team not in self._past_counts:
            history_key = self.resolved.counts_key(team)
            past_runs, _ = relevant_runs(history_key, self._history.of(history_key))
            rows = [row for past_run in past_runs for row in past_run.rows]
            self._past_counts[team] = (
                _scenarios_of(rows) if rows and not self.resolved.scripted else None
            )
        return self._past_counts[team]

    def past_checks(self, role: Role[Any]) -> list[Mapping[str, float]]:
        """What the checks of fan-outs over this role saved, oldest first."""
        key = self.resolved.counts_key(role)
        past_runs = () if self.resolved.scripted else self._history.of(key)
        return [row for each in past_runs if each.wording == key.wording for row in each.rows]

    def _past_runs(self, role: BaseRole[Any], kind: TaskKind = TaskKind()) -> tuple[PastRun, ...]:
        is_scripted = role.name in self.resolved.scripted
        return () if is_scripted else self._history.of(self.resolved.history_key(role, kind))

    def _workload(self, prompt_size: PromptSize, kind: TaskKind) -> Workload:
        """Packs of every size share one with single tasks."""
        role = prompt_size.role
        key = role.name, kind.name, model_of(kind)
        if (workload := self._workloads.get(key)) is None:
            known = bounds_of(prompt_size), role.expect, self.resolved.history_key(role, kind)
            past_runs = self._past_runs(role, kind)
            if model_of(kind) and not past_runs:  # on defaults it could look dearer, and never run
                past_runs = self._past_runs(role)
            workload = self._history.remembered(
                known, lambda: Workload(*known, past_runs), past_runs
            )
            self._workloads[key] = workload
            self.bases.setdefault(role.name, workload.basis)
        return workload

    def _function(self, role: FunctionRole[Any]) -> FunctionCostModel:
        if role.name not in self._functions:
            past_runs, note = relevant_runs(self.resolved.history_key(role), self._past_runs(role))
            self.bases[role.name] = note if past_runs else "Expect" if role.expect else "defaults"
            targets = self.resolved.targets[role.name]
            self._functions[role.name] = self._history.remembered(
                role,
                lambda: FunctionCostModel(
                    role, targets, Columns.of(past_runs) if past_runs else None
                ),
                basis=(past_runs, targets, role.limits, role.expect),
            )
        return self._functions[role.name]

    def _written(self, name: str, context: EstimateContext, task: Size) -> Size:
        """What a role has put in its namespace by now."""
        spend, author = context.written.get(name, Spend()), self.resolved.roles[name]
        label = len(name.encode()) + _BYTES_AROUND_AN_ENTRY
        likely = spend.result_bytes + spend.tasks * label
        if task.author == name:
            likely = max(likely - mean(task.likely) - label, 0)
        # Tools and functions can write what they like, and so can repeats not yet counted.
        writes_only_results = isinstance(author, Role) and not author.tools
        if not (writes_only_results and spend.tasks) or context.is_repeated:
            return Size(likely)
        most_entries = spend.result_ceiling / prompts.MAX_BYTES_PER_OUTPUT_TOKEN
        return Size(likely, ceiling=spend.result_ceiling + most_entries * label)


def _only_new(estimate: Estimate, role: str, reused: int, known: int) -> Estimate:
    share = 1 - reused / known if known else 1
    samples = estimate.samples * share
    if not known:  # it may have answers too, so no budget is refused on its account
        samples[FIRM] = 0
    spend = estimate.roles[role]
    new = spend.times(share, 1)._replace(tasks=spend.tasks, result_bytes=spend.result_bytes)
    return replace(estimate, samples=samples, roles={role: new})


def _scenarios_of(rows: list[Mapping[str, float]]) -> PastCounts:
    """Every count in one scenario comes from the same past task."""
    chosen = [rows[n] for n in (2 * shuffle(8) + 1) * len(rows) // (2 * SCENARIOS)]
    return cache(lambda name: np.array([row.get(name, 0) for row in chosen], dtype=float))
