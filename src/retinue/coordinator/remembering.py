"""The driver's part in memory: serving a run's roles, and keeping its turn once it has ended."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from retinue.coordinator.errand import Errand, Payment
from retinue.coordinator.librarian import Librarian, require_price
from retinue.coordinator.memory_cost import Keeper
from retinue.cost.guard import Guard, forfeit
from retinue.memory.conversation import Log, Transcript, Turn
from retinue.memory.knowledge import Request
from retinue.memory.scope import Scope
from retinue.models.caller import Models
from retinue.models.model import Model
from retinue.models.scripted import ScriptedModel
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import ModelError, RetinueError, StoreError, clip, describe
from retinue.protocol.messages import ContextRef
from retinue.roles.recall import warning
from retinue.roles.task import Assignment
from retinue.store.base import Claim, Commit, Hold, Settlement, Store

if TYPE_CHECKING:
    from retinue.coordinator.execution import Execution

logger = logging.getLogger("retinue")

_LEASE_MARGIN = 30


class Memories:
    """What the runs of one runtime share."""

    def __init__(self, store: Store, connect: Callable[[], Awaitable[None]] | None = None) -> None:
        self.models = Models()
        self.librarian = Librarian(store, self.models, connect)
        self.summaries: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        if self.summaries:
            await asyncio.wait(self.summaries)
        await self.librarian.aclose()
        await self.models.client.aclose()


class RunMemory:
    def __init__(self, execution: Execution, memories: Memories) -> None:
        self._execution = execution
        self._memories = memories
        self._guard: Guard | None = None

    async def open(self) -> None:
        for role in self._execution.cast.roles.values():
            if knowledge := role.memory and role.memory.knowledge:
                require_price(knowledge, self._execution.ticket.budget)
                with suppress(StoreError):  # an outage is met again, and reported, by the task
                    await self._memories.librarian.prepare(knowledge)

    async def consult(self, assignment: Assignment, request: Request) -> Any:
        """The user is the run's own: nothing that a role sends can name another."""
        execution, message = self._execution, assignment.message
        memory = execution.cast.roles[message.recipient].memory
        assert memory and memory.knowledge
        self._guard = self._guard or _guard_of(execution, execution.emit)
        payment = Payment(self._guard, message.recipient, message.id, assignment.held_back)
        user = execution.ticket.scope.user
        return await self._memories.librarian.serve(memory.knowledge, request, user, payment)

    async def keep_turn(self, task: ContextRef, output: ContextRef) -> None:
        """Returns once the turn is stored and any summary is reserved, but not yet written."""
        execution = self._execution
        store, scope = execution.journal.store, execution.ticket.scope
        keeper, log = Keeper.of(execution.cast), Log.of(store, scope)
        memory = keeper.summariser.memory
        await log.sweep()
        said, reply = [(await execution.board.read(ref)).text for ref in (task, output)]
        turn = Turn.of(execution.ticket.nonce, said, reply, float(memory.lifetime))
        await scope.write(store, log.record(turn))
        if keeper.summariser.due((await log.read()).turns):
            job = _SummaryJob(execution, self._memories.models, keeper, scope)
            work = asyncio.create_task(job.run())
            self._memories.summaries.add(work)
            work.add_done_callback(self._memories.summaries.discard)
            await job.until_reserved(work)

    def close(self) -> None:
        if self._guard:
            self._guard.close()


class _SummaryJob:
    def __init__(self, execution: Execution, models: Models, keeper: Keeper, scope: Scope) -> None:
        self._journal = execution.journal
        self._key = execution.ticket.keys.get(keeper.route.model)
        self._guard = _guard_of(execution, lambda _: None)  # the run's stream will have ended
        self._models = models
        self._keeper = keeper
        self._log = log = Log.of(execution.journal.store, scope)
        self._has_left = asyncio.Event()
        # One summary of a conversation at a time. Only its open hold can write it, so one that
        # arrives after its user was forgotten is dropped.
        self._id = secrets.token_hex(8)
        seconds = keeper.route.model.timeout + keeper.summariser.memory.timeout
        claim = Claim(log.space, log.topic, 1, 1, consumed=False)
        self._hold = Hold(f"summary/{self._id}", log.space, [claim], seconds + _LEASE_MARGIN)

    async def until_reserved(self, work: asyncio.Task[None]) -> None:
        seconds = self._keeper.summariser.memory.timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(float(seconds)):
                await self._has_left.wait()
        if not self._has_left.is_set():
            work.cancel()
            await asyncio.wait([work])
            await self._report(f"It got no turn at the model within {seconds:g} s.")

    async def run(self) -> None:
        store, space = self._log.store, self._log.space
        try:
            try:
                await forfeit(
                    store, [h for h in await store.holds(expired=True) if h.space == space]
                )
                if await store.commit(Commit(space, holds=[self._hold])) is None:
                    await self._summarise(await self._log.read())
            finally:
                await forfeit(store, [self._hold])
        except Exception as error:
            await self._report(describe(error))
        finally:
            self._guard.close()
            self._has_left.set()

    async def _summarise(self, transcript: Transcript) -> None:
        (name, route, summariser), log = self._keeper, self._log
        if not (turns := summariser.due(transcript.turns)):
            return
        errand = Errand(Payment(self._guard, name, "summary"), self._send)
        answer = await errand.call(
            self._models, route, summariser.prompt(transcript.summary, turns)
        )
        text = clip(answer.text.strip(), summariser.room)
        is_long_enough = answer.finish == "length" and text != answer.text.strip()
        if not (text and (answer.finish == "stop" or is_long_enough)):
            await self._report(f"{route.model.name} gave no whole summary.")
            return
        summary = transcript.folded(self._id, turns, text)
        entry = log.record(summary)
        await log.store.commit(
            Commit(log.space, settlements=[Settlement(self._hold.id, [0], entry)])
        )
        if (await log.store.get(log.space, [entry.id]))[0] is not None:
            await log.remove(summary.replaces)

    async def _send(self, model: Model, prompt: Prompt, on_sent: Callable[[], None]) -> Answer:
        self._has_left.set()
        try:
            if isinstance(model, ScriptedModel):
                on_sent()
                return await model.answer(prompt)
            return await self._models.client.send(model, prompt, key=self._key, on_sent=on_sent)
        except ModelError as error:  # a retry would need a reservation after the run has ended
            raise ModelError(str(error), kind="rejected", maybe_billed=error.maybe_billed) from None

    async def _report(self, cause: str) -> None:
        text = f"The conversation was not summarised, so its turns are kept for now. {cause}"
        logger.warning("Run %s: %s", self._journal.run_id, text)
        with suppress(RetinueError):
            await self._journal.commit(warning(text))


def _guard_of(execution: Execution, on_charge: Callable[[Any], None]) -> Guard:
    holder = f"memory-{secrets.token_hex(6)}"
    return Guard(execution.journal, execution.ticket.budget, holder, on_charge)
