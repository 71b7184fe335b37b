"""A JSON Schema as one caller may see it."""

from __future__ import annotations

from collections.abc import Set
from functools import partial
from typing import Any
from urllib.parse import unquote

from retinue.protocol.chat import JsonSchema
from retinue.tools.contract import portable_name
from retinue.tools.fields.rules import Place, Rule
from retinue.tools.fields.values import FieldFilter

_DROPPED = ("$defs", "definitions", "discriminator")  # the last repeats the options' references
_CONDITIONS = ("if", "then", "else", "not", "contains", "additionalItems")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_SAMPLES = ("default", "example", "examples", "const", "enum")

_Use = tuple[str, frozenset[Rule]]


def target_of(pointer: object, root: JsonSchema) -> Any:
    """What a `$ref` points to. One that cannot be followed says nothing of its value."""
    first, *parts = unquote(str(pointer)).split("/")
    node: Any = root
    try:
        for part in parts:
            node = node[
                int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError):
        return {}
    return node if first == "#" else {}


def visible_schema(
    schema: JsonSchema, rules: list[Rule], held: Set[str], *, is_input: bool
) -> JsonSchema | None:
    """None for arguments that cannot be given without a hidden field.

    A definition is written once for each set of rules that applies to it.
    """
    if not rules:
        return schema
    impossible: set[_Use] = set()
    while True:  # a definition may be referred to before it turns out to be impossible
        known, writer = len(impossible), _Writer(schema, held, is_input, impossible)
        visible = writer.write(schema, Place(rules))
        if len(impossible) == known:
            break
    if visible is None:
        return None
    return {**visible, "$defs": writer.definitions} if writer.definitions else dict(visible)


class _Writer:
    def __init__(
        self, root: JsonSchema, held: Set[str], is_input: bool, impossible: set[_Use]
    ) -> None:
        self.definitions: dict[str, Any] = {}
        self._root = root
        self._held = held
        self._is_input = is_input
        self._impossible = impossible
        self._names: dict[_Use, str] = {}

    def write(self, node: Any, place: Place) -> Any:
        """None if the caller has no value to give or to see here."""
        if not place.requires <= self._held:
            return None
        if isinstance(node, list):
            parts = [self.write(each, place) for each in node]
            return None if None in parts else parts
        if not isinstance(node, dict):
            return node
        before = len(self.definitions)
        written = self._keywords(node, place)
        while written is None and len(self.definitions) > before:  # nothing refers to them now
            name, _ = self.definitions.popitem()
            self._names = {use: each for use, each in self._names.items() if each != name}
        return written

    def _keywords(self, node: JsonSchema, place: Place) -> JsonSchema | None:
        out = {key: each for key, each in node.items() if key not in _DROPPED and each is not None}
        for key, each in list(out.items()):
            if key == "$ref":
                out[key] = self._reference(each, place)
            elif key in ("items", "prefixItems", "allOf", "contentSchema"):
                out[key] = self.write(each, place)
            elif key in ("anyOf", "oneOf"):
                options = (self.write(option, place) for option in each)
                out[key] = [option for option in options if option is not None] or None
            elif key in _CONDITIONS:
                out[key] = _or_false(self.write(each, place))
            elif key in ("additionalProperties", "unevaluatedProperties"):
                out[key] = _or_false(self.write(each, place.child(None)))
            elif key == "propertyNames":
                out[key] = self.write(each, Place(()))
            elif key == "patternProperties":
                out[key] = {p: _or_false(self.write(s, place.child(None))) for p, s in each.items()}
            elif key in _DEPENDENCIES:
                out[key] = self._dependencies(each, place)
        if None in out.values():
            return None
        for key in node.keys() & _SAMPLES:
            visible = partial(FieldFilter(self._held).visible, place=place)
            is_several = key in ("examples", "enum") and isinstance(node[key], list)
            out[key] = [*map(visible, node[key])] if is_several else visible(node[key])
        return self._with_fields(out, place)

    def _with_fields(self, out: JsonSchema, place: Place) -> JsonSchema | None:
        fields = {n: self.write(s, place.child(n)) for n, s in out.get("properties", {}).items()}
        if "properties" in out:
            out["properties"] = {name: each for name, each in fields.items() if each is not None}
        if isinstance(required := out.get("required"), list):
            out["required"] = [
                n for n in required if fields.get(n, True) is not None and self._shows(n, place)
            ]
            if self._is_input and out["required"] != required:
                return None
        return out

    def _dependencies(self, given: JsonSchema, place: Place) -> JsonSchema:
        return {
            name: [other for other in each if self._shows(other, place)]
            if isinstance(each, list)
            else _or_false(self.write(each, place))
            for name, each in given.items()
            if self._shows(name, place)
        }

    def _shows(self, name: str, place: Place) -> bool:
        return place.child(name).requires <= self._held

    def _reference(self, pointer: str, place: Place) -> str | None:
        use = pointer, place.rules
        if use not in self._names and use not in self._impossible:
            name = portable_name(pointer.rpartition("/")[2]) or "Root"
            while name in self.definitions:
                name += "_"
            self._names[use], self.definitions[name] = name, {}
            self.definitions[name] = self.write(target_of(pointer, self._root), place)
            if self.definitions[name] is None:
                self._impossible.add(use)
        return None if use in self._impossible else f"#/$defs/{self._names[use]}"


def _or_false(schema: Any) -> Any:
    return False if schema is None else schema
