"""Runs fan-outs. Where they follow one another, each item moves on as soon as it is ready."""

from __future__ import annotations

import asyncio
import bisect
import math
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from itertools import compress, pairwise
from typing import Any

from retinue.blackboard.board import result_ref
from retinue.blackboard.pages import PAGE_ITEMS, Parts, keys_of
from retinue.blackboard.values import Value
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.fan_out_width import FanOutSpec
from retinue.coordinator.estimation.items import Items
from retinue.coordinator.topologies.base import StepContext, can_go_on_from, most_urgent
from retinue.coordinator.topologies.items.check_run import run_check
from retinue.coordinator.topologies.items.item_events import ItemEvents
from retinue.coordinator.topologies.items.item_outcomes import Outcomes
from retinue.coordinator.topologies.items.item_pool import Item, ItemPool, Outcome
from retinue.coordinator.topologies.items.reused_items import reuse_items, reused_result
from retinue.coordinator.topologies.width import decide_width
from retinue.cost.estimate import CostVector, Size
from retinue.cost.money import format_usd
from retinue.cost.preview import Verdict
from retinue.cost.reservations.guard import Holdback
from retinue.cost.verdict import split
from retinue.journal import step_ids
from retinue.journal.fan_outs import FAILED_SHAPE, failed_positions
from retinue.journal.records import FanOutRecord, Pending
from retinue.journal.topics import FAN_OUTS
from retinue.protocol.errors import Stop, StoreError
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.execution.approvals import decide_or_stop
from retinue.store.base import Record
from retinue.tables import limits

_BYTES_OF_A_FAILED = 160


def problem_with(name: str, value: Value) -> str | None:
    if not value.has_parts:
        kind = value.shape[1].rpartition(":")[2] if value.shape else type(value.data).__name__
        return f"{name} needs a list or a dict of items, but was given a value of type {kind}."
    if len(value.data) > limits.MAX_ITEMS:
        return f"{name} was given {len(value.data):,} items; the limit is {limits.MAX_ITEMS:,}."
    return None


