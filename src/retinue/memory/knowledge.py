"""A knowledge base, and the requests that can be made of one."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from retinue.memory.entities import require_entity
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError, clip
from retinue.util.checks import require, require_amount, require_count
from retinue.util.defaults import DefaultFloat
from retinue.util.urls import require_http_url

if TYPE_CHECKING:
    from retinue.coordinator.runtime import Runtime
    from retinue.cost.budget import Budget

Scalar: TypeAlias = str | int | float | bool
Where: TypeAlias = Mapping[str, Scalar | Sequence[Scalar]]

MINILM = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
THRESHOLD = DefaultFloat(0.36)
MAX_QUERY_BYTES = 2000
MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_SOURCE = 1024
MAX_ENTITIES = 100

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Passage:
    """Passage(text, source, similarity, added, metadata) is a search result from a document."""

    text: str
    source: str
    """The key under which its document was added."""
    similarity: float
    """The cosine between the passage and the query."""
    added: datetime
    metadata: dict[str, Scalar]


@dataclass(frozen=True)
class Knowledge:
    """Documents in Chroma, found by meaning and by keywords."""

    name: str
    _: KW_ONLY
    location: str | os.PathLike[str] | None = None
    """A folder, or the URL of a Chroma server. By default, a folder inside the store's."""
    embedder: Model | str = MINILM
    """A Hugging Face name or a folder, to run here. A `Model` is called under the budget."""
    threshold: float = THRESHOLD
    """The least similarity that counts as relevant. It depends on the embedder.

    One that you give holds for every result. The default lets a match by keywords pass.
    """
    results: int = 4
    """The most passages that a search returns."""
    where: Where = field(default_factory=dict, hash=False)
    """Metadata that every result must have. A list stands for any of its values."""
    half_life: float = 180 * 86400
    """Seconds in which a passage loses half of its bonus for being recent."""
    reranker: Callable[[str, list[str]], Iterable[float]] | None = None
    """Scores the relevant texts for a query, and so decides their order."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ConfigError(
                "A knowledge base is named by 1 to 64 ASCII letters, digits, dashes or "
                f"underscores, not {clip(repr(self.name), 80)}."
            )
        if self.location is not None:
            object.__setattr__(self, "location", _location(self.location))
        object.__setattr__(self, "embedder", _embedder(self.embedder))
        object.__setattr__(self, "where", _fields("where", self.where, lists=True))
        require_amount("Knowledge.threshold", self.threshold)
        require(self.threshold <= 1, "Knowledge.threshold", "at most 1", self.threshold)
        require_count("Knowledge.results", self.results)
        require_amount("Knowledge.half_life", self.half_life, zero=False)
        if not (self.reranker is None or callable(self.reranker)):
            raise ConfigError("Knowledge.reranker must be a function of (query, texts).")

    def add(
        self,
        documents: Mapping[str, str],
        *,
        metadata: Mapping[str, Scalar] | None = None,
        user: str | None = None,
        budget: Budget | None = None,
        runtime: Runtime | None = None,
    ) -> int:
        """Stores each text in place of what its source had, and counts the new passages.

        With a `user`, nobody else can find them.
        """
        from retinue.coordinator.runtime import choose_runtime, driver_of

        added: int = driver_of(choose_runtime(runtime)).consult(
            self, Add.of(documents, metadata), user, budget
        )
        return added

    def search(
        self,
        query: str,
        *,
        where: Where | None = None,
        about: Sequence[str] | None = None,
        user: str | None = None,
        budget: Budget | None = None,
        runtime: Runtime | None = None,
    ) -> list[Passage]:
        """The relevant passages, best first, among those that are shared or are the `user`'s.

        `about` lists entities, such as "order:12345", and keeps only the passages about them.
        """
        from retinue.coordinator.runtime import choose_runtime, driver_of

        found: list[Passage] = driver_of(choose_runtime(runtime)).consult(
            self, search_for(query, where, about), user, budget
        )
        return found


class Search(NamedTuple):
    query: str
    where: Where

    @classmethod
    def of(cls, query: str, where: Where | None = None) -> Search:
        if not isinstance(query, str):
            raise ConfigError(f"A query is text, not a {type(query).__name__}.")
        return cls(clip(query, MAX_QUERY_BYTES), _fields("where", where or {}, lists=True))


class SearchAbout(NamedTuple):
    """Not a field of `Search`, whose JSON is in stored step ids."""

    search: Search
    entities: tuple[str, ...]


def search_for(
    query: str, where: Where | None, about: Sequence[str] | None
) -> Search | SearchAbout:
    search = Search.of(query, where)
    if about is None:
        return search
    if not isinstance(about, list | tuple) or len(about) > MAX_ENTITIES:
        raise ConfigError(
            f'about= is a list of up to {MAX_ENTITIES} entities, such as ["order:12345"].'
        )
    return SearchAbout(search, tuple(map(require_entity, about)))


class Add(NamedTuple):
    documents: Mapping[str, str]
    metadata: Where

    @classmethod
    def of(cls, documents: Mapping[str, str], metadata: Where | None = None) -> Add:
        if not isinstance(documents, Mapping):
            raise ConfigError('Documents map each source to its text, as in {"faq.md": text}.')
        for source, text in documents.items():
            if not (isinstance(source, str) and 0 < len(source) <= MAX_SOURCE):
                raise ConfigError(
                    f"A source is 1 to {MAX_SOURCE} characters, not {clip(repr(source), 80)}."
                )
            if not isinstance(text, str):
                raise ConfigError(f"{source} must be text, not a {type(text).__name__}.")
            if _size(source, source) + _size(source, text) > MAX_DOCUMENT_BYTES:
                raise ConfigError(f"{source} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB.")
        return cls(dict(documents), _fields("metadata", metadata or {}, lists=False))


KnowledgeRequest: TypeAlias = Search | SearchAbout | Add


def is_server(location: str) -> bool:
    return "://" in location


def _location(given: object) -> str:
    if not (isinstance(given, str | os.PathLike) and (location := os.fspath(given))):
        raise ConfigError(f"Knowledge.location is a folder or a URL, not {given!r}.")
    if not is_server(location):
        return os.path.realpath(os.path.expanduser(location))
    require_http_url("Knowledge.location", location)
    if "@" in urlsplit(location).netloc or urlsplit(location).query:
        raise ConfigError("Knowledge.location is stored, so it cannot hold a password or a query.")
    return str(location.rstrip("/"))


def local_embedder_name(given: object) -> str | None:
    """A folder's full path or a Hugging Face name, or None if it is neither."""
    if isinstance(given, str | os.PathLike) and os.path.isdir(given):
        return str(os.path.realpath(given))
    if isinstance(given, str) and ":" not in given and "/" in given:
        return given
    return None


