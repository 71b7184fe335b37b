"""One run's records, written on behalf of its current owner."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from retinue.protocol.errors import Stop, StoreError
from retinue.protocol.status import Cause
from retinue.store.base import Blocked, Commit, Hold, Outcome, Record, Settlement, Store

T = TypeVar("T")

STEPS = "steps"
"""The topic of everything that exists only to be replayed."""


def record(topic: str, id: str, value: object) -> Record:
    return Record(topic, f"{topic}/{id}", to_json(value).decode())


def parse(kind: type[T], body: str) -> T:
    try:
        value: T = adapter_for(kind).validate_json(body)  # type: ignore[arg-type]
    except ValidationError as error:
        raise StoreError(
            f"The store holds a damaged {kind.__name__} record: {error.errors()[0]['msg']}."
        ) from None
    return value


@cache
def adapter_for(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Superseded(Stop):
    def __init__(self) -> None:
        super().__init__(Cause.CANCELLED, "Another process has taken over this run.")


class Journal:
    """Owner number `epoch` may write until a record names the next owner."""

    def __init__(self, store: Store, run_id: str, epoch: int = 0) -> None:
        self.store = store
        self.run_id = run_id
        self.space = f"run/{run_id}"
        self.epoch = epoch
        self._fence = f"owners/{epoch + 1}"
        self._notes: list[Record] = []

    def note(self, entry: Record) -> None:
        """Writes a record with the next commit, which saves it a round trip of its own."""
        self._notes.append(entry)

    async def commit(
        self,
        *records: Record,
        holds: Sequence[Hold] = (),
        settlements: Sequence[Settlement] = (),
        unless: Sequence[str] = (),
    ) -> Outcome:
        notes, self._notes = self._notes, []
        if notes and (holds or unless):  # other commits may rely on them, even if this one is void
            self.store.post(Commit(self.space, notes, unless=(self._fence,)))
        else:
            records = (*notes, *records)
        commit = Commit(self.space, records, holds, settlements, (self._fence, *unless))
        try:
            outcome = await self.store.commit(commit)
        except BaseException:
            self._notes[:0] = notes
            raise
        if isinstance(outcome, Blocked) and outcome.id == self._fence:
            raise Superseded
        return outcome

    async def first(self, entry: Record, *others: Record) -> str | None:
        """Writes the records unless another took `entry`'s id, whose body it then returns."""
        outcome = await self.commit(entry, *others, unless=(entry.id,))
        # A commit that was repeated after a lost reply finds its own record.
        if isinstance(outcome, Blocked) and outcome.body != entry.body:
            return outcome.body
        return None

    async def superseded(self) -> bool:
        return (await self.store.get(self.space, [self._fence]))[0] is not None

    async def get(self, kind: type[T], topic: str, id: str) -> T | None:
        (body,) = await self.store.get(self.space, [f"{topic}/{id}"])
        return None if body is None else parse(kind, body)

    async def all(self, kind: type[T], topic: str) -> list[T]:
        return [parse(kind, body) for body in (await self.store.scan(self.space, topic)).bodies]
