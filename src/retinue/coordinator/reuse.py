"""Answers from earlier runs, for `reuse=True`."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import Any, Protocol, cast

from retinue.blackboard.board import TASK, Board
from retinue.blackboard.pages import Parts
from retinue.blackboard.values import Codec, Value
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.cost.budget import Budget, Cost
from retinue.cost.money import to_usd
from retinue.journal.answer_index import AnswerIndex, Found
from retinue.journal.records import PaidRequest, Reused, RouteTaken
from retinue.journal.topics import ANSWERS, REUSED
from retinue.memory.scope import Scope
from retinue.protocol.chat import Answer
from retinue.protocol.errors import BoardError
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.history import HISTORY
from retinue.roles.prompting.packing import PackTask
from retinue.roles.prompting.prompts import Prompter
from retinue.roles.prompting.request_keys import item_keys, output_key, routed
from retinue.roles.role import BaseRole, Role
from retinue.roles.team import Team, takes_pages
from retinue.store.base import Record, Store
from retinue.store.journal import Journal
from retinue.util.hashing import digest

Allows = Callable[[RouteTaken], bool]

UNKNOWN = Value("(not known yet)", ["unknown"])
"""Stands for a part of a list in a look ahead. No earlier request can have held it."""


class _Run(Protocol):
    @property
    def scope(self) -> Scope: ...
    @property
    def caller(self) -> object: ...
    @property
    def reuse(self) -> bool: ...
    @property
    def repeat(self) -> int: ...


class _Topology(Protocol):
    async def _look_ahead(
        self, reuse: Reuse, tasks: Sequence[Value | None]
    ) -> list[Value | None]: ...


class Reuse:
    """Every run offers its answers. Only one that `is_on` takes those of others."""

    def __init__(
        self,
        index: AnswerIndex,
        resolved: ResolvedTeam,
        seeds: Mapping[str, Value | Parts],
        is_on: bool,
    ) -> None:
        self.index = index
        self.is_on = is_on
        self.has_reused = False
        self._resolved = resolved
        self._seeds = seeds
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._opened: set[tuple[str, str]] = set()
        """The packs, by run and answer, that items were taken from. None is then taken whole."""

    @classmethod
    def of(
        cls,
        store: Store,
        run_id: str,
        resolved: ResolvedTeam,
        seeds: Mapping[str, Value | Parts],
        run: _Run,
        budget: Budget | None,
    ) -> Reuse:
        """Users, callers and accounts each have answers of their own."""
        account = budget.account.name if budget and budget.account else None
        space = f"answers/{digest(run.scope.user, run.caller, account, run.repeat)}"
        return cls(AnswerIndex(store, space, run_id), resolved, seeds, run.reuse)

    async def answer(self, key: str, journal: Journal) -> Answer | None:
        (found,) = await self.index.take(
            [key], lambda each: (each.run_id, each.request.answer) not in self._opened
        )
        if found is None:
            return None
        answer = await Journal(journal.store, found.run_id).get(ANSWERS, found.request.answer)
        if answer:
            self.has_reused = True
            await journal.commit(reused_record([found], [found.request]))
        return answer

    def keys(self, team: Team, items: Sequence[Value]) -> list[str | None]:
        """None unless the item and the shared values are all that the role's answer rests on."""
        seeds = {name: each for name, each in self._seeds.items() if isinstance(each, Value)}
        if (
            not isinstance(team, Role)
            or team.tools
            or team.memory
            or team.screen  # its worker screens the item, and then reuses the request
            or (team.learn and team._judges_answers)  # its calibration may have changed since
            or set(team.reads) - seeds.keys()
        ):
            return [None] * len(items)
        context = [(name, seeds[name]) for name in (*team.reads, HISTORY) if name in seeds]
        return item_keys(team, self._resolved.targets[team.name][0], context, items)

    async def outputs(
        self, team: Team, items: Sequence[Value], allows: Allows = lambda _: False
    ) -> dict[int, tuple[Found, Value]]:
        """By position. An answer of the role's own comes before one by another route."""
        keys = {n: key for n, key in enumerate(self.keys(team, items)) if key}
        if not (keys and isinstance(team, Role)):
            return {}
        made_by = output_key(team)

        def accepts(found: Found) -> bool:
            task = found.task
            is_usable = (
                task.result and task.output_key == made_by and task.requests[0] == found.request
            )
            return bool(is_usable) and (task.route is None or allows(task.route))

        found: dict[int, Found] = {}
        for name in (str, routed):
            wanted = {n: name(key) for n, key in keys.items() if n not in found}
            taken = await self.index.take(list(wanted.values()), accepts)
            found |= {n: each for n, each in zip(wanted, taken, strict=True) if each}
        by_run: defaultdict[str, dict[int, Found]] = defaultdict(dict)
        for n, each in found.items():
            by_run[each.run_id][n] = each
            if each.task.place is not None:
                self._opened.add((each.run_id, each.request.answer))
        values: dict[int, Value] = {}
        for run_id, own in by_run.items():
            values |= await self._values(team, Journal(self.index.store, run_id), own)
        self.has_reused |= bool(values)
        return {n: (found[n], value) for n, value in values.items()}

    async def _values(
        self, role: Role[Any], journal: Journal, found: Mapping[int, Found]
    ) -> dict[int, Value]:
        """Answers are read again, since a validator may rest on data or helpers that changed."""
        # A checked route keeps its outputs, since they are what was checked.
        kept = {
            n: task.result
            for n, (_, _, task, _) in found.items()
            if task.result and task.route and task.place is None
        }
        values: dict[int, Value] = {}
        with suppress(BoardError):  # that run is being deleted
            stored = await Board(journal, Codec()).read_many(list(kept.values()))
            values.update(zip(kept, stored, strict=True))
        ids = {n: each.task.requests[-1].answer for n, each in found.items() if n not in kept}
        wanted = list(set(ids.values()))
        bodies = await journal.store.get(journal.space, [ANSWERS.id(id) for id in wanted])
        texts = {id: ANSWERS.parse(b).text for id, b in zip(wanted, bodies, strict=True) if b}
        profile, codec = self._resolved.targets[role.name][0].profile, Codec()
        format_for = cache(lambda kind: Prompter(role, kind, profile).format)
        read_pack = cache(lambda id, size: format_for(PackTask(size)).parse(texts[id]))

        def read_all() -> None:
            for n, id in ids.items():
                route, place = found[n].task.route, found[n].task.place
                with suppress(Exception):  # a worker then deals with the item, and says why
                    if route and place is not None:
                        values[n] = codec.encode(read_pack(id, route.pack)[place])
                    else:
                        values[n] = codec.encode(format_for(TaskKind()).parse(texts[id]))

        await asyncio.to_thread(read_all)
        return values

    async def forecast(self) -> dict[str, tuple[int, int]]:
        """By role: how many of its tasks have answers, and how many could be looked up."""
        ahead = Reuse(self.index.copy(), self._resolved, self._seeds, True)
        if isinstance(task := self._seeds[TASK], Value):
            await ahead.look_ahead(self._resolved.team, [task])
        else:  # only fan-outs make of a page what they would make of it within the whole
            fan_outs = list(takewhile(takes_pages, _stages(self._resolved.team)))
            async for _, page in task.pages():
                tasks: list[Value | None] = [page]
                for fan_out in fan_outs:
                    tasks = await ahead.look_ahead(fan_out, tasks)
        return {name: (n["reused"], n["tasks"]) for name, n in ahead._counts.items() if n["known"]}

    async def look_ahead(
        self, team: Team, tasks: Sequence[Value | None], allows: Allows = lambda _: False
    ) -> list[Value | None]:
        """For a preview: the outputs that are known without a model. None stands for unknown."""
        if not isinstance(team, BaseRole):
            return await cast(_Topology, team)._look_ahead(self, tasks)
        known = {n: task for n, task in enumerate(tasks) if task is not None}
        found = await self.outputs(team, list(known.values()), allows)
        can_tell = known and any(self.keys(team, [*known.values()][:1]))
        self._counts[team.name].update(tasks=len(tasks), reused=len(found), known=bool(can_tell))
        by_position = {n: found[at][1] for at, n in enumerate(known) if at in found}
        return [by_position.get(n) for n in range(len(tasks))]


def _stages(team: Team) -> list[Team]:
    return [each for stage in getattr(team, "stages", ()) for each in _stages(stage)] or [team]


def reused_record(found: Sequence[Found], requests: Iterable[PaidRequest]) -> Record:
    paid = list(requests)
    nanos, input_tokens, output_tokens = map(sum, zip(*(each[2:] for each in paid), strict=True))
    cost = Cost(to_usd(nanos), input_tokens, output_tokens, calls=len(paid))
    return REUSED.record(found[0].row, Reused(tuple(each.row for each in found), cost))
