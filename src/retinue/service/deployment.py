"""A service joined to a runtime: its teams, checked, and the budget of each."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from retinue.coordinator.resolved_team import ResolvedTeam, default_cap
from retinue.coordinator.runtime import Runtime, driver_of
from retinue.cost.budget import DEFAULT_USD, Account, Budget
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError, clip
from retinue.roles.role import BaseRole, FunctionRole
from retinue.roles.team import Team, first_reader, walk
from retinue.service.config import Intake, Lane, Service, lanes_of
from retinue.service.errors import Refused
from retinue.service.examples import Sorter
from retinue.service.intake import intake_team
from retinue.service.request_state import Payload, memory_user
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools
from retinue.util.pii import redact

logger = logging.getLogger("retinue")


class Deployment:
    """Making one finds the mistakes in a definition, before any request is accepted."""

    def __init__(self, service: Service, runtime: Runtime, sorter: Sorter | None = None) -> None:
        self.service = service
        self._sorter = sorter
        self.runtime = runtime
        self.driver = driver_of(runtime)
        self.lanes = lanes_of(service)
        self.intake = service.intake and intake_team(service.intake, self.lanes)
        self.hinted_intake = service.intake and intake_team(
            service.intake, self.lanes, has_hints=True
        )
        """Is there whatever the settings, for a run that began before a restart."""
        self.queues: dict[str | None, Lane | Intake] = dict(self.lanes.items())
        """The settings of each queue, by its lane's name. None names the intake."""
        self.redact: Callable[[str], str] | None = (
            redact if service.redact is True else service.redact or None
        )
        if self.redact:
            self.redact("+1 202 555 0100")  # a missing extra is reported now
        self.tools: list[str] = []
        self.has_tool_sources = False
        """A source may learn the names of its tools only once it is connected."""
        self._caps = {name: cap_of(lane, self.driver.models) for name, lane in self.lanes.items()}
        self._task_types = {name: _declared_task(lane.team) for name, lane in self.lanes.items()}
        if service.intake and self.intake:
            self.queues[None] = service.intake
            self._check(self.intake, self.budget(None), {})
        for name, lane in self.lanes.items():
            self._check(lane.team, self.budget(name), lane.shared)
            if rollout := lane.rollout:
                for budget in (self.budget(name), rollout.shadow_budget):
                    self._check(rollout.team, budget, lane.shared)

    def route(self, task: Any, named: str | None, limits: Mapping[str, float]) -> Lane | None:
        """The lane that takes a request. None leaves it to the intake."""
        lane = self._choose_lane(task, named)
        lanes = [lane.name] if lane else self.lanes
        for name, limit in limits.items():
            allowed = [getattr(self.budget(each) or Budget(DEFAULT_USD), name) for each in lanes]
            if None not in allowed and limit > max(allowed):
                raise Refused(
                    403, f"budget.{name} can only lower the server's limit of {max(allowed)}."
                )
        if lane:
            self.check_task(lane, task)
        return lane

    def _choose_lane(self, task: Any, named: str | None) -> Lane | None:
        if named is not None:
            if named not in self.lanes:
                raise Refused(422, f"There is no such lane. There are: {', '.join(self.lanes)}.")
            return self.lanes[named]
        for lane in self.lanes.values():
            try:
                if lane.claims(task):
                    return lane
            except Exception as error:  # a rule written for text may be given any JSON
                logger.warning("The rule of %s raised %s.", lane.name, type(error).__name__)
        if self.intake:
            if (task.strip() if isinstance(task, str) else task) in (None, "", [], {}):
                raise Refused(422, "The task is empty, so no lane can be chosen for it.")
            return None
        if default := next((lane for lane in self.lanes.values() if lane.when is None), None):
            return default
        raise Refused(422, f"No rule takes this task. Name a lane: {', '.join(self.lanes)}.")

    async def sort(self, task: Any) -> str | None:
        """The lane that the examples are sure of."""
        if self._sorter is None:
            return None
        try:
            return await asyncio.to_thread(self._sorter.sort, task)
        except Exception as error:  # the model can still choose
            logger.warning("The intake's embedder raised %s.", type(error).__name__)
            return None

    def check_task(self, lane: Lane, task: Any) -> None:
        """Python callers are trusted to pass what a function role declares, and clients are not."""
        if task_type := self._task_types[lane.name]:
            try:
                task_type.validate_json(to_json(task), strict=True)
            except ValidationError as error:
                first = error.errors()[0]
                where = clip(".".join(map(str, ("task", *first["loc"]))), 100)
                raise Refused(422, f"{where}: {first['msg']}.") from None

    def budget(
        self,
        lane: str | None,
        limits: Mapping[str, float] | None = None,
        account: Account | None = None,
    ) -> Budget | None:
        """The server's budget, with what a client lowered and the account that it is charged to."""
        default = self.service.budget
        budget = self.queues[lane].budget or default
        account = account or (budget and budget.account) or (default and default.account) or None
        if not (limits or account):
            return budget
        # Any Budget lifts the default cap, which a client must not be able to do.
        budget = budget or self._caps[lane or ""]
        lowered: dict[str, Any] = {
            name: limit if (own := getattr(budget, name)) is None else min(limit, own)
            for name, limit in (limits or {}).items()
        }
        if "usd" in lowered:  # a limit that a client sets needs real prices
            lowered["_is_default_cap"] = False
        return replace(budget, account=account, **lowered)

    def arguments(
        self, lane: str | None, team: Team, payload: Payload, conversation: str | None
    ) -> dict[str, Any]:
        """What `Driver.preview` and `Driver.start` both take, so that they refuse the same."""
        memories = (each.memory for each in walk(team) if isinstance(each, BaseRole))
        remembers = any(each and each.conversation for each in memories)
        return {
            "team": team,
            "task": payload.task,
            "history": payload.history,
            "shared": self.lanes[lane].shared if lane else None,
            "caller": payload.caller,
            "user": memory_user(payload.caller),
            # For a team with no memory of it, a conversation only keeps requests in order.
            "conversation": conversation if remembers else None,
        }

    def _check(self, team: Team, budget: Budget | None, shared: Mapping[str, Any]) -> None:
        resolved = ResolvedTeam(team, self.driver.models)
        resolved.check(budget, shared)
        resolved.keys()
        given = [each for member in resolved.roles.values() for each in member.tools]
        self.tools = sorted({*self.tools, *(tool.name for tool in declared_tools(given))})
        self.has_tool_sources |= any(isinstance(each, ToolSource) for each in given)

    def team(self, lane: str, version: str | None) -> Team:
        """A version that is no longer being rolled out has become the lane's own, or has gone."""
        if lane not in self.lanes:
            raise ConfigError(f"The server no longer has the lane {lane}.")
        rollout = self.lanes[lane].rollout
        return rollout.team if rollout and rollout.version == version else self.lanes[lane].team


def cap_of(lane: Lane, models: Mapping[str, Model]) -> Budget:
    teams = [lane.team, *([lane.rollout.team] if lane.rollout else [])]
    return default_cap(*(ResolvedTeam(team, models) for team in teams))


def _declared_task(team: Team) -> TypeAdapter[Any] | None:
    first = first_reader(team)
    try:
        return TypeAdapter(first.task_type) if isinstance(first, FunctionRole) else None
    except PydanticUserError:  # no JSON can be checked against it
        return None
