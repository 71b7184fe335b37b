"""What HTTP and MCP sources have in common: secrets, and contracts by tool name."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, quote_plus

from retinue.protocol.errors import ConfigError
from retinue.tools.failures import SECRET_NAME
from retinue.tools.tool import ToolOptions

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"(?:[!-~](?:[ -~]*[!-~])?)?")

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A shorter value is more likely a version or a region, and would blank out ordinary text.
_MIN_SECRET_LENGTH = 6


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
    values = {os.environ.get(name, "").strip() for name in hidden}
    secrets = sorted((v for v in values if len(v) >= _MIN_SECRET_LENGTH), key=len, reverse=True)
    if not secrets:
        return value
    pattern = re.compile("|".join("".join(map(_spellings, secret)) for secret in secrets))

    def without(part: Any) -> Any:
        if isinstance(part, str):
            return pattern.sub("[secret]", part)
        if isinstance(part, dict):
            return {without(key): without(each) for key, each in part.items()}
        if isinstance(part, list):
            return [without(each) for each in part]
        return "[secret]" if str(part) in secrets else part

    return without(value)


def _spellings(character: str) -> str:
    """A pattern for the ways in which URLs and JSON write a character. Servers differ."""
    if character.isascii() and character.isalnum():
        return character
    forms = {character, quote(character), quote_plus(character), json.dumps(character)[1:-1]}
    forms |= {f"\\{character}", f"\\u{ord(character):04x}"}
    return f"(?i:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"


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
    options: Mapping[str, ToolOptions]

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

    def offers(self, name: str) -> bool:
        return self.only is None or name in self.only

    def applied(self, name: str, declared: ToolOptions) -> ToolOptions:
        return {**declared, **self.options.get("*", {}), **self.options.get(name, {})}

    def require_known(self, names: Collection[str]) -> None:
        for name in (*(self.only or ()), *self.options.keys() - {"*"}):
            if name not in names:
                some = ", ".join(difflib.get_close_matches(str(name), names, n=20, cutoff=0))
                raise ConfigError(f"there is no tool named {name!r}. There are: {some}.")
