"""The stages of a new version. They are in the store, so a restart and a replica see the same."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Literal, TypeAlias

from retinue.coordinator.runtime import Runtime
from retinue.monitoring.statistics.summary import figures_for
from retinue.protocol.errors import RetinueError
from retinue.service.config import Rollout
from retinue.service.request_state import Accepted
from retinue.store.base import Commit, Store
from retinue.store.journal import Topic
from retinue.util.hashing import digest

logger = logging.getLogger("retinue")

Stage: TypeAlias = Literal["shadow", "canary", "full", "rolled_back"]

PAUSE = 0.25
"""Between two reviews, each of which reads a whole window of runs."""


@dataclass(frozen=True)
class StageChange:
    number: int
    stage: Stage
    reason: str
    at: float | None


@dataclass(frozen=True)
class RolloutSample:
    """A run of the new version that counts for or against it."""

    run: str
    agrees: bool | None = None


class RolloutController:
    def __init__(
        self, runtime: Runtime, store: Store, space: str, lane: str, rollout: Rollout
    ) -> None:
        self.lane = lane
        self.rollout = rollout
        self.shadows: set[asyncio.Task[None]] = set()
        self._runtime = runtime
        self._store, self._space = store, space
        self._changes = Topic(f"rollout/{lane}/{rollout.version}", StageChange)
        self._needs_review = False
        self._reviewer: asyncio.Task[None] | None = None

    async def history(self) -> list[StageChange]:
        first: Stage = "shadow" if self.rollout.shadow else "canary"
        later = await self._changes.all(self._store, self._space)
        return [StageChange(0, first, "The first stage.", None), *later]

    async def current(self) -> StageChange:
        return (await self.history())[-1]

    def takes(self, change: StageChange, run_id: str, accepted: Accepted) -> bool:
        """The same user, or else conversation, always falls on the same side."""
        key = accepted.user or accepted.conversation or run_id
        bucket = int(digest(self._changes.name, accepted.tenant, key), 16) % 10_000
        is_chosen = bucket < self.rollout.percent * 100
        return change.stage == "full" or (change.stage == "canary" and is_chosen)

    def window(self, change: StageChange) -> int:
        return max(self.rollout.shadow, 1) if change.stage == "shadow" else self.rollout.canary

    async def move(self, after: StageChange, stage: Stage, reason: str) -> bool:
        """False if another move came first."""
        change = StageChange(after.number + 1, stage, reason, time.time())
        record = self._changes.record(change.number, change)
        if await self._store.commit_first(Commit(self._space, [record])):
            return False
        level = logging.WARNING if stage == "rolled_back" else logging.INFO
        logger.log(
            level, "Version %s of %s: %s. %s", self.rollout.version, self.lane, stage, reason
        )
        return True

    async def add(self, number: int, sample: RolloutSample) -> None:
        record = self._samples_of(number).record(sample.run, sample)
        await self._store.commit(Commit(self._space, [record]))
        self.review_soon()

    async def samples(self, change: StageChange) -> list[RolloutSample]:
        """The latest window of the stage's runs. Older ones are dropped."""
        topic, window = self._samples_of(change.number), self.window(change)
        samples = await topic.all(self._store, self._space)
        if old := samples[:-window]:
            await self._store.remove(self._space, topic.name, [topic.id(each.run) for each in old])
        return samples[-window:]

    def review_soon(self) -> None:
        self._needs_review = True
        if self._reviewer is None or self._reviewer.done():
            self._reviewer = asyncio.create_task(self._keep_reviewing())

    async def aclose(self) -> None:
        """A shadow is only a sample, so it is dropped. The next server reviews what was counted."""
        for task in (tasks := [*self.shadows, *filter(None, [self._reviewer])]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _samples_of(self, number: int) -> Topic[RolloutSample]:
        return Topic(self._changes.id(number), RolloutSample)

    async def _keep_reviewing(self) -> None:
        while self._needs_review:
            self._needs_review = False
            try:
                await self._review()
            except RetinueError as error:
                logger.warning("The rollout of %s could not be reviewed. %s", self.lane, error)
            await asyncio.sleep(PAUSE)

    async def _review(self) -> None:
        change = await self.current()
        if change.stage == "rolled_back" or not (samples := await self.samples(change)):
            return
        window, least = self.window(change), self.rollout.agreement
        limits, ids = self.rollout.limits(window), [each.run for each in samples]
        metrics = [each.metric for each in limits]
        measured = await asyncio.to_thread(figures_for, self._runtime, ids, metrics)
        broken = [str(b) for each in limits if (b := each.breach(measured))]
        differing = sum(sample.agrees is False for sample in samples)
        if (window - differing) / window < least:
            broken.append(
                f"{differing} of {len(samples)} answers differed, so {least:.0%} of {window} "
                "cannot agree."
            )
        if broken:
            await self.move(change, "rolled_back", " ".join(broken))
        elif len(samples) == window and change.stage != "full":
            following: Stage = "canary" if change.stage == "shadow" else "full"
            await self.move(change, following, f"{window} {change.stage} runs broke no threshold.")
