"""One owner's turn at a run: from taking it over to writing how it ended."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from retinue.blackboard.board import SEEDED_KEY, TASK, Board, working_ref
from retinue.blackboard.values import Codec
from retinue.coordinator import compensation
from retinue.coordinator.dispatcher import Dispatcher
from retinue.coordinator.estimator import Estimator
from retinue.coordinator.fleet import Fleet
from retinue.coordinator.outlook import Outlook
from retinue.coordinator.previewing import limits_of
from retinue.coordinator.records import (
    ENDINGS,
    OWNER_LEASE,
    OWNERS,
    POLL,
    Compensation,
    Ending,
    State,
    load_state,
    release,
)
from retinue.coordinator.remembering import RunMemory
from retinue.coordinator.run import Run, load_run
from retinue.coordinator.topology import Step
from retinue.cost import history
from retinue.cost.budget import Cost
from retinue.cost.estimate import Figures, Size, Spend
from retinue.cost.guard import CHARGES, forfeit_abandoned
from retinue.models.model import Model
from retinue.protocol.errors import RetinueError, Stop, StoreError
from retinue.protocol.events import Charge, Event, Started
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause, Status
from retinue.roles.role import Member
from retinue.roles.task import Ticket
from retinue.roles.team import Team
from retinue.roles.work import MESSAGES, handover_packet
from retinue.store.base import Balance, Commit, Store
from retinue.store.journal import Journal, Superseded, parse, record

TASK_REF = ContextRef(namespace=TASK, key=SEEDED_KEY)
WATCH_INTERVAL = 0.25


class _Forgotten(Stop):
    """Its ledger has gone too, so going on would spend the budget a second time."""

    def __init__(self) -> None:
        super().__init__(Cause.STORE, "The store no longer has this run: it was deleted or lost.")


class Execution:
    def __init__(
        self,
        store: Store,
        fleet: Fleet,
        estimator: Estimator,
        codec: Codec,
        state: State,
        keys: Mapping[Model, str | None],
        listener: Callable[[Event], None] | None,
    ) -> None:
        start, owner = state.start, state.owner
        self.estimator = estimator
        self.cast = estimator.cast
        self.codec = codec
        self.journal = Journal(store, start.id, owner.epoch)
        self.board = Board(self.journal, codec)
        # A listener that shows only progress should not change how requests are sent.
        streaming = listener is not None and getattr(listener, "wants_tokens", True)
        self.ticket = Ticket(
            start.id,
            owner.epoch,
            start.nonce,
            owner.budget,
            start.caller,
            keys,
            streaming,
            start.scope,
            start.rehearsal,
        )
        self.dispatcher = Dispatcher(self, fleet)
        self.memory = RunMemory(self, fleet.memories)
        self.is_partial = bool(owner.budget and owner.budget.partial)
        self._state = state
        self._limits = limits_of(owner.budget)
        self._listener = listener
        self._charges: list[Charge] = []
        self._learned: defaultdict[history.Subject, list[Any]] = defaultdict(list)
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
            self._charges.append(event)
        if self._listener:
            self._listener(event)

    def learn(self, subject: history.Subject, row: Any) -> None:
        is_made_up = self.cast.scripted and subject.topic.startswith("shape|")
        if not (is_made_up or self.ticket.rehearsal):
            self._learned[subject].append(row)

    def learn_shape(self, team: Team, step: Step, counts: Mapping[str, float]) -> None:
        if not step.replaying:
            self.learn(self.cast.shape_subject(team), dict(counts))

    def interrupt(self, stop: Stop) -> None:
        if self._interruption is None:
            self._interruption = stop
            if self._body:
                self._body.cancel()

    async def outlook(self, step: Step, team: Team) -> Outlook:
        """Where the run stands now, for a decision about `team`."""
        balances = await self.journal.store.balances(self.journal.space)
        nanos, tokens = (balances.get(scope, Balance()).spent for scope in ("usd", "tokens"))
        used = Figures(nanos + step.held_back.nanos, tokens + step.held_back.tokens, self._seconds)
        attached = [(label, Size.of(await self.board.read(ref))) for label, ref in step.attached]
        written = {}
        for role in team._walk():
            for name in role.reads if isinstance(role, Member) else ():
                if name in self.cast.roles:
                    versions = await self.board.versions(name)
                    sizes = [each[-1].size for key, each in versions.items() if key[0] != "~"]
                    written[name] = Spend(tasks=len(sizes), result_bytes=sum(sizes))
        return Outlook(self._limits.plus(used.scaled(-1)), step.later, tuple(attached), written)

    async def run(self, refusal: str | None) -> Run[Any]:
        """Always gives a `Run`, even if the store has failed."""
        self._began = time.monotonic()
        self.emit(Started(self.ticket.run_id))
        watcher = asyncio.create_task(self._watch())
        try:
            outcome = Stop(Cause.BUDGET, refusal) if refusal else await self._attempt()
            return await self._end(outcome)
        finally:
            watcher.cancel()

    @property
    def _seconds(self) -> float:
        earlier = self._state.last_ending
        return time.monotonic() - self._began + (earlier.seconds if earlier else 0)

    async def _attempt(self) -> ContextRef | Stop:
        self._body = asyncio.create_task(self._perform())
        if self._interruption:
            self._body.cancel()
        timer = None
        if (seconds := self._limits.seconds) < float("inf"):
            late = Stop(Cause.DEADLINE, f"The run used up its budget of {seconds:g} s.")
            timer = asyncio.get_running_loop().call_later(
                seconds - self._seconds, self.interrupt, late
            )
        try:
            return await self._body
        except asyncio.CancelledError:
            return self._interruption or Stop(Cause.CANCELLED, "The run was cancelled.")
        except Exception as error:
            return self._interruption or Stop.of(error, self.cast.team.name)
        finally:
            self._body = None
            if timer:
                timer.cancel()

    async def _perform(self) -> ContextRef:
        replaying = self.journal.epoch > 1
        if replaying:
            await forfeit_abandoned(self.journal)
            if failure := await compensation.failure_being_undone(self.journal):
                raise failure
        output = await Step(self, "0", "user", replaying).perform(self.cast.team, TASK_REF)
        if self.ticket.scope.conversation and not self.ticket.rehearsal:
            await self.memory.keep_turn(TASK_REF, output)
        return output

    async def _watch(self) -> None:
        """Notices a cancellation or a takeover from another process, and shows that it is alive."""
        journal, lease, renewed = self.journal, self._state.owner.lease, time.monotonic()
        owners = [f"{OWNERS}/{journal.epoch}", f"{OWNERS}/{journal.epoch + 1}"]
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            with suppress(StoreError):  # the work itself reports an outage
                own, successor = await journal.store.get(journal.space, owners)
                if own is None:
                    self.interrupt(_Forgotten())
                elif successor:
                    self.interrupt(Superseded())
                elif time.monotonic() - renewed > OWNER_LEASE / 3:
                    # A lease that ran out during a pause or an outage may have been cleared away.
                    ended = f"{ENDINGS}/{journal.epoch}"
                    await journal.store.commit(Commit(journal.space, holds=[lease], unless=[ended]))
                    await journal.store.renew([lease.id], OWNER_LEASE)
                    renewed = time.monotonic()

    async def _end(self, outcome: ContextRef | Stop) -> Run[Any]:
        journal, state = self.journal, self._state
        try:
            if isinstance(outcome, _Forgotten):
                raise outcome
            ending = await self._ending(outcome)
            charges = await journal.all(Charge, CHARGES)
            ending = replace(ending, cost=Cost.of(charges))
            await asyncio.gather(
                journal.commit(
                    record(ENDINGS, str(ending.epoch), ending), settlements=[state.owner.release]
                ),
                journal.store.commit(history.lessons_commit(state.owner.nonce, self._learned)),
            )
            return await load_run(self.board, replace(state, last_ending=ending), charges)
        except Superseded as superseded:
            stop: Stop = superseded
            with suppress(RetinueError):
                await release(journal.store, state.owner)
                if (newer := await self._as_the_new_owner_left_it()) is not None:
                    return newer
        except RetinueError as error:
            stop = (
                outcome
                if isinstance(outcome, Stop) and outcome.cause is Cause.STORE
                else Stop.of(error, "The run")
            )
        ending = Ending(
            journal.epoch, time.time(), self._seconds, stop.status, stop.cause, stop.reason
        )
        return Run(self.board, replace(state, last_ending=ending), self._charges)

    async def _ending(self, outcome: ContextRef | Stop) -> Ending:
        journal = self.journal
        if self.dispatcher.lost_a_host or isinstance(outcome, Stop):
            await forfeit_abandoned(journal)
        if isinstance(outcome, ContextRef):
            return Ending(
                journal.epoch, time.time(), self._seconds, Status.COMPLETED, output=outcome
            )
        reason = outcome.reason
        undone: tuple[Compensation, ...] = ()
        # A crash or an outage is no verdict on the work: the run is left whole, to be resumed.
        if outcome.status is Status.FAILED and outcome.cause not in (Cause.STORE, Cause.CRASH):
            undone = await compensation.compensate(self, outcome)
        if undone:
            reason = f"{reason} {compensation.summary(undone)}"
        handover = outcome.handover or await self._hand_over(outcome)
        return Ending(
            journal.epoch,
            time.time(),
            self._seconds,
            outcome.status,
            outcome.cause,
            reason,
            handover=handover,
            compensations=undone,
        )

    async def _hand_over(self, stop: Stop) -> ContextRef:
        """The packet for a stop that was no single role's."""
        page = await self.journal.store.scan(self.journal.space, MESSAGES, last=20)
        messages = (parse(Message, body) for body in page.bodies)
        trajectory = [
            f"{m.sender} -> {m.recipient}: {m.type} {m.context_ref or ''}".strip() for m in messages
        ]
        name = self.cast.team.name
        packet = self.codec.encode(handover_packet(name, "0", stop, TASK_REF, trajectory))
        ref = working_ref(f"team:{name}", f"0:handover{self.journal.epoch}")
        return await self.board.put(ref, packet, "0")

    async def _as_the_new_owner_left_it(self) -> Run[Any] | None:
        """A cancellation ends the run within moments. A resume goes on elsewhere."""
        for _ in range(10):
            state = await load_state(self.journal.store, self.ticket.run_id)
            if state.ending:
                return await load_run(self.board, state)
            await asyncio.sleep(POLL)
        return None
