"""The records in a run's journal. Their field names are stored, and so is a tuple's order."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from retinue.blackboard.values import Value
from retinue.cost.budget import Budget, Cost
from retinue.cost.preview import Preview, Verdict
from retinue.memory.scope import Scope
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause, Limit, Status
from retinue.store.base import Hold, Settlement
from retinue.tools.controls import DryRun

LEASES = "owners"
"""The space of every owner's lease."""
OWNER_LEASE = 15.0


@dataclass(frozen=True)
class RunStarted:
    id: str
    team: str
    at: float
    nonce: str
    task_digest: str
    fingerprint: Annotated[dict[str, str], Field(alias="outline")]
    """What a team must keep the same to resume this run."""
    shared: tuple[str, ...]
    caller: Any
    source: str | None
    """The team's file and name, if the command line started it."""
    preview: Preview
    scope: Scope = field(default_factory=Scope)
    has_memory: bool = False
    instructions: dict[str, str] = field(default_factory=dict)
    """A digest of each model role's."""
    dry_run: Annotated[DryRun | None, Field(alias="rehearsal")] = None
    traceparent: str | None = None
    """The caller's span, in the W3C's form."""
    definitions: dict[str, str] = field(default_factory=dict)
    """A digest of each model's settings, or of each function's code."""
    reuse: bool = False
    repeat: int = 0
    """An evaluation's repeats must be separate samples, so each reuses only its own answers."""


@dataclass(frozen=True)
class Owner:
    epoch: int
    nonce: str
    at: float
    budget: Budget | None
    losses: int = 0
    """`Store.losses` when the run was last started or resumed."""

    @classmethod
    def after(cls, epoch: int, budget: Budget | None, losses: int = 0) -> Owner:
        return cls(epoch + 1, secrets.token_hex(8), time.time(), budget, losses)

    @property
    def lease(self) -> Hold:
        """Claims nothing. While it is renewed, the owner is alive."""
        return Hold(f"{LEASES}/{self.nonce}", LEASES, (), OWNER_LEASE)

    @property
    def release(self) -> Settlement:
        return Settlement(self.lease.id, ())


@dataclass(frozen=True)
class Compensation:
    """What became of one side effect after its run failed."""

    role: str
    tool: str
    arguments: dict[str, Any]
    outcome: Literal["undone", "failed", "no undo", "unknown"]
    reason: str = ""


@dataclass(frozen=True)
class RunEnded:
    epoch: int
    at: float
    seconds: float
    """Time spent running under every owner so far, but for those that died."""
    status: Status
    cause: Cause | None = None
    reason: str | None = None
    output: ContextRef | None = None
    handover: ContextRef | None = None
    cost: Cost = Cost()
    compensations: tuple[Compensation, ...] = ()
    limit: Limit | None = None


@dataclass(frozen=True)
class RunIndexEntry:
    id: str
    team: str
    at: float
    space: str | None = None
    """Its user's, so that the user can be erased."""


@dataclass(frozen=True)
class RunState:
    start: RunStarted
    owner: Owner
    last_ending: RunEnded | None

    @property
    def ending(self) -> RunEnded | None:
        """None while the latest owner is at work, or if it died."""
        ending = self.last_ending
        return ending if ending and ending.epoch == self.owner.epoch else None


@dataclass(frozen=True)
class HostRecord:
    """Where a role ran."""

    role: str
    node: str
    """Ray's id of the node. Empty in-process."""
    pid: int


@dataclass(frozen=True)
class SideEffect:
    """Recorded as an intent before a tool with side effects runs, and as an effect after."""

    round: str
    role: str
    tool: str
    arguments: dict[str, Any]
    can_undo: bool
    result: Any = None

    @property
    def id(self) -> str:
        return f"{self.round}/{self.tool}"


@dataclass(frozen=True)
class CallEvent:
    """A function role made a call, was given its result, failed, or may have failed by a result."""

    kind: Literal["made", "ended", "failed", "doubted"]
    step: str = ""
    target: str = ""
    key: str = ""
    """A digest of the call's canonical arguments."""
    attempt: int = 0
    """Tells apart the times that the function's body has run."""
    delay: float = 0
    """Seconds since the function started or was last given a result."""
    runs_effects: bool = False
    """The call runs a team that has tools with side effects."""
    replaces: str = ""
    """The earlier call that a person let this one take the place of."""
    retries: int = 0
    """For a doubted result, how often the run had been resumed with `retry_failed`."""


@dataclass(frozen=True)
class Proposal:
    """The journal's record of a plan that a model wrote, or of a template that it picked."""

    role: str
    step: str
    valid: bool
    problem: str = ""


@dataclass(frozen=True)
class Choice:
    """What a role that learns took, among the options of one subject. It holds no content."""

    kind: str
    name: str
    option: str
    role: str
    step: str
    worked: bool | None = None
    """None if only the end of the run can tell. For an answer, whether it reached the floor."""
    confidence: float | None = None


ScreenAction = Literal["pass", "block", "ask"]


@dataclass(frozen=True)
class Screened:
    """What a role's checks made of one text."""

    id: str
    step: str
    """Where the role first met the text."""
    action: ScreenAction
    reason: str
    flags: tuple[str, ...]
    retry: int
    """How often the run had been resumed with `retry_failed`."""


