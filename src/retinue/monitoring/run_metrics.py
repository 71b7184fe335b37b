"""One run, reduced to counts and durations. Metrics, figures and alerts are all sums of these."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retinue.cost.budget import Cost
from retinue.cost.preview import Preview
from retinue.journal import step_ids
from retinue.journal.costs import CostTally
from retinue.journal.reader import RunReader
from retinue.journal.records import RunEnded, RunStarted
from retinue.journal.replies import failure_in
from retinue.journal.topics import PENDING, PLANS, RECALLS, WARNINGS
from retinue.protocol.errors import Stop
from retinue.protocol.events import Charge, ToolUsed
from retinue.protocol.status import Cause, Status

# These say that the call was wrong or not allowed, and nothing about the tool's health.
_REFUSAL_CODES = {"bad_arguments", "unknown_tool", "rejected", "forbidden", "blocked"}
_REFUSAL_CODES |= {f"http_{status}" for status in (400, 404, 409, 410, 422)}
_UNDECIDED = (Status.WAITING, Status.CANCELLED)

RESOLVED, DISMISSED = "resolved", "dismissed"
"""The final states that need no person. Either may go on after a dot, as in `resolved.refund`."""


class Key(NamedTuple):
    """What is counted."""

    family: str
    role: str = ""
    name: str = ""
    """A tool, a model, or a layer of memory."""
    outcome: str = ""


@dataclass
class RunMetrics:
    id: str
    team: str
    epoch: int
    at: float
    status: Status
    is_dry_run: bool
    cost: Cost
    start: RunStarted
    cause: Cause | None = None
    final_state: str | None = None
    resolved_tasks: Counter[str] = field(default_factory=Counter)
    """For each role. They have no output, so `counts` has them as failed."""
    asked_approval: bool = False
    """A person was asked to decide something. A question is for the user, and is not counted."""
    unpriced: set[str] = field(default_factory=set)
    """The models that it used, whose price is not known."""
    counts: Counter[Key] = field(default_factory=Counter)
    samples: defaultdict[Key, MutableSequence[float]] = field(
        default_factory=lambda: defaultdict(lambda: array("d"))
    )

    @property
    def is_decided(self) -> bool:
        """A run that waits, or that someone cancelled, has neither succeeded nor failed."""
        return self.status not in _UNDECIDED

    @property
    def has_succeeded(self) -> bool:
        return self.status is Status.COMPLETED or kind_of(self.final_state) == RESOLVED

    def add_seconds(self, key: Key, start: float, end: float) -> None:
        self.samples[key].append(max(end - start, 0))  # two machines' clocks may differ


def metrics_of(reader: RunReader) -> RunMetrics | None:
    """None while the run is going."""
    start, ending = reader.start, reader.state.ending
    if ending is None:
        return None
    cost, is_dry_run, costs = Cost(), start.dry_run is not None, CostTally()
    run = RunMetrics(
        start.id,
        start.team,
        ending.epoch,
        ending.at,
        ending.status,
        is_dry_run,
        cost,
        start,
        ending.cause,
    )
    run.asked_approval = any(each.kind != "question" for each in reader.each(PENDING))
    for each in reader.endings.values():
        if each.epoch <= ending.epoch:
            run.counts[Key("runs", outcome=each.status.value)] += 1
            if each.status not in _UNDECIDED:
                run.samples[Key("run_seconds")].append(each.seconds)
    _add_tasks(run, reader)
    if any(key.family == "tasks" and key.outcome == "failed" for key in run.counts):
        _add_states(run, reader, ending)
    for charge in reader.each_charge():
        costs.add(charge)
        _add_charge(run, reader, charge)
    run.cost = costs.total
    run.unpriced = _unpriced(run, reader)
    if ending.status is Status.COMPLETED:
        _add_preview(run, start.preview)
    for used in reader.each_tool():
        outcome = tool_outcome(used)
        run.counts[Key("tool_calls", used.role, tool_name(used), outcome)] += 1
        if outcome != "refused":
            run.add_seconds(Key("tool_seconds", name=used.tool), used.started, used.ended)
    for plan in reader.each(PLANS):
        run.counts[Key("plans", plan.role, outcome="valid" if plan.valid else "invalid")] += 1
    for read in reader.each(RECALLS):
        run.counts[Key("memory_reads", read.role, read.layer, "hit" if read.found else "miss")] += 1
    return run


def tool_name(used: ToolUsed) -> str:
    """A name that a model made up is content, and there is no end to such names."""
    return "(unknown)" if used.code == "unknown_tool" else used.tool


def tool_outcome(used: ToolUsed) -> str:
    if used.code in _REFUSAL_CODES:
        return "refused"
    if not used.ok:
        return "failed"
    return "fallback" if used.code or used.served_by != used.tool else "served"


def kind_of(state: str | None) -> str:
    return (state or "").partition(".")[0]


def _add_states(run: RunMetrics, reader: RunReader, ending: RunEnded) -> None:
    """Takes the name that a role put at the head of its own reason, which no other text can reach.

    The run's own reason will not do, since a topology may put an item's key before the role's.
    """
    stopped: dict[str, tuple[str, Stop]] = {}
    for task, reply in reader.each_reply():
        stopped.pop(task.id, None)
        if (stop := failure_in(reply)) and stop.cause is not Cause.CANCELLED:
            stopped[task.id] = reply.sender, stop
    states: dict[object, str] = {}
    for role, stop in stopped.values():
        name = re.escape(role)
        found = re.match(rf"(?:{name} failed: )?{name} ended in the state ([^:]+):", stop.reason)
        if found and stop.cause is Cause.FINAL_STATE:
            states[stop.handover or stop.reason] = states[stop.reason] = found[1]
    reached = [
        (role, states.get(stop.handover) or states.get(stop.reason))
        for role, stop in stopped.values()
    ]
    run.resolved_tasks.update(role for role, state in reached if kind_of(state) == RESOLVED)
    if ending.cause is Cause.FINAL_STATE:
        # One item or step does not speak for the run if others stopped in other ways.
        every = {state for _, state in reached}
        run.final_state = states.get(ending.reason) or (every.pop() if len(every) == 1 else None)


def _unpriced(run: RunMetrics, reader: RunReader) -> set[str]:
    """The preview tells of each role's first model, and a warning of any under the default cap."""
    used = {key.name for key, amount in run.counts.items() if key.family == "tokens" and amount}
    known = {row.model for row in run.start.preview.roles if not row.priced}
    known |= {text.partition(" has no known price, ")[0] for text in reader.each(WARNINGS)}
    return used & known


