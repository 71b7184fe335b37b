"""A person's request for another answer. It is a complaint, and the start of a new run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from retinue.blackboard.board import TASK
from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runtime import Runtime, choose_runtime, driver_of
from retinue.cost.budget import Budget, updated_budget
from retinue.journal.records import RunState
from retinue.journal.topics import INTENTS
from retinue.memory.conversation import turns_asking_again
from retinue.monitoring.feedback import give_feedback, require_text
from retinue.protocol.errors import ConfigError
from retinue.protocol.status import Status
from retinue.roles.prompting.history import HISTORY
from retinue.roles.team import Team
from retinue.util.checks import require_type
from retinue.util.hashing import digest

T = TypeVar("T")

MAX_BYTES = 256 * 1024
"""Of the task, and of the old answer, which every model in the new run is shown."""


@dataclass(frozen=True)
class Again:
    """All that the new run is given. Making one stores nothing."""

    earlier: RunState
    comment: str
    task: Any
    shared: dict[str, Any]
    history: list[dict[str, str]]

    @classmethod
    def of(cls, run: Run[Any], comment: str) -> Again:
        require_text("A comment", comment)
        if not comment.strip():
            raise ConfigError("Say in a comment what was wrong with the answer.")
        reader = reader_of(run)
        if run.status is not Status.COMPLETED or reader.start.dry_run:
            why = "was a trial" if reader.start.dry_run else f"is {run.status}, with no answer"
            raise ConfigError(f"Run {run.id} {why}, so it cannot be asked again.")
        if effects := reader.all(INTENTS):
            raise ConfigError(
                f"Run {run.id} called {effects[0].tool}, which has a side effect that asking again "
                "could repeat. Give feedback, and send a new task that says what is still needed."
            )
        entry = next(each for each in run.board.writes if each.namespace == TASK)
        is_small = entry.size <= MAX_BYTES and not reader.paged_output
        if not is_small or len(reader.output.text.encode()) > MAX_BYTES:
            raise ConfigError(
                f"The task or the output of run {run.id} is over {MAX_BYTES // 1024} KB, which is "
                "too much to ask again."
            )
        shared = {name: run.board.read(name) for name in reader.start.shared}
        (task,) = reader.values([entry.ref])
        history = [
            *shared.pop(HISTORY, ()),
            *turns_asking_again(task.text, reader.output.text, comment),
        ]
        return cls(reader.state, comment, run.board.read(TASK), shared, history)

    def complain(self, runtime: Runtime) -> None:
        key = digest("again", self.comment)
        give_feedback(runtime, self.earlier.start.id, 0, comment=self.comment, key=key)

    def budget(self, given: Budget | None) -> Budget | None:
        require_type("budget", given, Budget | None)
        return updated_budget(self.earlier.owner.budget, given)

    def options(self, team: Team) -> dict[str, Any]:
        """For `Driver.start`, apart from the budget."""
        start = self.earlier.start
        if team.name != start.team:
            raise ConfigError(f"Run {start.id} was made by {start.team}, not by {team.name}.")
        given = {"team": team, "task": self.task, "shared": self.shared, "history": self.history}
        return given | {"caller": start.caller, **vars(start.scope)}


def ask_again(
    team: Team[T], run_id: str, comment: str, budget: Budget | None, runtime: Runtime | None
) -> Run[T]:
    runtime = choose_runtime(runtime)
    again = Again.of(runtime.load(run_id), comment)
    options, budget = again.options(team), again.budget(budget)
    again.complain(runtime)  # first, so that the new run has learned from it
    run: Run[T] = driver_of(runtime).start(**options, budget=budget).wait()
    return run
