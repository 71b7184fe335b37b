"""Keeps the funnel's Prometheus counters.

An outcome can change, and a counter cannot fall. So each user has a log of the turns as they were
counted, and a change adds to one counter what is now true, and to its twin what no longer is.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from retinue.coordinator.memory.turn_logs import TURN_LOG
from retinue.coordinator.requests import intake_id
from retinue.journal.reader import RunReader
from retinue.monitoring import prometheus
from retinue.monitoring.access import Access
from retinue.monitoring.funnel.conversations import Conversation, conversations_of, linked_until
from retinue.monitoring.funnel.turns import Turn, read_notes, runs_in, turn_of
from retinue.monitoring.run_metrics import Key, RunMetrics, metrics_of
from retinue.store.base import Commit, Store
from retinue.store.journal import Journal, Topic
from retinue.util.hashing import digest

LOG_LENGTH = 500
"""The entries that a log keeps, so that a busy user's turns cost no more than another's."""


@dataclass(frozen=True)
class _Entry:
    number: int
    run: str
    """A digest of its id, since the entry may outlast it. Pruning reads this and the number."""
    turn: Turn
    linked_until: float
    """A conversation that begins later is not a return, and changes none that is in the log."""


class _Log(NamedTuple):
    number: int
    """Of its latest entry."""
    turns: dict[str, Turn]
    """At least those that bear on the turn in hand, by key."""


_LOGGED = Topic("funnel_logged", bool)
"""In a turn's own space, to tell one that has dropped out of its log from a new one."""


def count_run(access: Access, run: RunMetrics) -> None:
    if access(partial(prometheus.count, run=run)):
        count_turn(access, run.id, run)


def update_turn(access: Access, run: RunMetrics) -> None:
    """A run that has not been counted yet is left for its `Monitor`."""
    if access(partial(prometheus.is_in_funnel, run_id=run.id)):
        count_turn(access, run.id, run)


def count_turn(access: Access, run_id: str, known: RunMetrics | None = None) -> None:
    """Brings the counters up to date with the turn that a run is part of. Safe to repeat."""
    while turn := _read(access, run_id, known):
        id, seen = turn
        log = access(partial(_read_log, id=id, turn=seen))
        before = log.turns.get(seen.key)
        if before and (before == seen or before.epoch > seen.epoch):  # or it has been resumed since
            return
        # Read again, since whoever wrote the log's last entry may have known of later feedback.
        if before and _read(access, run_id, known) != turn:
            continue
        if access(partial(_append, id=id, turn=seen, log=log)):
            return


def _read(access: Access, run_id: str, known: RunMetrics | None) -> tuple[str, Turn] | None:
    id, notes = access(partial(read_notes, run_id=run_id))
    runs = {known.id: known} if known else {}

    async def load(store: Store) -> list[RunReader | None]:
        others = (each for each in runs_in(id, notes) if each not in runs)
        return await asyncio.gather(*(RunReader.load(store, each) for each in others))

    runs |= {run.id: run for each in access(load) if each and (run := metrics_of(each))}
    turn = turn_of(id, notes, runs)
    return (id, turn) if turn else None


def _log_of(store: Store, id: str, turn: Turn) -> tuple[str, Topic[_Entry]]:
    """In the space of its user, so that it is erased with them."""
    place = turn.place
    if place.user is None and place.is_alone:
        return Journal(store, id).space, Topic("funnel", _Entry)
    return place.space, Topic(f"{TURN_LOG}{place.user or place.conversation}", _Entry)


async def _read_log(store: Store, id: str, turn: Turn) -> _Log:
    space, topic = _log_of(store, id, turn)
    if not (entries := await topic.all(store, space, last=1)):
        return _Log(0, {})
    if turn.place.is_alone and turn.place.at > entries[-1].linked_until:
        return _Log(entries[-1].number, {})
    if entries[-1].number > 1:
        entries = await topic.all(store, space, last=LOG_LENGTH)
    return _Log(entries[-1].number if entries else 0, {e.turn.key: e.turn for e in entries})


async def _append(store: Store, id: str, turn: Turn, log: _Log) -> bool:
    """False if another process wrote to the log first."""
    (space, topic), journal = _log_of(store, id, turn), Journal(store, id)
    is_new = turn.key not in log.turns
    if is_new and log.number > LOG_LENGTH and await journal.get(_LOGGED, 0):
        return True
    old = conversations_of(log.turns.values())
    new = conversations_of((log.turns | {turn.key: turn}).values())
    before = _totals(each for key, each in old.items() if each != new[key])
    now = _totals(each for key, each in new.items() if each != old.get(key))
    amounts = {prometheus.scope_of(team, key): n for (team, key), n in (now - before).items()}
    for (team, key), amount in (before - now).items():
        twin = key._replace(family=prometheus.withdrawn(key.family))
        amounts[prometheus.scope_of(team, twin)] = amount
    number, run_id = log.number + 1, id if turn.epoch else intake_id(id)
    record = topic.record(number, _Entry(number, digest(run_id), turn, linked_until(new.values())))
    if not await prometheus.add(store, run_id, record, amounts, space):
        return False
    if is_new and space != journal.space:
        mark = _LOGGED.record(0, True)
        await store.commit(Commit(journal.space, [mark]))
        await prometheus.remove_if_orphaned(store, run_id, mark, journal.space)
    if number > LOG_LENGTH:
        await store.remove(space, topic.name, [topic.id(number - LOG_LENGTH)])
    return True


def _totals(conversations: Iterable[Conversation]) -> Counter[tuple[str, Key]]:
    """A conversation goes under the team of its first turn."""
    totals: Counter[tuple[str, Key]] = Counter()
    for each in conversations:
        for turn in each.turns:
            totals[turn.team, Key("turns")] += 1
            totals[turn.team, Key("turn_tokens")] += turn.tokens
        team, contact = each.turns[0].team, "return" if each.is_return else "first"
        totals[team, Key("conversations", name=contact, outcome=each.outcome)] += 1
        totals[team, Key("conversation_usd", outcome=each.outcome)] += each.nanos
        if each.needs_person is not None:
            totals[team, Key("handled", outcome="person" if each.needs_person else "team")] += 1
        if each.outcome == "resolved":
            totals[team, Key("resolution_turns")] += each.turns_to_outcome
        elif each.outcome == "unresolved":
            totals[team, Key("unresolved", name=each.cause)] += 1
    return totals
