"""One decision of a fan-out: every width priced, and one chosen."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from retinue.blackboard.values import Value
from retinue.cost import verdict
from retinue.cost.estimate import (
    FIRM,
    NOTHING,
    SECONDS,
    UNBOUNDED,
    Estimate,
    Figures,
    Size,
    in_sequence,
    mean,
)
from retinue.cost.forecast import Samples
from retinue.cost.preview import Option, Verdict, as_usd
from retinue.roles.forms import Duty
from retinue.roles.packs import Pack
from retinue.roles.role import Role
from retinue.roles.sizing import Context

if TYPE_CHECKING:
    from retinue.coordinator.estimator import Estimator
    from retinue.coordinator.outlook import Outlook
    from retinue.coordinator.widths import Fan, Items

_SIZE_RATIO = 4
"""Items whose sizes differ by about this factor are priced apart."""


class Weighing:
    def __init__(self, fan: Fan, estimator: Estimator, items: Items, outlook: Outlook) -> None:
        self._fan = fan
        self._estimator = estimator
        self._items = items
        self._room = outlook.room
        self._inner = outlook.within()
        self.alone = self._alone()
        """An average item by itself."""
        self._conversations = {1: self.alone}
        self._later = Estimate()
        if outlook.later and outlook.room != UNBOUNDED:
            self._later = outlook.later(items.results(self.alone.result))

    def choose(self) -> tuple[Verdict, Estimate]:
        fan, count = self._fan, self._items.count
        why = fan.why_not_packed
        if why is None and fan.width == "auto" and fan.team.name in self._estimator.cast.scripted:
            why = "a scripted model is packed only when the width is a number"
        widths = {count} if why else {*verdict.widths_for(count, fan.max_pack, self.alone.at_once)}
        fixed = count if why or fan.width == "full" else fan.width
        if isinstance(fixed, int):
            widths.add(fixed := min(fixed, count))
        priced = {width: self._price(width) for width in sorted(widths, reverse=True)}
        options = tuple(option for option, _ in priced.values())
        if isinstance(fixed, int):
            chosen, why = priced[fixed][0], why or f"the width is set to {fan.width}"
        else:
            chosen, why = verdict.choose(options, self._estimator.premium, is_free=self._is_free)
        estimate, reason = priced[chosen.width][1], verdict.explain(count, chosen, why)
        multiple = self._multiple(estimate)
        return Verdict(fan.name, count, chosen.width, reason, options, multiple), estimate

    @property
    def _is_free(self) -> bool:
        tariff = self._estimator.cast.routes[self._fan.team.name][0].facts.tariff
        return tariff is None or tariff.free

    def _estimate(self, size: Size, duty: Duty = Duty()) -> Estimate:
        return self._estimator.estimate(self._fan.team, size, self._inner, duty)

    def _alone(self) -> Estimate:
        items, average = self._items, mean(self._items.size.likely)
        typical = self._estimate(items.size)
        if items.sizes is None or items.size.ceiling <= _SIZE_RATIO * average:
            return typical
        # Cost is not linear in size where a window or a price tier is passed.
        ranks = np.round(np.log(np.maximum(items.sizes / average, 1)) / math.log(_SIZE_RATIO))
        classes: dict[float, list[Value]] = {}
        for rank, value in zip(ranks.tolist(), items.size.values, strict=True):
            classes.setdefault(rank, []).append(value)
        parts = []
        for values in classes.values():
            share, part = len(values) / items.count, self._estimate(Size.of(*values))
            parts.append(replace(part.times(share, most=1), samples=part.samples * share))
        mixed = in_sequence(parts)
        return replace(typical, samples=mixed.samples, roles=mixed.roles)

    def _conversation(self, pack: int) -> Estimate:
        if pack not in self._conversations:
            self._conversations[pack] = self._estimate(self._items.size, Pack(pack))
        return self._conversations[pack]

    def _price(self, width: int) -> tuple[Option, Estimate]:
        items = self._items
        small, larger = divmod(items.count, width)
        counts = {size: n for size, n in ((small, width - larger), (small + 1, larger)) if n}
        parts = [
            self._conversation(size).times(n, most=n, is_firm=items.is_firm)
            for size, n in counts.items()
        ]
        pack = max(counts)
        at_once = max(self._conversation(pack).at_once / width, 1)
        total = replace(in_sequence(parts).lasting(self._seconds(width, pack)), at_once=at_once)
        cost = total.expected
        exceeds = self._misfit(width, pack) or self._overrun(total, pack)
        return Option(width, pack, as_usd(cost.nanos), cost.tokens, cost.seconds, exceeds), total

    def _job(self, pack: int, item_bytes: float) -> verdict.Job:
        role, each = self._fan.team, self._conversation(pack)
        first = last = each.largest_request
        if isinstance(role, Role) and min(self._room[:SECONDS]) < math.inf:
            sizing = self._estimator.sizing(role, Pack(pack) if pack > 1 else Duty())
            first, last = sizing.reservations(item_bytes, self._context(role))
        return verdict.Job(each.expected, first, last)

    def _context(self, role: Role[Any]) -> Context:
        return self._estimator.context(role, self._inner, self._items.size)

    def _is_ample(self, cost: Figures) -> bool:
        return not cost.costs_more_than(self._room)

    def _seconds(self, width: int, pack: int) -> Samples:
        role, largest = self._fan.team, self._conversation(pack)
        rounds, all_held = 1.0, largest.expected.plus(largest.largest_request).scaled(width)
        if largest.expected.seconds and (width > largest.at_once or not self._is_ample(all_held)):
            sizes, average = np.diff(self._edges(width)).tolist(), mean(self._items.size.likely)
            jobs = {size: self._job(size, average) for size in set(sizes)}
            # Reservations may use what later stages will need, since they give it back.
            in_order = [jobs[size] for size in sizes]
            seconds = verdict.duration(in_order, largest.calls, largest.at_once, self._room)
            rounds = max(seconds / largest.expected.seconds, 1)
        seen_share = 1.0
        if isinstance(role, Role):
            seen_share = self._estimator.sizing(role, Duty()).workload.seen_share
        scenarios = largest.seconds_for(width, rounds, seen_share)
        scenarios[FIRM] *= self._items.is_firm
        return scenarios

    def _edges(self, width: int) -> np.ndarray[tuple[int], np.dtype[np.intp]]:
        """Where `verdict.split` divides the items."""
        return np.arange(width + 1) * self._items.count // width

    def _misfit(self, width: int, pack: int) -> str | None:
        """What would make the largest pack fail."""
        if pack == 1:
            return None
        role, items = self._fan.team, self._items
        assert isinstance(role, Role)
        if items.sizes is None:
            size = mean(items.size.likely) * pack
        else:
            size = float(np.add.reduceat(items.sizes, self._edges(width)[:-1]).max())
        context = self._context(role)
        if misfit := self._estimator.sizing(role, Pack(pack)).misfit(size, context):
            return misfit
        timed_out = self._conversation(pack).samples[FIRM, SECONDS] >= role.limits.seconds
        return verdict.TIME_LIMIT if timed_out.mean() > 0.5 else None

    def _overrun(self, total: Estimate, pack: int) -> str | None:
        """The last request here, and the last of all, must each be reserved at its worst."""
        cost, later = total.expected, self._later
        if not self._is_ample(cost.plus(later.expected).plus(later.headroom)):
            return verdict.BUDGET
        if not self._is_ample(cost.plus(total.largest_request)):  # close, so look more carefully
            size = self._items.size
            job = self._job(pack, size.ceiling if size.values else mean(size.likely))
            last_call = job.cost.scaled(1 / max(self._conversation(pack).calls, 1))
            to_start = job.first_reservation.minus(job.cost)
            to_finish = job.later_reservation.minus(last_call)
            if not self._is_ample(cost.plus(to_start.at_least(to_finish).at_least(NOTHING))):
                return verdict.BUDGET
        is_late = cost.seconds + later.expected.seconds > self._room.seconds
        return verdict.DEADLINE if is_late else None

    def _multiple(self, chosen: Estimate) -> float | None:
        role, items = self._fan.team, self._items
        if not isinstance(role, Role) or items.count == 1:
            return None
        context = self._context(role)
        one = self._estimator.sizing(role, Duty()).all_at_once(items.size, items.count, context)
        cost = chosen.expected
        return cost.tokens / one.tokens if self._is_free else cost.nanos / max(one.nanos, 1)
