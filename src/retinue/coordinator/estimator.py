"""Estimates any team, by sizing the prompts that its roles would really send."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from retinue.coordinator.cast import Cast
from retinue.coordinator.outlook import Outlook
from retinue.coordinator.topology import Topology
from retinue.cost import workload
from retinue.cost.estimate import (
    SECONDS,
    Estimate,
    Figures,
    Quantity,
    Size,
    Spend,
    in_sequence,
    mean,
    shuffle,
)
from retinue.cost.forecast import SCENARIOS, Samples
from retinue.cost.history import History
from retinue.cost.money import NANOS_PER_USD
from retinue.cost.workload import Columns, relevant_lessons
from retinue.roles.forms import Duty
from retinue.roles.resident import THREADS_PER_ROLE
from retinue.roles.role import FunctionRole, Member, Role
from retinue.roles.sizing import GRACE_SECONDS, Sizing
from retinue.roles.team import Team
from retinue.tools.toolbox import declared_tools


class Estimator:
    def __init__(
        self, cast: Cast, history: History, seeded: Mapping[str, Size], premium: float
    ) -> None:
        self.cast = cast
        self.premium = premium
        self.bases: dict[str, str] = {}
        self.seeded = seeded
        self._history = history
        self._sizings: dict[tuple[str, Duty], Sizing] = {}

    def estimate(self, team: Team, size: Size, outlook: Outlook, duty: Duty = Duty()) -> Estimate:
        if isinstance(team, Topology):
            return team._estimate(self, size, outlook)
        if isinstance(team, FunctionRole):
            return self._function(team, size, outlook)
        assert isinstance(team, Role)
        return self.sizing(team, duty).estimate(size, self.context(team, outlook))

    def sizing(self, role: Role[Any], duty: Duty) -> Sizing:
        key = role.name, duty
        if key not in self._sizings:
            subject = self.cast.subject(role, duty)
            lessons = () if role.name in self.cast.scripted else self._history.of(subject.topic)
            routes = self.cast.routes[role.name]
            learned = next(
                (
                    s.workload
                    for (n, d), s in self._sizings.items()
                    if (n, d.name) == (role.name, duty.name)
                ),
                None,
            )
            seed = list(self.cast.roles).index(role.name) + len(duty.name)
            self._sizings[key] = Sizing(role, duty, routes, learned or (subject, lessons), seed)
            self.bases.setdefault(role.name, self._sizings[key].workload.basis)
        return self._sizings[key]

    def context(self, role: Member[Any], outlook: Outlook) -> list[tuple[str, Size]]:
        read = [
            (name, self.seeded.get(name) or self._written(name, outlook)) for name in role.reads
        ]
        return [*read, *outlook.attached]

    def shapes(self, team: Team) -> Callable[[str], Samples] | None:
        """For each thing that the team has counted in past runs, scenarios of the count."""
        subject = self.cast.shape_subject(team)
        lessons, _ = relevant_lessons(subject, self._history.of(subject.topic))
        rows = [row for lesson in lessons for row in lesson.rows]
        if not rows or self.cast.scripted:
            return None
        chosen = shuffle(8) * len(rows) // SCENARIOS
        return lambda name: np.array([row.get(name, 0) for row in rows], dtype=float)[chosen]

    def _written(self, name: str, outlook: Outlook) -> Size:
        spend, author = outlook.written.get(name, Spend()), self.cast.roles[name]
        # Tools and functions can write what they like, and so can repeats not yet counted.
        is_bounded = (
            spend.tasks
            and not outlook.is_repeated
            and isinstance(author, Role)
            and not author.tools
        )
        labels = len(name) + 32
        ceiling = spend.result_ceiling * (1 + labels / 16) if is_bounded else math.inf
        return Size(spend.result_bytes + spend.tasks * labels, 0, ceiling)

    def _function(self, role: FunctionRole[Any], size: Size, outlook: Outlook) -> Estimate:
        subject = self.cast.subject(role)
        lessons, note = relevant_lessons(subject, self._history.of(subject.topic))
        self.bases[role.name] = note if lessons else "Expect" if role.expect else "defaults"
        past = Columns.of(lessons) if lessons else None
        total = self._uses(role, size, outlook)
        result = _function_result(role, size, past, total.result if role._members else None)
        if role._members:  # its answer was written by the teams that it calls
            result = replace(result, tokens=total.result.tokens)

        spend = Spend(tasks=1, result_bytes=mean(result.likely), result_ceiling=math.inf)
        own = Estimate(result=result, roles={role.name: spend}, at_once=THREADS_PER_ROLE)
        total = own.then(total).then(_tool_spend(role, past))
        if past:
            seconds = np.sort(past.other_seconds)[shuffle(9) * len(past.cut) // SCENARIOS]
            total = total.lasting(seconds)
        elif role.expect and role.expect.seconds is not None:
            total = total.lasting(np.full(SCENARIOS, float(role.expect.seconds)))
        ceiling = total.ceiling._replace(seconds=role.limits.seconds + GRACE_SECONDS)
        samples = total.samples
        samples[:, SECONDS] = np.minimum(samples[:, SECONDS], role.limits.seconds)
        return replace(total, result=result, ceiling=ceiling)

    def _uses(self, role: FunctionRole[Any], size: Size, outlook: Outlook) -> Estimate:
        """With nothing to go on, each team in `uses` is called once, with a task like its own."""
        if not role._members:
            return Estimate()
        shapes, choices = self.shapes(role), len(role._members) + len(role.tools)
        expected = role.expect.calls if role.expect else None
        share = min(choices if expected is None else expected, role.limits.steps) / choices
        estimates, ceiling = [], Figures()
        for index, team in enumerate(role._members):
            count: Quantity = shapes(f"calls {index}") if shapes else share
            given = Size(size.likely, count=_count(size))
            if shapes and mean(count):
                given_bytes = shapes(f"bytes {index}").sum() / shapes(f"calls {index}").sum()
                items = shapes(f"items {index}").sum() / shapes(f"calls {index}").sum()
                given = Size(given_bytes, count=items or None)
            one = self.estimate(team, given, replace(outlook.within(), attached=()))
            ceiling = ceiling.at_least(one.ceiling)
            is_firm = bool(shapes) or (expected is not None and choices == 1)
            estimates.append(one.times(count, most=role.limits.steps, is_firm=is_firm))
        return replace(in_sequence(estimates), ceiling=ceiling.scaled(role.limits.steps))


def _tool_spend(role: FunctionRole[Any], past: Columns | None) -> Estimate:
    tools, spent = declared_tools(role.tools), Estimate()
    if not any(tool.worst_usd for tool in tools):
        return spent
    expected = role.expect.calls if role.expect else None
    share = 1 if expected is None else expected / (len(role._members) + len(role.tools))
    nanos = sum(float(tool.price) for tool in tools) * share * NANOS_PER_USD
    spent.samples[0, 0] = nanos
    if past:
        spent.samples[:, 0] = np.sort(past.tool_nanos)[shuffle(9) * len(past.cut) // SCENARIOS]
    dearest = (
        max(sum(each.worst_usd for each in tool.reachable()) for tool in tools) * NANOS_PER_USD
    )
    spend = Spend(nanos=spent.expected.nanos, tool_nanos=spent.expected.nanos)
    return replace(
        spent,
        ceiling=Figures(dearest * role.limits.steps),
        largest_request=Figures(max(float(tool.price) for tool in tools) * NANOS_PER_USD),
        roles={role.name: spend},
    )


def _function_result(
    role: FunctionRole[Any], size: Size, past: Columns | None, of_last_team: Size | None
) -> Size:
    """With nothing to go on, a function returns what its last team does, or what it was given."""
    if past:
        given, returned = np.maximum(past.task_bytes, 1), np.maximum(past.result_bytes, 1)
        power = 1.0
        if given.max() > 1.2 * given.min():
            power = float(np.clip(np.polyfit(np.log(given), np.log(returned), 1)[0], 0, 1))
        scale = (max(mean(size.likely), 1) / given) ** power
        count = float((past.result_items * scale).mean()) or None
        return Size(float((returned * scale).mean()), tokens=size.tokens, count=count)
    count = role.expect.items if role.expect else None
    if role.expect and role.expect.output_tokens is not None:
        expected = role.expect.output_tokens * workload.BYTES_PER_TOKEN
        return Size(expected, expected, tokens=size.tokens, count=count)
    like = of_last_team or size
    return Size(like.likely, tokens=size.tokens, count=count or _count(like))


def _count(size: Size) -> float | None:
    if size.values and all(value.has_parts for value in size.values):
        return sum(len(value.data) for value in size.values) / len(size.values)
    return size.count
