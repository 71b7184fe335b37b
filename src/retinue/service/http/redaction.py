"""Applies the redaction hook to what leaves the server. The store keeps the original."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from retinue.blackboard.board import Entry
from retinue.blackboard.values import Value
from retinue.coordinator.run import Run, read_through, reader_of
from retinue.journal.reader import RunReader
from retinue.journal.records import FailureList
from retinue.journal.replies import failure_in
from retinue.journal.transcript.cut_ends import without_cut_ends, without_cut_reasons
from retinue.protocol.events import ToolUsed
from retinue.protocol.messages import ContextRef, Message
from retinue.service.http.sse import StreamEvent
from retinue.service.schemas import RunView
from retinue.util.pii import redacted

Hook: TypeAlias = Callable[[str], str]


def redacted_view(view: RunView, hook: Hook) -> RunView:
    content = {
        name: redacted(getattr(view, name), _for_cuts(hook)) for name in ("reason", "warnings")
    }
    content["output"] = _redacted_data(view.output, hook)
    pending = [_redacted_fields(each, hook, "text", "arguments") for each in view.pending]
    return view.model_copy(update={**content, "pending": pending})


def redacted_event(event: StreamEvent, hook: Hook) -> StreamEvent:
    """Charges hold no content, and tokens are not sent when there is a hook."""
    data = event.data
    if isinstance(data, RunView):
        data = redacted_view(data, hook)
    elif isinstance(data, Message):
        data = data.model_copy(update={"payload": _redacted_data(data.payload, hook)})
    elif isinstance(data, ToolUsed):  # a model can make up a name, and a tool its error's code
        data = replace(data, tool=hook(data.tool), code=hook(data.code))
    return event._replace(data=data)


def redacted_run(run: Run[Any], hook: Hook) -> Run[Any]:
    """For a report, which cuts texts short: half a card number could no longer be recognised."""
    copy = read_through(run, _RedactingReader(reader_of(run), hook))
    copy._disclosure = replace(run._disclosure, redact=hook)
    for_cuts = _for_cuts(hook)
    copy.reason = redacted(run.reason, for_cuts)
    copy.warnings = tuple(map(for_cuts, run.warnings))
    copy.pending = tuple(_redacted_fields(each, hook, "text", "arguments") for each in run.pending)
    copy.compensations = tuple(
        _redacted_fields(_redacted_fields(each, hook, "arguments"), for_cuts, "reason")
        for each in run.compensations
    )
    if run.handover:
        handover = _redacted_fields(run.handover, hook, "task", "best_answer")
        copy.handover = _redacted_fields(handover, for_cuts, "reason", "trajectory")
    return copy


class _RedactingReader(RunReader):
    def __init__(self, plain: RunReader, hook: Hook) -> None:
        super().__init__(plain.store, plain.run_id, plain.state.owner.epoch, plain.codec)
        self.state, self.output = plain.state, _redacted_value(plain.output, hook)
        self.failures = [_redacted_failures(each, hook) for each in plain.failures]
        self._plain = plain
        self._hook = hook

    def each_message(self) -> Iterator[Message]:
        return (_redacted_message(each, self._hook) for each in self._plain.each_message())

    def each_entry(self) -> Iterator[Entry]:
        """Without their inline content, which makes a report ask `values` for it."""
        return (replace(each, inline=None) for each in self._plain.each_entry())

    def values(self, refs: Sequence[ContextRef]) -> list[Value]:
        return [_redacted_value(each, self._hook) for each in self._plain.values(refs)]


def _redacted_message(message: Message, hook: Hook) -> Message:
    """A failure's cause is no content, and redacted it could not be read."""
    if stop := failure_in(message):
        payload = message.payload | {"reason": _for_cuts(hook)(stop.reason)}
    else:
        payload = redacted(message.payload, hook)
    return message.model_copy(update={"payload": payload})


def _redacted_failures(listed: FailureList, hook: Hook) -> FailureList:
    masked = (
        (_redacted_value(key, hook), role, _for_cuts(hook)(why))
        for key, role, why in listed.failures
    )
    return replace(listed, failures=tuple(masked))


def _redacted_value(value: Value, hook: Hook) -> Value:
    return Value(_redacted_data(value.data, hook))


def _redacted_data(data: Any, hook: Hook) -> Any:
    return without_cut_reasons(redacted(data, hook))


def _for_cuts(hook: Hook) -> Hook:
    """For what Retinue wrote, and may have cut short before it was stored."""
    return lambda text: without_cut_ends(hook(text))


def _redacted_fields(item: Any, hook: Hook, *fields: str) -> Any:
    plain = {name: to_jsonable_python(getattr(item, name), fallback=str) for name in fields}
    return replace(item, **{name: redacted(value, hook) for name, value in plain.items()})
