"""`retinue stats`, `feedback` and `switch`."""

from dataclasses import replace
from datetime import datetime
from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o
from retinue.protocol.errors import ConfigError, clip

_SCORES = {"good": 1.0, "bad": 0.0}

commands = typer.Typer()


@commands.command()
def stats(
    team: Annotated[str | None, Option(metavar="NAME", help="Only this team's runs.")] = None,
    tenant: Annotated[
        str | None, Option(metavar="NAME", help="Only this tenant's runs, and what they taught.")
    ] = None,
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
    from retinue.cli.arguments import seconds_in
    from retinue.cli.output import Printer, say
    from retinue.coordinator.runtime import Runtime
    from retinue.monitoring import Alert, Monitor, metrics, stats as stats_of
    from retinue.monitoring.access import access_to
    from retinue.monitoring.alerts import rule_of
    from retinue.monitoring.funnel.counters import count_run
    from retinue.monitoring.statistics.definitions import METRICS, title_of
    from retinue.monitoring.statistics.selection import RunSelector
    from retinue.monitoring.statistics.summary import figure_of
    from retinue.store.base import Unwritable

    if safe_mode and not alert:
        raise ConfigError("--safe-mode needs an --alert. `retinue switch` sets it at once.")
    if alert and since is not None:
        raise ConfigError("An --alert looks at the --last runs, so it cannot go with --since.")
    if tenant is not None and (alert or prometheus):
        raise ConfigError(
            "--alert and --prometheus cover every tenant, so cannot go with --tenant."
        )
    alerts = [
        Alert(rule, webhook=webhook, safe_mode=safe_mode, team=team, last=last)
        for rule in alert or ()
    ]
    if prometheus and as_json:
        raise ConfigError("Choose one of --prometheus and --json.")
    printer, within = Printer(as_json), None if since is None else seconds_in("--since", since)
    with Runtime(None, store) as runtime:
        if prometheus:
            access = access_to(runtime)
            try:
                for run in RunSelector().latest(access, last, team, within):
                    count_run(access, run)  # it may have had no Monitor
            except Unwritable as refusal:
                say(f"These counters leave out runs that have not been counted yet. {refusal}")
            printer.text(metrics(runtime))
        if alerts or not prometheus:
            summary = stats_of(runtime, team=team, last=last, within=within, tenant=tenant)
        if not prometheus:
            printer.report(summary)
        try:
            breaches = Monitor(alerts).check(runtime)
        except Unwritable:
            if webhook or safe_mode:  # neither can act without a record in the store
                raise
            found = (rule_of(each).breach(summary) for each in alerts)
            breaches = [replace(breach, team=team) for breach in found if breach]
    # Otherwise a misspelt tool, or too few runs, would look like good health.
    for rule in map(rule_of, alerts):
        figure = figure_of(summary, rule.metric, rule.about)
        if (runs := figure.runs if figure else 0) < rule.min_runs:
            title = title_of(rule.metric, rule.about, team)
            needed = f"{rule.min_runs} {METRICS[rule.metric].over}"
            say(f"Not checked: {title} has {runs} of the {needed} that it needs.")
    for breach in breaches:
        say(f"Crossed: {breach}")
    raise typer.Exit(1 if breaches else 0)


@commands.command()
def feedback(
    run_id: o.RunId,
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
    from retinue.cli.output import UNWRAPPED, Printer, say
    from retinue.coordinator.runtime import Runtime
    from retinue.monitoring import feedback_on, give_feedback
    from retinue.reports.terminal import plain, table

    printer = Printer(as_json)
    if score is None and (about or comment):
        raise ConfigError("Give a score as well: good, bad, or a number from 0 to 1.")
    with Runtime(None, store) as runtime:
        if score is None:
            given = feedback_on(runtime, run_id)
        else:
            given = [
                give_feedback(runtime, run_id, _parse_score(score), about=about, comment=comment)
            ]
    if as_json:
        printer.json(given if score is None else given[0])
    elif not given:
        say(f"Run {run_id} has no feedback.")
    else:
        grid = table("at", "score", "about", "comment", right=[1])
        for each in given:
            part = (each.about or "the run") + " (inferred)" * each.inferred
            at = f"{datetime.fromtimestamp(each.at):%Y-%m-%d %H:%M}"
            grid.add_row(*map(plain, (at, f"{each.score:g}", part, each.comment)))
        printer.view(grid, UNWRAPPED)


@commands.command()
def switch(
    name: Annotated[str | None, Argument(metavar="NAME", help="A tool, or safe-mode.")] = None,
    position: Annotated[str | None, Argument(metavar="on|off")] = None,
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Turn a tool or safe mode on or off for every run on a store, or show the switches."""
    from retinue.cli.arguments import require_store
    from retinue.cli.output import Printer, say
    from retinue.coordinator.runtime import Runtime
    from retinue.reports.terminal import plain, table
    from retinue.tools.contract import SAFE_MODE

    printer = Printer(as_json)
    if name is not None and (position or "").lower() not in ("on", "off"):
        raise ConfigError(f"Say on or off after {clip(name, 80)!r}.")
    require_store(store)
    with Runtime(None, store) as runtime:
        if name is not None and position is not None:
            runtime.switch(name, position.lower() == "on")
        switches = runtime.switches()
    if as_json:
        printer.json(switches)
        return
    grid = table("switch", "position")
    for each, is_on in switches.items():
        grid.add_row(plain(each), "on" if is_on else "off")
    printer.view(grid)
    say("Every tool is on." if list(switches) == [SAFE_MODE] else "Other tools are on.")


def _parse_score(text: str) -> float:
    try:
        return _SCORES[text.lower()] if text.lower() in _SCORES else float(text)
    except ValueError:
        raise ConfigError(
            f"A score is good, bad, or a number from 0 to 1, not {clip(text, 80)!r}."
        ) from None
