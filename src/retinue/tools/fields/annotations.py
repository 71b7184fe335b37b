"""Rules from the `Requires` in a type, read from pydantic's core schema of it."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import ConfigDict, TypeAdapter

from retinue.protocol.errors import ConfigError
from retinue.tools.fields.rules import Rule, pruned
from retinue.tools.permissions import METADATA_KEY, MISPLACED, Requires
from retinue.tools.results import has_fields

_RECORDS = ("model-fields", "typed-dict", "dataclass-args")
_NOT_SCHEMAS = ("metadata", "default", "config", "expected", "members", "custom_error_context")
_NOBODY = "(a permission that cannot be read)"

_OF_CLASS: WeakKeyDictionary[type, list[Rule]] = WeakKeyDictionary()


class Annotations:
    def __init__(self, core_schema: Any) -> None:
        self.spellings: defaultdict[str, set[str]] = defaultdict(set)
        """For a field's name or alias, all the keys that it may go by."""
        self._by_ref: defaultdict[str, Rule] = defaultdict(Rule)
        self.rules = pruned(self._read(core_schema))

    def _read(self, schema: Any) -> Rule:
        kind = schema.get("type") if isinstance(schema, dict) else None
        if not isinstance(kind, str):
            parts = schema.values() if isinstance(schema, dict) else schema
            return Rule(also=[self._read(e) for e in parts if isinstance(e, dict | list | tuple)])
        if isinstance(schema.get("default"), Requires):
            raise ConfigError(MISPLACED)
        rule = Rule(tuple((schema.get("metadata") or {}).get(METADATA_KEY, ())))
        rest = {key: each for key, each in schema.items() if key not in _NOT_SCHEMAS}
        if "ref" in schema:
            self._by_ref[schema["ref"]].also.append(rule)
        if kind == "definition-ref":
            rule.also.append(self._by_ref[schema["schema_ref"]])
        self._read(rest.pop("definitions", ()))
        if kind in _RECORDS:
            fields = rest.pop("fields")
            named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
            computed = ((f["property_name"], f) for f in rest.pop("computed_fields", None) or ())
            for name, field in chain(named, computed):
                self._add_field(rule, name, field)
        for key in ("values_schema", "extras_schema"):
            if key in rest:
                rule.others.append(self._read(rest.pop(key)))
        rule.also += self._read(list(rest.values())).also
        return rule

    def _add_field(self, record: Rule, name: str, field: Mapping[str, Any]) -> None:
        inner = self._read(field.get("schema") or field["return_schema"])
        paths: list[list[str | int]] = [[name], *_paths(field.get("validation_alias"))]
        paths += _paths(field.get("serialization_alias") or field.get("alias"))
        keys = set()
        for path in paths:
            first, *deeper = (part for part in path if isinstance(part, str))
            rule = inner
            for part in reversed(deeper):
                rule = Rule(named={part: [rule]})
            record.named.setdefault(first, []).append(rule)
            keys.add(first)
        for key in keys:
            self.spellings[key] |= keys


def _paths(alias: Any) -> list[list[str | int]]:
    if not alias or isinstance(alias, str):
        return [[alias]] if alias else []
    return alias if isinstance(alias[0], list) else [alias]


def rules_of_class(kind: type) -> list[Rule]:
    """For an object in a result, whose class the tool's return type may not name."""
    if not has_fields(kind):
        return []
    if kind not in _OF_CLASS:
        try:
            config = ConfigDict(arbitrary_types_allowed=True)
            adapter: TypeAdapter[Any] = TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
            _OF_CLASS[kind] = Annotations(dict(adapter.core_schema)).rules
        except Exception:  # as with a name that is imported only for type checkers
            _OF_CLASS[kind] = _by_text(kind)
    return _OF_CLASS[kind]


def _by_text(kind: type) -> list[Rule]:
    """In a class that pydantic cannot read, a field that seems restricted is hidden from all."""
    marked = []
    for base in kind.__mro__:
        module = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, hint in inspect.get_annotations(base).items():
            with suppress(Exception):
                hint = get_type_hints(
                    SimpleNamespace(__annotations__={name: hint}), module, include_extras=True
                )
            marked += [name] if "Requires(" in str(hint) else []
    return pruned(Rule(named={name: [Rule((_NOBODY,))] for name in marked}))
