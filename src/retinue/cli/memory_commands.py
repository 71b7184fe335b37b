"""The commands under `retinue memory`."""

from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o

commands = typer.Typer(
    help="Add documents to a knowledge base, search it, or erase a user.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Base = Annotated[
    str,
    Argument(metavar="KNOWLEDGE", help="A name, or FILE.py:variable for one with other settings."),
]


@commands.command()
def add(
    knowledge: Base,
    paths: Annotated[list[str], Argument(metavar="PATH", help="Text files, or folders of them.")],
    meta: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Metadata to filter by.")
    ] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Only this user can find them.")] = None,
    usd: o.Usd = None,
    store: o.Store = None,
) -> None:
    """Add text and Markdown files. One that has changed replaces its old passages."""
    from retinue.cli import memory

    memory.add(knowledge, paths, meta or [], user, usd, store)


@commands.command()
def search(
    knowledge: Base,
    query: Annotated[str, Argument(metavar="QUERY", help="A question, or a few words.")],
    meta: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Metadata that results must have.")
    ] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Search this user's own too.")] = None,
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Print the relevant passages, or exit with 1 if there are none."""
    from retinue.cli import memory
    from retinue.cli.output import Output

    raise typer.Exit(memory.search(knowledge, query, meta or [], user, store, Output(as_json)))


@commands.command()
def forget(
    user: Annotated[str, Argument(metavar="USER", help="The user's id.")], store: o.Store = None
) -> None:
    """Erase a user's conversations, facts, passages and runs."""
    from retinue.cli import memory

    memory.forget(user, store)