@dataclass
class Stage:
    """One fan-out at one step of a run."""

    step: StepContext
    spec: FanOutSpec
    keeps_failures: bool
    approve_over: float | Decimal | None
    outcomes: Outcomes = field(init=False)

    def keeps(self, stop: Stop) -> bool:
        is_unfunded = stop.cause is Cause.BUDGET and self.step.services.is_partial
        return self.keeps_failures and (can_go_on_from(stop) or is_unfunded)

    async def earlier_result(self) -> ContextRef | None:
        step = self.step
        if step.services.retry:
            record = await step.board.journal.get(FAN_OUTS, self._id("result"))
            return record.result if record else None
        result = result_ref(step.namespace, step.id)
        return result if step.replaying and await step.board.has(result) else None

    def record(self, moment: str, task: ContextRef, **fields: Any) -> Record:
        step, spec = self.step, self.spec
        where = step.id, spec.name, spec.team.name, task, step.services.retry, tuple(step.attached)
        return FAN_OUTS.record(self._id(moment), FanOutRecord(*where, **fields))

    async def get_approval(self, verdict: Verdict, count: int) -> None:
        step, name = self.step, self.spec.name
        dry_run = step.services.config.dry_run
        if dry_run and dry_run.blocks_effects:
            return  # a shadow run has its own budget, and nobody to ask
        usd = next(option.usd for option in verdict.options if option.width == verdict.width)
        if verdict.check and verdict.check.unit == "usd":
            usd += Decimal(verdict.check.check_cost)
        asked = step.id
        if step.services.retry and count > verdict.items:  # more than any approval so far was for
            usd = verdict.options[0].usd * count / verdict.items
            asked = step_ids.within(step.id, f"of{count}")
        if self.approve_over is None or usd <= self.approve_over:
            return
        text = f"{name} would run {max(count, verdict.items):,} items for about {format_usd(usd)}."
        pending = Pending(step_ids.pending(asked), "fan_out", name, text)
        decision = await decide_or_stop(step.board.journal, pending)
        if not decision.approved:
            raise Stop(Cause.REJECTED, f"A person rejected {name}. {decision.text}".strip())

    async def hold_back(self, items: Items) -> Holdback:
        """What later stages will need for as many items as the rest of the budget can pay for."""
        step, later = self.step, self.step.later
        if later is None or not self.keeps_failures or not step.services.is_partial:
            return step.held_back
        context = await step.services.estimate_context(step, self.spec.team)
        one = step.services.estimator.estimate(self.spec.team, items.size, context.within())

        def need(done: int) -> CostVector:
            results = Size.list_of(one.result, done, done)
            failures = (items.count - done) * _BYTES_OF_A_FAILED
            rest = later(replace(results, likely=results.likely + failures))
            # The last request is reserved at its worst, in place of what it is expected to cost.
            return rest.expected.scaled(1 - 1 / max(rest.calls, 1)).plus(rest.largest_request)

        def is_too_many(done: int) -> bool:
            total = one.expected.scaled(done).plus(need(done))
            return total.nanos > context.room.nanos or total.tokens > context.room.tokens

        # The first count that does not fit: whatever is done in fact, it will be no more than that.
        done = min(
            bisect.bisect(range(1, items.count + 1), False, key=is_too_many) + 1, items.count
        )
        nanos, tokens, _ = need(done)
        back = step.held_back
        return Holdback(back.nanos + math.ceil(nanos), back.tokens + math.ceil(tokens))

    async def note_failures(self, items: Parts) -> None:
        stops = dict(self.outcomes.stops())
        keys = await items.keys(list(stops))
        failed = [
            (key, self.spec.team, stop) for key, stop in zip(keys, stops.values(), strict=True)
        ]
        is_kept = all(map(self.keeps, stops.values())) and (not stops or self.outcomes.is_complete)
        self.step.note_failures("item", items.count, failed, is_kept=is_kept, positions=list(stops))

    async def gather(self, task: ContextRef, items: Parts, result: ContextRef) -> None:
        if not all(self.keeps(stop) for _, stop in self.outcomes.stops()):
            raise await self._failure(items)
        await self.note_failures(items)
        record = self.record("result", task, result=result)
        batches = self._results(items)
        await self.step.board.gather(result, items.is_dict, batches, self.step.id, record)

    async def _failure(self, items: Parts) -> Stop:
        stops = self.outcomes.stops
        stop = most_urgent(each for _, each in stops() if not self.keeps(each))
        if items.count == 1 or stop.cause is Cause.PERSON:
            return stop
        position = next(n for n, each in stops() if each is stop)
        (key,) = await items.keys([position])
        summary = f"{sum(1 for _ in stops()):,} of {items.count:,} items did not finish."
        reason = f"{summary} Item {key.text}: {stop.reason}"
        return Stop(stop.cause, reason, stop.handover, stop.limit)

    async def _results(
        self, items: Parts
    ) -> AsyncIterator[tuple[list[Value], list[ContextRef | Value]]]:
        async for start, page in items.pages():
            keys = keys_of(page, start)
            for first in range(0, len(keys), PAGE_ITEMS):
                some = keys[first : first + PAGE_ITEMS]
                yield some, [self._result(start + first + n) for n in range(len(some))]

    def _result(self, position: int) -> ContextRef | Value:
        outcome = self.outcomes.get(position)
        assert outcome is not None
        if isinstance(outcome, Stop):
            return Value({"reason": outcome.reason}, FAILED_SHAPE)
        return outcome

    def _id(self, moment: str) -> str:
        return step_ids.within(self.step.id, self.step.afresh(moment))


async def run_fan_outs(stages: Sequence[Stage], ref: ContextRef) -> ContextRef:
    left: list[Stage] = []
    for stage in stages:
        left.append(stage)
        if earlier := await stage.earlier_result():
            left, ref = [], earlier
    if not left:
        return ref
    items = await left[0].step.board.open(ref)
    if isinstance(items, Value):
        if problem := problem_with(left[0].spec.name, items):
            raise Stop(Cause.ERROR, problem)
        items = Parts.of(items)
    return await _OverlappedFanOuts(left, ref, items).run()


