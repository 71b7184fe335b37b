"""`retinue memory add`, `search`, `show` and `forget`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o
from retinue.protocol.errors import ConfigError
from retinue.util.text import counted

if TYPE_CHECKING:
    from retinue.memory.facts import Fact
    from retinue.memory.knowledge import Knowledge
    from retinue.memory.relations import Relation

EXTENSIONS = (".txt", ".text", ".md", ".markdown", ".rst")

commands = typer.Typer(
    name="memory",
    help="Add documents to a knowledge base, search it, or show or erase a user.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

KnowledgeAddress = Annotated[
    str,
    Argument(metavar="KNOWLEDGE", help="A name, or FILE.py:variable for one with other settings."),
]


@commands.command()
def add(
    address: KnowledgeAddress,
    paths: Annotated[list[str], Argument(metavar="PATH", help="Text files, or folders of them.")],
    meta: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Metadata to filter by.")
    ] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Only this user can find them.")] = None,
    usd: o.Usd = None,
    store: o.Store = None,
) -> None:
    """Add text and Markdown files. One that has changed replaces its old passages."""
    from rich.progress import Progress

    from retinue.cli.arguments import pairs
    from retinue.cli.inputs import InputReader
    from retinue.cli.output import Printer
    from retinue.cli.progress import progress_bar
    from retinue.coordinator.runtime import Runtime, driver_of
    from retinue.cost.budget import Budget
    from retinue.memory.knowledge import Add

    printer, knowledge, metadata = Printer(), _load_knowledge(address), pairs("--meta", meta)
    # All are read first, so that one bad file changes nothing.
    documents = {str(file): InputReader().file_text(file) for file in _text_files(paths)}
    request, budget = Add.of(documents, metadata), None if usd is None else Budget(usd=usd)
    with Runtime(None, store) as runtime, progress_bar(*Progress.get_default_columns()) as bar:
        task = bar.add_task("Adding", total=len(documents))
        added = driver_of(runtime).consult(
            knowledge, request, user, budget, lambda: bar.advance(task)
        )
    printer.text(
        f"Read {counted(len(documents), 'file')}, and added "
        f"{counted(added, 'new passage')} to {knowledge.name}.\n"
    )


@commands.command()
def search(
    address: KnowledgeAddress,
    query: Annotated[str, Argument(metavar="QUERY", help="A question, or a few words.")],
    meta: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Metadata that results must have.")
    ] = None,
    about: Annotated[
        list[str] | None,
        Option(metavar="ENTITY", help="Only passages about it, such as order:12345."),
    ] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Search this user's own too.")] = None,
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Print the relevant passages, or exit with 1 if there are none."""
    from retinue.cli.arguments import pairs, require_store
    from retinue.cli.output import Printer, say
    from retinue.coordinator.runtime import Runtime

    printer, knowledge = Printer(as_json), _load_knowledge(address)
    if knowledge.location is None:
        require_store(store, called="it")
    with Runtime(None, store) as runtime:
        found = knowledge.search(
            query, where=pairs("--meta", meta), about=about or None, user=user, runtime=runtime
        )
    if as_json:
        printer.json(found)
    elif found:
        printer.text("\n".join(f"{p.similarity:.2f}  {p.source}\n{p.text}\n" for p in found))
    else:
        say(f"Nothing in {knowledge.name} is relevant.")
    raise typer.Exit(0 if found else 1)


@commands.command()
def show(
    user: Annotated[str, Argument(metavar="USER", help="The user's id.")],
    as_json: o.Json = False,
    store: o.Store = None,
) -> None:
    """Print a user's facts and relations, or exit with 1 if there are none."""
    from pydantic_core import to_json

    from retinue.cli.arguments import require_store
    from retinue.cli.output import Printer, say
    from retinue.coordinator.runtime import Runtime, driver_of
    from retinue.memory.facts import read_facts
    from retinue.memory.relations import read_relations
    from retinue.memory.scope import Scope

    printer, space = Printer(as_json), Scope(user).space
    require_store(store, called="it")
    with Runtime(None, store) as runtime:
        facts = driver_of(runtime).with_store(read_facts, space)
        relations = driver_of(runtime).with_store(read_relations, space)[::-1]
    if as_json:
        printer.json({"facts": facts, "relations": relations})
    elif facts or relations:
        lines = [f"{f.key} = {to_json(f.value).decode()}  {_origin(f)}" for f in facts]
        lines += [f"{r.subject} {r.predicate} {r.object}  {_origin(r)}" for r in relations]
        printer.lines(lines)
    else:
        say(f"There are no facts or relations for {user}.")
    raise typer.Exit(0 if facts or relations else 1)


def _origin(entry: Fact | Relation) -> str:
    until = f", until {entry.expires:%Y-%m-%d %H:%M}" if entry.expires else ""
    return f"({' '.join(entry.source.split())}, {entry.at:%Y-%m-%d %H:%M}{until} UTC)"


@commands.command()
def forget(
    user: Annotated[str, Argument(metavar="USER", help="The user's id.")], store: o.Store = None
) -> None:
    """Erase a user's conversations, facts, relations, passages and runs."""
    from retinue.cli.arguments import require_store
    from retinue.cli.output import Printer
    from retinue.coordinator.runtime import Runtime
    from retinue.memory.scope import Scope

    printer = Printer()
    Scope(user)  # a bad id is named first
    require_store(store, called="it")
    with Runtime(None, store) as runtime:
        runs = runtime.forget(user)
    printer.text(f"Erased {user} from memory, and deleted {counted(len(runs), 'run')}.\n")


def _load_knowledge(address: str) -> Knowledge:
    from retinue.cli.loader import import_file
    from retinue.memory.knowledge import Knowledge

    file, _, name = address.rpartition(":")
    if not file:
        return Knowledge(name)
    if not isinstance(knowledge := import_file(file).get(name), Knowledge):
        raise ConfigError(f"{file} has no Knowledge called {name!r} at its top level.")
    return knowledge


def _text_files(arguments: Sequence[str]) -> list[Path]:
    """By their real paths, so that a file is the same source from any working folder."""
    from retinue.cli.inputs import files_in, path_of
    from retinue.cli.output import say

    files = []
    for argument in arguments:
        if os.path.isfile(path := path_of(argument)):
            files.append(path)
        elif os.path.isdir(path):
            found = files_in(path)
            texts = [file for file in found if file.suffix.lower() in EXTENSIONS]
            if not texts:
                raise ConfigError(f"{argument} has no file that ends in {', '.join(EXTENSIONS)}.")
            if skipped := len(found) - len(texts):
                say(f"Left out {counted(skipped, 'file')} in {argument}: not text or Markdown.")
            files += texts
        else:
            raise ConfigError(f"There is no file or folder {argument}.")
    return [file.resolve() for file in files]
