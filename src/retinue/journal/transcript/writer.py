"""Journals each request as references to what the run already holds."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pydantic_core import to_json

from retinue.blackboard.values import Value
from retinue.journal.transcript.stored import (
    PARTS,
    PROBLEMS,
    REQUESTS,
    UNSENT,
    Kind,
    Problem,
    Segment,
    Sent,
    Setup,
    Source,
    key_of,
)
from retinue.models.model import Model
from retinue.models.outages import is_probe
from retinue.protocol.chat import Answer, Media, Prompt, ToolResult, Turn, Usage
from retinue.protocol.errors import clip, describe
from retinue.protocol.events import Charge
from retinue.protocol.messages import ContextRef
from retinue.store.base import Record
from retinue.store.journal import Journal
from retinue.util.hashing import digest
from retinue.util.secrets import without_secrets

SHORT_TEXT = 64
"""A longer text with no source is stored once, under its digest."""
MAX_ERROR_BYTES = 2000
_REMEMBERED = 4096


Shown: TypeAlias = tuple[Value, str, int, int]
"""A value in a turn, all of its text, and where the stretch that the turn holds starts and ends."""


class SharedParts:
    """What one process has stored of a run's instructions, tools, schemas and other texts."""

    def __init__(self, journal: Journal, keys: Sequence[str | None]) -> None:
        self.journal = journal
        self.keys = keys
        """The models', which no error may quote."""
        self._stored: set[str] = set()
        self._setups: dict[object, tuple[str, object]] = {}

    def put(self, part: object) -> str:
        key = digest(part)[:16]
        if self.is_new(key):
            self.journal.note(PARTS.record(key, part))
        return key

    def is_new(self, key: str) -> bool:
        """What it forgets is written again, which the store ignores."""
        if key in self._stored:
            return False
        if len(self._stored) == _REMEMBERED:
            self._stored.clear()
        self._stored.add(key)
        return True

    def text(self, text: str) -> Segment:
        return text if len(text) <= SHORT_TEXT else (PARTS.id(self.put(text)),)

    def setup(self, kind: Kind, prompt: Prompt, instructions: str, *flags: bool) -> str:
        """`instructions` start the prompt's, whatever kind of task it is. `flags` end a `Setup`."""
        tools, schema, system = prompt.tools, prompt.schema, prompt.system
        known = kind, system, id(schema), prompt.must_answer, flags, *map(id, tools)
        if (found := self._setups.get(known)) is None:
            own = len(instructions) if system.startswith(instructions) else 0
            texts = tuple(self.text(each) for each in (system[:own], system[own:]) if each)
            parts = tuple(map(self.put, tools)), "" if schema is None else self.put(schema)
            if len(self._setups) == _REMEMBERED:
                self._setups.clear()
            key = self.put(Setup(kind, texts, *parts, prompt.must_answer, *flags))
            found = self._setups[known] = (
                key,
                (tools, schema),
            )  # kept, so that their ids stay theirs
        return found[0]


