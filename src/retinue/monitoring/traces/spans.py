"""A run's journal as a tree of spans, named by OpenTelemetry's conventions for generative AI."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from retinue.blackboard.board import TASK_REF
from retinue.cost.money import NANOS_PER_USD
from retinue.journal import step_ids
from retinue.journal.reader import RunReader
from retinue.journal.records import Owner
from retinue.journal.replies import failure_in
from retinue.journal.topics import HOSTS
from retinue.models.providers import COMPATIBLE, split_name
from retinue.monitoring.run_metrics import tool_name
from retinue.protocol.events import Charge, ToolUsed
from retinue.protocol.messages import ContextRef, Message
from retinue.util.hashing import digest

_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini"}
"""Where the conventions' name is not our prefix."""


@dataclass
class Span:
    key: str
    """Its id is made from this, so it is the same in every process."""
    operation: str
    subject: str
    start: float
    end: float
    attributes: dict[str, Any]
    error: str | None = None
    children: list[Span] = field(default_factory=list)
    # The rest is content, which is sent only if asked for.
    reason: str | None = None
    given: ContextRef | None = None
    result: ContextRef | ToolUsed | None = None

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()


def span_trees(reader: RunReader) -> dict[int, Span]:
    """One for each owner that the run has had, by epoch."""
    return _Builder(reader).build()


class _Builder:
    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._roots = {owner.epoch: self._workflow(owner) for owner in reader.owners}
        self._tasks: dict[tuple[str, int], Span] = {}
        self._hosts: dict[str, list[str]] = {}
        for each in reader.all(HOSTS):
            host = f"{each.node}/{each.pid}".lstrip("/")
            self._hosts.setdefault(each.role, []).append(host)

    def build(self) -> dict[int, Span]:
        reader = self._reader
        for task in reader.tasks.values():
            self._span_of(task.id, reader.owner_at(task.at))
        for reply in reader.replies:
            span = self._span_of(str(reply.reply_to), reader.owner_at(reply.at))
            span.end = reply.at
            if failure := failure_in(reply):
                _set_cause(span, failure.cause.value, failure.reason)
            else:
                span.error, span.result = None, reply.context_ref
        for charge in reader.charges:
            if charge.kind == "model":
                self._add(charge.step, self._request(charge))
        for number, used in enumerate(reader.tools):
            self._add(used.step, _tool_call(number, used))
        for root in self._roots.values():
            _close(root)
        return self._roots

    def _add(self, step: str, span: Span) -> None:
        self._span_of(step, self._reader.owner_at(span.start)).children.append(span)

    def _span_of(self, step: str, owner: Owner) -> Span:
        """A task has a span under each owner that worked on it."""
        task = self._reader.tasks.get(step)
        if task is None:
            return self._roots[owner.epoch]
        if (step, owner.epoch) not in self._tasks:
            span = self._tasks[step, owner.epoch] = self._agent(task, owner)
            self._span_of(self._caller_of(step), owner).children.append(span)
        return self._tasks[step, owner.epoch]

    def _caller_of(self, step: str) -> str:
        """The task that started this one, as `ctx.run` does, is the nearest on its path."""
        for above in map(self._reader.tasks.get, step_ids.ancestors(step)):
            if above and self._reader.models.get(above.recipient) is None:
                return above.id
        return ""

    def _workflow(self, owner: Owner) -> Span:
        start, ending = self._reader.start, self._reader.endings.get(owner.epoch)
        attributes: dict[str, Any] = {
            "gen_ai.workflow.name": start.team,
            "retinue.run.id": start.id,
            "retinue.run.attempt": owner.epoch,
            "retinue.preview.usd": float(start.preview.usd.expected),
        }
        if start.scope.conversation is not None:  # it may be a phone number
            attributes["gen_ai.conversation.id"] = digest(
                start.scope.user, start.scope.conversation
            )
        if start.dry_run is not None:
            attributes["retinue.run.rehearsal"] = True
        end = ending.at if ending else owner.at
        span = Span(f"run {owner.epoch}", "invoke_workflow", start.team, owner.at, end, attributes)
        span.given = TASK_REF
        if ending is None:
            span.error = "interrupted"
            return span
        attributes["retinue.run.status"] = ending.status.value
        attributes["retinue.cost.usd"] = float(ending.cost.usd)
        span.result = ending.output
        if ending.cause:
            _set_cause(span, ending.cause.value, ending.reason)
        return span

    def _agent(self, task: Message, owner: Owner) -> Span:
        role, began = task.recipient, self._reader.began(task, owner)
        attributes: dict[str, Any] = {
            "gen_ai.agent.name": role,
            "retinue.step": task.id,
            "retinue.task.type": task.type,
            "retinue.task.sender": task.sender,
            "retinue.hosts": self._hosts.get(role, []),
        }
        if model := self._reader.models.get(role):
            attributes |= _model_attributes(model)
        key = f"task {owner.epoch} {task.id}"
        span = Span(key, "invoke_agent", role, began, began, attributes, error="interrupted")
        span.given = task.context_ref
        return span

    def _request(self, charge: Charge) -> Span:
        reader, usage = self._reader, charge.usage
        operation = "embeddings" if reader.is_embedding(charge) else "chat"
        attributes: dict[str, Any] = _model_attributes(charge.name)
        attributes["retinue.cost.usd"] = charge.nanos / NANOS_PER_USD
        if charge.outcome == "settled":  # otherwise the usage is a bound, not a count
            attributes |= {
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
                # The conventions' earlier name, which dashboards still read.
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            }
        error = {"free": "refused", "unconfirmed": "unconfirmed"}.get(charge.outcome)
        # A dead owner's request is charged by the next one, perhaps days later.
        is_timed = reader.owner_at(charge.ended) is reader.owner_at(charge.started)
        end = charge.ended if is_timed else charge.started
        model = _model_attributes(charge.name)["gen_ai.request.model"]
        return Span(f"charge {charge.id}", operation, model, charge.started, end, attributes, error)


def _tool_call(number: int, used: ToolUsed) -> Span:
    name = tool_name(used)
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
    if used.ok and used.served_by != used.tool:
        attributes["retinue.tool.served_by"] = used.served_by
    span = Span(f"tool {number}", "execute_tool", name, used.started, used.ended, attributes)
    if used.ok:
        span.result = used
    if used.code != "blocked":
        span.error = used.code or None
    return span


def _model_attributes(name: str) -> dict[str, Any]:
    # A charge holds no address, so a prefix that may be part of the name stays in it.
    provider, model = split_name(name, has_base_url=True)
    prefix = "openai_compatible" if provider is COMPATIBLE else name.partition(":")[0]
    return {"gen_ai.provider.name": _PROVIDERS.get(prefix, prefix), "gen_ai.request.model": model}


def _set_cause(span: Span, cause: str, reason: str | None) -> None:
    span.attributes["retinue.cause"] = cause
    span.error, span.reason = None if cause == "person" else cause, reason


def _close(span: Span) -> None:
    """Work that was interrupted has no end of its own, so it ends with its last child."""
    for child in span.children:
        _close(child)
    if span.error == "interrupted":
        span.end = max([span.end, *(child.end for child in span.children)])
    span.end = max(span.end, span.start)
