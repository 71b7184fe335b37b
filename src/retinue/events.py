"""What `team.stream` yields, beside each `Message` and, last of all, the `Run`."""

from retinue.protocol.events import Charge, Event, FannedOut, Started, Token, ToolUsed

__all__ = ["Charge", "Event", "FannedOut", "Started", "Token", "ToolUsed"]
