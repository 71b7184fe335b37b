"""Gets one run's messages to its roles, replacing actors that die on the way."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retinue.coordinator import host
from retinue.coordinator.fleet import Fleet, Shipment
from retinue.coordinator.link import HostLost, HostStuck, Link
from retinue.coordinator.topology import Step, short_id
from retinue.cost.guard import forfeit_abandoned
from retinue.models.scripted import ScriptedModel
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.events import Event
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.role import FunctionRole, Member
from retinue.roles.task import Assignment, Ticket
from retinue.roles.work import MESSAGES, finished, reply_to
from retinue.store.journal import record

if TYPE_CHECKING:
    from retinue.coordinator.execution import Execution

HOSTS = "hosts"
START_PATIENCE = 120.0
MAX_DELIVERIES = 5
DELIVERIES_IN_COMPANY = 2
"""After so many deaths a task goes alone, so that one that kills its actor takes no other along."""

_numbers = itertools.count()


@dataclass(frozen=True)
class Posting:
    """Where a role ran."""

    role: str
    node: str
    """Ray's id of the node. Empty in-process."""
    pid: int


class Dispatcher:
    def __init__(self, execution: Execution, fleet: Fleet) -> None:
        self.number = next(_numbers)
        self.codec = execution.codec
        self._execution = execution
        self._fleet = fleet
        self._shipments: dict[str, Shipment] = {}
        self._seats: dict[str, list[Link]] = {}
        self._acquired: list[tuple[Link, Member[Any]]] = []
        self._posted: set[tuple[Link, str]] = set()
        self._replacing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._quarantine: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._calls: dict[str, dict[str, float]] = {}

    @property
    def ticket(self) -> Ticket:
        return self._execution.ticket

    @property
    def lost_a_host(self) -> bool:
        return any(link.is_lost for link, _ in self._acquired)

    def emit(self, event: Event) -> None:
        self._execution.emit(event)

    async def open(self) -> None:
        """Loads every role, so that a mistake in any of them is found before anything is spent."""
        cast = self._execution.cast
        definitions = [
            host.Definition(role, cast.routes[name]) for name, role in cast.roles.items()
        ]
        self._shipments = dict(zip(cast.roles, await self._fleet.prepare(definitions), strict=True))
        places = [(r, n) for r in cast.roles.values() for n in range(self._fleet.replicas(r))]
        links = await asyncio.gather(
            *(self._seat(*place) for place in places), return_exceptions=True
        )
        for (role, _), link in zip(places, links, strict=True):
            if isinstance(link, BaseException):
                raise link
            self._seats.setdefault(role.name, []).append(link)

    def close(self) -> None:
        for link, role in self._acquired:
            link.leave(self)
            link.release(self._shipments[role.name].digest)

    async def deliver(self, role: Member[Any], assignment: Assignment) -> ContextRef | None:
        """The reference in the role's reply. A failure is raised as a `Stop`."""
        execution, message = self._execution, assignment.message
        if assignment.replaying and (reply := await finished(execution.journal, message.id)):
            return reply.context_ref
        self.emit(message)
        try:
            reply = await self._until_answered(role, assignment)
        finally:
            calls = self._calls.pop(message.id, {})
        self.emit(reply)
        if reply.type == "failure":
            raise Stop(Cause(reply.payload["cause"]), reply.payload["reason"], reply.context_ref)
        if isinstance(role, FunctionRole) and role._members and not assignment.replaying:
            execution.learn(execution.cast.shape_subject(role), calls)
        return reply.context_ref

    async def answer(self, assignment: Assignment, question: host.Question) -> Any:
        execution, message = self._execution, assignment.message
        if isinstance(question, host.RunScript):
            model = execution.cast.routes[message.recipient][question.position].model
            assert isinstance(model, ScriptedModel)
            return await model.answer(question.prompt)
        if not isinstance(question, host.RunTeam):
            return await execution.memory.consult(assignment, question)
        role, position = execution.cast.roles[message.recipient], question.position
        given = await execution.board.read(question.ref)
        calls = self._calls.setdefault(message.id, defaultdict(float))
        calls[f"calls {position}"] += 1
        calls[f"bytes {position}"] += len(given.text)
        calls[f"items {position}"] += len(given.data) if given.has_parts else 0
        step = Step(
            execution,
            short_id(question.step),
            role.name,
            question.replaying,
            (),
            assignment.held_back,
        )
        return await step.perform(role._members[position], question.ref)

    async def _until_answered(self, role: Member[Any], assignment: Assignment) -> Message:
        execution, journal = self._execution, self._execution.journal
        for attempt in range(MAX_DELIVERIES):
            async with (
                self._quarantine[role.name] if attempt >= DELIVERIES_IN_COMPANY else nullcontext()
            ):
                link = await self._link_for(role)
                if attempt:
                    message = assignment.message.model_copy(
                        update={"deadline": time.time() + role.limits.seconds}
                    )
                    assignment = assignment._replace(message=message, replaying=True)
                try:
                    replied = await link.deliver(
                        self, self._shipments[role.name].digest, assignment
                    )
                except HostStuck:
                    most = role.limits.seconds
                    stop = Stop(Cause.TIME, f"{role.name} blocked its actor for over {most:g} s.")
                    break
                except HostLost:
                    continue
            if (
                replied.summary
                and role.name not in execution.cast.scripted
                and assignment.message.type != "undo"
            ):
                execution.learn(execution.cast.subject(role, assignment.duty), replied.summary)
            return replied.reply
        else:
            reason = f"The actor of {role.name} died {MAX_DELIVERIES} times on this task."
            stop = Stop(Cause.CRASH, reason)
        await forfeit_abandoned(journal, link.holder)
        reply = reply_to(assignment.message, stop, journal.epoch)
        await journal.commit(
            *(record(MESSAGES, each.id, each) for each in (assignment.message, reply))
        )
        return reply

    async def _link_for(self, role: Member[Any]) -> Link:
        seats = self._seats[role.name]
        if any(link.is_lost for link in seats):
            async with self._replacing[role.name]:
                for replica, lost in enumerate(seats):
                    if lost.is_lost:
                        await forfeit_abandoned(self._execution.journal, lost.holder)
                        try:
                            seats[replica] = await self._seat(role, replica)
                        except ConfigError as error:
                            raise Stop(
                                Cause.CRASH, f"A dead actor could not be replaced. {error}"
                            ) from None
        link = seats[0] if len(seats) == 1 else min(seats, key=lambda each: len(each.deliveries))
        if (link, role.name) not in self._posted:
            self._posted.add((link, role.name))
            posting = Posting(role.name, link.node, link.pid)
            self._execution.journal.note(record(HOSTS, f"{link.holder}/{role.name}", posting))
        return link

    async def _seat(self, role: Member[Any], replica: int) -> Link:
        for _ in range(MAX_DELIVERIES):
            link = self._fleet.link(role, replica)
            try:
                async with asyncio.timeout(START_PATIENCE):
                    await link.acquire(*self._shipments[role.name])
            except HostLost:
                continue
            except TimeoutError:
                raise ConfigError(
                    f"{role.name} was not ready after {START_PATIENCE:g} s. Its deps may be stuck, "
                    "or the cluster may lack the resources that it asks for."
                ) from None
            self._acquired.append((link, role))
            return link
        raise ConfigError(
            f"The actor of {role.name} keeps dying as it starts. Is Retinue on every node?"
        )
