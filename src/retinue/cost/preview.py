"""What a run is expected to cost, as users see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from pydantic import AllowInfNan, BeforeValidator, PlainSerializer

from retinue.cost.money import to_usd
from retinue.cost.quality import Check
from retinue.store.journal import adapter_for

if TYPE_CHECKING:
    from rich.console import RenderableType

T = TypeVar("T")

# JSON has no infinity, so an unbounded figure is null there.
_AS_NUMBER = PlainSerializer(lambda n: None if math.isinf(n) else float(n), float | None, "json")
_FROM_NUMBER = BeforeValidator(lambda n: math.inf if n is None else n)
Usd: TypeAlias = Annotated[Decimal, AllowInfNan(), _FROM_NUMBER, _AS_NUMBER]
Number: TypeAlias = Annotated[float, _FROM_NUMBER, _AS_NUMBER]


def as_usd(nanos: float) -> Decimal:
    return Decimal("Infinity") if math.isinf(nanos) else to_usd(round(nanos))


@dataclass(frozen=True)
class Range(Generic[T]):
    """An estimate: its expected value, the likely range around it, and an upper bound."""

    low: T
    """The 10th percentile, counting only what rests on the input, on `Expect` or on history."""
    expected: T
    high: T
    """The 90th percentile."""
    ceiling: T
    """The most that the limits allow, with retries and redone items but no crashes or outages."""


@dataclass(frozen=True)
class RoleRow:
    """What one role is expected to do and to cost over the whole run."""

    name: str
    model: str | None
    """For a function role, that of its first gateway, if it has any."""
    tasks: float
    calls: float
    input_tokens: float
    output_tokens: float
    tokens_per_call: float
    usd: Usd
    priced: bool
    basis: str
    """What the figures rest on: "defaults", "Expect", or so many runs."""
    has_gateway: bool = False
    """Whether it is a function role that uses a model."""


@dataclass(frozen=True)
class Option:
    """One way to run a fan-out."""

    width: int
    """The number of conversations."""
    pack: int
    """The most items in one of them."""
    usd: Usd
    tokens: float
    seconds: float
    exceeds: str | None
    """The limit that rules it out, if one does."""


@dataclass(frozen=True)
class Verdict:
    """How a fan-out divides its items among conversations, and why."""

    team: str
    items: int
    width: int
    """The number of conversations that was chosen."""
    reason: str
    options: tuple[Option, ...]
    """The ways of running it that were compared."""
    multiple: float | None = None
    """The chosen width's cost over that of one conversation doing every item."""
    check: Check | None = None
    """The check of the answers, if one is made. It then decides, in place of `options`."""


@dataclass(frozen=True)
class Figure:
    """An amount in dollars and in tokens."""

    usd: Usd
    tokens: Number


@dataclass(frozen=True)
class OneRole:
    """What one role doing the whole job in one conversation would cost."""

    usd: Usd
    tokens: float
    multiple: float
    """The team's cost over this: in dollars, or in tokens where the model is free."""
    fits: bool
    """Whether the job would fit that role's context window."""


@dataclass(frozen=True)
class BatchForecast:
    """What the roles whose model has `batch=True` are expected to save, and to wait for."""

    saving: Usd
    rounds: int
    """How many batches follow one another. `Preview.seconds` leaves their wait out."""
    rounds_for_budget: int = 0
    """How many of those are only because the budget cannot hold every worst case at once."""


@dataclass(frozen=True)
class Allowance:
    """The budget that a preview was made for."""

    usd: Usd
    tokens: Number
    seconds: Number


@dataclass(frozen=True)
class Node:
    """A team's structure."""

    kind: str
    name: str
    members: tuple[Node, ...] = ()
    output_fields: tuple[str, ...] = ()
    """For a fan-out: the fields of each item's output, if its type has any."""


@dataclass(frozen=True, repr=False)
class Preview:
    """What a run is expected to cost and how long it should take. Print it for a summary."""

    team: Node
    usd: Range[Usd]
    tokens: Range[Number]
    seconds: Range[Number]
    roles: tuple[RoleRow, ...]
    fan_outs: tuple[Verdict, ...]
    worst_request: Figure
    """A budget of the real cost plus this completes."""
    one_role: OneRole | None
    """For comparison, the cost of one role doing the whole job."""
    budget: Allowance
    refusal: str | None
    """Why a run with this budget would not start."""
    prices: tuple[str, ...]
    """Where the prices come from, with the date of the data."""
    runs: int = 1
    warnings: tuple[str, ...] = ()
    """What the run is expected to leave out."""
    reused: dict[str, int] = field(default_factory=dict, hash=False)
    """With `reuse=True`: how many tasks of each role are known to have answers already."""
    batches: BatchForecast | None = None

    def to_json(self) -> str:
        """The preview as JSON. A figure that has no bound is null."""
        return adapter_for(Preview).dump_json(self, indent=2).decode()

    def to_html(self) -> str:
        """One self-contained page."""
        from retinue.reports.html import preview_page

        return preview_page(self)

    def __rich__(self) -> RenderableType:
        from retinue.reports.terminal import preview_view

        return preview_view(self)

    def __repr__(self) -> str:
        from retinue.reports.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> Any:
        from retinue.reports.html import inline

        return inline(self.to_html())
