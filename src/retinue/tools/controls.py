"""What governs tools from outside a team's definition: switches, permissions and dry runs."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from retinue.protocol.errors import ConfigError
from retinue.store.base import Commit, Store
from retinue.store.journal import Topic
from retinue.tools.contract import SAFE_MODE, is_tool_name
from retinue.tools.permissions import held_by
from retinue.tools.tool import Tool
from retinue.util.checks import require, require_type

SWITCHED_OFF = "it has been switched off"
SWITCH_DELAY_SECONDS = 0.5
"""How long a process goes by the switches that it last read."""

# Only a switch that is away from its usual position has a record.
_SPACE = "controls"
_SWITCHES = Topic("switches", str)
_LAST_READ: WeakKeyDictionary[Store, tuple[float, dict[str, bool]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class DryRun:
    """Makes one run a dry run. It is stored with the run, so a resume keeps it."""

    faults: dict[str, str] = field(default_factory=dict)
    """The error code with which a tool, or a role's first model, always fails."""
    blocks_effects: bool = False
    """No tool with an effect or an approval runs, and no person is asked."""


async def set_switch(store: Store, name: str, on: bool) -> None:
    """Turns a tool, or safe mode, on or off. Tools start on, and safe mode starts off."""
    require_type("A switch", on, bool)
    if name != SAFE_MODE:
        require(is_tool_name(name), "A switch", f"{SAFE_MODE!r} or the name of a tool", name)
        # Taken for a tool's name, this slip would leave someone believing that they were safe.
        if name.lower().replace("_", "").replace("-", "") == "safemode":
            raise ConfigError(f"The switch is spelt {SAFE_MODE!r}, not {name!r}.")
    entry = _SWITCHES.record(name, name)
    if on == _usual_position(name):
        await store.remove(_SPACE, _SWITCHES.name, [entry.id])
    else:
        await store.commit(Commit(_SPACE, [entry]))
    _LAST_READ.pop(store, None)


async def list_switches(store: Store) -> dict[str, bool]:
    """Whether safe mode is on, and `False` for each tool that is off."""
    moved = sorted(await _SWITCHES.all(store, _SPACE))
    return {SAFE_MODE: False} | {name: not _usual_position(name) for name in moved}


async def recent_switches(store: Store) -> Mapping[str, bool]:
    now = time.monotonic()
    read_at, switches = _LAST_READ.get(store, (-math.inf, {}))
    if now - read_at >= SWITCH_DELAY_SECONDS:
        switches = await list_switches(store)
        _LAST_READ[store] = now, switches
    return switches


def _usual_position(name: str) -> bool:
    return name != SAFE_MODE


@dataclass(frozen=True)
class Controls:
    """What one run may do with tools at this moment."""

    switches: Mapping[str, bool] = field(default_factory=dict)
    caller: Any = None
    dry_run: DryRun | None = None

    @cached_property
    def held(self) -> frozenset[str]:
        """The caller's permissions."""
        return held_by(self.caller)

    def is_on(self, tool: Tool) -> bool:
        return self.switches.get(tool.name, True)

    def why_forbidden(self, tool: Tool) -> str:
        missing = next((each for each in tool.permissions if each not in self.held), "")
        missing = missing or tool._missing_for_arguments(self.held)
        return missing and f"the caller lacks the permission {missing!r}"

    def fault(self, tool: Tool) -> str | None:
        return self.dry_run.faults.get(tool.name) if self.dry_run else None

    def blocks(self, tool: Tool) -> bool:
        is_shadow = self.dry_run is not None and self.dry_run.blocks_effects
        return is_shadow and bool(tool.effect or tool.approval)
