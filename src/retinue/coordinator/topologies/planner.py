"""A role that plans first, and then has its tools and workers do the plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

from retinue.blackboard.board import is_working
from retinue.blackboard.values import Codec, Value
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.learning import FAULTS_OF_THE_WORK
from retinue.coordinator.topologies.base import BaseTopology, StepContext, require_distinct_names
from retinue.coordinator.topologies.plan_cost import PlanCost
from retinue.coordinator.topologies.plan_executor import PlanExecutor
from retinue.cost.estimate import Estimate, Size
from retinue.journal import step_ids
from retinue.journal.topics import MARKS, checkpoints
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.output_type import InvalidAnswer, OutputType
from retinue.roles.planning.cache import Slot, drop_plan, keep_plan
from retinue.roles.planning.formats import (
    TOOL_RESULT,
    MergeTask,
    PickTemplateTask,
    PlanTask,
    ReviewTask,
)
from retinue.roles.planning.learned import alternatives_to, subject_of
from retinue.roles.planning.plan import InvalidPlan, Plan
from retinue.roles.planning.template import Template
from retinue.roles.role import Role
from retinue.roles.team import OutputT, Team, takes_items
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools
from retinue.util.checks import require_amount, require_count

Report = list[tuple[str, ContextRef]]
Counts = defaultdict[str, float]


@dataclass(frozen=True)
class _Round:
    """What came of one plan."""

    results: dict[int, ContextRef]
    failures: dict[int, str]
    stand_ins: dict[int, str] = field(default_factory=dict)
    calls: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, run: PlanExecutor) -> _Round:
        return cls(*cast(Any, (run.results, run.failures, run.stand_ins, run.calls)))


_ROUNDS = checkpoints(_Round)


class Planner(BaseTopology[OutputT]):
    """The lead writes a plan of calls to its tools and tasks for `workers`, or picks a template.

    The plan is checked before any of it runs.

    Args:
        lead: The role that plans and answers. Its tools are steps of the plan.
        workers: Teams that a step can give a task to.
        templates: If there are any, the lead picks one and writes no plan of its own.
        max_rounds: The most plans for one task.
        max_subtasks: The most steps in one plan.
        cache: Seconds for which a plan that worked is kept, to be used again.
        name: Its name in previews and reports.
        description: What another lead or a peer is told about it. By default, the lead's.
    """

    _kind = "Planner"
    _passes_task_on = True
    _plans_tools: ClassVar[bool] = True

    def __init__(
        self,
        lead: Role[OutputT],
        workers: Iterable[Team] = (),
        *,
        templates: Iterable[Template] = (),
        max_rounds: int = 3,
        max_subtasks: int = 12,
        cache: float | None = None,
        name: str = "planner",
        description: str | None = None,
    ) -> None:
        kind = type(self).__name__
        if not isinstance(lead, Role):
            raise ConfigError(f"A {kind}'s lead must be a Role with a model, not {lead!r}.")
        self.workers = tuple(workers) if isinstance(workers, Iterable) else (workers,)
        about = lead.description if description is None else description
        super().__init__(name, about, (lead, *self.workers))
        is_many = isinstance(templates, Iterable) and not isinstance(templates, str)
        self.templates = tuple(templates) if is_many else (cast(Template, templates),)
        if not (self.workers or self.templates or (self._plans_tools and lead.tools)):
            others = ", a template, or a lead with tools" if self._plans_tools else ""
            raise ConfigError(f"A {kind} needs at least one worker{others}.")
        require_distinct_names(self.workers, f"workers of {name}")
        require_count("max_rounds", max_rounds)
        require_count("max_subtasks", max_subtasks)
        if cache is not None:
            require_amount("cache", cache, zero=False)
        self.lead = lead
        self.max_rounds = max_rounds
        self.max_subtasks = max_subtasks
        self.cache = cache
        self._check_templates()

    def _fingerprint(self) -> dict[str, str]:
        return {f"the template {each.name}": f"version {each._digest}" for each in self.templates}

    @property
    def _answered_by(self) -> Team:
        return self.lead

    def _check_templates(self) -> None:
        tools = {tool.name: tool for tool in declared_tools(self.lead.tools)}
        known = {"tool": list(tools), "worker": [worker.name for worker in self.workers]}
        if any(isinstance(each, ToolSource) and not each.complete for each in self.lead.tools):
            del known["tool"]  # they are checked once the source has listed them
        names = set()
        for template in self.templates:
            if not isinstance(template, Template):
                raise ConfigError(
                    f"templates= takes a list of Template(...) or Template.load(path), "
                    f"not {template!r}."
                )
            if template.name in names:
                raise ConfigError(f"Two templates of {self.name} are named {template.name!r}.")
            names.add(template.name)
            plan = template._plan
            try:
                for subtask, kind in ((s, kind) for s in plan.subtasks for kind in known):
                    if (called := subtask.get(kind)) and called not in known[kind]:
                        raise InvalidPlan(
                            f"subtask {subtask['id']} names the {kind} {called!r}, and "
                            f"{self.lead.name} has {', '.join(known[kind]) or 'none'}"
                        )
                plan.check_calls(plan.subtasks, tools.get, {})
            except InvalidPlan as error:
                problem = str(error).rstrip(".")
                raise ConfigError(f"Template {template.name!r}: {problem}.") from None

    @property
    def _opening(self) -> PlanTask | PickTemplateTask:
        cache = None if self.cache is None else (self.name, float(self.cache))
        if self.templates:
            return PickTemplateTask(True, cache, templates=self.templates)
        return PlanTask(self._plans_tools, cache, **self._terms)

    @property
    def _reviewing(self) -> ReviewTask:
        return ReviewTask(self._plans_tools, **self._terms)

    @property
    def _merging(self) -> MergeTask:
        return MergeTask(self._plans_tools)

    @property
    def _terms(self) -> dict[str, Any]:
        workers = self.workers
        return {
            "workers": tuple((each.name, each.description) for each in workers),
            "limit": self.max_subtasks,
            "take_lists": tuple(w.name for w in workers if takes_items(w)),
        }

    def _estimate(self, estimator: Estimator, size: Size, context: EstimateContext) -> Estimate:
        return PlanCost(self, estimator, size, context).estimate()

    async def _perform(self, step: StepContext, ref: ContextRef) -> ContextRef:
        while await step.get_checkpoint(
            MARKS, "fruitless"
        ):  # there is nothing to keep, so plan anew
            step = step.child("again")
        reply = await step.child("plan").assign(self.lead, ref, self._opening)
        plan = Plan.load((await step.board.read(reply)).data)
        counts: Counts = defaultdict(float)
        follow = self._follow_template if plan.template else self._work_in_rounds
        output = await follow(step, ref, reply, plan, counts)
        step.learn_counts(self, counts)
        return output

    async def _work_in_rounds(
        self, step: StepContext, ref: ContextRef, reply: ContextRef, plan: Plan, counts: Counts
    ) -> ContextRef:
        results: dict[int, ContextRef] = {}
        calls_made: dict[str, int] = {}
        seen: Report = []
        has_called = False
        for number in range(1, self.max_rounds + 1):
            own = step.child(number)
            if recalled := await own.get_checkpoint(_ROUNDS, own.afresh("round")):
                done = recalled
            else:
                run = PlanExecutor(self, own, ref, reply, plan, results, calls_made, counts)
                await self._run(run, own, plan)
                self._note_plan(own, plan, run.causes)
                done = _Round.of(run)
                await own.checkpoint(_ROUNDS, own.afresh("round"), done)
            results |= done.results
            calls_made |= done.calls
            has_called |= any("tool" in each for each in plan.subtasks)
            seen.append(("your plan", reply.part(0) if plan.slot else reply))
            seen += await self._report(own, plan, done)

            kind = replace(
                self._reviewing,
                finished=tuple(results),
                failed=tuple(done.failures),
                last=plan.digest(),
                calls_made=tuple(calls_made.items()),
            )
            is_last = number == self.max_rounds or not plan.subtasks
            review = step.child(step_ids.review_label(number), attached=(*step.attached, *seen))
            reply = await review.assign(self.lead, ref, self._merging if is_last else kind)
            if not is_working(reply.key):
                break
            plan = Plan.load((await step.board.read(reply)).data)
        # A tool's "no such order" can be the answer. A worker's failure is no work to rest on.
        if done.failures and not (results or has_called):
            await step.checkpoint(MARKS, "fruitless", True)
            why = done.failures[min(done.failures)]
            raise Stop(Cause.ERROR, f"None of the subtasks of {self.lead.name} finished: {why}")
        counts["rounds"] = number
        return reply

    async def _follow_template(
        self, step: StepContext, ref: ContextRef, reply: ContextRef, plan: Plan, counts: Counts
    ) -> ContextRef:
        own = step.child(1)
        run = PlanExecutor(self, own, ref, reply, plan, {}, {}, counts)
        await self._run(run, own, plan)
        counts[f"template {plan.template}"] = 1
        counts |= {f"template {plan.template} step {id}": 1 for id in run.results}
        if plan.result is None:
            self._note_plan(own, plan, run.causes)
            done = _Round.of(run)
            choice = Value({"template": plan.template, "variables": plan.variables})
            seen = [("your plan", await own.put("choice", choice))]
            seen += await self._report(own, plan, done)
            review = step.child(step_ids.review_label(1), attached=(*step.attached, *seen))
            return await review.assign(self.lead, ref, self._merging)
        try:
            value = step.board.codec.encode(await self._answer(run, plan, step.board.codec))
        except Stop as stop:
            self._note_plan(own, plan, {stop.cause})
            if plan.slot:
                await drop_plan(step.board.journal.store, step.services.config.scope, plan)
            raise
        self._note_plan(own, plan, run.causes)
        return await step.board.put(await step.next_result(self.lead.name), value, step.id)

    async def _answer(self, run: PlanExecutor, plan: Plan, codec: Codec) -> Any:
        result, output = await run.result(), OutputType.of(self.lead.output)
        # Validating their JSON again would convert a value twice, or take a mask for a secret.
        sources = await run.unshown_sources()
        for whole in (codec.decode(each, lenient=True) for each in sources if each.data == result):
            if type(whole) is self.lead.output:
                return whole
        try:
            answer = Value(result).text if output.is_text else output.validate(result)
            if sources and codec.encode(answer).unshown:
                raise InvalidAnswer("it would be validated twice, so give one step's whole result")
            return answer
        except InvalidAnswer as invalid:
            reason = f"The result of the template {plan.template} is no output of {self.lead.name}"
            raise Stop(Cause.INVALID_OUTPUT, f"{reason}: {invalid}.") from None

    async def _run(self, run: PlanExecutor, step: StepContext, plan: Plan) -> None:
        """A plan is kept only once all of it has worked, and only for as long as it does."""
        stop = await run.run()
        if plan.slot and (run.failures or not stop):
            change = drop_plan if run.failures else keep_plan
            await change(step.board.journal.store, step.services.config.scope, plan)
        if stop:
            self._note_plan(step, plan, {stop.cause})
            raise stop

    def _note_plan(self, step: StepContext, plan: Plan, failures: set[Cause]) -> None:
        lead, worked = self.lead, not failures
        if not lead.learn or (failures and failures.isdisjoint(FAULTS_OF_THE_WORK)):
            return
        step.note_choice(lead, "plan", lead.name, plan.shape, worked)
        if len(alternatives := alternatives_to(plan.template, self.templates)) > 1:
            step.note_choice(lead, *subject_of(lead.name, alternatives), plan.template, worked)
        if plan.slot:
            slot = Slot(*plan.slot)
            step.note_choice(lead, "cached_plan", slot.topic, slot.id)

    async def _report(self, step: StepContext, plan: Plan, done: _Round) -> Report:
        called = {each["id"] for each in plan.subtasks if "tool" in each}
        report = [
            (f"{TOOL_RESULT if id in called else 'result of subtask'} {id}", ref)
            for id, ref in sorted(done.results.items())
        ]
        lines = [f"Subtask {id} failed: {why}" for id, why in sorted(done.failures.items())]
        lines += [f"Subtask {id}: {note}" for id, note in sorted(done.stand_ins.items())]
        if lines:
            report.append(("failures", await step.put("failures", Value("\n".join(lines)))))
        return report


class Supervisor(Planner[OutputT]):
    """The lead plans, workers do what is ready in parallel, and the lead answers or plans again.

    The lead's own tools are not steps: it calls them itself, as it plans and answers. The other
    arguments are those of `Planner`.

    Args:
        lead: The role that plans and answers.
        workers: Teams that it can give subtasks to. It sees their names and descriptions.
    """

    _kind = "Supervisor"
    _plans_tools = False

    def __init__(
        self,
        lead: Role[OutputT],
        workers: Iterable[Team],
        *,
        max_rounds: int = 3,
        max_subtasks: int = 12,
        cache: float | None = None,
        name: str = "supervisor",
        description: str | None = None,
    ) -> None:
        super().__init__(
            lead,
            workers,
            max_rounds=max_rounds,
            max_subtasks=max_subtasks,
            cache=cache,
            name=name,
            description=description,
        )
