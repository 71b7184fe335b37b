"""`retinue preview`, with or without a pilot."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from retinue.cli import options as o
from retinue.cost.money import format_usd
from retinue.protocol.errors import ConfigError
from retinue.protocol.status import Status
from retinue.util.checks import require_amount, require_count
from retinue.util.text import counted

if TYPE_CHECKING:
    from retinue.cli.arguments import RunArguments
    from retinue.coordinator.run import Run
    from retinue.coordinator.runtime import Runtime
    from retinue.cost.advice import Pilot
    from retinue.cost.preview import Preview
    from retinue.cost.quality import Candidate, Check
    from retinue.roles.team import Team

commands = typer.Typer()


@commands.command()
def preview(
    team: o.TeamFile,
    inputs: o.Inputs = None,
    rows: o.Rows = False,
    sheet: o.Sheet = None,
    key: o.Key = None,
    columns: o.Columns = None,
    usd: o.Usd = None,
    tokens: o.Tokens = None,
    seconds: o.Seconds = None,
    partial: o.Partial = False,
    reuse: o.Reuse = False,
    agreement: o.Agreement = None,
    cheaper: o.Cheaper = None,
    shared: o.Shared = None,
    models: o.Models = None,
    user: o.User = None,
    conversation: o.Conversation = None,
    history: o.History = None,
    pilot: Annotated[
        int | None,
        Option(metavar="N", help="Run N items for real within the budget, then preview the rest."),
    ] = None,
    runs: Annotated[int, Option(metavar="N", help="Project N runs like this one.")] = 1,
    fail_over: Annotated[
        float | None, Option(metavar="USD", help="Exit with 3 if the expected cost is over this.")
    ] = None,
    as_json: o.Json = False,
    html: o.Html = None,
    ray: o.Ray = "local",
    store: o.Store = None,
) -> None:
    """Say what a run would cost, without calling a model."""
    from pydantic_core import from_json

    from retinue.cli.arguments import BudgetOptions, QualityOptions, RunArguments, RuntimeOptions
    from retinue.cli.output import EXIT_CODES, Printer, say
    from retinue.cli.rows import RowOptions

    printer, limits = Printer(as_json, html), BudgetOptions(usd, tokens, seconds, partial)
    by_row = RowOptions.of(rows, sheet, key, columns)
    quality = QualityOptions(agreement, cheaper or ())
    given = RunArguments.read(
        team, inputs, shared, models, limits, user, conversation, by_row, reuse, quality, history
    )
    require_count("--runs", runs)
    if fail_over is not None:
        require_amount("--fail-over", fail_over)
    pilot_run = tried = None
    with RuntimeOptions(ray if pilot else "none", store).open(given.loaded.models) as runtime:
        if pilot is not None:
            pilot_run, tried, given = _run_pilot(given, pilot, runtime)
        estimate = given.loaded.team.preview(
            given.task,
            budget=given.budget,
            shared=given.shared,
            runs=runs,
            reuse=given.reuse,
            runtime=runtime,
            **vars(given.scope),
        )
    if pilot_run and tried:
        estimate = _after_pilot(estimate, pilot_run, tried)
    # Each of several runs has the pilot's items too.
    expected = estimate.usd.expected + (tried.usd * runs if tried else 0)
    if as_json:
        fields = from_json(estimate.to_json())
        if pilot_run:
            cost = from_json(pilot_run.to_json())["cost"]
            fields["pilot"] = {"run": pilot_run.id, "items": pilot, "cost": cost}
            if runs == 1:
                fields["pilot"]["whole_job_usd"] = float(expected)
            if candidates := _candidates(pilot_run):
                fields["pilot"]["candidates"] = [asdict(each) for _, each in candidates]
        printer.json(fields)
    else:
        printer.view(estimate)
    printer.page(estimate)
    if fail_over is None:
        return
    if unpriced := [row.model for row in estimate.roles if not row.priced]:
        raise ConfigError(f"--fail-over cannot judge {unpriced[0]}, which has no known price.")
    if expected > (most := Decimal(str(fail_over))):
        what = "The expected cost" + " with the pilot's items" * bool(tried)
        say(f"{what}, {format_usd(expected)}, is over {format_usd(most)}.")
        raise typer.Exit(EXIT_CODES[Status.OVER_BUDGET])


def split_sample(
    task: Any, count: int, rows: Any = None, again: Collection[int] = ()
) -> tuple[Any, Any]:
    """`count` items that span the range of sizes, and the rest, each in the task's own form.

    Given `rows`, which has the task's keys, it takes the same ones from there. The items at
    the positions `again` of the sample are among the rest as well.
    """
    import numpy as np
    from pydantic_core import to_json

    from retinue.blackboard.pages import Spooled
    from retinue.cli.rows import Collected, items_of

    sizes = np.fromiter((len(to_json(item, fallback=str)) for _, item in items_of(task)), int)
    by_size = np.argsort(sizes, kind="stable")
    chosen = {int(by_size[(2 * n + 1) * len(sizes) // (2 * count)]) for n in range(count)}
    finished = {position for n, position in enumerate(sorted(chosen)) if n not in again}
    given = task if rows is None else rows
    in_pages = isinstance(given, Spooled)
    is_dict = given.is_dict if in_pages else isinstance(given, dict)
    sample, rest = Collected(is_dict, in_pages), Collected(is_dict, in_pages)
    for position, (key, item) in enumerate(items_of(given)):
        if position in chosen:
            sample.add(key, item)
        if position not in finished:
            rest.add(key, item)
    return sample.finish(), rest.finish()


def _run_pilot(
    given: RunArguments, count: int, runtime: Runtime
) -> tuple[Run[Any], Pilot, RunArguments]:
    """The pilot, and the work that is left. The budget was the pilot's, so the rest has none."""
    from retinue.blackboard.pages import Spooled
    from retinue.cli.output import EXIT_CODES, say, say_view
    from retinue.cli.running import start_run
    from retinue.coordinator.run import reader_of
    from retinue.cost.advice import Pilot
    from retinue.cost.budget import Budget
    from retinue.journal.fan_outs import WHOLE_ROWS
    from retinue.journal.losses import spoiled_items
    from retinue.reports.preview_wording import lacks_a_price

    require_count("--pilot", count)
    if not given.limits.bounds_spending:
        raise ConfigError("--pilot calls models for real, so it needs --budget or --tokens.")
    if given.scope.conversation:
        raise ConfigError(
            "A pilot would become a turn of the conversation. Leave out --conversation."
        )
    items = len(given.task) if isinstance(given.task, list | dict | Spooled) else 1
    if items <= count:
        raise ConfigError(f"--pilot {count} needs more than {count} items, but there are {items}.")
    sample, rest = split_sample(given.task, count)
    # This refuses bad input before anything is paid for.
    given.loaded.team.preview(rest, budget=Budget(), shared=given.shared, runtime=runtime)
    shared = dict(given.shared)
    if WHOLE_ROWS in shared:
        shared[WHOLE_ROWS], _ = split_sample(given.task, count, shared[WHOLE_ROWS])
    with _trying_candidates(given.loaded.team):
        run = start_run(replace(given, task=sample, shared=shared), runtime)
    if run.status is not Status.COMPLETED:
        say_view(run)
        say("The pilot did not complete, so the rest was not previewed.")
        raise typer.Exit(EXIT_CODES[run.status])
    reader = reader_of(run)
    if again := reader.fetch(lambda board: spoiled_items(board, reader.failures, count)):
        _, rest = split_sample(given.task, count, again=again)
    for line in (*(f"Warning: {each}" for each in run.warnings), *_agreements(run)):
        say(line)
    usd, tokens = run.cost.usd, run.cost.tokens
    spent = f"cost {format_usd(usd)} and" if usd or not lacks_a_price(run.preview) else "used"
    redone = f", and {len(again):,} of the pilot's again" * bool(again)
    say(
        f"The pilot of {count:,} items (run {run.id}) {spent} {tokens:,} tokens.\n"
        f"This previews the other {items - count:,}{redone}. "
        "A run with --reuse does not pay again for what the pilot finished.\n"
    )
    pilot = Pilot(run.id, count, items - count, usd, tokens, len(again))
    return run, pilot, replace(given, task=rest, budget=Budget())


