"""Hosts roles. A Ray actor and the in-process runtime run this same class."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import secrets
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from retinue.blackboard.board import Board
from retinue.blackboard.values import Codec
from retinue.cost.guard import Guard
from retinue.cost.history import PastTask
from retinue.memory.knowledge import Request
from retinue.models.caller import Models, Route
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import ConfigError, RetinueError, Stop, describe
from retinue.protocol.events import Event
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.packs import Pack
from retinue.roles.resident import Resident
from retinue.roles.role import Member
from retinue.roles.task import Assignment, Isolation, Task, Ticket, Visit
from retinue.roles.work import handle, reply_to
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.tools.failures import without_secrets

logger = logging.getLogger("retinue")


class Parcel(Protocol):
    """Code on its way to another process, or not."""

    def open(self) -> Any: ...


class Definition(NamedTuple):
    role: Member[Any]
    routes: Sequence[Route]


class RunTeam(NamedTuple):
    position: int
    step: str
    ref: ContextRef
    replaying: bool


class RunScript(NamedTuple):
    position: int
    prompt: Prompt


Question: TypeAlias = RunTeam | RunScript | Request


# From the driver. `run` is a number that the driver gives each execution.


class Define(NamedTuple):
    digest: str
    definition: Parcel


class Forget(NamedTuple):
    digest: str


class Open(NamedTuple):
    run: int
    ticket: Ticket


class Deliver(NamedTuple):
    run: int
    digest: str
    assignment: Assignment


class Cancel(NamedTuple):
    run: int
    message_id: str


class Answered(NamedTuple):
    question_id: int
    answer: Any
    error: RetinueError | None


class Close(NamedTuple):
    run: int


# Either way.


class Classes(NamedTuple):
    """Values travel as JSON through the store. The classes that they name travel here."""

    run: int
    classes: dict[str, Parcel]


# To the driver.


class Defined(NamedTuple):
    digest: str
    error: RetinueError | None
    holder: str
    pid: int


class Replied(NamedTuple):
    run: int
    reply: Message
    summary: PastTask | None


class Happened(NamedTuple):
    run: int
    event: Event


class Asked(NamedTuple):
    run: int
    message_id: str
    question_id: int
    question: Question


class Withdrawn(NamedTuple):
    question_id: int


class Host:
    def __init__(
        self,
        store: Store,
        send: Callable[[Any], None],
        wrap: Callable[[Any], Parcel],
        isolation: Isolation | None,
    ) -> None:
        self.id = secrets.token_hex(6)
        self.store = store
        self.send = send
        self.wrap = wrap
        self.isolation = isolation
        self.questions: dict[int, asyncio.Future[Any]] = {}
        self.question_ids = itertools.count()
        self._models = Models()
        self._residents: dict[str, Resident] = {}
        self._leaving: dict[str, asyncio.Event] = {}
        self._guests: dict[int, _Guest] = {}
        self._background: set[asyncio.Task[None]] = set()

    def receive(self, item: object) -> None:
        match item:
            case Deliver(run, digest, assignment):
                self._guests[run].take(self._residents[digest], assignment)
            case Open(run, ticket):
                self._guests[run] = _Guest(self, run, ticket)
            case Close(run):
                self._guests.pop(run).close()
            case Cancel(run, message_id):
                self._guests[run].cancel(message_id)
            case Classes(run, classes):
                self._guests[run].learn(classes)
            case Answered(id, answer, error):
                if (question := self.questions.get(id)) and not question.done():
                    question.set_exception(error) if error else question.set_result(answer)
            case Define(digest, definition):
                self._leaving[digest] = asyncio.Event()
                self.spawn(self._lodge(digest, definition, self._leaving[digest]))
            case Forget(digest):
                self._residents.pop(digest, None)
                self._leaving.pop(digest).set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def aclose(self) -> None:
        for guest in self._guests.values():
            guest.close()
        for leaving in self._leaving.values():
            leaving.set()
        if self._background:
            await asyncio.wait(self._background, timeout=5)
        await self._models.client.aclose()

    async def _lodge(self, digest: str, definition: Parcel, leaving: asyncio.Event) -> None:
        """One task opens a role's `deps` and closes them, as some context managers require."""
        try:
            role, routes = definition.open()
            resident = Resident(role, routes, self._models)
            await resident.open()
        except Exception as error:
            known = error if isinstance(error, RetinueError) else None
            refusal = known or ConfigError(
                f"A role could not be loaded in its actor: {without_secrets(describe(error))}"
            )
            self.send(Defined(digest, refusal, self.id, os.getpid()))
            return
        if not leaving.is_set():
            self._residents[digest] = resident
            self.send(Defined(digest, None, self.id, os.getpid()))
        await leaving.wait()
        try:
            await resident.aclose()
        except Exception as error:
            logger.warning(
                "Closing the deps of %s failed: %s", role.name, without_secrets(describe(error))
            )


