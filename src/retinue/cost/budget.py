"""What a run may spend, and what it did spend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from retinue.cost.money import to_usd
from retinue.protocol.errors import ConfigError
from retinue.protocol.events import Charge
from retinue.util.checks import require_amount, require_count, require_name

DEFAULT_USD = 1


@dataclass(frozen=True)
class Account:
    """A limit that all runs on one store share, which starts afresh each UTC day or month."""

    name: str
    usd: float | Decimal
    """The most dollars that may be spent in one day or month."""
    per: Literal["day", "month"] = "month"

    def __post_init__(self) -> None:
        require_name("An account's name", self.name)
        require_amount("Account(usd=)", self.usd)
        if self.per not in ("day", "month"):
            raise ConfigError(f"Account(per=) is 'day' or 'month', not {self.per!r}.")

    @property
    def space(self) -> str:
        """The name under which the store keeps this account's balances."""
        return f"account/{self.name}"

    @property
    def scope(self) -> str:
        """The name of the balance for the present UTC day or month."""
        return datetime.now(UTC).strftime(
            "usd in %Y-%m-%d" if self.per == "day" else "usd in %Y-%m"
        )


@dataclass(frozen=True)
class Budget:
    """The limits of a whole run, nested teams included. `Budget()` is unlimited."""

    usd: float | Decimal | None = None
    """The most dollars that the run may spend."""
    tokens: int | None = None
    """The most tokens that it may use, input and output together."""
    seconds: float | None = None
    """The longest that it may run."""
    speed_premium: float = 0.25
    """How much more than the cheapest way a fan-out may cost, to be faster."""
    partial: bool = False
    """Start even if the preview says that the run cannot finish."""
    _: KW_ONLY
    per_role: Mapping[str, float | Decimal] = field(default_factory=dict, hash=False)
    """Dollar caps by role name, within the run's own."""
    account: Account | None = None
    """A further limit, which this run shares with others."""
    _is_default_cap: bool = field(default=False, repr=False, compare=False)
    """Whether `usd` is the default cap, kept beside other limits, and not the user's own."""

    def __post_init__(self) -> None:
        if self.usd is not None:
            require_amount("The budget in dollars", self.usd)
        if self.tokens is not None:
            require_count("The budget in tokens", self.tokens, least=0)
        if self.seconds is not None:
            require_amount("The budget in seconds", self.seconds, zero=False)
        require_amount("speed_premium", self.speed_premium)
        if not isinstance(self.partial, bool):
            raise ConfigError(f"Budget(partial=) is True or False, not {self.partial!r}.")
        if not isinstance(self.per_role, Mapping):
            raise ConfigError(f"Budget(per_role=) maps names to dollars, not {self.per_role!r}.")
        object.__setattr__(self, "per_role", dict(self.per_role))
        for role, usd in self.per_role.items():
            require_name("A role in Budget(per_role=)", role)
            require_amount(f"The budget of {role}", usd)
        if not isinstance(self.account, Account | None):
            raise ConfigError(f"Budget(account=) takes an Account, not {self.account!r}.")


def updated_budget(earlier: Budget | None, given: Budget | None) -> Budget | None:
    """New limits replace the earlier ones, but do not take a run off its account."""
    if given and earlier:
        return replace(given, account=given.account or earlier.account)
    return given or earlier


def has_default_cap(budget: Budget | None) -> bool:
    return budget is None or budget._is_default_cap


@dataclass(frozen=True)
class Cost:
    """The dollars, tokens and requests that a run, or a part of one, was charged."""

    usd: Decimal = Decimal(0)
    input_tokens: int = 0
    output_tokens: int = 0
    calls: int = 0
    """Model requests that were charged."""
    unconfirmed: int = 0
    """Requests whose usage never arrived, and that were charged their worst case."""

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    @classmethod
    def of(cls, charges: Iterable[Charge]) -> Cost:
        """Adds up `Charge` events, such as those from a stream."""
        paid = [charge for charge in charges if charge.outcome != "free"]
        return cls(
            usd=to_usd(sum(charge.nanos for charge in paid)),
            input_tokens=sum(charge.usage.input_tokens for charge in paid),
            output_tokens=sum(charge.usage.output_tokens for charge in paid),
            calls=sum(charge.kind == "model" for charge in paid),
            unconfirmed=sum(charge.outcome == "unconfirmed" for charge in paid),
        )


def total_cost(costs: Iterable[Cost]) -> Cost:
    columns: Any = zip(*(vars(each).values() for each in (Cost(), *costs)), strict=True)
    totals: list[Any] = [*map(sum, columns)]
    return Cost(*totals)
