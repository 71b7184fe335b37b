"""Carries out one entry of the queue. Every step can be repeated after a crash."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from retinue.coordinator import runs
from retinue.coordinator.requests import find_request, intake_id, shadow_id
from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.stream import Handle
from retinue.cost.budget import Budget
from retinue.journal.ownership import Damaged, is_at_work
from retinue.journal.records import RunState
from retinue.monitoring.funnel.counters import count_turn
from retinue.protocol.errors import ConfigError, RetinueError, StoreError, describe
from retinue.protocol.events import Event, Token
from retinue.protocol.status import Cause, Status
from retinue.roles.team import Team
from retinue.service.config import Intake
from retinue.service.deployment import Deployment
from retinue.service.intake import DRIFT_QUESTION, HINTS, Hints
from retinue.service.jobs.queue import Queue, QueueEntry
from retinue.service.request_state import (
    UNFINISHED,
    Assigned,
    Attempt,
    Closed,
    Payload,
    RequestState,
    Routed,
    RunProgress,
    append_once,
    space_of,
)
from retinue.service.rollout import RolloutController, RolloutSample
from retinue.store.base import Store
from retinue.tools.controls import DryRun

logger = logging.getLogger("retinue")

MAX_DEATHS = 5
"""A run that takes its server down this often in a row is not tried again."""
RETRY = 1.0
TURNS_READ = 20
"""How far back a conversation is searched for its last two lanes."""
_MODELS_FAULTS = (
    Cause.PROVIDER,
    Cause.CONTEXT,
    Cause.REFUSAL,
    Cause.CUT_OFF,
    Cause.INVALID_OUTPUT,
    Cause.STEPS,
    Cause.STALL,
    Cause.REPEATED_FAILURE,
)
"""An intake that ends for any other cause may not have finished screening its request."""


class JobRunner:
    """It is also the listener of its run."""

    def __init__(
        self,
        deployment: Deployment,
        queue: Queue,
        controller: RolloutController | None,
        entry: QueueEntry,
        lane: str | None,
        on_event: Callable[[], None],
    ) -> None:
        self.entry = entry
        self.lane = lane
        self.wants_tokens = False
        self.tokens: list[tuple[float, Token]] = []
        self._deployment = deployment
        self._queue = queue
        self._driver = deployment.driver
        self._store = queue.store
        self._controller = controller
        self._on_event = on_event
        self._handle: Handle[Any] | None = None
        self._is_stopped = False
        self._served: asyncio.Future[Run[Any] | None] = asyncio.Future()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Token):
            self.tokens.append((time.time(), event))
        self._on_event()

    def stop(self) -> None:
        """Leaves the entry in the queue, for the next leader."""
        self._is_stopped = True
        if self._handle:
            self._handle.cancel(is_shutdown=True)

    async def run(self) -> str | None:
        """The lane that the entry has moved on to, if it has."""
        try:
            while not (self._is_stopped or self._driver.is_closing):
                try:
                    if (request := await self._advance()) is None:
                        await self._queue.remove(self.entry)
                        return None
                    if request.lane != self.lane:
                        return request.lane
                except StoreError as error:
                    logger.warning("Run %s will be tried again. %s", self.entry.run, error)
                    await asyncio.sleep(RETRY)
            return None
        finally:
            if not self._served.done():
                self._served.set_result(None)

    async def _advance(self) -> RequestState | None:
        """Takes one step. None once nothing is left to do."""
        try:
            request = await RequestState.load(self._store, self.entry.run)
        except Damaged as damage:
            logger.error("%s", damage)
            return None
        if request is None:
            await self._delete_if_orphaned(intake_id(self.entry.run), self.entry.run)
            return None
        if request.closed:
            await end_runs(self._store, request)
            with suppress(RetinueError):  # no run ends here, so the Monitor does not hear of it
                await asyncio.to_thread(count_turn, self._driver.with_store, request.id)
            return None
        if request.phase not in UNFINISHED:
            await self._add_sample(request)
            return None
        try:
            if request.lane == self.lane:
                await (self._serve(request) if request.lane else self._classify(request))
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise
            if not (self._is_stopped or self._driver.is_closing):
                await self._fail(describe(error))
        return request

    async def _delete_if_orphaned(self, *run_ids: str) -> None:
        """A run that began just as its request was deleted would keep the task."""
        store = self._store
        for id in run_ids:
            if await store.topics(space_of(id)) and not await find_request(store, self.entry.run):
                await runs.delete_run(store, id, stop=True)

    async def _fail(self, reason: str) -> None:
        """No metric would ever show a version whose runs cannot start, so it goes at once."""
        run_id, controller = self.entry.run, self._controller
        logger.error("Run %s could not go on. %s", run_id, reason)
        assigned = (await RunProgress.load(self._store, run_id)).latest(Assigned)
        if controller and assigned and assigned.version == controller.rollout.version:
            change = await controller.current()
            if change.stage in ("canary", "full"):
                await controller.move(change, "rolled_back", f"Run {run_id} could not go on.")
        await append_once(self._store, run_id, Closed("failed", reason))

    async def _classify(self, request: RequestState) -> None:
        intake, progress = self._deployment.service.intake, request.intake
        if not (intake and progress):
            raise ConfigError("The server no longer has an intake.")
        if progress.state is None:
            await self._begin_intake(request, intake)
            return
        if progress.phase in UNFINISHED:
            await self._run_intake(request, HINTS in progress.state.start.shared)
            return
        run = await progress.open(self._store)
        assert run
        is_done = run.status is Status.COMPLETED
        event: Routed | Closed
        if is_done and run.output["lane"]:
            event = Routed(run.output["lane"], by=run.output.get("by"))
        elif run.cause in (Cause.BLOCKED, Cause.REJECTED) or (
            intake.screen and not is_done and run.cause not in _MODELS_FAULTS
        ):
            event = Closed("failed", run.reason or "", cause=run.cause)
        elif intake.hand_over:
            event = Routed(intake.hand_over, by="hand_over")
        else:
            why = "It is not clear which lane this is for." if is_done else run.reason
            event = Closed("handed_over", f"The intake gave up. {why}")
        await append_once(self._store, request.id, event)

    async def _begin_intake(self, request: RequestState, intake: Intake) -> None:
        """No intake run is needed if the examples are sure and nothing is to be checked."""
        lane = await self._deployment.sort((await self._payload(request)).task)
        previous = await self._lane_just_entered(request) if intake.confirm_drift else None
        if lane and previous in (None, lane) and not intake.screen:
            await append_once(self._store, request.id, Routed(lane, by="examples"))
        elif lane or previous:
            given = intake.confirm_drift
            hints = Hints(lane, previous, given if isinstance(given, str) else DRIFT_QUESTION)
            await self._run_intake(request, True, shared={HINTS: asdict(hints)})
        else:
            await self._run_intake(request, False)

    async def _run_intake(self, request: RequestState, has_hints: bool, **start: Any) -> None:
        team = self._deployment.hinted_intake if has_hints else self._deployment.intake
        assert team and request.intake
        await self._start_or_resume(request, request.intake, team, **start)

    async def _lane_just_entered(self, request: RequestState) -> str | None:
        """The lane of the turn before, if the intake moved the conversation there unasked."""
        latest = None
        for id in await self._queue.turns_before(request.id, request.accepted, TURNS_READ):
            try:
                turn = await RequestState.load(self._store, id)
            except Damaged:  # it must not stop the rest of its conversation
                continue
            if not (turn and turn.lane in self._deployment.lanes) or turn.sorted_by == "hand_over":
                continue
            if latest:
                return None if turn.lane == latest else latest
            if turn.sorted_by not in ("examples", "model"):
                return None
            latest = turn.lane
        return None

    async def _serve(self, request: RequestState) -> None:
        assert request.lane
        main, controller = request.main, self._controller
        assigned = main.latest(Assigned)
        if controller and not (assigned or main.latest(Attempt)):
            if request.intake:
                await self._check_classified(request, controller.lane)
            change = await controller.current()
            if controller.takes(change, request.id, request.accepted):
                assigned = Assigned(controller.rollout.version, change.number)
                await append_once(self._store, request.id, assigned)
            elif change.stage == "shadow":
                await self._start_shadow(controller, change.number, request)
        # A piece of a card number cannot be recognised, so redaction rules tokens out.
        self.wants_tokens = request.accepted.stream and not self._deployment.redact
        team = self._deployment.team(request.lane, assigned.version if assigned else None)
        run = await self._start_or_resume(request, main, team)
        if not self._served.done():
            self._served.set_result(run)

    async def _check_classified(self, request: RequestState, lane: str) -> None:
        """A task that the lane's own team refuses too must not count against a new version."""
        team, payload = self._deployment.team(lane, None), await self._payload(request)
        arguments = self._deployment.arguments(lane, team, payload, request.accepted.conversation)
        await asyncio.to_thread(self._driver.preview, **arguments, budget=self._budget(request))

    def _budget(self, request: RequestState) -> Budget | None:
        return self._deployment.budget(self.lane, request.limits, request.accepted.account)

    async def _start_or_resume(
        self, request: RequestState, progress: RunProgress, team: Team, **start: Any
    ) -> Run[Any] | None:
        """Starts the run, or resumes it: the journal replays whatever it had finished."""
        store, state = self._store, progress.state
        if state and not progress.attempt and await is_at_work(store, state):
            await asyncio.sleep(RETRY)  # someone has resumed it by hand
            return None
        deaths = progress.attempt.deaths + 1 if progress.attempt and not progress.ending else 0
        if deaths >= MAX_DEATHS:
            raise ConfigError(f"The server or its store failed {deaths} times during this run.")
        budget = self._budget(request)
        if state:
            decided = progress.decision
            decision = None
            if decided:
                decision = decided.request, decided.approved, decided.text, decided.by
            begin = partial(self._driver.resume, team, progress.id, decision)
        else:
            begin = partial(await self._starter(request, team, progress.id), **start)
        epoch = state.owner.epoch + 1 if state else 1
        await append_once(store, progress.id, Attempt(epoch, deaths))
        self._handle = await asyncio.to_thread(begin, listener=self, budget=budget)
        if self._is_stopped:
            self._handle.cancel(is_shutdown=True)
        run = await self._handle.finish()
        if run.cause is Cause.STORE:
            await asyncio.sleep(RETRY)
        return run

    async def _starter(self, request: RequestState, team: Team, id: str) -> partial[Handle[Any]]:
        payload, accepted = await self._payload(request), request.accepted
        return partial(
            self._driver.start,
            **self._deployment.arguments(self.lane, team, payload, accepted.conversation),
            run_id=id,
            traceparent=accepted.traceparent,
        )

    async def _payload(self, request: RequestState) -> Payload:
        if (payload := await request.payload(self._store)) is None:
            raise ConfigError("The request's task has been deleted.")
        classified = request.intake and await request.intake.open(self._store)
        if classified and classified.status is Status.COMPLETED:
            payload = Payload(classified.output["task"], payload.caller, payload.history)
        if request.intake and (lane := self._deployment.lanes.get(self.lane or "")):
            self._deployment.check_task(lane, payload.task)
        return payload

    async def _add_sample(self, request: RequestState) -> None:
        """Counts a run of a new version, unless its end was none of that version's doing."""
        controller, main = self._controller, request.main
        assigned = main.latest(Assigned)
        if not (controller and assigned and assigned.version == controller.rollout.version):
            return
        if main.state and main.ending:
            is_clients = main.ending.status is Status.OVER_BUDGET and request.accepted.limits
            if not is_clients and _counts(main.state):
                await controller.add(assigned.step, RolloutSample(main.id))

    async def _start_shadow(
        self, controller: RolloutController, number: int, request: RequestState
    ) -> None:
        """It starts with the real run, so that both find the same memory and the same world."""
        rollout, id = controller.rollout, shadow_id(request.id)
        budget, start = rollout.shadow_budget, await self._starter(request, rollout.team, id)
        is_full = len(controller.shadows) >= self._deployment.lanes[controller.lane].concurrency
        if is_full or budget is None:
            return

        async def shadow() -> None:
            dry_run = DryRun(blocks_effects=True)
            try:
                handle = await asyncio.to_thread(start, budget=budget, dry_run=dry_run)
                new = await handle.finish()
            except RetinueError as error:
                logger.warning("The shadow of run %s could not start. %s", request.id, error)
                new = None
            with suppress(StoreError):  # pruning finds it later
                await self._delete_if_orphaned(id)
            old = await asyncio.shield(self._served)
            if old is None or old.status is not Status.COMPLETED:
                return
            if new is None or _counts(reader_of(new).state):
                agrees = await asyncio.to_thread(_agree, rollout.same, old, new) if new else False
                with suppress(StoreError):  # it is only a sample
                    await controller.add(number, RolloutSample(id, agrees))

        running = asyncio.create_task(shadow())
        controller.shadows.add(running)
        running.add_done_callback(controller.shadows.discard)


async def end_runs(store: Store, request: RequestState) -> None:
    """Stops whichever process has the runs of a closed request, and settles their ledgers."""
    for progress in filter(None, (request.intake, request.main)):
        with suppress(ConfigError):  # it never began
            await runs.cancel_run(store, progress.id)


def _counts(state: RunState) -> bool:
    """Whether a run's end says anything of its version. An empty account does not."""
    ending, budget = state.ending, state.owner.budget
    if ending and ending.status is Status.OVER_BUDGET and budget and budget.account:
        return ending.limit not in ("account", None)  # a limit that is not named may be the account
    return ending is not None and ending.status not in (Status.WAITING, Status.CANCELLED)


def _agree(same: Callable[[Any, Any], bool], old: Run[Any], new: Run[Any]) -> bool:
    if new.status is not Status.COMPLETED:
        return False
    try:
        return bool(same(old.output, new.output))
    except Exception as error:  # the new output may not be of the shape that it expects
        logger.warning("Rollout(same=) raised %s on run %s.", type(error).__name__, old.id)
        return False
