"""One turn: a run, with the intake and the shadow of its request, and what came of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from retinue.coordinator.requests import EVENTS, intake_id, owner_id, shadow_id
from retinue.cost.budget import total_cost
from retinue.cost.money import to_nanos
from retinue.journal.feedback import Feedback, read_feedback
from retinue.journal.records import RunStarted
from retinue.learning.evidence import tenant_of
from retinue.monitoring.run_metrics import DISMISSED, RESOLVED, RunMetrics, kind_of
from retinue.protocol.status import Cause, Status
from retinue.store.base import Store
from retinue.store.journal import Journal, Topic
from retinue.util.hashing import digest

Outcome: TypeAlias = Literal["resolved", "unresolved", "unknown"]


@dataclass(frozen=True)
class Acceptance:
    """What the funnel needs of the service's `Accepted`."""

    tenant: str
    user: str | None
    at: float
    conversation: str | None


@dataclass(frozen=True)
class _Closure:
    status: str


@dataclass(frozen=True)
class _Accepted:
    fact: Acceptance


@dataclass(frozen=True)
class _Closed:
    fact: _Closure


@dataclass(frozen=True)
class Place:
    """Where a turn belongs. It holds digests, and no id that a user gave."""

    at: float
    space: str
    """That of its user's memory."""
    user: str | None
    conversation: str
    is_alone: bool
    """It has no conversation id, so it is a conversation of one turn."""


@dataclass(frozen=True)
class Turn:
    """The counters store these, so its field names stay."""

    key: str
    team: str
    place: Place
    epoch: int
    """Of its own run, or 0 if it has none."""
    tokens: int
    nanos: int
    outcome: Outcome
    cause: str
    """Why it is unresolved."""
    needs_person: bool | None
    """None if it was cancelled or waits for the user, and no person was asked."""
    is_judged: bool
    """By feedback, a final state or an intake, and not only by a failure."""
    unpriced: tuple[str, ...] = ()
    unconfirmed: int = 0


class Notes(NamedTuple):
    """What is stored about a turn apart from its runs."""

    accepted: Acceptance | None
    closed: str | None
    feedback: Sequence[Feedback]


class _Verdict(NamedTuple):
    outcome: Outcome
    cause: str = ""
    needs_person: bool | None = None


async def request_of(store: Store, run_id: str) -> tuple[str, Acceptance | None]:
    """The id of the turn that a run is part of, and its request if a service accepted it."""
    topic, owner = Topic(EVENTS, _Accepted), owner_id(run_id)
    for id in [run_id] if owner is None else [owner, run_id]:
        if stored := await Journal(store, id).get(topic, "accepted/"):
            return id, stored.fact
    return run_id, None


async def read_notes(
    store: Store, run_id: str, given: Mapping[str, Sequence[Feedback]] | None = None
) -> tuple[str, Notes]:
    """`given` has the feedback that has been read already, by run."""
    id, accepted = await request_of(store, run_id)
    feedback = given[id] if given and id in given else await read_feedback(store, id)
    closed = await Journal(store, id).get(Topic(EVENTS, _Closed), "closed/") if accepted else None
    return id, Notes(accepted, closed.fact.status if closed else None, feedback)


def runs_in(id: str, notes: Notes) -> list[str]:
    return [id, intake_id(id), shadow_id(id)] if notes.accepted else [id]


def place_of_run(start: RunStarted) -> Place:
    scope, tenant = start.scope, tenant_of(start.caller)
    return _place(start.id, start.at, scope.space, tenant, scope.user, scope.conversation)


def place_of_request(id: str, accepted: Acceptance, space: str) -> Place:
    """A run's own scope lacks the conversation unless its team remembers it.

    It also names the tenant as the user of a client that has none, which is no one person.
    """
    return _place(id, accepted.at, space, accepted.tenant, accepted.user, accepted.conversation)


def turn_of(id: str, notes: Notes, runs: Mapping[str, RunMetrics]) -> Turn | None:
    """None for a trial, and while it is queued or running. `runs` has those that have ended."""
    parts = [runs[each] for each in runs_in(id, notes) if each in runs]
    main, intake = runs.get(id), runs.get(intake_id(id)) if notes.accepted else None
    if (own := main or intake) is None or own.is_dry_run:
        return None
    if main and (main.is_decided or not notes.closed):
        verdict = _of_an_ending(main)
    elif notes.closed == "failed" and own.cause in (Cause.BLOCKED, Cause.REJECTED):
        verdict = _of_an_ending(own)  # the intake's screen stopped it
    elif notes.closed not in (None, Status.CANCELLED):
        verdict = _Verdict("unresolved", notes.closed or "", needs_person=True)
    elif notes.closed or own.status is Status.WAITING:
        verdict = _Verdict("unknown")
    else:
        return None
    was_judged = bool(notes.feedback or own.final_state or notes.closed == "handed_over")
    if main:
        verdict = _after_feedback(verdict, main, notes.feedback)
    cost = total_cost(each.cost for each in parts)
    start, accepted = own.start, notes.accepted
    place = place_of_request(id, accepted, start.scope.space) if accepted else place_of_run(start)
    return Turn(
        digest(id, place.at),  # an id is free again once its run is deleted
        own.team,
        place,
        main.epoch if main else 0,
        cost.tokens,
        to_nanos(cost.usd),
        verdict.outcome,
        verdict.cause,
        any(each.asked_approval for each in parts) or verdict.needs_person,
        was_judged,
        tuple(sorted({model for each in parts for model in each.unpriced})),
        cost.unconfirmed,
    )


def is_funnel_used(turns: Iterable[Turn]) -> bool:
    return any(turn.is_judged or not turn.place.is_alone for turn in turns)


def _place(
    id: str, at: float, space: str, tenant: str, user: str | None, conversation: str | None
) -> Place:
    who = digest(tenant, space)
    key = digest(id, at) if conversation is None else digest(who, conversation)
    return Place(at, space, None if user is None else who, key, conversation is None)


def _of_an_ending(run: RunMetrics) -> _Verdict:
    """A run that ends with no answer leaves a handover, so a crash cannot pass for being kept."""
    if not run.is_decided:
        return _Verdict("unknown")
    if run.status is Status.COMPLETED:
        return _Verdict("unknown", needs_person=False)
    if run.final_state is None:
        return _Verdict("unresolved", (run.cause or Cause.ERROR).value, needs_person=True)
    kind = kind_of(run.final_state)
    if kind == RESOLVED:
        return _Verdict("resolved", needs_person=False)
    return _Verdict("unresolved", f"state:{run.final_state}", needs_person=kind != DISMISSED)


def _after_feedback(verdict: _Verdict, run: RunMetrics, feedback: Sequence[Feedback]) -> _Verdict:
    """Praise for one part, such as a tool, does not say that the user got what they came for."""
    if not (given := [each for each in feedback if each.is_complaint or each.about is None]):
        return verdict
    last = given[-1]
    if verdict.outcome != "unknown" and run.epoch > 1 and last.at < run.at:  # it was resumed since
        return verdict
    if not last.is_complaint:
        return verdict._replace(outcome="resolved", cause="")
    about = f":{last.about}" if last.about and not last.inferred else ""
    return verdict._replace(outcome="unresolved", cause=verdict.cause or f"complaint{about}")
