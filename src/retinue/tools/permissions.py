"""The permissions that a tool, or one of its fields, asks of a run's caller."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler

from retinue.protocol.errors import ConfigError

METADATA_KEY = "retinue_requires"
MISPLACED = 'Requires goes in an annotation, as in Annotated[int, Requires("payroll")]'


@dataclass(frozen=True, init=False)
class Requires:
    """Hides a field of a tool's arguments or result from callers who lack a permission.

    Write `Annotated[int, Requires("payroll")]` on a tool's parameter, or on a field of a pydantic
    model, a dataclass or a `TypedDict` at any depth. It has no effect outside tools.

    Args:
        *permissions: Names that must all be in the run's `caller["permissions"]`.
    """

    permissions: tuple[str, ...]
    """The names that it was given."""

    def __init__(self, *permissions: str) -> None:
        if not permissions or not all(isinstance(each, str) and each for each in permissions):
            raise ConfigError('Requires takes the names of permissions, as in Requires("payroll").')
        object.__setattr__(self, "permissions", permissions)

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        # The mark is read from pydantic's schema, where generics and references are resolved.
        schema = handler(source)
        metadata = schema.get("metadata", {})
        required = (*metadata.get(METADATA_KEY, ()), *self.permissions)
        return {**schema, "metadata": {**metadata, METADATA_KEY: required}}


def held_by(caller: Any) -> frozenset[str]:
    held = caller.get("permissions") if isinstance(caller, dict) else None
    # Only a list counts: `in` would find "admin" in the text "not-admin".
    return (
        frozenset(n for n in held if isinstance(n, str)) if isinstance(held, list) else frozenset()
    )
