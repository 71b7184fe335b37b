"""What a stopped run has kept and how to go on, the same in a terminal and on a page."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, NamedTuple

from retinue.coordinator.run import Run, reader_of
from retinue.cost.money import format_usd
from retinue.journal.fan_outs import Progress, progress
from retinue.protocol.errors import StoreError
from retinue.protocol.status import Cause, Limit, Status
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
        resume = call("resume", "budget=...")
        if limit not in _FLAGS:
            yield Step("To go on, once that limit has room", command("resume"), resume)
            return
        flag, placeholder = _FLAGS[limit]
        if total := _total_to_finish(run, limit, done):
            amount = format_usd(total) if limit == "usd" else f"{total:,f} {limit}"
            yield Step(f"A total of {amount} should finish it, counting what it has used.")
        else:
            yield Step("It needed more than its preview allowed for, so no total can be estimated.")
        figure = f"{total:f}" if total else placeholder
        yield Step("To go on, with a larger total", command("resume", flag, figure), resume)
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


def _total_to_finish(run: Run[Any], limit: Limit, done: Progress | None) -> Decimal | None:
    """The preview's high figure, raised by as much as the finished items ran over theirs."""
    preview, budget = run.preview, reader_of(run).state.owner.budget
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
    need = (float(estimate.high) + reserved) * overrun
    if need <= float(getattr(budget or preview.budget, limit) or 0):
        return None
    total = _ROUNDED_UP.create_decimal(repr(need))
    return total if limit == "usd" else total.to_integral_value(ROUND_CEILING)


def _limit_reached(run: Run[Any]) -> Limit:
    state = reader_of(run).state
    if state.ending and state.ending.limit:
        return state.ending.limit
    # Runs that an older release stored do not say.
    if run.cause is Cause.DEADLINE:
        return "seconds"
    budget = state.owner.budget
    return "tokens" if budget and budget.usd is None and budget.tokens is not None else "usd"
