"""What a stopped run has kept and how to go on, the same in a terminal and on a page."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, NamedTuple

from retinue.coordinator.run import Run, reader_of
from retinue.cost.money import format_usd, to_usd
from retinue.journal.fan_outs import Progress, progress
from retinue.protocol.errors import StoreError
from retinue.protocol.status import Cause, Limit, Status
from retinue.reports.preview_wording import NEEDS_PRICES, lacks_a_price
from retinue.store.base import Balance
from retinue.util.text import counted

_FLAGS = {"usd": ("--budget", "USD"), "tokens": ("--tokens", "N"), "seconds": ("--seconds", "N")}
_ROUNDED_UP = Context(prec=2, rounding=ROUND_CEILING)


class Step(NamedTuple):
    """A sentence, or the purpose of a command."""

    text: str
    command: str = ""
    call: str = ""
    """The same in Python."""


def next_steps(run: Run[Any], flags: Sequence[str] = ()) -> Iterator[Step]:
    def command(verb: str, *words: str) -> str:
        return shlex.join(["retinue", verb, run.id, *words, *flags])

    def call(method: str, *arguments: str) -> str:
        return f"team.{method}({', '.join([json.dumps(run.id), *arguments])})"

    retry = command("resume", "--retry-failed"), call("resume", "retry_failed=True")
    if run.status is Status.COMPLETED:
        if run.failures:
            yield Step("To retry what failed", *retry)
    elif run.pending:
        first = run.pending[0]
        request = [first.id] if len(run.pending) > 1 else []
        is_question = first.kind == "question"
        yield Step(
            "To go on",
            command("approve", *request, *["--answer", "TEXT"] * is_question),
            call("approve", *map(json.dumps, request), *["answer=..."] * is_question),
        )
        yield Step("To decline", command("reject", *request))
    elif run.status is Status.OVER_BUDGET:
        done, limit = _progress(run), _limit_reached(run)
        yield _kept(run, done)
        totals = _totals_to_finish(run, done)
        unknown = {limit: _FLAGS[limit][1]} if limit in _FLAGS and limit not in totals else {}
        if unknown:
            yield Step("It needed more than its preview allowed for, so no total can be estimated.")
        elif limit in totals:
            yield _enough(totals, [*_tight_caps(run, done)])
        elif totals:
            yield Step(f"The budget is too small as well. The run needs {_amounts(totals)} in all.")
        if "usd" in (limit, *totals) and lacks_a_price(run.preview):
            yield Step(NEEDS_PRICES)
        figures = unknown | {name: f"{n:f}" for name, n in totals.items()}
        words = [word for name, figure in figures.items() for word in (_FLAGS[name][0], figure)]
        how = "with a larger total" if limit in _FLAGS else "once that limit has room"
        yield Step(f"To go on, {how}", command("resume", *words), call("resume", "budget=..."))
    elif run.cause is Cause.BLOCKED and not run.compensations:  # a resume would repeat the verdict
        yield Step("To check blocked tasks again", *retry)
    elif not (run.status is Status.RUNNING or run.compensations or run.cause is Cause.REJECTED):
        yield _kept(run, _progress(run))
        yield Step("To go on from where it stopped", command("resume"), call("resume"))


def _progress(run: Run[Any]) -> Progress | None:
    try:
        return None if run.cause is Cause.STORE else progress(reader_of(run))
    except StoreError:
        return None


def _kept(run: Run[Any], done: Progress | None) -> Step:
    kept = "Whatever finished is kept, and is not paid for again if the run goes on."
    if done and done.finished:
        return Step(
            f"{done.team} finished {done.finished:,} of {counted(done.total, 'item')}. {kept}"
        )
    return Step(kept if run.cost.calls else "No model has been paid.")


def _amounts(totals: Mapping[str, Decimal]) -> str:
    amounts = (format_usd(n) if name == "usd" else f"{n:,f} {name}" for name, n in totals.items())
    return " and ".join(amounts)


def _enough(totals: Mapping[str, Decimal], caps: Sequence[str]) -> Step:
    total = f"A total of {_amounts(totals)}"
    if caps:
        return Step(
            f"{total} should be enough for the whole run, counting what it has used, but "
            f"{' or '.join(caps)} may stop it first."
        )
    return Step(f"{total} should finish it, counting what it has used.")


def _totals_to_finish(run: Run[Any], done: Progress | None) -> dict[str, Decimal]:
    """For every limit that is too small, since the run would only stop again at the next."""
    budget, totals = reader_of(run).state.owner.budget or run.preview.budget, {}
    for limit in _FLAGS:
        allowed, need = getattr(budget, limit), _need(run, limit, done)
        if allowed is not None and need > allowed:
            total = _ROUNDED_UP.create_decimal(repr(need))
            totals[limit] = total if limit == "usd" else total.to_integral_value(ROUND_CEILING)
    return totals


def _tight_caps(run: Run[Any], done: Progress | None) -> Iterator[str]:
    """The limits that no option of the command raises."""
    reader, preview = reader_of(run), run.preview
    if not ((budget := reader.state.owner.budget) and preview.usd.expected):
        return
    for row in preview.roles:
        cap, share = budget.per_role.get(row.name), float(row.usd / preview.usd.expected)
        if share and cap is not None and _need(run, "usd", done, share) > cap:
            yield f"{row.name}'s own cap of {format_usd(cap)}"
    if account := budget.account:
        try:
            balances = reader.with_store(lambda store: store.balances(account.space))
        except StoreError:  # its whole limit may still be too small
            balances = {}
        others = to_usd(balances.get(account.scope, Balance()).spent) - run.cost.usd
        if _need(run, "usd", done) + float(others) > account.usd:
            yield f"the limit of the account {account.name}"


def _need(run: Run[Any], limit: str, done: Progress | None, share: float = 1) -> float:
    """The preview's high figure, raised by as much as the finished items ran over theirs."""
    preview = run.preview
    estimate, overrun = getattr(preview, limit), 1.0
    reserved = float(getattr(preview.worst_request, limit, 0))
    if done and done.finished:
        started = [row for row in preview.roles if run.cost_by_role[row.name].calls]
        pairs: dict[str, tuple[Any, Any]] = {
            "usd": (run.cost.usd, sum(row.usd for row in started)),
            "tokens": (run.cost.tokens, sum(r.input_tokens + r.output_tokens for r in started)),
            "seconds": (run.seconds or 0, estimate.expected),
        }
        spent, expected = pairs[limit]
        if expected:
            overrun = max(float(spent) * done.total / done.finished / float(expected), 1)
    return (float(estimate.high) * share + reserved) * overrun


def _limit_reached(run: Run[Any]) -> Limit:
    state = reader_of(run).state
    if state.ending and state.ending.limit:
        return state.ending.limit
    # Runs that an older release stored do not say.
    if run.cause is Cause.DEADLINE:
        return "seconds"
    budget = state.owner.budget
    return "tokens" if budget and budget.usd is None and budget.tokens is not None else "usd"
