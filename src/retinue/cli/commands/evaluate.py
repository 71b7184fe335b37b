"""`retinue eval`, `diff`, `case` and `replay`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o
from retinue.protocol.errors import ConfigError
from retinue.protocol.status import Status

if TYPE_CHECKING:
    from retinue.cli.arguments import LoadedTeam
    from retinue.evaluation import Evaluation
    from retinue.evaluation.runner import Evaluator
    from retinue.models.model import Model
    from retinue.roles.team import Team

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    team: o.TeamFile,
    cases: Annotated[Path, Argument(metavar="CASES", help="A JSON Lines, YAML or CSV file.")],
    against: Annotated[
        list[str] | None, Option(metavar="TEAM.py[:name]", help="Compare with this team.")
    ] = None,
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="The model for cases that need a judge.")
    ] = None,
    usd: o.Usd = None,
    tokens: o.Tokens = None,
    seconds: o.Seconds = None,
    partial: Annotated[
        bool, Option("--partial", help="Start even if the budget cannot pay for every case.")
    ] = False,
    preview: Annotated[
        bool, Option("--preview", help="Check the cases and price them, but run nothing.")
    ] = False,
    repeat: Annotated[int, Option(metavar="N", help="Run each case N times.")] = 1,
    concurrency: Annotated[int, Option(metavar="N", help="How many runs at once.")] = 4,
    min_pass: Annotated[
        float, Option(metavar="SHARE", help="The share of runs that must pass, from 0 to 1.")
    ] = 1,
    allow_effects: Annotated[
        bool, Option("--allow-effects", help="Run tools that have side effects, too.")
    ] = False,
    reuse: o.Reuse = False,
    models: o.Models = None,
    as_json: o.Json = False,
    html: o.Html = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    ray: o.Ray = "local",
    store: o.Store = None,
) -> None:
    """Run a team on a file of cases, and check its outputs.

    The limits are for the whole evaluation. With neither --budget nor --tokens, it spends $1 at
    most. It exits with 1 if too few cases pass, and with 3 if some could not be decided.
    """
    from retinue.cli.arguments import BudgetOptions, LoadedTeam, RuntimeOptions, models_of, pairs
    from retinue.cli.output import EXIT_CODES, Printer, say, write_file
    from retinue.evaluation import read_cases
    from retinue.evaluation.results import Forecast
    from retinue.evaluation.runner import Evaluator
    from retinue.evaluation.suite import Candidate, Suite
    from retinue.evaluation.views.wording import forecast_line
    from retinue.store.journal import adapter_for

    printer = Printer(as_json, html)
    if not 0 <= min_pass <= 1:
        raise ConfigError(f"--min-pass is a share from 0 to 1, not {min_pass:g}.")
    junit = junit and _junit_file(junit)
    tested = LoadedTeam.load(team, pairs("--model", models))
    teams = [tested]
    for address in against or ():
        other = LoadedTeam.load(address, {})
        # The runtime overrides models by role name, so they reach the other teams too.
        roles = models_of(other.team)
        teams.append(replace(other, models={r: m for r, m in tested.models.items() if r in roles}))
    all_cases = read_cases(cases)
    with RuntimeOptions(ray, store).open(tested.models) as runtime:
        labels = _labels(teams, [team, *(against or ())])
        candidates = [Candidate(n, t.team, t.source) for n, t in zip(labels, teams, strict=True)]
        judge_model = _judge_model(judge, tested.team) if judge else None
        suite = Suite(runtime, candidates, all_cases, judge_model, repeat, reuse)
        limits = BudgetOptions(usd, tokens, seconds, partial)
        budget = limits.apply(None, lambda: suite.default_budget)
        evaluator = Evaluator(suite, budget, concurrency, allow_effects)
        forecast = evaluator.forecast
        if preview:
            if as_json:
                printer.json(adapter_for(Forecast).dump_python(forecast, mode="json"))
            else:
                printer.text(f"{forecast_line(forecast)}\n")
            printer.page(forecast)
            raise typer.Exit(EXIT_CODES[Status.OVER_BUDGET] if forecast.refusal else 0)
        if not forecast.refusal:  # which the evaluation itself gives
            say(forecast_line(forecast))
        evaluation = replace(_run_with_progress(evaluator), min_pass=min_pass)
    printer.report(evaluation)
    printer.page(evaluation)
    if junit:
        write_file(junit, evaluation.to_junit())
    raise typer.Exit(EXIT_CODES[_status_of(evaluation)])


@commands.command()
def diff(first: o.RunId, second: o.RunId, as_json: o.Json = False, store: o.Store = None) -> None:
    """Show where two runs part ways.

    It exits with 1 if they do.
    """
    from retinue.cli.output import Printer
    from retinue.coordinator.runtime import Runtime
    from retinue.evaluation import diff as diff_runs

    printer = Printer(as_json)
    with Runtime(None, store) as runtime:
        difference = diff_runs(runtime.load(first), runtime.load(second))
    printer.report(difference)
    raise typer.Exit(0 if difference.same else 1)


@commands.command()
def case(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The ids of stored runs.")],
    store: o.Store = None,
) -> None:
    """Print stored runs as cases, in JSON Lines."""
    from retinue.cli.output import Printer
    from retinue.coordinator.runtime import Runtime
    from retinue.evaluation import Case

    printer = Printer()
    with Runtime(None, store) as runtime:
        cases = [Case.from_run(runtime.load(run_id)) for run_id in runs]
    printer.text("".join(f"{each.to_json()}\n" for each in cases))


@commands.command()
def replay(
    run_id: o.RunId, team: o.Team = None, as_json: o.Json = False, store: o.Store = None
) -> None:
    """Run the team's code over a stored run's answers, for free.

    No model is asked and no tool runs. It exits with 1 if the replay parts from the run.
    """
    from retinue.cli.arguments import LoadedTeam
    from retinue.cli.output import Printer
    from retinue.coordinator.runtime import Runtime
    from retinue.evaluation import diff as diff_runs, replay as replay_run

    printer = Printer(as_json)
    with Runtime(None, store) as runtime:
        run = runtime.load(run_id)
    difference = diff_runs(run, replay_run(LoadedTeam.of_run(run, team).team, run))
    printer.report(difference)
    raise typer.Exit(0 if difference.same else 1)


def _labels(teams: Sequence[LoadedTeam], addresses: Sequence[str]) -> Sequence[str]:
    """The shortest names that tell the teams apart."""
    names = [each.team.name for each in teams]
    variables = [each.address.rpartition(":")[2] for each in teams]
    for labels in (names, variables, [os.path.basename(each) for each in addresses], addresses):
        if len(set(labels)) == len(labels):
            return labels
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _judge_model(name: str, team: Team) -> Model:
    """One of the team's own models, or another as --model would find it."""
    from retinue.cli.arguments import find_model, models_of
    from retinue.models.model import Model

    own = sorted(models_of(team).values(), key=lambda model: model.name != name)
    return find_model(name, own[0]) if own else Model(name)


def _run_with_progress(evaluator: Evaluator) -> Evaluation:
    from rich.progress import BarColumn

    from retinue.cli.progress import progress_bar

    bar = progress_bar("Evaluating", BarColumn())
    task = bar.add_task("", total=evaluator.forecast.runs)
    try:
        with bar:
            return evaluator.run(lambda _: bar.advance(task))
    except KeyboardInterrupt:
        return evaluator.evaluation


def _status_of(evaluation: Evaluation) -> Status:
    """The status of a run whose exit code the command shares."""
    from retinue.evaluation.runner import CANCELLED

    if evaluation.stopped == CANCELLED:
        return Status.CANCELLED
    if evaluation.failed:
        return Status.FAILED
    is_undecided = any(each.undecided for each in evaluation.scores)
    return Status.OVER_BUDGET if is_undecided else Status.COMPLETED


def _junit_file(path: Path) -> Path:
    """Checked now, so that a bad name is found before anything is spent."""
    path = Path(os.path.expanduser(path)).absolute()
    if path.suffix.lower() != ".xml":
        raise ConfigError(f"--junit takes a file whose name ends in .xml, not {path.name}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"Cannot write {path}.")
    return path
