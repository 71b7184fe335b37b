"""What a service is made of. These are plain values, and start nothing."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING, Any, Literal

from retinue.coordinator.hooks import AfterRun
from retinue.cost.budget import Account, Budget
from retinue.memory.knowledge import MINILM, local_embedder_name
from retinue.models.model import Model
from retinue.monitoring import Alert, Threshold
from retinue.protocol.errors import ConfigError, clip
from retinue.roles.screens import Check, checked_screen
from retinue.roles.team import Team
from retinue.util.checks import require_amount, require_count, require_name, require_type
from retinue.util.text import folded

if TYPE_CHECKING:
    from fastapi import FastAPI

MIN_TOKEN = 16
MAX_USER = 128
MIN_RUNS = 10
"""How many runs a rollout's threshold waits for, if it is given as text."""
MAX_EXAMPLES = 2000
"""In one service. The time to fit them grows with the cube of their number."""
MAX_EXAMPLE_BYTES = 1000
"""About as much as the embedder reads."""

_TOKEN = re.compile(rf"[!-~]{{{MIN_TOKEN},}}")
_HOST = re.compile(r"[\w.-]+")
_ORIGIN = re.compile(r"https?://[\w.:\[\]-]+")


@dataclass(frozen=True)
class Client:
    """Who a token stands for. Nothing in a request can change it."""

    tenant: str
    user: str | None = None
    _: KW_ONLY
    permissions: Sequence[str] = ()
    """Names that tools can require. They reach the run in its `caller`."""
    access: Literal["own", "tenant", "server"] = "tenant"
    """Its user's runs only; all its tenant's; or those, and the server's controls."""
    account: Account | None = None
    """Is charged in place of the account in the server's budget."""
    unfinished: int | None = None
    """It is refused while its tenant has this many requests queued or running."""

    def __post_init__(self) -> None:
        require_name("A tenant", self.tenant)
        user = self.user
        if not (user is None or (isinstance(user, str) and user.isprintable() and user.strip())):
            raise ConfigError(f"Client(user=) takes printable text, not {user!r}.")
        if len(user or "") > MAX_USER:
            raise ConfigError(f"Client(user=) takes at most {MAX_USER} characters.")
        _freeze_list(self, "permissions", str)
        if self.access not in ("own", "tenant", "server"):
            raise ConfigError(f"access is 'own', 'tenant' or 'server', not {self.access!r}.")
        if self.access == "own" and user is None:
            raise ConfigError("A client with access='own' needs a user.")
        _require_types(self, account=Account | None)
        if self.unfinished is not None:
            require_count("Client(unfinished=)", self.unfinished)


@dataclass(frozen=True)
class Rollout:
    """Brings in a new version of a lane's team: in shadow, then as a canary, then in full."""

    team: Team
    version: str
    _: KW_ONLY
    shadow: int = 20
    """How many answers are compared. 0 leaves the stage out."""
    shadow_budget: Budget | None = None
    """The budget for shadow runs, which are paid for apart. It is needed unless `shadow` is 0."""
    same: Callable[[Any, Any], bool] = operator.eq
    """Whether the old output and the new agree."""
    agreement: float = 0.8
    """The share of shadow runs that must agree with the old version."""
    percent: float = 10
    """The percentage of users that the canary answers."""
    canary: int = 50
    """How many runs the canary must pass. In full, the latest so many are watched."""
    thresholds: Sequence[Threshold | str] = ("success_rate<0.9",)

    def __post_init__(self) -> None:
        _require_types(self, team=Team, shadow_budget=Budget | None, same=Callable)
        require_name("A rollout's version", self.version)
        require_count("Rollout(shadow=)", self.shadow, least=0)
        require_count("Rollout(canary=)", self.canary)
        if self.shadow and self.shadow_budget is None:
            raise ConfigError(
                "Shadow runs are paid for apart. Give Rollout(shadow_budget=Budget(...)), or "
                "shadow=0 to begin with the canary."
            )
        _require_between(self, "agreement", 1)
        _require_between(self, "percent", 100)
        _freeze_list(self, "thresholds", Threshold, str)
        for each in self.limits(self.canary):
            if each.min_runs > self.canary:
                raise ConfigError(
                    f"The threshold on {each.metric} waits for {each.min_runs} runs, so a canary "
                    f"of {self.canary} could never break it. Lower its min_runs."
                )

    def limits(self, runs: int) -> list[Threshold]:
        """The thresholds of a stage that lasts so many runs."""
        return [
            Threshold.parse(each, min_runs=min(MIN_RUNS, runs)) if isinstance(each, str) else each
            for each in self.thresholds
        ]


