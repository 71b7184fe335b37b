"""What a command's arguments ask for: a team, its task, its budget and where it runs."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from retinue.cli.inputs import InputKind, InputReader
from retinue.cli.loader import TeamFileNotFound, load_team
from retinue.cli.output import say
from retinue.cli.rows import RowOptions
from retinue.coordinator.resolved_team import ResolvedTeam, default_cap
from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runtime import Runtime
from retinue.coordinator.topologies.fan_out import FanOut
from retinue.cost.budget import Budget
from retinue.journal.fan_outs import WHOLE_ROWS
from retinue.memory.scope import Scope
from retinue.models.model import Model
from retinue.models.providers import COMPATIBLE, split_name
from retinue.monitoring import tracing_from_environment
from retinue.protocol.errors import ConfigError, clip
from retinue.roles.prompting.history import with_history
from retinue.roles.quality import Quality
from retinue.roles.role import Role
from retinue.roles.team import Team, walk
from retinue.store import exists, locate
from retinue.store.sqlite import MEMORY

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class QualityOptions(NamedTuple):
    """--quality and --cheaper. What they leave unsaid stays as the team's file has it."""

    agreement: float | None = None
    cheaper: Sequence[str] = ()

    @classmethod
    def take_from(cls, words: Sequence[str]) -> tuple[QualityOptions, list[str]]:
        """The reverse of `words`. It also gives the words that are not its own."""
        split = [word.partition("=") for word in words]
        agreement = next((float(value) for name, _, value in split if name == "--quality"), None)
        options = cls(agreement, [value for name, _, value in split if name == "--cheaper"])
        return options, [word for word in words if word not in options.words]

    @property
    def words(self) -> list[str]:
        agreement = [] if self.agreement is None else [f"--quality={self.agreement}"]
        return [*agreement, *(f"--cheaper={name}" for name in self.cheaper)]

    def apply(self, team: Team) -> None:
        if not self.words:
            return
        found = [
            (e, e.team) for e in walk(team) if isinstance(e, FanOut) and isinstance(e.team, Role)
        ]
        if not found:
            raise ConfigError(
                f"--quality and --cheaper need a FanOut of a model role, and {team.name} has none."
            )
        for fan_out, role in found:
            own = fan_out.quality or Quality()
            agreement = own.agreement if self.agreement is None else self.agreement
            known = {model.name: model for model in own.cheaper}
            cheaper = [known.get(name) or find_model(name, role.model) for name in self.cheaper]
            fan_out._set_quality(
                Quality(
                    agreement,
                    confidence=own.confidence,
                    cheaper=cheaper or own.cheaper,
                    same=own.same,
                )
            )


@dataclass(frozen=True)
class LoadedTeam:
    """A team from a file, with the models that --model gave its roles."""

    team: Team
    address: str
    models: Mapping[str, Model]
    quality: QualityOptions | None = None

    @classmethod
    def load(
        cls, address: str, overrides: Mapping[str, str], quality: QualityOptions | None = None
    ) -> LoadedTeam:
        team, address = load_team(address)
        if quality:
            quality.apply(team)
        own = models_of(team)
        if unknown := overrides.keys() - own.keys():
            raise ConfigError(
                f"--model names {min(unknown)!r}, but the roles that have a model are: "
                f"{', '.join(own) or 'none'}."
            )
        models = {role: find_model(name, own[role]) for role, name in overrides.items()}
        return cls(team, address, models, quality)

    @classmethod
    def of_run(
        cls, run: Run[Any], address: str | None, models: Sequence[str] | None = None
    ) -> LoadedTeam:
        """The team that a run started with, but for what --team and --model say."""
        source = reader_of(run).state.start.source
        stored_address, *stored = shlex.split(source) if source else [""]
        if not (address or stored_address):
            raise ConfigError(
                f"Run {run.id} was not started from the command line. "
                "Name its team with --team FILE."
            )
        quality, stored_models = QualityOptions.take_from(stored)
        overrides = pairs("--model", stored_models) | pairs("--model", models)
        try:
            return cls.load(address or stored_address, overrides, quality)
        except TeamFileNotFound as error:
            advice = "" if address else " If it has moved, name it with --team FILE."
            raise ConfigError(f"{error}{advice}") from None

    @property
    def source(self) -> str:
        """What a run records, for `of_run` to read."""
        overrides = (f"{role}={model.name}" for role, model in self.models.items())
        return shlex.join([self.address, *overrides, *(self.quality.words if self.quality else ())])

    @property
    def resolved(self) -> ResolvedTeam:
        return ResolvedTeam(self.team, self.models)

    def default_cap(self) -> Budget:
        return default_cap(self.resolved)


