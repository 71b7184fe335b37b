"""One run's blackboard: immutable, versioned entries in namespaces."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from retinue.blackboard.files import FileStore
from retinue.blackboard.pages import Outline, Pager, Parts, Spooled
from retinue.blackboard.values import Codec, Value, list_of
from retinue.protocol.errors import BoardError
from retinue.protocol.messages import ContextRef
from retinue.store.base import Record
from retinue.store.journal import Journal, Topic, parse

INLINE_BYTES = 1024
COPIED_BYTES = 2**20
"""A larger result is gathered by reference. A smaller one is quicker to copy."""
CACHED_ENTRIES = 128
_BLOBS_AT_ONCE = 256
_BYTES_A_COMMIT = 2**21
_FILES_A_COMMIT = 64
_REFERENCE = ["reference"]

BLOBS = "blobs"
"""The topic of content too large for its entry."""
TASK = "task"
"""The namespace that holds the run's input."""
SEEDED_KEY = "value"
"""The one key of `task` and of each shared namespace."""
TASK_REF = ContextRef(namespace=TASK, key=SEEDED_KEY)


def result_ref(namespace: str, step: str, version: int = 1) -> ContextRef:
    """Where a step's output goes. It is known beforehand, so finding it means the step is done."""
    return ContextRef(namespace=namespace, key=f"#{step}", version=version)


def working_ref(namespace: str, step: str) -> ContextRef:
    """Where a step keeps a by-product, which `reads` does not list."""
    return ContextRef(namespace=namespace, key=f"~{step}")


def is_result(key: str) -> bool:
    return key.startswith("#")


def is_working(key: str) -> bool:
    return key.startswith("~")


def step_of(key: str) -> str:
    """The id in a result's or a by-product's key."""
    return key[1:]


@dataclass(frozen=True)
class Entry:
    """The journal's record of a write."""

    namespace: str
    key: str
    version: int
    step: str
    at: float
    size: int
    inline: str | None
    digest: str | None
    """Larger content is stored under its hash, so the same content is stored once."""
    appended: bool = False
    paged: bool = False
    """Its content is the `Outline` of its pages, so there is no limit on their sum."""

    @property
    def ref(self) -> ContextRef:
        """A reference to this version of the entry."""
        return ContextRef(namespace=self.namespace, key=self.key, version=self.version)

    @property
    def is_whole(self) -> bool:
        """Whether its content is its value, with no other entry needed."""
        return not (self.appended or self.paged)

    @property
    def inline_value(self) -> Value | None:
        """The entry's value, if this record holds all of it."""
        return Value.load(self.inline) if self.inline and self.is_whole else None


@dataclass(frozen=True)
class Read:
    """The journal's record of a read."""

    role: str
    step: str
    refs: tuple[ContextRef, ...]
    at: float


@lru_cache(maxsize=256)
def entries_of(namespace: str) -> Topic[Entry]:
    return Topic(f"board/{namespace}", Entry, is_frequent=True)


@dataclass
class _Index:
    """What this process has seen of one namespace."""

    cursor: int = 0
    versions: dict[str, list[Entry]] = field(default_factory=dict)
    by_step: dict[str, Entry] = field(default_factory=dict)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    loading: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )


