"""Stages in a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from retinue.coordinator.fan_out import FanOut, overlap
from retinue.coordinator.outlook import Outlook
from retinue.coordinator.topology import Step, Topology
from retinue.coordinator.widths import Items
from retinue.cost.estimate import SECONDS, UNBOUNDED, Estimate, Size
from retinue.cost.forecast import Samples
from retinue.protocol.errors import ConfigError
from retinue.protocol.messages import ContextRef
from retinue.roles.role import Role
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
        for stage, following in pairwise(self.stages):
            _require_items_for_a_fan_out(stage, following)
        return self._estimate_from(0, estimator, size, outlook)

    async def _perform(self, step: Step, ref: ContextRef) -> ContextRef:
        execution, position = step.execution, 0
        outlook = Outlook(later=step.later)
        while position < len(self.stages):
            own = step.child(position, later=self._after(position, execution.estimator, outlook))
            # With a partial budget, each fan-out first works out what to hold back for the rest.
            together = [] if execution.is_partial else self._overlapping(position)
            if together:
                steps = [own, *(step.child(position + n) for n in range(1, len(together)))]
                ref = await overlap(list(zip(together, steps, strict=True)), ref)
            else:
                ref = await own.perform(self.stages[position], ref)
            position += len(together) or 1
        return ref

    def _overlapping(self, position: int) -> list[FanOut]:
        """The fan-outs from here on that an item goes through without waiting for other items."""
        together: list[FanOut] = []
        for stage in self.stages[position:]:
            if not isinstance(stage, FanOut) or (together and not stage._can_overlap(together)):
                break
            together.append(stage)
        return together

    def _estimate_from(
        self, position: int, estimator: Estimator, size: Size, outlook: Outlook
    ) -> Estimate:
        total = Estimate(result=size)
        while position < len(self.stages):
            together, backlogs = self._overlapping(position), []
            stages: list[Team] = [*together] or [self.stages[position]]
            for stage in stages:
                later = self._after(position, estimator, outlook)
                here = replace(outlook.after(total), later=later)
                own = estimator.estimate(stage, total.result, here)
                if len(together) > 1 and own.verdicts:
                    assert isinstance(stage, FanOut)
                    item = Items.within(total.result).size
                    one = estimator.estimate(stage.team, item, here.within())
                    backlogs.append((stage, np.maximum(own.samples - one.samples, 0)[:, SECONDS]))
                total = total.then(own)
                position += 1
            if backlogs:
                total = total.lasting(total.samples[:, SECONDS] - _saved(backlogs, estimator))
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


def _saved(backlogs: list[tuple[FanOut, Samples]], estimator: Estimator) -> Samples:
    """The seconds that overlap saves. A backlog is a fan-out's time beyond that of one item.

    Backlogs are worked off side by side, but for those that queue at the same model.
    """
    routes = estimator.cast.routes
    queues: defaultdict[str | FanOut, Samples] = defaultdict(lambda: np.zeros(()))
    for stage, backlog in backlogs:
        models = {routes[r.name][0].model.identity for r in stage._walk() if isinstance(r, Role)}
        for queue in models or (stage,):
            queues[queue] = queues[queue] + backlog
    saved: Samples = sum(each for _, each in backlogs) - np.max([*queues.values()], axis=0)
    return saved


def _require_items_for_a_fan_out(stage: Team, following: Team) -> None:
    """Without this, the mistake would show only once `stage` had been paid for."""
    while isinstance(following, Pipeline):
        following = following.stages[0]
    while isinstance(stage, Topology) and not isinstance(stage, FanOut):
        stage = stage._members[-1 if isinstance(stage, Pipeline) else 0]  # the one that answers
    if isinstance(following, FanOut) and isinstance(stage, Role):
        output = stage.output
        if isinstance(output, type) and issubclass(output, str | int | float | BaseModel):
            raise ConfigError(
                f"{following.name} needs a list or a dict of items, but {stage.name} gives one "
                f"{output.__name__}. Give {stage.name} an output such as list[{output.__name__}], "
                "or put a function role between them."
            )
