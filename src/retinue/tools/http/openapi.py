"""The operations of an OpenAPI 3.0 or 3.1 description."""

from __future__ import annotations

import logging
import re
from typing import Any
from urllib.parse import unquote

from retinue.protocol.chat import JsonSchema
from retinue.protocol.errors import clip
from retinue.tools.contract import portable_name
from retinue.tools.http.catalog import Operation
from retinue.tools.http.document import Node
from retinue.tools.http.endpoint import (
    METHODS,
    PLACEHOLDER,
    Endpoint,
    Parameter,
    Service,
    may_set_header,
    require_url,
)
from retinue.tools.settings import Selection

_MAX_DESCRIPTION_BYTES = 1024
_FORM = "application/x-www-form-urlencoded"
_JSON = re.compile(r"[^;]*[/+]json\s*(;.*)?|\*/\*")
_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_DROPPED = ("nullable", "discriminator", "xml", "externalDocs", "example", "$id", "$schema")

logger = logging.getLogger("retinue")


class _Unsupported(Exception):
    pass


def read(root: Node, overrides: Service, selection: Selection) -> dict[str, Operation]:
    if not str(root["openapi"].value).startswith("3"):
        root["openapi"].fail("only OpenAPI 3 is read. Convert the file first.")
    operations: dict[str, Operation] = {}
    for path, item in root["paths"].fields().items():
        if path.startswith("x-"):
            continue
        for method, node in (item := _follow(root, item)).fields().items():
            if method.upper() not in METHODS:
                continue
            name = portable_name(node["operationId"].get(str, f"{method} {path}"))
            if name in operations:
                node["operationId"].fail(f"another operation is also named {name!r}.")
            if not selection.offers(name):
                continue
            try:
                endpoint = _endpoint(root, item, node, method.upper(), path, overrides)
            except _Unsupported as error:
                if selection.only is not None:
                    node.fail(f"{error}.")
                logger.warning("Leaving out the OpenAPI operation %s: %s.", name, error)
            else:
                operations[name] = _operation(node, endpoint)
    if not operations and selection.only is None:
        root["paths"].fail("has no operation that can be a tool.")
    return operations


def _operation(node: Node, endpoint: Endpoint) -> Operation:
    text = "\n".join(node[key].get(str, "").strip() for key in ("summary", "description"))
    description = clip(text.strip(), _MAX_DESCRIPTION_BYTES)
    return Operation(node, endpoint, lambda _: {"description": description})


def _endpoint(
    root: Node, item: Node, node: Node, method: str, path: str, overrides: Service
) -> Endpoint:
    service = Service(overrides.base_url or _server(node, item, root)).overridden_by(overrides)
    inputs = _Schemas(root, absent="readOnly")
    listed = (_follow(root, each) for owner in (item, node) for each in owner["parameters"].items())
    # An operation's parameter replaces its path's parameter of the same name and place.
    distinct = {(each["name"].get(str), each["in"].get(str)): each for each in listed}
    parameters = [p for each in distinct.values() if (p := _parameter(each, inputs, service))]
    is_form = False
    if body := _follow(root, node["requestBody"]):
        is_form = not (media := _json_media(body))
        if not (media := media or body["content"][_FORM]):
            raise _Unsupported("its body is neither JSON nor a simple form")
        required = body["required"].get(bool, False)
        parameters.append(Parameter("body", "whole_body", inputs.read(media["schema"]), required))
    if len({each.name for each in parameters}) < len(parameters):
        raise _Unsupported("two of its parameters have the same name")
    output = _output_schema(root, node) if method != "HEAD" else {}
    with node.blamed():
        return Endpoint(
            service, method, path, tuple(parameters), output, inputs.definitions, is_form
        )


def _server(*owners: Node) -> str:
    servers = next((each["servers"] for each in owners if each["servers"].value), None)
    if servers is None:
        owners[-1]["servers"].fail("is missing. Add it, or pass base_url=.")
    server = servers.items()[0]
    url = PLACEHOLDER.sub(
        lambda match: str(server["variables"][match[1]]["default"].value or match[0]),
        server["url"].get(str),
    )
    if "://" not in url:
        server["url"].fail("is relative, so pass base_url=.")
    # This also refuses ${VARIABLES}: a file from elsewhere must not read the environment.
    with server["url"].blamed():
        require_url(url)
    return url


