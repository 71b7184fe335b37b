"""A service's own records, which hold no content: its queue, its listings and who leads it."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from retinue.coordinator.requests import QUEUE, listing, service_space, turns
from retinue.cost.reservations.guard import forfeit
from retinue.service.request_state import PAYLOAD, Accepted, space_of
from retinue.store.base import Claim, Commit, Hold, Record, Store
from retinue.store.journal import Topic
from retinue.util.hashing import digest

LEASE = 5.0
"""How long a dead server keeps the next one from starting runs."""


@dataclass(frozen=True)
class QueueEntry:
    """Work to do on a run: its start, or a decision to pass on."""

    id: str
    run: str
    lane: str | None
    """Where it came in, and so whose queue it fills. None is the intake."""
    tenant: str
    line: str
    """Entries that share it run one at a time, in order."""

    @classmethod
    def of(cls, run: str, accepted: Accepted, lane: str | None, pending: str = "") -> QueueEntry:
        conversation = accepted.conversation
        line = digest(accepted.tenant, accepted.user, conversation) if conversation else run
        return cls(f"{run}/{pending}", run, lane, accepted.tenant, line)


_ENTRIES = Topic(QUEUE, QueueEntry)


class Queue:
    def __init__(self, store: Store, service: str) -> None:
        self.store = store
        self.space = service_space(service)
        claim = Claim(self.space, "leader", 1, 1, consumed=False)
        self._lease = Hold(f"leader/{secrets.token_hex(8)}", self.space, [claim], LEASE)
        self._parsed: dict[str, QueueEntry] = {}

    def post(self, entry: QueueEntry, accepted: Accepted, *, as_turn: bool = False) -> None:
        """Shares the transaction of the commit that follows it at once."""
        topics = {listing(entry.tenant, None), listing(entry.tenant, accepted.user)}
        if as_turn and accepted.conversation:
            topics.add(turns(entry.tenant, accepted.user, accepted.conversation))
        listed = [Record(topic, f"{topic}/{entry.run}", entry.run) for topic in topics]
        self.store.post(Commit(self.space, [_ENTRIES.record(entry.id, entry), *listed]))

    async def entries(self) -> list[QueueEntry]:
        bodies = (await self.store.scan(self.space, _ENTRIES.name)).bodies
        self._parsed = {body: self._parsed.get(body) or _ENTRIES.parse(body) for body in bodies}
        return list(self._parsed.values())

    async def remove(self, entry: QueueEntry) -> None:
        await self.store.remove(space_of(entry.run), PAYLOAD.name, [PAYLOAD.id(0)])
        await self.store.remove(self.space, _ENTRIES.name, [_ENTRIES.id(entry.id)])

    async def listed(self, tenant: str, user: str | None, limit: int = -1) -> list[str]:
        """The latest requests of a tenant, or of one of its users, newest first."""
        return (await self.store.scan(self.space, listing(tenant, user), last=limit)).bodies[::-1]

    async def turns_before(self, run_id: str, accepted: Accepted, limit: int) -> list[str]:
        """The latest requests of its conversation that were accepted before it, newest first."""
        if not accepted.conversation:
            return []
        topic, last = turns(accepted.tenant, accepted.user, accepted.conversation), 2 * limit
        while True:  # any number of later turns may be queued behind it
            ids = (await self.store.scan(self.space, topic, last=last)).bodies
            before = ids[: ids.index(run_id)] if run_id in ids else []
            if len(before) >= limit or len(ids) < last:
                return before[::-1][:limit]
            last *= 4

    async def unlist(self, tenant: str, user: str | None, run_ids: list[str]) -> None:
        topic = listing(tenant, user)
        await self.store.remove(self.space, topic, [f"{topic}/{each}" for each in run_ids])

    async def lead(self) -> bool:
        """Takes or renews the lease. Only its holder starts runs, which keeps limits exact."""
        expired = await self.store.holds(expired=True)
        await forfeit(self.store, [hold for hold in expired if hold.space == self.space])
        if await self.store.commit(Commit(self.space, holds=[self._lease])) is not None:
            return False
        await self.store.renew([self._lease.id], LEASE)
        return True

    async def resign(self) -> None:
        await forfeit(self.store, [self._lease])
