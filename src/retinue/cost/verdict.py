"""Whether a fan-out is worth its width."""

from __future__ import annotations

import math
from collections.abc import Sequence

from retinue.cost.estimate import Figures
from retinue.cost.money import format_usd
from retinue.cost.preview import Option

CONTEXT_WINDOW, OUTPUT_CAP, BUDGET, DEADLINE = "context window", "output cap", "budget", "deadline"


def widths_for(items: int, max_pack: int) -> list[int]:
    """The narrowest width for each size of pack, widest first."""
    packs = range(1, min(items, max_pack) + 1)
    return sorted({math.ceil(items / pack) for pack in packs}, reverse=True)


def split(items: int, width: int) -> list[range]:
    """Consecutive packs whose sizes differ by one at most."""
    return [range(n * items // width, (n + 1) * items // width) for n in range(width)]


def rounds_for(width: int, at_once: float, each: Figures, worst: Figures, room: Figures) -> float:
    """How many rounds `width` conversations take, counting only those that can be reserved."""
    money = [(room[n], each[n], worst[n]) for n in (0, 1) if worst[n] and room[n] < math.inf]
    at_once = max(min(math.floor(at_once), width) if at_once < math.inf else width, 1)
    rounds = done = 0
    if all(left - cost * width >= most * at_once for left, cost, most in money):
        return math.ceil(width / at_once)
    while done < width:
        affordable = min((left - cost * done) // most for left, cost, most in money)
        if affordable <= 1:
            return rounds + width - done
        done, rounds = done + int(min(affordable, at_once)), rounds + 1
    return rounds


def choose(options: Sequence[Option], premium: float) -> tuple[Option, str]:
    """The fastest option that fits and is within `premium` of the cheapest, and why."""
    is_free = not any(option.usd for option in options)

    def cost(option: Option) -> float:
        return option.tokens if is_free else float(option.usd)

    def price(option: Option) -> str:
        return f"{option.tokens:,.0f} tokens" if is_free else format_usd(option.usd)

    possible = [each for each in options if each.exceeds not in (CONTEXT_WINDOW, OUTPUT_CAP)]
    fitting = [each for each in possible if each.exceeds is None]
    if not fitting:
        cheapest = min(possible, key=cost)
        return cheapest, f"no width fits the {cheapest.exceeds}, and this is the cheapest"
    cheapest = min(fitting, key=cost)
    affordable = [each for each in fitting if cost(each) <= cost(cheapest) * (1 + premium)]
    best = min(affordable, key=lambda each: (each.seconds, cost(each)))
    fastest = min(options, key=lambda each: (each.seconds, cost(each)))

    if len(fitting) == 1 and len(options) > 1:
        limits = " or the ".join(sorted({each.exceeds for each in options if each.exceeds}))
        return best, f"every other width exceeds the {limits}"
    if best is fastest:
        extra = cost(best) / cost(cheapest) - 1 if cost(cheapest) else 0
        if best is cheapest:
            return best, "it is both the fastest and the cheapest"
        return best, f"it is the fastest, and costs only {extra:.0%} more than the cheapest"
    if fastest.exceeds:
        return best, f"the fastest width, {fastest.width:,}, exceeds the {fastest.exceeds}"
    return best, (
        f"it costs {price(best)}, while the fastest width, {fastest.width:,}, costs "
        f"{price(fastest)}, which is over the {premium:.0%} premium for speed"
    )


def explain(items: int, option: Option, why: str) -> str:
    if option.pack == 1:
        how = f"Each of {items:,} items gets its own conversation" if items > 1 else "One item"
    else:
        conversations = f"{option.width:,} conversation{'s' * (option.width > 1)}"
        how = f"Up to {option.pack} items share a prompt, in {conversations}"
    return f"{how}: {why}."
