"""The Typer app, with every group of commands."""

from typing import Annotated

import typer
from typer import Option

from retinue.cli.commands import (
    account,
    check,
    evaluate,
    learning,
    memory,
    monitor,
    preview,
    run,
    runs,
    serve,
    undo,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"retinue {version('retinue')}")
        raise typer.Exit


@app.callback()
def retinue(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Preview what a team of LLM roles will cost, and run it within a budget."""


for group in (preview, check, run, undo, runs, account, memory, evaluate, monitor, learning, serve):
    app.add_typer(group.commands)
