"""A function role's record of its calls, which keeps a replay from repeating a side effect."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from retinue.blackboard.board import working_ref
from retinue.journal import step_ids
from retinue.journal.records import CallEvent, Pending, SideEffect
from retinue.journal.topics import (
    CALL_EVENTS,
    EFFECTS,
    INTENTS,
    OBSERVATIONS,
    checkpoints,
    latest_retry,
)
from retinue.protocol.errors import Stop, StoreError, ToolError, clip
from retinue.protocol.status import Cause
from retinue.roles.execution.approvals import quoted
from retinue.roles.execution.functions.result_order import ResultOrder
from retinue.store.journal import Journal

if TYPE_CHECKING:
    from retinue.roles.execution.task import Task

_PAGE = 32


class Call(NamedTuple):
    """What a function asks of a tool, a team or a person."""

    target: str
    content: bytes
    """The arguments as they were written. A new call's id is made from these two."""
    key: str
    """The same for arguments that mean the same."""
    name: str = ""
    may_act: bool = False
    """Whether it can have a side effect."""
    arguments: dict[str, Any] | None = None
    """None unless it calls a tool."""


class Unanswered(Exception):
    """Ends a call that has no result to be given in turn, and will be made again by a replay."""


class IntentIndex:
    """A run's side effects, by the step of each function above them and then by its call."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._cursor = 0
        self._reading = asyncio.Lock()
        self._by_step: defaultdict[str, dict[str, list[SideEffect]]] = defaultdict(dict)
        self.roots: set[str] = set()
        """The first labels of their ids."""

    async def below(self, step: str) -> dict[str, list[SideEffect]]:
        journal = self._journal
        async with self._reading:
            page = await journal.store.scan(journal.space, INTENTS.name, after=self._cursor)
            self._cursor = page.cursor
            for intent in map(INTENTS.parse, page.bodies):
                if not step_ids.is_undo(intent.round):
                    ancestors = step_ids.ancestors(intent.round)
                    self.roots.add(ancestors[-1])
                    for call in filter(step_ids.is_call, ancestors):
                        calls = self._by_step[call.rpartition(".")[0]]
                        calls.setdefault(call, []).append(intent)
        return dict(self._by_step.get(step, {}))


class CallLog:
    """Events are noted, so each is in the store before anything that follows from it."""

    def __init__(self, task: Task, events: dict[int, CallEvent], retries: int) -> None:
        self._task = task
        self._retries = retries
        self._count = self._attempt = max(events, default=0)
        self._calls: dict[str, CallEvent] = {}
        self._attempts: defaultdict[str, set[int]] = defaultdict(set)
        self._replaced: dict[str, str] = {}
        """Each earlier effect that a person has dealt with, and the call that took its place."""
        self._generation = 0
        """How often the function has failed."""
        ended = []
        dropped = {e.step for e in events.values() if e.kind == "doubted" and e.retries < retries}
        for event in (each for each in events.values() if each.step not in dropped):
            if event.kind == "made":
                self._calls.setdefault(event.step, event)
                self._attempts[event.step].add(event.attempt)
                self._replaced.pop(event.step, None)
                if event.replaces:
                    self._replaced[event.replaces] = event.step
            elif event.kind == "ended":
                ended.append(event.step)
            elif event.kind == "failed":
                self._generation += 1
        self._ended = set(ended)
        self._by_key: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for step, event in self._calls.items():
            self._by_key[event.target, event.key].append(step)
        self._claimed = dropped
        """The ids that no further call may take."""
        self._labels = step_ids.CallLabels()
        delays = {step: event.delay for step, event in self._calls.items()}
        self._order = ResultOrder(ended, delays, task.timer, bool(task.role.gateway_models))
        self._last_event = time.monotonic()
        self._effects: dict[str, str] | None = None
        self._checking = asyncio.Lock()
        self._failures: dict[str, object] = {}
        self._has_met_failure = False

    @classmethod
    async def load(cls, task: Task) -> CallLog:
        events: dict[int, CallEvent] = {}
        journal, first = task.journal, 1
        while task.replaying:
            numbers = range(first, first := first + _PAGE)
            ids = [CALL_EVENTS.id(step_ids.call_event(task.origin, n)) for n in numbers]
            bodies = await journal.store.get(journal.space, ids)
            if not any(bodies):  # not at the first gap, which a failed commit can leave
                break
            events |= {n: CALL_EVENTS.parse(b) for n, b in zip(numbers, bodies, strict=True) if b}
        return cls(task, events, await latest_retry(journal) if task.role.gateway_models else 0)

    @asynccontextmanager
    async def making(self, call: Call) -> AsyncIterator[str]:
        """Gives the call's id, and holds back its result or its failure until its turn."""
        step, delay = self._claim(call), time.monotonic() - self._last_event
        self._order.expect(step)
        try:
            is_open = call.may_act and step not in self._ended
            replaces = await self._check(step, call) if is_open and self._task.replaying else ""
            was_replaced = self._replaced.pop(step, None) is not None
            if is_open or was_replaced or step not in self._calls:
                runs_effects = call.may_act and call.arguments is None
                made = call.target, call.key, self._attempt, delay, runs_effects, replaces
                self._note(CallEvent("made", step, *made))
            try:
                yield step
            except (StoreError, Unanswered):
                raise
            except Exception:
                await self._give(step)
                raise
            await self._give(step)
        finally:
            self._order.drop(step)

    def release(self, step: str, call: Call) -> None:
        """The function never got this call's result, so the next like it takes its id."""
        self._claimed.discard(step)
        if step not in (same := self._by_key[call.target, call.key]):
            same.append(step)

    def doubt(self, steps: Iterable[str]) -> None:
        """A plain resume replays these results. After `retry_failed`, their calls are new ones."""
        for step in steps:
            self._note(CallEvent("doubted", step, retries=self._retries))

    def failed(self, id: str, details: object) -> None:
        """The function has been given this failure."""
        self._failures[id] = details
        self._has_met_failure = True

    def go_on(self) -> None:
        """The function makes another call, so may have caught the failures that it was given."""
        for id, details in self._failures.items():
            self._task.journal.note(checkpoints(object).record(self._passed(id), details))
        self._failures.clear()

    async def went_on_from(self, id: str) -> Any:
        return await self._task.journal.get(checkpoints(object), self._passed(id))

    def close(self, *, has_failed: bool) -> None:
        self._order.close()
        if has_failed and self._has_met_failure:  # it did not get past them, so they are retried
            self._note(CallEvent("failed"))

    def _passed(self, id: str) -> str:
        return step_ids.handled(step_ids.within(id, f"try{self._generation}"))

    def _claim(self, call: Call) -> str:
        """The recorded call that was written alike, or else one that means the same."""
        origin = self._task.origin
        while (step := f"{origin}.{self._labels.peek(call.target, call.content)}") in self._claimed:
            self._labels.next(call.target, call.content)
        if step not in self._calls:
            same = self._by_key.get((call.target, call.key), ())
            step = next((each for each in same if each not in self._claimed), step)
        self._claimed.add(step)
        return step

    async def _give(self, step: str) -> None:
        await self._order.turn(step)
        self._last_event = time.monotonic()
        if step not in self._ended:
            self._note(CallEvent("ended", step))

    def _note(self, event: CallEvent) -> None:
        self._count += 1
        id = step_ids.call_event(self._task.origin, self._count)
        self._task.journal.note(CALL_EVENTS.record(id, event))

    async def _check(self, step: str, call: Call) -> str:
        """Asks a person if the call may repeat an effect. Gives the one that it replaces."""
        async with self._checking:
            if self._effects is None:
                self._effects = await self._earlier_effects()
        effects = self._effects

        def unclaimed() -> list[str]:
            # Two calls that one attempt wanted are two effects, and not one effect twice.
            return [
                each
                for each in effects
                if each not in self._claimed
                and each not in self._replaced
                and self._attempts[each].isdisjoint(self._attempts[step])
            ]

        if step in effects or not unclaimed() or await self._predates_the_log(step):
            return ""
        await self._order.wait_for(lambda: not unclaimed())
        if not (missed := unclaimed()):
            return ""
        # Named after the earlier call if it can be: the new one's arguments may change again.
        twin = next((each for each in missed if self._target(each) == call.target), "")
        if twin:
            self._replaced[twin] = step
        name = self._task.name
        # A team's task is shown nowhere else in the request, so it cannot be left out.
        given = quoted(call.arguments) if call.arguments else clip(call.content.decode(), 300)
        text = (
            f"{name} started again and has not repeated its call of {effects[twin or missed[0]]}, "
            f"which may have taken effect. It now wants to call {call.name} with "
            f"{given}, which could do the same work twice. "
            "Approve to make the new call, or reject to go on without."
        )
        id = step_ids.pending(step_ids.within(twin or step, "replaced" if twin else "new"))
        pending = Pending(id, "unknown_outcome", name, text, call.arguments)
        if (decision := await self._task.ask_person(pending)).approved:
            return twin
        reason = f"A person chose not to call {call.name}. {decision.text}".strip()
        if call.arguments is None:
            raise Stop(Cause.REJECTED, reason)
        raise ToolError(reason, code="rejected")

    def _target(self, step: str) -> str:
        return self._calls[step].target if step in self._calls else (self._effects or {})[step]

    async def _earlier_effects(self) -> dict[str, str]:
        """The calls under which something may have taken effect, each with its tool's name."""
        index, origin = self._task.session.intents, self._task.origin
        effects = {}
        for step, intents in (await index.below(origin)).items():
            for intent in intents:
                if await self._may_have_acted(intent):
                    effects[step] = intent.tool
                    break
        # An id that was shortened no longer says which call it lies under.
        if index.roots - {step_ids.ROOT, origin.partition(".")[0]}:
            effects = {s: "a team" for s, e in self._calls.items() if e.runs_effects} | effects
        places = {step: place for place, step in enumerate(self._calls)}
        for earlier, step in self._replaced.items():
            places[step] = places.get(earlier, -1)
        return dict(sorted(effects.items(), key=lambda each: places.get(each[0], -1)))

    async def _may_have_acted(self, intent: SideEffect) -> bool:
        journal = self._task.journal
        seen = await journal.get(OBSERVATIONS, intent.round)
        return not seen or seen.in_doubt or await journal.get(EFFECTS, intent.id) is not None

    async def _predates_the_log(self, step: str) -> bool:
        """Whether a release that kept no log made this call."""
        task = self._task
        return step not in self._calls and (
            await task.board.has(working_ref(task.name, step))
            or await task.journal.get(OBSERVATIONS, step_ids.tool_round(step, 1)) is not None
        )
