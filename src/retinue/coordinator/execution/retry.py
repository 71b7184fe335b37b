"""A resume that redoes kept failures. A finished task is done again only if its input changed."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from retinue.blackboard.board import Board, is_result, is_working, result_ref, step_of
from retinue.journal import step_ids
from retinue.journal.item_refs import ItemRefs
from retinue.journal.losses import read_failures
from retinue.journal.records import Attachments, FanOutRecord, Pending, RetryStarted, RunState
from retinue.journal.replies import finished, origin_of
from retinue.journal.topics import (
    FAN_OUTS,
    INTENTS,
    MARKS,
    MESSAGES,
    OBSERVATIONS,
    RETRIES,
    entries_of,
    warning,
)
from retinue.protocol.errors import Stop
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause, Status
from retinue.roles.execution.approvals import decide_or_stop
from retinue.roles.execution.task import Assignment
from retinue.roles.planning.lead import ToolStepTask
from retinue.roles.role import BaseRole, FunctionRole
from retinue.roles.team import walk
from retinue.store.base import Record
from retinue.store.journal import Journal, Topic
from retinue.util.text import counted

Deliver = Callable[[BaseRole[Any], Assignment], Awaitable[ContextRef | None]]


class _Attempt(NamedTuple):
    """The latest time that a step was given to a role."""

    id: str
    role: str
    task: ContextRef
    attached: ContextRef | tuple[tuple[str, ContextRef], ...]
    redoes: dict[str, Any]
    """The part of its message that says so."""


class _Visit(NamedTuple):
    """A step that a retry came to, and so one that still counts."""

    step: str
    is_skipped: bool
    """Whether its result was kept, so that the steps within it count without a visit."""


async def retry_record(board: Board, state: RunState, roles: Iterable[str]) -> Record | None:
    """None if there is nothing to redo."""
    failures = await read_failures(board.journal, state)  # a topology's own have no task
    if not (failures or await _unfinished(board.journal)):
        return None
    earlier = await board.journal.all(RETRIES)
    written = {role: await _written(board, role) for role in roles}
    if earlier and not (state.ending and state.ending.status is Status.COMPLETED):
        written = earlier[-1].written  # their readers have yet to see what that retry wrote
    return RETRIES.record(len(earlier) + 1, RetryStarted(len(earlier) + 1, written, time.time()))


class Retry:
    """Stands between the topologies and the dispatcher."""

    def __init__(self, board: Board, started: RetryStarted, deliver: Deliver) -> None:
        self.number = started.number
        self._board = board
        self._written = started.written
        self._deliver = deliver
        self._attempts: dict[str, _Attempt] = {}
        """Those that neither a fan-out's record nor the step's own message tells."""
        self._fan_outs: defaultdict[str, list[tuple[FanOutRecord, int, ItemRefs | None]]] = (
            defaultdict(list)
        )
        self._unfinished: list[str] = []
        self._effects: list[tuple[str, str, str]] = []
        self._replanned: dict[str, int] = {}
        """For each planner whose lead has reviewed again, the first round that it reviewed."""
        self._visits = Topic(f"visits{started.number}", _Visit)

    async def load(self) -> None:
        board = self._board
        self._unfinished = await _unfinished(board.journal)
        self._effects = [(e.round, e.role, e.tool) for e in await board.journal.all(INTENTS)]
        for record in await board.journal.all(FAN_OUTS):
            if record.result:
                self._add_fan_out(record, (await board.parts(record.task)).count, None)
            elif record.finished:
                count = record.finished[-1].stop
                self._add_fan_out(record, count, ItemRefs(record.step, count, record.finished))
        async for messages in board.journal.pages(MESSAGES):
            for message in messages:
                if message.type == "pack":
                    await self._add_pack(message)
                elif message.type == "task" and (step := origin_of(message)) != message.id:
                    self._attempts[step] = _attempt_of(message)
                elif message.type == "task":
                    self._attempts.pop(message.id, None)

    def _add_fan_out(self, record: FanOutRecord, count: int, done: ItemRefs | None) -> None:
        self._fan_outs[record.step].append((record, count, done))
        if step_ids.is_shortened(step_ids.child(record.step, count)):  # it names no fan-out
            for n in range(count):
                if attempt := self._as_an_item(record.step, n):
                    self._attempts[attempt.id] = attempt

    async def _add_pack(self, message: Message) -> None:
        pack = Attachments.decode(await self._board.read(ContextRef(**message.payload["brief"])))
        for id, task in pack.items:
            attempt = _Attempt(id, message.recipient, task, tuple(pack.attached), {})
            if id in self._attempts or attempt != self._by_a_fan_out(id):
                self._attempts[id] = attempt

    async def _attempt_at(self, step: str) -> _Attempt | None:
        if (attempt := self._attempts.get(step)) and attempt.redoes:
            return attempt
        message = await self._board.journal.get(MESSAGES, step)
        if message and message.type == "task":
            return _attempt_of(message)
        # An item that was answered in a pack, or by another model, has no task of its own.
        return attempt or self._by_a_fan_out(step)

    def _by_a_fan_out(self, step: str) -> _Attempt | None:
        fan_out, _, label = step.rpartition(".")
        return self._as_an_item(fan_out, int(label)) if label.isdecimal() else None

    def _as_an_item(self, fan_out: str, n: int) -> _Attempt | None:
        for record, count, done in self._fan_outs.get(fan_out, ()):
            if n < count and (done is None or n in done):
                id = step_ids.child(fan_out, n)
                return _Attempt(id, record.member, record.task.part(n), record.attached, {})
        return None

    async def deliver(self, role: BaseRole[Any], assignment: Assignment) -> ContextRef | None:
        message = assignment.message
        earlier, step = await self._attempt_at(message.id), message.id
        is_stale = await self._is_stale(role, earlier, assignment)
        if is_stale and not await self._may_redo(role, earlier, assignment):
            is_stale = False
            if earlier is None or await self._was_other_work(earlier, assignment):
                raise Stop(Cause.REJECTED, f"A person chose not to run {role.name} again.")
        id, redoes = (earlier.id, earlier.redoes) if earlier else (step, {})
        latest = await self._board.latest(result_ref(role.name, step))
        if earlier and is_stale:
            id = step_ids.redo(step, self.number)
            redoes = {"redoes": step, "version": latest.version + 1 if latest else 1}
        if redoes and (review := step_ids.split_review(step)):
            self._replanned.setdefault(*review)
        is_skipped = bool(role.members and await finished(self._board.journal, id))
        self._board.journal.note(self._visits.record(step, _Visit(step, is_skipped)))
        if latest and not redoes:
            return latest
        message = message.model_copy(update={"id": id, "payload": message.payload | redoes})
        return await self._deliver(role, assignment._replace(message=message))

    async def warn_of_leftovers(self, roles: Iterable[BaseRole[Any]]) -> None:
        """A step that the retry no longer came to keeps its result, which `reads` still shows."""
        journal = self._board.journal
        await journal.commit()  # the last visits are only noted
        if not (readers := [(role, name) for role in roles for name in role.reads]):
            return
        skipped: set[str] = set()
        async for visits in journal.pages(self._visits):
            skipped.update(each.step for each in visits if each.is_skipped)

        async def is_gone(step: str) -> bool:
            return (
                skipped.isdisjoint(step_ids.ancestors(step))
                and not (skipped and step_ids.is_shortened(step))
                and await journal.get(self._visits, step) is None
                and await self._attempt_at(step) is not None
            )

        for role, name in readers:
            keys = list(await self._board.versions(name))
            if count := sum([await is_gone(step_of(key)) for key in keys if is_result(key)]):
                text = (
                    f"{role.name} reads {name}, which still holds {counted(count, 'result')} "
                    "that the retry replaced or dropped. Use a new run to leave them out."
                )
                journal.note(warning(text))

    async def _is_stale(
        self, role: BaseRole[Any], earlier: _Attempt | None, assignment: Assignment
    ) -> bool:
        message = assignment.message
        journal, step = self._board.journal, message.id
        if earlier and earlier.id == step_ids.redo(step, self.number):
            return False  # this retry began it, and was then interrupted
        # What a namespace holds moves on as the retry does, so the first verdict must stand.
        mark = step_ids.within(step, f"stale{self.number}")
        reads = _read_within(role)
        if reads and (is_stale := await journal.get(MARKS, mark)) is not None:
            return is_stale
        if earlier is None:
            # A call is named by its content, so a changed one looks like a first time.
            is_stale = bool(await self._effects_before(role, None, assignment))
        else:
            others = [name for name in reads if name in self._written and name != role.name]
            is_stale = (
                await self._was_other_work(earlier, assignment)
                or await self._input(earlier) != await self._input(_attempt_of(message))
                or any([await self._has_grown(name) for name in others])
                or await self._left_work_undone(role, step, earlier)
            )
        if reads:
            await journal.commit(MARKS.record(mark, is_stale))
        return is_stale

    async def _has_grown(self, namespace: str) -> bool:
        versions = await self._board.versions(namespace)  # its reader holds all of it anyway
        written = sum(len(each) for key, each in versions.items() if not is_working(key))
        return written > self._written[namespace]

    async def _was_other_work(self, earlier: _Attempt, assignment: Assignment) -> bool:
        """A new plan may give a step's number to another role, or to another tool."""
        if earlier.role != assignment.message.recipient:
            return True
        if not isinstance(assignment.kind, ToolStepTask):
            return False
        first = step_ids.tool_round(step_ids.within(earlier.id, "call"), 1)
        seen = await self._board.journal.get(OBSERVATIONS, first)
        return seen is not None and seen.tool != assignment.kind.tool

    async def _left_work_undone(self, role: BaseRole[Any], step: str, earlier: _Attempt) -> bool:
        """Whether a function role finished although one of the teams that it ran did not."""
        if not (role.members and any(step_ids.may_lie_within(id, step) for id in self._unfinished)):
            return False
        return await finished(self._board.journal, earlier.id) is not None

    async def _input(self, attempt: _Attempt) -> list[Any]:
        board, attached = self._board, attempt.attached
        if isinstance(attached, ContextRef):
            attached = tuple(Attachments.decode(await board.read(attached)).attached)
        return [
            await board.read(attempt.task),
            [(label, await board.read(ref)) for label, ref in attached],
        ]

    async def _effects_before(
        self, role: BaseRole[Any], earlier: _Attempt | None, assignment: Assignment
    ) -> list[str]:
        """The tools whose side effects this task could repeat."""
        step, kind = assignment.message.id, assignment.kind
        if not isinstance(role, FunctionRole):
            places = [earlier.id if earlier else next(iter(step_ids.callers_of(step)), None)]
        elif earlier:
            places = []  # its calls keep their ids, and its own log checks them
        else:  # the log of a function that called it does too, but a user's topology keeps none
            callers = step_ids.callers_of(step)[-1:]
            places = [each for each in callers if not await self._attempt_at(each)]
        within = tuple(f"{place}{mark}" for place in places if place for mark in ":.")
        names = {each.name for each in walk(role)}
        return [
            tool
            for round, by, tool in self._effects
            if by in names
            and (not isinstance(kind, ToolStepTask) or tool == kind.tool)
            and (round.startswith(within) or self._are_replanned(step, round))
        ]

    def _are_replanned(self, *ids: str) -> bool:
        """Whether all follow one review that was redone, whose new plan may renumber the work."""
        return any(
            all(step_ids.round_within(planner, id) > reviewed for id in ids)
            for planner, reviewed in self._replanned.items()
        )

    async def _may_redo(
        self, role: BaseRole[Any], earlier: _Attempt | None, assignment: Assignment
    ) -> bool:
        step = assignment.message.id
        if not (tools := await self._effects_before(role, earlier, assignment)):
            return True
        text = (
            f"{role.name} has new input, but has already called {tools[0]}, which has side "
            "effects. Approve to run it again, or reject to keep its earlier output."
        )
        id = step_ids.pending(step_ids.redo(step, self.number))
        decision = await decide_or_stop(self._board.journal, Pending(id, "redo", role.name, text))
        if not decision.approved:
            kept = f"{role.name} was not run again, so its output leaves out what the retry redid."
            self._board.journal.note(warning(kept))
        return decision.approved


