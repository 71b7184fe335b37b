"""A run's requests, a page at a time. Each charge is one, so they add up to the run's cost."""

from __future__ import annotations

import heapq
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from retinue.blackboard.board import Board, result_ref
from retinue.cost.money import to_usd
from retinue.journal import step_ids
from retinue.journal.fan_outs import fan_out_records
from retinue.journal.reader import RunReader
from retinue.journal.records import FanOutRecord, RetryStarted
from retinue.journal.replies import failure_in, origin_of
from retinue.journal.topics import CHARGES, FAN_OUTS, MESSAGES, RETRIES, checkpoints
from retinue.journal.transcript.disclosure import Disclosure
from retinue.journal.transcript.exchange import Exchange, Turn
from retinue.journal.transcript.items import Items, Place
from retinue.journal.transcript.rebuilding import Rebuilder
from retinue.journal.transcript.stored import PROBLEMS, REQUESTS, UNSENT, key_of
from retinue.journal.transcript.unrecorded import Unrecorded
from retinue.protocol.chat import Usage
from retinue.protocol.errors import ConfigError
from retinue.protocol.events import Charge
from retinue.protocol.messages import Message
from retinue.protocol.status import Status
from retinue.store.journal import RECORDS_A_PAGE, Topic

T = TypeVar("T")

_EXCHANGES_A_PAGE = 16
"""Few, since each may hold a whole context window."""
_NEVER_SENT = (
    "An earlier run had answered this item, so no request was made. This is the item and its "
    "result. That run's transcript has the request."
)


@dataclass(frozen=True)
class Selection:
    role: str | None = None
    item: object = None
    failed: bool = False


def exchanges(
    reader: RunReader, selection: Selection, disclosure: Disclosure
) -> Iterator[Exchange]:
    """In the order in which they ended."""
    # Copies, which look afresh for a later owner of the run and for the environment's keys.
    reader, disclosure = RunReader.of(reader.store, reader.state, reader.codec), replace(disclosure)
    fan_outs, retries = fan_out_records(reader), reader.all(RETRIES)
    steps = {each.step for each in fan_outs}
    earlier = [each for each in reader.all(FAN_OUTS) if each.step in steps] if retries else []
    reader.until  # noqa: B018 - read now, on this thread

    def read(source: Callable[[_Reading], AsyncIterator[Exchange]]) -> Iterator[Exchange]:
        async def pages(board: Board) -> AsyncIterator[list[Exchange]]:
            items, page = Items(board, [*earlier, *fan_outs]), []
            reading = _Reading(board, reader, items, retries, selection, disclosure)
            await reading.select()
            async for exchange in source(reading):
                page.append(disclosure.applied(exchange))
                if len(page) == _EXCHANGES_A_PAGE:
                    yield page
                    page = []
            yield page

        for page in reader.stream(pages):
            yield from page

    paid = read(partial(_Reading.requests, topic=CHARGES))
    if not reader.start.reuse:
        return paid
    reused = (
        read(partial(_Reading.reused_items, fan_outs=fan_outs)),
        read(partial(_Reading.requests, topic=UNSENT)),
    )
    return heapq.merge(*reused, paid, key=lambda each: each.at.timestamp() + each.seconds)


