"""`retinue stats`, `feedback` and `switch`."""

from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o

commands = typer.Typer()


@commands.command()
def stats(
    team: Annotated[str | None, Option(metavar="NAME", help="Only this team's runs.")] = None,
    last: Annotated[int, Option(metavar="N", min=1, help="How many of the latest runs.")] = 1000,
    since: Annotated[
        str | None, Option(metavar="AGE", help="Only runs younger than 90m, 12h, 30d and so on.")
    ] = None,
    alert: Annotated[
        list[str] | None,
        Option(metavar="THRESHOLD", help="Exit with 1 if crossed, as in 'success_rate < 0.9'."),
    ] = None,
    webhook: Annotated[
        str | None,
        Option(metavar="URL", envvar="RETINUE_WEBHOOK", help="Is told when an alert is crossed."),
    ] = None,
    safe_mode: Annotated[
        bool, Option("--safe-mode", help="Switch safe mode on when an alert is crossed.")
    ] = False,
    prometheus: Annotated[
        bool, Option("--prometheus", help="Print the store's counters for Prometheus instead.")
    ] = False,
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Show how the latest runs went, and what is getting worse."""
    from retinue.cli import monitoring
    from retinue.cli.output import Output

    choice = monitoring.Choice(team, last, since)
    alerts = choice.alerts(alert or [], webhook, safe_mode)
    raise typer.Exit(monitoring.show_stats(store, choice, alerts, prometheus, Output(as_json)))


@commands.command()
def feedback(
    run: o.RunId,
    score: Annotated[
        str | None,
        Argument(metavar="SCORE", help="good, bad, or 0 to 1. Without it, lists the feedback."),
    ] = None,
    about: Annotated[
        str | None, Option(metavar="PART", help="plan, role:NAME or tool:NAME.")
    ] = None,
    comment: Annotated[str, Option(metavar="TEXT", help="What was good or bad.")] = "",
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Say how good a run was."""
    from retinue.cli import monitoring
    from retinue.cli.output import Output

    monitoring.feedback(store, run, score, about, comment, Output(as_json))


@commands.command()
def switch(
    name: Annotated[str | None, Argument(metavar="NAME", help="A tool, or safe-mode.")] = None,
    position: Annotated[str | None, Argument(metavar="on|off")] = None,
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Turn a tool or safe mode on or off for every run on a store, or show the switches."""
    from retinue.cli import monitoring
    from retinue.cli.output import Output

    monitoring.switch(store, name, position, Output(as_json))
