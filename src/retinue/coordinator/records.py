"""A run's own records: how it started, who has owned it, and how each owner left it."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.cost.budget import Budget, Cost
from retinue.cost.preview import Preview
from retinue.memory.scope import Scope
from retinue.protocol.errors import ConfigError, StoreError
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause, Status
from retinue.store.base import Blocked, Commit, Hold, Record, Settlement, Store
from retinue.store.journal import Journal, parse, record
from retinue.tools.controls import Rehearsal

RUN, OWNERS, ENDINGS = "run", "owners", "endings"
INDEX = "runs"
OWNER_LEASE = 15.0
POLL = 0.05
"""How often one process looks whether another has let go of a run."""


@dataclass(frozen=True)
class Start:
    id: str
    team: str
    at: float
    nonce: str
    task_digest: str
    outline: dict[str, str]
    """What a team must keep the same to resume this run."""
    shared: tuple[str, ...]
    caller: Any
    source: str | None
    """The team's file and name, if the command line started it."""
    preview: Preview
    scope: Scope = field(default_factory=Scope)
    has_memory: bool = False
    instructions: dict[str, str] = field(default_factory=dict)
    """A digest of each model role's."""
    rehearsal: Rehearsal | None = None
    traceparent: str | None = None
    """The caller's span, in the W3C's form."""


@dataclass(frozen=True)
class Owner:
    epoch: int
    nonce: str
    at: float
    budget: Budget | None

    @classmethod
    def after(cls, epoch: int, budget: Budget | None) -> Owner:
        return cls(epoch + 1, secrets.token_hex(8), time.time(), budget)

    @property
    def lease(self) -> Hold:
        """Claims nothing. While it is renewed, the owner is alive."""
        return Hold(f"{OWNERS}/{self.nonce}", OWNERS, (), OWNER_LEASE)

    @property
    def release(self) -> Settlement:
        return Settlement(self.lease.id, ())


@dataclass(frozen=True)
class Compensation:
    """What became of one side effect after its run failed."""

    role: str
    tool: str
    arguments: dict[str, Any]
    outcome: Literal["undone", "failed", "no undo", "unknown"]
    reason: str = ""


@dataclass(frozen=True)
class Ending:
    epoch: int
    at: float
    seconds: float
    """Time spent running under every owner so far, but for those that died."""
    status: Status
    cause: Cause | None = None
    reason: str | None = None
    output: ContextRef | None = None
    handover: ContextRef | None = None
    cost: Cost = Cost()
    compensations: tuple[Compensation, ...] = ()


@dataclass(frozen=True)
class Listed:
    id: str
    team: str
    at: float
    space: str | None = None
    """Its user's, so that the user can be erased."""


@dataclass(frozen=True)
class State:
    start: Start
    owner: Owner
    last_ending: Ending | None

    @property
    def ending(self) -> Ending | None:
        """None while the latest owner is at work, or if it died."""
        ending = self.last_ending
        return ending if ending and ending.epoch == self.owner.epoch else None


class Damaged(StoreError):
    """The store works, but one run's own records cannot be read."""


async def find_state(store: Store, run_id: str) -> State | None:
    space = Journal(store, run_id).space
    (start,) = await store.get(space, [f"{RUN}/start"])
    if start is None:
        return None
    owners, endings = await asyncio.gather(
        *(store.scan(space, topic, last=1) for topic in (OWNERS, ENDINGS))
    )
    if not owners.bodies:
        raise Damaged(f"Run {run_id} is damaged: it has no owner.")
    try:
        ending = parse(Ending, endings.bodies[0]) if endings.bodies else None
        return State(parse(Start, start), parse(Owner, owners.bodies[0]), ending)
    except StoreError as error:
        raise Damaged(f"Run {run_id} cannot be read. {error}") from None


async def load_state(store: Store, run_id: str) -> State:
    if (state := await find_state(store, run_id)) is None:
        raise ConfigError(
            f"The store has no run {run_id!r}. `retinue runs` lists those that it has."
        )
    return state


async def claim(
    store: Store,
    run_id: str,
    owner: Owner,
    records: Sequence[Record] = (),
    unless: Sequence[str] = (),
) -> bool:
    """Takes the run over, which shuts the previous owner out. False if another was quicker."""
    own = record(OWNERS, str(owner.epoch), owner)
    commit = Commit(
        Journal(store, run_id).space, (own, *records), [owner.lease], (), (own.id, *unless)
    )
    outcome = await store.commit(commit)
    return not isinstance(outcome, Blocked) or outcome.body == own.body


async def release(store: Store, owner: Owner) -> None:
    """Shows that an owner has stopped. Unlike its other writes, it works after a takeover."""
    await store.commit(Commit(OWNERS, settlements=[owner.release]))


async def list_run(store: Store, start: Start) -> None:
    space = None if start.scope.user is None else start.scope.space
    listed = Listed(start.id, start.team, start.at, space)
    await store.commit(Commit(INDEX, [record(INDEX, start.id, listed)]))


async def is_at_work(store: Store, state: State) -> bool:
    return state.ending is None and state.owner.lease.id in await live_owners(store)


async def live_owners(store: Store) -> set[str]:
    """The lease ids of the owners whose process is still there."""
    held, expired = await asyncio.gather(store.holds(), store.holds(expired=True))
    return {hold.id for hold in held if hold.space == OWNERS} - {hold.id for hold in expired}