def _add_tasks(run: RunMetrics, reader: RunReader) -> None:
    for task, reply in reader.each_reply():
        if (failure := failure_in(reply)) and failure.cause.status in _UNDECIDED:
            continue
        outcome = "completed" if reply.type == "result" else "failed"
        run.counts[Key("tasks", reply.sender, outcome=outcome)] += 1
        began = reader.began(task, reader.owner_at(reply.at))
        run.add_seconds(Key("task_seconds", reply.sender), began, reply.at)


def _add_charge(run: RunMetrics, reader: RunReader, charge: Charge) -> None:
    role, name = charge.role, charge.name
    if charge.outcome != "free":
        run.counts[Key("spend_usd", role, name)] += charge.nanos
    if charge.kind != "model":
        return
    if charge.outcome == "settled":
        run.add_seconds(Key("model_seconds", name=name), charge.started, charge.ended)
        was_asked = name == reader.models.get(role) or step_ids.is_draft(charge.step)
        is_function = reader.models.get(role) is None  # its gateways have no fallback
        outcome = "answered" if was_asked or is_function else "fallback"
        outcome = "embedded" if reader.is_embedding(charge) else outcome
    else:
        outcome = "refused" if charge.outcome == "free" else "unconfirmed"
    run.counts[Key("model_requests", role, name, outcome)] += 1
    if charge.outcome != "free":
        run.counts[Key("tokens", role, name, "input")] += charge.usage.input_tokens
        run.counts[Key("tokens", role, name, "output")] += charge.usage.output_tokens


def _add_preview(run: RunMetrics, preview: Preview) -> None:
    """In dollars, or in tokens where the models are free."""
    actual, estimate = (
        (run.cost.usd, preview.usd) if preview.usd.expected else (run.cost.tokens, preview.tokens)
    )
    if estimate.expected:
        side = "below" if actual < estimate.low else "above" if actual > estimate.high else "within"
        run.counts[Key("previews", outcome=side)] += 1
        run.samples[Key("cost_over_preview")].append(float(actual) / float(estimate.expected))
