"""The little that pruning needs to know of the funnel's logs. `monitoring` writes the records."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from retinue.journal.topics import INDEX
from retinue.protocol.errors import StoreError
from retinue.store.base import Store
from retinue.store.journal import Topic
from retinue.util.hashing import digest

TURN_LOG = "funnel/"
"""How the name of such a topic begins. It is in the space of a user's memory."""


@dataclass(frozen=True)
class _Entry:
    number: int
    run: str
    """A digest of its id."""


async def sweep_turn_logs(store: Store) -> None:
    """A log goes whole, since the counters would misjudge a conversation from a part of it."""
    logs = []
    for space in await store.spaces("user/"):
        for name in await store.topics(space):
            if name.startswith(TURN_LOG):
                with suppress(StoreError):  # a damaged log must not stop the pruning
                    log = Topic(name, _Entry)
                    logs.append((space, log, await log.all(store, space)))
    # Read last, so that it has the run of every entry above.
    left = {digest(each.id) for each in await INDEX.all(store, INDEX.name)} if logs else set()
    for space, log, entries in logs:
        if left.isdisjoint(each.run for each in entries):
            await store.remove(space, log.name, [log.id(each.number) for each in entries])
