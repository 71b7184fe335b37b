"""A lead's side of a plan, where its tools are: checking a plan, and calling a step's tool."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic_core import to_jsonable_python

from retinue.blackboard.values import Value
from retinue.memory.scope import digest
from retinue.protocol.chat import ToolSpec
from retinue.protocol.errors import Stop
from retinue.protocol.status import Cause
from retinue.roles.context import context_maker
from retinue.roles.forms import Duty, Interim, InvalidAnswer
from retinue.roles.loop import ModelLoop
from retinue.roles.plan_cache import TOPIC, Slot, find_plan
from retinue.roles.plan_forms import TOOL_RESULT, Directing, NoChoice, Picking, Planning, described
from retinue.roles.plans import PLANS, InvalidPlan, Plan, Proposal, call_digest
from retinue.roles.references import BadReference
from retinue.roles.role import Role
from retinue.roles.task import Task
from retinue.roles.tool_calls import ToolCall
from retinue.store.journal import STEPS, record
from retinue.tools.tool import Tool
from retinue.tools.toolbox import declared_tools

_REPEATS = "repeats subtask {}, which has taken effect"


@dataclass(frozen=True)
class Calling(Duty):
    """A plan's tool step. The task is the arguments, and no model is asked."""

    name: ClassVar[str] = "call"

    tool: str
    timeout: float | None
    repeats: int | None = None
    """The subtask of an earlier plan that made the same call."""


def revisable(step: str, epoch: int) -> str:
    """Names the record that lets a new plan work around a tool step's failure."""
    return f"{step}:revisable{epoch}"


async def call_tool(task: Task, duty: Calling, arguments: dict[str, Any]) -> Interim:
    """The result, and a warning if it is a stand-in."""
    assert isinstance(task.role, Role)
    task.tally.is_whole = False
    call = ToolCall(task, f"{task.step}:call", duty.tool, arguments, context_maker(task))
    mark = record(STEPS, revisable(task.step, task.journal.epoch), True)
    tool = task.resident.toolbox.find(duty.tool)
    if tool and tool.effect and duty.repeats is not None:  # references hid it from the plan's check
        task.journal.note(mark)
        raise Stop(Cause.TOOL, f"It {_REPEATS.format(duty.repeats)}.")
    try:
        async with asyncio.timeout(duty.timeout):
            seen = await call.observe(typed=True)
    except TimeoutError:
        reason = f"{duty.tool} gave no result within the step's {duty.timeout:g} s."
        # A new plan could repeat the effect under a new key. A resume settles it instead.
        if tool and any(each.effect for each in tool.reachable()):
            raise Stop(Cause.TIME, f"{reason} It may have taken effect.") from None
        task.journal.note(mark)
        raise Stop(Cause.TIME, reason) from None
    if seen.ok:
        task.board.codec.learn(tool and tool.returns)
        result = task.board.codec.decode(seen.value, lenient=True)
        return Interim([to_jsonable_python(result), seen.advice()])
    if seen.code in task.role.exits.final_states:
        raise Stop(Cause.FINAL_STATE, f"{task.name} ended in the state {seen.code}: {seen.cause}")
    if seen.action != "abort":
        task.journal.note(mark)
    doubt = " It may have taken effect all the same." if seen.in_doubt else ""
    reason = f"{seen.tool} failed ({seen.code}): {seen.cause.rstrip('.')}.{doubt}"
    raise Stop(Cause.REJECTED if seen.code == "rejected" else Cause.TOOL, reason)


