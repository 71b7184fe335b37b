"""The driver's part in memory: serving a run's roles, and keeping its turn once it has ended."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from retinue.blackboard.board import Board
from retinue.coordinator.memory.guarded_call import BillingContext, GuardedCall
from retinue.coordinator.memory.knowledge_service import KnowledgeService, require_price
from retinue.coordinator.memory.local_chroma import OpenChroma, open_locally
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.cost.reservations.guard import Guard, forfeit
from retinue.journal.topics import START, warning
from retinue.journal.transcript.stored import SUMMARY_STEP
from retinue.journal.transcript.writer import RequestLog, SharedParts
from retinue.memory.conversation import ConversationLog, StoredConversation, StoredTurn, comment_in
from retinue.memory.knowledge import KnowledgeRequest
from retinue.memory.summary import Summariser
from retinue.models.caller import Models, ModelTarget
from retinue.models.model import Model
from retinue.models.scripted import ScriptedModel
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import (
    ConfigError,
    ModelError,
    RetinueError,
    Stop,
    StoreError,
    clip,
    describe,
)
from retinue.protocol.events import Event
from retinue.protocol.messages import ContextRef
from retinue.roles.execution.task import Assignment, RunConfig
from retinue.roles.prompting.history import HISTORY_REF
from retinue.roles.role import Role
from retinue.store.base import Claim, Commit, Hold, Settlement, Store
from retinue.store.journal import Journal
from retinue.util.concurrency.tasks import BackgroundTasks

logger = logging.getLogger("retinue")

_LEASE_MARGIN = 30


class MemoryServices:
    """What the runs of one runtime share."""

    def __init__(self, store: Store, open_chroma: OpenChroma = open_locally) -> None:
        self.models = Models()
        self.knowledge = KnowledgeService(store, self.models, open_chroma)
        self.summaries = BackgroundTasks()

    async def aclose(self) -> None:
        await self.summaries.wait()
        await self.knowledge.aclose()
        await self.models.client.aclose()


class RunMemory:
    def __init__(
        self,
        services: MemoryServices,
        resolved: ResolvedTeam,
        board: Board,
        config: RunConfig,
        emit: Callable[[Event], None],
    ) -> None:
        self._resolved = resolved
        self._board = board
        self._config = config
        self._emit = emit
        self._services = services
        self._guard: Guard | None = None

    async def open(self) -> None:
        for role in self._resolved.roles.values():
            if knowledge := role.memory and role.memory.knowledge:
                require_price(knowledge, self._config.budget)
                with suppress(StoreError):  # an outage is met again, and reported, by the task
                    await self._services.knowledge.prepare(knowledge)

    async def consult(self, assignment: Assignment, request: KnowledgeRequest) -> Any:
        """The user is the run's own: nothing that a role sends can name another."""
        message = assignment.message
        role = self._resolved.roles[message.recipient]
        knowledge = role.memory and role.memory.knowledge
        assert knowledge
        if role.learn:  # it picks its results from twice as many
            knowledge = replace(knowledge, results=2 * knowledge.results)
        self._guard = self._guard or _guard_of(self._board.journal, self._config, self._emit)
        billing = BillingContext(self._guard, message.recipient, message.id, assignment.held_back)
        user = self._config.scope.user
        return await self._services.knowledge.serve(
            knowledge, request, user, billing, warn=self._warn
        )

    def _warn(self, text: str) -> None:
        self._board.journal.note(warning(text))

    async def open_turn(self, task: ContextRef, began: float) -> None:
        """Lets later turns know what "that order" may mean, even if this one never completes."""
        if any(role.memory and role.memory.relations for role in self._resolved.roles.values()):
            store, scope = self._board.journal.store, self._config.scope
            turn = await self._turn(task, "", began)
            await scope.write(store, ConversationLog.of(store, scope).opening_record(turn))

    async def keep_turn(self, task: ContextRef, output: ContextRef, began: float) -> None:
        """Returns once the turn is stored and any summary is reserved, but not yet written."""
        store, scope = self._board.journal.store, self._config.scope
        role, log = SummarisingRole.of(self._resolved), ConversationLog.of(store, scope)
        await log.sweep()
        turn = await self._turn(task, (await self._board.read(output)).text, began)
        await scope.write(store, log.record(turn))
        if role.summariser.due((await log.read()).turns):
            job = _SummaryJob(self._board.journal, self._config, self._services.models, role)
            await job.until_reserved(self._services.summaries.start(job.run()))

    async def _turn(self, task: ContextRef, reply: str, began: float) -> StoredTurn:
        said = (await self._board.read(task)).text
        history = (await self._board.read(HISTORY_REF)).data if self._config.has_history else []
        repeats = None
        if comment := comment_in(history):
            stored = await ConversationLog.of(self._board.journal.store, self._config.scope).read()
            said = f"{said}\n{comment}"
            repeats = next((each.began for each in stored.repeated_by(history)), 0)
        lifetime = SummarisingRole.of(self._resolved).summariser.memory.lifetime
        turn = StoredTurn.of(self._config.nonce, said, reply, float(lifetime), began)
        return replace(turn, repeats=repeats)

    def close(self) -> None:
        if self._guard:
            self._guard.close()


