"""Prices each width of a fan-out. The preview and the run decide with this same code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from retinue.blackboard.values import Value
from retinue.coordinator.estimation.check_plan import FEWEST_ITEMS, CheckPlan, CheckPlanner
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.items import Items
from retinue.cost import verdict
from retinue.cost.estimate import (
    FIRM,
    NOTHING,
    SECONDS,
    UNBOUNDED,
    CostVector,
    Estimate,
    Size,
    in_sequence,
    mean,
)
from retinue.cost.forecast import Samples
from retinue.cost.money import format_usd
from retinue.cost.preview import Option, Verdict, as_usd
from retinue.roles.estimation.task_cost import ContextSizes
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.packing import PackTask
from retinue.roles.quality import Quality
from retinue.roles.role import Role
from retinue.roles.team import Team
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools

_SIZE_RATIO = 4
"""Items whose sizes differ by about this factor are priced apart."""


DEFAULT_MAX_PACK = 8


_LARGEST_PACK_PRICED = 10_000
_CONVERSATIONS_FOLLOWED = 20_000


Width = int | Literal["auto", "full"]


class Decision(NamedTuple):
    verdict: Verdict
    estimate: Estimate
    plan: CheckPlan | None = None


@dataclass(frozen=True)
class FanOutSpec:
    """One team over many items."""

    name: str
    team: Team
    width: Width = "auto"
    max_pack: int = DEFAULT_MAX_PACK
    quality: Quality | None = None
    checks_packs: bool = False
    """Whether it checks them with no `quality`. A supervisor's subtasks are too unlike for that."""
    is_pilot: bool = False

    @property
    def has_effects(self) -> bool:
        """Whether its role may call a tool that has side effects or needs approval."""
        role = self.team
        assert isinstance(role, Role)
        unlisted = any(isinstance(each, ToolSource) and not each.complete for each in role.tools)
        tools = [each for tool in declared_tools(role.tools) for each in tool.reachable()]
        return unlisted or any(tool.effect or tool.approval for tool in tools)

    @property
    def why_not_packed(self) -> str | None:
        role = self.team
        if not isinstance(role, Role):
            return "only a single model role can be packed"
        if self.has_effects:
            return "redoing a lost item could repeat a tool's side effect"
        if role._judges_answers or role.exits.final_states:
            return "its exits judge each item by itself"
        if role.memory and (role.memory.knowledge or role.memory.relations):
            return "each item needs its own look into memory"
        if role.screen:
            return "its screen judges each item by itself"
        return None

    def estimate(self, estimator: Estimator, items: Items, context: EstimateContext) -> Estimate:
        """The estimate at the chosen width, with the verdict first among its verdicts."""
        chooser = WidthChooser(self, estimator, items, context)
        chosen, estimate, _ = chooser.decide()
        alone, error = chooser.alone, items.error
        samples = estimate.samples.copy()
        samples[:, :SECONDS] *= error
        samples[FIRM, SECONDS] *= np.minimum(error, 1)

        # One answer in a pack may take the whole cap, and the others be redone alone.
        slack = 1 if self._largest_pack(items) == 1 else 2
        roles = {
            name: spend.times(mean(error), 0)._replace(
                item_output_tokens=(spend.output_tokens - spend.loop_output_tokens) * mean(error),
                result_ceiling=alone.roles[name].times(0, items.most * slack).result_ceiling,
            )
            for name, spend in estimate.roles.items()
        }
        ceiling = alone.ceiling.plus(self._share_of_a_pack(estimator, items, context.within()))
        ceiling = ceiling.scaled(items.most)
        if planner := chooser.check_planner():
            ceiling = ceiling.plus(planner.ceiling())
        return replace(
            estimate,
            samples=samples,
            roles=roles,
            ceiling=ceiling,
            result=items.results(replace(alone.result, ceiling=alone.result.ceiling * slack)),
            verdicts=(chosen, *alone.verdicts),
        )

    def ceiling_of_an_item(
        self, estimator: Estimator, items: Items, context: EstimateContext
    ) -> CostVector:
        """At whatever width the run chooses, and with every packed item redone alone."""
        alone = estimator.estimate(self.team, items.size, context).ceiling
        return alone.plus(self._share_of_a_pack(estimator, items, context))

    def _largest_pack(self, items: Items) -> int:
        if self.width == "full" or self.why_not_packed or items.has_files:
            return 1
        largest = items.most / self.width if isinstance(self.width, int) else self.max_pack
        return math.ceil(min(largest, items.most, _LARGEST_PACK_PRICED))

    def _share_of_a_pack(
        self, estimator: Estimator, items: Items, context: EstimateContext
    ) -> CostVector:
        """An item's share of a ceiling is highest in the smallest pack, or in the largest."""
        share, largest = CostVector(), self._largest_pack(items)
        for size in {2, largest} if largest > 1 else ():
            packed = estimator.estimate(self.team, items.size, context, PackTask(size))
            share = share.at_least(packed.ceiling.scaled(1 / size))
        return share


