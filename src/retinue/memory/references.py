"""What a task is about: the entities that it names, and those that it takes from earlier turns."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from retinue.memory.conversation import StoredConversation, StoredTurn
from retinue.memory.entities import distinct, identity
from retinue.memory.mentions import SHORTEST_LOOSE_ID, Mentions, Names, Pointer, kind_of
from retinue.memory.relations import Relation, ends
from retinue.protocol.errors import clip


class Reference(NamedTuple):
    phrase: str
    candidates: Sequence[str]
    is_settled: bool
    """Whether it means its candidates. Otherwise it may mean any of them, or none."""


@dataclass(frozen=True)
class TaskEntities:
    entities: Sequence[str] = ()
    """What the task or its conversation names. A mere possibility is not among them."""
    references: Sequence[Reference] = ()
    unknown: Sequence[str] = ()
    """The entities that have no relation."""
    relations: Sequence[Relation] = ()
    """The entities take turns, so that one with many relations does not crowd out the rest."""

    def __bool__(self) -> bool:
        return bool(self.relations)


def entities_of(
    task: str,
    relations: Sequence[Relation],
    conversation: StoredConversation,
    history: Sequence[Mapping[str, str]],
) -> TaskEntities:
    names = Names(chain.from_iterable((each.subject, each.object) for each in relations))
    own, past = names.find(task), _Past(names, conversation, history)
    entities = own.entities
    references = [Reference(id, shared, False) for id, shared in own.shared_ids.items()]
    for pointer in own.pointers:
        here = _of_kind(own.entities, pointer)
        if here and pointer.is_weak:
            continue
        since = [own, *past.since(pointer)]
        loose = _of_kind(chain.from_iterable(each.loose_entities for each in since), pointer)
        if meant := distinct([*here, *past.latest(pointer)]):
            is_settled = len(meant) > 1 if pointer.is_plural else len(meant) == 1
            is_settled &= not here or len(meant) == len(here)
            is_settled &= not (pointer.is_narrowed or past.was_cut(pointer))
            is_settled &= not any(_hints_at_another(each, pointer) for each in since)
            candidates = distinct([*meant, *loose])
            entities += candidates
            references.append(
                Reference(pointer.phrase, candidates, is_settled and candidates == meant)
            )
        elif known := distinct([*loose, *_of_kind(names.entities, pointer)]):
            references.append(Reference(pointer.phrase, known, False))
    references += _numbers(own, [*entities, *(e for each in references for e in each.candidates)])
    # "It" often points at nothing, as in "is it possible", so it is never settled.
    if own.has_pronoun and not (entities or references) and (meant := past.current()):
        references.append(Reference("it", meant, False))

    by_entity = defaultdict[str, list[Relation]](list)
    for relation in relations:
        for end in ends(relation):
            by_entity[end].append(relation)

    def in_turns(chosen: Iterable[str]) -> Iterable[Relation]:
        lists = [by_entity[identity(each)] for each in distinct(chosen)]
        return chain.from_iterable(_rounds(lists))

    entities = distinct(entities)
    possible = chain.from_iterable(each.candidates for each in references)
    shown = list(dict.fromkeys(chain(in_turns(entities), in_turns(possible))))
    unknown = [each for each in entities if not by_entity[identity(each)]]
    return TaskEntities(entities, references, unknown, shown)


class _Past:
    """The stored conversation and `history=`. Neither is known to be the later, so both count."""

    def __init__(
        self, names: Names, conversation: StoredConversation, history: Sequence[Mapping[str, str]]
    ) -> None:
        self._names, self._find = names, cache(names.find)
        self._conversation = conversation
        # What was summarised has lost its order, so it counts as one turn.
        self._older = "\n".join([*conversation.older_pins, conversation.summary])
        stored = [self._older, *map(_text, conversation.turns)]
        turns = zip(conversation.turns, stored[1:], strict=True)
        self._cut = {text for turn, text in turns if turn.is_cut}
        given: list[list[str]] = [[]]
        for turn in history:
            if turn["role"] == "user":
                given.append([])
            given[-1].append(turn["content"])
        self._records = stored, ["\n".join(exchange) for exchange in given]

    def latest(self, pointer: Pointer) -> list[str]:
        """Those of its kind, in the last turn that names any."""
        found: list[str] = []
        for turns in self._records:
            named = (_of_kind(each.entities, pointer) for each in self._backwards(turns))
            found += next(filter(None, named), [])
        return found

    def since(self, pointer: Pointer) -> list[Mentions]:
        """The last turn that names one of its kind, and those that ended or began after it."""
        turns, unfinished = self._conversation.turns, self._conversation.unfinished

        def naming(until: float = math.inf) -> Iterator[StoredTurn]:
            """Newest first, and lazily, since finding the names in a long turn is slow."""
            earlier = (each for each in reversed(turns) if each.began <= until)
            return (t for t in earlier if _of_kind(self._find(_text(t)).entities, pointer))

        began = next((each.began for each in naming()), 0)
        later = [each for each in (*turns, *unfinished) if each.began > began]
        texts = [*map(_text, later)]
        # Asking again goes back to what the old turn was about.
        for moment in {t.repeats for t in later if t.repeats is not None and t.repeats < began}:
            texts.append(next(map(_text, naming(moment)), self._older))
        doubts = (self._names.as_doubts(self._find(each)) for each in texts)
        return [*map(self._find, self._turns_since(pointer)), *doubts]

    def was_cut(self, pointer: Pointer) -> bool:
        """Whether one of those turns was too long to store, and so may have named another."""
        return not self._cut.isdisjoint(self._turns_since(pointer))

    def current(self) -> list[str]:
        """What the last turn names, or points back at."""
        found: list[str] = []
        for turns in self._records:
            for each in self._backwards(turns):
                found += [*each.entities, *each.loose_entities]
                found += chain.from_iterable(map(self.latest, each.pointers))
                if each.entities or each.pointers or not each.has_pronoun:
                    break
        return distinct(found)

    def _turns_since(self, pointer: Pointer) -> Iterable[str]:
        for turns in self._records:
            for turn in reversed(turns):
                yield turn
                if _of_kind(self._find(turn).entities, pointer):
                    break

    def _backwards(self, turns: Sequence[str]) -> Iterable[Mentions]:
        return map(self._find, reversed(turns))


def _text(turn: StoredTurn) -> str:
    return f"{turn.task}\n{turn.reply}"


def _numbers(said: Mentions, listed: Sequence[str]) -> list[Reference]:
    """One doubt for all that may be ids, so that a table of numbers does not fill the prompt."""
    seen = frozenset(listed)
    ids = {
        id: fitting
        for id, fitting in said.loose_ids.items()
        if len(id) >= SHORTEST_LOOSE_ID and not seen.issuperset(fitting)
    }
    candidates = list(chain.from_iterable(ids.values()))
    return [Reference(clip(", ".join(ids), 60), candidates, False)] if ids else []


def _hints_at_another(said: Mentions, pointer: Pointer) -> bool:
    """Whether it may speak of one whose id is not known, as "sorry, I meant 9999" does."""
    has_stray_number = not all(said.loose_ids.values()) and not _of_kind(said.entities, pointer)
    return has_stray_number or pointer.kind in said.unread_kinds


def _rounds(lists: list[list[Relation]]) -> Iterable[list[Relation]]:
    """The first of each list, then the second of each that has one, and so on."""
    position = 0
    while lists := [each for each in lists if position < len(each)]:
        yield [each[position] for each in lists]
        position += 1


def _of_kind(entities: Iterable[str], pointer: Pointer) -> list[str]:
    return [each for each in entities if kind_of(each) == pointer.kind]
