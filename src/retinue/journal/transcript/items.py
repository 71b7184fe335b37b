"""Which items of a fan-out a step was for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

from retinue.blackboard.board import TASK_REF, Board, is_result, step_of
from retinue.blackboard.pages import Parts, keys_of
from retinue.blackboard.values import Value
from retinue.journal import step_ids
from retinue.journal.records import Attachments, FanOutRecord
from retinue.journal.topics import FAN_OUTS, MESSAGES
from retinue.protocol.messages import ContextRef

_SHARED = re.compile(r"\.(pack|draft[0-9]+s?x[0-9]+)(\.retry[0-9]+)?\Z")


def may_be_pack(step: str) -> bool:
    return bool(_SHARED.search(step)) or step_ids.is_shortened(step)


async def packed_items(board: Board, step: str) -> list[tuple[str, ContextRef]]:
    """Each one's own step and its task. Empty for a step that is no pack."""
    message = await board.journal.get(MESSAGES, step) if may_be_pack(step) else None
    if message is None or message.type != "pack":
        return []
    return list(Attachments.decode(await board.read(ContextRef(**message.payload["brief"]))).items)


class Place(NamedTuple):
    """A retry can give a fan-out other items, so a position alone does not name one."""

    step: str
    retry: int
    """The first in which the fan-out had these items."""
    position: int


class Items:
    """Where fan-outs are nested, an item is one of the outermost."""

    def __init__(self, board: Board, records: Iterable[FanOutRecord]) -> None:
        self._board = board
        self._records: dict[str, list[FanOutRecord]] = {}
        """By step, one for each set of items, oldest first."""
        for each in records:
            earlier = self._records.setdefault(each.step, [])
            if not earlier or earlier[-1].task != each.task:
                earlier.append(each)
        self._parts: tuple[FanOutRecord, Parts] | None = None

    @classmethod
    async def load(cls, board: Board) -> Items:
        return cls(board, await board.journal.all(FAN_OUTS))

    async def places(self, step: str, retry: int) -> list[Place]:
        """The item that a step is for, or those of a pack."""
        own = [each for each, _ in await packed_items(self._board, step)] or [step]
        return list(dict.fromkeys(place for each in own for place in self.around(each, retry)[:1]))

    def around(self, step: str, retry: int) -> list[Place]:
        """Each item that a step lay in during that retry, outermost first."""
        places = []
        for fan_out in reversed(step_ids.ancestors(step)):
            label = step[len(fan_out) + 1 :].partition(".")[0]
            if fan_out in self._records and label.isdecimal():
                places.append(Place(fan_out, self._record(fan_out, retry).retry, int(label)))
        return places

    async def item(self, place: Place) -> Value:
        return await (await self._items_of(place.step, place.retry)).at((place.position,))

    def is_in_the_task(self, place: Place) -> bool:
        """Whether its position is one in the run's task, since only fan-outs came before."""
        source = self._record(place.step, place.retry).task
        while not source.path and is_result(source.key) and step_of(source.key) in self._records:
            source = self._record(step_of(source.key), place.retry).task
        return source == TASK_REF

    async def stored_keys(self, places: list[Place]) -> list[Value]:
        keys = []
        for step, retry, position in places:
            # A retry with no recorded time may be mistaken for the one before it.
            if position < (items := await self._items_of(step, retry)).count:
                keys += await items.keys([position])
        return keys

    async def keys(self, places: list[Place]) -> tuple[Any, ...]:
        keys = await self.stored_keys(places)
        return tuple(self._board.codec.decode(each, lenient=True) for each in keys)

    async def find(self, key: object, mask: Callable[[str], str]) -> set[Place]:
        """Keys are compared as text, which is how a command line gives them.

        They are masked first, or a search would confirm a guess at what its reader may not see.
        """
        found, decode = set(), self._board.codec.decode
        for record in chain.from_iterable(self._records.values()):
            step, retry = record.step, record.retry
            if self.around(step, retry):
                continue
            if not (parts := await self._items_of(step, retry)).is_dict:
                if str(key).isdecimal() and int(str(key)) < parts.count:
                    found.add(Place(step, retry, int(str(key))))
                continue
            async for start, page in parts.pages():
                for position, each in enumerate(keys_of(page, start), start):
                    if mask(str(decode(each, lenient=True))) == str(key):
                        found.add(Place(step, retry, position))
        return found

    def _record(self, step: str, retry: int) -> FanOutRecord:
        records = self._records[step]
        return next((each for each in reversed(records) if each.retry <= retry), records[0])

    async def _items_of(self, step: str, retry: int) -> Parts:
        record = source = self._record(step, retry)
        if self._parts is None or self._parts[0] is not record:
            # One that took each item as the fan-out before it finished that has the same keys.
            while not await self._board.has(source.task):
                source = self._record(step_of(source.task.key), retry)
            self._parts = record, await self._board.parts(source.task)
        return self._parts[1]
