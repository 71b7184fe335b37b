"""The only client of a Chroma folder, or a client of a Chroma server. Every call blocks."""

from __future__ import annotations

import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from retinue.memory.entities import identity, split
from retinue.memory.keywords import MAX_FETCHED, Keywords, pattern_for
from retinue.memory.knowledge import Passage, Where, is_server
from retinue.memory.local_embedder import Vectors, local_embedder
from retinue.memory.mentions import Names
from retinue.protocol.errors import ConfigError, RetinueError, StoreError, clip, describe
from retinue.util.hashing import digest

BATCH = 5000
"""Chroma takes at most 5,461 records in one call."""
_FIELD = "field."
"""Keeps the user's metadata apart from ours."""


class KnowledgeView(NamedTuple):
    """A knowledge base, as one user sees it."""

    name: str
    embedder: str
    user: str | None


class Chroma:
    """What belongs to users lies in a second collection, which is never read unfiltered.

    Only `put` makes a collection, so an embedder that never worked ties no base to itself.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._lock = threading.RLock()
        self._resources = ExitStack()
        self._client: Any = None
        self._collections: dict[str, Any] = {}

    def prepare(self, view: KnowledgeView, is_local: bool) -> None:
        """Does what is slow the first time. A server may be down, so it is not asked."""
        _require_extra()
        import chromadb  # noqa: F401

        if not is_server(self._location):
            with self._reporting():
                self._collection(view, private=False)
        if is_local:
            local_embedder(view.embedder)

    def embed(self, embedder: str, texts: Sequence[str]) -> Vectors:
        with self._reporting():
            return local_embedder(embedder).embed(texts)

    def unread_script(self, embedder: str, texts: Sequence[str]) -> str | None:
        with self._reporting():
            return next(filter(None, map(local_embedder(embedder).unread_script, texts)), None)

    def ids(self, view: KnowledgeView, source: str) -> set[str]:
        with self._reporting():
            return set(_ids(self._own(view), {"document": digest(view.user, source)}))

    def put(
        self,
        view: KnowledgeView,
        source: str,
        chunks: dict[str, str],
        vectors: Vectors,
        fields: Where,
    ) -> None:
        metadata: dict[str, Any] = {_FIELD + name: value for name, value in fields.items()}
        metadata |= {"source": source, "document": digest(view.user, source), "at": time.time()}
        if view.user is not None:
            metadata["user"] = digest(view.user)
        with self._reporting():
            self._collection(view, private=False, create=True)  # it names the base's embedder
            self._own(view, create=True).upsert(
                list(chunks), vectors, [metadata] * len(chunks), list(chunks.values())
            )

    def remove(self, view: KnowledgeView, ids: Sequence[str]) -> None:
        with self._reporting():
            _delete(self._own(view), ids)

    def forget(self, view: KnowledgeView) -> None:
        with self._reporting():
            collection = self._opened(view, private=True)  # whatever its embedder is by now
            _delete(collection, _ids(collection, {"user": digest(view.user)}))

    def nearest(
        self, view: KnowledgeView, vector: Vectors, filters: Sequence[Where], count: int
    ) -> list[Passage]:
        """Chroma applies the filters before it looks for neighbours."""
        with self._reporting():
            return [
                passage
                for collection, where in self._visible(view, filters)
                for passage in _query(collection, vector, where, count)
            ]

    def matching(
        self,
        view: KnowledgeView,
        vector: Vectors,
        filters: Sequence[Where],
        count: int,
        keywords: Keywords,
    ) -> list[tuple[Passage, float]]:
        """The passages that hold the keywords, each with its score for them."""

        def fetch(patterns: list[str]) -> dict[str, str]:
            holding = _joined("$and", [{"$regex": each} for each in patterns])
            texts: dict[str, str] = {}
            for collection, where in visible:
                found = collection.get(
                    where=where, where_document=holding, limit=MAX_FETCHED, include=["documents"]
                )
                texts.update(zip(found["ids"], found["documents"], strict=True))
            return texts

        with self._reporting():
            visible = self._visible(view, filters)
            scores = keywords.search(fetch, count)
            return [
                (passage, scores[id])
                for collection, _ in (visible if scores else ())
                for id, passage in _read(collection, list(scores), vector[0]).items()
            ]

    def about(
        self,
        view: KnowledgeView,
        vector: Vectors,
        filters: Sequence[Where],
        count: int,
        keywords: Keywords,
        entities: Sequence[str],
        others: Sequence[str],
    ) -> list[tuple[Passage, float]]:
        """The best of the passages about the entities, each with its score for the keywords.

        The user's `others` are needed to tell Ann from Ann Lee.
        """
        names = Names([*others, *entities])
        passages: dict[str, Passage] = {}
        with self._reporting():
            for collection, where in self._visible(view, filters):
                ids = _ids_about(collection, where, entities, names)
                for start in range(0, len(ids), BATCH):
                    passages |= _read(collection, ids[start : start + BATCH], vector[0])
        texts = {id: each.text for id, each in passages.items()}
        scores = keywords.search(lambda _: texts, count)
        nearest = sorted(passages, key=lambda id: -passages[id].similarity)[:count]
        return [(passages[id], scores.get(id, 0)) for id in dict.fromkeys([*nearest, *scores])]

    def close(self) -> None:
        self._resources.close()

    def _visible(self, view: KnowledgeView, filters: Sequence[Where]) -> list[tuple[Any, Any]]:
        """Each collection that the user may search, with the filter to search it by."""
        conditions = [_condition(*each) for where in filters for each in where.items()]
        parts = [(self._collection(view, private=False), conditions)]
        if view.user is not None:
            parts.append((self._own(view), [*conditions, {"user": digest(view.user)}]))
        return [
            (collection, _joined("$and", each) if each else None)
            for collection, each in parts
            if collection is not None
        ]

    def _own(self, view: KnowledgeView, *, create: bool = False) -> Any:
        return self._collection(view, private=view.user is not None, create=create)

    def _collection(self, view: KnowledgeView, *, private: bool, create: bool = False) -> Any:
        collection = self._opened(view, private=private, create=create)
        if collection is None:
            return None
        if (made_with := (collection.metadata or {}).get("embedder")) != view.embedder:
            raise ConfigError(
                f"The knowledge base {view.name} was embedded with {made_with}, so it cannot be "
                f"used with {view.embedder}. Give it another name, and add its documents again."
            )
        return collection

    def _opened(self, view: KnowledgeView, *, private: bool, create: bool = False) -> Any:
        """None if nothing was ever put there."""
        name = f"{view.name}.{'users' if private else 'shared'}"
        if (collection := self._collections.get(name)) is not None:
            return collection
        with self._lock:
            self._client = self._client or self._connect()
            if create:
                self._client.get_or_create_collection(
                    name,
                    configuration={"hnsw": {"space": "cosine"}},
                    metadata={"embedder": view.embedder},
                    embedding_function=None,  # the default downloads a model of its own
                )
        from chromadb.errors import NotFoundError

        with suppress(NotFoundError):
            collection = self._client.get_collection(name, embedding_function=None)
            self._collections[name] = collection
        return collection

    def _connect(self) -> Any:
        _require_extra()
        import chromadb
        from chromadb.config import Settings
        from filelock import FileLock, Timeout

        # Without the second setting, a .env file in the working folder could redirect it.
        settings = Settings(anonymized_telemetry=False, _env_file=None)  # type: ignore[call-arg]
        if is_server(self._location):
            url = urlsplit(self._location)
            port = url.port or (443 if url.scheme == "https" else 80)
            client: Any = chromadb.HttpClient(self._location, port, settings=settings)
            for each in (client, getattr(client, "_admin_client", None)):
                # Chroma's `close` leaves their connections open.
                if session := getattr(getattr(each, "_server", None), "_session", None):
                    self._resources.callback(session.close)
        else:
            Path(self._location).mkdir(parents=True, exist_ok=True)
            lock = FileLock(Path(self._location, "owner.lock"), timeout=1, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                raise ConfigError(
                    f"Another process or Runtime has the knowledge in {self._location} open, and "
                    "embedded Chroma gives wrong answers when shared. Close the other, or run a "
                    "Chroma server and give its URL as Knowledge(location=)."
                ) from None
            with ExitStack() as held:
                held.callback(lock.release)
                client = chromadb.PersistentClient(self._location, settings)
                self._resources = held.pop_all()
        self._resources.callback(client.close)
        return client

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RetinueError:
            raise
        except Exception as error:
            self._collections.clear()  # a server may come back without them
            cause = clip(" ".join(describe(error).split()), 300)
            raise StoreError(f"Chroma at {self._location} failed: {cause}") from None


def _require_extra() -> None:
    if not all(map(find_spec, ("chromadb", "filelock", "huggingface_hub"))):
        raise ConfigError("Knowledge needs Chroma. Install it with: pip install 'retinue[memory]'")


def _ids(collection: Any, where: dict[str, Any]) -> list[str]:
    return [] if collection is None else collection.get(where=where, include=[])["ids"]


def _ids_about(collection: Any, where: Any, entities: Sequence[str], names: Names) -> list[str]:
    """The passages that name one of the entities, or have its id as metadata under its kind."""
    values = defaultdict[str, set[str | int]](set)
    for kind, id in map(split, entities):
        for name in {kind, kind.lower()}:
            values[name] |= {id, id.lower(), id.upper()}
            if re.fullmatch("0|[1-9][0-9]{0,17}", id):
                values[name].add(int(id))
    tags = [
        {_FIELD + name: {"$in": same}}
        for name, each in values.items()
        for type_ in (str, int)  # Chroma takes a list of one type
        if (same := [value for value in each if isinstance(value, type_)])
    ]
    tagged = _joined("$and", [each for each in (where, _joined("$or", tags)) if each])
    ids = _ids(collection, tagged)
    # Chroma's patterns only narrow the field. The rules that read a task have the last word.
    wanted = set(map(identity, entities))
    pattern = "(?i)" + "|".join(dict.fromkeys(pattern_for(split(each)[1]) for each in entities))
    likely = collection.get(where=where, where_document={"$regex": pattern}, include=[])["ids"]
    for start in range(0, len(likely), BATCH):
        found = collection.get(likely[start : start + BATCH], include=["documents"])
        for id, text in zip(found["ids"], found["documents"], strict=True):
            if not wanted.isdisjoint(map(identity, names.find(text).entities)):
                ids.append(id)
    return list(dict.fromkeys(ids))


def _delete(collection: Any, ids: Sequence[str]) -> None:
    for start in range(0, len(ids), BATCH):
        collection.delete(ids=list(ids[start : start + BATCH]))


def _condition(name: str, value: Any) -> dict[str, Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return _joined("$or", [{_FIELD + name: each} for each in values])


def _joined(operator: str, conditions: list[dict[str, Any]]) -> dict[str, Any]:
    return conditions[0] if len(conditions) == 1 else {operator: conditions}


def _query(collection: Any, vector: Vectors, where: Any, count: int) -> list[Passage]:
    found = collection.query(vector, n_results=count, where=where)
    rows = zip(found["documents"][0], found["metadatas"][0], found["distances"][0], strict=True)
    return [
        _passage(text, metadata, 1 - distance)
        for text, metadata, distance in rows
        if metadata  # a passage can be deleted between the search and the fetch
    ]


def _read(collection: Any, ids: list[str], vector: Vectors) -> dict[str, Passage]:
    found = collection.get(ids, include=["documents", "metadatas", "embeddings"])
    columns = (found[name] for name in ("ids", "documents", "metadatas", "embeddings"))
    return {
        id: _passage(text, metadata, _cosine(vector, embedding))
        for id, text, metadata, embedding in zip(*columns, strict=True)
        if metadata
    }


def _cosine(a: Vectors, b: Vectors) -> float:
    return float(np.dot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _passage(text: str, metadata: dict[str, Any], similarity: float) -> Passage:
    return Passage(
        text,
        metadata["source"],
        similarity,
        datetime.fromtimestamp(metadata["at"], UTC),
        {k.removeprefix(_FIELD): v for k, v in metadata.items() if k.startswith(_FIELD)},
    )
