"""The topics of a run's journal. Their names are stored, so never change one.

Those of gateways are in `gateway_calls.py`, beside their reader.
"""

from __future__ import annotations

from typing import TypeVar

from retinue.blackboard.access import READS
from retinue.blackboard.board import BLOBS, entries_of
from retinue.cost.preview import Verdict
from retinue.cost.reservations.guard import CHARGES
from retinue.journal import records
from retinue.protocol.chat import Answer
from retinue.protocol.events import ToolUsed
from retinue.protocol.messages import Message
from retinue.store.base import Record
from retinue.store.journal import Journal, Topic
from retinue.tools.observation import Observation
from retinue.util.hashing import digest

__all__ = ["BLOBS", "CHARGES", "READS", "entries_of"]  # declared by the layers that write them

T = TypeVar("T")

INDEX = Topic("runs", records.RunIndexEntry)
"""Lists the runs of a store, in a space of the same name."""

START = Topic("run", records.RunStarted)
UNDOING = Topic("run", records.UndoStarted)
OWNERS = Topic("owners", records.Owner)
ENDINGS = Topic("endings", records.RunEnded)
MESSAGES = Topic("messages", Message)
VERDICTS = Topic("verdicts", Verdict)
CHECKS = Topic("checks", records.CheckEnded)
TOOLS = Topic("tools", ToolUsed)
INTENTS = Topic("intents", records.SideEffect)
EFFECTS = Topic("effects", records.SideEffect)
PENDING = Topic("pending", records.Pending)
DECISIONS = Topic("decisions", records.Decision)
HOSTS = Topic("hosts", records.HostRecord)
PLANS = Topic("plans", records.Proposal)
CHOICES = Topic("choices", records.Choice)
RECALLS = Topic("recalls", records.Recalled)
WARNINGS = Topic("warnings", str)
FAN_OUTS = Topic("fan_outs", records.FanOutRecord)
FAILURES = Topic("failures", records.FailureList)
CUTS = Topic("cuts", records.Cut)
ANSWERED = Topic("answered", records.Answered, is_frequent=True)
INDEXED = Topic("indexed", tuple[str, tuple[str, ...], int])
"""The space and rows of the index of answers that point here, and how far that has read."""
REUSED = Topic("reused", records.Reused)
RETRIES = Topic("retries", records.RetryStarted)


def checkpoints(kind: type[T]) -> Topic[T]:
    """Whatever exists only to be replayed shares one topic. A record's id tells its type."""
    return Topic("steps", kind)


ANSWERS = checkpoints(Answer)
OBSERVATIONS = checkpoints(Observation)
MARKS = checkpoints(bool)
SCREENED = checkpoints(records.Screened)
CALL_EVENTS = checkpoints(records.CallEvent)


def warning(text: str) -> Record:
    """Named by its text, so that a thousand tasks that meet one outage report it once."""
    return WARNINGS.record(digest(text), text)


async def latest_retry(journal: Journal) -> int:
    """How often the run has been resumed with `retry_failed`."""
    retries = await journal.all(RETRIES, last=1)
    return retries[0].number if retries else 0
