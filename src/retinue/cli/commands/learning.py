"""`retinue ask-again` and `retinue learning`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o
from retinue.util.text import counted

commands = typer.Typer()


class _Action(StrEnum):
    FREEZE = "freeze"
    UNFREEZE = "unfreeze"
    RESET = "reset"


@commands.command()
def ask_again(
    run_id: o.RunId,
    comment: Annotated[str, Argument(metavar="COMMENT", help="What was wrong with the answer.")],
    usd: o.Usd = None,
    tokens: o.Tokens = None,
    seconds: o.Seconds = None,
    team: o.Team = None,
    models: o.Models = None,
    as_json: o.Json = False,
    html: o.Html = None,
    ray: o.Ray = "local",
    store: o.Store = None,
) -> None:
    """Ask for another answer, in a new run that sees the old one and your comment.

    It counts as a complaint. Limits that are not given are those of the old run.
    """
    from retinue.cli.arguments import BudgetOptions, LoadedTeam, RuntimeOptions
    from retinue.cli.output import Printer
    from retinue.cli.running import report_run, watch_new_run
    from retinue.coordinator.runtime import Runtime
    from retinue.monitoring.ask_again import Again

    printer, where = Printer(as_json, html), RuntimeOptions(ray, store)
    with Runtime(None, store) as runtime:
        earlier = runtime.load(run_id)
    loaded = LoadedTeam.of_run(earlier, team, models)
    with where.open(loaded.models) as runtime:
        again = Again.of(runtime.load(run_id), comment)
        limits, options = BudgetOptions(usd, tokens, seconds), again.options(loaded.team)
        budget = limits.apply(again.earlier.owner.budget, loaded.default_cap)
        again.complain(runtime)
        raise typer.Exit(
            report_run(watch_new_run(loaded, runtime, budget, options), where, printer)
        )


@commands.command()
def learning(
    action: Annotated[_Action, Argument(metavar="freeze|unfreeze|reset", case_sensitive=False)],
    tenant: Annotated[
        str | None, Option(metavar="NAME", help="Only this tenant, and not every one.")
    ] = None,
    store: o.Store = None,
) -> None:
    """Stop or restart learning, or delete what was learned. `retinue stats` shows it."""
    from retinue.cli.arguments import require_store
    from retinue.cli.output import say
    from retinue.coordinator.runtime import Runtime

    require_store(store)
    with Runtime(None, store) as runtime:
        if action is _Action.RESET:
            tenants = runtime.reset_learning(tenant=tenant)
            say(f"Deleted what was learned for {counted(len(tenants), 'tenant')}.")
            return
        runtime.freeze_learning(action is _Action.FREEZE, tenant=tenant)
    state = "is frozen" if action is _Action.FREEZE else "goes on"
    say(f"Learning {state} for {'every tenant' if tenant is None else repr(tenant)}.")