class RequestLog:
    """One task's requests. Each record is written with the next commit, usually its charge's."""

    def __init__(self, parts: SharedParts, role: str, step: str) -> None:
        self.kind: Kind = "task"
        self.instructions = ""
        self.has_secret = False
        self.own_model: Model | None = None
        self.answer_key = ""
        """Of the answer that is being asked for, if it will be journaled."""
        self.shown: Callable[[], tuple[int, list[list[Shown]]]] = _nothing
        """How many turns of history the latest prompt has, and what each later turn holds."""
        self.history: tuple[ContextRef, Sequence[dict[str, str]]] | None = None
        self._parts, self._journal = parts, parts.journal
        self._role, self._step = role, step
        self._sources: dict[int, tuple[Source, Value]] = {}
        self._answers: dict[tuple[str, object], str] = {}
        self._last: tuple[str, Sequence[Turn]] = "", ()
        self._reason = ""

    def source(self, value: Value, place: ContextRef | str) -> None:
        """Says where a value is stored: on the blackboard, or in the record with this id."""
        self._sources[id(value)] = place if isinstance(place, str) else _fields(place), value

    def answered(self, answer: Answer) -> None:
        """Later turns that repeat it then refer to it."""
        self._answers[answer.text, answer.tool_calls] = self.answer_key
        if answer.finish != "stop":  # the answer says why, but a search for failures reads these
            unfinished = Problem(self._step, ())
            self._journal.note(PROBLEMS.record(f"{self.answer_key}/unfinished", unfinished))

    def rejected(self, reason: str) -> str:
        """Notes why the latest answer was not used, and gives that back."""
        self._reason = reason
        self._problem(self.answer_key, reason)
        return reason

    def sent(
        self, charge_id: str, model: Model, prompt: Prompt, outcome: Answer | BaseException
    ) -> None:
        key, said = key_of(charge_id), None
        if isinstance(outcome, BaseException):
            self._failed(key, outcome)
        elif not self.answer_key or is_probe(prompt):
            said = outcome.text
        self._write(key, model, prompt, said)

    def reused(self, model: Model, prompt: Prompt) -> None:
        key, now = f"reused.{self.answer_key}", time.time()
        self._write(key, model, prompt, None)
        charge = Charge(
            key, self._role, self._step, "model", model.name, "free", Usage(), 0, now, now
        )
        self._journal.note(UNSENT.record(key, charge))

    def forwarded(self, charge_id: str, call: str) -> None:
        """A request through a gateway, which journals it with its answer as `call`."""
        sent = Sent(self._parts.put(Setup("gateway")), call, 0, ())
        self._journal.note(REQUESTS.record(key_of(charge_id), sent))

    def not_forwarded(
        self, charge_id: str, path: str, body: dict[str, Any], error: BaseException
    ) -> None:
        sent = Sent(self._parts.put(Setup("gateway")), "", 0, (), forwarded=(path, body))
        self._journal.note(REQUESTS.record(key_of(charge_id), sent))
        self._failed(key_of(charge_id), error)

    def _failed(self, key: str, error: BaseException) -> None:
        said = describe(error) if isinstance(error, Exception) else "It was cancelled."
        self._problem(key, clip(without_secrets(said, self._parts.keys), MAX_ERROR_BYTES))

    def _problem(self, key: str, reason: str) -> None:
        self._journal.note(PROBLEMS.record(key, Problem(self._step, (self._parts.text(reason),))))

    def _write(self, key: str, model: Model, prompt: Prompt, said: str | None) -> None:
        kind, answer = self.kind, self.answer_key.removeprefix(self._step)
        base: tuple[Any, ...]
        if is_probe(prompt):
            kind, answer, base = "probe", "", ()
            turns = [self._turn(each, ()) for each in prompt.turns]
        else:
            turns, base = self._new_turns(prompt.turns)
            self._last = key, prompt.turns
        is_fallback = self.own_model is not None and model is not self.own_model
        flags = model.native_tools, is_fallback, model.batch, self.has_secret
        setup = self._parts.setup(kind, prompt, self.instructions, *flags)
        # A plain tuple, without the defaults at its end: this is paid for every request.
        fields = setup, answer, prompt.output_cap, turns
        rest = base if said is None else (*(base or ("", 0)), said)
        self._journal.note(Record(REQUESTS.name, REQUESTS.id(key), to_json(fields + rest).decode()))

    def _new_turns(self, turns: Sequence[Turn]) -> tuple[list[Any], tuple[Any, ...]]:
        """Those that an earlier record does not hold, and that record's key and share."""
        (base, before), kept = self._last, 0
        while kept < min(len(before), len(turns)) and before[kept] == turns[kept]:
            kept += 1
        earlier, shown = self.shown()
        if kept < earlier:
            base, kept = self._history_record(turns[:earlier]), earlier
        rows = [
            self._turn(turn, shown[place] if place < len(shown) else (), is_first=place == 0)
            for place, turn in enumerate(turns[kept:], kept - earlier)
        ]
        return rows, (base, kept) if kept else ()

    def _history_record(self, turns: Sequence[Turn]) -> str:
        """Every item of a fan-out has the same history, so they share one record of it."""
        key = digest([each.text for each in turns])[:16]
        if self._parts.is_new(key):
            spoken, rows = self._spoken(), list[Any]()
            for turn in reversed(turns):  # the oldest may have been dropped
                own = _take_last(spoken, turn.text, skip=not rows)
                role = "assistant" if isinstance(turn, Answer) else "user"
                rows.append((role, self._segments(turn.text, own)))
            body = to_json(("", "", 0, rows[::-1])).decode()
            self._journal.note(Record(REQUESTS.name, REQUESTS.id(key), body))
        return key

    def _spoken(self) -> list[tuple[str, Segment]]:
        if self.history is None:
            return []
        ref, turns = self.history
        return [
            (turn["content"], (_fields(ref.part(n, list(turn).index("content"))),))
            for n, turn in enumerate(turns)
            if turn["content"].strip()
        ]

    def _turn(self, turn: Turn, shown: Sequence[Shown], *, is_first: bool = False) -> Any:
        if isinstance(turn, Answer):
            if key := self._answers.get((turn.text, turn.tool_calls)):
                return "assistant", (), key.removeprefix(self._step)
            return "assistant", self._segments(turn.text, [])
        quotes = [quote for each in shown if (quote := self._quote(each))]
        if is_first and self.history:  # the task joins earlier turns that nobody answered
            quotes[:0] = self._spoken()[len(self._spoken()) - _unanswered(self.history[1]) :]
        if not shown and self._reason:
            quotes.append((self._reason, self._parts.text(self._reason)))
        text, files = self._segments(turn.text, quotes), tuple(map(_file, turn.media))
        if isinstance(turn, ToolResult):
            return "tool", text, "", turn.call_id, turn.failed, files
        return ("user", text, "", "", False, files) if files else ("user", text)

    def _quote(self, shown: Shown) -> tuple[str, Segment] | None:
        value, text, start, end = shown
        if value.shape and value.files:  # the text of its files is no part of the source
            text = value.text
        if (known := self._sources.get(id(value))) is None or start >= min(end, len(text)):
            return None
        if start == 0 and end >= len(text):
            return text, (known[0],)
        return text[start:end], (known[0], start, min(end, len(text)))

    def _segments(self, text: str, quotes: Sequence[tuple[str, Segment]]) -> list[Segment]:
        """Only what is found in the text is quoted, so they always add up to it."""
        segments: list[Segment] = []
        reached = 0
        for quoted, segment in quotes:
            if (start := text.find(quoted, reached)) >= 0:
                if start > reached:
                    segments.append(self._parts.text(text[reached:start]))
                segments.append(segment)
                reached = start + len(quoted)
        if reached < len(text):
            segments.append(self._parts.text(text[reached:]))
        return segments


def _nothing() -> tuple[int, list[list[Shown]]]:
    return 0, []


def _fields(ref: ContextRef) -> Source:
    return ref.namespace, ref.key, ref.version, ref.path


def _file(media: Media) -> tuple[str, str, int]:
    size = len(media.base64) * 3 // 4 - media.base64[-2:].count("=")
    return media.name, media.media_type, size


def _take_last(
    spoken: list[tuple[str, Segment]], text: str, *, skip: bool
) -> list[tuple[str, Segment]]:
    """Removes the last turns, as far as `text` was joined from them."""
    while skip and spoken and not text.endswith(spoken[-1][0]):
        spoken.pop()
    taken = []
    while spoken and text.endswith(spoken[-1][0]):
        taken.append(spoken.pop())
        text = text.removesuffix(taken[-1][0]).removesuffix("\n\n")
    return taken[::-1]


def _unanswered(turns: Sequence[dict[str, str]]) -> int:
    roles = [turn["role"] for turn in reversed(turns) if turn["content"].strip()]
    return next((n for n, role in enumerate(roles) if role != "user"), len(roles))
