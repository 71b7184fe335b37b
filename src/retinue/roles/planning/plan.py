"""A plan, whoever wrote it, and the checks that it passes before any of it runs."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NotRequired, TypeAlias, TypedDict

from retinue.blackboard.board import TASK
from retinue.protocol.errors import clip
from retinue.roles.output_type import InvalidAnswer
from retinue.roles.planning.references import (
    BadReference,
    Path,
    are_equal,
    fill,
    references,
    renamed,
    roots,
)
from retinue.tools.signature import JsonSignature
from retinue.tools.tool import Tool
from retinue.util.hashing import digest

Id: TypeAlias = int | str
"""A model numbers its steps, and a template names them."""


class Subtask(TypedDict):
    """One step. It has a `worker`, a `tool` or a `value`."""

    id: Id
    worker: NotRequired[str]
    task: NotRequired[Any]
    depends_on: list[Id]
    needs_input: NotRequired[bool]
    tool: NotRequired[str]
    arguments: NotRequired[dict[str, Any]]
    value: NotRequired[Any]
    timeout: NotRequired[float]
    when: NotRequired[list[list[Any]]]
    """Pairs that must all be equal."""
    unless: NotRequired[list[list[Any]]]
    """Pairs that must not all be equal."""


class InvalidPlan(InvalidAnswer):
    pass


@dataclass(frozen=True)
class Plan:
    subtasks: list[Subtask]
    template: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    """What a template answers. With None, the role writes the answer."""
    slot: list[Any] | None = None
    """Its place in the plan cache."""

    @classmethod
    def load(cls, data: Any) -> Plan:
        return cls(data) if isinstance(data, list) else cls(**data)

    def dump(self) -> Any:
        return vars(self) if self.template or self.slot else self.subtasks

    def inputs(self, subtask: Subtask) -> list[Any]:
        """The parts of a step in which references count. A model's words to a worker are text."""
        keys = ("when", "unless", "arguments", "value", *(("task",) if self.template else ()))
        return [subtask.get(key) for key in keys]

    def needs(self, subtask: Subtask) -> list[Id]:
        """The steps that must have ended first: those that it lists, and those that it uses."""
        used = sorted(roots(self.inputs(subtask)) - {TASK, *self.variables})
        ids = [int(name) if name.isdecimal() and len(name) < 10 else name for name in used]
        return list(dict.fromkeys([*subtask["depends_on"], *ids]))

    def in_order(self) -> list[Subtask]:
        by_id = {each["id"]: each for each in self.subtasks}
        sorter = TopologicalSorter({id: self.needs(each) for id, each in by_id.items()})
        return [by_id[id] for id in sorter.static_order() if id in by_id]

    def live(self) -> list[Subtask]:
        """The steps that the variables do not rule out."""
        dead: set[str] = set()
        known = self.variables.keys()
        for subtask in self.in_order():
            when = [pair for pair in subtask.get("when", ()) if roots(pair) <= known]
            unless = subtask.get("unless", [])
            used = ({path[0] for path in each} for each in references(self.inputs(subtask)))
            if (
                not dead.isdisjoint(subtask["depends_on"])
                or any(names <= dead for names in used)
                or not is_taken(when, unless if roots(unless) <= known else [], self.variables)
            ):
                dead.add(str(subtask["id"]))
        return [each for each in self.subtasks if each["id"] not in dead]

    def digest(self) -> str:
        """The same for the same work, however it is numbered or ordered."""
        blank = {str(each["id"]): "#" for each in self.subtasks}
        work = sorted((_work_of(each, blank), each.get("timeout", 0)) for each in self.subtasks)
        return hashlib.sha256(json.dumps(work).encode()).hexdigest()[:16]

    @property
    def shape(self) -> str:
        """The same for every plan that calls the same tools and workers as often."""
        called = sorted(each.get("tool") or each.get("worker", "") for each in self.subtasks)
        return digest(self.template, called)[:16]

    def check_graph(self, finished: Collection[Id] = (), failed: Collection[Id] = ()) -> None:
        ids = Counter(each["id"] for each in self.subtasks)
        edges = []
        for subtask in self.subtasks:
            id = subtask["id"]
            if ids[id] > 1 or id in finished:
                raise InvalidPlan(f"the id {id} is used twice")
            try:
                needed = self.needs(subtask)
            except BadReference as error:
                raise InvalidPlan(f"subtask {id}: {error}") from None
            for other in needed:
                if other not in ids and other not in finished:
                    state = "failed" if other in failed else "does not exist"
                    raise InvalidPlan(
                        f"subtask {id} depends on {clip(str(other), 64)}, which {state}"
                    )
                edges.append((id, other))
        if cycle := find_cycle(edges):
            raise InvalidPlan(f"the plan has a cycle: {cycle}")

    def check_calls(
        self,
        subtasks: Sequence[Subtask],
        find: Callable[[str], Tool | None],
        known: Mapping[str, Any],
    ) -> None:
        """Holds the steps to their tools' signatures, as far as the `known` values allow."""
        tools = {str(s["id"]): find(s["tool"]) for s in self.subtasks if "tool" in s}
        for subtask in subtasks:
            try:
                if tool := tools.get(str(subtask["id"])):
                    _check_arguments(tool, subtask["arguments"], known)
                _check_fields(self.inputs(subtask), tools)
            except ValueError as error:
                raise InvalidPlan(f"subtask {subtask['id']}: {error}") from None
        try:
            _check_fields(self.result, tools)
        except ValueError as error:
            raise InvalidPlan(f"the result: {error}") from None


