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
from retinue.coordinator.requests import (
    Request,
    find_request,
    intake_id,
    is_queued,
    owner_id,
    shadow_id,
    unlist_request,
)
from retinue.coordinator.run import Run, load_run
from retinue.cost.budget import Cost
from retinue.cost.reservations.batch_guard import batch_holds
from retinue.cost.reservations.guard import forfeit, forfeit_abandoned
from retinue.journal.answer_index import remove_answers
from retinue.journal.costs import read_costs
from retinue.journal.ownership import (
    POLL,
    Damaged,
    claim,
    find_state,
    is_at_work,
    live_owners,
    load_state,
    release,
)
from retinue.journal.records import Owner, RunEnded, RunIndexEntry, RunState
from retinue.journal.topics import ENDINGS, INDEX, MESSAGES, OWNERS
from retinue.models.batches.batch import RESULTS_LAST
from retinue.models.batches.tracker import cancel_batches, with_batch_note
from retinue.protocol.errors import ConfigError, StoreError
from retinue.protocol.status import Cause, Status
from retinue.store.base import Store
from retinue.store.journal import Journal, Superseded

ABANDONED = "The process that was running it has gone. Resume it to go on."


@dataclass(frozen=True)
class RunSummary:
    """One entry in the list that `Runtime.runs` gives. `Runtime.load` gives the whole run."""

    id: str
    team: str
    started: datetime
    status: Status
    reason: str | None
    cost: Cost


async def list_runs(store: Store, limit: int) -> list[RunSummary]:
    latest = await INDEX.all(store, INDEX.name, last=limit)
    alive = await live_owners(store)
    summaries = await asyncio.gather(*(_summary(store, each, alive) for each in reversed(latest)))
    return [summary for summary in summaries if summary]


async def open_run(store: Store, run_id: str) -> Run[Any]:
    state = await load_state(store, run_id)
    run = await load_run(Board(Journal(store, run_id), Codec()), state)
    if state.ending is None and not await is_at_work(store, state):
        run.reason = ABANDONED
    return run


async def cancel_run(store: Store, run_id: str) -> Run[Any]:
    """Takes the run over, so that its owner can reserve no more, and ends it."""
    is_first_try = True
    while True:
        state = await load_state(store, run_id)
        if (ending := state.ending) and ending.status is not Status.WAITING:
            # A run that has stopped may have left a batch at work.
            if not (is_first_try and await batch_holds(Journal(store, run_id))):
                return await open_run(store, run_id)
            if ending.status in (Status.COMPLETED, Status.CANCELLED) or ending.compensations:
                return await _cancel_what_is_left(store, state, ending)
        owner = Owner.after(state.owner.epoch, state.owner.budget, state.owner.losses)
        just_ended = [] if state.ending else [ENDINGS.id(state.owner.epoch)]
        if await claim(store, run_id, owner, unless=just_ended):
            try:
                return await _end_as_cancelled(store, state, owner, waits=is_first_try)
            except Superseded:  # two that cancel at once must not go on ousting each other
                is_first_try = False
                await release(store, owner)
                await asyncio.sleep(random.uniform(0, 2 * POLL))


async def delete_run(store: Store, run_id: str, *, stop: bool = False) -> list[str]:
    """Deletes a request's intake and shadow with it. Gives the ids of all that was there."""
    request = await find_request(store, run_id)
    # The request goes last, since it says that the others are its own. So a failure can be retried.
    ids = [shadow_id(run_id), intake_id(run_id), run_id] if request else [run_id]
    at_work = [id for id in ids if await _is_running(store, id)]
    if not stop and set(at_work) - {shadow_id(run_id)}:  # a shadow is only a sample
        raise ConfigError(f"Run {run_id} is still running. Cancel it first.")
    for id in at_work:
        with suppress(ConfigError):  # another process has just deleted it
            await cancel_run(store, id)
    for id in ids:
        await _close_batches(store, id, must=stop)
    if request:
        await unlist_request(store, run_id, request)
    return [id for id in ids if await _erase(store, id)][::-1]


async def prune_runs(store: Store, older_than: float) -> list[str]:
    """Runs that are queued, at work, waiting for a person or a batch, or damaged are kept."""
    cutoff, pruned = time.time() - older_than, []
    started = {listed.id: listed.at for listed in await INDEX.all(store, INDEX.name)}
    started |= {id: each.at for id, each in (await unbegun_requests(store)).items()}
    for run_id, at in started.items():
        if at > cutoff or await _belongs_to_a_request(store, run_id):
            continue
        with suppress(Damaged):
            if await _has_expired(store, run_id, cutoff):
                pruned += await delete_run(store, run_id)
    return pruned


async def unbegun_requests(store: Store) -> dict[str, Request]:
    """Requests with no run of their own: queued, cancelled in the queue or handed over."""
    prefix = Journal(store, "").space
    listed = {each.id for each in await INDEX.all(store, INDEX.name)}
    ids = [space.removeprefix(prefix) for space in await store.spaces(prefix)]
    found = {id: await find_request(store, id) for id in ids if id not in listed}
    return {id: request for id, request in found.items() if request}


