"""Figures as people read them, in a terminal or on a page."""

from __future__ import annotations

import math


def format_count(count: float) -> str:
    if math.isinf(count):
        return "unbounded"
    return f"{count:,.0f}" if count >= 10 or count == round(count) else f"{count:.1f}"


def format_seconds(seconds: float) -> str:
    if math.isinf(seconds):
        return "unbounded"
    for unit, size, up_to in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds / size < up_to:
            return f"{seconds / size:.{2 if seconds < 1 else 1}f} {unit}"
    return f"{seconds / 86400:,.0f} days"
