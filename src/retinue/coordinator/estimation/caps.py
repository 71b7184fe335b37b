"""Sets a preview against the limits that its own figures do not show."""

from __future__ import annotations

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from retinue.blackboard.board import TASK
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.items import Items
from retinue.cost.advice import Advice, Blocked, Cap
from retinue.cost.budget import Budget, has_default_cap
from retinue.cost.estimate import CostVector, Estimate, mean
from retinue.cost.money import format_usd
from retinue.cost.preview import Preview, as_usd
from retinue.roles.prompting.context_window import FILL_AFTER_CUT
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.role import Role
from retinue.roles.team import first_reader


def advice_on_limits(
    preview: Preview, one: Estimate, estimator: Estimator, budget: Budget | None
) -> Advice:
    caps = tuple(_caps(preview, one, estimator, budget)) if budget else ()
    blocked = next(_blocked(preview, caps, estimator), None)
    return Advice(caps=caps, blocked=blocked, is_default_cap=has_default_cap(budget))


def _caps(preview: Preview, one: Estimate, estimator: Estimator, budget: Budget) -> Iterator[Cap]:
    usd, worst = preview.usd, preview.worst_request.usd
    if budget.account:
        left = as_usd(estimator.account_left)
        text = f"the {format_usd(left)} that the account {budget.account.name} has left"
        yield Cap(None, text, left, usd.expected, usd.high, worst)
    for row in preview.roles if usd.expected else ():
        if row.usd and (cap := budget.per_role.get(row.name)) is not None:
            text, expected = f"{row.name}'s own cap of {format_usd(cap)}", row.usd / preview.runs
            nanos = one.largest_by_role.get(row.name)
            high, reserved = expected * usd.high / usd.expected, as_usd(nanos) if nanos else worst
            yield Cap(row.name, text, Decimal(str(cap)), expected, high, reserved)


def _blocked(preview: Preview, caps: tuple[Cap, ...], estimator: Estimator) -> Iterator[Blocked]:
    """The roles whose smallest request is over a limit, from the one that reads the task."""
    allowed, worst = preview.budget, preview.worst_request
    most = min([allowed.usd, *(cap.usd for cap in caps)])
    if worst.usd <= most and worst.tokens <= allowed.tokens:
        return
    first, task_bytes = _first_task(estimator)
    for row in sorted(preview.roles, key=lambda row: row.name != first):
        role = estimator.resolved.roles[row.name]
        # A cheaper model may answer where the role's own could not.
        if not (row.calls and isinstance(role, Role)) or estimator.resolved.cheaper.get(row.name):
            continue
        least = _least_reservation(estimator, role, task_bytes if row.name == first else 0)
        usd, is_first = as_usd(least.nanos), row.name == first and not preview.reused
        limits = [(allowed.usd, f"the budget of {format_usd(allowed.usd)}")]
        limits += [(cap.usd, cap.text) for cap in caps if cap.role in (None, row.name)]
        if passed := [text for limit, text in limits if usd > limit]:
            yield Blocked(row.name, is_first, usd, format_usd(usd), passed[0])
        elif (tokens := math.floor(least.tokens)) > allowed.tokens:
            budget = f"the budget of {allowed.tokens:,.0f} tokens"
            yield Blocked(row.name, is_first, tokens, f"{tokens:,} tokens", budget)


def _first_task(estimator: Estimator) -> tuple[str, float]:
    """The team that the run starts with, and the bytes of the smallest task that it is given."""
    team, size = first_reader(estimator.resolved.team), estimator.seeded[TASK]
    if team._kind != "FanOut":
        return team.name, mean(size.firm)
    is_known = size.item or any(each.has_parts and each.data for each in size.values)
    sizes = Items.within(size).sizes if is_known else None
    return first_reader(team.members[0]).name, 0 if sizes is None else float(sizes.min())


def _least_reservation(estimator: Estimator, role: Role[Any], task_bytes: float) -> CostVector:
    """On its own model, with nothing in the prompt that is not sure to be there."""
    size = estimator.cost_model(role, TaskKind()).prompt_size
    seeded = [
        estimator.seeded[name] for name in role.reads if name != TASK and name in estimator.seeded
    ]
    prompt = size.fixed_bytes() + task_bytes + sum(mean(each.firm) for each in seeded)
    if (room := size.prompter.room) and prompt > room:
        prompt = room * FILL_AFTER_CUT / 2  # it is cut to somewhere below that share
    return size._terms[0].reservation(prompt)
