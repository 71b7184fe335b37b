"""A preview's answer in sentences, the same in a terminal and on a page."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from retinue.cost.advice import LEAST_SAVING, Saving, advice_of
from retinue.cost.money import format_usd, round_usd_up
from retinue.cost.preview import OneRole, Preview, Range
from retinue.cost.verdict import CONTEXT_WINDOW, OUTPUT_CAP, TIME_LIMIT
from retinue.reports.formats import format_count, format_seconds, round_seconds_up
from retinue.util.text import counted

Fit = Literal["refused", "blocked", "short", "tight", "unpriced", "fits", "unlimited"]
TONES = {
    "refused": "bad",
    "blocked": "bad",
    "short": "warn",
    "tight": "warn",
    "unpriced": "warn",
    "fits": "good",
}
BADGES = {
    "refused": "Would not start",
    "blocked": "Budget too small for one request",
    "short": "Likely to run out of budget",
    "tight": "May run out of budget",
    "unpriced": "Part of the cost is unknown",
    "fits": "Likely within budget",
    "unlimited": "No limit applies",
}
NEEDS_PRICES = "To give a budget in dollars, first give every model a price."


class Measure(NamedTuple):
    """Dollars, tokens or time. With several runs, the figures and the limit are totals."""

    name: str
    estimate: Range[Any]
    limit: Any
    reserved: Any
    """The last request is reserved at its worst, on top of what was spent before it."""
    show: Callable[[Any], str]

    @property
    def most(self) -> Any:
        return min(self.estimate.ceiling, self.limit)

    def amount(self, figure: Any) -> str:
        return self.show(figure) + " tokens" * (self.name == "tokens")


class Offer(NamedTuple):
    change: str
    price: str
    saved: str
    caveat: str


def measures(preview: Preview) -> list[Measure]:
    budget, worst, runs = preview.budget, preview.worst_request, preview.runs
    return [
        Measure("cost", preview.usd, budget.usd * runs, worst.usd * runs, format_usd),
        Measure("tokens", preview.tokens, budget.tokens * runs, worst.tokens * runs, format_count),
        Measure("time", preview.seconds, budget.seconds * runs, 0, format_seconds),
    ]


def fit(preview: Preview) -> Fit:
    limited = _limited(preview)
    if preview.refusal:
        return "refused"
    if advice_of(preview).blocked:
        return "blocked"
    if advice_of(preview).passed_cap or any(e.estimate.expected > e.limit for e in limited):
        return "short"
    if advice_of(preview).tight_caps or any(_need(each) > each.limit for each in limited):
        return "tight"
    if is_part_priced(preview) and preview.budget.usd.is_finite():
        return "unpriced"
    if _is_paid(preview):
        has_cap = bool(advice_of(preview).caps)
    else:
        has_cap = preview.budget.usd.is_finite() and not lacks_a_price(preview)
    return "fits" if limited or has_cap else "unlimited"


def answer(preview: Preview) -> str:
    """What it should cost, whether that fits the budget, and the most that it can cost."""
    return " ".join([*_pilot(preview), _expected(preview), *against_the_budget(preview)])


def whole_job(preview: Preview) -> str | None:
    """The pilot's cost and that of the items that are left."""
    if (pilot := advice_of(preview).pilot) is None or preview.runs > 1:
        return None
    main = _main(preview)
    return main.amount(main.estimate.expected + (pilot.usd if _is_paid(preview) else pilot.tokens))


def driver(preview: Preview) -> str | None:
    """The role that takes the most, and whether by reading or by writing."""
    is_paid = _is_paid(preview)
    rows = [row for row in preview.roles if row.calls and row.model]
    costs = [float(r.usd) if is_paid else r.input_tokens + r.output_tokens for r in rows]
    if not (total := float(_main(preview).estimate.expected)) or not any(costs):
        return None
    row = rows[costs.index(max(costs))]
    share = min(max(costs) / total, 1)
    part = "all" if share > 0.9999 else f"{min(share, 0.99):.0%}"
    calls = f"{format_count(row.calls)} call{'s' * (row.calls != 1)}"
    read, written = (
        format_count(round(n / row.calls)) for n in (row.input_tokens, row.output_tokens)
    )
    whole = "known " * is_part_priced(preview) + ("cost" if is_paid else "tokens")
    guess = " The length of an answer is a guess until there is history or an Expect."
    return (
        f"{row.name} accounts for {part} of the {whole}: {calls} to "
        f"{row.model}, {'each ' * (row.calls > 1)}with about {read} tokens in and {written} out."
        f"{guess * (row.basis == 'defaults')}"
    )


