"""Retinue's own YAML format for HTTP tools."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, cast

from retinue.tools.http.catalog import Operation, ToolNamed
from retinue.tools.http.endpoint import (
    METHODS,
    PLACEHOLDER,
    Endpoint,
    HttpService,
    Parameter,
    require_url,
)
from retinue.tools.rules import OnError
from retinue.tools.tool import Effect, ToolOptions
from retinue.util.breaker import Breaker
from retinue.util.documents import DocumentNode
from retinue.util.json_schema import unknown_keywords

_PLAIN_OPTIONS = (
    *("description", "timeout", "retries", "price", "cache", "approval"),
    *("permissions", "field_permissions"),
)
_TOOL_FIELDS = (
    *("method", "path", "parameters", "output"),
    *_PLAIN_OPTIONS,
    *("breaker", "health", "effect", "on_error"),
)
_BARE_RULES = ("last_good", "skip", "revise", "abort", "hand_over")
_CODES = (
    *("timeout", "connection", "unreachable", "error", "invalid_result", "check_failed"),
    *("breaker_open", "unhealthy", "switched_off", "forbidden_host", "too_large", "*"),
)
_STATUS_CODE = re.compile(r"http_[1-5]([0-9][0-9]|xx)")
# The keywords of JSON Schema that a validator has no function of its own for.
_OTHER_KEYWORDS = (
    *("title", "description", "default", "example", "examples", "deprecated", "$comment"),
    *("then", "else", "minContains", "maxContains", "contentEncoding", "contentMediaType"),
)
_PLACES = ("path", "query", "header", "body")


def read(root: DocumentNode, overrides: HttpService) -> dict[str, Operation]:
    root.fields(("base_url", "headers", "query", "hosts", "tools"))
    service = _service(root, overrides)
    if not root["tools"].fields():
        root["tools"].fail("must declare at least one tool.")
    return {name: _operation(node, service) for name, node in root["tools"].fields().items()}


def _service(root: DocumentNode, overrides: HttpService) -> HttpService:
    base_url = overrides.base_url or root["base_url"].get(str)
    hosts = root["hosts"].items()
    for node in hosts if overrides.base_url or "${" in base_url else [root["base_url"], *hosts]:
        url = node.get(str)
        with node.blamed():
            require_url(url)
    headers, query = (
        {name: node.get(str) for name, node in root[key].fields().items()}
        for key in ("headers", "query")
    )
    return HttpService(base_url, headers, query, tuple(n.value for n in hosts)).overridden_by(
        overrides
    )


def _operation(node: DocumentNode, service: HttpService) -> Operation:
    node.fields(_TOOL_FIELDS)
    method, path = node["method"].get(str, "GET").upper(), node["path"].get(str)
    if method not in METHODS:
        node["method"].fail(f"must be one of {', '.join(METHODS)}.")
    usual_place = "body" if method in ("POST", "PUT", "PATCH") else "query"
    in_path = PLACEHOLDER.findall(path)
    parameters = tuple(
        _parameter(name, each, "path" if name in in_path else usual_place)
        for name, each in node["parameters"].fields().items()
    )
    output = node["output"].require_schema(node["output"].get(dict, {}))
    with node["path"].blamed():
        endpoint = Endpoint(service, method, path, parameters, output)
    health = None
    if node["health"]:
        health_path = node["health"].get(str)
        with node["health"].blamed():
            health = Endpoint(service, "GET", health_path)
    return Operation(node, endpoint, partial(_options, node), health)


def _parameter(name: str, node: DocumentNode, usual_place: str) -> Parameter:
    schema = dict(node.get(dict))
    place: Any = schema.pop("in", usual_place)
    if place not in _PLACES:
        node["in"].fail(f"must be one of {', '.join(_PLACES)}.")
    has_default = "default" in schema
    # A list under `required` is JSON Schema's own keyword, for the fields of an object.
    required = schema.pop("required") if isinstance(schema.get("required"), bool) else True
    if place == "path" and not required and not has_default:
        node["required"].fail("a path parameter is required, unless it has a default.")
    if isinstance(schema.get("required"), str):
        node["required"].fail("must be true or false.")
    for key in unknown_keywords(schema, _OTHER_KEYWORDS):
        node[key].fail("JSON Schema has no such keyword.")
    node.require_schema(schema)
    with node.blamed():
        return Parameter(name, place, schema, required and not has_default, has_default)


def _options(node: DocumentNode, tool_named: ToolNamed) -> ToolOptions:
    options = {key: node[key].value for key in _PLAIN_OPTIONS if node[key]}
    options.setdefault("description", "")
    if node["breaker"].value is False:
        options["breaker"] = None
    elif node["breaker"]:
        fields = node["breaker"].fields(("failures", "rate", "window", "reset"))
        with node["breaker"].blamed():
            options["breaker"] = Breaker(**{key: each.value for key, each in fields.items()})
    if node["effect"]:
        options["effect"] = _effect(node["effect"], tool_named)
    on_error = node["on_error"].fields()
    for code, rules in on_error.items():
        if code not in _CODES and not _STATUS_CODE.fullmatch(code):
            known = ", ".join(("http_404, http_5xx and the like", *_CODES))
            rules.fail(f"no failure has this code. There are: {known}.")
    options["on_error"] = {
        code: [_rule(each, tool_named) for each in _listed(rules)]
        for code, rules in on_error.items()
    }
    return cast(ToolOptions, options)


def _effect(node: DocumentNode, tool_named: ToolNamed) -> Effect | None:
    if isinstance(node.value, bool):
        return Effect() if node.value else None
    if not isinstance(node.value, dict):
        node.fail("must be true, false or a mapping.")
    node.fields(("repeatable", "undo"))
    undo = tool_named(node["undo"]) if node["undo"] else None
    return Effect(node["repeatable"].get(bool, False), undo)


def _rule(node: DocumentNode, tool_named: ToolNamed) -> OnError:
    if node.value in _BARE_RULES:
        return OnError(node.value)
    if not isinstance(node.value, dict) or len(node.value) != 1:
        node.fail(f"must be one of {', '.join(_BARE_RULES)}, or one use, refresh or default.")
    [(kind, argument)] = node.fields(("use", "refresh", "default", "last_good")).items()
    if kind == "refresh":
        return OnError.refresh(tool_named(argument))
    if kind == "default":
        return OnError.default(argument.value)
    others = [tool_named(each) for each in _listed(argument)] if kind == "use" else []
    with argument.blamed():
        return OnError.use(*others) if kind == "use" else OnError.last_good(argument.value)


def _listed(node: DocumentNode) -> list[DocumentNode]:
    return node.items() if isinstance(node.value, list) else [node]
