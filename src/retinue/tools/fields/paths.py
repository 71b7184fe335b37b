"""Rules from the paths in `field_permissions`, each checked against the schema."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from retinue.protocol.chat import JsonSchema
from retinue.protocol.errors import ConfigError, clip
from retinue.tools.fields.rules import Rule, at_any_depth
from retinue.tools.fields.schemas import target_of

ANY_KEY, ANY_DEPTH = "*", "**"
_SAME_VALUE = ("anyOf", "oneOf", "allOf", "items", "prefixItems", "then", "else")


def parsed(given: object) -> dict[str, tuple[str, ...]]:
    """The permissions for each path."""
    example = 'such as {"result.salary": "payroll"}'
    if not isinstance(given, Mapping):
        raise ConfigError(f"field_permissions must map paths to permissions, {example}.")
    paths = {}
    for path, names in given.items():
        listed = tuple(names) if isinstance(names, list | tuple) else (names,)
        if not listed or not all(isinstance(each, str) and each for each in listed):
            raise ConfigError(f"field_permissions[{path!r}] must name permissions, {example}.")
        side, *parts = str(path).split(".")
        if side not in ("arguments", "result") or not parts or not all(parts):
            raise ConfigError(
                f"the path {path!r} must be `arguments` or `result` and then a field, {example}."
            )
        # These would match nothing in a result that has no schema, and so hide nothing.
        is_odd = (
            p != p.strip() or "[" in p or ("*" in p and p not in (ANY_KEY, ANY_DEPTH))
            for p in parts
        )
        if any(is_odd) or parts[-1] == ANY_DEPTH:
            raise ConfigError(
                f"the path {path!r} can hold only names, * for any key, and ** before a name. "
                "A list needs no part of its own."
            )
        paths[path] = listed
    return paths


def merged(*layers: object) -> dict[str, tuple[str, ...]]:
    """A later layer adds to an earlier one, since replacing it would uncover fields."""
    paths: dict[str, tuple[str, ...]] = {}
    for layer in layers:
        for path, names in parsed(layer).items():
            paths[path] = tuple(dict.fromkeys(paths.get(path, ()) + names))
    return paths


def rule_for(
    path: str,
    permissions: tuple[str, ...],
    schema: JsonSchema,
    spellings: Mapping[str, Collection[str]],
) -> Rule:
    parts = path.split(".")[1:]
    _require_field(path, parts, schema)
    rule = Rule(permissions)
    for part in reversed(parts):
        if path.startswith("result") and not rule.requires:
            is_wildcard = part in (ANY_KEY, ANY_DEPTH)
            rule = Rule(also=[rule], requires_if_opaque=permissions, is_wildcard=is_wildcard)
        if part == ANY_DEPTH:
            rule = at_any_depth([rule])
        elif part == ANY_KEY:
            rule = Rule(others=[rule])
        else:
            rule = Rule(named={key: [rule] for key in sorted(spellings.get(part, [part]))})
    return rule


def _require_field(path: str, parts: Sequence[str], root: JsonSchema) -> None:
    nodes = _options([root], root)
    for part in parts:
        if part == ANY_DEPTH:
            nodes = _options(nodes, root, and_within=True)
            continue
        found = [each for node in nodes for each in _under(node, part)]
        if not found:
            unlisted = _options((each for node in nodes for each in _unlisted(node)), root)
            names, deeper = _names(nodes), _names(unlisted)
            problem = f"the path {path!r} matches no field: there is no {part!r}."
            if part in deeper:
                raise ConfigError(f"{problem} Put * before it, for the keys of the mapping.")
            is_position = part.isdecimal() and any(n.get("type") == "array" for n in nodes)
            if not unlisted or is_position or difflib.get_close_matches(part, names, cutoff=0.8):
                has = f" There are: {clip(', '.join(names), 300)}." if names else ""
                raise ConfigError(problem + has)
            found = unlisted
        nodes = _options(found, root)


def _names(nodes: Iterable[JsonSchema]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in node.get("properties") or ()))


def _under(node: JsonSchema, part: str) -> list[Any]:
    properties = node.get("properties") or {}
    if part == ANY_KEY:
        return [*properties.values(), *_unlisted(node)]
    return [properties[part]] if part in properties else []


def _unlisted(node: JsonSchema) -> list[Any]:
    """The schemas of the keys that it does not list. One that lists any is taken to list all."""
    kind = node.get("type", "object")
    kinds = kind if isinstance(kind, list) else [kind]
    is_silent = not any(node.get(key) for key in ("properties", "$ref", *_SAME_VALUE))
    others = node.get("additionalProperties", is_silent and bool({"object", "array"} & {*kinds}))
    return [*(node.get("patternProperties") or {}).values(), *([] if others is False else [others])]


def _options(nodes: Iterable[Any], root: JsonSchema, and_within: bool = False) -> list[JsonSchema]:
    """These schemas, with those that they refer to, offer as options or give their items."""
    anything: JsonSchema = {}
    waiting, found = list(nodes), {}
    while waiting:
        node = waiting.pop()
        node = anything if node is True else node
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            waiting += [node.get(key) for key in _SAME_VALUE]
            waiting += [target_of(node["$ref"], root)] if "$ref" in node else []
            waiting += _under(node, ANY_KEY) if and_within else []
    return list(found.values())