class WidthChooser:
    def __init__(
        self, spec: FanOutSpec, estimator: Estimator, items: Items, context: EstimateContext
    ) -> None:
        self._spec = spec
        self._estimator = estimator
        self._items = items
        self._outer = context
        self._room = context.room
        self._inner = context.within()
        self.alone = self._alone()
        """An average item by itself."""
        self._conversations = {1: self.alone}
        self._needs: dict[int, CostVector] = {}
        self._later = Estimate()
        if context.later and context.room != UNBOUNDED:
            self._later = context.later(items.results(self.alone.result))

    def check_planner(self) -> CheckPlanner | None:
        spec, items = self._spec, self._items
        largest = spec._largest_pack(items)
        is_default = spec.checks_packs and spec.width == "auto" and largest > 1
        is_default = is_default and not self._is_batched
        if not (spec.quality or (is_default and items.most >= FEWEST_ITEMS)):
            return None
        assert isinstance(spec.team, Role)
        return CheckPlanner(spec.team, spec.quality, largest, self._estimator, items, self._outer)

    def decide(self) -> Decision:
        """By a check of the answers where one can be made, and otherwise on cost alone."""
        unchecked, estimate = self._without_a_check()
        count, is_required = self._items.count, self._spec.quality is not None
        if (planner := self.check_planner()) is None or not (is_required or count >= FEWEST_ITEMS):
            return Decision(unchecked, estimate)
        option, alone = self._price(count)
        is_pilot = is_required and self._spec.is_pilot
        planned = planner.plan(alone, self._later, unchecked.width, is_pilot=is_pilot)
        if isinstance(planned, str):
            if not is_required:
                return Decision(unchecked, estimate)
            return Decision(
                replace(unchecked, reason=verdict.explain(count, option, planned)), alone
            )
        if not (planned.fits or is_required):
            return Decision(unchecked, estimate)
        if not planned.fits and self._estimator.is_partial:  # an unfinished check gives no answers
            why = "the budget pays for only part of the job, and a check needs all of it"
            return Decision(replace(unchecked, reason=verdict.explain(count, option, why)), alone)
        reason = "A sample of the items decides how they are answered."
        checked = replace(unchecked, width=count, reason=reason, multiple=None, check=planned.check)
        return Decision(checked, planned.estimate, planned.plan)

    def _without_a_check(self) -> tuple[Verdict, Estimate]:
        spec, count = self._spec, self._items.count
        why = spec.why_not_packed
        if why is None and self._items.has_files:
            why = "an item with a file gets a prompt of its own"
        if (
            why is None
            and spec.width == "auto"
            and spec.team.name in self._estimator.resolved.scripted
        ):
            why = "a scripted model is packed only when the width is a number"
        if why is None and spec.width == "auto" and self._is_batched and not spec.quality:
            why = "checking packs, and redoing what they lose, would each take another batch"
        has_complaints = self._estimator.route_complaints.get(spec.team.name)
        if why is None and spec.width == "auto" and has_complaints and not spec.quality:
            why = "its packs drew a complaint, so they are used only after a check"
        widths = {count} if why else {*verdict.widths_for(count, spec.max_pack, self.alone.at_once)}
        fixed = count if why or spec.quality or spec.width == "full" else spec.width
        if isinstance(fixed, int):
            widths.add(fixed := min(fixed, count))
        priced = {width: self._price(width) for width in sorted(widths, reverse=True)}
        options = self._without_unsendable_packs(priced)
        if isinstance(fixed, int):
            chosen, why = priced[fixed][0], why or f"the width is set to {spec.width}"
        else:
            chosen, why = verdict.choose(
                options, self._estimator.premium, is_free=self._is_free, shortfall=self._shortfall
            )
        if chosen.exceeds == verdict.BUDGET and self._is_ample(priced[chosen.width][1].expected):
            why += f". {self._room_for_reservations(chosen)}"
        estimate, reason = priced[chosen.width][1], verdict.explain(count, chosen, why)
        multiple = self._multiple(estimate)
        return Verdict(spec.name, count, chosen.width, reason, options, multiple), estimate

    def _without_unsendable_packs(
        self, priced: dict[int, tuple[Option, Estimate]]
    ) -> tuple[Option, ...]:
        """Rules out packs that the guard would refuse even as the run's first request."""

        def can_send(pack: int) -> bool:
            return self._is_ample(self._job(pack, mean(self._items.size.likely)).first_reservation)

        options = tuple(option for option, _ in priced.values())
        if not any(each.exceeds == verdict.BUDGET for each in options):
            return options
        # Where nothing can run at all, the refusal should name the least that the job can cost.
        if not (can_send(1) or any(self._is_ample(each.expected) for _, each in priced.values())):
            return options
        return tuple(
            replace(each, exceeds=verdict.ONE_REQUEST)
            if each.pack > 1 and each.exceeds == verdict.BUDGET and not can_send(each.pack)
            else each
            for each in options
        )

    def _shortfall(self, option: Option) -> float:
        need, room = self._needs[option.width], self._room
        pairs = (need.nanos, room.nanos), (need.tokens, room.tokens)
        return max([1, *(n / left if left > 0 else math.inf for n, left in pairs if n)])

    def _room_for_reservations(self, option: Option) -> str:
        need = self._needs[option.width]
        is_money = need.nanos > self._room.nanos
        amount = format_usd(as_usd(need.nanos)) if is_money else f"{need.tokens:,.0f} tokens"
        return (
            f"With later stages, and each request reserved at its worst, it needs {amount}. "
            "Raise the budget, or lower Limits(output_tokens=)"
        )

    @property
    def _is_batched(self) -> bool:
        return self._estimator.resolved.targets[self._spec.team.name][0].model.batch

    @property
    def _is_free(self) -> bool:
        pricing = self._estimator.resolved.targets[self._spec.team.name][0].profile.pricing
        return pricing is None or pricing.free

    def _estimate(self, size: Size, kind: TaskKind = TaskKind()) -> Estimate:
        return self._estimator.estimate(self._spec.team, size, self._inner, kind)

    def _alone(self) -> Estimate:
        items, average = self._items, mean(self._items.size.likely)
        typical = self._estimate(items.size)
        if items.sizes is None or items.size.ceiling <= _SIZE_RATIO * average:
            return typical
        # Cost is not linear in size where a window or a price tier is passed.
        parts = []
        for count, size in _classes(items.size, items.sizes, average):
            share, part = count / items.count, self._estimate(size)
            parts.append(replace(part.times(share, most=1), samples=part.samples * share))
        mixed = in_sequence(parts)
        return replace(typical, samples=mixed.samples, roles=mixed.roles)

    def _conversation(self, pack: int) -> Estimate:
        if pack not in self._conversations:
            self._conversations[pack] = self._estimate(self._items.size, PackTask(pack))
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
        total = in_sequence(parts)
        self._needs[width] = self._need(total, pack)
        fits = self._is_ample(self._needs[width])
        # A job that runs out of money stops, so its time is what it would take with enough.
        seconds = self._seconds(width, pack, self._room if fits else UNBOUNDED)
        total = replace(total.lasting(seconds), at_once=at_once)
        cost = total.expected
        is_late = cost.seconds + self._later.expected.seconds > self._room.seconds
        overrun = verdict.BUDGET if not fits else verdict.DEADLINE if is_late else None
        exceeds = self._misfit(width, pack) or overrun
        return Option(width, pack, as_usd(cost.nanos), cost.tokens, cost.seconds, exceeds), total

    def _job(self, pack: int, item_bytes: float) -> verdict.ConversationCost:
        role, each = self._spec.team, self._conversation(pack)
        first = last = each.largest_request
        if isinstance(role, Role) and min(self._room[:SECONDS]) < math.inf:
            cost_model = self._estimator.cost_model(
                role, PackTask(pack) if pack > 1 else TaskKind()
            )
            first, last = cost_model.reservations(item_bytes, self._context(role))
        return verdict.ConversationCost(each.expected, first, last)

    def _context(self, role: Role[Any]) -> ContextSizes:
        return self._estimator.shown(role, self._inner, self._items.size)

    def _is_ample(self, cost: CostVector) -> bool:
        return not cost.costs_more_than(self._room)

    def _seconds(self, width: int, pack: int, room: CostVector) -> Samples:
        role, largest = self._spec.team, self._conversation(pack)
        rounds, all_held = 1.0, largest.expected.plus(largest.largest_request).scaled(width)
        if largest.expected.seconds and (width > largest.at_once or all_held.costs_more_than(room)):
            sizes, average = np.diff(self._edges(width)), mean(self._items.size.likely)
            jobs = {size: self._job(size, average) for size in np.unique(sizes).tolist()}
            # Reservations may use what later stages will need, since they give it back.
            in_order = [jobs[size] for size in sizes[:_CONVERSATIONS_FOLLOWED].tolist()]
            seconds = verdict.duration(in_order, largest.calls, largest.at_once, room)
            if (times := width / len(in_order) - 1) > 0:  # the last have the least money left
                spent = CostVector(*map(sum, zip(*(each.cost for each in in_order), strict=True)))
                left = room.minus(spent.scaled(times))
                last = verdict.duration(in_order, largest.calls, largest.at_once, left)
                seconds = seconds * times + last
            rounds = max(seconds / largest.expected.seconds, 1)
        seen_share = 1.0
        if isinstance(role, Role):
            seen_share = self._estimator.cost_model(role, TaskKind()).workload.seen_share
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
        role, items = self._spec.team, self._items
        assert isinstance(role, Role)
        if items.sizes is None:
            size = mean(items.size.likely) * pack
        else:
            size = float(np.add.reduceat(items.sizes, self._edges(width)[:-1]).max())
        context = self._context(role)
        if misfit := self._estimator.cost_model(role, PackTask(pack)).misfit(size, context):
            return misfit
        timed_out = self._conversation(pack).samples[FIRM, SECONDS] >= role.limits.seconds
        return verdict.TIME_LIMIT if timed_out.mean() > 0.5 else None

    def _need(self, total: Estimate, pack: int) -> CostVector:
        """The last request here, and the last of all, must each be reserved at its worst."""
        cost, later = total.expected, self._later
        here = total.largest_request
        if not self._is_ample(cost.plus(here)):  # close, so look more carefully
            size = self._items.size
            job = self._job(pack, self._largest_item() if size.values else mean(size.likely))
            last_call = job.cost.scaled(1 / max(self._conversation(pack).calls, 1))
            to_start = job.first_reservation.minus(job.cost)
            to_finish = job.later_reservation.minus(last_call)
            here = to_start.at_least(to_finish).at_least(NOTHING)
        return cost.plus(here.at_least(later.expected.plus(later.headroom)))

    def _largest_item(self) -> float:
        role, size = self._spec.team, self._items.size
        if not (isinstance(role, Role) and self._items.has_files):
            return size.ceiling
        return self._estimator.cost_model(role, TaskKind()).largest_item(size)

    def _multiple(self, chosen: Estimate) -> float | None:
        role, items = self._spec.team, self._items
        if not isinstance(role, Role) or items.count == 1:
            return None
        context = self._context(role)
        one = self._estimator.cost_model(role, TaskKind()).all_at_once(
            items.size, items.count, context
        )
        cost = chosen.expected
        return cost.tokens / one.tokens if self._is_free else cost.nanos / max(one.nanos, 1)


def _classes(size: Size, sizes: Samples, average: float) -> Iterator[tuple[int, Size]]:
    """Items of about one size: how many there are, and that size."""

    def ranks_of(sizes: Samples) -> Samples:
        return np.round(np.log(np.maximum(sizes / average, 1)) / math.log(_SIZE_RATIO))

    ranks = ranks_of(sizes)
    known = ranks if size.sizes is None else ranks_of(np.array(Items.of(size.values).sizes))
    classes: dict[float, list[Value]] = {}
    for rank, value in zip(known.tolist(), size.values, strict=True):
        classes.setdefault(rank, []).append(value)
    if size.sizes is None:
        yield from ((len(values), Size.of(*values)) for values in classes.values())
        return
    for rank in np.unique(ranks).tolist():
        own = sizes[ranks == rank]
        typical, values = float(own.mean()), classes.get(rank, ())
        known_as = replace(size, values=values, sizes=own)
        yield len(own), replace(known_as, likely=typical, firm=typical, ceiling=own.max())
