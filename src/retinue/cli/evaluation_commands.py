"""The commands for evaluation."""

import typer

commands = typer.Typer()
