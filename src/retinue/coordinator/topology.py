"""What the topologies have in common, and the step that each one runs in."""

from __future__ import annotations

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from retinue.blackboard.board import Board, working_ref
from retinue.blackboard.values import Value
from retinue.cost.estimate import Estimate, Size
from retinue.cost.guard import Amount
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.forms import Duty
from retinue.roles.role import Member
from retinue.roles.task import Assignment
from retinue.roles.team import OutputT, Team
from retinue.roles.work import Brief
from retinue.store.journal import STEPS, record

if TYPE_CHECKING:
    from retinue.coordinator.estimator import Estimator
    from retinue.coordinator.execution import Execution
    from retinue.coordinator.outlook import Outlook

T = TypeVar("T")

MAX_STEP_ID = 64

ENDS_THE_RUN = (Cause.OVERRUN, Cause.STORE, Cause.CANCELLED)
"""After one of these, nothing more is started."""
_BY_URGENCY = (*ENDS_THE_RUN, Cause.PERSON, Cause.BUDGET)


class Topology(Team[OutputT], ABC):
    """Says how it runs and what that costs side by side, so that the two cannot drift apart."""

    @abstractmethod
    async def _perform(self, step: Step, ref: ContextRef) -> ContextRef:
        """The reference of the output. Raises `Stop` if there is none."""

    @abstractmethod
    def _estimate(self, estimator: Estimator, size: Size, outlook: Outlook) -> Estimate: ...


@dataclass(frozen=True)
class Step:
    """A place in a run. Its id is the same every time that the run is replayed."""

    execution: Execution
    id: str
    sender: str
    replaying: bool
    attached: Sequence[tuple[str, ContextRef]] = ()
    """What every role within this step is sent beside its task."""
    held_back: Amount = Amount()
    later: Callable[[Size], Estimate] | None = None
    """What follows this step, given its output."""

    @property
    def board(self) -> Board:
        return self.execution.board

    @property
    def namespace(self) -> str:
        """The sender's own. No role's name has a colon."""
        return f"team:{self.sender}"

    def child(self, label: object, **changes: Any) -> Step:
        return replace(self, **{"id": short_id(f"{self.id}.{label}"), "later": None, **changes})

    async def perform(self, team: Team, ref: ContextRef) -> ContextRef:
        if isinstance(team, Topology):
            return await team._perform(replace(self, sender=team.name), ref)
        assert isinstance(team, Member)
        return await self.assign(team, ref)

    async def assign(
        self,
        role: Member[Any],
        ref: ContextRef,
        duty: Duty = Duty(),
        items: Sequence[tuple[str, ContextRef]] = (),
    ) -> ContextRef:
        payload = {}
        if self.attached or items:
            brief = await self.keep("brief", Brief(self.attached, items).encode())
            payload["brief"] = brief.model_dump()
        message = Message(
            id=self.id,
            sender=self.sender,
            recipient=role.name,
            type="pack" if items else "task",
            payload=payload,
            context_ref=ref,
            deadline=time.time() + role.limits.seconds,
        )
        assignment = Assignment(message, duty, self.held_back, self.replaying)
        result = await self.execution.dispatcher.deliver(role, assignment)
        assert result is not None
        return result

    async def keep(self, label: str, value: Value) -> ContextRef:
        """Puts one of the topology's own values on the blackboard."""
        return await self.board.put(
            working_ref(self.namespace, f"{self.id}:{label}"), value, self.id
        )

    async def recall(self, label: str, kind: type[T], topic: str = STEPS) -> T | None:
        if not self.replaying:
            return None
        return await self.board.journal.get(kind, topic, f"{self.id}:{label}")

    async def remember(self, label: str, decision: object, topic: str = STEPS) -> None:
        """Journals something that timing or history decided, before it is acted on."""
        await self.board.journal.commit(record(topic, f"{self.id}:{label}", decision))


def short_id(id: str) -> str:
    """Keeps messages small, however deep a step lies."""
    return id if len(id) <= MAX_STEP_ID else hashlib.sha256(id.encode()).hexdigest()[:24]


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
