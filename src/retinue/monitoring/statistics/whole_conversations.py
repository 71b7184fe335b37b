"""Finds the rest of each conversation that the chosen runs belong to."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias, TypeVar

from retinue.coordinator.requests import intake_id
from retinue.journal.feedback import Feedback
from retinue.journal.records import RunIndexEntry
from retinue.journal.topics import INDEX, START
from retinue.memory.scope import Scope
from retinue.monitoring.access import Access
from retinue.monitoring.funnel.conversations import Conversation, conversations_of
from retinue.monitoring.funnel.turns import (
    Place,
    Turn,
    is_funnel_used,
    place_of_request,
    place_of_run,
    read_notes,
    request_of,
    runs_in,
    turn_of,
)
from retinue.monitoring.run_metrics import RunMetrics
from retinue.monitoring.statistics.selection import LOOK_BACK, RunSelector, index_of
from retinue.protocol.errors import StoreError
from retinue.store.base import Store
from retinue.store.journal import Journal

logger = logging.getLogger("retinue")

K = TypeVar("K")
T = TypeVar("T")
_Given: TypeAlias = Mapping[str, Sequence[Feedback]]
"""The feedback that has been read already, by run."""

LEAST_SEARCHED = 5000
"""Of the store's latest runs, however few were chosen."""
_BATCH_SIZE = 256
_NO_USER = Scope().space


class Chosen(NamedTuple):
    turns: Sequence[Turn] = ()
    """Those of the chosen runs."""
    conversations: Sequence[Conversation] = ()
    """Each with all its turns, chosen or not."""
    cut: int = 0
    """Conversations that are left out, since they may have begun before the search did."""


class ConversationSelector:
    """Remembers where the runs that it has searched belong, which never changes."""

    def __init__(self, selector: RunSelector) -> None:
        self._selector = selector
        self._places: dict[RunIndexEntry, tuple[str, Place]] = {}

    def within(self, access: Access, runs: Sequence[RunMetrics], feedback: _Given) -> Chosen:
        """As if the conversations had no other turns."""
        turns = [*self._chosen(access, runs, feedback).values()]
        return Chosen(turns, [*conversations_of(turns).values()])

    def around(self, access: Access, runs: Sequence[RunMetrics], feedback: _Given) -> Chosen:
        known = {run.id: run for run in runs}
        turns = self._chosen(access, runs, feedback)
        wanted = {turn.place.conversation for turn in turns.values()}
        linked = [
            turn.place
            for turn in turns.values()
            if not turn.place.is_alone or (turn.place.user and turn.outcome != "unknown")
        ]
        others: list[Turn] = []
        cut: set[str] = set()
        if linked and is_funnel_used(turns.values()):
            size = min(max(len(runs) * LOOK_BACK, LEAST_SEARCHED), 2**31)
            places, sure_from = self._search(access, {each.space for each in linked}, size)
            places |= {id: turn.place for id, turn in turns.items()}
            early = (each for each in places.values() if each.at < sure_from and not each.is_alone)
            cut = wanted & {each.conversation for each in early}
            needed = wanted | _just_before(places.values(), wanted)
            ids = [id for id, at in places.items() if at.conversation in needed and id not in turns]
            others = [*self._turns(access, ids, known, feedback).values()]
        whole = conversations_of([*turns.values(), *others])
        kept = [each for key, each in whole.items() if key in wanted and key not in cut]
        return Chosen([*turns.values()], kept, len(cut))

    def _chosen(
        self, access: Access, runs: Sequence[RunMetrics], feedback: _Given
    ) -> dict[str, Turn]:
        known = {run.id: run for run in runs}
        turns = self._turns(access, [run.id for run in runs if not run.is_dry_run], known, feedback)
        return {id: t for id, t in turns.items() if (id if t.epoch else intake_id(id)) in known}

    def _turns(
        self, access: Access, run_ids: Sequence[str], known: dict[str, RunMetrics], feedback: _Given
    ) -> dict[str, Turn]:
        notes = dict(filter(None, _for_each(access, partial(read_notes, given=feedback), run_ids)))
        missing = [run for id in notes for run in runs_in(id, notes[id]) if run not in known]
        runs = known | {run.id: run for run in self._selector.named(access, missing)}
        return {id: turn for id in notes if (turn := turn_of(id, notes[id], runs))}

    def _search(
        self, access: Access, spaces: set[str], size: int
    ) -> tuple[dict[str, Place], float]:
        """These users' turns, and the time from which a conversation is taken to be whole."""
        listed = [*map(INDEX.parse, access(partial(index_of, size=size + 1)))]
        own = [each for each in listed if (each.space or _NO_USER) in spaces]
        known = {each: place for each in listed if (place := self._places.get(each))}
        new = [each for each in own if each not in known]
        found = zip(new, _for_each(access, _locate, new), strict=True)
        self._places = known = known | {each: place for each, place in found if place}
        places = dict(known[each] for each in own if each in known)
        return places, listed[size // 10].at if len(listed) > size else 0


def _just_before(places: Iterable[Place], wanted: set[str]) -> set[str]:
    """The conversations that users may have come back from."""
    named = sorted((each for each in places if each.user), key=lambda each: (each.user, each.at))
    return {
        before.conversation
        for before, after in pairwise(named)
        if before.user == after.user and after.conversation in wanted
    }


async def _locate(store: Store, listed: RunIndexEntry) -> tuple[str, Place] | None:
    id, accepted = await request_of(store, listed.id)
    if accepted:
        return id, place_of_request(id, accepted, listed.space or _NO_USER)
    start = await Journal(store, id).get(START, "start")
    return (id, place_of_run(start)) if start and not start.dry_run else None


def _for_each(
    access: Access, read: Callable[[Store, K], Awaitable[T]], keys: Sequence[K]
) -> list[T | None]:
    async def read_one(store: Store, key: K) -> T | None:
        try:
            return await read(store, key)
        except StoreError as damage:
            await index_of(store, 1)  # raises if it is the store that has failed
            logger.warning("Run %s is left out of the funnel. %s", getattr(key, "id", key), damage)
            return None

    async def read_batch(store: Store, start: int) -> list[T | None]:
        batch = keys[start : start + _BATCH_SIZE]
        return await asyncio.gather(*(read_one(store, key) for key in batch))

    starts = range(0, len(keys), _BATCH_SIZE)
    return [each for start in starts for each in access(partial(read_batch, start=start))]
