"""Runs every case on every team, within one budget."""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runtime import Runtime, choose_runtime
from retinue.coordinator.stream import Handle
from retinue.cost.budget import Budget
from retinue.cost.reservations.guard import SharedBudget
from retinue.evaluation import judge as judging
from retinue.evaluation.cases.assertions import MISSING, check
from retinue.evaluation.cases.case import Case
from retinue.evaluation.cases.files import read_cases
from retinue.evaluation.labels import label_trials
from retinue.evaluation.results import Evaluation, Trial
from retinue.evaluation.suite import Candidate, Suite
from retinue.evaluation.trajectory import Trajectory
from retinue.journal.task_records import read_tasks
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError, StoreError
from retinue.protocol.events import Event, Started, Token
from retinue.protocol.status import Cause, Status
from retinue.roles.team import Team
from retinue.tools.controls import DryRun
from retinue.util.checks import require_count

DEFAULT_CONCURRENCY = 4
CANCELLED = "The evaluation was cancelled."

_STOPS_THE_EVALUATION = (Cause.BUDGET, Cause.DEADLINE, Cause.OVERRUN, Cause.CANCELLED, Cause.STORE)


def evaluate(
    team: Team,
    cases: str | os.PathLike[str] | Iterable[Case],
    *,
    against: Team | Iterable[Team] = (),
    judge: Model | str | None = None,
    budget: Budget | None = None,
    repeat: int = 1,
    concurrency: int = DEFAULT_CONCURRENCY,
    allow_effects: bool = False,
    reuse: bool = False,
    runtime: Runtime | None = None,
) -> Evaluation:
    """Runs a team on a set of cases, and says what passed and what it cost.

    Args:
        team: The team under test.
        cases: `Case` objects, or the path of a file of them.
        against: Other teams to run on the same cases, for comparison.
        judge: The model that rules on the cases which have a `judge`.
        budget: One budget for every team and the judge together. The default is $1.
        repeat: How many times each case is run.
        concurrency: How many runs go on at once.
        allow_effects: Runs tools that have side effects, writes facts to memory, and lets a run
            wait for a person. Otherwise these are skipped.
        reuse: Takes answers from earlier runs wherever the request is the same.
        runtime: Where the runs happen and are stored.
    """
    teams = [team, *(against if isinstance(against, Iterable) else [against])]
    seen: Counter[str] = Counter()
    candidates = []
    for each in teams:
        if not isinstance(each, Team):
            raise ConfigError(f"Only a role or a team can be evaluated, not {each!r:.80}.")
        seen[each.name] += 1
        label = each.name if seen[each.name] == 1 else f"{each.name} ({seen[each.name]})"
        candidates.append(Candidate(label, each))
    listed = read_cases(cases) if isinstance(cases, str | os.PathLike) else list(cases)
    suite = Suite(choose_runtime(runtime), candidates, listed, judge, repeat, reuse)
    return Evaluator(suite, budget, concurrency, allow_effects).run()


