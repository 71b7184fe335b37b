"""Every public name has a docstring and a place in the reference, and every page can be found."""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from pydantic import TypeAdapter

from retinue import Fact, Passage, Relation, Role, Team, role, tool
from retinue.roles.role import BaseRoleOptions, FunctionOptions, RoleOptions
from retinue.roles.team import PreviewOptions, ResumeOptions, RunOptions
from retinue.tools.tool import ToolOptions
from tests.support import surface
from tests.test_public_api import EXPORTS, HANDED

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"

EXPORTED = {
    f"{module}.{name}": getattr(import_module(module), name)
    for module in EXPORTS
    for name in import_module(module).__all__
}


def returned_types():
    """The classes that users are handed, and that no public module exports."""
    classes = {path.split(".")[-1]: each for path, each in EXPORTED.items()}
    for route, labels in HANDED.items():
        owner, member = route.split(".")
        kinds = surface.handed_by(classes[owner], member)
        for label, kind in zip(labels.split(), kinds, strict=False):
            classes.setdefault(label, kind)
    return {
        f"{each.__module__}.{each.__name__}": each
        for each in classes.values()
        if each not in EXPORTED.values()
    }


PUBLIC = EXPORTED | returned_types()


def has_docstring(thing):
    """Reads the source, since `__doc__` may have been generated or inherited."""
    node = ast.parse(textwrap.dedent(inspect.getsource(thing)))
    return bool(ast.get_docstring(node if inspect.ismodule(thing) else node.body[0]))


def methods_of(kind):
    """The functions behind its public methods and properties, as far as we wrote them."""
    members = {}
    for base in filter(surface.is_ours, reversed(kind.__mro__)):
        members |= vars(base)
    for name, member in members.items():
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, cached_property):
            member = member.func
        elif isinstance(member, classmethod | staticmethod):
            member = member.__func__
        if inspect.isfunction(member) and surface.is_ours(member) and not name.startswith("_"):
            yield name, member


@pytest.mark.parametrize("path", [*EXPORTS, *sorted(PUBLIC.keys() - EXPORTS.keys())])
def test_a_public_name_has_a_docstring(path):
    thing = resolve_name(path)
    if path == "retinue.events.Event":  # a union, whose docstring follows its assignment
        source = inspect.getsource(import_module("retinue.protocol.events"))
        assert re.search(r'^Event: .*\n"""', source, re.M)
        return
    assert has_docstring(thing.function if path == "retinue.ask_user" else thing)
    if inspect.isclass(thing):
        assert not [name for name, each in methods_of(thing) if not has_docstring(each)]


def test_a_generated_or_inherited_docstring_does_not_count():
    @dataclass
    class Generated:
        field: int

    class Inherited(StrEnum):
        MEMBER = "member"

    for each in (Generated, Inherited):
        assert inspect.getdoc(each)
        assert not has_docstring(each)


@pytest.mark.parametrize(
    ("thing", "options", "explained_elsewhere"),
    [
        (Team.run, RunOptions, None),
        (Team.preview, PreviewOptions, RunOptions),
        (Team.resume, ResumeOptions, None),
        (Role, RoleOptions, None),
        (role, FunctionOptions, BaseRoleOptions),
        (tool, ToolOptions, None),
    ],
)
def test_each_option_is_explained(thing, options, explained_elsewhere):
    """A signature shows only `**options`, so the docstring must name them."""
    names = options.__optional_keys__ - getattr(explained_elsewhere, "__optional_keys__", set())
    assert names <= set(re.findall(r"^    (\w+): ", inspect.getdoc(thing), re.M))


@pytest.mark.parametrize("kind", [Fact, Passage, Relation])
def test_the_docstring_of_what_tools_return_stays_out_of_prompts(kind):
    """A planner is sent a tool's result schema. Pydantic omits a docstring that starts `Name(`."""
    assert "description" not in TypeAdapter(kind).json_schema()


def test_the_reference_has_each_public_name_once():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("reference/*.md"))
    listed = re.findall(r"^::: (\S+)", text, re.M)
    assert sorted(listed) == sorted(PUBLIC.keys() - EXPORTS.keys())


def pages_in(nav):
    if isinstance(nav, str):
        return [nav]
    entries = nav.values() if isinstance(nav, dict) else nav
    return [page for entry in entries for page in pages_in(entry)]


def test_the_navigation_has_each_page_once():
    config = yaml.load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"), yaml.BaseLoader)
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")]
    assert sorted(pages_in(config["nav"])) == sorted(pages)


@pytest.mark.parametrize("folder", [DOCS, DOCS / "reference"], ids=lambda folder: folder.name)
def test_an_index_links_to_each_page_beside_it(folder):
    """GitHub shows no navigation."""
    linked = re.findall(r"\]\(([^)#]+)", (folder / "index.md").read_text(encoding="utf-8"))
    assert {page.name for page in folder.glob("*.md")} - {"index.md"} <= set(linked)
