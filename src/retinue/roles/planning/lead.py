"""A lead's side of a plan, where its tools are: checking a plan, and calling a step's tool."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from pydantic_core import to_jsonable_python

from retinue.blackboard.values import Value, with_files_in_place
from retinue.files.file import as_label
from retinue.journal import step_ids
from retinue.journal.records import Proposal
from retinue.journal.topics import MARKS, PLANS, warning
from retinue.protocol.chat import ToolSpec
from retinue.protocol.errors import Stop
from retinue.protocol.status import Cause
from retinue.roles.execution.context import context_maker
from retinue.roles.execution.model_loop import ModelLoop
from retinue.roles.execution.task import Task
from retinue.roles.execution.tool_calls import JournaledToolCall
from retinue.roles.output_type import InvalidAnswer
from retinue.roles.planning.cache import TOPIC, Slot, find_plan
from retinue.roles.planning.formats import (
    TOOL_RESULT,
    LeadTask,
    MergeTask,
    NoChoice,
    PickTemplateTask,
    PlanTask,
    described,
)
from retinue.roles.planning.learned import poor_shapes, ranked_plans
from retinue.roles.planning.plan import InvalidPlan, Plan, call_digest
from retinue.roles.planning.references import BadReference
from retinue.roles.prompting.formats import ControlOutput, TaskKind
from retinue.roles.role import Role
from retinue.tools.permissions import held_by
from retinue.tools.results import as_delivered, files_in
from retinue.tools.tool import Tool
from retinue.tools.toolbox import declared_tools
from retinue.util.hashing import digest

_REPEATS = "repeats subtask {}, which has taken effect"


@dataclass(frozen=True)
class ToolStepTask(TaskKind):
    """A plan's tool step. The task is the arguments, and no model is asked."""

    name: ClassVar[str] = "call"

    tool: str
    timeout: float | None
    repeats: int | None = None
    """The subtask of an earlier plan that made the same call."""


async def run_tool_step(task: Task, kind: ToolStepTask, given: Value) -> ControlOutput:
    """The result as JSON, a warning if it is a stand-in, and itself if the JSON misstates it."""
    assert isinstance(task.role, Role)
    task.counter.is_whole = False
    call = JournaledToolCall(
        task,
        step_ids.within(task.step, "call"),
        kind.tool,
        given.data,
        context_maker(task),
        given.files,
    )
    mark = MARKS.record(step_ids.revisable(task.step, task.journal.epoch), True)
    tool = task.loaded.toolbox.find(kind.tool)
    if tool and tool.effect and kind.repeats is not None:  # references hid it from the plan's check
        task.journal.note(mark)
        raise Stop(Cause.TOOL, f"It {_REPEATS.format(kind.repeats)}.")
    try:
        async with asyncio.timeout(kind.timeout):
            seen = await call.observe(typed=True)
    except TimeoutError:
        reason = f"{kind.tool} gave no result within the step's {kind.timeout:g} s."
        # A new plan could repeat the effect under a new key. A resume settles it instead.
        if tool and any(each.effect for each in tool.reachable()):
            raise Stop(Cause.TIME, f"{reason} It may have taken effect.") from None
        task.journal.note(mark)
        raise Stop(Cause.TIME, reason) from None
    if seen.ok:
        task.board.codec.learn(tool and tool.returns)
        result = task.board.codec.decode(seen.value, lenient=True)
        exact = [result] if seen.value.unshown else []
        seen = as_delivered(replace(seen, value=result), to_code=False)
        if seen.left_out:
            task.journal.note(warning(seen.omission()))
        files = {str(each): each for each in files_in(result)}
        plain = with_files_in_place(to_jsonable_python(seen.value, fallback=as_label), files)
        return ControlOutput([plain, seen.advice(), *exact])
    if seen.code in task.role.exits.final_states:
        raise Stop(Cause.FINAL_STATE, f"{task.name} ended in the state {seen.code}: {seen.cause}")
    if seen.action != "abort":
        task.journal.note(mark)
    doubt = " It may have taken effect all the same." if seen.in_doubt else ""
    reason = f"{seen.tool} failed ({seen.code}): {seen.cause.rstrip('.')}.{doubt}"
    raise Stop(Cause.REJECTED if seen.code == "rejected" else Cause.TOOL, reason)


async def run_lead(
    task: Task,
    role: Role[Any],
    offered: tuple[ToolSpec, ...],
    context: Sequence[tuple[str, Value]],
    item: Value,
) -> Any:
    """The role's answer, or an `ControlOutput` with a plan that is fit to run."""
    kind = task.kind
    assert isinstance(kind, LeadTask)
    if kind.plans_tools:
        kind, offered = kind.offering(_tools(task, offered)), ()
    plan, slot, config = None, None, task.config
    if kind.cache and not config.dry_run:
        shown = [[(label, value.text) for label, value in context], item.text]
        slot = await _slot(task, role, kind, shown)
        plan = await find_plan(task.journal.store, config.scope, slot)
    poor = await poor_shapes(task) if role.learn and not isinstance(kind, MergeTask) else {}
    if plan and (plan.template or plan.shape not in poor):
        task.counter.is_whole = False
        task.trace("took its plan from the cache")
    else:
        answer = await _PlanLoop(task, role, kind, offered, context, item, poor).run()
        if not isinstance(answer, ControlOutput):
            return answer
        plan = replace(answer.data, slot=slot and list(slot))
    plans = [plan]
    if role.learn and isinstance(kind, PickTemplateTask):
        plans = await ranked_plans(task, plan, kind.templates)
    plan = await _first_usable(task, plans)
    if plan.shape in poor:
        task.journal.note(
            warning(f"{task.name} went on with its plan, though {_poor(poor, plan)}.")
        )
    return ControlOutput(plan.dump())


