"""Sources of tools other than Python functions, and the settings that HTTP and MCP share."""

from __future__ import annotations

import difflib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

from retinue.protocol.chat import JsonSchema
from retinue.protocol.errors import ConfigError
from retinue.tools.fields.paths import merged
from retinue.tools.tool import Tool, ToolOptions
from retinue.util.secrets import SECRET_NAME, likely_secrets, scrub

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"(?:[!-~](?:[ -~]*[!-~])?)?")

_VARIABLE = re.compile(r"\$\{(\w+)\}")


class SourceOptions(ToolOptions, total=False):
    output: JsonSchema
    """The schema that results must match, in place of the source's own. `{}` takes any."""


class Connection(Protocol):
    """A source's live state in one actor. Any task of its loop may use it, or close it."""

    def tools(self) -> tuple[Tool, ...]:
        """The tools as they are now: the same tuple for as long as nothing changes."""

    async def aclose(self) -> None: ...


class ToolSource(ABC):
    """The definition of a set of tools. It holds no live state."""

    complete: bool = True
    """False when connecting may reveal tools that `declared` does not know."""

    @abstractmethod
    def declared(self) -> tuple[Tool, ...]:
        """What is known without connecting."""

    @abstractmethod
    async def connect(self) -> Connection:
        """Raises ConfigError if the source cannot be used."""


def expand(template: str) -> str:
    """Fills each `${NAME}` from the environment of the process that makes the call."""

    def value(match: re.Match[str]) -> str:
        if not (found := os.environ.get(match[1], "").strip()):
            raise ConfigError(f"the environment variable {match[1]} is not set")
        return found

    return _VARIABLE.sub(value, template)


def expand_headers(templates: Mapping[str, str]) -> dict[str, str]:
    headers = {name: expand(template) for name, template in templates.items()}
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or not HEADER_VALUE.fullmatch(value):
            raise ConfigError(f"the header {name!r} must be one line of ASCII text")
    return headers


def hide(value: Any, templates: Iterable[str], *, is_result: bool = False) -> Any:
    """Text or JSON data, without the values of the variables that `templates` name.

    A result may rightly repeat an account id, so there only what is named like a key is hidden.
    """
    names = (name for template in templates for name in _VARIABLE.findall(template))
    hidden = (name for name in names if not is_result or SECRET_NAME.search(name))
    return scrub(value, likely_secrets(os.environ.get(name) for name in hidden))


def text_mapping(label: str, value: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(value, Mapping | None) or not all(
        isinstance(part, str) for pair in (value or {}).items() for part in pair
    ):
        raise ConfigError(f"{label} must map names to text.")
    return dict(value or {})


@dataclass(frozen=True)
class Selection:
    """Which of a source's tools to offer, and what to change in their contracts."""

    only: Sequence[str] | None
    options: Mapping[str, SourceOptions]

    def __post_init__(self) -> None:
        if isinstance(self.only, str):
            raise ConfigError(f"only takes a list of names, such as [{self.only!r}].")
        if not isinstance(self.only, Collection | None):
            raise ConfigError(f"only takes a list of names, not {type(self.only).__name__}.")
        if not isinstance(self.options, Mapping) or not all(
            isinstance(each, Mapping) for each in self.options.values()
        ):
            raise ConfigError('options maps tool names to options, such as {"*": {"retries": 2}}.')
        if any(each.get("isolated") for each in self.options.values()):
            raise ConfigError("Only a Python function can be isolated.")
        for name, each in self.options.items():
            if "output" in each:
                from retinue.util.documents import DocumentNode

                node = DocumentNode(each["output"], f"options.{name}.output")
                node.require_schema(node.get(dict))

    def offers(self, name: str) -> bool:
        return self.only is None or name in self.only

    def applied(self, name: str, declared: ToolOptions) -> ToolOptions:
        layers: list[Mapping[str, Any]] = [
            declared,
            *(self.options.get(n, {}) for n in ("*", name)),
        ]
        options = {key: each for layer in layers for key, each in layer.items()}
        if "field_permissions" in options:
            options["field_permissions"] = merged(*(e.get("field_permissions", {}) for e in layers))
        options.pop("output", None)
        return cast(ToolOptions, options)

    def output(self, name: str) -> JsonSchema | None:
        return self.options.get(name, {}).get("output", self.options.get("*", {}).get("output"))

    def require_known(self, names: Collection[str]) -> None:
        for name in (*(self.only or ()), *self.options.keys() - {"*"}):
            if name not in names:
                some = ", ".join(difflib.get_close_matches(str(name), names, n=20, cutoff=0))
                raise ConfigError(f"there is no tool named {name!r}. There are: {some}.")
