"""What the topologies have in common."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from retinue.blackboard.board import Board, result_ref, working_ref
from retinue.blackboard.values import Value
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.reuse import Reuse
from retinue.coordinator.topologies.moved_items import MovedItems
from retinue.cost.estimate import Estimate, Size
from retinue.cost.reservations.guard import Holdback
from retinue.journal import step_ids
from retinue.journal.records import Attachments, Choice, FailureList
from retinue.journal.topics import CHOICES, FAILURES
from retinue.learning.routes import AS_WRITTEN, CHEAPER
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.events import Event
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.execution.chain import Chain, ChainStage
from retinue.roles.execution.item_range import ItemRange, RangeItem
from retinue.roles.execution.task import Assignment, RunConfig
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.role import BaseRole
from retinue.roles.team import OutputT, Team
from retinue.store.journal import Topic
from retinue.util.hashing import digest

T = TypeVar("T")
OnOutcome = Callable[[int, ContextRef | Stop], None]
"""Is told an item's key, and its result or why it has none."""

ENDS_THE_RUN = (Cause.OVERRUN, Cause.STORE, Cause.CANCELLED, Cause.OUTAGE)
"""After one of these, nothing more is started."""
_BY_URGENCY = (*ENDS_THE_RUN, Cause.PERSON, Cause.BUDGET)


class BaseTopology(Team[OutputT], ABC):
    """Says how it runs and what that costs side by side, so that the two cannot drift apart."""

    @abstractmethod
    async def _perform(self, step: StepContext, ref: ContextRef) -> ContextRef:
        """The reference of the output. Raises `Stop` if there is none."""

    @abstractmethod
    def _estimate(self, estimator: Estimator, size: Size, context: EstimateContext) -> Estimate: ...

    async def _look_ahead(self, reuse: Reuse, tasks: Sequence[Value | None]) -> list[Value | None]:
        """For a preview: its output for each task, where earlier runs' answers settle that."""
        return [None] * len(tasks)

    @property
    def _answered_by(self) -> Team | None:
        """The member whose output is the team's, if that is always the same one."""
        return None


class RunServices(Protocol):
    """All that a topology can reach of its run."""

    board: Board
    config: RunConfig
    estimator: Estimator
    reuse: Reuse
    is_partial: bool
    is_watched: bool
    """Whether anyone listens to its events."""
    retry: int
    """How often it has been resumed with `retry_failed`."""
    moved: MovedItems

    def emit(self, event: Event) -> None: ...

    def learn_counts(self, team: Team, counts: Mapping[str, float]) -> None: ...

    def spread(self, team: Team, tasks: int) -> None:
        """Starts more workers for the team's plain roles, if so many tasks are worth it."""

    def workers_of(self, team: Team) -> int:
        """How many workers it has been spread over."""

    async def deliver(self, role: BaseRole[Any], assignment: Assignment) -> ContextRef | None: ...

    async def deliver_range(
        self, role: BaseRole[Any], shared: Assignment, items: ItemRange, done: OnOutcome
    ) -> None: ...

    async def deliver_chain(self, shared: Assignment, chain: Chain) -> ContextRef: ...

    async def estimate_context(self, step: StepContext, team: Team) -> EstimateContext: ...


