"""What past runs cost. It holds no content, and outlives the journals that it came from."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from retinue.protocol.chat import Usage
from retinue.store.base import Commit, Record, Store

SPACE = "history"
RUNS_REMEMBERED = 100
TASKS_KEPT_OF_A_RUN = 200


class PastTask(NamedTuple):
    """One conversation, which served `items` items."""

    items: int
    task_bytes: int
    prompt_bytes: int
    first_tokens: int
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    model_seconds: float
    other_seconds: float
    tool_nanos: int
    result_bytes: int
    result_items: int
    cut_short: bool


@dataclass
class Tally:
    """Adds up one task as it goes."""

    task_bytes: int = 0
    prompt_bytes: int = 0
    usages: list[Usage] = field(default_factory=list)
    model_seconds: float = 0
    seconds: float = 0
    tool_nanos: int = 0
    result_bytes: int = 0
    result_items: int = 0
    cut_short: bool = False
    is_whole: bool = True
    """False when the task says nothing true about the next: it failed, or was partly replayed."""

    def add_call(self, usage: Usage | None, seconds: float, size: Callable[[], int]) -> None:
        if usage is None:
            self.is_whole = False
            return
        self.prompt_bytes = self.prompt_bytes or size()
        self.usages.append(usage)
        self.model_seconds += seconds

    def add_result(self, text: str, items: int) -> None:
        self.result_bytes += len(text.encode(errors="replace"))
        self.result_items += items

    def summary(self, items: int) -> PastTask | None:
        if not self.is_whole or (self.cut_short and not self.usages):
            return None
        return PastTask(
            items,
            self.task_bytes,
            self.prompt_bytes,
            self.usages[0].input_tokens if self.usages else 0,
            len(self.usages),
            sum(usage.input_tokens for usage in self.usages),
            sum(usage.output_tokens for usage in self.usages),
            sum(usage.cache_read_tokens for usage in self.usages),
            sum(usage.cache_write_tokens for usage in self.usages),
            round(self.model_seconds, 4),
            round(max(self.seconds - self.model_seconds, 0), 4),
            self.tool_nanos,
            self.result_bytes,
            self.result_items,
            self.cut_short,
        )


class Subject(NamedTuple):
    """What a lesson is about, from the general to the particular."""

    topic: str
    """A role with its model, or a team."""
    contract: str = ""
    """A digest of the duty, the output type and the tools."""
    wording: str = ""
    """A digest of the instructions."""


class Lesson(NamedTuple):
    """What one run showed of one subject: tasks for a role, and counts for a team."""

    contract: str
    wording: str
    rows: list[Any]


class History:
    """The recent lessons of one store, fetched as they are needed."""

    def __init__(self) -> None:
        self._lessons: dict[str, deque[Lesson]] = {}
        self._cursors: dict[str, int] = {}

    def of(self, topic: str) -> Sequence[Lesson]:
        return self._lessons.get(topic, ())

    def version(self, topic: str) -> int:
        return self._cursors.get(topic, 0)

    async def refresh(self, store: Store, topics: Iterable[str]) -> None:
        await asyncio.gather(*(self._refresh(store, topic) for topic in set(topics)))

    async def _refresh(self, store: Store, topic: str) -> None:
        while True:
            cursor = self.version(topic)
            page = await store.scan(SPACE, topic, after=cursor, last=RUNS_REMEMBERED)
            if cursor == self.version(topic):  # or else another run fetched some meanwhile
                break
        lessons = self._lessons.setdefault(topic, deque(maxlen=RUNS_REMEMBERED))
        lessons.extend(Lesson(*from_json(body)) for body in page.bodies)
        self._cursors[topic] = page.cursor


def lessons_commit(id: str, learned: Mapping[Subject, Sequence[Any]]) -> Commit:
    records = []
    for number, (subject, rows) in enumerate(learned.items()):
        kept = rows[:: -(-len(rows) // TASKS_KEPT_OF_A_RUN)]
        lesson = Lesson(subject.contract, subject.wording, list(kept))
        records.append(Record(subject.topic, f"{id}/{number}", to_json(lesson).decode()))
    return Commit(SPACE, records)
