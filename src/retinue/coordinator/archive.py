"""The runs in a store: listing, opening, cancelling and pruning them, from any process."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from retinue.blackboard.board import Board
from retinue.blackboard.values import Codec
from retinue.coordinator import records
from retinue.coordinator.records import ENDINGS, INDEX, Ending, Listed, Owner, State
from retinue.coordinator.run import Run, load_run
from retinue.cost.budget import Cost
from retinue.cost.guard import CHARGES, forfeit, forfeit_abandoned
from retinue.protocol.errors import ConfigError
from retinue.protocol.events import Charge
from retinue.protocol.status import Cause, Status
from retinue.store.base import Store
from retinue.store.journal import Journal, parse, record

ABANDONED = "The process that was running it has gone. Resume it to go on."


@dataclass(frozen=True)
class RunSummary:
    id: str
    team: str
    started: datetime
    status: Status
    reason: str | None
    cost: Cost


async def list_runs(store: Store, limit: int) -> list[RunSummary]:
    page = await store.scan(INDEX, INDEX, last=limit)
    ids = [parse(Listed, body).id for body in reversed(page.bodies)]
    states = await asyncio.gather(*(records.find_state(store, id) for id in ids))
    alive = await records.live_owners(store)
    return [await _summary(store, state, alive) for state in states if state]


async def open_run(store: Store, run_id: str) -> Run[Any]:
    state = await records.load_state(store, run_id)
    run = await load_run(Board(Journal(store, run_id), Codec()), state)
    if state.ending is None and state.owner.lease.id not in await records.live_owners(store):
        run.reason = ABANDONED
    return run


async def cancel_run(store: Store, run_id: str) -> Run[Any]:
    """Takes the run over, so that its owner can reserve no more, and ends it."""
    while True:
        state = await records.load_state(store, run_id)
        if state.ending and state.ending.status is not Status.WAITING:
            return await open_run(store, run_id)
        owner = Owner.after(state.owner.epoch, state.owner.budget)
        just_ended = [] if state.ending else [f"{ENDINGS}/{state.owner.epoch}"]
        if await records.claim(store, run_id, owner, unless=just_ended):
            break
    journal = Journal(store, run_id, owner.epoch)
    await forfeit_abandoned(journal)
    seconds = state.last_ending.seconds if state.last_ending else 0
    seconds += 0 if state.ending else owner.at - state.owner.at
    ending = Ending(
        owner.epoch,
        time.time(),
        seconds,
        Status.CANCELLED,
        Cause.CANCELLED,
        "The run was cancelled.",
        cost=Cost.of(await journal.all(Charge, CHARGES)),
    )
    releases = [owner.release, state.owner.release]
    await journal.commit(record(ENDINGS, str(owner.epoch), ending), settlements=releases)
    return await load_run(Board(journal, Codec()), replace(state, owner=owner, last_ending=ending))


async def delete_run(store: Store, run_id: str) -> None:
    state = await records.load_state(store, run_id)
    if state.ending is None and state.owner.lease.id in await records.live_owners(store):
        raise ConfigError(f"Run {run_id} is still running. Cancel it first.")
    space = Journal(store, run_id).space
    await forfeit(store, [hold for hold in await store.holds() if hold.space == space])
    await store.drop(space)
    await store.remove(INDEX, INDEX, [f"{INDEX}/{run_id}"])


async def prune_runs(store: Store, older_than: float) -> list[str]:
    """Runs that are at work, or waiting for a person, are kept however old they are."""
    cutoff, pruned = time.time() - older_than, []
    alive = await records.live_owners(store)
    for listed in (parse(Listed, body) for body in (await store.scan(INDEX, INDEX)).bodies):
        if listed.at > cutoff or (state := await records.find_state(store, listed.id)) is None:
            continue
        ending = state.ending
        is_over = (
            ending.status is not Status.WAITING if ending else state.owner.lease.id not in alive
        )
        if is_over and (ending.at if ending else state.owner.at) <= cutoff:
            await delete_run(store, listed.id)
            pruned.append(listed.id)
    return pruned


async def _summary(store: Store, state: State, alive: set[str]) -> RunSummary:
    start, ending = state.start, state.ending
    started = datetime.fromtimestamp(start.at, UTC)
    if ending:
        return RunSummary(start.id, start.team, started, ending.status, ending.reason, ending.cost)
    cost = Cost.of(await Journal(store, start.id).all(Charge, CHARGES))
    reason = None if state.owner.lease.id in alive else ABANDONED
    return RunSummary(start.id, start.team, started, Status.RUNNING, reason, cost)
