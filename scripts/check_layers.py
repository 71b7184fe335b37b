"""Checks that each package imports only from the packages before it.

Usage: python -m scripts.check_layers [PACKAGE_FOLDER]
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src" / "retinue"
LAYERS = (
    "protocol",
    "store",
    "blackboard",
    "cost",
    "models",
    "tools",
    "memory",
    "roles",
    "coordinator",
    "reports",
    "evaluation",
    "monitoring",
    "service",
    "cli",
)
MAY_IMPORT_ANYTHING = {"__init__.py", "events.py", "testing.py"}
# The convenience methods of teams, previews and runs, such as `team.run()`, live in these.
MAY_DEFER_IMPORTS = {
    "roles/team.py",
    "cost/preview.py",
    "coordinator/run.py",
    "memory/knowledge.py",
}


def violations(source: Path) -> list[str]:
    """One message for each import or file that breaks the order."""
    files = sorted(path.relative_to(source) for path in source.rglob("*.py"))
    if not files:
        return [f"{source}: no Python files to check"]
    return [message for file in files for message in _check(source, file)]


def _check(source: Path, file: Path) -> Iterator[str]:
    name, layer = file.as_posix(), file.with_suffix("").parts[0]
    if name in MAY_IMPORT_ANYTHING:
        return
    if layer not in LAYERS:
        yield f"{name}: {layer} is not one of the LAYERS in scripts/check_layers.py"
        return
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    tree = ast.parse((source / file).read_bytes(), name)
    for statement in _imports(tree, skip_deferred=name in MAY_DEFER_IMPORTS):
        for target in _targets(statement, package=["retinue", *file.parts[:-1]]):
            # `retinue` itself gathers every layer, so it comes after them all.
            if target[0] == "retinue" and (len(target) == 1 or target[1] not in allowed):
                yield f"{name}:{statement.lineno}: {layer} may not import {'.'.join(target)}"


def _imports(node: ast.AST, *, skip_deferred: bool) -> Iterator[ast.Import | ast.ImportFrom]:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Import() | ast.ImportFrom():
            yield node
        case ast.FunctionDef() | ast.AsyncFunctionDef() if skip_deferred:
            return
        case ast.If(test=ast.Name(id=flag) | ast.Attribute(attr=flag)) if skip_deferred:
            if flag == "TYPE_CHECKING":
                children = [*node.orelse]
    for child in children:
        yield from _imports(child, skip_deferred=skip_deferred)


def _targets(statement: ast.Import | ast.ImportFrom, package: list[str]) -> list[list[str]]:
    """The absolute name of each thing imported, split at the dots."""
    if isinstance(statement, ast.Import):
        return [alias.name.split(".") for alias in statement.names]
    base = package[: len(package) + 1 - statement.level] if statement.level else []
    module = statement.module.split(".") if statement.module else []
    return [[*base, *module, alias.name] for alias in statement.names]


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]) if sys.argv[1:] else SOURCE)) or None)