def _parameter(node: Node, schemas: _Schemas, service: Service) -> Parameter | None:
    name, place = node["name"].value, node["in"].value
    if place not in ("path", "query", "header", "cookie"):
        node["in"].fail("must be path, query, header or cookie.")
    given_headers = ("accept", "authorization", *map(str.lower, service.headers))
    if place == "header" and (name.lower() in given_headers or not may_set_header(name)):
        return None
    if place == "query" and name in service.query:
        return None
    required = place == "path" or node["required"].get(bool, False)
    is_object = _follow(schemas.root, node["schema"])["type"].value == "object"
    style = node["style"].get(str, "form")
    if place == "cookie" or is_object or style not in ("form", "simple") or node["content"]:
        if required:
            raise _Unsupported(f"its parameter {name!r} is not a plain value or list")
        return None
    schema = schemas.read(node["schema"])
    if description := node["description"].get(str, ""):
        schema = {**schema, "description": clip(description, _MAX_DESCRIPTION_BYTES)}
    return Parameter(name, place, schema, required, joined=not node["explode"].get(bool, True))


def _output_schema(root: Node, node: Node) -> JsonSchema:
    outputs = _Schemas(root, absent="writeOnly")
    successes = (each for code, each in node["responses"].fields().items() if code[:1] == "2")
    options = [outputs.read(_json_media(_follow(root, each))["schema"]) for each in successes]
    if not options or {} in options:
        return {}
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return {**schema, "$defs": outputs.definitions} if outputs.definitions else schema


def _json_media(owner: Node) -> Node:
    content = owner["content"].fields()
    return next((each for kind, each in content.items() if _JSON.fullmatch(kind)), Node(None))


def _follow(root: Node, node: Node) -> Node:
    visited = set()
    while node["$ref"]:
        if node.path in visited:
            node["$ref"].fail("leads round in a circle.")
        visited.add(node.path)
        node = _target(root, node["$ref"])
    return node


def _target(root: Node, reference: Node) -> Node:
    pointer = reference.get(str)
    if not pointer.startswith("#/"):
        reference.fail("must point within this file. Bundle the description into one file.")
    node = root
    for escaped in unquote(pointer).split("/")[1:]:
        key = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(node.value, list):
            node = {str(at): each for at, each in enumerate(node.items())}.get(key, Node(None))
        else:
            node = node[key]
    if not node:
        reference.fail(f"nothing is at {pointer}.")
    return node


class _Schemas:
    """OpenAPI schemas as JSON Schema, with just the definitions that they use."""

    def __init__(self, root: Node, absent: str) -> None:
        self.root = root
        self.definitions: dict[str, JsonSchema] = {}
        self._absent = absent
        """Marks the properties that need not travel in this direction."""
        self._names: dict[str, str] = {}
        self._pending: list[Node] = []

    def read(self, node: Node) -> JsonSchema:
        schema = node.require_schema(self._convert(Node(node.get(dict, {}), node.path)))
        while self._pending:
            target = self._pending.pop()
            converted = target.require_schema(self._convert(target))
            self.definitions[self._names[target.path]] = converted
        return schema

    def _convert(self, node: Node) -> Any:
        if isinstance(node.value, bool):
            return node.value
        schema: JsonSchema = {}
        for key, field in node.fields().items():
            if key == "$ref":
                schema[key] = f"#/$defs/{self._name(_target(self.root, field))}"
            elif key in _ONE_SCHEMA:
                schema[key] = self._convert(field)
            elif key in _SCHEMA_LISTS:
                # Beside a discriminator, options may overlap, which oneOf would refuse.
                word = "anyOf" if key == "oneOf" and node["discriminator"] else key
                schema[word] = [self._convert(each) for each in field.items()]
            elif key in _SCHEMA_MAPS:
                schema[key] = {name: self._convert(each) for name, each in field.fields().items()}
            elif key not in _DROPPED and not key.startswith("x-"):
                schema[key] = field.value
        if node["required"]:
            names = (each.get(str) for each in node["required"].items())
            schema["required"] = [n for n in names if self._travels(node["properties"][n])]
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
                schema[flag] = schema.pop(bound)
        if node["nullable"].value is True:
            node.require_schema(schema)
            return {"anyOf": [schema, {"type": "null"}]}
        return schema

    def _travels(self, node: Node) -> bool:
        return not (isinstance(node.value, dict) and _follow(self.root, node)[self._absent].value)

    def _name(self, target: Node) -> str:
        if target.path not in self._names:
            name = portable_name(target.path.rpartition(".")[2])
            while name in self._names.values():
                name += "_"
            self._names[target.path] = name
            self._pending.append(target)
        return self._names[target.path]
