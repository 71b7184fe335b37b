"""Stages in a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from retinue.coordinator.fan_out import FanOut, overlap
from retinue.coordinator.outlook import Outlook
from retinue.coordinator.topology import Step, Topology
from retinue.cost.estimate import UNBOUNDED, Estimate, Size
from retinue.protocol.errors import ConfigError
from retinue.protocol.messages import ContextRef
from retinue.roles.team import OutputT, Team

if TYPE_CHECKING:
    from retinue.coordinator.estimator import Estimator

Later = Callable[[Size], Estimate]


class Pipeline(Topology[OutputT]):
    """Each stage gets the output of the one before."""

    def __init__(
        self,
        *stages: *tuple[*tuple[Team[Any], ...], Team[OutputT]],
        name: str = "pipeline",
        description: str = "",
    ) -> None:
        super().__init__(name, description, stages)
        if not self._members:
            raise ConfigError("A Pipeline needs at least one stage.")
        self.stages = self._members
        self._takes = self.stages[0]._takes

    def _estimate(self, estimator: Estimator, size: Size, outlook: Outlook) -> Estimate:
        return self._estimate_from(0, estimator, size, outlook)

    async def _perform(self, step: Step, ref: ContextRef) -> ContextRef:
        execution, position = step.execution, 0
        outlook = Outlook(later=step.later)
        while position < len(self.stages):
            stage = self.stages[position]
            own = step.child(position, later=self._after(position, execution.estimator, outlook))
            position += 1
            if not isinstance(stage, FanOut):
                ref = await own.perform(stage, ref)
                continue
            together = [(stage, own)]
            for following in self.stages[position:]:
                if not (isinstance(following, FanOut) and following._can_follow_item_by_item(step)):
                    break
                together.append((following, step.child(position)))
                position += 1
            ref = await overlap(together, ref)
        return ref

    def _estimate_from(
        self, start: int, estimator: Estimator, size: Size, outlook: Outlook
    ) -> Estimate:
        total = Estimate(result=size)
        for position in range(start, len(self.stages)):
            here = replace(outlook.after(total), later=self._after(position, estimator, outlook))
            total = total.then(estimator.estimate(self.stages[position], total.result, here))
        return total

    def _after(self, position: int, estimator: Estimator, outlook: Outlook) -> Later | None:
        if position == len(self.stages) - 1:
            return outlook.later

        def later(size: Size) -> Estimate:
            # With no limit in view, the stages that follow do not look further ahead in turn.
            unhurried = replace(outlook, room=UNBOUNDED, later=None)
            rest = self._estimate_from(position + 1, estimator, size, unhurried)
            return rest.then(outlook.later(rest.result)) if outlook.later else rest

        return later