class _Guest:
    """One run in one host."""

    def __init__(self, host: Host, run: int, ticket: Ticket) -> None:
        self._host = host
        self._run = run
        self.isolation = host.isolation
        journal = Journal(host.store, ticket.run_id, ticket.epoch)
        # Reservation ids are unique in the whole store, and start with the host's for its death.
        guard = Guard(journal, ticket.budget, f"{host.id}.{run}", self.emit)
        self._codec = Codec()
        self._visit = Visit(ticket, Board(journal, self._codec), guard, self)
        self._known_to_driver: set[str] = set()
        self._residents: set[Resident] = set()
        self._working: dict[str, tuple[Task, asyncio.Task[None]]] = {}
        self._results: dict[str, Message] = {}

    def take(self, resident: Resident, assignment: Assignment) -> None:
        id = assignment.message.id
        if id in self._results:
            self._host.send(Replied(self._run, self._results[id], None))
        elif id not in self._working:  # the first one's reply serves a duplicate too
            if resident not in self._residents:
                self._residents.add(resident)
                self._codec.types |= resident.classes
                self._known_to_driver |= resident.classes.keys()
            task = Task(resident, self._visit, assignment)
            work = self._host.spawn(self._work(task))
            work.add_done_callback(partial(self._if_never_started, task))
            self._working[id] = task, work

    def cancel(self, message_id: str) -> None:
        if message_id in self._working:
            task, work = self._working[message_id]
            task.is_cancelled = True
            work.cancel()

    def learn(self, classes: dict[str, Parcel]) -> None:
        self._known_to_driver |= classes.keys()
        learn_classes(self._codec, classes)

    def close(self) -> None:
        for message_id in self._working:
            self.cancel(message_id)
        self._visit.guard.close()

    def emit(self, event: Event) -> None:
        self._host.send(Happened(self._run, event))

    async def run_team(self, task: Task, index: int, step: str, ref: ContextRef) -> ContextRef:
        result: ContextRef = await self._ask(task, RunTeam(index, step, ref, task.replaying))
        return result

    async def run_script(self, task: Task, position: int, prompt: Prompt) -> Answer:
        answer: Answer = await self._ask(task, RunScript(position, prompt))
        return answer

    async def consult(self, task: Task, request: Request) -> Any:
        return await self._ask(task, request)

    async def _work(self, task: Task) -> None:
        reply = await handle(task)
        del self._working[task.step]
        if reply.type == "result":
            self._results[task.step] = reply
        self._share_classes()
        items = task.duty.size if isinstance(task.duty, Pack) else 1
        self._host.send(Replied(self._run, reply, task.tally.summary(items)))

    def _if_never_started(self, task: Task, work: asyncio.Task[None]) -> None:
        """Every message gets a reply, even if its task was cancelled before its first line."""
        message = task.message
        if self._working.get(message.id) == (task, work):
            del self._working[message.id]
            error = None if work.cancelled() else work.exception()
            cancelled = Stop(Cause.CANCELLED, f"{message.recipient} was cancelled.")
            stop = Stop.of(error or cancelled, message.recipient)
            self._host.send(Replied(self._run, reply_to(message, stop), None))

    async def _ask(self, task: Task, question: Question) -> Any:
        host, id = self._host, next(self._host.question_ids)
        host.questions[id] = asyncio.get_running_loop().create_future()
        self._share_classes()
        host.send(Asked(self._run, task.step, id, question))
        try:
            return await host.questions[id]
        except asyncio.CancelledError:
            host.send(Withdrawn(id))
            raise
        finally:
            del host.questions[id]

    def _share_classes(self) -> None:
        if new := self._codec.types.keys() - self._known_to_driver:
            self._known_to_driver |= new
            classes = {name: self._host.wrap(self._codec.types[name]) for name in new}
            self._host.send(Classes(self._run, classes))


def learn_classes(codec: Codec, classes: dict[str, Parcel]) -> None:
    for name, parcel in classes.items():
        if name not in codec.types:
            try:
                codec.types[name] = codec.loaded(name) or parcel.open()
            except Exception as error:  # it matters only if a value of that class is read here
                logger.debug("The class %s could not be loaded: %s", name, describe(error))
