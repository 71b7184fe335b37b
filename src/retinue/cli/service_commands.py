"""The commands for service."""

import typer

commands = typer.Typer()
