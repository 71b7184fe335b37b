"""What a role's `screen` is made of: checks, and their verdicts."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, TypeAlias

from retinue.protocol.errors import ConfigError
from retinue.util.checks import require, require_list, shown


@dataclass(frozen=True)
class Screen:
    """A check's verdict on a task or a tool's result. A check that has no objection gives None.

    A check is a function `(text)` or `(text, tool)`, sync or async. `tool` is the name of the tool
    that gave the text, or None for a task.
    """

    action: Literal["block", "flag", "ask"]
    reason: str

    def __post_init__(self) -> None:
        is_known = self.action in ("block", "flag", "ask")
        require(is_known, "A verdict", "'block', 'flag' or 'ask'", self.action)
        has_reason = isinstance(self.reason, str) and self.reason.strip()
        require(has_reason, "A verdict's reason", "some text", self.reason)

    @classmethod
    def block(cls, reason: str) -> Screen:
        """A task fails before the role sees it, and a tool's result is withheld."""
        return cls("block", reason)

    @classmethod
    def flag(cls, reason: str) -> Screen:
        """The role goes on, and `run.warnings` has the reason."""
        return cls("flag", reason)

    @classmethod
    def ask(cls, reason: str) -> Screen:
        """The run waits for a person. If they reject the text, it is blocked."""
        return cls("ask", reason)


@dataclass(frozen=True)
class NearCopies:
    """A check that blocks near-copies of what other checks have blocked in the last three days.

    Each tenant's are kept apart. It needs the `screen` extra.

    Args:
        similarity: The share of short runs of letters that two texts must have in common.
    """

    similarity: float = 0.85

    def __post_init__(self) -> None:
        is_share = type(self.similarity) in (int, float) and 0 < self.similarity <= 1
        require(is_share, "similarity", "above 0 and at most 1", self.similarity)
        if find_spec("datasketch") is None:
            raise ConfigError("NearCopies needs an extra: pip install 'retinue[screen]'")


CheckFunction: TypeAlias = Callable[..., Screen | Awaitable[Screen | None] | None]
Check: TypeAlias = CheckFunction | NearCopies


def checked_screen(role: str, given: Iterable[Check]) -> tuple[Check, ...]:
    checks = require_list(f"{role}'s screen", given)
    for check in checks:
        if not (isinstance(check, NearCopies) or _can_be_called(check)):
            raise ConfigError(
                f"{role}'s screen takes NearCopies() and functions of (text) or (text, tool), "
                f"not {shown(check)}."
            )
    return checks


def takes_tool(check: CheckFunction) -> bool:
    return "tool" in inspect.signature(check).parameters


def name_of(check: Check) -> str:
    function = getattr(check, "func", check)  # that of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def _can_be_called(check: CheckFunction) -> bool:
    yields = inspect.isgeneratorfunction(check) or inspect.isasyncgenfunction(check)
    try:
        inspect.signature(check).bind("", **({"tool": None} if takes_tool(check) else {}))
    except (TypeError, ValueError):
        return False
    return not (yields or inspect.isclass(check))
