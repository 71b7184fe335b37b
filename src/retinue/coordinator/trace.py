"""Everything that a run's journal holds, for people and for reports."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from retinue.blackboard.access import READS, natural_order
from retinue.blackboard.board import SEEDED_KEY, Board, Entry, Read
from retinue.blackboard.values import Codec, Value
from retinue.coordinator.dispatcher import HOSTS, Posting
from retinue.coordinator.records import OWNERS, Owner, State
from retinue.coordinator.widths import VERDICTS
from retinue.cost.guard import CHARGES
from retinue.cost.preview import Verdict
from retinue.protocol.events import Charge, ToolUsed
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Partial
from retinue.roles.tool_calls import TOOLS
from retinue.roles.work import MESSAGES
from retinue.store import open_store
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.store.sqlite import MEMORY

T = TypeVar("T")

_CALL = re.compile(r"~.*\.[0-9a-f]{12}-[0-9]+")


class Trace:
    """Each part is fetched on first use, over a new connection: the runtime may be gone."""

    def __init__(self, store: Store, state: State, codec: Codec) -> None:
        self._store = store
        self._state = state
        self.codec = codec

    @cached_property
    def messages(self) -> list[Message]:
        return sorted(
            (m for m in self._all(Message, MESSAGES) if m.at <= self._until), key=lambda m: m.at
        )

    @cached_property
    def charges(self) -> list[Charge]:
        return [each for each in self._all(Charge, CHARGES) if each.started <= self._until]

    @cached_property
    def tools(self) -> list[ToolUsed]:
        return [each for each in self._all(ToolUsed, TOOLS) if each.started <= self._until]

    @cached_property
    def reads(self) -> list[Read]:
        return [each for each in self._all(Read, READS) if each.at <= self._until and each.refs]

    @cached_property
    def entries(self) -> list[Entry]:
        async def fetch(board: Board) -> list[Entry]:
            topics = [f"board/{name}" for name in await board.namespaces()]
            return [entry for topic in topics for entry in await board.journal.all(Entry, topic)]

        return sorted((e for e in self._fetch(fetch) if e.at <= self._until), key=lambda e: e.at)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return self._all(Verdict, VERDICTS)

    @cached_property
    def postings(self) -> list[Posting]:
        return self._all(Posting, HOSTS)

    @cached_property
    def board(self) -> BoardView:
        return BoardView(self)

    def values(self, refs: Sequence[ContextRef]) -> list[Value]:
        return self._fetch(lambda board: board.read_many(list(refs)))

    def outputs(self) -> dict[str, list[Any]]:
        roles = {row.name for row in self._state.start.preview.roles}
        own = [entry for entry in self.entries if entry.namespace in roles]
        last_failure = f":handover{self._state.owner.epoch}"
        wanted = [e for e in own if e.key.startswith("#") or e.key.endswith(last_failure)]
        # The steps of `ctx.run` are named by content, so their order is that of their tasks.
        called = {e.key[1:]: str(n) for n, e in enumerate(own) if _CALL.fullmatch(e.key)}

        def place(entry: Entry) -> list[Any]:
            parts = entry.key[1:].split(".")
            steps = accumulate(parts, "{}.{}".format)
            return natural_order(".".join(map(called.get, steps, parts)))

        wanted.sort(key=place)
        outputs: dict[str, list[Any]] = {}
        for entry, value in zip(wanted, self.values([each.ref for each in wanted]), strict=True):
            output = self.codec.decode(value, lenient=True)
            if entry.key.startswith("#"):
                outputs.setdefault(entry.namespace, []).append(output)
            elif entry.key.startswith("~") and "best_answer" in output:
                outputs.setdefault(entry.namespace, []).append(Partial(output["best_answer"]))
        return outputs

    @cached_property
    def _until(self) -> float:
        """A run that has been resumed since still shows what it showed when it ended."""
        following = str(self._state.owner.epoch + 1)
        owner = self._fetch(lambda board: board.journal.get(Owner, OWNERS, following))
        return owner.at if owner else math.inf

    def _all(self, kind: type[T], topic: str) -> list[T]:
        return self._fetch(lambda board: board.journal.all(kind, topic))

    def _fetch(self, read: Callable[[Board], Awaitable[T]]) -> T:
        async def connected() -> T:
            location = self._store.location
            store = self._store if location == MEMORY else await open_store(location)
            try:
                return await read(Board(Journal(store, self._state.start.id), self.codec))
            finally:
                if store is not self._store:
                    await store.aclose()

        with ThreadPoolExecutor(1) as thread:  # the caller's own thread may be running a loop
            return thread.submit(asyncio.run, connected()).result()


class BoardView(Mapping[str, Any]):
    """A run's blackboard. It maps "namespace/key" to the latest value, and takes references too."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._entries = {entry.ref.entry: entry for entry in trace.entries}
        self._latest = {f"{entry.namespace}/{entry.key}": entry.ref for entry in trace.entries}

    @property
    def writes(self) -> list[Entry]:
        """Every version of every entry, oldest first. A namespace is written only by its owner."""
        return self._trace.entries

    @property
    def reads(self) -> list[Read]:
        return self._trace.reads

    def read(self, address: str | ContextRef) -> Any:
        if (ref := self._find(address)) is None:
            raise KeyError(address)
        value = self._entries[ref.entry].inline_value  # a small one needs no trip to the store
        value = value.at(ref.path) if value else self._trace.values([ref])[0]
        return self._trace.codec.decode(value, lenient=True)

    def _find(self, address: object) -> ContextRef | None:
        if isinstance(address, str):
            return self._latest.get(address if "/" in address else f"{address}/{SEEDED_KEY}")
        if isinstance(address, ContextRef) and address.entry in self._entries:
            return address
        return None

    def __contains__(self, address: object) -> bool:
        return self._find(address) is not None

    def __getitem__(self, address: str | ContextRef) -> Any:
        return self.read(address)

    def __iter__(self) -> Iterator[str]:
        return iter(self._latest)

    def __len__(self) -> int:
        return len(self._latest)
