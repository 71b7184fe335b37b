"""A team's roles with their models, checked before anything is spent."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from retinue.blackboard.board import TASK
from retinue.coordinator.fan_out import FanOut
from retinue.coordinator.pipeline import Pipeline
from retinue.cost.budget import DEFAULT_USD, Budget
from retinue.cost.history import Subject
from retinue.models.caller import Route
from retinue.models.memo import by_identity
from retinue.models.model import Model
from retinue.models.scripted import ScriptedModel
from retinue.protocol.chat import JsonSchema
from retinue.protocol.checks import require_name
from retinue.protocol.errors import ConfigError
from retinue.roles.forms import Duty, Output
from retinue.roles.role import FunctionRole, Member, Role
from retinue.roles.team import Team
from retinue.tools.toolbox import declared_tools


class Cast:
    def __init__(self, team: Team, swaps: Mapping[str, Model]) -> None:
        self.team = team
        self.teams = list(team._walk())
        self.roles: dict[str, Member[Any]] = {}
        for role in self.teams:
            if isinstance(role, Member) and self.roles.setdefault(role.name, role) is not role:
                raise ConfigError(f"Two different roles are named {role.name!r}.")
        self.routes = {
            name: _routes(role.model, swaps.get(name)) if isinstance(role, Role) else ()
            for name, role in self.roles.items()
        }
        self.scripted = {
            name
            for name, routes in self.routes.items()
            if any(isinstance(route.model, ScriptedModel) for route in routes)
        }
        # What a function did with a script's answers says nothing of a real run either.
        self.scripted |= {
            name
            for name, role in self.roles.items()
            if self.scripted and any(each.name in self.scripted for each in role._walk())
        }
        self._subjects: dict[tuple[int, str], Subject] = {}

    def check(self, budget: Budget | None, shared: Collection[str]) -> None:
        for name in shared:
            require_name("A shared namespace", name)
            if name == TASK or name in self.roles:
                raise ConfigError(
                    f"The shared namespace {name!r} has the name of a role or the task."
                )
        for role in self.roles.values():
            for name in role.reads:
                if name != TASK and name not in self.roles and name not in shared:
                    raise ConfigError(
                        f"{role.name} reads {name!r}, which is no role's namespace. "
                        f"Give it a value with shared={{{name!r}: ...}}."
                    )
        if not isinstance(budget, Budget | None):
            raise ConfigError(f"budget= takes a Budget, such as Budget(usd=0.50), not {budget!r}.")
        if budget is not None:
            self._check_budget(budget)

    def keys(self) -> dict[Model, str | None]:
        models = (route.model for routes in self.routes.values() for route in routes)
        return {model: model.api_key() for model in models if not isinstance(model, ScriptedModel)}

    def subject(self, team: Team, duty: Duty = Duty()) -> Subject:
        """What `team`'s lessons are filed under. A role's tasks and a team's shapes are apart."""
        key = id(team), duty.name
        if key not in self._subjects:
            self._subjects[key] = self._subject(team, duty)
        return self._subjects[key]

    @staticmethod
    def has_shapes(team: Team) -> bool:
        """Whether a model or a function decides how often its members are called."""
        return bool(team._members) and not isinstance(team, Pipeline | FanOut)

    def shape_subject(self, team: Team) -> Subject:
        members = _digest([[each.name, self._model_name(each)] for each in team._walk()])
        wording = _digest([getattr(each, "instructions", "") for each in team._walk()])
        return Subject(f"shape|{team.name}|{members}", "", wording)

    def _subject(self, role: Team, duty: Duty) -> Subject:
        topic = f"role|{role.name}|{self._model_name(role)}"
        if isinstance(role, FunctionRole):
            code = getattr(role.function, "__code__", None)
            return Subject(topic, _digest(code.co_code.hex()) if code else "")
        assert isinstance(role, Role)
        tools = [tool.name for tool in declared_tools(role.tools)]
        contract = _digest([duty.name, _schema_of(role.output), tools])
        return Subject(topic, contract, _digest(role.instructions))

    def _model_name(self, team: Team) -> str:
        if not isinstance(team, Role):
            return ""
        model = self.routes[team.name][0].model
        effort = (model.settings or {}).get("reasoning_effort")
        return f"{model.name} ({effort})" if effort else model.name

    def _check_budget(self, budget: Budget) -> None:
        if unknown := budget.per_role.keys() - self.roles.keys():
            raise ConfigError(f"The budget caps {min(unknown)!r}, but the team has no such role.")
        for name, routes in self.routes.items():
            in_dollars = budget.usd is not None or budget.account or name in budget.per_role
            for model, facts in routes:
                if in_dollars and facts.tariff is None:
                    raise ConfigError(
                        f"{name}'s model {model.name} has no known price, so a dollar budget "
                        "cannot be kept. Give one with Model(..., price=Price(input=, output=)), "
                        "in dollars per million tokens, or use Budget(tokens=)."
                    )


def default_cap(*casts: Cast) -> int | None:
    """The dollars to put in a `Budget` that was made for other limits, since any lifts the default.

    None only where a model with no price rules dollars out, and nothing else has a price.
    """
    roles = [role for cast in casts for role in cast.roles.values()]
    tariffs = [r.facts.tariff for cast in casts for routes in cast.routes.values() for r in routes]
    embedders = (r.memory.knowledge.embedder for r in roles if r.memory and r.memory.knowledge)
    tariffs += [each.resolved().tariff for each in embedders if isinstance(each, Model)]
    is_paid = any(tariff and not tariff.free for tariff in tariffs)
    is_paid |= any(tool.worst_usd for role in roles for tool in declared_tools(role.tools))
    return DEFAULT_USD if is_paid or None not in tariffs else None


def _routes(own: Model, swap: Model | None) -> tuple[Route, ...]:
    routes = tuple(Route(model, model.resolved()) for model in (swap or own).chain())
    tariff = routes[0].facts.tariff
    if isinstance(swap, ScriptedModel) and tariff and tariff.free and own.resolved().tariff:
        # A script stands in at the real model's price, so that budgets can be tested.
        facts = replace(routes[0].facts, tariff=own.resolved().tariff)
        return (Route(swap, facts), *routes[1:])
    return routes


@by_identity
def _schema_of(output: Any) -> JsonSchema:
    return Output.of(output).schema


def _digest(value: object) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()[:12]
