"""Turns the operations that files declare into tools."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from retinue.tools.contract import ascii_name, introduced
from retinue.tools.http.endpoint import CONTEXT, Endpoint
from retinue.tools.http.sender import RequestSender
from retinue.tools.source import Selection
from retinue.tools.tool import Tool, ToolOptions
from retinue.util.documents import DocumentNode

ToolNamed = Callable[[DocumentNode], Tool]


@dataclass(frozen=True)
class Operation:
    node: DocumentNode
    endpoint: Endpoint
    options: Callable[[ToolNamed], ToolOptions]
    """Read late, because rules and undoing name other tools."""
    health: Endpoint | None = None


class Catalog:
    """The tools of one file, which may name each other in any order but not in a circle."""

    def __init__(
        self, operations: Mapping[str, Operation], selection: Selection, sender: RequestSender
    ) -> None:
        self._operations = operations
        self._selection = selection
        self._sender = sender
        self._tools: dict[str, Tool] = {}
        self._started: set[str] = set()

    def tools(self) -> dict[str, Tool]:
        return {name: self._named(DocumentNode(name)) for name in self._operations}

    def _named(self, reference: DocumentNode) -> Tool:
        name = reference.get(str)
        if name not in self._operations:
            reference.fail(f"this file has no tool named {name!r}.")
        if name not in self._tools:
            if name in self._started:
                reference.fail(f"{name!r} leads back to this tool, in a circle.")
            self._started.add(name)
            self._tools[name] = self._build(name, self._operations[name])
        return self._tools[name]

    def _build(self, name: str, operation: Operation) -> Tool:
        endpoint = operation.endpoint
        declared: ToolOptions = {"name": ascii_name(name), "effect": endpoint.usual_effect}
        declared.update(operation.options(self._named))
        if not name.isascii():
            declared["description"] = introduced(name, declared.get("description", ""))
        if (output := self._selection.output(name)) is not None:
            endpoint = replace(endpoint, output_schema=output, may_stray=False)
        if operation.health:
            declared["health"] = partial(self._sender.is_up, operation.health)
        with operation.node.blamed():
            options = self._selection.applied(name, declared)
        if effect := options["effect"]:
            endpoint = replace(endpoint, injected=(CONTEXT,))
        send = partial(self._sender.send, endpoint, getattr(effect, "repeatable", True))
        with operation.node.blamed():
            return Tool(send, endpoint, **options)