def offers(preview: Preview) -> list[Offer]:
    """Each way to lower the cost, cheapest first, with the price of that change alone."""
    main, is_paid = _main(preview), _is_paid(preview)
    savings = [*advice_of(preview).changes]
    if (alone := _comparable_role(preview)) and alone.fits and _could_be_one_answer(preview):
        change = "Give the whole job to one role, in one conversation"
        caveat = "Nothing would run in parallel, and the answers may differ."
        savings.append(Saving(change, caveat, alone.usd, alone.tokens))
    now = float(main.estimate.expected)
    priced = sorted((float(each.usd) if is_paid else each.tokens, each) for each in savings)
    anew = " It is priced with no answer reused." * bool(preview.reused)
    return [
        Offer(each.change, main.amount(cost), f"{_less(cost, now)} less", each.caveat + anew)
        for cost, each in priced
        if cost < now * float(1 - LEAST_SAVING)
    ]


def offers_heading(preview: Preview) -> str:
    main = _main(preview)
    what = "the known cost" if is_part_priced(preview) else "it"
    return f"Ways to lower {what} from {main.amount(main.estimate.expected)}, each by itself"


def no_offer(preview: Preview) -> str | None:
    if advice_of(preview).price_changes is None or not _main(preview).estimate.expected:
        return None
    return f"No change that a preview tries would lower it by {LEAST_SAVING:.0%} or more."


def one_role(preview: Preview) -> str | None:
    if (alone := _comparable_role(preview)) is None:
        return None
    verb, amount = ("cost", format_usd(alone.usd))
    if not alone.usd:
        verb, amount = "use", f"{format_count(alone.tokens)} tokens"
    misfit = "" if alone.fits else ", but the job would not fit its context window"
    return (
        f"One role doing the whole job would {verb} {amount}{misfit}. "
        f"The team {verb}s {alone.multiple:,.2f} times as much as that role."
    )


def ceiling(preview: Preview) -> str | None:
    """For the details, since the budget stops a run long before it."""
    main = _main(preview)
    if main.estimate.ceiling <= main.limit:
        return None
    most = main.estimate.ceiling
    allowed = "set no ceiling" if math.isinf(most) else f"set a ceiling of {main.amount(most)}"
    known = " on the known cost" * is_part_priced(preview)
    return f"Without the budget, the roles' own limits would {allowed}{known}."


def _comparable_role(preview: Preview) -> OneRole | None:
    """Its figure is not that of a job with answers reused, or with a part left unpriced."""
    is_whole = not (preview.reused or is_part_priced(preview))
    return preview.one_role if preview.team.members and is_whole else None


def _could_be_one_answer(preview: Preview) -> bool:
    """Not if even a pack of a few items is too much for one."""
    exceeded = {option.exceeds for each in preview.fan_outs for option in each.options}
    return not exceeded & {CONTEXT_WINDOW, OUTPUT_CAP, TIME_LIMIT}


def _is_paid(preview: Preview) -> bool:
    return bool(preview.usd.high)


def _main(preview: Preview) -> Measure:
    return measures(preview)[0 if _is_paid(preview) else 1]


def _limited(preview: Preview) -> list[Measure]:
    applying = measures(preview)[0 if _is_paid(preview) else 1 :]
    return [each for each in applying if math.isfinite(each.limit)]


def _need(measure: Measure) -> Any:
    return measure.estimate.high + measure.reserved


def _enough(measure: Measure, runs: int) -> Any:
    """For one run. It is rounded up to what is shown, so that a budget of that figure fits."""
    need = _need(measure) / runs
    if math.isinf(need):
        return need
    if measure.name == "cost":
        return round_usd_up(need)
    if measure.name == "tokens":
        return math.ceil(need)
    return round_seconds_up(need)


def _less(cost: float, now: float) -> str:
    return f"{min(1 - cost / now, 0.99) if cost else 1:.0%}"


def _pilot(preview: Preview) -> Iterator[str]:
    if pilot := advice_of(preview).pilot:
        spent = pilot.usd if _is_paid(preview) else pilot.tokens
        if whole := whole_job(preview):
            items = pilot.items + pilot.items_left
            yield f"The whole job of {items:,} items should {_spend(preview)} about {whole}."
        reuse = ", which a run with --reuse does not pay again" * (not pilot.items_again)
        yield (
            f"The pilot of {counted(pilot.items, 'item')} (run {pilot.run}) took "
            f"{_main(preview).amount(spent)}{reuse}."
        )


