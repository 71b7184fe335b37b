"""Prices each width of a fan-out. The preview and the run decide with this same code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from retinue.blackboard.values import Value
from retinue.cost import verdict
from retinue.cost.estimate import DEFAULT_ITEMS, Estimate, Figures, Size, in_sequence, mean
from retinue.cost.forecast import Samples
from retinue.cost.preview import Option, Verdict, as_usd
from retinue.protocol.events import FannedOut
from retinue.roles.forms import Duty
from retinue.roles.packs import Pack
from retinue.roles.role import Role
from retinue.roles.team import Team
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools

if TYPE_CHECKING:
    from retinue.coordinator.estimator import Estimator
    from retinue.coordinator.outlook import Outlook
    from retinue.coordinator.topology import Step

VERDICTS = "verdicts"
DEFAULT_MAX_PACK = 8
_SIZE_CLASSES = 4

Width = int | Literal["auto", "full"]


@dataclass(frozen=True)
class Items:
    """What a fan-out is given."""

    count: int
    most: float
    size: Size
    """Of a typical item."""
    sizes: Samples | None = None
    """Of each item in order, if they are known."""
    is_firm: bool = True

    @classmethod
    def of(cls, values: Sequence[Value]) -> Items:
        sizes = np.array([len(value.text.encode()) for value in values], dtype=float)
        average = float(sizes.mean())
        return cls(
            len(sizes), len(sizes), Size(average, average, sizes.max(), values=values), sizes
        )

    @classmethod
    def within(cls, whole: Size) -> Items:
        if whole.values:
            items = cls.of([part for value in whole.values for part in value.parts])
            if len(whole.values) == 1:
                return items
            most: float = max(len(value.data) for value in whole.values)
            return cls(max(round(items.count / len(whole.values)), 1), most, items.size)
        count = max(round(whole.count or DEFAULT_ITEMS), 1)
        each = whole.item or Size(whole.likely / count, whole.firm / count, whole.ceiling)
        most = whole.ceiling / 2 if whole.most is None else whole.most
        return cls(count, max(most, count), each, is_firm=whole.count == whole.most)


@dataclass(frozen=True)
class Fan:
    """One team over many items."""

    name: str
    team: Team
    width: Width = "auto"
    max_pack: int = DEFAULT_MAX_PACK

    @property
    def why_not_packed(self) -> str | None:
        role = self.team
        if not isinstance(role, Role):
            return "only a single model role can be packed"
        unlisted = any(isinstance(each, ToolSource) and not each.complete for each in role.tools)
        tools = [each for tool in declared_tools(role.tools) for each in tool.reachable()]
        if unlisted or any(tool.effect or tool.approval for tool in tools):
            return "redoing a lost item could repeat a tool's side effect"
        if role.exits.min_confidence or role.exits.final_states:
            return "its exits judge each item by itself"
        return None

    def weigh(self, estimator: Estimator, items: Items, outlook: Outlook) -> Estimate:
        """The estimate at the chosen width, with the verdict first among its verdicts."""
        count, inner = items.count, outlook.within()
        alone = self._alone(estimator, items, inner)
        result = Size.list_of(alone.result, count, items.most)
        if not items.is_firm:
            result = replace(result, firm=0, most=max(items.most, count + 1))
        later = (
            outlook.later(result) if outlook.later and min(outlook.room) < math.inf else Estimate()
        )
        room = outlook.room.plus(later.expected.scaled(-1))

        why = self.why_not_packed
        if why is None and self.width == "auto" and self.team.name in estimator.cast.scripted:
            why = "a scripted model is packed only when the width is a number"
        widths = [count] if why else verdict.widths_for(count, self.max_pack)
        fixed = count if why or self.width == "full" else self.width
        if isinstance(fixed, int):
            fixed = min(fixed, count)
            widths = sorted({*widths, fixed}, reverse=True)
        priced = {
            width: self._option(estimator, items, width, alone, inner, room, later)
            for width in widths
        }
        options = tuple(option for option, _ in priced.values())
        if isinstance(fixed, int):
            chosen, why = priced[fixed][0], why or f"the width is set to {self.width}"
        else:
            chosen, why = verdict.choose(options, estimator.premium)

        estimate = priced[chosen.width][1]
        reason = verdict.explain(count, chosen, why)
        multiple = self._multiple(estimator, items, inner, estimate)
        return replace(
            estimate,
            ceiling=self.ceiling_of_an_item(estimator, items, inner).scaled(items.most),
            result=result,
            verdicts=(
                Verdict(self.name, count, chosen.width, reason, options, multiple),
                *alone.verdicts,
            ),
        )

    async def decide(self, step: Step, items: Items, label: str = "verdict") -> Verdict:
        """The verdict on the real items and the money that is left, journaled before it is used."""
        if earlier := await step.recall(label, Verdict, VERDICTS):
            return earlier
        execution = step.execution
        outlook = await execution.outlook(step, self.team)
        chosen = self.weigh(execution.estimator, items, outlook).verdicts[0]
        await step.remember(label, chosen, VERDICTS)
        execution.emit(FannedOut(self.name, step.id, chosen.items, chosen.width, chosen.reason))
        return chosen

    def ceiling_of_an_item(self, estimator: Estimator, items: Items, outlook: Outlook) -> Figures:
        """At whatever width the run chooses, and with every packed item redone alone."""
        ceiling = estimator.estimate(self.team, items.size, outlook).ceiling
        largest = items.most / self.width if isinstance(self.width, int) else self.max_pack
        largest = min(largest, items.most)
        if self.why_not_packed or self.width == "full" or largest <= 1:
            return ceiling
        shares = Figures()
        for size in {2, math.ceil(min(largest, 10_000))}:
            packed = estimator.estimate(self.team, items.size, outlook, Pack(size))
            shares = shares.at_least(packed.ceiling.scaled(1 / size))
        return ceiling.plus(shares)

    def _alone(self, estimator: Estimator, items: Items, outlook: Outlook) -> Estimate:
        """A typical item by itself."""
        if items.sizes is None or items.size.ceiling <= 4 * mean(items.size.likely):
            return estimator.estimate(self.team, items.size, outlook)
        # Cost is not linear in size where a window or a price tier is passed.
        classes: dict[int, list[Value]] = {}
        for size, value in zip(items.sizes, items.size.values, strict=True):
            rank = int(math.log(max(size / mean(items.size.likely), 1), 4) + 0.5)
            classes.setdefault(min(rank, _SIZE_CLASSES), []).append(value)
        parts = [
            (len(values) / items.count, estimator.estimate(self.team, Size.of(*values), outlook))
            for _, values in sorted(classes.items())
        ]
        shares = [replace(e.times(share, most=1), samples=e.samples * share) for share, e in parts]
        typical = estimator.estimate(self.team, items.size, outlook)
        return replace(in_sequence(shares), result=typical.result, verdicts=typical.verdicts)

    def _option(
        self,
        estimator: Estimator,
        items: Items,
        width: int,
        alone: Estimate,
        outlook: Outlook,
        room: Figures,
        later: Estimate,
    ) -> tuple[Option, Estimate]:
        small, larger = divmod(items.count, width)
        counts = {size: n for size, n in ((small, width - larger), (small + 1, larger)) if n}
        each = {
            size: estimator.estimate(self.team, items.size, outlook, Pack(size))
            if size > 1
            else alone
            for size in counts
        }
        total = in_sequence(
            [each[size].times(n, most=n, is_firm=items.is_firm) for size, n in counts.items()]
        )
        pack = max(counts)
        largest, typical = each[pack], total.expected.scaled(1 / width)
        worst = largest.largest_request
        # Reservations may use what later stages will need, since they give it back.
        reservable = room.plus(later.expected)
        rounds = verdict.rounds_for(width, largest.at_once, typical, worst, reservable)
        # Rounds before the last are of average packs, and the last lasts as its largest does.
        seconds = largest.seconds_for(width, rounds)
        seconds = seconds - (rounds - 1) * (largest.expected.seconds - typical.seconds)
        seconds = np.maximum(seconds, 0) * [[1], [items.is_firm]]
        total = replace(total.lasting(seconds), at_once=max(largest.at_once / width, 1))

        cost, exceeds = total.expected, None
        if pack > 1:
            assert isinstance(self.team, Role)
            sizing = estimator.sizing(self.team, Pack(pack))
            context = estimator.context(self.team, outlook)
            exceeds = sizing.misfit(_largest_pack(items, width, pack), context)
        # The last request must be reserved when all the others have been paid for.
        needed = cost.plus(worst.plus(typical.scaled(-1)).at_least(Figures()))
        if exceeds is None and (needed.nanos > room.nanos or needed.tokens > room.tokens):
            exceeds = verdict.BUDGET
        if exceeds is None and cost.seconds > room.seconds:
            exceeds = verdict.DEADLINE
        return Option(width, pack, as_usd(cost.nanos), cost.tokens, cost.seconds, exceeds), total

    def _multiple(
        self, estimator: Estimator, items: Items, outlook: Outlook, chosen: Estimate
    ) -> float | None:
        if not isinstance(self.team, Role) or items.count == 1:
            return None
        context = estimator.context(self.team, outlook)
        one = estimator.sizing(self.team, Duty()).all_at_once(items.size, items.count, context)
        cost = chosen.expected
        return cost.nanos / one.nanos if one.nanos else cost.tokens / one.tokens


def _largest_pack(items: Items, width: int, pack: int) -> float:
    if items.sizes is None:
        return mean(items.size.likely) * pack
    starts = np.arange(width) * items.count // width
    return float(np.add.reduceat(items.sizes, starts).max())