class Board:
    """Applies no access rules: a role reaches it through a `BoardAccess`."""

    def __init__(self, journal: Journal, codec: Codec) -> None:
        self.journal = journal
        self.files = FileStore(journal)
        self.codec = codec.reading_from(self.files)
        self._indexes: defaultdict[str, _Index] = defaultdict(_Index)
        self._cache: OrderedDict[str, Value | Parts] = OrderedDict()

    def stage(self, ref: ContextRef, value: Value | Spooled, step: str) -> list[Record]:
        """The records that write an entry, for the caller to commit with others."""
        if isinstance(value, Spooled):
            return _outline_records(ref, value.outline, step)
        return _records(ref, value, step) + self.files.records(value.described_files)

    async def put_pages(self, value: Spooled) -> None:
        """Must come before the commit of its entry."""
        for start in range(0, len(value.files), _FILES_A_COMMIT):
            await self.journal.commit(
                *self.files.records(value.files[start : start + _FILES_A_COMMIT])
            )
        records, size = [], 0
        for digest, body in zip(value.outline.digests, value.bodies(), strict=True):
            records.append(_blob(digest, body))
            if (size := size + len(body)) > _BYTES_A_COMMIT:
                await self.journal.commit(*records)
                records, size = [], 0
        await self.journal.commit(*records)

    async def put(self, ref: ContextRef, value: Value, step: str) -> ContextRef:
        """Writes an entry whose address no other step uses."""
        await self.journal.commit(*self.stage(ref, value, step))
        return ref

    async def gather(
        self,
        ref: ContextRef,
        is_dict: bool,
        batches: AsyncIterable[tuple[Sequence[Value], Sequence[ContextRef | Value]]],
        step: str,
        *also: Record,
    ) -> ContextRef:
        """Writes a list or a dict, given a few of its keys and its parts at a time."""
        pager = Pager(is_dict)

        def pages() -> list[Record]:
            return [_blob(digest, body.decode()) for digest, body in pager.take()]

        async for keys, parts in batches:
            for key, (part, size) in zip(keys, await self._to_gather(parts), strict=True):
                pager.add(part, key if is_dict else None, size)
                pager.is_large |= part.shape == _REFERENCE  # only a page may hold one
            if records := pages():
                await self.journal.commit(*records)
        pager.close_page()
        if pager.is_large:
            await self.journal.commit(*pages(), *_outline_records(ref, pager.outline, step), *also)
        else:
            await self.journal.commit(*_records(ref, whole := pager.whole(), step), *also)
            self.remember(ref, whole)
        return ref

    async def write(
        self,
        namespace: str,
        key: str,
        value: Value,
        step: str,
        *,
        expect: int | None = None,
        append: bool = False,
    ) -> ContextRef:
        """Writes the key's next version. A step that is replayed gets its first answer again."""
        index = self._indexes[namespace]
        async with index.writing:
            while True:
                await self._catch_up(namespace)
                if step in index.by_step:
                    return index.by_step[step].ref
                earlier = index.versions.get(key, [])
                if expect is not None and expect != len(earlier):
                    raise BoardError(
                        f"Write conflict: {namespace}/{key} is at version {len(earlier)}, "
                        f"not {expect}. Read it again, or use append."
                    )
                if append and earlier and not earlier[-1].appended:
                    raise BoardError(
                        f"{namespace}/{key} was written whole, so cannot be appended to."
                    )
                ref = ContextRef(namespace=namespace, key=key, version=len(earlier) + 1)
                records = _records(ref, value, step, appended=append)
                records += self.files.records(value.described_files)
                if await self.journal.first(*records) is None:
                    return ref

    async def read(self, ref: ContextRef) -> Value:
        value = await self.open(ref)
        return await value.whole() if isinstance(value, Parts) else value

    async def open(self, ref: ContextRef) -> Value | Parts:
        """Like `read`, but a value that is in pages stays in the store."""
        address = ref.entry
        if address not in self._cache:
            if ref.path:  # many tasks want parts of one large entry, so only one fetches it
                async with self._indexes[ref.namespace].loading[address]:
                    if address not in self._cache:
                        await self._load(ref)
            else:
                return await self._load(ref)
        self._cache.move_to_end(address)
        if isinstance(value := self._cache[address], Parts):
            return await value.at(ref.path) if ref.path else value
        return value.at(ref.path)

    async def parts(self, ref: ContextRef) -> Parts:
        """Of a list or a dict, however it is stored."""
        value = await self.open(ref)
        return value if isinstance(value, Parts) else Parts.of(value)

    async def read_many(self, refs: list[ContextRef]) -> list[Value]:
        return await self._read_entries(refs, await self.find(refs))

    async def find(self, refs: list[ContextRef]) -> list[Entry | None]:
        ids = [f"board/{ref.entry}" for ref in refs]
        bodies = await self.journal.store.get(self.journal.space, ids)
        return [None if body is None else parse(Entry, body) for body in bodies]

    async def latest(self, ref: ContextRef) -> ContextRef | None:
        """For a result, which has a version for each retry that redid it."""
        found = None
        while await self.has(ref):
            found, ref = ref, ref.model_copy(update={"version": ref.version + 1})
        return found

    async def has(self, ref: ContextRef) -> bool:
        return (await self.find([ref]))[0] is not None

    async def versions(self, namespace: str) -> dict[str, list[Entry]]:
        """Every version of every key in a namespace."""
        await self._catch_up(namespace)
        return self._indexes[namespace].versions

    async def namespaces(self) -> list[str]:
        topics = await self.journal.store.topics(self.journal.space)
        return [topic.removeprefix("board/") for topic in topics if topic.startswith("board/")]

    def remember(self, ref: ContextRef, value: Value | Parts) -> None:
        self._cache[ref.entry] = value
        if len(self._cache) > CACHED_ENTRIES:
            self._cache.popitem(last=False)

    async def _read_entries(
        self, refs: Sequence[ContextRef], entries: Sequence[Entry | None]
    ) -> list[Value]:
        values: list[Value] = []
        pairs = list(zip(refs, entries, strict=True))
        for start in range(0, len(pairs), _BLOBS_AT_ONCE):
            some = pairs[start : start + _BLOBS_AT_ONCE]
            # A part of an entry goes through the cache, since its other parts are often wanted too.
            digests = [e.digest for r, e in some if e and e.digest and e.is_whole and not r.path]
            ids = [f"{BLOBS}/{digest}" for digest in digests]
            bodies = await self.journal.store.get(self.journal.space, ids) if ids else []
            blobs = dict(zip(digests, bodies, strict=True))
            for ref, entry in some:
                body = entry and entry.is_whole and (entry.inline or blobs.get(entry.digest or ""))
                values.append(Value.load(body).at(ref.path) if body else await self.read(ref))
        return values

    async def _to_gather(
        self, parts: Sequence[ContextRef | Value]
    ) -> list[tuple[Value, int | None]]:
        """Each part's value, or a reference to a large one and its size."""
        refs = [each for each in parts if isinstance(each, ContextRef)]
        entries = await self.find(refs)
        large = {
            ref: entry.size
            for ref, entry in zip(refs, entries, strict=True)
            if entry and entry.size > COPIED_BYTES and not ref.path
        }
        small = [n for n, ref in enumerate(refs) if not (large and ref in large)]
        copies = iter(
            await self._read_entries([refs[n] for n in small], [entries[n] for n in small])
        )
        gathered: list[tuple[Value, int | None]] = []
        for part in parts:
            if isinstance(part, Value):
                gathered.append((part, None))
            elif large and part in large:
                gathered.append((Value(part.model_dump(), _REFERENCE), large[part]))
            else:
                gathered.append((next(copies), None))
        return gathered

    async def _load(self, ref: ContextRef) -> Value | Parts:
        (entry,) = await self.find([ref])
        if entry is None:
            raise BoardError(f"The blackboard has no entry {ref.entry}.")
        value: Value | Parts
        if entry.appended:
            earlier = (await self.versions(ref.namespace))[ref.key][: ref.version]
            value = list_of([await self._content(each) for each in earlier])
        elif entry.paged:
            outline = Outline(**(await self._content(entry)).data)
            value = Parts(outline, partial(self._page, entry.ref, outline))
        else:
            value = await self._content(entry)
        self.remember(ref, value)
        return value

    async def _page(self, ref: ContextRef, outline: Outline, number: int) -> Value:
        page = await self._blob(ref, outline.digests[number])
        if not (page.shape and _REFERENCE in page.shape[1]):
            return page
        refs = [ContextRef(**each.data) for each in page.parts if each.shape == _REFERENCE]
        found = iter(await self.read_many(refs))
        return page.with_parts([next(found) if p.shape == _REFERENCE else p for p in page.parts])

    async def _content(self, entry: Entry) -> Value:
        if entry.inline is not None:
            return Value.load(entry.inline)
        return await self._blob(entry.ref, entry.digest)

    async def _blob(self, ref: ContextRef, digest: str | None) -> Value:
        (body,) = await self.journal.store.get(self.journal.space, [f"{BLOBS}/{digest}"])
        if body is None:
            raise BoardError(f"The store has lost the content of {ref}.")
        return Value.load(body)

    async def _catch_up(self, namespace: str) -> None:
        index, journal = self._indexes[namespace], self.journal
        page = await journal.store.scan(journal.space, f"board/{namespace}", after=index.cursor)
        for body in page.bodies:
            entry = parse(Entry, body)
            versions = index.versions.setdefault(entry.key, [])
            if entry.version > len(versions):  # two readers can fetch the same page
                versions.append(entry)
                index.by_step[entry.step] = entry
        index.cursor = max(index.cursor, page.cursor)


def _records(ref: ContextRef, value: Value, step: str, **changes: Any) -> list[Record]:
    content = value.dump()
    size = len(content)
    digest = hashlib.sha256(content).hexdigest() if size > INLINE_BYTES else None
    inline = None if digest else content.decode()
    entry = Entry(ref.namespace, ref.key, ref.version, step, time.time(), size, inline, digest)
    entry = replace(entry, **changes) if changes else entry
    records = [entries_of(ref.namespace).record(f"{ref.key}@{ref.version}", entry)]
    if digest:
        records.append(_blob(digest, content.decode()))
    return records


def _outline_records(ref: ContextRef, outline: Outline, step: str) -> list[Record]:
    return _records(ref, Value(asdict(outline)), step, size=outline.size, paged=True)


def _blob(digest: str, content: str) -> Record:
    return Record(BLOBS, f"{BLOBS}/{digest}", content)
