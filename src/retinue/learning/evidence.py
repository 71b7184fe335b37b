"""The stored evidence of each tenant. It holds names, digests and numbers, and no content."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from retinue.protocol.errors import ConfigError
from retinue.store.base import Commit, Record, Store
from retinue.store.journal import Topic
from retinue.util.hashing import digest

MAX_TRIALS = 1000
"""Of one subject. The oldest go first."""
NO_TENANT = ""

Kind = Literal["template", "tool", "passage", "plan", "route", "confidence"]

_SPACE = "learned"
_TENANTS = Topic("tenants", str)
_FROZEN = Topic("frozen", str)
_EVERYONE = "everyone"
_TRIM_AT = MAX_TRIALS + 100


class Subject(NamedTuple):
    """What is learned about, such as the alternatives of one tool."""

    kind: Kind
    name: str

    @property
    def topic(self) -> Topic[Trial]:
        return Topic(f"{self.kind}/{self.name}", Trial)


@dataclass(frozen=True)
class Trial:
    """How one option fared in one run."""

    run: str
    """A digest. A run counts once, so its later trial of an option replaces the earlier."""
    option: str
    outcome: float
    """From 0, bad, to 1, good."""
    confidence: float | None = None
    """What the model gave for its answer, before any calibration."""
    at: float = 0
    """When the run started. Scores that come late and together must not look like a trend."""

    @property
    def key(self) -> str:
        return digest(self.run, self.option)


def tenant_of(caller: Any) -> str:
    tenant = caller.get("tenant") if isinstance(caller, dict) else None
    return NO_TENANT if tenant is None else str(tenant)


class Evidence:
    """One tenant's."""

    def __init__(self, store: Store, tenant: str) -> None:
        self.store = store
        self.tenant = tenant
        self.space = f"{_SPACE}/{digest(tenant)}"

    async def is_frozen(self) -> bool:
        ids = [_FROZEN.id(_EVERYONE), _FROZEN.id(digest(self.tenant))]
        return any(await self.store.get(_SPACE, ids))

    async def trials(self, subject: Subject) -> list[Trial]:
        """Oldest first."""
        return (await self._all(subject))[-MAX_TRIALS:]

    async def _all(self, subject: Subject) -> list[Trial]:
        return sorted(await subject.topic.all(self.store, self.space), key=lambda each: each.at)

    async def add(self, subject: Subject, trials: Sequence[Trial]) -> None:
        store, topic = self.store, subject.topic
        records = [topic.record(each.key, each) for each in trials]
        if not await self.write(records):
            return
        if len((await store.scan(self.space, topic.name, last=_TRIM_AT)).bodies) == _TRIM_AT:
            oldest = (await self._all(subject))[:-MAX_TRIALS]
            await store.remove(self.space, topic.name, [topic.id(each.key) for each in oldest])

    async def write(self, records: Sequence[Record]) -> bool:
        """Replaces any records of the same ids, which share a topic. False if it is frozen."""
        if await self.is_frozen():
            return False
        await self.store.commit(Commit(_SPACE, [_TENANTS.record(digest(self.tenant), self.tenant)]))
        await self.store.remove(self.space, records[0].topic, [each.id for each in records])
        await self.store.commit(Commit(self.space, records))
        return True


async def list_tenants(store: Store) -> list[str]:
    return sorted(await _TENANTS.all(store, _SPACE))


async def set_frozen(store: Store, is_frozen: bool, tenant: str | None) -> None:
    """None stands for every tenant, those still to come included."""
    key = _EVERYONE if tenant is None else digest(tenant)
    if is_frozen:
        await store.commit(Commit(_SPACE, [_FROZEN.record(key, key)]))
        return
    frozen = await _FROZEN.all(store, _SPACE)
    if tenant is not None and _EVERYONE in frozen:
        raise ConfigError("Learning is frozen for every tenant, so it cannot go on for only one.")
    ids = [_FROZEN.id(each) for each in frozen if tenant is None or each == key]
    await store.remove(_SPACE, _FROZEN.name, ids)


async def reset(store: Store, tenant: str | None) -> list[str]:
    """Gives the tenants whose evidence was deleted."""
    tenants = [each for each in await list_tenants(store) if tenant in (None, each)]
    for each in tenants:
        await store.drop(Evidence(store, each).space)
        await store.remove(_SPACE, _TENANTS.name, [_TENANTS.id(digest(each))])
    return tenants
