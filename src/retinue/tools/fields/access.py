"""A tool's restricted fields, and what they mean for one caller."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from retinue.protocol.chat import JsonSchema
from retinue.protocol.errors import ConfigError, clip
from retinue.tools.fields.annotations import Annotations
from retinue.tools.fields.paths import parsed, rule_for
from retinue.tools.fields.rules import Place, Rule, hidden_names, permissions_in
from retinue.tools.fields.schemas import visible_schema
from retinue.tools.fields.values import FieldFilter
from retinue.tools.signature import PythonSignature, Signature


class FieldRules:
    """Those of one tool. What an alternative hides in its result, the tool hides too."""

    def __init__(
        self, signature: Signature, paths: object, alternatives: Sequence[FieldRules]
    ) -> None:
        cores = signature.core_schemas() if isinstance(signature, PythonSignature) else ({}, {})
        schemas = signature.input_schema, signature.output_schema
        named, rules = parsed(paths), {}
        for side, core, schema in zip(("arguments", "result"), cores, schemas, strict=True):
            try:
                found = Annotations(core)
            except ConfigError as error:
                raise ConfigError(f"{error}.") from None
            by_path = [
                rule_for(path, names, schema, found.spellings)
                for path, names in named.items()
                if path.startswith(side)
            ]
            rules[side] = found.rules, by_path
        self.arguments: list[Rule] = [*rules["arguments"][0], *rules["arguments"][1]]
        annotated, by_path = rules["result"]
        self.result_paths: list[Rule] = by_path + [r for a in alternatives for r in a.result_paths]
        self.result: list[Rule] = annotated + by_path + [r for a in alternatives for r in a.result]
        if Place(self.result).requires:
            raise ConfigError(
                "Requires is on its whole result. Put it on a field, or use permissions=."
            )
        self.result_permissions = permissions_in(self.result)
        theirs = (name for each in alternatives for name in each.permissions)
        self.permissions: tuple[str, ...] = tuple(
            sorted({*permissions_in([*self.arguments, *self.result]), *theirs})
        )

    def lacking(self, held: Set[str]) -> tuple[str, ...]:
        return tuple(each for each in self.permissions if each not in held)


class VisibleSignature(Signature):
    """A signature without the fields that a caller may not give or see."""

    def __init__(self, whole: Signature, rules: FieldRules, lacking: Sequence[str]) -> None:
        self._whole, self._rules = whole, rules.arguments
        self._held = frozenset(rules.permissions) - {*lacking}
        self.returns, self.injected = whole.returns, whole.injected
        inputs = visible_schema(whole.input_schema, rules.arguments, self._held, is_input=True)
        self.is_callable = inputs is not None
        """False if an argument that must be given is hidden."""
        self.input_schema: JsonSchema = inputs or {"type": "object", "properties": {}}
        output = visible_schema(whole.output_schema, rules.result, self._held, is_input=False)
        self.output_schema: JsonSchema = output or {}

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        found = FieldFilter(self._held)
        found.visible(arguments, Place(self._rules))
        listed, shown = (s.input_schema.get("properties", {}) for s in (self._whole, self))
        if given := found.removed or [n for n in arguments if n in listed and n not in shown]:
            raise ValueError(f"{clip(given[0], 64)}: the caller may not give this field")
        try:
            return self._whole.arguments(arguments)
        except ValueError as error:  # an option of a union may miss its hidden field
            names = hidden_names(self._rules, self._held)
            problems = [each for each in str(error).split("; ") if not mentions(each, names)]
            raise ValueError("; ".join(problems) or "they do not fit the schema") from None


def mentions(text: str, names: Iterable[str]) -> bool:
    # Only ASCII letters continue a name, since Chinese puts no space around one.
    patterns = (rf"(?<![a-z]){re.escape(name)}(?![a-z])" for name in names)
    return any(re.search(each, text, re.IGNORECASE) for each in patterns)