@dataclass(frozen=True)
class StepContext:
    """A place in a run. Its id is the same every time that the run is replayed."""

    services: RunServices
    id: str
    sender: str
    replaying: bool
    attached: Sequence[tuple[str, ContextRef]] = ()
    """What every role within this step is sent beside its task."""
    held_back: Holdback = Holdback()
    later: Callable[[Size], Estimate] | None = None
    """What follows this step, given its output."""

    @property
    def board(self) -> Board:
        return self.services.board

    @property
    def namespace(self) -> str:
        """The sender's own. No role's name has a colon."""
        return f"team:{self.sender}"

    def child(self, label: object, **changes: Any) -> StepContext:
        return replace(self, **{"id": step_ids.child(self.id, label), "later": None, **changes})

    async def run(self, team: Team, ref: ContextRef) -> ContextRef:
        if isinstance(team, BaseRole):
            return await self.assign(team, ref)
        assert isinstance(team, BaseTopology)
        return await team._perform(replace(self, sender=team.name), ref)

    async def assign(
        self,
        role: BaseRole[Any],
        ref: ContextRef,
        kind: TaskKind = TaskKind(),
        items: Sequence[tuple[str, ContextRef]] = (),
    ) -> ContextRef:
        payload = {}
        if self.attached or items:
            attachments = await self.put("brief", Attachments(self.attached, items).encode())
            payload["brief"] = attachments.model_dump()
        message = Message(
            id=self.id,
            sender=self.sender,
            recipient=role.name,
            type="pack" if items else "task",
            payload=payload,
            context_ref=ref,
            deadline=time.time() + role.limits.seconds,
        )
        assignment = Assignment(message, kind, self.held_back, self.replaying)
        result = await self.services.deliver(role, assignment)
        assert result is not None
        return result

    async def assign_range(
        self, role: BaseRole[Any], items: Sequence[RangeItem], done: OnOutcome
    ) -> None:
        """Does what `self.child(key).assign(role, ref)` would for each item, in one delivery."""
        message = Message(
            id=f"{step_ids.child(self.id, items[0].key)} and on",
            sender=self.sender,
            recipient=role.name,
            type="task",
            deadline=time.time() + role.limits.seconds,
        )
        shared = Assignment(message, TaskKind(), self.held_back, self.replaying)
        await self.services.deliver_range(role, shared, ItemRange(self.id, items), done)

    async def assign_chain(
        self, roles: Sequence[BaseRole[Any]], first: int, ref: ContextRef
    ) -> ContextRef:
        """Does what `self.child(first + n).assign(roles[n], ...)` would, in one delivery."""
        stages = [
            ChainStage(step_ids.child(self.id, position), role.name, role.limits.seconds)
            for position, role in enumerate(roles, first)
        ]
        message = Message(
            id=f"{stages[0].step} and on",
            sender=self.sender,
            recipient=roles[0].name,
            type="task",
            context_ref=ref,
            deadline=time.time() + max(stage.seconds for stage in stages),
        )
        shared = Assignment(message, TaskKind(), self.held_back, self.replaying)
        return await self.services.deliver_chain(shared, Chain(stages))

    async def put(self, label: str, value: Value) -> ContextRef:
        """Puts one of the topology's own values on the blackboard."""
        ref = working_ref(self.namespace, step_ids.within(self.id, self.afresh(label)))
        return await self.board.put(ref, value, self.id)

    def afresh(self, label: str) -> str:
        """A label for something that each retry of failures must work out again."""
        return step_ids.afresh(label, self.services.retry)

    async def next_result(self, namespace: str) -> ContextRef:
        """Where the step's own result goes. A retry adds a version."""
        ref = result_ref(namespace, self.id)
        earlier = await self.board.latest(ref) if self.services.retry else None
        return result_ref(namespace, self.id, earlier.version + 1) if earlier else ref

    def note_failures(
        self,
        unit: Literal["item", "subtask"],
        total: int,
        stops: Sequence[tuple[Value, Team, Stop]],
        *,
        is_kept: bool,
        positions: Sequence[int] = (),
    ) -> None:
        """For `run.failures` and the warnings. It replaces what an earlier owner noted here."""
        if stops or self.replaying:
            # A role's handover is in its own namespace, which says who in a larger team failed.
            failures = tuple(
                (key, stop.handover.namespace if stop.handover else team.name, stop.reason)
                for key, team, stop in stops
            )
            journal, retry = self.board.journal, self.services.retry
            listed = FailureList(
                self.id, self.sender, unit, total, failures, is_kept, retry, tuple(positions)
            )
            journal.note(FAILURES.record(f"{self.id}/{journal.epoch}", listed))

    async def checkpoint(self, topic: Topic[T], label: str, decision: T) -> None:
        """Journals something that timing or history decided, before it is acted on."""
        await self.board.journal.commit(topic.record(step_ids.within(self.id, label), decision))

    async def get_checkpoint(self, topic: Topic[T], label: str) -> T | None:
        if not self.replaying:
            return None
        return await self.board.journal.get(topic, step_ids.within(self.id, label))

    def note_choice(
        self, team: Team, kind: str, name: str, option: str, worked: bool | None = None
    ) -> None:
        """For a role that learns. It becomes evidence when the run ends."""
        if isinstance(team, BaseRole) and team.learn:
            choice = Choice(kind, name, option, team.name, self.id, worked)
            self.board.journal.note(CHOICES.record(digest(choice), choice))

    def note_route(self, team: Team, is_cheaper: bool) -> None:
        self.note_choice(team, "route", team.name, CHEAPER if is_cheaper else AS_WRITTEN)

    def learn_counts(self, team: Team, counts: Mapping[str, float]) -> None:
        """Tells later previews how often `team` used its members."""
        if not self.replaying:
            self.services.learn_counts(team, counts)


def most_urgent(stops: Iterable[Stop]) -> Stop:
    """The stop to report for several. One that a resume can get past comes before a failure."""
    order = {cause: rank for rank, cause in enumerate(_BY_URGENCY)}
    return min(stops, key=lambda stop: order.get(stop.cause, len(order)))


def can_go_on_from(stop: Stop) -> bool:
    """Whether it is the failure of one piece of work, which others may work around."""
    return stop.cause not in _BY_URGENCY


def require_distinct_names(teams: Sequence[Team], where: str) -> None:
    names = [team.name for team in teams]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"Two {where} are named {name!r}. Give each its own name=.")
