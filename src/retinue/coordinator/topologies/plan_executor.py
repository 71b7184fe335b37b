"""Runs one plan, starting each step as soon as its own dependencies have ended."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from retinue.blackboard.board import TASK
from retinue.blackboard.files import Held
from retinue.blackboard.values import Value, list_of, with_files_in_place
from retinue.coordinator.estimation.fan_out_width import FanOutSpec
from retinue.coordinator.estimation.items import Items
from retinue.coordinator.topologies.base import (
    ENDS_THE_RUN,
    StepContext,
    can_go_on_from,
    most_urgent,
)
from retinue.coordinator.topologies.items.item_pool import Item, ItemPool
from retinue.coordinator.topologies.plan_status import PlanStatus, StepState
from retinue.coordinator.topologies.width import decide_width
from retinue.cost.verdict import split
from retinue.journal import step_ids
from retinue.journal.topics import MARKS
from retinue.protocol.errors import BoardError, Stop, clip
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.planning.lead import ToolStepTask
from retinue.roles.planning.plan import Id, Plan, Subtask, call_digest, is_taken
from retinue.roles.planning.references import BadReference, Skipped, fill, roots
from retinue.roles.team import Team

if TYPE_CHECKING:
    from retinue.coordinator.topologies.planner import Planner

MAX_NOTE_BYTES = 800
_TASK_FIELD = list(Subtask.__annotations__).index("task")

Outcome = ContextRef | Stop | None
"""None is for a step that was left out."""


@dataclass
class _NotStarted(Exception):
    reason: str
    outcome: Stop | None = None
    state: StepState = "skipped"


class PlanExecutor:
    def __init__(
        self,
        planner: Planner[Any],
        step: StepContext,
        task: ContextRef,
        plan_ref: ContextRef,
        plan: Plan,
        earlier: Mapping[int, ContextRef],
        calls_made: Mapping[str, int],
        counts: defaultdict[str, float],
    ) -> None:
        self.results: dict[Id, ContextRef] = {}
        self.failures: dict[Id, str] = {}
        self.causes: set[Cause] = set()
        """Of its steps' failures."""
        self.stand_ins: dict[Id, str] = {}
        self.calls: dict[str, Id] = {}
        """Each finished tool step, by its digest as it was written and as it was filled in."""
        self._calls_made = calls_made
        self._planner = planner
        self._workers = {worker.name: worker for worker in planner.workers}
        self._step = step
        self._task = task
        self._plan = plan
        self._subtasks_ref = plan_ref.part(0) if plan.slot else plan_ref
        self._known = {str(id): ref for id, ref in earlier.items()} | {TASK: task}
        self._exact: dict[str, ContextRef] = {}
        """Each tool's result that its JSON misstates, in its own type."""
        self._counts = counts
        self._status = PlanStatus(step, plan)
        self._tasks = asyncio.TaskGroup()
        loop = asyncio.get_running_loop()
        self._outcomes: dict[Id, asyncio.Future[Outcome]] = {
            each["id"]: loop.create_future() for each in plan.subtasks
        }
        self._depths: dict[Id, int] = {}
        self._fatal: Stop | None = None
        """A failure that no new plan may work around. Nothing more is started after it."""

    async def run(self) -> Stop | None:
        """The reason, if the plan's owner cannot go on."""
        # Subtasks that become ready together, for one worker and one context, may share a prompt.
        groups: defaultdict[object, list[Subtask]] = defaultdict(list)
        for each in self._plan.subtasks:
            if self._plan.template or "tool" in each or "timeout" in each:
                groups[each["id"]].append(each)
            else:
                groups[each["worker"], self._needs_input(each), *each["depends_on"]].append(each)
        await self._status.load()
        try:
            async with self._tasks:
                for group in groups.values():
                    self._tasks.create_task(self._start(group))
        except BaseException:
            self._status.stop()
            raise
        self._counts["depth"] += max(self._depths.values(), default=0)
        stops = [o for each in self._outcomes.values() if isinstance(o := each.result(), Stop)]
        urgent = most_urgent(stops) if stops else None
        self._note_failures(is_kept=not self._fatal and all(map(can_go_on_from, stops)))
        # Nobody is asked to approve, or to pay for, the rest of a plan that has failed.
        if self._fatal and not (urgent and urgent.cause in ENDS_THE_RUN):
            return self._fatal
        return None if urgent is None or can_go_on_from(urgent) else urgent

    def _note_failures(self, *, is_kept: bool) -> None:
        subtasks = self._plan.subtasks
        failed = [
            (Value(each["id"]), self._workers.get(each.get("worker", ""), self._planner.lead), stop)
            for each in subtasks
            if isinstance(stop := self._outcomes[each["id"]].result(), Stop)
        ]
        self._step.note_failures("subtask", len(subtasks), failed, is_kept=is_kept)

    async def unshown_sources(self) -> list[Value]:
        """The steps' results, among those that `result` draws on, that their JSON misstates."""
        known = self._known | self._exact
        refs = [known[name] for name in roots(self._plan.result) if name in known]
        return [each for each in await self._step.board.read_many(refs) if each.unshown]

    async def result(self) -> Any:
        """A template's result, once all its steps have ended."""
        try:
            return fill(self._plan.result, await self._values(self._plan.result))
        except (BadReference, Skipped) as error:
            why = f"it needs {error}, which was skipped" if isinstance(error, Skipped) else error
            reason = f"The template {self._plan.template} has no result: {why}."
            raise Stop(Cause.ERROR, reason) from None

    async def _start(self, group: list[Subtask]) -> None:
        first = group[0]
        try:
            given = await self._when_ready(first)
        except _NotStarted as held:
            for each in group:
                if held.outcome and can_go_on_from(held.outcome):
                    self.failures[each["id"]] = held.reason
                self._show(each["id"], held.state, held.reason)
                self._outcomes[each["id"]].set_result(held.outcome)
            return
        except (BadReference, BoardError) as error:
            self._finish(first["id"], Stop(Cause.ERROR, f"{str(error).rstrip('.')}."))
            return
        depth = 1 + max((self._depths.get(id, 0) for id in self._plan.needs(first)), default=0)
        for each in group:
            self._depths[each["id"]] = depth
            self._show(each["id"], "running")
        if len(group) > 1:
            await self._run_group(group)
            return
        try:
            outcome: ContextRef | Stop = await self._do(first, given)
        except Stop as stop:
            outcome = stop
        self._finish(first["id"], outcome)

    async def _when_ready(self, subtask: Subtask) -> ContextRef:
        """What the step is given. Raises `_NotStarted` if it is not to start."""
        for id in self._plan.needs(subtask):
            outcome = await asyncio.shield(self._outcomes[id]) if id in self._outcomes else None
            if isinstance(outcome, Stop):
                if not can_go_on_from(outcome):
                    raise _NotStarted("", outcome, "pending")
                reason = f"It needs subtask {id}, which did not finish."
                raise _NotStarted(reason, Stop(outcome.cause, reason, limit=outcome.limit))
        if self._fatal:
            raise _NotStarted("The plan had already failed.")
        try:
            if left_out := [id for id in subtask["depends_on"] if str(id) not in self._known]:
                raise Skipped(left_out[0])
            values = await self._values(self._plan.inputs(subtask))
            if not is_taken(subtask.get("when", []), subtask.get("unless", []), values):
                raise _NotStarted("Its branch was not taken.")
            return await self._given(subtask, values)
        except Skipped as other:
            raise _NotStarted(f"It needs {other}, which was skipped.") from None

    async def _values(self, data: Any) -> dict[str, Any]:
        refs = {name: self._known[name] for name in roots(data) if name in self._known}
        read = {name: (await self._step.board.read(ref)).data for name, ref in refs.items()}
        return self._plan.variables | read

    async def _given(self, subtask: Subtask, values: Mapping[str, Any]) -> ContextRef:
        """The step's arguments, value or task, with its references filled in."""
        if "worker" in subtask and not self._plan.template:
            return self._instruction(subtask)
        written = next(subtask.get(key) for key in ("arguments", "value", "task") if key in subtask)
        board, filled = self._step.board, fill(written, values)
        sources = [self._known[name] for name in roots(written) if name in self._known]
        read = [await board.read(each) for each in (self._task, *sources)]
        files = {str(f): f for v in read for f in map(board.codec.file, v.described_files)}
        value = board.codec.encode(with_files_in_place(filled, files) if files else filled)
        if files and isinstance(filled, str) and not value.shape:  # a label within a sentence
            value = value.with_files([Held(f) for label, f in files.items() if label in filled])
        return await self._step.child(subtask["id"]).put("given", value)

    async def _do(self, subtask: Subtask, given: ContextRef) -> ContextRef:
        if "tool" in subtask:
            return await self._call(subtask, given)
        if "value" in subtask:
            return given
        item, timeout = await self._item(subtask, given), subtask.get("timeout")
        try:
            async with asyncio.timeout(timeout):
                return await item.step.run(self._workers[subtask["worker"]], item.ref)
        except TimeoutError:
            reason = f"{subtask['worker']} gave no result within the step's {timeout:g} s."
            raise Stop(Cause.TIME, reason) from None

    async def _call(self, subtask: Subtask, arguments: ContextRef) -> ContextRef:
        step, name = self._step.child(subtask["id"]), subtask["tool"]
        journal, began = step.board.journal, time.monotonic()
        self._counts[f"calls {name}"] += 1
        filled = call_digest(name, (await step.board.read(arguments)).data)
        kind = ToolStepTask(name, subtask.get("timeout"), self._calls_made.get(filled))
        try:
            reply = await step.assign(self._planner.lead, arguments, kind)
        except Stop as stop:
            is_final = can_go_on_from(stop) and not self._plan.template
            if is_final and not await journal.get(
                MARKS, step_ids.revisable(step.id, journal.epoch)
            ):
                self._fatal = self._fatal or stop
            raise
        result, note, *exact = (await step.board.read(reply)).parts
        if exact:
            self._exact[str(subtask["id"])] = reply.part(2)
        self.calls[filled] = self.calls[call_digest(name, subtask["arguments"])] = subtask["id"]
        self._counts[f"seconds {name}"] += time.monotonic() - began
        self._counts[f"bytes {name}"] += len(result.text)
        if note.data:
            self.stand_ins[subtask["id"]] = clip(note.data, MAX_NOTE_BYTES)
        return reply.part(0)

    async def _run_group(self, group: list[Subtask]) -> None:
        worker = self._workers[group[0]["worker"]]
        items = [await self._item(each, self._instruction(each)) for each in group]
        width, spec = len(items), FanOutSpec(self._planner.name, worker)
        if spec.why_not_packed is None and not self._step.services.retry:
            known = Items.of([Value(each["task"]) for each in group])
            width = (await decide_width(items[0].step, spec, known, "group")).width
        pool = ItemPool(self._tasks, self._step, worker, self._finish)
        for pack in split(len(items), width):
            pool.add(items[pack.start : pack.stop])

    def _instruction(self, subtask: Subtask) -> ContextRef:
        return self._subtasks_ref.part(self._plan.subtasks.index(subtask), _TASK_FIELD)

    def _needs_input(self, subtask: Subtask) -> bool:
        """A lead that names a file by its label means the worker to see it."""
        names_a_file = not self._plan.template and Value(subtask["task"]).stray_label is not None
        return subtask.get("needs_input", False) or names_a_file

    async def _item(self, subtask: Subtask, given: ContextRef) -> Item:
        id, name, outer = cast(int, subtask["id"]), subtask["worker"], self._step.attached
        inputs = {other: self._known[str(other)] for other in subtask["depends_on"]}
        needs_input = self._needs_input(subtask)
        entries = await self._step.board.find(list(inputs.values())) if inputs else []
        self._counts[f"tasks {name}"] += 1
        self._counts[f"inputs {name}"] += needs_input
        self._counts[f"result bytes {name}"] += sum(each.size for each in entries if each)
        if self._plan.template or takes_text(self._workers[name]):
            attached = [("original task", self._task)] if needs_input else []
            attached += [(f"result of subtask {other}", ref) for other, ref in inputs.items()]
            return Item(id, replace(self._step, attached=(*outer, *attached)), given)
        # A worker that is written for data gets the data, and the lead's words beside it.
        step = replace(self._step, attached=(*outer, ("instruction", given)))
        refs = list(inputs.values()) or [self._task]
        if len(refs) > 1:
            refs = [await step.put(f"inputs{id}", list_of(await step.board.read_many(refs)))]
        return Item(id, step, refs[0])

    def _finish(self, id: Id, outcome: ContextRef | Stop) -> None:
        if isinstance(outcome, ContextRef):
            self.results[id] = self._known[str(id)] = outcome
            self._show(id, "done", self.stand_ins.get(id, ""))
        elif can_go_on_from(outcome):
            self.failures[id] = outcome.reason
            self.causes.add(outcome.cause)
            self._show(id, "failed", outcome.reason)
            if self._plan.template and not self._fatal:
                reason = f"The template {self._plan.template} failed at {id}: {outcome.reason}"
                self._fatal = Stop(outcome.cause, reason, outcome.handover, outcome.limit)
        else:
            self._show(
                id, "waiting" if outcome.cause is Cause.PERSON else "stopped", outcome.reason
            )
        self._outcomes[id].set_result(outcome)

    def _show(self, id: Id, state: StepState, reason: str = "") -> None:
        self._status.set(id, state, reason)
        self._tasks.create_task(self._status.write())


def takes_text(team: Team) -> bool:
    return team.task_type in (str, Any)
