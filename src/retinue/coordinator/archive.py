"""The runs in a store: listing, opening, cancelling and pruning them, from any process."""

from __future__ import annotations

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from retinue.blackboard.board import Board
from retinue.blackboard.values import Codec
from retinue.coordinator import records
from retinue.coordinator.records import (
    ENDINGS,
    INDEX,
    OWNERS,
    Damaged,
    Ending,
    Listed,
    Owner,
    State,
)
from retinue.coordinator.run import Run, load_run
from retinue.cost.budget import Cost
from retinue.cost.guard import CHARGES, forfeit, forfeit_abandoned
from retinue.protocol.errors import ConfigError
from retinue.protocol.events import Charge
from retinue.protocol.messages import Message
from retinue.protocol.status import Cause, Status
from retinue.roles.work import MESSAGES
from retinue.store.base import Store
from retinue.store.journal import Journal, Superseded, parse, record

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
    alive = await records.live_owners(store)
    summaries = await asyncio.gather(
        *(_summary(store, parse(Listed, body), alive) for body in reversed(page.bodies))
    )
    return [summary for summary in summaries if summary]


async def open_run(store: Store, run_id: str) -> Run[Any]:
    state = await records.load_state(store, run_id)
    run = await load_run(Board(Journal(store, run_id), Codec()), state)
    if state.ending is None and not await records.is_at_work(store, state):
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
            try:
                return await _end_as_cancelled(store, state, owner)
            except Superseded:  # two that cancel at once must not go on ousting each other
                await records.release(store, owner)
                await asyncio.sleep(random.uniform(0, 2 * records.POLL))


async def delete_run(store: Store, run_id: str) -> None:
    with suppress(Damaged):
        if await records.is_at_work(store, await records.load_state(store, run_id)):
            raise ConfigError(f"Run {run_id} is still running. Cancel it first.")
    journal = Journal(store, run_id)
    # The records are what shuts an ousted owner out, so they stay until it has noticed or died.
    leases = {owner.lease.id for owner in await journal.all(Owner, OWNERS)}
    while leases & await records.live_owners(store):
        await asyncio.sleep(records.POLL)
    holds = await store.holds()
    await forfeit(store, [h for h in holds if h.space == journal.space or h.id in leases])
    await store.drop(journal.space)
    await _unlist(store, run_id)


async def prune_runs(store: Store, older_than: float) -> list[str]:
    """Runs that are at work, waiting for a person or damaged are kept however old they are."""
    cutoff, pruned = time.time() - older_than, []
    for listed in [parse(Listed, body) for body in (await store.scan(INDEX, INDEX)).bodies]:
        if listed.at > cutoff:
            continue
        try:
            state = await records.find_state(store, listed.id)
        except Damaged:
            continue
        if state is None:
            await _unlist(store, listed.id)  # its deletion was cut short
            continue
        ending = state.ending
        is_waiting = ending is not None and ending.status is Status.WAITING
        is_old = await _last_active(store, state) <= cutoff
        if is_old and not is_waiting and not await records.is_at_work(store, state):
            await delete_run(store, listed.id)
            pruned.append(listed.id)
    return pruned


async def _last_active(store: Store, state: State) -> float:
    if state.ending:
        return state.ending.at
    page = await store.scan(Journal(store, state.start.id).space, MESSAGES, last=1)
    return max([state.owner.at, *(parse(Message, body).at for body in page.bodies)])


async def _end_as_cancelled(store: Store, state: State, owner: Owner) -> Run[Any]:
    journal = Journal(store, state.start.id, owner.epoch)
    await forfeit_abandoned(journal)
    seconds = state.last_ending.seconds if state.last_ending else 0
    if await records.is_at_work(store, state):
        seconds += owner.at - state.owner.at
    ending = Ending(
        owner.epoch,
        time.time(),
        seconds,
        Status.CANCELLED,
        Cause.CANCELLED,
        "The run was cancelled.",
        cost=Cost.of(await journal.all(Charge, CHARGES)),
    )
    await journal.commit(record(ENDINGS, str(owner.epoch), ending), settlements=[owner.release])
    return await load_run(Board(journal, Codec()), replace(state, owner=owner, last_ending=ending))


async def _unlist(store: Store, run_id: str) -> None:
    await store.remove(INDEX, INDEX, [f"{INDEX}/{run_id}"])


async def _summary(store: Store, listed: Listed, alive: set[str]) -> RunSummary | None:
    summary = partial(RunSummary, listed.id, listed.team, datetime.fromtimestamp(listed.at, UTC))
    try:
        if (state := await records.find_state(store, listed.id)) is None:
            return None
    except Damaged as damage:
        return summary(Status.FAILED, str(damage), Cost())
    ending = state.ending
    if ending and not state.start.scope.conversation:  # whose summary is paid for after the end
        cost = ending.cost
    else:
        cost = Cost.of(await Journal(store, listed.id).all(Charge, CHARGES))
    if ending:
        return summary(ending.status, ending.reason, cost)
    return summary(Status.RUNNING, None if state.owner.lease.id in alive else ABANDONED, cost)