async def _belongs_to_a_request(store: Store, run_id: str) -> bool:
    owner = owner_id(run_id)
    return owner is not None and await find_request(store, owner) is not None


async def _has_expired(store: Store, run_id: str, cutoff: float) -> bool:
    """A listed run with no state has too: its deletion was cut short."""
    request = await find_request(store, run_id)
    if request and await is_queued(store, run_id, request):
        return False
    for id in [run_id, intake_id(run_id)] if request else [run_id]:
        if state := await find_state(store, id):
            is_waiting = state.ending is not None and state.ending.status is Status.WAITING
            if is_waiting or await _last_active(store, state) > cutoff:
                return False
            if await is_at_work(store, state) or await _awaits_a_batch(store, state):
                return False
    return True


async def _awaits_a_batch(store: Store, state: RunState) -> bool:
    if not await batch_holds(Journal(store, state.start.id)):
        return False
    return time.time() - await _last_active(store, state) < RESULTS_LAST


async def _cancel_what_is_left(store: Store, state: RunState, ending: RunEnded) -> Run[Any]:
    """For a run whose ending stands. Only its cost, and what it says of its batches, change."""
    journal = Journal(store, state.start.id, state.owner.epoch)
    owner = Owner.after(state.owner.epoch, state.owner.budget, state.owner.losses)
    with suppress(Superseded):
        left = await cancel_batches(journal)
        reason = ending.reason and with_batch_note(ending.reason, left)
        cost = (await read_costs(journal)).total
        ending = replace(ending, epoch=owner.epoch, reason=reason, cost=cost)
        if await claim(store, journal.run_id, owner, [ENDINGS.record(owner.epoch, ending)]):
            await release(store, owner)
    return await open_run(store, journal.run_id)


async def _close_batches(store: Store, run_id: str, *, must: bool) -> None:
    """Deleting a run charges its account the worst case of any batch that is left."""
    with suppress(StoreError):  # a damaged run must still go
        if state := await find_state(store, run_id):
            left = await cancel_batches(Journal(store, run_id, state.owner.epoch))
            if left and not must and await _awaits_a_batch(store, state):
                raise ConfigError(f"Run {run_id} cannot be deleted yet. {left}")


async def _is_running(store: Store, run_id: str) -> bool:
    try:
        state = await find_state(store, run_id)
    except Damaged:
        return False
    return state is not None and await is_at_work(store, state)


async def _erase(store: Store, run_id: str) -> bool:
    """False if nothing of it was stored."""
    journal = Journal(store, run_id)
    was_stored = bool(await store.topics(journal.space))
    # The records are what shuts an ousted owner out, so they stay until it has noticed or died.
    leases = {owner.lease.id for owner in await journal.all(OWNERS)}
    while leases & await live_owners(store):
        await asyncio.sleep(POLL)
    holds = await store.holds()
    await forfeit(store, [h for h in holds if h.space == journal.space or h.id in leases])
    with suppress(StoreError):  # a damaged run must still go, and the index is only a hint
        await remove_answers(journal)
    await store.drop(journal.space)
    await store.remove(INDEX.name, INDEX.name, [INDEX.id(run_id)])
    return was_stored


async def _last_active(store: Store, state: RunState) -> float:
    if state.ending:
        return state.ending.at
    messages = await Journal(store, state.start.id).all(MESSAGES, last=1)
    return max([state.owner.at, *(message.at for message in messages)])


async def _end_as_cancelled(
    store: Store, state: RunState, owner: Owner, *, waits: bool
) -> Run[Any]:
    journal = Journal(store, state.start.id, owner.epoch)
    await forfeit_abandoned(journal)
    seconds = state.last_ending.seconds if state.last_ending else 0
    if await is_at_work(store, state):
        seconds += owner.at - state.owner.at
    left = await cancel_batches(journal, waits=waits)
    ending = RunEnded(
        owner.epoch,
        time.time(),
        seconds,
        Status.CANCELLED,
        Cause.CANCELLED,
        f"The run was cancelled. {left}".strip(),
        cost=(await read_costs(journal)).total,
    )
    await journal.commit(ENDINGS.record(owner.epoch, ending), settlements=[owner.release])
    return await load_run(Board(journal, Codec()), replace(state, owner=owner, last_ending=ending))


async def _summary(store: Store, listed: RunIndexEntry, alive: set[str]) -> RunSummary | None:
    summary = partial(RunSummary, listed.id, listed.team, datetime.fromtimestamp(listed.at, UTC))
    try:
        if (state := await find_state(store, listed.id)) is None:
            return None
    except Damaged as damage:
        return summary(Status.FAILED, str(damage), Cost())
    ending = state.ending
    if ending and not state.start.scope.conversation:  # whose summary is paid for after the end
        cost = ending.cost
    else:
        cost = (await read_costs(Journal(store, listed.id))).total
    if ending:
        return summary(ending.status, ending.reason, cost)
    return summary(Status.RUNNING, None if state.owner.lease.id in alive else ABANDONED, cost)