@dataclass(frozen=True)
class Lane:
    """A team, with its own share of the server."""

    team: Team
    _: KW_ONLY
    name: str = ""
    when: str | Callable[[Any], bool] | None = None
    """A rule that claims a task: a function, or a pattern to find in text, in any letter case."""
    examples: Sequence[str] = ()
    """Requests that belong here. The intake sorts those like them with no model call."""
    concurrency: int = 16
    """The most runs at once."""
    per_minute: int | None = None
    """The most runs that may start in a minute."""
    queue: int = 256
    """How many more requests may wait. Beyond that, they are refused with a 429."""
    budget: Budget | None = None
    shared: Mapping[str, Any] = field(default_factory=dict)
    rollout: Rollout | None = None

    def __post_init__(self) -> None:
        _require_types(self, team=Team, budget=Budget | None, rollout=Rollout | None)
        _require_types(self, when=Callable | str | None, shared=Mapping)
        object.__setattr__(self, "name", self.name or self.team.name)
        require_name("A lane's name", self.name)
        if isinstance(self.when, str):
            try:
                re.compile(self.when)
            except re.error as error:
                raise ConfigError(f"The rule of {self.name} is no pattern: {error}.") from None
        self._check_examples()
        _require_capacity(self)

    def claims(self, task: Any) -> bool:
        """Whether the lane's rule, `when`, matches a task."""
        if isinstance(self.when, str):
            return isinstance(task, str) and bool(re.search(self.when, task, re.IGNORECASE))
        return bool(self.when and self.when(task))

    def _check_examples(self) -> None:
        if not isinstance(self.examples, list | tuple | set | frozenset):
            given = type(self.examples).__name__
            raise ConfigError(f"Lane(examples=) takes a list of str, not a {given}.")
        for each in self.examples:
            if not can_be_example(each):
                raise ConfigError(
                    f"An example of {self.name} must be text with words in it, of at most "
                    f"{MAX_EXAMPLE_BYTES:,} bytes, not {clip(repr(each), 80)}."
                )
        object.__setattr__(self, "examples", tuple(self.examples))


@dataclass(frozen=True)
class Intake:
    """Picks the lane when no rule does: by the lanes' examples, or else by asking a model."""

    model: Model | str
    _: KW_ONLY
    confidence: float = 0.7
    """How sure the model must be of its choice, from 0 to 1."""
    ask: bool = True
    """Below that confidence, put one question to the client before handing over."""
    hand_over: str | None = None
    """The lane for what stays unclear. Without one, the request ends as `handed_over`."""
    embedder: str = MINILM
    """A Hugging Face name or a folder. It runs in the server, and only if a lane has examples."""
    confirm_drift: bool | str = False
    """Ask the client when a conversation changes lane on two turns in a row.

    Text replaces the wording of that yes-or-no question. `{old}` and `{new}` stand for the lanes.
    """
    screen: Sequence[Check] = ()
    """Checks, as a role's, that see each request that the intake sorts before its model does."""
    concurrency: int = 16
    per_minute: int | None = None
    queue: int = 256
    budget: Budget = field(default_factory=lambda: Budget(tokens=20_000))

    def __post_init__(self) -> None:
        Model.of(self.model)
        _require_between(self, "confidence", 1)
        _require_types(self, ask=bool, budget=Budget, confirm_drift=bool | str)
        if isinstance(self.confirm_drift, str) and not self.confirm_drift.strip():
            raise ConfigError("Intake(confirm_drift=) takes True, False or a question.")
        object.__setattr__(self, "embedder", _embedder(self.embedder))
        object.__setattr__(self, "screen", checked_screen("The intake", self.screen))
        _require_capacity(self)


