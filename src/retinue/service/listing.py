"""Finds runs for a list. A request and its intake are one run, with one status and one cost."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from retinue.blackboard.board import TASK_REF, Board
from retinue.blackboard.pages import Parts
from retinue.blackboard.values import Codec, Value
from retinue.coordinator.requests import find_request, intake_id
from retinue.coordinator.runs import unbegun_requests
from retinue.cost.budget import Cost
from retinue.journal.costs import read_costs
from retinue.journal.topics import ENDINGS, INDEX
from retinue.protocol.errors import RetinueError
from retinue.protocol.status import Status
from retinue.service.request_state import Assigned, Phase, RequestState, RunProgress, space_of
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.util.pii import redacted

T = TypeVar("T")

_AT_ONCE = 50
"""How many runs are read between turns of the event loop, which also renews leases."""


@dataclass(frozen=True)
class ListedRun:
    main: RunProgress
    request: RequestState | None
    """None for a run that no server accepted."""

    @classmethod
    async def load(cls, store: Store, run_id: str) -> ListedRun | None:
        if request := await RequestState.load(store, run_id):
            return cls(request.main, request)
        main = await RunProgress.load(store, run_id)
        return cls(main, None) if main.state else None

    @property
    def id(self) -> str:
        return self.main.id

    @property
    def status(self) -> Phase:
        return (self.request or self.main).phase

    @property
    def lane(self) -> str | None:
        """The team's name, for a run that no server accepted."""
        if self.request:
            return self.request.lane
        return self.main.state.start.team if self.main.state else None

    @property
    def version(self) -> str | None:
        assigned = self.main.latest(Assigned)
        return assigned.version if assigned else None

    @property
    def at(self) -> datetime:
        began = self.main.state.start.at if self.main.state else 0
        return datetime.fromtimestamp(self.request.accepted.at if self.request else began, UTC)

    @property
    def begun(self) -> list[RunProgress]:
        """The intake's run and then the team's, as far as they exist."""
        intake = self.request.intake if self.request else None
        return [each for each in (intake, self.main) if each and each.state]

    async def costs(self, store: Store) -> list[Cost]:
        """That of each of `begun`."""
        return [(await read_costs(Journal(store, each.id))).total for each in self.begun]

    async def task(self, store: Store, mask: Callable[[str], str]) -> str:
        """Masked whole, since half a card number could no longer be recognised."""
        data: Any
        if self.main.state:
            value = await Board(Journal(store, self.id), Codec()).open(TASK_REF)
            if isinstance(value, Parts):
                return f"{value.count:,} items"
            data = value.data
        elif self.request and (payload := await self.request.payload(store)):
            data = payload.task
        else:
            return ""  # a request that ends in the queue does not keep it
        return await asyncio.to_thread(lambda: Value(redacted(data, mask)).text)


@dataclass(frozen=True)
class Filter:
    status: Phase | None = None
    lane: str | None = None
    task: str = ""
    """Text to find in the task, in any letter case."""
    mask: Callable[[str], str] = str
    """A search sees only what its client may see, or it would give away the rest."""

    async def keeps(self, store: Store, run: ListedRun) -> bool:
        if self.status not in (None, run.status) or self.lane not in (None, run.lane):
            return False
        return not self.task or (
            self.task.casefold() in (await run.task(store, self.mask)).casefold()
        )

    def __bool__(self) -> bool:
        return bool(self.status or self.lane or self.task)


class Found(NamedTuple):
    runs: list[ListedRun]
    has_more: bool
    deleted: list[str]
    unreadable: list[str]


async def find_runs(
    store: Store, ids: Sequence[str], wanted: Filter, offset: int, limit: int
) -> Found:
    """Those that match, in the order of `ids`. It reads no further than it must."""
    found: list[ListedRun] = []
    deleted, unreadable = [], []

    async def matching(id: str) -> ListedRun | None:
        try:
            if (run := await ListedRun.load(store, id)) is None:
                deleted.append(id)
            return run if run and await wanted.keeps(store, run) else None
        except RetinueError:  # one such run must not hide the others
            unreadable.append(id)
            return None

    if wanted.status == "waiting":
        ids = await waiting_among(store, ids)
    elif not wanted:
        ids, offset = ids[offset:], 0
    at_once = min(_AT_ONCE, offset + limit + 1) if not wanted else _AT_ONCE
    for start in range(0, len(ids), at_once):
        found += [run for run in await _each(matching, ids[start : start + at_once]) if run]
        if len(found) > offset + limit:
            break
    return Found(found[offset : offset + limit], len(found) > offset + limit, deleted, unreadable)


async def waiting_among(store: Store, ids: Sequence[str]) -> list[str]:
    """Most runs are ruled out by one record, their latest ending."""

    async def is_waiting(id: str) -> bool:
        for each in (id, intake_id(id)):
            if bodies := (await store.scan(space_of(each), ENDINGS.name, last=1)).bodies:
                break
        if not (bodies and f'"{Status.WAITING.value}"' in bodies[0]):
            return False
        try:
            run = await ListedRun.load(store, id)
        except RetinueError:
            return True  # the list then says that it could not be read
        return run is not None and run.status == "waiting"

    return [id for id, waits in zip(ids, await _each(is_waiting, ids), strict=True) if waits]


async def every_run(store: Store) -> list[str]:
    """All that a store holds, whoever started them, newest first."""
    started = {each.id: each.at for each in await INDEX.all(store, INDEX.name)}
    started |= {id: request.at for id, request in (await unbegun_requests(store)).items()}
    for id in [id for id in started if intake_id(id) in started]:
        if await find_request(store, id):
            del started[intake_id(id)]
    return sorted(started, key=started.__getitem__, reverse=True)


async def _each(read: Callable[[str], Awaitable[T]], ids: Sequence[str]) -> list[T]:
    results: list[T] = []
    for start in range(0, len(ids), _AT_ONCE):
        results += await asyncio.gather(*map(read, ids[start : start + _AT_ONCE]))
    return results
