"""Starts or resumes a run, shows its progress, and says how it ended."""

from __future__ import annotations

import getpass
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.live import Live

from retinue.cli.arguments import BudgetOptions, LoadedTeam, RunArguments, RuntimeOptions
from retinue.cli.output import EXIT_CODES, Printer, console_on, say, say_view
from retinue.cli.progress import RunProgress
from retinue.cli.rows import RowsFile
from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runtime import Runtime, driver_of
from retinue.coordinator.stream import Handle
from retinue.cost.budget import Budget, Cost
from retinue.journal.fan_outs import progress as items_done
from retinue.protocol.errors import ConfigError
from retinue.protocol.status import Status
from retinue.reports.next_steps import next_steps
from retinue.store.sqlite import MEMORY


def start_run(
    given: RunArguments, runtime: Runtime, run_id: str | None = None, caller: Any = None
) -> Run[Any]:
    loaded, budget = given.loaded, given.budget
    spent: Mapping[str, Cost] = {}
    if run_id is not None:
        with suppress(ConfigError):  # the name is new
            earlier = runtime.load(run_id)
            spent = earlier.cost_by_role
            budget = given.limits.apply(reader_of(earlier).state.owner.budget, loaded.default_cap)
    options = {"team": loaded.team, "task": given.task, "shared": given.shared, "caller": caller}
    options |= {"run_id": run_id, "reuse": given.reuse, **vars(given.scope)}
    return watch_new_run(loaded, runtime, budget, options, spent)


def watch_new_run(
    loaded: LoadedTeam,
    runtime: Runtime,
    budget: Budget | None,
    options: Mapping[str, Any],
    spent: Mapping[str, Cost] | None = None,
) -> Run[Any]:
    start = partial(driver_of(runtime).start, **options, budget=budget, source=loaded.source)
    progress = RunProgress(loaded.resolved.roles, budget, spent or {})
    return _watch(lambda listener: start(listener=listener), progress)


def resume_run(
    run_id: str,
    address: str | None,
    models: Sequence[str] | None,
    limits: BudgetOptions,
    where: RuntimeOptions,
    printer: Printer,
    decision: tuple[str | None, bool, str] | None = None,
    *,
    output: Path | None = None,
    retry_failed: bool = False,
) -> int:
    rows_file = RowsFile(output) if output else None
    with Runtime(None, where.store) as runtime:
        earlier = runtime.load(run_id)
    loaded = LoadedTeam.of_run(earlier, address, models)
    if rows_file:
        rows_file.check_team(loaded.team)
    resolved = loaded.resolved
    for row in earlier.preview.roles:
        targets = resolved.targets.get(row.name)
        if targets and targets[0].model.name != row.model:
            say(f"{row.name} started on {row.model}, and goes on with {targets[0].model.name}.")
    budget = limits.apply(reader_of(earlier).state.owner.budget, loaded.default_cap)
    with where.open(loaded.models) as runtime:
        resume = partial(
            driver_of(runtime).resume,
            loaded.team,
            run_id,
            decision and (*decision, _decider()),
            budget=budget,
            retry_failed=retry_failed,
        )
        run = _watch(resume, RunProgress(resolved.roles, budget, earlier.cost_by_role))
        return report_run(run, where, printer, ["--team", address] if address else [], rows_file)


def _decider() -> str:
    try:
        return f"{getpass.getuser()}, on the command line"
    except (KeyError, OSError):  # a container's user may have no name
        return "someone on the command line"


def _watch(start: Callable[[RunProgress | None], Handle[Any]], progress: RunProgress) -> Run[Any]:
    is_shown = sys.stderr.isatty()
    live = Live(progress, console=console_on(sys.stderr), transient=True, refresh_per_second=8)
    with live if is_shown else nullcontext():
        handle = start(progress if is_shown else None)
        try:
            return handle.future.result()
        except KeyboardInterrupt:
            progress.activity = "Cancelling"
            handle.stop()
            if isinstance(handle.future.exception(), ConfigError):
                say("Cancelled before any work started.")
                raise
            return handle.future.result()


def report_run(
    run: Run[Any],
    where: RuntimeOptions,
    printer: Printer,
    flags: Sequence[str] = (),
    rows_file: RowsFile | None = None,
) -> int:
    is_completed = run.status is Status.COMPLETED
    if printer.as_json:
        printer.text(run.to_json() + "\n")
    elif is_completed:
        printer.result(run)
    if (printer.as_json or is_completed) and printer.is_terminal and sys.stderr.isatty():
        say("")  # between the result and the summary
    say_view(run)
    flags = [*flags, *(rows_file.flags if rows_file else ()), *where.flags]
    if where.store != MEMORY and (steps := [*next_steps(run, flags)]):
        say("\n".join(["", *(": ".join(filter(None, (e.text, e.command))) for e in steps)]))
    printer.page(run)
    all_failed = is_completed and _every_item_failed(run)
    if rows_file:
        try:
            rows_file.write(run)
        except ConfigError as error:
            if is_completed and not all_failed:
                raise
            say(f"Error: {error}")  # the exit code still says why the run stopped
    if all_failed:
        say("Every item failed.")
        return EXIT_CODES[Status.FAILED]
    return EXIT_CODES[run.status]


def _every_item_failed(run: Run[Any]) -> bool:
    done = items_done(reader_of(run)) if run.failures else None
    return done is not None and done.finished == 0 < done.total
