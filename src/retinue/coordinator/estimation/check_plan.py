"""Which candidates a fan-out's check tries, and what that costs. Previews and runs share it."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.items import Items
from retinue.coordinator.estimation.output_fields import fields_of, free_text_fields
from retinue.cost.certification.bound import allowed_misses, sample_size
from retinue.cost.certification.job import Source
from retinue.cost.certification.sizing import check_cost, pilot_sizes, second_answers
from retinue.cost.estimate import (
    FIRM,
    LIKELY,
    NANOS,
    SECONDS,
    TOKENS,
    CostVector,
    Estimate,
    around,
    mean,
)
from retinue.cost.money import NANOS_PER_USD
from retinue.cost.quality import Candidate, Check
from retinue.learning import routes
from retinue.roles.output_type import OutputType
from retinue.roles.prompting.drafts import Draft, Signal, draft_of
from retinue.roles.quality import Quality
from retinue.roles.role import Role

DEFAULT_QUALITY = Quality()
FEWEST_ITEMS = 40
"""A smaller job gets no default check, which would seldom pay for itself."""
PROBED_ITEMS = 8
"""How many items the role answers twice, to find free text on which it differs from itself."""
_EXTRA_ROUNDS = 4
_RUNS_CONSIDERED = 10
_SPREAD_OF_A_SAVING = 0.25


@dataclass(frozen=True)
class PlannedSource:
    name: str
    model: int
    pack: int
    signal: Signal
    cost: float
    """Of an item: in nano-dollars, or in tokens where the reference is free."""

    @property
    def source(self) -> Source:
        return Source(self.name, self.cost, self.pack)

    def kind(self, items: int) -> Draft:
        return draft_of(self.model, items, self.signal)


@dataclass(frozen=True)
class CheckPlan:
    """All that prices and history decided. A run journals it."""

    reference: PlannedSource
    candidates: tuple[PlannedSource, ...]
    """One that states its confidence is tried only if its model gives no token probabilities."""
    probed: int
    unchecked_width: int
    """For a default check that finds no field to compare."""
    setup: int
    """Tells apart, in history, the checks of one role."""
    is_pilot: bool = False


class Planned(NamedTuple):
    plan: CheckPlan
    check: Check
    estimate: Estimate
    fits: bool
    """Whether the budget and the deadline allow for it, if the cheapest candidate agrees."""


class CheckPlanner:
    def __init__(
        self,
        role: Role[Any],
        quality: Quality | None,
        largest_pack: int,
        estimator: Estimator,
        items: Items,
        context: EstimateContext,
    ) -> None:
        resolved = estimator.resolved
        self._role = role
        self._quality = quality or DEFAULT_QUALITY
        complaints = estimator.route_complaints.get(role.name, 0)
        self._confidence = routes.raised(self._quality.confidence, complaints)
        self._is_default = quality is None
        self._largest_pack = 1 if role.name in resolved.scripted else largest_pack
        self._estimator = estimator
        self._items = items
        self._room = context.room
        self._inner = context.within()
        self._output = OutputType.of(role.output)
        own = resolved.targets[role.name][0]
        self._unit = NANOS if own.profile.pricing and not own.profile.pricing.free else TOKENS
        self._models = {0: own.model.name}
        for model in self._quality.cheaper:
            number, name = resolved.number_of(role.name, model), model.name
            self._models[number] = f"{name} ({number})" if name in self._models.values() else name
        self._estimates: dict[Draft, Estimate] = {}

    def plan(
        self, alone: Estimate, later: Estimate, unchecked_width: int, *, is_pilot: bool
    ) -> Planned | str:
        """`alone` is every item by the reference. A string says why there is no check."""
        quality, count = self._quality, self._items.count
        reference = self._source(0, 1)
        candidates = [each for each in self._candidates() if each.cost < reference.cost]
        tried = [each for each in candidates if each.signal != "stated"]
        if not tried:
            return "no other model or pack is cheaper"
        probed = PROBED_ITEMS * (self._is_default and bool(free_text_fields(self._output)))
        size = max(count - probed, 1)
        while True:
            sources = [each.source for each in tried]
            cost = check_cost(size, reference.source, sources, quality.agreement, self._confidence)
            if is_pilot or (cost.pays and cost.best_saving * size > probed):
                break
            if len(tried) == 1:
                return "a check of so few items could not pay for itself"
            # A small job may still pay for trying the cheaper ones.
            tried.remove(max(tried, key=lambda each: each.cost))
        if is_pilot:
            cost = replace(cost, expected=dict.fromkeys(cost.expected, count))
        kept = {(each.model, each.pack) for each in tried}
        candidates = [each for each in candidates if (each.model, each.pack) in kept]

        sample = cost.expected[reference.name] + probed
        extra = self._each(reference).scaled(probed)
        for each in tried:
            extra = extra.plus(self._each(each).scaled(cost.expected[each.name]))
        cheapest = min(tried, key=lambda each: each.cost)
        extra = extra.plus(
            self._each(cheapest).scaled(max(sample - cost.expected[cheapest.name], 0))
        )
        setup = repr((quality.agreement, quality.confidence, [*self._models.values()]))
        setup += repr((self._is_default, self._largest_pack))
        plan = CheckPlan(
            reference,
            tuple(candidates),
            probed,
            unchecked_width,
            zlib.crc32(setup.encode()),
            is_pilot,
        )
        learned = None if is_pilot else self._learned_shares(plan.setup, sample)
        whole = alone.expected
        # Until there is history, no saving is counted on.
        unsaved = [1 + extra[n] / whole[n] if whole[n] else 1 for n in (NANOS, TOKENS)]
        unsaved.append(1 + sum(cost.expected[each.name] / each.pack for each in tried) / count)
        estimate = self._estimate(alone, tried, learned or unsaved, unsaved[NANOS])
        scale = NANOS_PER_USD if self._unit == NANOS else 1
        check = Check(
            quality.agreement,
            self._confidence,
            reference.name,
            "usd" if self._unit == NANOS else "tokens",
            whole[self._unit] / scale,
            extra[self._unit] / scale,
            sample,
            tuple(
                Candidate(c.name, self._models[c.model], c.pack, c.cost / scale) for c in candidates
            ),
            1 - learned[self._unit] if learned else None,
        )
        least = self._each(reference).scaled(sample).plus(extra)
        least = least.plus(self._each(cheapest).scaled(count - sample))
        need = least.plus(estimate.largest_request.at_least(later.expected.plus(later.headroom)))
        is_late = estimate.expected.seconds + later.expected.seconds > self._room.seconds
        return Planned(plan, check, estimate, not (is_late or need.costs_more_than(self._room)))

    def ceiling(self) -> CostVector:
        """Beyond one answer of the reference for each item, whatever the run then decides."""
        most = self._items.most
        alone = self._conversation(draft_of(0, 1)).ceiling
        again = second_answers(int(min(most, 10**6))) + PROBED_ITEMS * self._is_default
        total = alone.scaled(again)
        for model in self._models:
            single = self._conversation(draft_of(model, 1)).ceiling
            if model:
                stated = self._conversation(draft_of(model, 1, "stated")).ceiling
                total = total.plus(single.plus(stated).scaled(most))
            if self._largest_pack > 1:
                for size in {2, self._largest_pack}:
                    packed = self._conversation(draft_of(model, size)).ceiling
                    single = single.at_least(packed.scaled(1 / size))
                total = total.plus(single.scaled(most * (1 if model else 2)))
        return total

    def _candidates(self) -> Iterator[PlannedSource]:
        states_it = self._role._judges_answers or "confidence" in fields_of(self._output)
        for model in self._models:
            single = self._source(model, 1, "probability" if model else "none")
            if model:
                yield single
                if not states_it:
                    yield self._source(model, 1, "stated")
            largest = next((n for n in range(self._largest_pack, 1, -1) if self._fits(model, n)), 1)
            # A smaller pack may agree where the largest does not. For the dearest model, that pays.
            for size in (largest,) if model else (largest, largest // 2):
                pack = self._source(model, size) if size > 1 else None
                if pack and pack.cost <= single.cost * (1 - self._estimator.premium):
                    yield pack

    def _fits(self, model: int, size: int) -> bool:
        """Packs are drawn at random, so any of them may hold the largest items."""
        kind, items, role = draft_of(model, size), self._items, self._role
        largest = mean(items.size.likely) * size
        if items.sizes is not None:
            largest = float(np.sort(items.sizes)[-size:].sum())
        context = self._estimator.shown(role, self._inner, items.size)
        if self._estimator.cost_model(role, kind).misfit(largest, context):
            return False
        one = self._conversation(kind)
        is_too_slow = (one.samples[FIRM, SECONDS] >= role.limits.seconds).mean() > 0.5
        need = one.expected.scaled(items.count / size).plus(one.largest_request)
        return not (is_too_slow or need.costs_more_than(self._room))

    def _source(self, model: int, pack: int, signal: Signal = "none") -> PlannedSource:
        name = self._models[model] + f" in packs of {pack}" * (pack > 1)
        name += " stating its confidence" * (signal == "stated")
        cost = self._conversation(draft_of(model, pack, signal)).expected[self._unit] / pack
        return PlannedSource(name, model, pack, signal, cost)

    def _conversation(self, kind: Draft) -> Estimate:
        if kind not in self._estimates:
            size = self._items.size
            self._estimates[kind] = self._estimator.estimate(self._role, size, self._inner, kind)
        return self._estimates[kind]

    def _each(self, source: PlannedSource) -> CostVector:
        return self._conversation(source.kind(source.pack)).expected.scaled(1 / source.pack)

    def _learned_shares(self, setup: int, sample: int) -> list[float] | None:
        """Money, tokens and calls as shares of the reference's, at this size of sample."""
        rows = [row for row in self._estimator.past_checks(self._role) if row["setup"] == setup]
        if not (rows := rows[-_RUNS_CONSIDERED:]):
            return None
        sampled = sample / self._items.count
        shares = []
        for name in ("nanos", "tokens", "calls"):
            rest = [(row[name] - row["sampled"]) / (1 - row["sampled"]) for row in rows]
            shares.append(sampled + (1 - sampled) * max(sum(rest) / len(rest), 0))
        return shares

    def _estimate(
        self, alone: Estimate, tried: list[PlannedSource], shares: list[float], unsaved: float
    ) -> Estimate:
        quality, count = self._quality, self._items.count
        piloted = pilot_sizes(count)[1]
        allowed = allowed_misses(count, quality.agreement)
        fewest = piloted + sample_size(count - piloted, 0, allowed, 1 - self._confidence)
        conversations = [(self._conversation(c.kind(c.pack)), c.pack) for c in tried]
        cheapest = np.min([each.samples[FIRM] / pack for each, pack in conversations], axis=0)
        samples = alone.samples.copy()
        # Only the best case is sure, so only that can refuse a run.
        best = samples[FIRM] * fewest / count + cheapest * count * self._items.is_firm
        samples[FIRM] = np.minimum(samples[FIRM], best)
        samples[FIRM, SECONDS] = np.minimum(alone.samples[FIRM, SECONDS], cheapest[SECONDS])
        samples[LIKELY, NANOS] *= around(
            shares[NANOS], _SPREAD_OF_A_SAVING, 9, max(unsaved, shares[NANOS])
        )
        samples[LIKELY, TOKENS] *= shares[TOKENS]
        slowest = max(each.expected.seconds for each, _ in conversations)
        samples[LIKELY, SECONDS] += _EXTRA_ROUNDS * slowest
        largest = alone.largest_request
        for each, _ in conversations:
            largest = largest.at_least(each.largest_request)
        spend = alone.roles[self._role.name]
        spend = spend._replace(
            nanos=spend.nanos * shares[NANOS],
            calls=spend.calls * shares[-1],
            input_tokens=spend.input_tokens * shares[TOKENS],
            output_tokens=spend.output_tokens * shares[TOKENS],
        )
        roles = {**alone.roles, self._role.name: spend}
        return replace(alone, samples=samples, largest_request=largest, roles=roles)