def _embedder(given: object) -> Model | str:
    if name := local_embedder_name(given):
        return name
    if not (isinstance(given, Model) or (isinstance(given, str) and ":" in given)):
        raise ConfigError(
            f"Knowledge.embedder is a Hugging Face name, a folder or a Model, not {given!r}."
        )
    if (model := Model.of(given)).fallback:
        raise ConfigError("An embedder cannot have a fallback: their vectors would not compare.")
    if isinstance(given, Model) and given.batch:
        raise ConfigError("An embedder cannot have batch=True: a search cannot wait for a day.")
    return model


def _fields(label: str, fields: object, *, lists: bool) -> Where:
    if not isinstance(fields, Mapping):
        raise ConfigError(f"{label}= maps names to values, and is not a {type(fields).__name__}.")
    for name, value in fields.items():
        values = value if lists and isinstance(value, list | tuple) else [value]
        if not (isinstance(name, str) and values and all(map(_is_scalar, values))):
            raise ConfigError(
                f"{label}= maps names to text, numbers or booleans, "
                f"not {clip(repr(name), 80)} to {clip(repr(value), 80)}."
            )
        _size(name, "".join([name, *map(str, values)]))
    return dict(fields)


def _is_scalar(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) < 2**63  # Chroma would make a float of a larger one
    return isinstance(value, str) or (isinstance(value, float) and math.isfinite(value))


def _size(source: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"{source!r} is not valid Unicode.") from None
