"""A conversation in the store: its recent turns, and a summary of the rest."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from retinue.memory.pins import pins_in
from retinue.memory.scope import Scope
from retinue.protocol.errors import clip
from retinue.store.base import Record, Store
from retinue.store.journal import Topic
from retinue.util.hashing import digest

CONVERSATION = "conversation/"
MAX_SAID_BYTES = 64 * 1024
MAX_PINS = 1000

_AGAIN = "I want another answer. My comment on that one: ", "\n\nHere is the request again."
_TASK_BYTES_QUOTED = 2000
_OPENING = "/opening"


def turns_asking_again(task: str, reply: str, comment: str) -> list[dict[str, str]]:
    """How the history of a run that asks again ends."""
    return [
        {"role": "user", "content": clip(task, _TASK_BYTES_QUOTED)},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": comment.join(_AGAIN)},
    ]


def comment_in(history: Sequence[Mapping[str, str]]) -> str | None:
    """None unless the run asks again."""
    (start, end), last = _AGAIN, history[-1]["content"] if len(history) >= 3 else ""
    return last[len(start) : -len(end)] if last.startswith(start) and last.endswith(end) else None


@dataclass(frozen=True)
class StoredTurn:
    """One run. It has a reply only once it has completed."""

    id: str
    task: str
    reply: str
    pins: tuple[str, ...]
    expires: float
    began: float = 0
    repeats: float | None = None
    """If it asks again, when the old turn began, or 0 if that had been summarised."""

    @classmethod
    def of(cls, id: str, task: str, reply: str, lifetime: float, began: float = 0) -> StoredTurn:
        task, reply = clip(task, MAX_SAID_BYTES), clip(reply, MAX_SAID_BYTES)
        # Only the user's own words are pinned. A number in a reply may be a model's guess.
        return cls(id, task, reply, pins_in(task), time.time() + lifetime, began)

    @property
    def is_cut(self) -> bool:
        """A cut falls between characters, so it can be a few bytes short of the limit."""
        return any(len(each.encode()) > MAX_SAID_BYTES - 4 for each in (self.task, self.reply))


@dataclass(frozen=True)
class Summary:
    id: str
    text: str
    pins: tuple[str, ...]
    replaces: tuple[str, ...]
    """The ids of the records that it makes needless, which may not have been removed yet."""


@dataclass(frozen=True)
class _LogEntry:
    """All kinds share a topic, so that one read sees them at the same moment."""

    turn: StoredTurn | None = None
    summary: Summary | None = None
    opening: StoredTurn | None = None
    """Written when a run begins, since it may wait or fail, and the user goes on talking."""


@dataclass(frozen=True)
class StoredConversation:
    summary: str = ""
    turns: Sequence[StoredTurn] = ()
    """Those that the summary does not cover, oldest first."""
    older_pins: Sequence[str] = ()
    needless: Sequence[str] = ()
    """The ids of all records but `turns` and `unfinished`."""
    unfinished: Sequence[StoredTurn] = ()
    """What was said to runs that have not completed. No model is shown it."""

    def __bool__(self) -> bool:
        return bool(self.turns or self.summary)

    @property
    def pins(self) -> list[str]:
        return list(dict.fromkeys([*self.older_pins, *(p for t in self.turns for p in t.pins)]))

    @property
    def has_expired(self) -> bool:
        return not self.turns or self.turns[-1].expires <= time.time()

    def repeated_by(self, history: Sequence[Mapping[str, str]]) -> list[StoredTurn]:
        """For a run that asks again: the old turn, or several if they had the same words."""
        while comment_in(history[:-3]) and history[-6] == history[-3]:  # it was asked again before
            history = history[:-3]
        task, reply = (each["content"] for each in history[-3:-1])
        # Either may have been cut, in the history or in the log.
        task, reply = task[: _TASK_BYTES_QUOTED // 5], clip(reply, MAX_SAID_BYTES)
        originals = (each for each in self.turns if each.repeats is None)
        return [each for each in originals if each.reply == reply and each.task.startswith(task)]

    def as_seen_by(self, id: str, history: Sequence[Mapping[str, str]]) -> StoredConversation:
        """Without the run's own turn and, if it asks again, as it was when the old one began."""
        if comment_in(history) is None:
            return replace(self, unfinished=[each for each in self.unfinished if each.id != id])
        if not (old := self.repeated_by(history)):
            return replace(self, turns=(), unfinished=())
        first = self.turns.index(old[0])
        unsure = [t for t in (*self.turns[first:], *self.unfinished) if t.began < old[-1].began]
        return replace(self, turns=self.turns[:first], unfinished=unsure)

    def folded(self, id: str, turns: Sequence[StoredTurn], text: str) -> Summary:
        """The summary that takes the place of this one and of `turns`."""
        pins = StoredConversation(turns=turns, older_pins=self.older_pins).pins
        if len(pins) > MAX_PINS:
            del pins[MAX_PINS // 2 : -MAX_PINS // 2]
        return Summary(id, text, tuple(pins), (*self.needless, *(turn.id for turn in turns)))


class ConversationLog:
    """One conversation's records."""

    def __init__(self, store: Store, space: str, topic: str) -> None:
        self.store = store
        self.space = space
        self.topic = Topic(topic, _LogEntry)

    @classmethod
    def of(cls, store: Store, scope: Scope) -> ConversationLog:
        return cls(store, scope.space, CONVERSATION + digest(scope.conversation))

    async def read(self) -> StoredConversation:
        conversation = await self._all()
        if conversation.has_expired:
            return StoredConversation(unfinished=conversation.unfinished)
        return conversation

    async def sweep(self) -> None:
        """Deletes the conversation if it has expired."""
        if (conversation := await self._all()).has_expired:
            await self.remove([*conversation.needless, *(turn.id for turn in conversation.turns)])

    async def remove(self, ids: Sequence[str]) -> None:
        if ids:
            await self.store.remove(self.space, self.topic.name, [self.topic.id(id) for id in ids])

    def record(self, item: StoredTurn | Summary) -> Record:
        entry = _LogEntry(turn=item) if isinstance(item, StoredTurn) else _LogEntry(summary=item)
        return self.topic.record(item.id, entry)

    def opening_record(self, turn: StoredTurn) -> Record:
        return self.topic.record(turn.id + _OPENING, _LogEntry(opening=turn))

    async def _all(self) -> StoredConversation:
        entries = await self.topic.all(self.store, self.space)
        summaries = [each.summary for each in entries if each.summary]
        turns = [each.turn for each in entries if each.turn]
        last = summaries[-1] if summaries else Summary("", "", (), ())
        covered = set(last.replaces)
        needless = [each.id for each in summaries] + [t.id for t in turns if t.id in covered]
        unfinished, finished = [], covered | {each.id for each in turns}
        for opening in (each.opening for each in entries if each.opening):
            if opening.id in finished or opening.expires <= time.time():
                needless.append(opening.id + _OPENING)
            else:
                unfinished.append(opening)
        recent = [each for each in turns if each.id not in covered]
        return StoredConversation(last.text, recent, last.pins, needless, unfinished)