@dataclass(frozen=True)
class BudgetOptions:
    """The parts of a budget that were given."""

    usd: float | None = None
    tokens: int | None = None
    seconds: float | None = None
    partial: bool = False

    @property
    def bounds_spending(self) -> bool:
        return self.usd is not None or self.tokens is not None

    def apply(self, base: Budget | None, cap: Callable[[], Budget]) -> Budget | None:
        """`base` with these parts replaced. `cap` gives the base if nothing bounds spending."""
        given: dict[str, Any] = {
            name: value for name, value in vars(self).items() if value is not None
        }
        if not self.partial:
            del given["partial"]
        if not given:
            return base
        if base is None and not self.bounds_spending:
            base = cap()
        if self.usd is not None:
            given["_is_default_cap"] = False
        return replace(base or Budget(), **given)


@dataclass(frozen=True)
class RunArguments:
    loaded: LoadedTeam
    task: Any
    shared: Mapping[str, Any]
    budget: Budget | None
    limits: BudgetOptions
    scope: Scope
    reuse: bool = False

    @classmethod
    def read(
        cls,
        address: str,
        inputs: Sequence[str] | None,
        shared: Sequence[str] | None,
        models: Sequence[str] | None,
        limits: BudgetOptions,
        user: str | None,
        conversation: str | None,
        rows: RowOptions | None = None,
        reuse: bool = False,
        quality: QualityOptions | None = None,
        history: Path | None = None,
    ) -> RunArguments:
        scope = Scope(user, conversation)
        loaded = LoadedTeam.load(address, pairs("--model", models), quality)
        budget, reader = limits.apply(None, loaded.default_cap), InputReader()
        values = read_shared(shared, reader)
        if history:
            values = dict(with_history(values, _read_history(history, reader)))
        kind = InputKind.of(loaded.team)
        if WHOLE_ROWS in values:
            raise ConfigError(f"--shared cannot use the name {WHOLE_ROWS}, which --rows uses.")
        if rows:
            task, whole_rows = rows.read(inputs or [], loaded.team, reader)
            return cls(loaded, task, values | whole_rows, budget, limits, scope, reuse)
        reader.tables_as_text.clear()  # a shared table is meant to be read whole
        task = reader.task(inputs or [], kind)
        if reader.tables_as_text and kind is not InputKind.TEXT:
            table = reader.tables_as_text[0]
            say(f"Warning: all of {table} is one item. To make each row an item, add --rows.")
        return cls(loaded, task, values, budget, limits, scope, reuse)


@dataclass(frozen=True)
class RuntimeOptions:
    ray: str
    store: str | None

    @property
    def ray_address(self) -> str | None:
        return None if self.ray.lower() == "none" else self.ray

    def open(self, models: Mapping[str, Model]) -> Runtime:
        if self.ray_address and locate(self.store) == MEMORY:
            raise ConfigError(f"Ray actors cannot share a {MEMORY} store. Add --ray none.")
        return Runtime(self.ray_address, self.store, models, after_run=tracing_from_environment())

    @property
    def flags(self) -> list[str]:
        """What a later command must repeat. A URL may hold a password, so is never shown."""
        words = [] if self.ray == "local" else ["--ray", self.ray]
        if self.store:
            words += ["--store", "URL" if "://" in self.store else self.store]
        return words


def require_store(store: str | None, called: str = "the runs' store") -> None:
    """From the wrong folder, a command would seem to work, and find or change nothing."""
    if not exists(location := locate(store)):
        raise ConfigError(f"There is no store at {location}. Name {called} with --store.")


def pairs(option: str, arguments: Sequence[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for argument in arguments or ():
        name, _, value = argument.partition("=")
        if not (name and value):
            raise ConfigError(f"{option} takes NAME=VALUE, not {clip(argument, 80)!r}.")
        if name in found:
            raise ConfigError(f"{option} names {name!r} twice.")
        found[name] = value
    return found


def read_shared(arguments: Sequence[str] | None, reader: InputReader) -> dict[str, Any]:
    given = pairs("--shared", arguments)
    return {name: reader.task([argument], InputKind.TEXT) for name, argument in given.items()}


def _read_history(path: Path, reader: InputReader) -> Any:
    if not (path := path.expanduser()).exists():
        raise ConfigError(f"--history takes a file, and there is no {clip(str(path), 80)}.")
    return reader.json(path)


def seconds_in(option: str, age: str) -> float:
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", age)):
        raise ConfigError(f"{option} takes an age such as 90m, 12h, 30d or 2w, not {age!r}.")
    return float(parts[1]) * _SECONDS_IN[parts[2]]


def models_of(*teams: Team) -> dict[str, Model]:
    """By role, for the roles that have one."""
    return {
        each.name: each.model for team in teams for each in walk(team) if isinstance(each, Role)
    }


def find_model(name: str, own: Model) -> Model:
    """A name with no prefix is another model on the role's own server."""
    if name == own.name:
        return own
    if split_name(name, has_base_url=True)[0] is COMPATIBLE and own.provider is COMPATIBLE:
        return Model(
            name,
            base_url=own.base_url,
            api_key_env=own.api_key_env,
            api_key_from=own.api_key_from,
            headers=own.headers,
        )
    return Model(name)
