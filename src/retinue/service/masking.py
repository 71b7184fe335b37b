"""Applies the redaction hook to what leaves the server. The store keeps the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from retinue.blackboard.board import Entry
from retinue.blackboard.values import Value
from retinue.coordinator.aftermath import AfterRun
from retinue.coordinator.run import Run
from retinue.coordinator.trace import Trace
from retinue.monitoring import Tracing
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.redaction import redacted
from retinue.service.bodies import RunView
from retinue.service.feed import Happening

Hook: TypeAlias = Callable[[str], str]


def masked_view(view: RunView, hook: Hook) -> RunView:
    content = {
        name: redacted(getattr(view, name), hook) for name in ("output", "reason", "warnings")
    }
    pending = [_masked(each, hook, "text", "arguments") for each in view.pending]
    return view.model_copy(update={**content, "pending": pending})


def masked_event(event: Happening, hook: Hook) -> Happening:
    """Charges hold no content, and tokens are not sent when there is a hook."""
    if isinstance(event.data, RunView):
        return event._replace(data=masked_view(event.data, hook))
    if event.name == "message":
        return event._replace(data=event.data | {"payload": redacted(event.data["payload"], hook)})
    if event.name == "tool":  # a model can make up a name, and a tool its error's code
        return event._replace(data=event.data | {n: hook(event.data[n]) for n in ("tool", "code")})
    return event


def masked_hook(after_run: AfterRun, hook: Hook) -> AfterRun:
    """A trace with content gets the service's masks as well as its own."""
    if not (isinstance(after_run, Tracing) and (own := after_run._redact)) or own is hook:
        return after_run
    masked = copy.copy(after_run)
    masked._redact = lambda text: own(hook(text))
    return masked


def masked_run(run: Run[Any], hook: Hook) -> Run[Any]:
    """For a report, which cuts texts short: half a card number could no longer be recognised."""
    masked = copy.copy(run)
    masked.reason = redacted(run.reason, hook)
    masked.warnings = tuple(map(hook, run.warnings))
    masked.pending = tuple(_masked(each, hook, "text", "arguments") for each in run.pending)
    masked.compensations = tuple(
        _masked(each, hook, "arguments", "reason") for each in run.compensations
    )
    if run.handover:
        masked.handover = _masked(run.handover, hook, "reason", "task", "trajectory", "best_answer")
    masked._output = _masked_value(run._output, hook)
    masked._trace = _MaskedTrace(run, hook)
    return masked


class _MaskedTrace(Trace):
    def __init__(self, run: Run[Any], hook: Hook) -> None:
        super().__init__(run._store, run._state, run._codec)
        self._plain = run._trace
        self._hook = hook

    @cached_property
    def messages(self) -> list[Message]:
        return [
            each.model_copy(update={"payload": redacted(each.payload, self._hook)})
            for each in self._plain.messages
        ]

    @cached_property
    def entries(self) -> list[Entry]:
        """Without their inline content, which makes a report ask `values` for it."""
        return [replace(each, inline=None) for each in self._plain.entries]

    def values(self, refs: Sequence[ContextRef]) -> list[Value]:
        return [_masked_value(each, self._hook) for each in self._plain.values(refs)]


def _masked_value(value: Value, hook: Hook) -> Value:
    return Value(redacted(value.data, hook))


def _masked(item: Any, hook: Hook, *fields: str) -> Any:
    plain = {name: to_jsonable_python(getattr(item, name), fallback=str) for name in fields}
    return replace(item, **{name: redacted(value, hook) for name, value in plain.items()})
