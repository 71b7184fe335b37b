"""Estimates any team, by sizing the prompts that its roles would really send."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from retinue.coordinator.cast import Cast
from retinue.coordinator.functions import FunctionSizing
from retinue.coordinator.memory_cost import recalled, with_embeddings
from retinue.coordinator.outlook import Outlook
from retinue.coordinator.topology import Topology
from retinue.cost.estimate import Estimate, Size, Spend, mean, shuffle
from retinue.cost.forecast import SCENARIOS, Samples
from retinue.cost.history import History, Lesson
from retinue.cost.learning import Columns, relevant_lessons
from retinue.cost.workload import Workload
from retinue.memory.scope import Scope
from retinue.roles import prompts
from retinue.roles.footprint import Footprint
from retinue.roles.forms import Duty
from retinue.roles.role import FunctionRole, Member, Role
from retinue.roles.sizing import Context, Sizing, bounds_of
from retinue.roles.team import Team

Shapes = Callable[[str], Samples]
_BYTES_AROUND_AN_ENTRY = 32


class Estimator:
    """Serves one preview, or one run with all its decisions."""

    def __init__(
        self, cast: Cast, history: History, seeded: Mapping[str, Size], premium: float, scope: Scope
    ) -> None:
        self.cast = cast
        self.scope = scope
        self.premium = premium
        self.bases: dict[str, str] = {}
        self.seeded = seeded
        self._history = history
        self._sizings: dict[tuple[str, Duty], Sizing] = {}
        self._workloads: dict[tuple[str, str], Workload] = {}
        self._functions: dict[str, FunctionSizing] = {}
        self._shapes: dict[Team, Shapes | None] = {}

    def estimate(self, team: Team, size: Size, outlook: Outlook, duty: Duty = Duty()) -> Estimate:
        if isinstance(team, Role):
            own = self.sizing(team, duty).estimate(size, self.context(team, outlook, size))
            return with_embeddings(own, team, size)
        if isinstance(team, FunctionRole):
            return with_embeddings(self._function(team).estimate(self, size, outlook), team, size)
        assert isinstance(team, Topology)
        estimate = team._estimate(self, size, outlook)
        if not self.cast.has_shapes(team):
            return estimate
        # Its members' turns are not counted one by one, so neither is what they leave to read.
        roles = {n: spend._replace(result_ceiling=math.inf) for n, spend in estimate.roles.items()}
        return replace(estimate, roles=roles)

    def sizing(self, role: Role[Any], duty: Duty) -> Sizing:
        if (sizing := self._sizings.get((role.name, duty))) is None:
            routes = self.cast.routes[role.name]
            footprint = self._history.remembered(
                (role, duty),
                lambda: Footprint(role, duty, routes),
                basis=(routes, role.instructions, role.limits),
            )
            seed = list(self.cast.roles).index(role.name) + len(duty.name)
            sizing = Sizing(footprint, self._workload(footprint, duty), seed)
            self._sizings[role.name, duty] = sizing
        return sizing

    def context(self, role: Member[Any], outlook: Outlook, task: Size) -> Context:
        """What the role is shown beside its task, which is not shown twice."""
        read = [
            (name, self.seeded.get(name) or self._written(name, outlook, task))
            for name in role.reads
        ]
        shown = [(name, size) for name, size in read if size is not task]
        return [*shown, *outlook.attached, *recalled(role, self.scope)]

    def shapes(self, team: Team) -> Shapes | None:
        """For each thing that the team has counted in past runs, scenarios of the count."""
        if team not in self._shapes:
            subject = self.cast.shape_subject(team)
            lessons, _ = relevant_lessons(subject, self._history.of(subject))
            rows = [row for lesson in lessons for row in lesson.rows]
            self._shapes[team] = _scenarios_of(rows) if rows and not self.cast.scripted else None
        return self._shapes[team]

    def _lessons(self, role: Member[Any], duty: Duty = Duty()) -> tuple[Lesson, ...]:
        is_scripted = role.name in self.cast.scripted
        return () if is_scripted else self._history.of(self.cast.subject(role, duty))

    def _workload(self, footprint: Footprint, duty: Duty) -> Workload:
        """Packs of every size share one with single tasks."""
        role = footprint.role
        if (workload := self._workloads.get((role.name, duty.name))) is None:
            known = bounds_of(footprint), role.expect, self.cast.subject(role, duty)
            lessons = self._lessons(role, duty)
            workload = self._history.remembered(known, lambda: Workload(*known, lessons), lessons)
            self._workloads[role.name, duty.name] = workload
            self.bases.setdefault(role.name, workload.basis)
        return workload

    def _function(self, role: FunctionRole[Any]) -> FunctionSizing:
        if role.name not in self._functions:
            lessons, note = relevant_lessons(self.cast.subject(role), self._lessons(role))
            self.bases[role.name] = note if lessons else "Expect" if role.expect else "defaults"
            self._functions[role.name] = self._history.remembered(
                role,
                lambda: FunctionSizing(role, Columns.of(lessons) if lessons else None),
                basis=(lessons, role.limits, role.expect),
            )
        return self._functions[role.name]

    def _written(self, name: str, outlook: Outlook, task: Size) -> Size:
        """What a role has put in its namespace by now."""
        spend, author = outlook.written.get(name, Spend()), self.cast.roles[name]
        label = len(name.encode()) + _BYTES_AROUND_AN_ENTRY
        likely = spend.result_bytes + spend.tasks * label
        if task.author == name:
            likely = max(likely - mean(task.likely) - label, 0)
        # Tools and functions can write what they like, and so can repeats not yet counted.
        writes_only_results = isinstance(author, Role) and not author.tools
        if not (writes_only_results and spend.tasks) or outlook.is_repeated:
            return Size(likely)
        most_entries = spend.result_ceiling / prompts.MAX_BYTES_PER_OUTPUT_TOKEN
        return Size(likely, ceiling=spend.result_ceiling + most_entries * label)


def _scenarios_of(rows: list[Mapping[str, float]]) -> Shapes:
    """Every count in one scenario comes from the same past task."""
    chosen = [rows[n] for n in (2 * shuffle(8) + 1) * len(rows) // (2 * SCENARIOS)]
    return cache(lambda name: np.array([row.get(name, 0) for row in chosen], dtype=float))