class _PlanLoop(ModelLoop):
    def __init__(
        self,
        task: Task,
        role: Role[Any],
        kind: LeadTask,
        tools: tuple[ToolSpec, ...],
        context: Sequence[tuple[str, Value]],
        item: Value,
        poor: Mapping[str, float],
    ) -> None:
        super().__init__(task, role, tools, context, [item], kind)
        self._window.cut_context(TOOL_RESULT)
        self._log.kind = "plan"
        self._item = item
        self._poor = poor

    def _parse(self, text: str) -> Any:
        try:
            answer = super()._parse(text)
            if isinstance(answer, ControlOutput):
                self._check_calls(answer.data)
                if isinstance(self._kind, PlanTask) and not self._item.has_parts:
                    self._kind.check_lists(answer.data)
                self._judge("")
        except NoChoice:
            raise
        except InvalidAnswer as invalid:
            # A review that cannot be read may have been meant as the answer.
            if isinstance(invalid, InvalidPlan) or type(self._kind) in (PlanTask, PickTemplateTask):
                self._judge(str(invalid))
            raise
        if isinstance(answer, ControlOutput):
            self._question(answer.data)
        return answer

    def _question(self, plan: Plan) -> None:
        """Sends one poor plan back. Another template would do something else, so it stays."""
        can_answer_again = self._repairs_left > 0 and self._steps_left > 0
        if plan.shape in self._poor and can_answer_again and not plan.template:
            problem, self._poor = _poor(self._poor, plan), {}
            raise InvalidAnswer(f"{problem}. Find another way, or give it again if there is none")

    def _check_calls(self, plan: Plan) -> None:
        find = partial(_as_seen, self._task)
        try:
            plan.check_calls(plan.live(), find, plan.variables)
        except BadReference as error:
            raise InvalidPlan(str(error)) from None
        made = dict(self._kind.calls_made if isinstance(self._kind, PlanTask) else ())
        for subtask in plan.subtasks if made else ():
            tool = find(subtask.get("tool", ""))
            same = tool and tool.effect and call_digest(tool.name, subtask["arguments"])
            if same and same in made:
                raise InvalidPlan(f"subtask {subtask['id']} {_REPEATS.format(made[same])}")

    def _judge(self, problem: str) -> None:
        task = self._task
        proposal = Proposal(task.name, task.step, not problem, problem)
        task.journal.note(PLANS.record(step_ids.answer(task.step, self._number), proposal))


def _tools(task: Task, specs: Sequence[ToolSpec]) -> list[Tool]:
    return [tool for spec in specs if (tool := _as_seen(task, spec.name))]


def _as_seen(task: Task, name: str) -> Tool | None:
    """Without the fields that are hidden from the run's caller."""
    tool, held = task.loaded.toolbox.find(name), held_by(task.config.caller)
    # One that cannot be called at all is refused later, with the reason.
    return tool._seen_with(held) if tool and not tool._missing_for_arguments(held) else tool


def _poor(scores: Mapping[str, float], plan: Plan) -> str:
    return f"only {scores[plan.shape]:.0%} of earlier plans with these steps went well"


async def _first_usable(task: Task, plans: Sequence[Plan]) -> Plan:
    refusals = []
    for plan in plans:
        if not (refusal := await _refusal_of(task, plan)):
            return plan
        refusals.append(refusal)
    raise Stop(Cause.TOOL, refusals[0])


async def _refusal_of(task: Task, plan: Plan) -> str:
    for name in dict.fromkeys(each["tool"] for each in plan.live() if "tool" in each):
        tool = task.loaded.toolbox.find(name)
        if why := await task.why_unusable(tool) if tool else f"{task.name} has no such tool":
            what = f"The template {plan.template}" if plan.template else "The plan"
            reason = f"{what} was refused before its first step, since {name} is out of use"
            return f"{reason}: {why.rstrip('.')}."
    return ""


async def _slot(task: Task, role: Role[Any], kind: LeadTask, shown: object) -> Slot:
    def contracts(tools: Sequence[Tool]) -> list[object]:
        return [[t.name, described(t), t.approval, bool(t.effect)] for t in tools]

    assert kind.cache
    team, lifetime = kind.cache
    version = digest(
        task.targets[0].model.name,
        task.loaded.prompter(task.kind).system,
        contracts(declared_tools(role.tools)),
        [each._digest for each in kind.templates] if isinstance(kind, PickTemplateTask) else None,
    )
    # A source's tools can change while the role is loaded.
    usable = await task.loaded.toolbox.offered("", sys.maxsize, await task.controls())
    key = digest(version, contracts(_tools(task, usable)), shown, task.config.caller)
    return Slot(TOPIC + digest(team, role.name), version, key, time.time(), lifetime)
