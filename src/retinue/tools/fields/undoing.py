"""An undo is given what the journal holds, and the journal holds no hidden field."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from retinue.protocol.errors import ConfigError
from retinue.tools.fields.rules import Place, Rule
from retinue.tools.fields.schemas import visible_schema
from retinue.tools.fields.values import FieldFilter

if TYPE_CHECKING:
    from retinue.tools.tool import Tool


def defaults_of(tool: Tool) -> dict[str, Any]:
    properties = tool.input_schema.get("properties", {})
    return {
        n: s["default"] for n, s in properties.items() if isinstance(s, dict) and "default" in s
    }


def open_defaults(tool: Tool) -> dict[str, Any]:
    """The defaults that every caller may see."""
    defaults = defaults_of(tool)
    visible = FieldFilter(frozenset()).visible(defaults, Place(tool._fields.arguments))
    return {name: each for name, each in visible.items() if each is defaults[name]}


def check_undo(tool: Tool, undo: Tool) -> None:
    """Whoever can cause the effect must be able to have it undone."""
    everything = {*tool._fields.permissions, *undo._fields.permissions}
    if not everything:
        return
    own, passed = defaults_of(undo), open_defaults(tool)
    for name, default in defaults_of(tool).items():
        is_wanted = name in undo.input_schema.get("properties", {}) and name not in passed
        if is_wanted and (name not in own or own[name] != default):
            raise ConfigError(
                f"{name!r} needs a permission, so its undo {undo.name!r} must have the same "
                "default for it."
            )
    rules = [*tool._fields.arguments, *undo._fields.arguments]
    rules.append(Rule(named={"result": tool._fields.result}))
    for permission in sorted(everything - {*tool.permissions}):
        held = frozenset(everything - {permission})
        can_undo = visible_schema(undo.input_schema, rules, held, is_input=True) is not None
        if not can_undo and not tool._missing_for_arguments(held):
            raise ConfigError(
                f"its undo {undo.name!r} needs a field that is hidden from callers without "
                f"{permission!r}. Let it do without, or add {permission!r} to permissions=."
            )
