"""A lead that plans, and workers that do the plan."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from retinue.blackboard.board import is_working
from retinue.blackboard.values import Value, list_of
from retinue.coordinator.spread import Item, Outcome, Spread
from retinue.coordinator.topology import (
    Step,
    Topology,
    can_go_on_from,
    most_urgent,
    require_distinct_names,
)
from retinue.coordinator.widths import Fan, Items
from retinue.cost.estimate import Estimate, Figures, Quantity, Size, mean, side_by_side
from retinue.cost.verdict import split
from retinue.protocol.checks import require_count
from retinue.protocol.errors import MAX_REASON_BYTES, ConfigError, Stop
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.plans import Merging, Planning, Reviewing, Subtask
from retinue.roles.role import Role
from retinue.roles.team import OutputT, Team

if TYPE_CHECKING:
    from retinue.coordinator.estimator import Estimator
    from retinue.coordinator.outlook import Outlook

_TASK_FIELD = list(Subtask.__annotations__).index("task")
_LABEL_BYTES = 300


@dataclass(frozen=True)
class _Round:
    """What came of one plan."""

    results: dict[int, ContextRef]
    failures: dict[int, str]


class Supervisor(Topology[OutputT]):
    """The lead plans, workers do what is ready in parallel, and the lead merges or replans."""

    def __init__(
        self,
        lead: Role[OutputT],
        workers: Iterable[Team],
        *,
        max_rounds: int = 3,
        max_subtasks: int = 12,
        name: str = "supervisor",
        description: str | None = None,
    ) -> None:
        if not isinstance(lead, Role):
            raise ConfigError(f"A Supervisor's lead must be a Role with a model, not {lead!r}.")
        self.workers = tuple(workers) if isinstance(workers, Iterable) else (workers,)
        about = lead.description if description is None else description
        super().__init__(name, about, (lead, *self.workers))
        if not self.workers:
            raise ConfigError("A Supervisor needs at least one worker.")
        require_distinct_names(self.workers, f"workers of {name}")
        require_count("max_rounds", max_rounds)
        require_count("max_subtasks", max_subtasks)
        self.lead = lead
        self.max_rounds = max_rounds
        self.max_subtasks = max_subtasks

    @property
    def _roster(self) -> tuple[tuple[str, str], ...]:
        return tuple((worker.name, worker.description) for worker in self.workers)

    def _estimate(self, estimator: Estimator, size: Size, outlook: Outlook) -> Estimate:
        """With nothing to go on: one round, in which each worker gets one subtask and the input."""
        shapes, limit = estimator.shapes(self), self.max_subtasks
        plan = estimator.estimate(self.lead, size, outlook.within(), Planning(self._roster, limit))
        rounds: Quantity = shapes("rounds") if shapes else 1
        counts = [shapes(f"tasks {w.name}") if shapes else 1.0 for w in self.workers]
        each = Size(mean(plan.result.likely) * mean(rounds) / max(sum(map(mean, counts)), 1))

        work, results = [], 0.0
        for worker, count in zip(self.workers, counts, strict=True):
            attached = Size(size.likely)
            if shapes and mean(count):
                share = mean(shapes(f"inputs {worker.name}")) / mean(count)
                results_read = mean(shapes(f"result bytes {worker.name}")) / mean(count)
                attached = Size(size.likely * share + results_read)
            one = self._subtask(estimator, worker, size, each, attached, outlook)
            repeated = one.times(count, most=1, is_firm=bool(shapes))
            if round(mean(count)) > 1 and _takes_text(worker):
                within = outlook.within((*outlook.attached, ("input", attached)))
                items = Items(round(mean(count)), limit, each)
                packed = Fan(self.name, worker).weigh(estimator, items, within)
                repeated = packed.times(count / items.count, most=1).lasting(packed.samples[:, 2])
            work.append(repeated)
            results += mean(one.result.likely) * mean(count)
        depth = shapes("depth") if shapes else min(len(self.workers), 2)

        seen = Size(results + mean(plan.result.likely))
        duty = Reviewing(self._roster, limit) if self.max_rounds > 1 else Merging()
        review = estimator.estimate(
            self.lead, size, outlook.within((*outlook.attached, ("results", seen))), duty
        )
        total = plan.then(side_by_side(work, depth)).then(
            review.times(rounds, most=self.max_rounds)
        )
        return replace(total, ceiling=self._ceiling(estimator, size, outlook, plan))

    def _subtask(
        self,
        estimator: Estimator,
        worker: Team,
        whole: Size,
        instruction: Size,
        attached: Size,
        outlook: Outlook,
    ) -> Estimate:
        within = outlook.within((*outlook.attached, ("input", attached)))
        if _takes_text(worker):
            return estimator.estimate(worker, instruction, within)
        count = len(whole.values[0].data) if whole.values and whole.values[0].has_parts else None
        given = Size(whole.likely, ceiling=attached.ceiling, count=count or whole.count)
        return estimator.estimate(
            worker, given, outlook.within((*outlook.attached, ("task", instruction)))
        )

    def _ceiling(
        self, estimator: Estimator, size: Size, outlook: Outlook, plan: Estimate
    ) -> Figures:
        """Every round has a full plan for the dearest worker, and each subtask reads all others."""
        subtasks = self.max_rounds * self.max_subtasks
        instruction = Size(0, ceiling=plan.result.ceiling)
        # A model's result has a size limit whatever it reads. Any other team's may not.
        results = [
            self._subtask(estimator, worker, size, instruction, Size(0), outlook).result.ceiling
            for worker in self.workers
        ]
        largest = max(*results, 2 * MAX_REASON_BYTES) + _LABEL_BYTES
        seen = size.ceiling + subtasks * largest + self.max_rounds * 2 * plan.result.ceiling
        everything = Size(0, ceiling=seen)
        within = outlook.within((*outlook.attached, ("results", everything)))
        dearest = Figures()
        for worker in self.workers:
            one = self._subtask(estimator, worker, size, instruction, everything, outlook).ceiling
            if _takes_text(worker):
                items = Items(1, self.max_subtasks, instruction)
                one = Fan(self.name, worker).ceiling_of_an_item(estimator, items, within)
            dearest = dearest.at_least(one)
        review = estimator.estimate(
            self.lead, size, within, Reviewing(self._roster, self.max_subtasks)
        )
        return plan.ceiling.plus(dearest.scaled(subtasks)).plus(
            review.ceiling.scaled(self.max_rounds)
        )

    async def _perform(self, step: Step, ref: ContextRef) -> ContextRef:
        while await step.recall("fruitless", bool):  # there is nothing to keep, so plan anew
            step = step.child("again")
        reply = await step.child("plan").assign(
            self.lead, ref, Planning(self._roster, self.max_subtasks)
        )
        shape: Counter[str] = Counter()
        results: dict[int, ContextRef] = {}
        seen: list[tuple[str, ContextRef]] = []
        last_plan: list[tuple[str, str]] = []
        for number in range(1, self.max_rounds + 1):
            plan: list[Subtask] = (await step.board.read(reply)).data
            asked = sorted((subtask["worker"], subtask["task"]) for subtask in plan)
            if asked == last_plan:
                raise Stop(Cause.STALL, f"{self.lead.name} wrote the same plan twice in a row.")
            last_plan, own = asked, step.child(number)
            done = await own.recall("round", _Round)
            if done is None:
                done = await _PlanRun(self, own, ref, reply, plan, results, shape).run()
                await own.remember("round", done)
            results |= done.results
            seen += await self._report(own, reply, plan, done)

            duty = Reviewing(self._roster, self.max_subtasks, tuple(results), tuple(done.failures))
            review = step.child(f"review{number}", attached=(*step.attached, *seen))
            reply = await review.assign(
                self.lead, ref, duty if number < self.max_rounds else Merging()
            )
            if not is_working(reply):
                break
        if not results:  # whatever the lead says now, it rests on no work
            await step.remember("fruitless", True)
            why = done.failures[min(done.failures)]
            raise Stop(Cause.ERROR, f"None of the subtasks of {self.lead.name} finished: {why}")
        step.execution.learn_shape(self, step, shape | Counter(rounds=number))
        return reply

    async def _report(
        self, step: Step, plan_ref: ContextRef, plan: Sequence[Subtask], done: _Round
    ) -> list[tuple[str, ContextRef]]:
        report = [("your plan", plan_ref)]
        report += [(f"result of subtask {id}", ref) for id, ref in sorted(done.results.items())]
        if done.failures:
            lines = [f"Subtask {id} failed: {why}" for id, why in sorted(done.failures.items())]
            report.append(("failures", await step.keep("failures", Value("\n".join(lines)))))
        return report


class _PlanRun:
    """Starts each subtask as soon as its own dependencies have finished."""

    def __init__(
        self,
        supervisor: Supervisor[Any],
        step: Step,
        task: ContextRef,
        plan_ref: ContextRef,
        plan: Sequence[Subtask],
        earlier: dict[int, ContextRef],
        shape: Counter[str],
    ) -> None:
        self._name = supervisor.name
        self._workers = {worker.name: worker for worker in supervisor.workers}
        self._step = step
        self._task = task
        self._plan = plan
        self._instructions = {s["id"]: plan_ref.part(n, _TASK_FIELD) for n, s in enumerate(plan)}
        self._earlier = earlier
        self._shape = shape
        loop = asyncio.get_running_loop()
        self._outcomes: dict[int, asyncio.Future[Outcome]] = {
            s["id"]: loop.create_future() for s in plan
        }
        self._depths: dict[int, int] = {}

    async def run(self) -> _Round:
        # Subtasks that become ready together, for one worker and one context, may share a prompt.
        groups: defaultdict[tuple[Any, ...], list[Subtask]] = defaultdict(list)
        for subtask in self._plan:
            groups[subtask["worker"], subtask["needs_input"], *subtask["depends_on"]].append(
                subtask
            )
        async with asyncio.TaskGroup() as tasks:
            for group in groups.values():
                tasks.create_task(self._start(tasks, group))
        outcomes = {id: future.result() for id, future in self._outcomes.items()}
        stops = {id: each for id, each in outcomes.items() if isinstance(each, Stop)}
        if stops and not can_go_on_from(stop := most_urgent(stops.values())):
            raise stop
        self._shape["depth"] += max(self._depths.values(), default=0)
        results = {id: each for id, each in outcomes.items() if isinstance(each, ContextRef)}
        return _Round(results, {id: stop.reason for id, stop in stops.items()})

    async def _start(self, tasks: asyncio.TaskGroup, group: list[Subtask]) -> None:
        first, worker = group[0], self._workers[group[0]["worker"]]
        inputs: dict[int, ContextRef] = {}
        for id in first["depends_on"]:
            future = self._outcomes.get(id)
            outcome = await asyncio.shield(future) if future else self._earlier[id]
            if isinstance(outcome, Stop):
                skipped = Stop(outcome.cause, f"It needs subtask {id}, which did not finish.")
                for subtask in group:
                    self._finish(subtask["id"], skipped if can_go_on_from(outcome) else outcome)
                return
            inputs[id] = outcome
        await self._count(group, inputs)
        items = [await self._item(worker, subtask, inputs) for subtask in group]
        width, fan = len(items), Fan(self._name, worker)
        if width > 1 and fan.why_not_packed is None:
            known = Items.of([Value(subtask["task"]) for subtask in group])
            width = (await fan.decide(items[0].step, known, "group")).width
        spread = Spread(tasks, self._step, worker, self._finish)
        for pack in split(len(items), width):
            spread.add(items[pack.start : pack.stop])

    async def _item(self, worker: Team, subtask: Subtask, inputs: dict[int, ContextRef]) -> Item:
        id, outer = subtask["id"], self._step.attached
        if _takes_text(worker):
            attached = [("original task", self._task)] if subtask["needs_input"] else []
            attached += [(f"result of subtask {other}", ref) for other, ref in inputs.items()]
            step = replace(self._step, attached=(*outer, *attached))
            return Item(id, step, self._instructions[id])
        # A worker that is written for data gets the data, and the lead's words beside it.
        step = replace(self._step, attached=(*outer, ("instruction", self._instructions[id])))
        refs = list(inputs.values()) or [self._task]
        if len(refs) > 1:
            refs = [await step.keep(f"inputs{id}", list_of(await step.board.read_many(refs)))]
        return Item(id, step, refs[0])

    async def _count(self, group: list[Subtask], inputs: dict[int, ContextRef]) -> None:
        first, count = group[0], len(group)
        entries = await self._step.board.find(list(inputs.values())) if inputs else []
        self._shape[f"tasks {first['worker']}"] += count
        self._shape[f"inputs {first['worker']}"] += count * first["needs_input"]
        self._shape[f"result bytes {first['worker']}"] += count * sum(e.size for e in entries if e)
        depth = 1 + max((self._depths.get(id, 0) for id in inputs), default=0)
        self._depths |= {subtask["id"]: depth for subtask in group}

    def _finish(self, id: int, outcome: Outcome) -> None:
        self._outcomes[id].set_result(outcome)


def _takes_text(team: Team) -> bool:
    return team._takes in (str, Any)
