"""What a lead that learns does with a plan: takes the best alternative, and heeds its score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from retinue.journal import step_ids
from retinue.learning.evidence import Subject
from retinue.learning.plan_scores import PlanScores
from retinue.roles.execution.learned import ranked
from retinue.roles.execution.task import Task
from retinue.roles.planning.plan import Plan
from retinue.roles.planning.template import Template
from retinue.util.hashing import digest


def alternatives_to(name: str, templates: Sequence[Template]) -> list[Template]:
    """The template of this name, and those that the model could not tell from it."""
    offers = {each.name: (each.description, each._schema) for each in templates}
    same = [each for each in templates if offers[each.name] == offers.get(name)]
    # With no description, the model goes by the name.
    return [each for each in same if each.description or each.name == name]


def subject_of(lead: str, alternatives: Sequence[Template]) -> Subject:
    """Named by what they share, so that their order and their number can change."""
    first = alternatives[0]
    return Subject("template", f"{lead} ({digest(first.description, first._schema)[:6]})")


async def ranked_plans(task: Task, plan: Plan, templates: Sequence[Template]) -> list[Plan]:
    """The plan and its alternatives, filled in with the same variables, best first."""
    alternatives = alternatives_to(plan.template, templates)
    if len(alternatives) < 2:
        return [plan]
    plans = {
        each.name: replace(each._plan, variables=plan.variables, slot=plan.slot)
        for each in alternatives
    }
    picked_first = sorted(plans, key=lambda name: name != plan.template)
    order = await ranked(task, task.step, subject_of(task.name, alternatives), picked_first)
    return [plans[name] for name in order]


async def poor_shapes(task: Task) -> dict[str, float]:
    """The scores of the shapes of plan that mostly go badly for this lead."""

    async def read() -> dict[str, float]:
        return (await task.session.evidence.fitted(Subject("plan", task.name), PlanScores.fit)).poor

    return await task.once(step_ids.within(task.step, "scores"), dict[str, float], read)
