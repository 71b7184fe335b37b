"""A lead that plans, and workers that do the plan."""

from __future__ import annotations

from collections.abc import Iterable

from retinue.coordinator.planner import Planner
from retinue.roles.role import Role
from retinue.roles.team import OutputT, Team


class Supervisor(Planner[OutputT]):
    """The lead plans, workers do what is ready in parallel, and the lead merges or replans.

    The lead's own tools are not steps: it calls them itself, as it plans and merges.
    """

    _plans_tools = False

    def __init__(
        self,
        lead: Role[OutputT],
        workers: Iterable[Team],
        *,
        max_rounds: int = 3,
        max_subtasks: int = 12,
        cache: float | None = None,
        name: str = "supervisor",
        description: str | None = None,
    ) -> None:
        super().__init__(
            lead,
            workers,
            max_rounds=max_rounds,
            max_subtasks=max_subtasks,
            cache=cache,
            name=name,
            description=description,
        )
