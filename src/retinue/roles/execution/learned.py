"""A task's use of what has been learned. Each use is journaled first, so a resume repeats it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from retinue.journal import step_ids
from retinue.journal.records import Choice
from retinue.journal.topics import CHOICES
from retinue.learning.evidence import Evidence, Subject, Trial, tenant_of
from retinue.learning.ranking import Ranking, tallies
from retinue.memory.knowledge import Passage
from retinue.util.hashing import digest

if TYPE_CHECKING:
    from retinue.roles.execution.task import RunConfig, Task
    from retinue.store.base import Store

T = TypeVar("T")


class RunEvidence:
    """The evidence as one worker first read it in a run, so a fan-out's items share the work."""

    def __init__(self, store: Store, config: RunConfig) -> None:
        self._evidence = Evidence(store, tenant_of(config.caller))
        self._is_dry_run = config.dry_run is not None
        self._fitted: dict[Subject, object] = {}
        self._explores: bool | None = None

    async def fitted(self, subject: Subject, fit: Callable[[list[Trial]], T]) -> T:
        if subject not in self._fitted:
            self._fitted[subject] = fit(await self._evidence.trials(subject))
        return self._fitted[subject]  # type: ignore[return-value]

    async def ranking(self, subject: Subject) -> Ranking:
        """Exploring is of no use where its outcome would not be kept."""
        if self._explores is None:
            self._explores = not (self._is_dry_run or await self._evidence.is_frozen())
        return Ranking(await self.fitted(subject, tallies), self._explores)


async def ranked(
    task: Task, id: str, subject: Subject, options: Sequence[str], favourite: str | None = None
) -> list[str]:
    """Options that could stand in for each other, best first."""

    async def rank() -> list[str]:
        ranking = await task.session.evidence.ranking(subject)
        return [options[n] for n in ranking.of_equals(options, favourite)]

    order = await task.once(step_ids.within(id, "ranking"), list[str], rank)
    # The options may have changed before a resume.
    return [each for each in dict.fromkeys([*order, *options]) if each in options]


async def best_passages(task: Task, candidates: Sequence[Passage]) -> list[Passage]:
    """Its caller journals them, as it does any search's."""
    knowledge = task.role.memory and task.role.memory.knowledge
    assert knowledge
    subject = Subject("passage", knowledge.name)
    options = [digest(each.source, each.text) for each in candidates]
    best = (await task.session.evidence.ranking(subject)).of_passages(options)[: knowledge.results]
    for position in best:
        note_choice(task, task.step, subject, options[position])
    return [candidates[position] for position in best]


def note_choice(
    task: Task,
    id: str,
    subject: Subject,
    option: str,
    worked: bool | None = None,
    confidence: float | None = None,
) -> None:
    choice = Choice(*subject, option, task.name, task.origin, worked, confidence)
    task.journal.note(CHOICES.record(digest(id, subject, option), choice))
