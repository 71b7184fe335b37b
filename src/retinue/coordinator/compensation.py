"""Undoes a failed run's side effects, the latest first."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from retinue.coordinator.records import RUN, Compensation
from retinue.cost.guard import Amount
from retinue.protocol.errors import Stop
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.forms import Duty
from retinue.roles.task import Assignment
from retinue.roles.tool_calls import EFFECTS, INTENTS, SideEffect
from retinue.store.journal import STEPS, Journal, record
from retinue.tools.observation import Observation
from retinue.tools.toolbox import declared_tools

if TYPE_CHECKING:
    from retinue.coordinator.execution import Execution


@dataclass(frozen=True)
class _Undoing:
    """Once this is journaled the run cannot go forward: its replay would assume undone effects."""

    cause: Cause
    reason: str
    handover: ContextRef | None


async def failure_being_undone(journal: Journal) -> Stop | None:
    undoing = await journal.get(_Undoing, RUN, "undoing")
    return Stop(undoing.cause, undoing.reason, undoing.handover) if undoing else None


async def compensate(execution: Execution, failure: Stop) -> tuple[Compensation, ...]:
    journal = execution.journal
    intents = await journal.all(SideEffect, INTENTS)
    if not intents:
        return ()
    effects = [e for e in await journal.all(SideEffect, EFFECTS) if not e.round.startswith("undo.")]
    if any(effect.can_undo for effect in effects):
        undoing = _Undoing(failure.cause, failure.reason, failure.handover)
        await journal.commit(record(RUN, "undoing", undoing))
    report = [await _undo(execution, effect) for effect in _distinct(execution, effects[::-1])]

    confirmed = set(map(_call_of, effects))
    for intent in intents:
        if _call_of(intent) in confirmed or intent.round.startswith("undo."):
            continue
        seen = await journal.get(Observation, STEPS, intent.round)
        if seen is None or seen.in_doubt:
            why = "it may have taken effect, but gave no result"
            report.append(Compensation(intent.role, intent.tool, intent.arguments, "unknown", why))
    return tuple(report)


def summary(report: tuple[Compensation, ...]) -> str:
    undone = sum(each.outcome == "undone" for each in report)
    parts = [f"{undone} of {len(report)} side effects were undone."]
    for each in [each for each in report if each.outcome in ("failed", "unknown")][:3]:
        parts.append(f"{each.tool} was not undone: {each.reason.rstrip('.')}.")
    return " ".join(parts)


def _call_of(effect: SideEffect) -> str:
    return effect.round.rpartition("/")[0]


def _distinct(execution: Execution, effects: list[SideEffect]) -> Iterable[SideEffect]:
    """The rounds of a repeatable call share one key, and so had one effect between them."""
    repeatable = {
        (role.name, each.name)
        for role in execution.cast.roles.values()
        for tool in declared_tools(role.tools)
        for each in tool.reachable()
        if each.repeatable
    }
    distinct: dict[tuple[str, str], SideEffect] = {}
    for effect in effects:
        occasion = _call_of(effect) if (effect.role, effect.tool) in repeatable else effect.round
        distinct.setdefault((occasion, effect.tool), effect)
    return distinct.values()


async def _undo(execution: Execution, effect: SideEffect) -> Compensation:
    if not effect.can_undo:
        return Compensation(effect.role, effect.tool, effect.arguments, "no undo")
    role = execution.cast.roles[effect.role]
    message = Message(
        id=f"undo.{hashlib.sha256(effect.id.encode()).hexdigest()[:16]}",
        sender=execution.cast.team.name,
        recipient=role.name,
        type="undo",
        payload={"effect": effect.id},
        deadline=time.time() + role.limits.seconds,
    )
    try:
        await execution.dispatcher.deliver(role, Assignment(message, Duty(), Amount(), True))
    except Stop as stop:
        return Compensation(effect.role, effect.tool, effect.arguments, "failed", stop.reason)
    return Compensation(effect.role, effect.tool, effect.arguments, "undone")