class _OverlappedFanOuts:
    def __init__(self, stages: list[Stage], ref: ContextRef, items: Parts) -> None:
        self._stages = stages
        self._ref = ref
        self._items = items
        self._board = stages[0].step.board
        self._services = stages[0].step.services
        self._pools: list[ItemPool] = []
        self._tasks = asyncio.TaskGroup()
        self._events = ItemEvents(self._tasks, self._services, items)
        self._ready: list[array[int] | None] = [None] * len(stages)
        """The items that each stage has finished, while the next is still drawing them."""
        for stage in stages:
            stage.outcomes = Outcomes(stage.step.id, items.count)

    async def run(self) -> ContextRef:
        stages, journal, items = self._stages, self._board.journal, self._items
        # An item that an earlier fan-out kept as failed is passed on as it is.
        for key in (failed := await failed_positions(items)):
            for stage in stages:
                stage.outcomes.set(key, self._ref.part(key))
        results = [await each.step.next_result(each.step.namespace) for each in stages]
        left = list(zip(stages, [self._ref, *results], results, strict=False))
        for stage, task, _ in left:
            journal.note(stage.record("start", task))
        try:
            if len(failed) < items.count:
                await self._send()
            while left:
                stage, task, result = left[0]
                await stage.gather(task, items, result)
                del left[0]
                for following, _, _ in left:
                    for key, _ in stage.outcomes.stops():
                        following.outcomes.set(key, result.part(key))
        finally:
            for stage, task, _ in left:
                finished = tuple(stage.outcomes.refs.ranges())
                journal.note(stage.record(f"stop{journal.epoch}", task, finished=finished))
                with suppress(StoreError):  # it must not hide why the fan-out stopped
                    await stage.note_failures(items)
        return results[-1]

    async def _send(self) -> None:
        first, count = self._stages[0], self._items.count
        is_open = bytearray(key not in first.outcomes.refs for key in range(count))
        every, is_new = sum(is_open), is_open.copy()
        reused = await reuse_items(first.step, first.spec, self._items, lambda n: is_open[n] == 1)
        for key in reused:
            is_new[key] = False
        keys: Sequence[int] = array("I", compress(range(count), is_new))
        items = await Items.read(self._items, lambda n: (is_new if keys else is_open)[n] == 1)
        step, width, verdict = first.step, len(keys), None
        if keys:
            verdict = await decide_width(step, first.spec, items, task=self._ref)
            await first.get_approval(verdict, len(keys))
            step = replace(step, held_back=await first.hold_back(items))
            # A verdict recorded ahead of the items counted those that then failed, too. A retry
            # looks at each item alone, since most have an answer already.
            width = width if self._services.retry else min(verdict.width, width)
        await self._record_later_verdicts(replace(items, count=every))
        async with self._tasks:
            for number, stage in enumerate(self._stages):
                done = partial(self._done, number)
                self._pools.append(ItemPool(self._tasks, stage.step, stage.spec.team, done))
            for key in reused:
                self._done(0, key, reused_result(first.step, first.spec, key), is_reused=True)
                await self._events.keep_up()
            if verdict and verdict.check:
                done = partial(self._done, 0)
                keys, width = await run_check(step, first.spec, verdict, self._ref, [*keys], done)
            packs = (keys[pack.start : pack.stop] for pack in split(len(keys), width))
            self._pools[0].feed([Item(k, step, self._ref, k) for k in pack] for pack in packs)

    async def _record_later_verdicts(self, items: Items) -> None:
        """Their width is not in question, but the run shows a verdict for every fan-out."""
        for before, stage in pairwise(self._stages):
            one = self._services.estimator.estimate(
                before.spec.team, items.size, EstimateContext().within()
            )
            items = Items(items.count, items.count, one.result)
            await decide_width(stage.step, stage.spec, items)

    def _done(self, number: int, key: int, outcome: Outcome, is_reused: bool = False) -> None:
        stage = self._stages[number]
        stage.outcomes.set(key, outcome)
        is_result = isinstance(outcome, ContextRef)
        # Any other has not failed: a resume goes on with it.
        if not isinstance(outcome, Stop) or can_go_on_from(outcome) or stage.keeps(outcome):
            self._events.add(stage.spec.name, stage.step.id, key, outcome, is_reused)
        if is_result and number + 1 < len(self._stages):
            if (ready := self._ready[number]) is not None:
                ready.append(key)
            else:
                self._ready[number] = ready = array("I", [key])
                self._pools[number + 1].feed(self._passed_on(number, ready))

    def _passed_on(self, number: int, ready: Sequence[int]) -> Iterator[list[Item]]:
        """`ready` grows while the next stage is slower, by four bytes an item."""
        refs, step = self._stages[number].outcomes.refs, self._stages[number + 1].step
        for key in ready:
            ref = refs.get(key)
            assert ref
            yield [Item(key, step, ref)]
        self._ready[number] = None
