"""Prices each width of a fan-out. The preview and the run decide with this same code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from retinue.blackboard.values import Value
from retinue.coordinator.weighing import Weighing
from retinue.cost.estimate import (
    FIRM,
    SECONDS,
    Estimate,
    Figures,
    Quantity,
    Size,
    around,
    mean,
)
from retinue.cost.forecast import Samples
from retinue.cost.preview import Verdict
from retinue.cost.workload import DEFAULT_ITEMS, DEFAULT_SPREAD
from retinue.protocol.events import FannedOut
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
_LARGEST_PACK_PRICED = 10_000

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
    """False where the count is a guess."""
    error: Quantity = 1
    """The true count as a multiple of `count`."""

    @classmethod
    def of(cls, values: Sequence[Value]) -> Items:
        sizes = np.array(
            [len(value.text.encode(errors="replace")) for value in values], dtype=float
        )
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
            average = items.count / len(whole.values)
            count = max(round(average), 1)
            return cls(count, most, items.size, error=average / count)
        average = whole.count or min(DEFAULT_ITEMS, whole.most or DEFAULT_ITEMS)
        count, error = max(round(average), 1), whole.count_error
        # A list is long because it has many items, more than because they are large.
        each = whole.item or Size(
            mean(whole.likely) / average, mean(whole.firm) / average, whole.ceiling
        )
        most = max(whole.ceiling / 2 if whole.most is None else whole.most, count)
        if error is not None:
            return cls(count, most, each, error=error * average / count)
        guess = around(average, DEFAULT_SPREAD, 1, most)
        return cls(count, most, each, is_firm=False, error=guess / count)

    def results(self, each: Size) -> Size:
        """The list that has one of these for each item."""
        whole = Size.list_of(each, self.count, self.most)
        return replace(
            whole,
            likely=whole.likely * self.error,
            firm=whole.firm * self.error * self.is_firm,
            count=self.count * mean(self.error),
            count_error=self.error / mean(self.error) if self.is_firm else None,
        )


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
        weighing = Weighing(self, estimator, items, outlook)
        chosen, estimate = weighing.choose()
        alone, error = weighing.alone, items.error
        samples = estimate.samples.copy()
        samples[:, :SECONDS] *= error
        samples[FIRM, SECONDS] *= np.minimum(error, 1)

        # One answer in a pack may take the whole cap, and the others be redone alone.
        slack = 1 if self._largest_pack(items) == 1 else 2
        roles = {
            name: spend.times(mean(error), 0)._replace(
                result_ceiling=alone.roles[name].times(0, items.most * slack).result_ceiling
            )
            for name, spend in estimate.roles.items()
        }
        ceiling = alone.ceiling.plus(self._share_of_a_pack(estimator, items, outlook.within()))
        return replace(
            estimate,
            samples=samples,
            roles=roles,
            ceiling=ceiling.scaled(items.most),
            result=items.results(replace(alone.result, ceiling=alone.result.ceiling * slack)),
            verdicts=(chosen, *alone.verdicts),
        )

    async def decide(self, step: Step, items: Items, label: str = "verdict") -> Verdict:
        """The verdict on the real items and the money that is left, journaled before it is used."""
        if earlier := await step.recall(label, Verdict, VERDICTS):
            return earlier
        execution = step.execution
        outlook = await execution.outlook(step, self.team)
        chosen, _ = Weighing(self, execution.estimator, items, outlook).choose()
        await step.remember(label, chosen, VERDICTS)
        execution.emit(FannedOut(self.name, step.id, chosen.items, chosen.width, chosen.reason))
        return chosen

    def ceiling_of_an_item(self, estimator: Estimator, items: Items, outlook: Outlook) -> Figures:
        """At whatever width the run chooses, and with every packed item redone alone."""
        alone = estimator.estimate(self.team, items.size, outlook).ceiling
        return alone.plus(self._share_of_a_pack(estimator, items, outlook))

    def _largest_pack(self, items: Items) -> int:
        if self.width == "full" or self.why_not_packed:
            return 1
        largest = items.most / self.width if isinstance(self.width, int) else self.max_pack
        return math.ceil(min(largest, items.most, _LARGEST_PACK_PRICED))

    def _share_of_a_pack(self, estimator: Estimator, items: Items, outlook: Outlook) -> Figures:
        """An item's share of a ceiling is highest in the smallest pack, or in the largest."""
        share, largest = Figures(), self._largest_pack(items)
        for size in {2, largest} if largest > 1 else ():
            packed = estimator.estimate(self.team, items.size, outlook, Pack(size))
            share = share.at_least(packed.ceiling.scaled(1 / size))
        return share
