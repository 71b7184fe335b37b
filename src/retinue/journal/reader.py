"""The one reader of a run's journal, behind `Run`, reports, evaluation and monitoring."""

from __future__ import annotations

import asyncio
import math
from bisect import bisect_right
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from pydantic_core import to_json

from retinue.blackboard.board import SEEDED_KEY, Board, Entry, Read, is_result, is_working, step_of
from retinue.blackboard.pages import joined
from retinue.blackboard.values import MAX_BYTES, Codec, Value
from retinue.journal import step_ids, topics
from retinue.journal.records import FailureList, Owner, RunEnded, RunStarted, RunState
from retinue.protocol.events import Charge, ToolUsed
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Partial
from retinue.store import open_store
from retinue.store.base import Store
from retinue.store.journal import RECORDS_A_PAGE, Journal, Topic
from retinue.store.sqlite import MEMORY
from retinue.util.concurrency.threads import iterate_in_thread

T = TypeVar("T")

TASK_TYPES = ("task", "pack", "undo")
_PRELOADED = (
    *(topics.OWNERS, topics.ENDINGS, topics.MESSAGES, topics.CHARGES),
    *(topics.TOOLS, topics.PLANS, topics.RECALLS, topics.HOSTS),
    *(topics.PENDING, topics.WARNINGS),
)


def last_replies(messages: Sequence[Message]) -> dict[str, Message]:
    """By the step that they answer. A task that was resumed has several."""
    return {each.reply_to: each for each in messages if each.reply_to}


