"""What the store knows of one request. It is kept in the run's space, and deleted with the run."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import Field

from retinue.blackboard.board import TASK_REF, Board
from retinue.blackboard.values import Codec
from retinue.coordinator.requests import EVENTS, intake_id
from retinue.coordinator.run import Run, load_run, undecided
from retinue.cost.budget import Account
from retinue.journal.losses import read_losses
from retinue.journal.ownership import find_state
from retinue.journal.records import RunEnded, RunState
from retinue.protocol.status import Cause, Status
from retinue.roles.prompting.history import HISTORY, HISTORY_REF
from retinue.service.config import Client
from retinue.store.base import Commit, Record, Store
from retinue.store.journal import Journal, Topic

T = TypeVar("T")

Phase: TypeAlias = Literal[
    "queued",
    "running",
    "waiting",
    "completed",
    "over_budget",
    "exhausted",
    "failed",
    "cancelled",
    "handed_over",
]
UNFINISHED = ("queued", "running")
SortedBy: TypeAlias = Literal["examples", "model", "answer", "hand_over"]


@dataclass(frozen=True)
class Payload:
    """The request's content, kept only until a run holds it."""

    task: Any
    caller: dict[str, Any]
    history: Sequence[dict[str, str]] = ()


@dataclass(frozen=True)
class Accepted:
    service: str
    tenant: str
    user: str | None
    """A digest of the name."""
    at: float
    digest: str
    """Of the body, to tell a retry from another use of the idempotency key."""
    lane: str | None
    """None leaves it to the intake."""
    conversation: str | None
    limits: dict[str, Any]
    """The parts of the budget that the client lowered."""
    account: Account | None
    stream: bool
    traceparent: str | None
    kind: Literal["accepted"] = "accepted"


@dataclass(frozen=True)
class Routed:
    lane: str
    kind: Literal["routed"] = "routed"
    by: SortedBy | None = None
    """Earlier releases did not store it."""


@dataclass(frozen=True)
class Assigned:
    """The run belongs to a rollout's new version, for all of its life."""

    version: str
    step: int
    """The number of the `StageChange` that it counts for."""
    kind: Literal["assigned"] = "assigned"


@dataclass(frozen=True)
class Attempt:
    """The service is about to become the run's owner number `epoch`."""

    epoch: int
    deaths: int
    """How many attempts just before it left no ending."""
    kind: Literal["attempt"] = "attempt"


@dataclass(frozen=True)
class ClientDecision:
    request: str
    """The id of the `Pending` that it decides."""
    approved: bool
    text: str
    kind: Literal["choice"] = "choice"
    by: str = field(default="", compare=False)


@dataclass(frozen=True)
class Closed:
    """An end that is not a run's own."""

    status: Literal["cancelled", "failed", "handed_over"]
    reason: str
    kind: Literal["closed"] = "closed"
    cause: Cause | None = None
    """Why the intake's run failed, if that ended the request."""


RequestEvent: TypeAlias = Accepted | Routed | Assigned | Attempt | ClientDecision | Closed


@dataclass(frozen=True)
class _StoredEvent:
    fact: Annotated[RequestEvent, Field(discriminator="kind")]
    """The event, under the name that is stored."""


_EVENTS = Topic(EVENTS, _StoredEvent)
PAYLOAD = Topic("payload", Payload)


def space_of(run_id: str) -> str:
    return f"run/{run_id}"


def caller_of(client: Client) -> dict[str, Any]:
    return {"tenant": client.tenant, "user": client.user, "permissions": list(client.permissions)}


def memory_user(caller: dict[str, Any]) -> str:
    """No tenant's name has a slash, so no two tenants can come to share a user."""
    return "/".join(filter(None, (caller["tenant"], caller["user"])))


async def append_once(store: Store, run_id: str, event: RequestEvent, *others: Record) -> bool:
    """False if a different event has its place."""
    key = getattr(event, "epoch", None) or getattr(event, "request", "")
    record = _EVENTS.record(f"{event.kind}/{key}", _StoredEvent(event))
    return await store.commit_first(Commit(space_of(run_id), (record, *others))) is None


