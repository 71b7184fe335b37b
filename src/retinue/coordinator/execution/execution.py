"""One owner's turn at a run: from taking it over to writing how it ended."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from retinue.blackboard.board import TASK_REF, Board, is_working, working_ref
from retinue.blackboard.values import Codec
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.preview import limits_of
from retinue.coordinator.execution import compensation
from retinue.coordinator.execution.dispatcher import Dispatcher
from retinue.coordinator.execution.retry import Deliver, Retry
from retinue.coordinator.execution.run_batches import RunBatches, ShuttingDown
from retinue.coordinator.learning import learn_from
from retinue.coordinator.memory.session import RunMemory
from retinue.coordinator.reuse import Reuse
from retinue.coordinator.run import Run, load_run
from retinue.coordinator.topologies.base import OnOutcome, StepContext
from retinue.coordinator.topologies.fan_out import FanOut
from retinue.coordinator.topologies.moved_items import MovedItems
from retinue.coordinator.workers.pool import WorkerPool
from retinue.cost import history
from retinue.cost.estimate import CostVector, Size, Spend
from retinue.cost.reservations.guard import forfeit_abandoned
from retinue.journal import step_ids
from retinue.journal.costs import CostTally, read_costs
from retinue.journal.ownership import POLL, load_state, release
from retinue.journal.records import OWNER_LEASE, Compensation, RunEnded, RunState
from retinue.journal.replies import handover_packet
from retinue.journal.topics import ENDINGS, MESSAGES, OWNERS, RETRIES, warning
from retinue.protocol.errors import RetinueError, Stop, StoreError
from retinue.protocol.events import Charge, Event, Started
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause, Status, as_reported
from retinue.roles.execution.chain import Chain
from retinue.roles.execution.item_range import ItemRange
from retinue.roles.execution.task import Assignment, RunConfig
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.history import HISTORY
from retinue.roles.role import BaseRole
from retinue.roles.team import Team, walk
from retinue.store.base import Balance, Commit, Store, WritesLost
from retinue.store.journal import Journal, Superseded
from retinue.util.samples import EvenSample

WATCH_INTERVAL = 0.25
_LEAVE_THE_RUN_WHOLE = (Cause.STORE, Cause.CRASH, Cause.OUTAGE)
"""A crash or an outage is no verdict on the work, so nothing is undone and it can be resumed."""


class _Forgotten(Stop):
    """Its ledger has gone too, so going on would spend the budget a second time."""

    def __init__(self) -> None:
        super().__init__(Cause.STORE, "The store no longer has this run: it was deleted or lost.")


def _fanned_out(team: Team) -> frozenset[str]:
    fan_outs = [each for each in walk(team) if isinstance(each, FanOut)]
    return frozenset(member.name for each in fan_outs for member in walk(each))


def _is_given_up(outcome: ContextRef | Stop) -> bool:
    """False if the run is expected to be resumed, and to want its batches then."""
    if isinstance(outcome, ContextRef):
        return True
    if outcome.cause is Cause.CANCELLED:
        return not isinstance(outcome, Superseded | ShuttingDown)
    return outcome.status is Status.FAILED and outcome.cause not in _LEAVE_THE_RUN_WHOLE


class Execution:
    def __init__(
        self,
        store: Store,
        pool: WorkerPool,
        estimator: Estimator,
        reuse: Reuse,
        codec: Codec,
        state: RunState,
        listener: Callable[[Event], None] | None,
        *,
        calls_models: bool = True,
    ) -> None:
        start, owner = state.start, state.owner
        self.estimator = estimator
        self.reuse = reuse
        self.resolved = estimator.resolved
        self.codec = codec
        self.journal = Journal(store, start.id, owner.epoch, losses=store.losses)
        self.board = Board(self.journal, codec)
        # A listener that shows only progress should not change how requests are sent.
        streaming = listener is not None and getattr(listener, "wants_tokens", True)
        self.config = RunConfig(
            start.id,
            owner.epoch,
            start.nonce,
            owner.budget,
            start.caller,
            self.resolved.keys() if calls_models else {},
            streaming,
            start.scope,
            start.dry_run,
            fanned_out=_fanned_out(self.resolved.team),
            reuse=start.reuse,
            has_history=HISTORY in start.shared,
        )
        self.dispatcher = Dispatcher(self, pool)
        self.memory = RunMemory(
            pool.memory_services, self.resolved, self.board, self.config, self.emit
        )
        self.batches = RunBatches(
            self.journal, self.resolved, owner.budget, self.emit, self.interrupt
        )
        self.is_partial = bool(owner.budget and owner.budget.partial)
        self.is_watched = listener is not None
        self.retry = 0
        self.moved = MovedItems(self.board)
        self._deliver: Deliver = self.dispatcher.deliver
        self._state = state
        self._limits = limits_of(owner.budget)
        self._listener = listener
        self._costs = CostTally()
        self._learned: defaultdict[history.HistoryKey, EvenSample] = defaultdict(EvenSample)
        self._began = time.monotonic()
        self._body: asyncio.Task[ContextRef] | None = None
        self._interruption: Stop | None = None

    async def open(self) -> None:
        """Finds the mistakes that only loading shows, before anything is spent."""
        await self.dispatcher.open()
        await self.memory.open()

    def close(self) -> None:
        self.dispatcher.close()
        self.memory.close()

    def emit(self, event: Event) -> None:
        if isinstance(event, Charge):
            self._costs.add(event)
        if self._listener:
            self._listener(event)

    def learn_task(self, role: BaseRole[Any], kind: TaskKind, task: history.PastTask) -> None:
        if not (self.config.dry_run or role.name in self.resolved.scripted):
            self._learned[self.resolved.history_key(role, kind)].add(task)

    def learn_counts(self, team: Team, counts: Mapping[str, float]) -> None:
        if not (self.config.dry_run or self.resolved.scripted or self.reuse.has_reused):
            self._learned[self.resolved.counts_key(team)].add(dict(counts))

    def spread(self, team: Team, tasks: int) -> None:
        for role in walk(team):
            if isinstance(role, BaseRole) and role._is_plain:
                self.dispatcher.spread(role, tasks)

    def workers_of(self, team: Team) -> int:
        return max(self.dispatcher.spread_over.get(each.name, 1) for each in walk(team))

    async def deliver(self, role: BaseRole[Any], assignment: Assignment) -> ContextRef | None:
        with self.batches.delivering():
            return await self._deliver(role, assignment)

    async def deliver_range(
        self, role: BaseRole[Any], shared: Assignment, items: ItemRange, done: OnOutcome
    ) -> None:
        with self.batches.delivering(len(items.items)) as one_less:

            def report(key: int, outcome: ContextRef | Stop) -> None:
                one_less()
                done(key, outcome)

            await self.dispatcher.deliver_range(role, shared, items, report)

    async def deliver_chain(self, shared: Assignment, chain: Chain) -> ContextRef:
        return await self.dispatcher.deliver_chain(shared, chain)

    def interrupt(self, stop: Stop) -> None:
        if self._interruption is None:
            self._interruption = stop
            if self._body:
                self._body.cancel()

    async def estimate_context(self, step: StepContext, team: Team) -> EstimateContext:
        """Where the run stands now, for a decision about `team`."""
        balances = await self.journal.store.balances(self.journal.space)
        nanos, tokens = (balances.get(scope, Balance()).spent for scope in ("usd", "tokens"))
        used = CostVector(
            nanos + step.held_back.nanos, tokens + step.held_back.tokens, self._seconds
        )
        attached = [(label, Size.of(await self.board.read(ref))) for label, ref in step.attached]
        written = {}
        for role in walk(team):
            for name in role.reads if isinstance(role, BaseRole) else ():
                if name in self.resolved.roles:
                    versions = await self.board.versions(name)
                    sizes = [each[-1].size for key, each in versions.items() if not is_working(key)]
                    written[name] = Spend(tasks=len(sizes), result_bytes=sum(sizes))
        return EstimateContext(
            self._limits.plus(used.scaled(-1)), step.later, tuple(attached), written
        )

    async def run(self, refusal: Stop | None) -> Run[Any]:
        """Always gives a `Run`, even if the store has failed."""
        self._began = time.monotonic()
        self.emit(Started(self.config.run_id))
        watcher = asyncio.create_task(self._watch())
        try:
            outcome = refusal or await self._attempt()
            return await self._end(outcome)
        finally:
            watcher.cancel()
            await self.batches.aclose()

    @property
    def _seconds(self) -> float:
        earlier = self._state.last_ending
        return time.monotonic() - self._began + (earlier.seconds if earlier else 0)

    async def _attempt(self) -> ContextRef | Stop:
        for text in self.resolved.price_warnings:
            self.journal.note(warning(text))
        self._body = asyncio.create_task(self._perform())
        if self._interruption:
            self._body.cancel()
        timer = None
        if (seconds := self._limits.seconds) < float("inf"):
            late = Stop(
                Cause.DEADLINE, f"The run used up its budget of {seconds:g} s.", limit="seconds"
            )
            timer = asyncio.get_running_loop().call_later(
                seconds - self._seconds, self.interrupt, late
            )
        try:
            return await self._body
        except asyncio.CancelledError:
            return self._interruption or Stop(Cause.CANCELLED, "The run was cancelled.")
        except Exception as error:
            return self._interruption or Stop.of(error, self.resolved.team.name)
        finally:
            self._body = None
            if timer:
                timer.cancel()

    async def _perform(self) -> ContextRef:
        replaying, retry = self.journal.epoch > 1, None
        if replaying:
            await forfeit_abandoned(self.journal)
            await self.batches.resume()
            await self.reuse.index.load(self.journal)
            if failure := await compensation.failure_being_undone(self.journal):
                raise failure
            for started in await self.journal.all(RETRIES, last=1):
                retry = Retry(self.board, started, self.dispatcher.deliver)
                await retry.load()
                await self.moved.load()
                self.retry, self._deliver = started.number, retry.deliver
        is_turn = self.config.scope.conversation and not self.config.dry_run
        began = self._state.start.at
        if is_turn:
            await self.memory.open_turn(TASK_REF, began)
        output = await StepContext(self, step_ids.ROOT, "user", replaying).run(
            self.resolved.team, TASK_REF
        )
        if retry:
            await retry.warn_of_leftovers(self.resolved.roles.values())
        if is_turn:
            await self.memory.keep_turn(TASK_REF, output, began)
        return output

    async def _watch(self) -> None:
        """Notices a cancellation or a takeover from another process, and shows that it is alive."""
        journal, lease, renewed = self.journal, self._state.owner.lease, time.monotonic()
        owners = [OWNERS.id(journal.epoch), OWNERS.id(journal.epoch + 1)]
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            with suppress(StoreError):  # the work itself reports an outage
                own, successor = await journal.store.get(journal.space, owners)
                if own is None:
                    self.interrupt(_Forgotten())
                elif journal.losses != journal.store.losses:
                    self.interrupt(Stop.of(WritesLost(), "The run"))
                elif successor:
                    self.interrupt(Superseded())
                elif time.monotonic() - renewed > OWNER_LEASE / 3:
                    # A lease that ran out during a pause or an outage may have been cleared away.
                    ended = ENDINGS.id(journal.epoch)
                    await journal.store.commit(Commit(journal.space, holds=[lease], unless=[ended]))
                    await journal.store.renew([lease.id], OWNER_LEASE)
                    renewed = time.monotonic()

    async def _end(self, outcome: ContextRef | Stop) -> Run[Any]:
        journal, state = self.journal, self._state
        try:
            if isinstance(outcome, _Forgotten):
                await self.batches.tracker.cancel_unjournaled()
                raise outcome
            left = await self.batches.finish(is_given_up=_is_given_up(outcome))
            ending = await self._ending(outcome)
            if left and ending.reason:
                ending = replace(ending, reason=f"{ending.reason} {left}")
            elif left:
                journal.note(warning(left))
            costs, _ = await asyncio.gather(read_costs(journal), self.reuse.index.add(journal))
            ending = replace(ending, cost=costs.total)
            learned = {key: sample.kept for key, sample in self._learned.items()}
            await asyncio.gather(
                journal.commit(
                    ENDINGS.record(ending.epoch, ending), settlements=[state.owner.release]
                ),
                journal.store.commit(history.history_commit(state.owner.nonce, learned)),
            )
            ended = replace(state, last_ending=ending)
            if any(role.learn for role in self.resolved.roles.values()):
                with suppress(StoreError):  # the run has ended, and only a trial is lost
                    await learn_from(journal.store, ended)
            return await load_run(self.board, ended, costs)
        except WritesLost as loss:
            return await self._end(await self._after_a_loss(loss))
        except Superseded as superseded:
            stop: Stop = superseded
            with suppress(RetinueError):
                await release(journal.store, state.owner)
                if (newer := await self._as_the_new_owner_left_it()) is not None:
                    if newer.status is Status.CANCELLED:
                        await self.batches.tracker.cancel_unjournaled()
                    return newer
        except RetinueError as error:
            stop = (
                outcome
                if isinstance(outcome, Stop) and outcome.cause is Cause.STORE
                else Stop.of(error, "The run")
            )
        ending = RunEnded(
            journal.epoch, time.time(), self._seconds, stop.status, stop.cause, stop.reason
        )
        return Run(self.board, replace(state, last_ending=ending), self._costs)

    async def _after_a_loss(self, loss: WritesLost) -> Stop:
        """Lets the driver alone write again, to record why the run stopped."""
        journal = self.journal
        journal.losses = journal.store.losses
        with suppress(StoreError):  # writing the ending reports it
            if await journal.get(OWNERS, journal.epoch) is None:
                return _Forgotten()
        return Stop.of(loss, "The run")

    async def _ending(self, outcome: ContextRef | Stop) -> RunEnded:
        journal = self.journal
        for worker in self.dispatcher.lost_workers:
            await forfeit_abandoned(journal, worker)
        if isinstance(outcome, Stop):
            await forfeit_abandoned(journal)
        if isinstance(outcome, ContextRef):
            return RunEnded(
                journal.epoch, time.time(), self._seconds, Status.COMPLETED, output=outcome
            )
        reason = outcome.reason
        undone: tuple[Compensation, ...] = ()
        # A failed retry does not take back what the run had already done.
        if (
            not self.retry
            and outcome.status is Status.FAILED
            and outcome.cause not in _LEAVE_THE_RUN_WHOLE
        ):
            undone = await compensation.compensate(
                journal, self.resolved, self.dispatcher.deliver, outcome
            )
        if undone:
            reason = f"{reason} {compensation.summary(undone)}"
        handover = outcome.handover or await self._hand_over(outcome)
        return RunEnded(
            journal.epoch,
            time.time(),
            self._seconds,
            outcome.status,
            as_reported(outcome.cause),
            reason,
            handover=handover,
            compensations=undone,
            limit=outcome.limit,
        )

    async def _hand_over(self, stop: Stop) -> ContextRef:
        """The packet for a stop that was no single role's."""
        messages = await self.journal.all(MESSAGES, last=20)
        trajectory = [
            f"{m.sender} -> {m.recipient}: {m.type} {m.context_ref or ''}".strip() for m in messages
        ]
        name = self.resolved.team.name
        packet = self.codec.encode(handover_packet(name, step_ids.ROOT, stop, TASK_REF, trajectory))
        ref = working_ref(f"team:{name}", step_ids.handover(step_ids.ROOT, self.journal.epoch))
        return await self.board.put(ref, packet, step_ids.ROOT)

    async def _as_the_new_owner_left_it(self) -> Run[Any] | None:
        """A cancellation ends the run within moments. A resume goes on elsewhere."""
        for _ in range(10):
            state = await load_state(self.journal.store, self.config.run_id)
            if state.ending:
                return await load_run(self.board, state)
            await asyncio.sleep(POLL)
        return None