def _read_within(role: BaseRole[Any]) -> set[str]:
    """The namespaces that a role reads, or that the teams which it runs do."""
    return {name for each in walk(role) if isinstance(each, BaseRole) for name in each.reads}


def _attempt_of(message: Message) -> _Attempt:
    assert message.context_ref
    payload = message.payload
    attached = ContextRef(**payload["brief"]) if "brief" in payload else ()
    redoes: dict[str, Any] = {key: payload[key] for key in ("redoes", "version") if key in payload}
    return _Attempt(message.id, message.recipient, message.context_ref, attached, redoes)


async def _unfinished(journal: Journal) -> list[str]:
    """The steps whose latest task has no result. A task is stored before its result."""
    step_of_task: dict[str | None, str] = {}
    latest: dict[str, str] = {}
    async for messages in journal.pages(MESSAGES):
        for each in messages:
            if each.type == "task":
                step_of_task[each.id], latest[origin_of(each)] = origin_of(each), each.id
            elif each.type == "result":
                step = step_of_task.pop(each.reply_to, None)
                if step and latest.get(step) == each.reply_to:
                    del latest[step]
    return list(latest)


async def _written(board: Board, namespace: str) -> int:
    pages = board.journal.pages(entries_of(namespace))
    return sum([sum(not is_working(entry.key) for entry in page) async for page in pages])
