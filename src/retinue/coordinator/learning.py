"""Turns the choices in a run's journal, and how the run fared, into evidence for later runs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median_low
from typing import NamedTuple, cast

from retinue.journal.feedback import read_feedback
from retinue.journal.losses import read_failures
from retinue.journal.records import Choice, RunState
from retinue.journal.topics import CHOICES
from retinue.learning.evidence import Evidence, Kind, Subject, Trial, tenant_of
from retinue.learning.ranking import Tally
from retinue.learning.routes import complaints_in
from retinue.protocol.status import Cause, Status
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.util.hashing import digest

PLAN = "plan"
FAULTS_OF_THE_WORK = frozenset(
    {
        *(Cause.STEPS, Cause.TIME, Cause.STALL, Cause.REPEATED_FAILURE, Cause.REPEATED_CALL),
        *(Cause.LOW_CONFIDENCE, Cause.REFLECTION, Cause.CUT_OFF, Cause.INVALID_OUTPUT),
        *(Cause.TOOL, Cause.ERROR),
    }
)
"""A budget, an outage or a person's decision says nothing of the choices that a run made."""


class Score(NamedTuple):
    value: float
    about: str | None = None
    """The part that whoever gave it named."""

    def bears_on(self, choice: Choice) -> bool:
        parts = [None, f"role:{choice.role}"]
        if choice.kind == "tool":
            parts.append(f"tool:{choice.name}")
        elif choice.kind in ("template", "plan", "cached_plan"):
            parts.append(PLAN)
        return self.about in parts


async def _scores_of(store: Store, run_id: str) -> list[Score]:
    """A guess at the cause must not spare the other parts, which share in all praise."""
    given = await read_feedback(store, run_id)
    return [Score(each.score, None if each.inferred else each.about) for each in given]


async def learn_from(store: Store, state: RunState) -> None:
    """Safe to repeat: what a run taught before is replaced."""
    start = state.start
    if start.dry_run or not state.ending:
        return
    scores = await _scores_of(store, start.id)
    uses: defaultdict[Subject, defaultdict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    has_answers = False
    async for page in Journal(store, start.id).pages(CHOICES):
        for choice in page:
            given = [each.value for each in scores if each.bears_on(choice)]
            if choice.kind == "cached_plan":
                if min(given, default=1) < 0.5:
                    await store.remove(start.scope.space, choice.name, [choice.option])
            elif choice.kind == "confidence":
                has_answers = True
            else:
                outcome = _outcome(choice, state, given)
                if outcome is not None:
                    options = uses[_subject(choice)]
                    options[choice.option] = options[choice.option].plus(outcome, 1 - outcome)
    evidence, run = Evidence(store, tenant_of(start.caller)), digest(start.nonce)
    for subject, options in uses.items():
        trials = [Trial(run, name, each.share, at=start.at) for name, each in options.items()]
        if subject.kind == "route" and complaints_in(trials):
            # It bears on the next checks, however many runs have passed since this one.
            trials = [replace(each, at=time.time()) for each in trials]
        await evidence.add(subject, trials)
    if has_answers:
        await label_answers(store, state, scores, run)


async def label_answers(store: Store, state: RunState, scores: Sequence[Score], key: str) -> None:
    """A score labels a role's confidence only if the role had one task in the run."""
    if not (scores and state.ending):
        return
    last: dict[str, Choice] = {}
    had_several: set[str] = set()
    journal = Journal(store, state.start.id)
    async for page in journal.pages(CHOICES):
        for choice in (each for each in page if each.kind == "confidence"):
            if last.get(choice.role, choice).step != choice.step:
                had_several.add(choice.role)
            last[choice.role] = choice
    evidence = Evidence(store, tenant_of(state.start.caller))
    failures = await read_failures(journal, state) if last else []
    for role in last.keys() - had_several:
        choice = last[role]
        # If it was held back, or other work is missing, the score must name the role.
        was_given = choice.worked and state.ending.status is Status.COMPLETED and not failures
        given = [s.value for s in scores if s.bears_on(choice) and (was_given or s.about)]
        if given:
            label = Trial(key, choice.option, median_low(given), choice.confidence, state.start.at)
            await evidence.add(_subject(choice), [label])


def _outcome(choice: Choice, state: RunState, scores: Sequence[float]) -> float | None:
    """Praise cannot make up for a failure, and a complaint outweighs a run that merely finished."""
    assert state.ending
    if choice.worked is False:
        return 0
    if state.ending.status is Status.COMPLETED or choice.worked:
        return fmean(scores or [1])
    return 0 if choice.kind == "passage" and state.ending.cause in FAULTS_OF_THE_WORK else None


def _subject(choice: Choice) -> Subject:
    return Subject(cast(Kind, choice.kind), choice.name)