LayerName = Literal["facts", "conversation", "knowledge", "relations"]


@dataclass(frozen=True)
class Recalled:
    """Whether one look into memory found anything. It holds no content."""

    role: str
    step: str
    layer: LayerName
    found: bool


@dataclass(frozen=True)
class Pending:
    """Something that a waiting run needs a person to approve, reject or answer."""

    id: str
    kind: Literal[
        "tool", "fan_out", "question", "unknown_outcome", "tool_failure", "redo", "screen"
    ]
    role: str
    text: str
    arguments: dict[str, Any] | None = None
    """The whole arguments of the tool call, if it is about one, or what a screen holds."""


@dataclass(frozen=True)
class Decision:
    id: str
    approved: bool
    text: str
    """The answer to a question, or the reason for a rejection."""
    at: float
    by: str = ""
    """Who decided, in words, if that is known."""


@dataclass(frozen=True)
class Handover:
    """What a person needs to take over a task that did not finish."""

    role: str
    step: str
    cause: Cause
    reason: str
    task: Any
    trajectory: tuple[str, ...]
    """What was tried, in order."""
    best_answer: Any = None


class Attachments(NamedTuple):
    """References that would not fit in a message, kept on the blackboard instead."""

    attached: Sequence[tuple[str, ContextRef]] = ()
    items: Sequence[tuple[str, ContextRef]] = ()
    """For a pack: each item's own step, and its task."""

    def encode(self) -> Value:
        return Value([[[label, ref.model_dump()] for label, ref in part] for part in self])

    @classmethod
    def decode(cls, value: Value) -> Attachments:
        return cls(*([(label, ContextRef(**ref)) for label, ref in part] for part in value.data))


@dataclass(frozen=True)
class UndoStarted:
    """Once this is journaled the run cannot go forward: its replay would assume undone effects."""

    cause: Cause
    reason: str
    handover: ContextRef | None


class RefPattern(NamedTuple):
    """A reference, without the part that names its item."""

    namespace: str
    key: str
    version: int
    path: tuple[int, ...]
    varies: Literal["key", "path", "nothing"]
    """Whether the item's result key goes before `key`, or its position after `path`."""


class RefRange(NamedTuple):
    start: int
    stop: int
    pattern: RefPattern


@dataclass(frozen=True)
class FanOutRecord:
    """Written when a fan-out starts, and again when it stops. The latest for a step counts."""

    step: str
    team: str
    member: str
    task: ContextRef
    retry: int = 0
    attached: tuple[tuple[str, ContextRef], ...] = ()
    result: ContextRef | None = None
    finished: tuple[RefRange, ...] = ()
    """If it has no result, where the outputs are of the items that finished."""


@dataclass(frozen=True)
class Failure:
    """An item or a subtask that did not finish."""

    key: Any
    """An item's key in a dict or position in a list, or a subtask's id."""
    role: str
    reason: str
    team: str
    """The fan-out, supervisor or other topology that it belongs to."""


@dataclass(frozen=True)
class FailureList:
    """What did not finish in one step. The latest for a step counts."""

    step: str
    team: str
    unit: Literal["item", "subtask"]
    total: int
    failures: tuple[tuple[Value, str, str], ...]
    """Each one's key, role and reason."""
    is_kept: bool
    """Whether the team went on without them."""
    retry: int = 0
    positions: tuple[int, ...] = ()


@dataclass(frozen=True)
class Cut:
    """How many characters a model had seen by its latest answer, and how many there were."""

    role: str
    step: str
    input: tuple[int, int]
    tool_results: tuple[int, int]


@dataclass(frozen=True)
class RetryStarted:
    """From here on, kept failures are redone, and so is what depends on them."""

    number: int
    written: dict[str, int]
    """How many entries each role's namespace had, to tell later whether its readers are stale."""
    at: float = 0


class PaidRequest(NamedTuple):
    key: str
    """A digest of the model, its settings and the whole prompt."""
    answer: str
    """The id of its answer in the journal."""
    nanos: int
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class RouteTaken:
    """How an item was answered, if not alone by its role's own model."""

    pack: int = 1
    model: str | None = None
    """A digest of the cheaper model and its settings."""
    check: str | None = None
    """A digest of how outputs were compared, if the route was certified."""
    agreement: float = 0
    confidence: float = 0
    items: int = 0
    """The size of the job that was certified."""


@dataclass(frozen=True)
class Answered:
    """The requests of a task that succeeded, so that a later run can reuse their answers."""

    step: str
    requests: tuple[PaidRequest, ...]
    result: ContextRef | None = None
    """The output that follows from the first request alone, with no tool called."""
    output_key: str = ""
    """A digest of the code that made that output of the answer."""
    route: RouteTaken | None = None
    place: int | None = None
    """The item's in its pack, whose answer its request names."""


@dataclass(frozen=True)
class Reused:
    """Answers that were taken from earlier runs, and what they had cost."""

    rows: tuple[str, ...]
    cost: Cost


@dataclass(frozen=True)
class CheckEnded:
    """A fan-out's verdict after its check, which replaces the one that it started with."""

    step: str
    verdict: Verdict
    disagreements: tuple[tuple[int, ContextRef, ContextRef, ContextRef], ...] = ()
    """Each one's position, its item, the reference's answer and the candidate's."""