async def direct(
    task: Task,
    role: Role[Any],
    offered: tuple[ToolSpec, ...],
    context: Sequence[tuple[str, Value]],
    item: Value,
) -> Any:
    """The role's answer, or an `Interim` with a plan that is fit to run."""
    duty = task.duty
    assert isinstance(duty, Directing)
    if duty.plans_tools:
        duty, offered = duty.offering(_tools(task, offered)), ()
    plan, slot, ticket = None, None, task.visit.ticket
    if duty.cache and not ticket.rehearsal:
        shown = [[(label, value.text) for label, value in context], item.text]
        slot = await _slot(task, role, duty, shown)
        plan = await find_plan(task.journal.store, ticket.scope, slot)
    if plan:
        task.tally.is_whole = False
        task.trace("took its plan from the cache")
    else:
        answer = await _PlanLoop(task, role, duty, offered, context, item).run()
        if not isinstance(answer, Interim):
            return answer
        plan = replace(answer.data, slot=slot and list(slot))
    await _require_usable(task, plan)
    return Interim(plan.dump())


class _PlanLoop(ModelLoop):
    def __init__(
        self,
        task: Task,
        role: Role[Any],
        duty: Directing,
        tools: tuple[ToolSpec, ...],
        context: Sequence[tuple[str, Value]],
        item: Value,
    ) -> None:
        super().__init__(task, role, tools, context, [item], duty)
        self._conversation.cut_context(TOOL_RESULT)
        self._item = item

    def _parse(self, text: str) -> Any:
        try:
            answer = super()._parse(text)
            if isinstance(answer, Interim):
                self._check_calls(answer.data)
                if isinstance(self._duty, Planning) and not self._item.has_parts:
                    self._duty.check_lists(answer.data)
                self._judge("")
        except NoChoice:
            raise
        except InvalidAnswer as invalid:
            # A review that cannot be read may have been meant as the answer.
            if isinstance(invalid, InvalidPlan) or type(self._duty) in (Planning, Picking):
                self._judge(str(invalid))
            raise
        return answer

    def _check_calls(self, plan: Plan) -> None:
        find = self._task.resident.toolbox.find
        try:
            plan.check_calls(plan.live(), find, plan.variables)
        except BadReference as error:
            raise InvalidPlan(str(error)) from None
        made = dict(self._duty.calls_made if isinstance(self._duty, Planning) else ())
        for subtask in plan.subtasks if made else ():
            tool = find(subtask.get("tool", ""))
            same = tool and tool.effect and call_digest(tool.name, subtask["arguments"])
            if same and same in made:
                raise InvalidPlan(f"subtask {subtask['id']} {_REPEATS.format(made[same])}")

    def _judge(self, problem: str) -> None:
        task = self._task
        proposal = Proposal(task.name, task.step, not problem, problem)
        task.journal.note(record(PLANS, f"{task.step}:m{self._number}", proposal))


def _tools(task: Task, specs: Sequence[ToolSpec]) -> list[Tool]:
    return [tool for spec in specs if (tool := task.resident.toolbox.find(spec.name))]


async def _require_usable(task: Task, plan: Plan) -> None:
    for name in dict.fromkeys(each["tool"] for each in plan.live() if "tool" in each):
        tool = task.resident.toolbox.find(name)
        if why := await task.why_unusable(tool) if tool else f"{task.name} has no such tool":
            what = f"The template {plan.template}" if plan.template else "The plan"
            reason = f"{what} was refused before its first step, since {name} is out of use"
            raise Stop(Cause.TOOL, f"{reason}: {why.rstrip('.')}.")


async def _slot(task: Task, role: Role[Any], duty: Directing, shown: object) -> Slot:
    def contracts(tools: Sequence[Tool]) -> list[object]:
        return [[t.name, described(t), t.approval, bool(t.effect)] for t in tools]

    assert duty.cache
    team, lifetime = duty.cache
    version = digest(
        task.resident.routes[0].model.name,
        task.resident.prompter(task.duty).system,
        contracts(declared_tools(role.tools)),
        [each._digest for each in duty.templates] if isinstance(duty, Picking) else None,
    )
    # A source's tools can change while the role is loaded.
    usable = await task.resident.toolbox.offered("", sys.maxsize, await task.controls())
    key = digest(version, contracts(_tools(task, usable)), shown, task.visit.ticket.caller)
    return Slot(TOPIC + digest(team, role.name), version, key, time.time(), lifetime)