class _Reading:
    def __init__(
        self,
        board: Board,
        reader: RunReader,
        items: Items,
        retries: list[RetryStarted],
        selection: Selection,
        disclosure: Disclosure,
    ) -> None:
        self._board, self._journal, self._reader = board, board.journal, reader
        self._selection, self._disclosure = selection, disclosure
        self._items, self._retries = items, retries
        self._rebuilder = Rebuilder(board, disclosure)
        self._unrecorded = Unrecorded(board, reader)
        self._places: set[Place] | None = None
        self._troubled: set[str] | None = None

    async def select(self) -> None:
        """Finds the steps that could match, so that no other request is rebuilt."""
        item = self._selection.item
        if item is not None:
            self._places = await self._items.find(item, self._disclosure.text)
            if not self._places:
                raise ConfigError(
                    f"Run {self._reader.run_id} has no item {item!r}. An item is named by its key "
                    "in a dict, or by its position in a list, from 0."
                )
        if self._selection.failed:
            failures = self._scan(MESSAGES, lambda body: '"type":"failure"' in body)
            unsettled = self._scan(CHARGES, lambda body: '"outcome":"settled"' not in body)
            self._troubled = {each.step async for each in self._scan(PROBLEMS)}
            self._troubled |= {each.reply_to or "" async for each in failures if _failure(each)}
            self._troubled |= {each.step async for each in unsettled}

    async def requests(self, topic: Topic[Charge]) -> AsyncIterator[Exchange]:
        if self._troubled is not None and not self._troubled:
            return
        async for charge in self._scan(topic):
            if charge.kind != "model" or charge.started >= self._reader.until:
                continue
            if not self._may_match(charge.role, charge.step):
                continue
            if (places := await self._places_of(charge.step, charge.started)) is not None:
                exchange = await self._exchange(charge, places, is_reused=topic is UNSENT)
                if exchange.went_wrong or not self._selection.failed:
                    yield exchange

    async def reused_items(self, fan_outs: list[FanOutRecord]) -> AsyncIterator[Exchange]:
        """Those that a fan-out took from earlier runs before it sent anything."""
        for fan_out in () if self._selection.failed else fan_outs:
            role, mark = fan_out.member, step_ids.reused(fan_out.step)
            for position in await self._journal.get(checkpoints(list[int]), mark) or ():
                step = step_ids.child(fan_out.step, position)
                if not self._may_match(role, step):
                    continue
                (entry,) = await self._board.find([result_ref(role, step)])
                if entry is None or entry.at >= self._reader.until:
                    continue
                if not (places := await self._places_of(step, entry.at)):
                    continue
                item = await self._items.item(Place(fan_out.step, 0, position))  # no retry reuses
                yield Exchange(
                    role,
                    step,
                    self._reader.models.get(role) or "",
                    datetime.fromtimestamp(entry.at, UTC),
                    0,
                    Usage(),
                    to_usd(0),
                    items=await self._items.keys(places),
                    outcome="reused",
                    turns=(Turn("user", item.text),),
                    answer=Turn("assistant", (await self._board.read(entry.ref)).text),
                    notes=(_NEVER_SENT,),
                )

    def _may_match(self, role: str, step: str) -> bool:
        is_troubled = self._troubled is None or step in self._troubled
        return is_troubled and self._selection.role in (None, role)

    async def _places_of(self, step: str, moment: float) -> list[Place] | None:
        """None if the step is not for the item that is wanted."""
        places = await self._items.places(step, self._retry_at(moment))
        return None if self._places and self._places.isdisjoint(places) else places

    async def _exchange(self, charge: Charge, places: list[Place], *, is_reused: bool) -> Exchange:
        key, fields = key_of(charge.id), dict[str, Any]()
        if is_reused:
            fields["outcome"] = "reused"
        if sent := await self._journal.get(REQUESTS, key):
            fields |= await self._rebuilder.fields(key, charge.step, sent)
        else:
            fields |= await self._unrecorded.fields(charge)
        keys = await self._items.keys(places)
        return Exchange(
            charge.role,
            charge.step,
            charge.name,
            datetime.fromtimestamp(charge.started, UTC),
            max(charge.ended - charge.started, 0),
            charge.usage,
            to_usd(charge.nanos),
            is_unconfirmed=charge.outcome == "unconfirmed",
            items=keys,
            task_failure=await self._task_failure(charge.step, keys),
            **fields,
        )

    async def _task_failure(self, step: str, keys: tuple[Any, ...]) -> str:
        """Its last reply counts, since a resume or a retry may have taken the task up again."""
        stops = await self._messages(step_ids.failure(step, e.epoch) for e in self._reader.owners)
        if not (stops and (reason := _failure(stops[-1]))):
            return ""
        attempts = [step]
        if task := await self._journal.get(MESSAGES, step):  # with new input, it had a new id
            attempts += [step_ids.redo(origin_of(task), each.number) for each in self._retries]
        for result in await self._messages(map(step_ids.result, attempts)):
            if stops[-1].at <= result.at < self._reader.until:
                places = await self._items.places(step, self._retry_at(result.at))
                if await self._items.keys(places) == keys:  # another item may have its position now
                    return ""
        return reason

    def _retry_at(self, moment: float) -> int:
        return sum(each.at <= moment for each in self._retries)

    async def _messages(self, ids: Iterable[str]) -> list[Message]:
        """Those that exist."""
        bodies = await self._journal.store.get(self._journal.space, [*map(MESSAGES.id, ids)])
        return [MESSAGES.parse(body) for body in bodies if body is not None]

    async def _scan(
        self, topic: Topic[T], is_wanted: Callable[[str], bool] = bool
    ) -> AsyncIterator[T]:
        """`is_wanted` takes a record's JSON, which spares parsing a million others."""
        store, space, cursor = self._journal.store, self._journal.space, 0
        while True:
            bodies, cursor = await store.scan_first(space, topic.name, RECORDS_A_PAGE, after=cursor)
            for body in filter(is_wanted, bodies):
                yield topic.parse(body)
            if len(bodies) < RECORDS_A_PAGE:
                return


def _failure(reply: Message) -> str:
    """A task that was only interrupted, or that waits for a person, has not failed."""
    stop = failure_in(reply)
    return stop.reason if stop and stop.status in (Status.FAILED, Status.EXHAUSTED) else ""