class _SummaryJob:
    def __init__(
        self, journal: Journal, config: RunConfig, models: Models, role: SummarisingRole
    ) -> None:
        self._journal = journal
        self._key = config.keys.get(role.target.model)
        self._guard = _guard_of(journal, config, lambda _: None)  # the run's stream will have ended
        self._models = models
        self._role = role
        self._log = log = ConversationLog.of(journal.store, config.scope)
        self._has_left = asyncio.Event()
        # One summary of a conversation at a time. Only its open hold can write it, so one that
        # arrives after its user was forgotten is dropped.
        self._id = secrets.token_hex(8)
        seconds = role.target.model.timeout + role.summariser.memory.timeout
        claim = Claim(log.space, log.topic.name, 1, 1, consumed=False)
        self._hold = Hold(f"summary/{self._id}", log.space, [claim], seconds + _LEASE_MARGIN)

    async def until_reserved(self, work: asyncio.Task[None]) -> None:
        seconds = self._role.summariser.memory.timeout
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

    async def _summarise(self, conversation: StoredConversation) -> None:
        (_, target, summariser), log = self._role, self._log
        if not (turns := summariser.due(conversation.turns)):
            return
        answer = await self._ask(summariser.prompt(conversation.summary, turns))
        text = clip(answer.text.strip(), summariser.room)
        is_long_enough = answer.finish == "length" and text != answer.text.strip()
        if not (text and (answer.finish == "stop" or is_long_enough)):
            await self._report(f"{target.model.name} gave no whole summary.")
            return
        summary = conversation.folded(self._id, turns, text)
        entry = log.record(summary)
        await log.store.commit(
            Commit(log.space, settlements=[Settlement(self._hold.id, [0], entry)])
        )
        if (await log.store.get(log.space, [entry.id]))[0] is not None:
            await log.remove(summary.replaces)

    async def _ask(self, prompt: Prompt) -> Answer:
        name, target, _ = self._role
        request = GuardedCall(BillingContext(self._guard, name, SUMMARY_STEP), self._send)
        try:
            answer = await request.call(self._models, target, prompt)
        except (Stop, ModelError) as error:
            await self._record(request.request_id, prompt, error)
            raise
        await self._record(request.request_id, prompt, answer)
        return answer

    async def _record(self, request_id: str, prompt: Prompt, outcome: Answer | Exception) -> None:
        """The run has ended by now, and nothing may be left of it if it has been deleted."""
        (name, target, _), run = self._role, self._journal
        journal = Journal(run.store, run.run_id, run.epoch)
        if not request_id or await journal.get(START, "start") is None:
            return
        log = RequestLog(SharedParts(journal, [self._key]), name, SUMMARY_STEP)
        log.kind = "summary"
        log.sent(request_id, target.model, target.capped(prompt), outcome)
        await journal.commit()
        if await journal.get(START, "start") is None:  # it was deleted in that moment
            await journal.store.drop(journal.space)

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


def _guard_of(journal: Journal, config: RunConfig, on_charge: Callable[[Any], None]) -> Guard:
    holder = f"memory-{secrets.token_hex(6)}"
    return Guard(journal, config.budget, holder, on_charge)


class SummarisingRole(NamedTuple):
    """The first role that sees the conversation. Its settings and its model keep it."""

    name: str
    target: ModelTarget
    summariser: Summariser

    @classmethod
    def of(cls, resolved: ResolvedTeam) -> SummarisingRole:
        for role in resolved.roles.values():
            if isinstance(role, Role) and role.memory and role.memory.conversation:
                target = resolved.targets[role.name][0]
                if target.model.batch:  # the next turn cannot wait a day for its summary
                    live = replace(target.model, batch=False)
                    target = ModelTarget(live, live.resolved())
                # The role's own cap, since a model that reasons needs more than the summary's size.
                caps = (
                    role.limits.output_tokens,
                    target.profile.max_output_tokens,
                    (target.profile.context_window or 0) // 4,
                )
                return cls(role.name, target, Summariser(role.memory, min(filter(None, caps))))
        raise ConfigError(
            f"No role of {resolved.team.name} would see the conversation. "
            "Give one memory=Memory(conversation=True)."
        )
