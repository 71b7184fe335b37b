"""Money is whole billionths of a dollar in the store, and `Decimal` for users."""

from __future__ import annotations

import math
from decimal import ROUND_CEILING, Decimal

NANOS_PER_USD = 10**9


def to_nanos(usd: float | Decimal) -> int:
    """Rounds down, so that a limit is never raised by converting it."""
    return math.floor(Decimal(str(usd)) * NANOS_PER_USD)


def to_usd(nanos: int) -> Decimal:
    return Decimal(nanos) / NANOS_PER_USD


def format_usd(usd: float | Decimal) -> str:
    """Cents for large sums, and three significant digits for small ones."""
    if math.isinf(usd):
        return "unbounded"
    whole, fraction = f"{usd:,.{_places(usd)}f}".split(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def round_usd_up(usd: Decimal) -> Decimal:
    """To the last digit that `format_usd` shows."""
    return usd.quantize(Decimal(10) ** -_places(usd), ROUND_CEILING)


def _places(usd: float | Decimal) -> int:
    return 2 if usd == 0 else min(9, max(2, 2 - math.floor(math.log10(abs(float(usd))))))
