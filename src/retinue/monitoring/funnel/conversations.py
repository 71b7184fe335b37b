"""Turns, put together into conversations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from retinue.monitoring.funnel.turns import Outcome, Turn

RETURN_SECONDS = 7 * 86_400
"""A user who begins a conversation so soon after an unresolved one has come back."""


@dataclass
class Conversation:
    is_return: bool
    turns: list[Turn] = field(default_factory=list)
    outcome: Outcome = "unknown"
    cause: str = ""
    turns_to_outcome: int = 0
    needs_person: bool | None = None
    nanos: int = 0

    def add(self, turn: Turn) -> None:
        """A turn with no outcome leaves the one before it standing."""
        self.turns.append(turn)
        self.nanos += turn.nanos
        if turn.outcome != "unknown":
            self.outcome, self.cause = turn.outcome, turn.cause
            self.turns_to_outcome = len(self.turns)
        if turn.needs_person is not None:
            self.needs_person = self.needs_person or turn.needs_person


def conversations_of(turns: Iterable[Turn]) -> dict[str, Conversation]:
    found: dict[str, Conversation] = {}
    latest: dict[str, Conversation] = {}
    for turn in sorted(turns, key=lambda each: (each.place.at, each.key)):
        place = turn.place
        if place.conversation not in found:
            before = latest.get(place.user or "")
            found[place.conversation] = Conversation(
                before is not None
                and before.outcome == "unresolved"
                and place.at - before.turns[-1].place.at <= RETURN_SECONDS
            )
        found[place.conversation].add(turn)
        if place.user:
            latest[place.user] = found[place.conversation]
    return found


def linked_until(conversations: Iterable[Conversation]) -> float:
    """A conversation that their user begins after this time is the latest, and is not a return."""
    last = max(conversations, key=lambda each: (each.turns[-1].place.at, each.turns[-1].key))
    return last.turns[-1].place.at + RETURN_SECONDS * (last.outcome == "unresolved")
