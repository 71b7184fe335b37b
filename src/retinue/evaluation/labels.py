"""An evaluation's results, as labels for the confidence of roles that learn."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_core import to_jsonable_python

from retinue.coordinator.learning import Score, label_answers
from retinue.coordinator.run import reader_of
from retinue.evaluation.cases.assertions import check
from retinue.evaluation.results import Trial
from retinue.protocol.status import Cause, Status
from retinue.store.base import Store
from retinue.util.hashing import digest


async def label_trials(store: Store, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if trial.run and (score := _score_of(trial)):
            state = reader_of(trial.run).state
            # A case that is evaluated again replaces its label, and does not count twice.
            await label_answers(store, state, [score], digest(state.start.task_digest))


def _score_of(trial: Trial) -> Score | None:
    """Whether the answer was right, if the case says so."""
    case, run = trial.case, trial.run
    if run is None or case.faults or trial.outcome == "undecided":
        return None
    if run.status is Status.COMPLETED:
        if trial.accuracy is not None and trial.accuracy < 1:
            return Score(0)
        if case.judge:  # with no reasons, it failed on its calls before the judge saw it
            return Score(trial.outcome == "passed") if trial.reasons else None
        return None if trial.accuracy is None else Score(1)
    held_back = run.handover if run.cause is Cause.LOW_CONFIDENCE else None
    if held_back and held_back.role == run.team and case.expect is not None and not case.judge:
        checks = check(case.expect, to_jsonable_python(held_back.best_answer, fallback=str))
        return Score(not any(each.problem for each in checks), f"role:{run.team}")
    return None
