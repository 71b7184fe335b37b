"""What is known for certain about a user."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from retinue.blackboard.values import Codec
from retinue.memory.scope import Scope
from retinue.protocol.errors import BoardError, ConfigError
from retinue.store.base import Store
from retinue.store.journal import Topic
from retinue.util.checks import require_amount, require_name

T = TypeVar("T")

MAX_VALUE_BYTES = 1000
MAX_SOURCE = 200
MAX_LIFETIME = 100 * 365 * 86400


@dataclass(frozen=True)
class Fact:
    """Fact(key, value, source, at, expires) is a value that code has confirmed about a user."""

    key: str
    value: Any
    source: str
    """Who or what confirmed it."""
    at: datetime
    expires: datetime | None

    @classmethod
    def of(cls, key: str, value: Any, source: str, lifetime: float | None) -> Fact:
        """Makes a fact dated now. It expires after `lifetime` seconds, unless that is None."""
        require_name("A fact's key", key)
        require_source("A fact's", source)
        try:
            encoded = Codec().encode(value)
            is_fit = encoded.shape is None and len(encoded.dump()) <= MAX_VALUE_BYTES
        except BoardError:
            is_fit = False
        if not is_fit:
            raise ConfigError(f"The fact {key} must be plain JSON of {MAX_VALUE_BYTES:,} bytes.")
        now = datetime.now(UTC)
        return cls(key, encoded.data, source, now, expiry("A fact's", now, lifetime))


def require_source(whose: str, source: object) -> None:
    if not (isinstance(source, str) and source.strip() and len(source) <= MAX_SOURCE):
        raise ConfigError(f"{whose} source says what confirmed it, in {MAX_SOURCE} characters.")
    if re.search("[\ud800-\udfff]", source):
        raise ConfigError(f"{whose} source is not valid Unicode.")


def expiry(whose: str, now: datetime, lifetime: float | None) -> datetime | None:
    if lifetime is None:
        return None
    require_amount(f"{whose} lifetime", lifetime, zero=False)
    return now + timedelta(seconds=min(float(lifetime), MAX_LIFETIME))


def in_force(
    entries: list[T],
    now: datetime,
    key: Callable[[T], str],
    expires: Callable[[T], datetime | None],
) -> list[T]:
    """The newest under each key, unless it has expired."""
    newest = {key(entry): entry for entry in entries}
    return [e for e in entries if e is newest[key(e)] and not ((end := expires(e)) and end <= now)]


@dataclass(frozen=True)
class _StoredFact:
    id: str
    fact: Fact


_FACTS = Topic("facts", _StoredFact)


async def read_facts(store: Store, space: str) -> list[Fact]:
    """The newest fact under each key, unless it has expired. The oldest comes first."""
    return [entry.fact for entry in _current(await _FACTS.all(store, space))]


async def write_fact(store: Store, scope: Scope, fact: Fact) -> None:
    id = secrets.token_hex(8)
    await scope.write(store, _FACTS.record(id, _StoredFact(id, fact)))
    await sweep_facts(store, scope.space)


async def sweep_facts(store: Store, space: str, also: str | None = None) -> None:
    """Deletes the facts that were replaced or have expired, and any with the key `also`."""
    entries = await _FACTS.all(store, space)
    kept = {entry.id for entry in _current(entries) if entry.fact.key != also}
    if ids := [_FACTS.id(entry.id) for entry in entries if entry.id not in kept]:
        await store.remove(space, _FACTS.name, ids)


def _current(entries: list[_StoredFact]) -> list[_StoredFact]:
    return in_force(entries, datetime.now(UTC), lambda e: e.fact.key, lambda e: e.fact.expires)
