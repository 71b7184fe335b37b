"""The commands for evaluation."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o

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
    from retinue.cli import evaluation
    from retinue.cli.job import Limits, Place
    from retinue.cli.output import Output

    output = Output(as_json, html)
    request = evaluation.Request(
        teams=[team, *(against or [])],
        cases=cases,
        models=models or [],
        judge=judge,
        limits=Limits(usd, tokens, seconds, partial),
        repeat=repeat,
        concurrency=concurrency,
        allow_effects=allow_effects,
        min_pass=min_pass,
        only_preview=preview,
    )
    raise typer.Exit(evaluation.evaluate(request, Place(ray, store), output, junit))


@commands.command()
def diff(first: o.RunId, second: o.RunId, as_json: o.Json = False, store: o.Store = None) -> None:
    """Show where two runs part ways.

    It exits with 1 if they do.
    """
    from retinue.cli import evaluation
    from retinue.cli.output import Output

    raise typer.Exit(evaluation.diff(store, first, second, Output(as_json)))


@commands.command()
def case(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The ids of stored runs.")],
    store: o.Store = None,
) -> None:
    """Print stored runs as cases, in JSON Lines."""
    from retinue.cli import evaluation
    from retinue.cli.output import Output

    evaluation.cases(store, runs, Output())


@commands.command()
def replay(
    run_id: o.RunId, team: o.Team = None, as_json: o.Json = False, store: o.Store = None
) -> None:
    """Run the team's code over a stored run's answers, for free.

    No model is asked and no tool runs. It exits with 1 if the replay parts from the run.
    """
    from retinue.cli import evaluation
    from retinue.cli.output import Output

    raise typer.Exit(evaluation.replay(store, run_id, team, Output(as_json)))
