"""What came of a tool call, and what should happen next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

_STAND_INS = {
    "last_good": "This is the result of an earlier call, and may be out of date.",
    "default": "This is a default value, not a real result.",
    "skipped": "The call was skipped. Go on without its result.",
}
_WENT_ON = {
    "last_good": "with an earlier result of it",
    "default": "with a default value",
    "skipped": "without its result",
}
_NEXT_BY_ACTION = {
    "abort": "The task ends here.",
    "hand_over": "A person must decide what happens next. Do not repeat the call.",
}
_OUT_OF_USE = "It is out of use for now. Use another tool, or answer without it."
_NEXT_BY_CODE = {
    "bad_arguments": "Correct the arguments and call it again.",
    "unknown_tool": "Call one of the tools that you were offered.",
    "breaker_open": _OUT_OF_USE,
    "unhealthy": _OUT_OF_USE,
    "switched_off": _OUT_OF_USE,
    "forbidden": "Do not call it again. Say that this is not allowed, or answer without it.",
}
_NEXT = "Change the arguments, use another tool, or answer without it."


@dataclass(frozen=True)
class Observation:
    """Every field but `value` is plain JSON."""

    tool: str
    ok: bool
    """Work can go on with `value`, which is a checked result or a marked stand-in."""
    value: Any = None
    code: str = ""
    """Why the call failed, or why it needed a stand-in."""
    cause: str = ""
    action: Literal["continue", "revise", "abort", "hand_over"] = "continue"
    served_by: str = ""
    """The tool that gave `value`: the one called, or an alternative."""
    stand_in: Literal["", "last_good", "default", "skipped"] = ""
    attempts: int = 1
    """Real attempts, those of alternatives included. A cache hit makes none."""
    in_doubt: bool = False
    """A side effect may have happened, though the call failed."""
    beside: Any = ""
    """Text or files that came with `value`, until `as_delivered` finds it a place."""
    left_out: list[str] = field(default_factory=list)
    """What the tool gave that `value` does not hold."""
    via: list[str] = field(default_factory=list)
    """The other tools whose value or error this passes on."""

    def omission(self) -> str:
        """For the model and for the run's warnings. Empty if the result is whole."""
        parts = "; ".join(dict.fromkeys(self.left_out))
        return parts and f"Left out of the result of {self.tool}: {parts}."

    def substitution(self) -> str:
        """For the run's warnings. Empty unless a failure rule stood in for the result."""
        if not self.stand_in or self.code == "blocked":  # a trial run skips every side effect
            return ""
        return f"{self.tool} failed ({self.code}), so the run went on {_WENT_ON[self.stand_in]}."

    def advice(self) -> str:
        """The status, the cause and what the model can do next. Empty for a whole result."""
        if self.ok and not self.stand_in:
            return self.omission()
        if self.ok and self.code == "blocked":
            return f"{self.tool} was not run: {self.cause}. Go on as if it had worked."
        parts = [f"{self.tool} failed ({self.code}): {self.cause.rstrip('.')}."]
        if self.in_doubt:
            parts.append("It may have taken effect all the same.")
        parts.append(
            _STAND_INS.get(self.stand_in)
            or _NEXT_BY_ACTION.get(self.action)
            or _NEXT_BY_CODE.get(self.code, _NEXT)
        )
        return " ".join([*parts, self.omission()]).rstrip()
