"""What is shown beside a preview, but is neither stored with it nor compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from retinue.cost.preview import Preview

LEAST_SAVING = Decimal("0.05")
"""A change that saves a smaller share of the cost is not offered."""


class Saving(NamedTuple):
    """One change, and what the whole run is expected to cost with it."""

    change: str
    caveat: str
    usd: Decimal
    tokens: float


class Pilot(NamedTuple):
    """The items that were run for real, before the rest were previewed."""

    run: str
    items: int
    items_left: int
    usd: Decimal
    tokens: int
    items_again: int = 0
    """Those of its own items that did not finish, and are previewed with the ones left."""


class Cap(NamedTuple):
    """An account's or a role's limit, and what is expected to count against it."""

    role: str | None
    text: str
    usd: Decimal
    expected: Decimal
    high: Decimal
    reserved: Decimal
    """By the largest request."""

    @property
    def need(self) -> Decimal:
        return self.high + self.reserved


class Blocked(NamedTuple):
    """A role whose smallest request must reserve more than a limit allows."""

    role: str
    is_first: bool
    """Whether the run starts with it, so that nothing at all can be sent."""
    least: Decimal | int
    least_text: str
    limit: str


@dataclass
class Advice:
    price_changes: Callable[[], Sequence[Saving]] | None = None
    """None for a run's own preview, which keeps no estimator."""
    pilot: Pilot | None = None
    caps: tuple[Cap, ...] = ()
    blocked: Blocked | None = None
    is_default_cap: bool = False

    @property
    def passed_cap(self) -> str | None:
        return next((cap.text for cap in self.caps if cap.expected > cap.usd), None)

    @property
    def tight_caps(self) -> list[Cap]:
        return [cap for cap in self.caps if cap.need > cap.usd]

    @cached_property
    def changes(self) -> Sequence[Saving]:
        """Each takes an estimate of its own, so none is made until someone looks."""
        return self.price_changes() if self.price_changes else ()

    def __reduce__(self) -> tuple[Any, ...]:
        # The estimator holds the user's task.
        return Advice, (None, self.pilot, self.caps, self.blocked, self.is_default_cap)


def advice_of(preview: Preview) -> Advice:
    advice: Advice = vars(preview).get("_advice") or Advice()
    return advice


def advised(preview: Preview, advice: Advice) -> Preview:
    vars(preview)["_advice"] = advice
    return preview