def _expected(preview: Preview) -> str:
    main, pilot = _main(preview), advice_of(preview).pilot
    subject = f"The other {counted(pilot.items_left, 'item')}" if pilot else "The run"
    if pilot and pilot.items_again:
        subject += f" and the {pilot.items_again:,} that the pilot left unfinished"
    if preview.runs > 1:
        subject = f"{preview.runs:,} runs" + f" of {subject.lower()}" * bool(pilot)
    if not main.estimate.high:
        return f"{subject} should call no model."
    cost = f"{_spend(preview)} about {main.amount(main.estimate.expected)}"
    time = f" and take {format_seconds(preview.seconds.expected)}"
    time += ", plus the wait for batches" * bool(preview.batches)
    time *= bool(preview.seconds.expected or preview.batches)
    gap = " That leaves out the cost of the models that have no price." * lacks_a_price(preview)
    return f"{subject} should {cost}{time}.{gap}"


def lacks_a_price(preview: Preview) -> bool:
    return not all(row.priced for row in preview.roles)


def is_part_priced(preview: Preview) -> bool:
    return _is_paid(preview) and lacks_a_price(preview)


def against_the_budget(preview: Preview) -> Iterator[str]:
    how, main, limited = fit(preview), _main(preview), _limited(preview)
    passed = [each for each in limited if _need(each) > each.limit]
    budget = " and ".join(each.amount(each.limit) for each in passed or limited)
    budget += " in all" * (preview.runs > 1)
    if how == "refused":
        yield f"It would not start. {preview.refusal}"
    elif blocked := advice_of(preview).blocked:
        yield (
            f"No request{f' of {blocked.role}' * (not blocked.is_first)} can start, since each "
            f"must first reserve at least {blocked.least_text}, which is more than {blocked.limit}."
        )
    elif cap := advice_of(preview).passed_cap:
        yield f"It will probably run out, since that is more than {cap}."
    elif not passed and (caps := advice_of(preview).tight_caps):
        yield (
            f"It may run out, since {caps[0].text} may not cover that and the most that one "
            "request could cost."
        )
    elif not limited:
        yield _with_no_limit_on_its_figures(preview)
    elif how == "unpriced":
        yield f"The known cost is within {budget}, but that cannot stop a model with no price."
    elif how == "fits":
        yield f"That fits the budget of {budget}."
    else:
        odds = "will probably" if how == "short" else "may"
        yield f"It {odds} run out of its budget of {budget}."
        if over := [each for each in passed if each.reserved > each.limit]:
            reserved = " and ".join(each.amount(each.reserved / preview.runs) for each in over)
            yield f"Its largest request may never start, since it could reserve {reserved}."
    if needs := " together with ".join(_needs(preview, passed)):
        yield f"{needs[0].upper()}{needs[1:]} would very likely finish it."
    if lacks_a_price(preview) and any(each.name == "cost" for each in passed):
        yield NEEDS_PRICES
    is_counted = not is_part_priced(preview)
    if how != "refused" and is_counted and main.estimate.high and math.isfinite(main.limit):
        if main.most == main.limit:
            yield f"It cannot {_spend(preview)} more than {main.amount(main.most)}."
        else:
            yield f"The roles' own limits keep it under {main.amount(main.most)}."


def _needs(preview: Preview, passed: list[Measure]) -> Iterator[str]:
    """What every limit that is too small must be, since any one of them would stop the run."""
    if passed:
        enough = " and ".join(each.amount(_enough(each, preview.runs)) for each in passed)
        yield f"a budget of {enough}{' a run' * (preview.runs > 1)}"
    for cap in advice_of(preview).tight_caps:
        usd = format_usd(round_usd_up(cap.need) if cap.need.is_finite() else cap.need)
        yield f"a cap of {usd} for {cap.role}" if cap.role else f"a balance of {usd} in the account"


def _with_no_limit_on_its_figures(preview: Preview) -> str:
    advice, usd = advice_of(preview), preview.budget.usd
    if advice.pilot:
        return "The budget applied only to the pilot."
    if _is_paid(preview) and advice.caps:
        return f"That fits {' and '.join(cap.text for cap in advice.caps)}."
    if usd.is_infinite():
        return "No budget limits it."
    limit = f"the {'default cap' if advice.is_default_cap else 'budget'} of {format_usd(usd)}"
    if lacks_a_price(preview):
        return f"A model with no price is not counted against {limit}, so that cannot stop it."
    tokens = " The budget sets no limit on tokens." * bool(preview.tokens.high)
    return f"It should cost nothing, so it fits {limit}.{tokens}"


def _spend(preview: Preview) -> str:
    return "cost" if _is_paid(preview) else "use"