@dataclass(frozen=True)
class Service:
    """Lanes behind one address. Processes that share a store and a `name` are one service."""

    lanes: Team | Lane | Sequence[Team | Lane]
    _: KW_ONLY
    name: str = ""
    budget: Budget | None = None
    """For each run of a lane that has none of its own."""
    intake: Intake | None = None
    clients: Mapping[str, Client] | Callable[[str], Client | None] | None = field(
        default=None, repr=False
    )
    """By token. Without any, only this machine is served."""
    redact: Callable[[str], str] | bool = False
    """True masks personal data in what clients are sent. A function of the text replaces that."""
    alerts: Sequence[Alert] = ()
    hosts: Sequence[str] = ()
    """The host names that it answers to, beside loopback."""
    origins: Sequence[str] = ()
    """Other origins whose pages may call it, such as `https://example.com`."""
    max_body: int = 2**20
    """The largest request body, in bytes."""
    grace: float = 10
    """The seconds that runs get to finish when the server stops. The rest go on after a restart."""

    def __post_init__(self) -> None:
        if isinstance(self.lanes, Team | Lane):
            object.__setattr__(self, "lanes", [self.lanes])
        _freeze_list(self, "lanes", Team, Lane)
        object.__setattr__(self, "name", self.name or next(iter(self._lanes)))
        require_name("A service's name", self.name)
        _require_types(self, budget=Budget | None, intake=Intake | None, redact=Callable | bool)
        if self.intake and self.intake.hand_over not in (None, *self._lanes):
            raise ConfigError(f"The intake hands over to {self.intake.hand_over!r}: no such lane.")
        _freeze_list(self, "alerts", Alert)
        require_count("Service(max_body=)", self.max_body)
        require_amount("Service(grace=)", self.grace)
        self._check_examples()
        self._check_clients()
        self._check_addresses()

    def app(
        self,
        ray: str | None = "local",
        store: str | os.PathLike[str] | None = None,
        models: Mapping[str, Model | str] | None = None,
        *,
        after_run: Sequence[AfterRun] = (),
    ) -> FastAPI:
        """An ASGI app. The arguments are those of the `Runtime` that it opens for its lifespan."""
        if self.hosts and self.clients is None:
            raise ConfigError("A service that answers to other hosts needs a token.")
        try:
            from retinue.service.http.app import make_app
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"Serving needs {error.name}. Install it with: pip install 'retinue[serve]'"
            ) from None
        return make_app(self, ray, store, models, after_run)

    @cached_property
    def _lanes(self) -> dict[str, Lane]:
        assert isinstance(self.lanes, Sequence)
        lanes: dict[str, Lane] = {}
        for each in self.lanes:
            lane = each if isinstance(each, Lane) else Lane(each)
            if lane.name in lanes:
                raise ConfigError(f"Two lanes are named {lane.name!r}. Use Lane(name=).")
            lanes[lane.name] = lane
        if not lanes:
            raise ConfigError("A service needs a team or a lane.")
        return lanes

    def _check_examples(self) -> None:
        count = sum(len(lane.examples) for lane in self._lanes.values())
        if count and self.intake is None:
            raise ConfigError("Only an intake reads a lane's examples. Give Service(intake=).")
        if count > MAX_EXAMPLES:
            raise ConfigError(
                f"The lanes have {count:,} examples, and the limit is {MAX_EXAMPLES:,}."
            )
        owners: dict[str, str] = {}
        for name, lane in self._lanes.items():
            for each in lane.examples:
                if (owner := owners.setdefault(" ".join(folded(each).split()), name)) != name:
                    raise ConfigError(
                        f"Both {owner} and {name} have the example {clip(each, 80)!r}."
                    )

    def _check_clients(self) -> None:
        if self.clients is None or callable(self.clients):
            return
        # No message repeats what was given, since any part of it may be a token.
        if not (isinstance(self.clients, Mapping) and self.clients):
            raise ConfigError("clients= maps tokens to clients, or is a function of the token.")
        for token, client in self.clients.items():
            if not isinstance(client, Client):
                raise ConfigError("clients= maps each token to a Client(...).")
            if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
                raise ConfigError(
                    f"A token is at least {MIN_TOKEN} characters of ASCII with no space, and that "
                    f"of {client.tenant} is not. `openssl rand -hex 24` makes one."
                )

    def _check_addresses(self) -> None:
        _freeze_list(self, "hosts", str)
        _freeze_list(self, "origins", str)
        for host in self.hosts:
            if not _HOST.fullmatch(host):
                raise ConfigError(f"A host is a bare name, such as api.example.com, not {host!r}.")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ConfigError(f"An origin looks like https://example.com, not {origin!r}.")


def lanes_of(service: Service) -> Mapping[str, Lane]:
    """Its lanes by name, with each bare team in a lane of its own."""
    return service._lanes


def can_be_example(task: object) -> bool:
    """Whether it is text that the embedder reads whole. Only such a task is sorted by examples."""
    return (
        isinstance(task, str)
        and clip(task, MAX_EXAMPLE_BYTES) == task
        and any(map(str.isalpha, task))
    )


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Tells this machine from others, without asking DNS."""
    address = as_address(host)
    return host.lower() == "localhost" or bool(address and address.is_loopback)


def _embedder(given: object) -> str:
    if name := local_embedder_name(given):
        return name
    raise ConfigError(f"Intake(embedder=) takes a Hugging Face name or a folder, not {given!r}.")


def _label(owner: object, name: str) -> str:
    return f"{type(owner).__name__}({name}=)"


def _require_types(owner: object, **kinds: object) -> None:
    for name, kind in kinds.items():
        require_type(_label(owner, name), getattr(owner, name), kind)


def _require_between(owner: object, name: str, most: int) -> None:
    require_amount(_label(owner, name), value := getattr(owner, name))
    if value > most:
        raise ConfigError(f"{_label(owner, name)} is from 0 to {most}, not {value!r}.")


def _require_capacity(owner: Lane | Intake) -> None:
    require_count(_label(owner, "concurrency"), owner.concurrency)
    require_count(_label(owner, "queue"), owner.queue, least=0)
    if owner.per_minute is not None:
        require_count(_label(owner, "per_minute"), owner.per_minute)


def _freeze_list(owner: object, name: str, *kinds: type) -> None:
    values = getattr(owner, name)
    is_list = isinstance(values, list | tuple | set | frozenset)
    if not (is_list and all(isinstance(each, kinds) for each in values)):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ConfigError(f"{_label(owner, name)} takes a list of {wanted}, not {values!r}.")
    object.__setattr__(owner, name, tuple(values))
