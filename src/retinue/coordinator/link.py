"""The driver's end of the line to one host."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from retinue.blackboard.values import Codec
from retinue.coordinator import host
from retinue.coordinator.host import Host, Parcel, Replied
from retinue.protocol.errors import RetinueError, Stop
from retinue.protocol.events import Event
from retinue.roles.task import Assignment, Ticket
from retinue.store.base import Store

CANCEL_PATIENCE = 20.0
"""How long a cancelled task has to end. Its settlement may have to wait out a Redis outage."""


class HostLost(Exception):
    """The host's process died, or was killed for not answering."""


class HostStuck(HostLost):
    """The host was killed for not answering, and this task was past its time."""


class Client(Protocol):
    """One execution, as a link sees it."""

    number: int
    codec: Codec

    @property
    def ticket(self) -> Ticket: ...

    def emit(self, event: Event) -> None: ...

    async def answer(self, assignment: Assignment, question: host.Question) -> Any: ...


@dataclass
class Delivery:
    assignment: Assignment
    reply: asyncio.Future[Replied]
    sent: float = field(default_factory=time.time)
    is_cancelled: bool = False
    questions: set[asyncio.Task[None]] = field(default_factory=set)

    def is_overdue(self, last_heard: float) -> bool:
        """Whether a host that has said nothing since `last_heard` should have ended this task."""
        due = self.assignment.message.deadline or float("inf")
        if last_heard > due:  # so its clock has stood still, as in a queue, and may have all to run
            due += last_heard - self.sent
        return self.is_cancelled or time.time() > due


class Link(ABC):
    idle_definitions: int
    """How many definitions that no run is using stay warm."""

    def __init__(self) -> None:
        self.holder = ""
        self.pid = 0
        self.node = ""
        self.is_lost = False
        self.deliveries: dict[tuple[int, str], Delivery] = {}
        self._definitions: OrderedDict[str, asyncio.Future[RetinueError | None]] = OrderedDict()
        self._users: Counter[str] = Counter()
        self._clients: dict[int, tuple[Client, set[str]]] = {}
        self._questions: dict[int, asyncio.Task[None]] = {}

    @abstractmethod
    def send(self, item: object) -> None: ...

    @abstractmethod
    def wrap(self, thing: Any) -> Parcel: ...

    @abstractmethod
    async def aclose(self) -> None: ...

    @property
    def is_in_use(self) -> bool:
        return bool(self._users)

    @property
    def expects_news(self) -> bool:
        replies = (delivery.reply for delivery in self.deliveries.values())
        loads = self._definitions.values()
        return not (all(each.done() for each in replies) and all(each.done() for each in loads))

    async def acquire(self, digest: str, definition: Parcel) -> None:
        """Has the host load a role, and keeps it there until `release`."""
        self._users[digest] += 1
        if digest not in self._definitions:
            self._definitions[digest] = asyncio.get_running_loop().create_future()
            self.send(host.Define(digest, definition))
        self._definitions.move_to_end(digest)
        loaded = self._definitions[digest]
        try:
            error = loaded.result() if loaded.done() else await asyncio.shield(loaded)
            if self.is_lost:
                raise HostLost
            if error:
                raise error
        except BaseException:
            self.release(digest)
            if digest not in self._users and digest in self._definitions:
                del self._definitions[digest]
                self.send(host.Forget(digest))
            raise

    def release(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
        idle = [each for each in self._definitions if each not in self._users]
        for each in idle[: -self.idle_definitions]:
            del self._definitions[each]
            self.send(host.Forget(each))

    async def deliver(self, client: Client, digest: str, assignment: Assignment) -> Replied:
        if self.is_lost:
            raise HostLost
        run, message = client.number, assignment.message
        if run not in self._clients:
            self._clients[run] = client, set()
            self.send(host.Open(run, client.ticket))
        self._share_classes(run)
        reply: asyncio.Future[Replied] = asyncio.get_running_loop().create_future()
        delivery = Delivery(assignment, reply)
        self.deliveries[run, message.id] = delivery
        self.send(host.Deliver(run, digest, assignment))
        try:
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            # Nothing outlives its run: wait until the task has settled what it reserved.
            delivery.is_cancelled = True
            self.send(host.Cancel(run, message.id))
            timer = reply.get_loop().call_later(CANCEL_PATIENCE, self._abandon, delivery)
            try:
                await outlast([reply])
            finally:
                timer.cancel()
            reply.exception()
            raise
        finally:
            del self.deliveries[run, message.id]
            for question in delivery.questions:
                question.cancel()
            await outlast(list(delivery.questions))

    def leave(self, client: Client) -> None:
        if self._clients.pop(client.number, None):
            self.send(host.Close(client.number))

    def receive(self, item: object) -> None:
        match item:
            case host.Happened(run, event) if run in self._clients:
                self._clients[run][0].emit(event)
            case Replied(run, reply, _):
                delivery = self.deliveries.get((run, reply.reply_to or ""))
                if delivery and not delivery.reply.done():
                    delivery.reply.set_result(item)
            case host.Classes(run, classes) if run in self._clients:
                client, shared = self._clients[run]
                shared |= classes.keys()
                host.learn_classes(client.codec, classes)
            case host.Asked(run, message_id, id, _) if (run, message_id) in self.deliveries:
                delivery = self.deliveries[run, message_id]
                question = self._questions[id] = asyncio.create_task(self._answer(item, delivery))
                delivery.questions.add(question)
                question.add_done_callback(delivery.questions.discard)
                question.add_done_callback(lambda _: self._questions.pop(id))
            case host.Withdrawn(id) if id in self._questions:
                self._questions[id].cancel()
            case host.Defined(digest, error, holder, pid):
                self.holder, self.pid = holder, pid
                if (loaded := self._definitions.get(digest)) and not loaded.done():
                    loaded.set_result(error)

    def lose(self) -> None:
        self.is_lost = True
        for delivery in self.deliveries.values():
            if not delivery.reply.done():
                delivery.reply.set_exception(HostLost())
        for loaded in self._definitions.values():
            if not loaded.done():
                loaded.set_result(None)

    def _abandon(self, delivery: Delivery) -> None:
        """Stops waiting for a task that ignores its cancellation."""
        if not delivery.reply.done():
            delivery.reply.set_exception(HostStuck())

    async def _answer(self, asked: host.Asked, delivery: Delivery) -> None:
        answer = error = None
        try:
            answer = await self._clients[asked.run][0].answer(delivery.assignment, asked.question)
        except RetinueError as known:
            error = known
        except Exception as unknown:
            error = Stop.of(unknown, delivery.assignment.message.recipient)
        self._share_classes(asked.run)
        self.send(host.Answered(asked.question_id, answer, error))

    def _share_classes(self, run: int) -> None:
        client, shared = self._clients[run]
        if new := client.codec.types.keys() - shared:
            shared |= new
            self.send(
                host.Classes(run, {name: self.wrap(client.codec.types[name]) for name in new})
            )


class AsItIs(NamedTuple):
    thing: Any

    def open(self) -> Any:
        return self.thing


class LocalLink(Link):
    """To a host in this process."""

    idle_definitions = 64

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._host = Host(store, self.receive, AsItIs, None)

    def send(self, item: object) -> None:
        self._host.receive(item)

    def wrap(self, thing: Any) -> Parcel:
        return AsItIs(thing)

    async def aclose(self) -> None:
        await self._host.aclose()


async def outlast(futures: list[Any]) -> None:
    """Waits for work that is already ending, however often the waiter is cancelled meanwhile."""
    cancelled = None
    while not all(each.done() for each in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