class RunReader:
    """A run as owner number `epoch` left it, even if it has been resumed since.

    Each topic is fetched on first use, over a new connection, since the runtime may be gone.
    """

    def __init__(self, store: Store, run_id: str, epoch: int | None, codec: Codec) -> None:
        self.store = store
        self.run_id = run_id
        self.codec = codec
        self.paged_output: ContextRef | None = None
        """Where the output is, if it is in pages."""
        self._output_bodies: list[str] = []
        self.failures: list[FailureList] = []
        self.loop: asyncio.AbstractEventLoop | None = None
        """For `after_run` functions: the loop on which `store` is still open."""
        self._epoch = epoch
        self._bodies: dict[str, list[str]] = {}

    @classmethod
    def of(cls, store: Store, state: RunState, codec: Codec) -> RunReader:
        reader = cls(store, state.start.id, state.owner.epoch, codec)
        reader.state, reader.start = state, state.start
        return reader

    @classmethod
    async def load(cls, store: Store, run_id: str, epoch: int | None = None) -> RunReader | None:
        """Fetches what happened, but no task, prompt or answer. None if the run has gone.

        Records are parsed on first use, so by the caller's thread and not the runtime's loop.
        A long topic stays in the store until then.
        """
        reader, space = cls(store, run_id, epoch, Codec()), Journal(store, run_id).space
        names = [topic.name for topic in _PRELOADED]
        pages = await asyncio.gather(*(store.scan_first(space, n, RECORDS_A_PAGE) for n in names))
        (start,) = await store.get(space, [topics.START.id("start")])
        if start is None or not pages[0].bodies:
            return None
        reader._bodies = {
            name: page.bodies
            for name, page in zip(names, pages, strict=True)
            if len(page.bodies) < RECORDS_A_PAGE
        }
        reader._bodies[topics.START.name] = [start]
        return reader

    def all(self, topic: Topic[T]) -> list[T]:
        """Every record of a topic, under whichever owner."""
        if (bodies := self._bodies.get(topic.name)) is None:
            return self.fetch(lambda board: board.journal.all(topic))
        return list(map(topic.parse, bodies))

    def each(self, topic: Topic[T]) -> Iterator[T]:
        """Like `all`, holding only a page of them."""
        if (bodies := self._bodies.get(topic.name)) is None:
            return chain.from_iterable(self.stream(lambda board: board.journal.pages(topic)))
        return map(topic.parse, bodies)

    async def load_output(self, board: Board, ref: ContextRef) -> None:
        """One that is no larger than a value may be is kept, so that it outlives the store."""
        if isinstance(output := await board.open(ref), Value):
            self.output = output
            return
        self.paged_output = ref
        if output.outline.size <= MAX_BYTES:
            pages = output.pages()
            self._output_bodies = [to_json((p.data, p.shape)).decode() async for _, p in pages]

    @cached_property
    def output(self) -> Value:
        """The run's output as it is stored, once `load_output` has found it."""
        return joined(list(self.output_pages())) if self.paged_output else Value(None)

    def output_pages(self) -> Iterator[Value]:
        if (ref := self.paged_output) is None:
            return iter([self.output])

        async def read(board: Board) -> AsyncIterator[Value]:
            async for _, page in (await board.parts(ref)).pages():
                yield page

        return map(Value.load, self._output_bodies) if self._output_bodies else self.stream(read)

    @cached_property
    def start(self) -> RunStarted:
        return self.all(topics.START)[0]

    @cached_property
    def state(self) -> RunState:
        owner = self.owners[-1]
        ended = [ending for epoch, ending in self.endings.items() if epoch <= owner.epoch]
        return RunState(self.start, owner, ended[-1] if ended else None)

    @cached_property
    def owners(self) -> list[Owner]:
        return self._every_owner[: self._epoch]

    @cached_property
    def until(self) -> float:
        """When the next owner took over. Whatever is later is left out."""
        later = self._every_owner[len(self.owners) :]
        return later[0].at if later else math.inf

    @cached_property
    def endings(self) -> dict[int, RunEnded]:
        """By epoch. An owner that died, or is still at work, has none."""
        return {ending.epoch: ending for ending in self.all(topics.ENDINGS)}

    @cached_property
    def messages(self) -> list[Message]:
        return sorted(self.each_message(), key=lambda each: each.at)

    def each_message(self) -> Iterator[Message]:
        """In the order in which they were stored, so a task comes before its replies."""
        return (each for each in self.each(topics.MESSAGES) if each.at < self.until)

    @cached_property
    def tasks(self) -> dict[str, Message]:
        return {m.id: m for m in self.messages if m.type in TASK_TYPES}

    @cached_property
    def replies(self) -> list[Message]:
        return [m for m in self.messages if m.reply_to in self.tasks]

    def each_reply(self) -> Iterator[tuple[Message, Message]]:
        """After its task. Only the tasks that have no result yet are held."""
        unfinished: dict[str | None, Message] = {}
        for message in self.each_message():
            if message.type in TASK_TYPES:
                unfinished[message.id] = message
            elif task := unfinished.get(message.reply_to):
                yield task, message
                if message.type == "result":
                    del unfinished[task.id]

    @cached_property
    def charges(self) -> list[Charge]:
        return list(self.each_charge())

    def each_charge(self) -> Iterator[Charge]:
        return (each for each in self.each(topics.CHARGES) if each.started < self.until)

    @cached_property
    def tools(self) -> list[ToolUsed]:
        return list(self.each_tool())

    def each_tool(self) -> Iterator[ToolUsed]:
        return (each for each in self.each(topics.TOOLS) if each.started < self.until)

    @cached_property
    def reads(self) -> list[Read]:
        return list(self.each_read())

    def each_read(self) -> Iterator[Read]:
        return (each for each in self.each(topics.READS) if each.at < self.until and each.refs)

    @cached_property
    def entries(self) -> list[Entry]:
        return sorted(self.each_entry(), key=lambda each: each.at)

    def each_entry(self) -> Iterator[Entry]:
        async def read(board: Board) -> AsyncIterator[list[Entry]]:
            for namespace in await board.namespaces():
                async for page in board.journal.pages(topics.entries_of(namespace)):
                    yield page

        return (each for page in self.stream(read) for each in page if each.at < self.until)

    @cached_property
    def models(self) -> dict[str, str | None]:
        """Each role's first model. A function role has none, whatever its gateways reach."""
        rows = self.start.preview.roles
        return {row.name: None if row.has_gateway else row.model for row in rows}

    def values(self, refs: Sequence[ContextRef]) -> list[Value]:
        return self.fetch(lambda board: board.read_many(list(refs)))

    def seeds(self, *namespaces: str) -> dict[str, Any]:
        """What the run was given as its task, or in shared namespaces."""
        values = self.values([ContextRef(namespace=name, key=SEEDED_KEY) for name in namespaces])
        return {name: value.data for name, value in zip(namespaces, values, strict=True)}

    def outputs(self) -> dict[str, list[Any]]:
        latest = {(entry.namespace, entry.key): entry for entry in self.entries}
        own = [entry for entry in latest.values() if entry.namespace in self.models]
        epoch = self.state.owner.epoch
        wanted = [e for e in own if is_result(e.key) or step_ids.is_handover(e.key, epoch)]
        # The steps of `ctx.run` are named by content, so their order is that of their tasks.
        working = ((n, step_of(e.key)) for n, e in enumerate(own) if is_working(e.key))
        calls = {step: n for n, step in working if step_ids.is_call(step)}
        wanted.sort(key=lambda entry: step_ids.sort_key(step_of(entry.key), calls))
        outputs: dict[str, list[Any]] = {}
        for entry, value in zip(wanted, self.values([each.ref for each in wanted]), strict=True):
            output = self.codec.decode(value, lenient=True)
            if is_result(entry.key):
                outputs.setdefault(entry.namespace, []).append(output)
            elif is_working(entry.key) and "best_answer" in output:
                outputs.setdefault(entry.namespace, []).append(Partial(output["best_answer"]))
        return outputs

    def owner_at(self, moment: float) -> Owner:
        position = bisect_right(self.owners, moment, key=lambda owner: owner.at)
        return self.owners[max(position - 1, 0)]

    def began(self, task: Message, owner: Owner) -> float:
        """A task that is taken up again has only its first message, from before the pause."""
        return task.at if self.owner_at(task.at) is owner else owner.at

    def is_embedding(self, charge: Charge) -> bool:
        """A charge does not say so, but only an embedder reads and writes nothing."""
        first = self.models.get(charge.role)
        writes_nothing = charge.usage.input_tokens > 0 and charge.usage.output_tokens == 0
        if any(row.has_gateway for row in self.start.preview.roles if row.name == charge.role):
            return writes_nothing
        return first is None or (charge.name != first and writes_nothing)

    def fetch(self, read: Callable[[Board], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with self._connected() as board:
                return await read(board)

        with ThreadPoolExecutor(1) as thread:  # the caller's own thread may be running a loop
            return thread.submit(asyncio.run, connected()).result()

    def stream(self, read: Callable[[Board], AsyncIterator[T]]) -> Iterator[T]:
        """Like `fetch`, reading each part only once the one before has been used."""

        async def connected() -> AsyncGenerator[T]:
            async with self._connected() as board:
                async for part in read(board):
                    yield part

        return iterate_in_thread(connected)

    def with_store(self, act: Callable[[Store], Awaitable[T]]) -> T:
        """Like `Driver.with_store`, for whoever has only the run."""
        if self.loop is None or not self.loop.is_running():
            return self.fetch(lambda board: act(board.journal.store))

        async def on_its_loop() -> T:
            return await act(self.store)

        return asyncio.run_coroutine_threadsafe(on_its_loop(), self.loop).result()

    @cached_property
    def _every_owner(self) -> list[Owner]:
        return self.all(topics.OWNERS)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Board]:
        location = self.store.location
        store = self.store if location == MEMORY else await open_store(location)
        try:
            yield Board(Journal(store, self.run_id), self.codec)
        finally:
            if store is not self.store:
                await store.aclose()
