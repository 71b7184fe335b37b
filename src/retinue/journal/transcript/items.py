"""Which items of a fan-out a step was for."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from retinue.blackboard.board import Board, step_of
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


class Items:
    """Where fan-outs are nested, an item is one of the outermost."""

    def __init__(self, board: Board, records: list[FanOutRecord]) -> None:
        self._board = board
        self._records = {each.step: each for each in records}
        self._parts: tuple[str, Parts] | None = None

    @classmethod
    async def load(cls, board: Board) -> Items:
        return cls(board, await board.journal.all(FAN_OUTS))

    @property
    def fan_outs(self) -> list[FanOutRecord]:
        return list(self._records.values())

    async def places(self, step: str) -> list[tuple[str, int]]:
        """Each as its fan-out's step, and its position there."""
        own = [each for each, _ in await packed_items(self._board, step)] or [step]
        return list(dict.fromkeys(place for each in own for place in self.around(each)[:1]))

    def around(self, step: str) -> list[tuple[str, int]]:
        """The place of each item that a step lies in, outermost first."""
        places = []
        for fan_out in reversed(step_ids.ancestors(step)):
            label = step[len(fan_out) + 1 :].partition(".")[0]
            if fan_out in self._records and label.isdecimal():
                places.append((fan_out, int(label)))
        return places

    async def count(self, step: str) -> int:
        return (await self._items_of(step)).count

    async def stored_keys(self, places: list[tuple[str, int]]) -> list[Value]:
        return [(await (await self._items_of(step)).keys([n]))[0] for step, n in places]

    async def keys(self, places: list[tuple[str, int]]) -> tuple[Any, ...]:
        keys = await self.stored_keys(places)
        return tuple(self._board.codec.decode(each, lenient=True) for each in keys)

    async def find(self, key: object, mask: Callable[[str], str]) -> set[tuple[str, int]]:
        """Keys are compared as text, which is how a command line gives them.

        They are masked first, or a search would confirm a guess at what its reader may not see.
        """
        found, decode = set(), self._board.codec.decode
        for step in self._records:
            if self.around(step):
                continue
            if not (parts := await self._items_of(step)).is_dict:
                if str(key).isdecimal() and int(str(key)) < parts.count:
                    found.add((step, int(str(key))))
                continue
            async for start, page in parts.pages():
                for position, each in enumerate(keys_of(page, start), start):
                    if mask(str(decode(each, lenient=True))) == str(key):
                        found.add((step, position))
        return found

    async def _items_of(self, step: str) -> Parts:
        if self._parts is None or self._parts[0] != step:
            record = self._records[step]
            # One that took each item as the fan-out before it finished that has the same keys.
            while not await self._board.has(record.task):
                record = self._records[step_of(record.task.key)]
            self._parts = step, await self._board.parts(record.task)
        return self._parts[1]
