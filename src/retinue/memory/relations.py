"""How the things that concern a user are connected, as records in the user's space."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from retinue.memory.entities import identity, require_entity
from retinue.memory.facts import expiry, in_force, require_source
from retinue.memory.scope import Scope
from retinue.protocol.errors import ConfigError
from retinue.store.base import Store
from retinue.store.journal import Topic
from retinue.util.checks import require_name
from retinue.util.hashing import digest

MAX_RELATIONS = 5000
"""For each user. Every read goes through them all."""


@dataclass(frozen=True)
class Relation:
    """Relation(subject, predicate, object, source, at, expires) links two entities of a user."""

    subject: str
    """An entity, such as "customer:c1"."""
    predicate: str
    """What the subject has to do with the object, such as "bought"."""
    object: str
    """An entity, such as "order:12345"."""
    source: str
    """Who or what confirmed it."""
    at: datetime
    expires: datetime | None


def new_relation(
    subject: str, predicate: str, object: str, source: str, lifetime: float | None
) -> Relation:
    key_of(subject, predicate, object)
    require_source("A relation's", source)
    now = datetime.now(UTC)
    return Relation(subject, predicate, object, source, now, expiry("A relation's", now, lifetime))


def key_of(subject: str, predicate: str, object: str) -> str:
    """A relation replaces any that has the same key."""
    require_name("A relation's predicate", predicate)
    return digest(*map(identity, (require_entity(subject), predicate, require_entity(object))))


def ends(relation: Relation) -> tuple[str, str]:
    return identity(relation.subject), identity(relation.object)


@dataclass(frozen=True)
class _StoredRelation:
    id: str
    key: str
    relation: Relation


_RELATIONS = Topic("relations", _StoredRelation, is_frequent=True)


async def read_relations(store: Store, space: str) -> list[Relation]:
    """The newest relation under each key, unless it has expired. The newest comes first."""
    return [entry.relation for entry in _current(await _RELATIONS.all(store, space))][::-1]


async def write_relation(store: Store, scope: Scope, relation: Relation) -> None:
    """It is counted after it is written, so that writers who race agree on who came too late."""
    key = key_of(relation.subject, relation.predicate, relation.object)
    own = _StoredRelation(secrets.token_hex(8), key, relation)
    record = _RELATIONS.record(own.id, own)
    await scope.write(store, record)
    bodies = (await store.scan(scope.space, _RELATIONS.name)).bodies
    if record.body not in bodies:  # another writer has replaced or removed it already
        return
    earlier = bodies[: bodies.index(record.body)]
    if len(earlier) >= MAX_RELATIONS:
        await sweep_relations(store, scope.space)
        others = [e for e in _current([*map(_RELATIONS.parse, earlier)]) if e.key != key]
        if len(others) >= MAX_RELATIONS:
            await _remove(store, scope.space, [own])
            raise ConfigError(
                f"A user can have {MAX_RELATIONS:,} relations. Remove some, or let them expire."
            )
    await _remove(store, scope.space, _with_key(earlier, key))


async def remove_relation(store: Store, space: str, key: str) -> None:
    await _remove(store, space, _with_key((await store.scan(space, _RELATIONS.name)).bodies, key))


async def sweep_relations(store: Store, space: str) -> None:
    """Deletes the relations that were replaced or have expired."""
    entries = await _RELATIONS.all(store, space)
    kept = {entry.id for entry in _current(entries)}
    await _remove(store, space, [entry for entry in entries if entry.id not in kept])


def _with_key(bodies: Sequence[str], key: str) -> list[_StoredRelation]:
    """Parses only the likely records, which keeps a write quick."""
    likely = (_RELATIONS.parse(body) for body in bodies if key in body)
    return [entry for entry in likely if entry.key == key]


async def _remove(store: Store, space: str, entries: Sequence[_StoredRelation]) -> None:
    if entries:
        await store.remove(space, _RELATIONS.name, [_RELATIONS.id(each.id) for each in entries])


def _current(entries: list[_StoredRelation]) -> list[_StoredRelation]:
    return in_force(entries, datetime.now(UTC), lambda e: e.key, lambda e: e.relation.expires)