@dataclass(frozen=True)
class RunProgress:
    """One run, which may not have begun."""

    id: str
    events: list[RequestEvent]
    state: RunState | None
    decision: ClientDecision | None = None
    """One that has been accepted, and not yet passed on to the run."""

    @classmethod
    async def load(cls, store: Store, run_id: str) -> RunProgress:
        # The state first: each owner's events are written before it takes the run.
        state = await find_state(store, run_id)
        events = [each.fact for each in await _EVENTS.all(store, space_of(run_id))]
        decisions = [each for each in events if isinstance(each, ClientDecision)]
        ending = state and state.ending
        if not (decisions and ending and (ending.status is Status.WAITING or ending.compensations)):
            return cls(run_id, events, state)
        pending, now = await asyncio.gather(
            undecided(Journal(store, run_id)), find_state(store, run_id)
        )
        if now != state:  # the decision may have been passed on meanwhile
            return await cls.load(store, run_id)
        ids = {each.id for each in pending}
        return cls(run_id, events, state, next((d for d in decisions if d.request in ids), None))

    def latest(self, kind: type[T]) -> T | None:
        return next((each for each in reversed(self.events) if isinstance(each, kind)), None)

    @property
    def ending(self) -> RunEnded | None:
        return self.state.ending if self.state else None

    @property
    def attempt(self) -> Attempt | None:
        """That of the latest owner, unless it is some other process, such as `retinue cancel`."""
        epoch = self.state.owner.epoch if self.state else 0
        return next((e for e in self.events if isinstance(e, Attempt) and e.epoch == epoch), None)

    @property
    def phase(self) -> Phase:
        if self.state is None or self.decision:
            return "queued"
        if self.ending is None:
            return "running"
        if self.ending.status is Status.CANCELLED and self.attempt:
            return "queued"  # the server stopped it in order to shut down
        return self.ending.status.value

    async def open(self, store: Store) -> Run[Any] | None:
        board = Board(Journal(store, self.id), Codec())
        return await load_run(board, self.state) if self.state else None


@dataclass(frozen=True)
class RequestState:
    accepted: Accepted
    main: RunProgress
    intake: RunProgress | None

    @classmethod
    async def load(cls, store: Store, run_id: str) -> RequestState | None:
        main = await RunProgress.load(store, run_id)
        if (accepted := main.latest(Accepted)) is None:
            return None
        intake = None if accepted.lane else await RunProgress.load(store, intake_id(run_id))
        return cls(accepted, main, intake)

    @property
    def id(self) -> str:
        return self.main.id

    @property
    def lane(self) -> str | None:
        routed = self.main.latest(Routed)
        return routed.lane if routed else self.accepted.lane

    @property
    def sorted_by(self) -> SortedBy | None:
        routed = self.main.latest(Routed)
        return routed.by if routed else None

    @property
    def current(self) -> RunProgress:
        return self.intake if self.intake and self.lane is None else self.main

    @property
    def closed(self) -> Closed | None:
        """A run that reached its own end keeps it, even if a cancellation came as it did so."""
        is_open = self.main.phase in (*UNFINISHED, "waiting", "cancelled")
        return self.main.latest(Closed) if is_open else None

    @property
    def phase(self) -> Phase:
        if self.closed:
            return self.closed.status
        phase = self.current.phase
        if self.current is self.intake and phase not in ("queued", "waiting", "cancelled"):
            return "running"  # the intake's result is about to be recorded
        return phase

    @property
    def limits(self) -> dict[str, Any]:
        """What the client's limits leave for the current run. They cover the intake too."""
        left = dict(self.accepted.limits)
        if self.lane and self.intake and (ending := self.intake.ending):
            for name in left.keys() & {"usd", "tokens"}:
                limit = Decimal(str(left[name])) if name == "usd" else left[name]
                left[name] = max(limit - getattr(ending.cost, name), 0)
        return left

    async def intake_warnings(self, store: Store) -> list[str]:
        """Such as its screen's flags, once the intake's run no longer speaks for the request."""
        if not (self.intake and self.intake.state and (self.lane or self.closed)):
            return []
        return (await read_losses(Journal(store, self.intake.id), self.intake.state))[1]

    async def payload(self, store: Store) -> Payload | None:
        if payload := await PAYLOAD.get(store, space_of(self.id), 0):
            return payload
        if self.intake and self.intake.state:
            board, start = Board(Journal(store, self.intake.id), Codec()), self.intake.state.start
            turns = (await board.read(HISTORY_REF)).data if HISTORY in start.shared else ()
            return Payload((await board.read(TASK_REF)).data, start.caller, turns)
        return None
