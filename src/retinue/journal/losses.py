"""What a run left out, cut or kept as failed, as failures and as warnings."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import islice

from retinue.blackboard.board import Board
from retinue.blackboard.values import Codec, Value
from retinue.journal.records import Cut, FailureList, RunState
from retinue.journal.topics import CUTS, FAILURES, WARNINGS, latest_retry
from retinue.journal.transcript.items import Items, Place
from retinue.protocol.errors import clip
from retinue.protocol.status import Status
from retinue.store.journal import Journal
from retinue.util.text import counted

_KEYS_NAMED = 5


async def read_losses(journal: Journal, state: RunState) -> tuple[list[FailureList], list[str]]:
    written, lists, cuts = await asyncio.gather(
        journal.all(WARNINGS), read_failures(journal, state), journal.all(CUTS)
    )
    kept = [each async for each in _of_failures(Board(journal, Codec()), lists)]
    return lists, [*kept, *_of_cuts(cuts), *written]


async def read_failures(journal: Journal, state: RunState) -> list[FailureList]:
    lists = list({each.step: each for each in await journal.all(FAILURES)}.values())
    # A retry that completed has been through every step that still counts.
    is_completed = state.ending and state.ending.status is Status.COMPLETED
    if lists and is_completed and (retry := await latest_retry(journal)):
        lists = [each for each in lists if each.retry == retry]
    return [each for each in lists if each.failures]


async def outer_keys(board: Board, lists: Iterable[FailureList]) -> dict[str, list[Value]]:
    """By each list's step: the keys of the items that it lies in, outermost first."""
    items = await Items.load(board)
    return {
        each.step: await items.stored_keys(items.around(each.step, each.retry)) for each in lists
    }


async def spoiled_items(board: Board, lists: Iterable[FailureList], count: int) -> set[int]:
    """Which of a task's `count` items had any failure. One that is traced to none spoils all."""
    items, spoiled = await Items.load(board), set[int]()
    for each in lists:
        own = [Place(each.step, each.retry, n) for n in each.positions]
        places = items.around(each.step, each.retry)[:1] or own
        if not places or not items.is_in_the_task(places[0]):
            return set(range(count))
        spoiled.update(place.position for place in places)
    return spoiled


def failure_names(
    lists: Iterable[FailureList], outer: Mapping[str, list[Value]], show: Callable[[str], str]
) -> Iterator[str]:
    """As in "item 2 in item 0". `show` masks or shortens each key."""
    for each in lists:
        where = "".join(f" in item {show(key.text)}" for key in outer.get(each.step, [])[::-1])
        for key, role, _ in each.failures:
            yield (role if key.data is None else f"{each.unit} {show(key.text)}") + where


async def _of_failures(board: Board, lists: Iterable[FailureList]) -> AsyncIterator[str]:
    by_team: defaultdict[str, list[FailureList]] = defaultdict(list)
    for each in lists:
        if each.is_kept:
            by_team[each.team].append(each)
    for team, group in by_team.items():
        failures = [failure for each in group for failure in each.failures]
        outer = await outer_keys(board, group[:_KEYS_NAMED])
        keys = [*islice(failure_names(group, outer, lambda key: clip(key, 40)), _KEYS_NAMED)]
        if not any(outer.values()):  # the sentence says what they are the keys of
            keys = [name.removeprefix(f"{group[0].unit} ") for name in keys]
        keys += [f"and {len(failures) - len(keys):,} more"] * (len(failures) > len(keys))
        how_many = counted(len(failures), group[0].unit)
        if len(group) == 1:
            how_many = f"{len(failures):,} of {counted(group[0].total, group[0].unit)}"
        yield (
            f"{team} went on without {how_many}, which did not finish ({', '.join(keys)}). "
            f"The first reason: {failures[0][2]}"
        )


def _of_cuts(cuts: Iterable[Cut]) -> Iterator[str]:
    by_role: defaultdict[str, list[Cut]] = defaultdict(list)
    for each in {cut.step: cut for cut in cuts}.values():
        by_role[each.role].append(each)
    for role, group in by_role.items():
        if share := _share([each.input for each in group], "its input"):
            yield f"{role} {share}, because it does not fit the context window. {advice(role)}"
        if share := _share([each.tool_results for each in group], "its tools' results"):
            yield (
                f"{role} {share}, and did not read on. "
                "Raise Limits(tool_result_bytes=), or have the tools return less."
            )


def advice(role: str) -> str:
    return f"Use a model with a larger window or, to merge a list in stages, Reduce({role})."


def _share(tasks: list[tuple[int, int]], what: str) -> str | None:
    if not (cut := [(seen, total) for seen, total in tasks if seen < total]):
        return None
    seen, total = map(sum, zip(*cut, strict=True))
    where = f" in {len(cut):,} tasks" if len(cut) > 1 else ""
    return f"saw {seen * 100 // total}% of {what}{where} ({seen:,} of {total:,} characters)"