def _after_pilot(estimate: Preview, run: Run[Any], pilot: Pilot) -> Preview:
    """It only counts what went wrong, since a preview's page may hold no key and no reason."""
    from retinue.cost.advice import advice_of, advised

    warnings, show = [*estimate.warnings], f"`retinue show {run.id}`"
    if run.failures:
        warnings.append(
            f"The pilot had {counted(len(run.failures), 'failure')}, so this prices "
            f"{pilot.items_again:,} of its {counted(pilot.items, 'item')} again. "
            f"{show} says what failed and why."
        )
    elif own := set(run.warnings) - set(warnings):
        warnings.append(f"The pilot had {counted(len(own), 'warning')}, which {show} gives.")
    advice = replace(advice_of(estimate), pilot=pilot)
    return advised(replace(estimate, warnings=tuple(warnings)), advice)


@contextmanager
def _trying_candidates(team: Team) -> Iterator[None]:
    """So few items could not pay for a check, which would then be skipped."""
    from retinue.coordinator.topologies.fan_out import FanOut
    from retinue.roles.team import walk

    checked = [each for each in walk(team) if isinstance(each, FanOut) and each.quality]
    for each in checked:
        each._is_pilot = True
    yield
    for each in checked:
        each._is_pilot = False


def _candidates(run: Run[Any]) -> list[tuple[Check, Candidate]]:
    checks = [verdict.check for verdict in run.fan_outs if verdict.check]
    return [(check, each) for check in checks for each in check.candidates]


def _agreements(run: Run[Any]) -> Iterator[str]:
    from retinue.reports.checks import format_cost

    for check, each in _candidates(run):
        yield (
            f"{each.name} agreed with {check.reference} on "
            f"{round((each.agreement or 0) * each.compared):,} of {each.compared:,} items, "
            f"at {format_cost(each.cost, check)} an item."
        )