class Evaluator:
    def __init__(
        self, suite: Suite, budget: Budget | None, concurrency: int, allow_effects: bool
    ) -> None:
        require_count("concurrency", concurrency)
        if not isinstance(budget, Budget | None):
            raise ConfigError(f"budget= takes a Budget, such as Budget(usd=0.50), not {budget!r}.")
        budget = budget or suite.default_budget
        self.forecast = suite.forecast(budget)
        self._suite = suite
        self._budget = SharedBudget(**vars(budget), ledger=f"evaluation/{secrets.token_hex(8)}")
        self._concurrency = concurrency
        self._blocks_effects = not allow_effects
        self._stopped = self.forecast.refusal
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._running: set[Handle[Any]] = set()
        # Case by case, so that a budget that runs out leaves the teams with the same ones done.
        self._trials = [
            Trial(candidate.label, case, "undecided", ("It was not run.",))
            for _ in range(suite.repeat)
            for case in suite.cases
            for candidate in suite.candidates
        ]

    @property
    def evaluation(self) -> Evaluation:
        """All that is known so far, which after an interruption is all that was paid for."""
        return Evaluation(tuple(self._trials), self.forecast, self._stopped)

    def run(self, on_trial: Callable[[Trial], None] = lambda _: None) -> Evaluation:
        if self._stopped:
            return self.evaluation
        for resolved in self._suite.resolved_teams.values():
            resolved.keys()
        candidates = {candidate.label: candidate for candidate in self._suite.candidates}

        def attempt(position: int) -> None:
            planned = self._trials[position]
            repeat = position * self._suite.repeat // len(self._trials)
            if trial := self._try(candidates[planned.team], planned.case, repeat):
                self._trials[position] = trial
                on_trial(trial)

        self._began = time.monotonic()
        try:
            with ThreadPoolExecutor(self._concurrency, "retinue-eval") as threads:
                try:
                    list(threads.map(attempt, range(len(self._trials))))
                except BaseException:
                    self._cancel()
                    raise
        finally:
            with suppress(StoreError):
                self._suite.driver.with_store(lambda store: store.drop(self._budget.ledger))
        # Afterwards, so that every case was run under the same calibration.
        # In a comparison, a team that is only being tried would label the roles of the one in use.
        learns = any(r.learn for t in self._suite.resolved_teams.values() for r in t.roles.values())
        if learns and len(candidates) == 1:
            self._suite.driver.with_store(label_trials, self._trials)
        return self.evaluation

    def _cancel(self) -> None:
        with self._lock:
            self._stopped = CANCELLED
            for handle in self._running:
                handle.cancel()

    def _try(self, candidate: Candidate, case: Case, repeat: int) -> Trial | None:
        if self._stopped:
            return None
        timer = _FirstTokenTimer()
        run = self._run(
            candidate.team,
            case.task,
            timer,
            shared=case.shared,
            caller=case.caller,
            user=case.user,
            source=candidate.source,
            repeat=repeat,
            dry_run=DryRun(dict(case.faults), self._blocks_effects),
        )
        if run is None:
            return None
        trial = Trial(candidate.label, case, "undecided", run=run, first_token=timer.first_token)
        if run.cause in _STOPS_THE_EVALUATION:
            return replace(trial, problems=(f"It was cut short: {run.reason}",))
        trial = _graded(trial, run)
        return (
            self._judged(trial, run, repeat) if case.judge and trial.outcome == "passed" else trial
        )

    def _judged(self, trial: Trial, run: Run[Any], repeat: int) -> Trial:
        assert self._suite.judge
        brief = judging.brief(trial.case.judge, trial.case.task, reader_of(run).output.data)
        judge_run = self._run(self._suite.judge, brief, None, dry_run=DryRun(), repeat=repeat)
        if judge_run is not None:
            trial = replace(trial, judge_cost=judge_run.cost)
        if judge_run is None or judge_run.status is not Status.COMPLETED:
            problem = (
                f"The judge gave no ruling: {judge_run.reason if judge_run else self._stopped}"
            )
            return replace(trial, outcome="undecided", problems=(problem,))
        ruling: judging.Ruling = judge_run.output
        if ruling.passed:
            return replace(trial, reasons=ruling.reasons)
        problem = f"The judge failed it: {ruling.reasons}"
        return replace(trial, outcome="failed", problems=(problem,), reasons=ruling.reasons)

    def _run(
        self, team: Team, task: Any, listener: _FirstTokenTimer | None, **options: Any
    ) -> Run[Any] | None:
        """None if the evaluation ended before the run could start."""
        budget = self._suite.budget_of(team, self._budget)
        if budget.seconds is not None:
            if (left := budget.seconds - (time.monotonic() - self._began)) <= 0:
                self._stopped = self._stopped or _stop_reason(Cause.DEADLINE, None)
                return None
            budget = replace(budget, seconds=left)
        with self._lock:
            if self._stopped == CANCELLED:
                return None
            options["reuse"] = self._suite.reuse
            handle = self._suite.driver.start(team, task, listener, budget=budget, **options)
            self._running.add(handle)
        try:
            run = handle.future.result()
        except ConfigError:
            if self._stopped == CANCELLED:
                return None
            self._cancel()
            raise
        finally:
            with self._lock:
                self._running.discard(handle)
        if run.cause in _STOPS_THE_EVALUATION:
            self._stopped = self._stopped or _stop_reason(run.cause, run.reason)
        return run


class _FirstTokenTimer:
    """Listening makes the run stream its answers, without which there is no first token."""

    def __init__(self) -> None:
        self._started = 0.0
        self.first_token: float | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._started = time.monotonic()
        elif isinstance(event, Token) and self.first_token is None:
            self.first_token = time.monotonic() - self._started


def _graded(trial: Trial, run: Run[Any]) -> Trial:
    case, tasks = trial.case, read_tasks(reader_of(run))
    is_completed = run.status is Status.COMPLETED
    output = reader_of(run).output.data if is_completed else MISSING
    checks = [] if case.expect is None else list(check(case.expect, output))
    wrong = [f"{each.path} {each.problem}" for each in checks if each.problem]
    problems = [*wrong] if is_completed else []
    if run.status is not case.status:
        ending = f"It ended as {run.status}, not {case.status}. {run.reason or ''}"
        problems.insert(0, ending.strip())
    called = {call.tool for task in tasks for call in task.calls}
    problems += [f"It should call {t}, but did not." for t in case.calls if t not in called]
    problems += [f"It should never call {t}, but did." for t in case.never_calls if t in called]
    # A team may go on without a task that the budget refused, and is not to blame for the result.
    if problems and any(task.cause is Cause.BUDGET for task in tasks):
        return replace(trial, problems=("The budget refused a part of it.", *problems))
    return replace(
        trial,
        outcome="failed" if problems else "passed",
        problems=tuple(problems),
        accuracy=1 - len(wrong) / len(checks) if checks else None,
        trajectory=Trajectory.of(tasks, run.cause),
    )


def _stop_reason(cause: Cause | None, reason: str | None) -> str:
    if cause is Cause.DEADLINE:
        return "The evaluation ran out of time."
    return f"The evaluation {'ran out of budget' if cause is Cause.BUDGET else 'stopped'}: {reason}"
