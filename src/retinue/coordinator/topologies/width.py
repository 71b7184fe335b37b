"""A run's decision on the width of a fan-out, or of a supervisor's group of subtasks."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace

from retinue.coordinator.estimation.check_plan import CheckPlan
from retinue.coordinator.estimation.fan_out_width import FanOutSpec, WidthChooser
from retinue.coordinator.estimation.items import Items
from retinue.coordinator.topologies.base import StepContext
from retinue.cost.preview import Verdict
from retinue.cost.verdict import unchecked_warning
from retinue.journal import step_ids
from retinue.journal.topics import VERDICTS, checkpoints, warning
from retinue.protocol.events import FannedOut
from retinue.protocol.messages import ContextRef


@dataclass(frozen=True)
class CheckStarted:
    task: ContextRef | None
    seed: int
    """Every sample of the check follows from it."""
    plan: CheckPlan


CHECK_STARTS = checkpoints(CheckStarted)


async def decide_width(
    step: StepContext,
    spec: FanOutSpec,
    items: Items,
    label: str = "verdict",
    task: ContextRef | None = None,
) -> Verdict:
    """The verdict on the real items and the money that is left, journaled before it is used."""
    services = step.services
    if (chosen := await step.get_checkpoint(VERDICTS, label)) is None:
        context = await services.estimate_context(step, spec.team)
        chosen, _, plan = WidthChooser(spec, services.estimator, items, context).decide()
        records = []
        if plan and chosen.check:
            chosen = replace(chosen, check=replace(chosen.check, step=step.id))
            started = CheckStarted(task, secrets.randbits(53), plan)
            records.append(CHECK_STARTS.record(step_ids.within(step.id, "check"), started))
        else:
            step.note_route(spec.team, chosen.width < chosen.items)
        verdict = VERDICTS.record(step_ids.within(step.id, label), chosen)
        await step.board.journal.commit(*records, verdict)
    services.spread(spec.team, chosen.width)
    services.emit(FannedOut(spec.name, step.id, chosen.items, chosen.width, chosen.reason))
    if text := unchecked_warning(chosen):
        await step.board.journal.commit(warning(text))
    return chosen
