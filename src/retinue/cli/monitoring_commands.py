"""The commands for monitoring."""

import typer

commands = typer.Typer()
