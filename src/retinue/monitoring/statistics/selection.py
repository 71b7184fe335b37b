"""Chooses the stored runs that figures rest on, and reads their metrics."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, islice

from retinue.journal.feedback import Feedback, read_feedback
from retinue.journal.reader import RunReader
from retinue.journal.records import RunIndexEntry
from retinue.journal.topics import INDEX, OWNERS, START
from retinue.learning.evidence import tenant_of
from retinue.monitoring.access import Access
from retinue.monitoring.run_metrics import RunMetrics, metrics_of
from retinue.protocol.errors import StoreError
from retinue.protocol.status import Status
from retinue.store.base import Store
from retinue.store.journal import Journal

logger = logging.getLogger("retinue")

LOOK_BACK = 50
"""To find one team's last N runs, at most so many times N of the store's are looked at."""
_BATCH_SIZE = 16


class RunSelector:
    """Caches the metrics of up to `memory` runs, so that each check reads only what is new."""

    def __init__(self, memory: int = 0) -> None:
        self._memory = memory
        self._known: dict[RunIndexEntry, RunMetrics] = {}

    def latest(
        self,
        access: Access,
        last: int,
        team: str | None = None,
        within: float | None = None,
        tenant: str | None = None,
    ) -> list[RunMetrics]:
        """Runs that have ended, but for dry runs, oldest first."""
        since = 0 if within is None else time.time() - within
        listed = (each for each in _newest_first(access, last) if team in (None, each.team))
        runs: list[RunMetrics] = []
        while batch := list(islice(listed, last - len(runs))):
            recent = [each for each in batch if each.at >= since]
            own = recent if tenant is None else access(partial(_of, runs=recent, tenant=tenant))
            runs += (run for run in self._metrics_of(access, own) if not run.is_dry_run)
            if not recent:
                break
        return sorted(runs, key=lambda run: run.at)

    def named(self, access: Access, run_ids: Sequence[str]) -> list[RunMetrics]:
        ids = [INDEX.id(id) for id in dict.fromkeys(run_ids)]
        bodies = access(lambda store: store.get(INDEX.name, ids))
        listed = [INDEX.parse(body) for body in bodies if body]
        return sorted(self._metrics_of(access, listed), key=lambda run: run.at)

    def _metrics_of(self, access: Access, listed: Sequence[RunIndexEntry]) -> list[RunMetrics]:
        known = {each: run for each in listed if (run := self._known.get(each))}
        if unfinished := {k: run for k, run in known.items() if run.status != Status.COMPLETED}:
            for each in access(partial(_resumed, runs=unfinished)):
                del known[each]
        new = [each for each in listed if each not in known]
        for start in range(0, len(new), _BATCH_SIZE):
            batch = new[start : start + _BATCH_SIZE]
            for each, reader in zip(batch, access(partial(_read, runs=batch)), strict=True):
                try:
                    if reader and (run := metrics_of(reader)):
                        known[each] = run
                except StoreError as damage:
                    logger.warning("Run %s is left out of the figures. %s", each.id, damage)
        kept = [*(item for item in self._known.items() if item[0] not in known), *known.items()]
        self._known = dict(kept[max(len(kept) - self._memory, 0) :])
        return list(known.values())


def feedback_for(access: Access, runs: Sequence[RunMetrics]) -> dict[str, list[Feedback]]:
    async def read(store: Store) -> list[list[Feedback]]:
        return await asyncio.gather(*(read_feedback(store, run.id) for run in runs))

    return {run.id: given for run, given in zip(runs, access(read), strict=True)}


def _newest_first(access: Access, last: int) -> Iterator[RunIndexEntry]:
    seen: set[str] = set()
    for size in (min(last * times, 2**31) for times in (2, 10, LOOK_BACK)):
        bodies = access(partial(index_of, size=size))
        yield from (INDEX.parse(body) for body in reversed(bodies) if body not in seen)
        if len(bodies) < size:
            return
        seen.update(bodies)


async def index_of(store: Store, size: int) -> list[str]:
    return (await store.scan(INDEX.name, INDEX.name, last=size)).bodies


async def _of(store: Store, runs: Sequence[RunIndexEntry], tenant: str) -> list[RunIndexEntry]:
    """Reads no more than the start of another tenant's run."""

    async def is_own(run: RunIndexEntry) -> bool:
        (body,) = await store.get(Journal(store, run.id).space, [START.id("start")])
        try:
            return body is not None and tenant_of(START.parse(body).caller) == tenant
        except StoreError:  # reading the rest of it reports the damage
            return True

    return list(compress(runs, await asyncio.gather(*map(is_own, runs))))


async def _read(store: Store, runs: Sequence[RunIndexEntry]) -> list[RunReader | None]:
    return await asyncio.gather(*(RunReader.load(store, each.id) for each in runs))


async def _resumed(store: Store, runs: dict[RunIndexEntry, RunMetrics]) -> list[RunIndexEntry]:
    later = (Journal(store, run.id).get(OWNERS, run.epoch + 1) for run in runs.values())
    return list(compress(runs, await asyncio.gather(*later)))
