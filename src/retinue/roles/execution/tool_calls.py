"""Tool calls within a run: paid for, approved, journaled, and never repeated by accident."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic_core import to_json, to_jsonable_python

from retinue.blackboard.board import working_ref
from retinue.blackboard.files import Held
from retinue.blackboard.values import Value
from retinue.cost.money import to_nanos
from retinue.cost.reservations.guard import Reservation, SpendRequest
from retinue.files.file import File, FileInfo, as_label, known_by_label
from retinue.journal import step_ids
from retinue.journal.records import Pending, SideEffect
from retinue.journal.topics import (
    EFFECTS,
    INTENTS,
    OBSERVATIONS,
    PENDING,
    TOOLS,
    checkpoints,
    warning,
)
from retinue.learning.evidence import Subject
from retinue.protocol.chat import Usage
from retinue.protocol.errors import BoardError, Stop, clip, describe
from retinue.protocol.events import ToolUsed
from retinue.protocol.status import Cause
from retinue.roles.execution import learned
from retinue.roles.execution.approvals import quoted
from retinue.roles.execution.functions.call_log import CallLog
from retinue.roles.execution.functions.own_threads import watching_threads
from retinue.roles.execution.screening import screen_result
from retinue.roles.execution.task import Task
from retinue.store.base import Record
from retinue.tools.contract import SAFE_MODE
from retinue.tools.controls import Controls
from retinue.tools.failures import REFUSALS, ToolFailure, injected_failure
from retinue.tools.observation import Observation
from retinue.tools.results import as_delivered, files_in, measure_files, recordable
from retinue.tools.tool import Tool
from retinue.util.hashing import digest

_REJECTED = "a person rejected the call."


class JournaledToolCall:
    """One call. It takes another round each time that a person, or a resume, tries it again."""

    def __init__(
        self,
        task: Task,
        id: str,
        tool: str | Tool,
        arguments: dict[str, Any],
        context_for: Callable[[str, str], object],
        files: Sequence[File | FileInfo] = (),
    ) -> None:
        """`files` are those that the arguments may name by their labels."""
        self._files = [f if isinstance(f, File) else task.board.files.file(f) for f in files]
        self._task = task
        self._id = id
        self._tool = tool
        self._name = tool if isinstance(tool, str) else tool.name
        self._arguments = arguments
        self._context_for = context_for
        self.round = ""
        self._unsettled: Reservation | None = None
        self._effects: list[Record] = []

    async def observe(self, *, typed: bool = False, log: CallLog | None = None) -> Observation:
        """The observation's value is a `Value`.

        A `typed` call is made by code. Its result keeps its type, and a failure that the code
        never got past is tried again on resume.
        """
        task = self._task
        for number in itertools.count(1):
            self.round = step_ids.tool_round(self._id, number)
            replayed = await self._replay() if task.replaying else None
            with known_by_label(self._files):
                seen = replayed or await self._make(typed)
            if seen.action == "hand_over":
                decision = await task.ask_person(self._ask_about(seen))
                if decision.approved:
                    continue
                cause = (
                    f"{seen.cause.rstrip('.')}. A person chose not to repeat it. {decision.text}"
                )
                seen = replace(seen, action="revise", cause=cause.strip())
            elif (
                replayed and typed and not seen.ok and not await was_handled(task, self.round, log)
            ):
                continue
            break
        if task.role.screen and task.message.type != "undo":
            seen = await self._screened(seen)
        outcome = seen.advice() or seen.value.text
        task.trace(f"{self._name}({clip(to_json(self._arguments).decode(), 150)}) -> {outcome}")
        return seen

    async def cache_scope(self) -> str:
        config = self._task.config
        generation = await config.scope.generation(self._task.journal.store)
        return to_json([config.caller, config.scope.user, generation]).decode()

    async def controls(self) -> Controls:
        return await self._task.controls()

    async def ranked(self, tool: Tool, options: Sequence[Tool]) -> list[Tool] | None:
        by_name = {each.name: each for each in options}
        # Alternatives made of lambdas share a name, so nothing could be learned of each.
        if not (self._task.role.learn and 1 < len(by_name) == len(options)):
            return None
        id = f"{self.round}/{digest(tool.name, sorted(by_name))}"
        subject = Subject("tool", tool.name)
        order = await learned.ranked(self._task, id, subject, [*by_name], tool.name)
        return [by_name[name] for name in order]

    def note_outcome(self, tool: Tool, option: Tool, worked: bool) -> None:
        if self._task.role.learn:
            subject = Subject("tool", tool.name)
            learned.note_choice(self._task, self.round, subject, option.name, worked)

    async def attempt(
        self, tool: Tool, arguments: dict[str, Any], run: Callable[[object], Awaitable[Any]]
    ) -> Any:
        task = self._task
        await self._commit()  # an earlier attempt's reservation must not hold this one up
        controls = await task.controls()
        if await self._needs_approval(tool, controls):
            await self._get_approval(tool, arguments)
        if code := controls.fault(tool):
            raise injected_failure(code, repeatable=tool.repeatable)
        if controls.blocks(tool):  # it was switched back on since the call began
            raise ToolFailure("this run is a trial", code="blocked")
        reservation = await self._reserve(tool)
        key = hashlib.sha256(f"{task.config.nonce}/{self._id}/{tool.name}".encode())
        idempotency_key = key.hexdigest()[:32]
        try:
            if tool.effect:
                intent = SideEffect(
                    self.round, task.name, tool.name, arguments, bool(tool.effect.undo)
                )
                await task.journal.commit(INTENTS.record(intent.id, intent))
            if tool.isolated and (isolation := task.services.isolation):
                result = await isolation.run(task, tool, arguments, idempotency_key)
            else:
                context = self._context_for(f"{self.round}/{tool.name}", idempotency_key)
                with watching_threads(tool.function, tool.name, task.journal):
                    result = await run(context)
        except BaseException:
            if reservation:
                await task.guard.forfeit(reservation)
            raise
        self._unsettled = reservation
        if tool.effect:
            effect = replace(intent, result=recordable(result))
            self._effects.append(EFFECTS.record(effect.id, effect))
        return result

    def _find(self) -> Tool | None:
        toolbox = self._task.loaded.toolbox
        return self._tool if isinstance(self._tool, Tool) else toolbox.find(self._tool)

    async def _screened(self, seen: Observation) -> Observation:
        """A call that was refused before it was made has only our own words to show."""
        tool = self._find()
        is_refused = seen.code in REFUSALS and not seen.attempts
        is_unknown = tool is None and seen.code == "unknown_tool"
        is_rejected = seen.code == "rejected" and seen.cause.startswith(_REJECTED)
        if is_refused or is_unknown or is_rejected:
            return seen
        has_effect = tool is None or any(each.effect for each in tool.reachable())
        return await screen_result(self._task, seen, self._arguments, has_effect=has_effect)

    async def _replay(self) -> Observation | None:
        task = self._task
        if seen := await task.journal.get(OBSERVATIONS, self.round):
            if not seen.ok:
                return seen
            return replace(seen, value=await task.board.read(working_ref(task.name, self.round)))
        tool = self._find()
        for each in tool.reachable() if tool else ():
            intent_id = f"{self.round}/{each.name}"
            intent = await task.journal.get(INTENTS, intent_id) if each.effect else None
            if intent and not each.repeatable:
                cause = f"the run stopped while {each.name} was running"
                return Observation(
                    self._name, False, None, "interrupted", cause, "hand_over", in_doubt=True
                )
        return None

    async def _make(self, typed: bool) -> Observation:
        task, started = self._task, time.time()
        records = []
        try:
            try:
                states = task.session.own_tool_states
                seen = await task.loaded.toolbox.call(self._tool, self._arguments, self, states)
            except _Rejected as rejected:
                seen = Observation(self._name, False, None, "rejected", rejected.reason, "revise")
            if seen.ok:
                try:
                    await measure_files(seen.value)
                    seen = as_delivered(seen, to_code=typed)
                    value = task.board.codec.encode(seen.value) if typed else _as_json(seen.value)
                    records += task.board.stage(
                        working_ref(task.name, self.round), value, task.step
                    )
                    records += map(warning, filter(None, [seen.omission(), seen.substitution()]))
                    seen = replace(seen, value=value)
                except (BoardError, ValueError) as error:
                    cause = f"its result cannot be stored: {describe(error)}"
                    action: Literal["hand_over", "revise"] = (
                        "hand_over" if self._effects else "revise"
                    )
                    seen = Observation(self._name, False, None, "invalid_result", cause, action)
            source = seen.stand_in or seen.served_by
            used = ToolUsed(
                task.name, task.step, seen.tool, seen.ok, seen.code, source, started, time.time()
            )
            records.append(OBSERVATIONS.record(self.round, replace(seen, value=None)))
            records.append(TOOLS.record(self.round, used))
        finally:
            await self._commit(*records)
        task.services.emit(used)
        return seen

    async def _commit(self, *records: Record) -> None:
        """A paid call's charge, its side effects and its result are committed together."""
        records, self._effects = (*self._effects, *records), []
        reservation, self._unsettled = self._unsettled, None
        if reservation:
            nanos = reservation.request.worst_nanos
            await self._task.guard.settle(reservation, Usage(), nanos, *records)
        elif records:
            await self._task.journal.commit(*records)

    async def _reserve(self, tool: Tool) -> Reservation | None:
        if not tool.price:
            return None
        task, nanos = self._task, max(to_nanos(tool.price), 1)
        request = SpendRequest(
            task.name, task.step, "tool", tool.name, Usage(), nanos, None, task.held_back
        )
        with task.waiting():
            reservation = await task.guard.reserve(request)
        task.counter.tool_nanos += nanos
        return reservation

    async def _needs_approval(self, tool: Tool, controls: Controls) -> bool:
        task = self._task
        if controls.blocks(tool):
            return False
        # Safe mode lets undoing through, or a failed run would be left half done.
        if tool.approval or not tool.effect or task.message.type == "undo":
            return tool.approval
        if controls.switches[SAFE_MODE]:
            return True
        # A request made in safe mode outlasts it, so that a person's no still counts.
        id = self._approval_id(tool)
        return task.replaying and await task.journal.get(PENDING, id) is not None

    def _approval_id(self, tool: Tool) -> str:
        return step_ids.pending(f"{self._id}/{tool.name}")

    async def _get_approval(self, tool: Tool, arguments: dict[str, Any]) -> None:
        name = self._task.name
        text = f"{name} wants to call {tool.name} with {quoted(arguments)}."
        pending = Pending(self._approval_id(tool), "tool", name, text, arguments)
        decision = await self._task.ask_person(pending)
        if not decision.approved:
            raise _Rejected(Cause.REJECTED, f"{_REJECTED} {decision.text}".strip())

    def _ask_about(self, seen: Observation) -> Pending:
        doubt = " It may have taken effect." if seen.in_doubt else ""
        text = (
            f"{self._task.name}'s call of {self._name} failed: {seen.cause.rstrip('.')}.{doubt} "
            "Approve to call it again, or reject to go on without."
        )
        kind: Any = "unknown_outcome" if seen.in_doubt else "tool_failure"
        return Pending(step_ids.pending(self.round), kind, self._task.name, text, self._arguments)


class _Rejected(Stop):
    """Passes through the toolbox, so that no failure rule can work around a person's no."""


def handled(id: str, details: object = True) -> Record:
    return checkpoints(object).record(step_ids.handled(id), details)


async def was_handled(task: Task, id: str, log: CallLog | None = None) -> Any:
    marked = await task.journal.get(checkpoints(object), step_ids.handled(id))
    return marked or (log and await log.went_on_from(id))


async def all_settled(calls: list[Awaitable[Observation]]) -> list[Observation]:
    """Lets every call end before any one's error is raised, so that none is cut off midway."""
    if len(calls) == 1:
        return [await calls[0]]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [outcome for outcome in outcomes if isinstance(outcome, Observation)]


def _as_json(result: Any) -> Value:
    return Value(to_jsonable_python(result, inf_nan_mode="strings", fallback=as_label)).with_files(
        [Held(each) for each in files_in(result)]
    )