def is_taken(when: list[list[Any]], unless: list[list[Any]], values: Mapping[str, Any]) -> bool:
    def all_equal(pairs: list[list[Any]]) -> bool:
        return all(are_equal(*fill(pair, values)) for pair in pairs)

    return all_equal(when) and not (unless and all_equal(unless))


def call_digest(tool: str, arguments: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps([tool, arguments], sort_keys=True).encode()).hexdigest()[:16]


def find_cycle(edges: list[tuple[Any, Any]]) -> str | None:
    """One cycle among the edges, written out, if there is any."""
    if not edges:
        return None
    import networkx

    try:
        cycle = networkx.find_cycle(networkx.DiGraph(edges))
    except networkx.NetworkXNoCycle:
        return None
    return " -> ".join(str(node) for node in [*(edge[0] for edge in cycle), cycle[0][0]])


def _work_of(subtask: Subtask, names: Mapping[str, str]) -> str:
    if "tool" not in subtask:
        shown = subtask.get("needs_input"), len(subtask["depends_on"])
        return json.dumps([subtask["worker"], subtask["task"], shown])
    return json.dumps([subtask["tool"], renamed(subtask["arguments"], names)], sort_keys=True)


def _check_arguments(tool: Tool, arguments: dict[str, Any], known: Mapping[str, Any]) -> None:
    ready = {
        k: fill(given, known) for k, given in arguments.items() if roots(given) <= known.keys()
    }
    try:
        if len(ready) == len(arguments):
            tool.validate(ready)
            return
        # The others can be checked only by name, until the results that they use exist.
        schema, unknown = tool.input_schema, arguments.keys() - ready.keys()
        properties: dict[str, Any] = {
            k: {} if k in unknown else v for k, v in schema.get("properties", {}).items()
        }
        JsonSignature(schema | {"properties": properties}, {}).arguments(arguments | ready)
    except ValueError as error:
        raise ValueError(f"{tool.name} cannot take its arguments: {error}") from None


def _check_fields(data: Any, tools: Mapping[str, Tool | None]) -> None:
    for path in (path for reference in references(data) for path in reference):
        # Only a Python annotation is sure to list every field.
        if (tool := tools.get(path[0])) and tool.returns is not Any:
            _check_path(tool, path)


def _check_path(tool: Tool, path: Path) -> None:
    schema = tool.output_schema
    for part in path[1:]:
        if "$ref" in schema:
            schema = tool.output_schema["$defs"][schema["$ref"].rpartition("/")[2]]
        kind, fields = schema.get("type"), schema.get("properties")
        if kind == "array" and part.isdecimal():
            schema = schema.get("items", {})
        elif fields and part in fields:
            schema = fields[part]
        elif kind is None or (kind == "object" and schema.get("additionalProperties", not fields)):
            return
        else:
            has = f" It has {clip(', '.join(fields), 200)}" if fields else ""
            raise ValueError(f"the result of {tool.name} has no {clip(part, 64)!r}.{has}")
