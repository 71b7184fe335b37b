"""What people thought of a run, kept in its journal and attributed to a part of the team."""

from __future__ import annotations

import secrets
import time
from collections import Counter

from retinue.coordinator.learning import PLAN, learn_from
from retinue.coordinator.runtime import Runtime
from retinue.journal.feedback import FEEDBACK, Feedback, read_feedback
from retinue.journal.ownership import load_state
from retinue.journal.reader import RunReader, last_replies
from retinue.journal.replies import failure_in
from retinue.journal.topics import CHOICES, PLANS
from retinue.monitoring import prometheus
from retinue.monitoring.access import access_to
from retinue.monitoring.funnel.counters import update_turn
from retinue.monitoring.run_metrics import Key, RunMetrics, metrics_of, tool_outcome
from retinue.protocol.errors import ConfigError, clip
from retinue.protocol.status import Cause
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.util.hashing import digest

MAX_CHARACTERS = 4000
MAX_FOR_A_RUN = 100


def give_feedback(
    runtime: Runtime,
    run_id: str,
    score: float,
    *,
    about: str | None = None,
    comment: str = "",
    key: str | None = None,
) -> Feedback:
    """Stores a score for a run that has ended.

    Args:
        runtime: A runtime whose store holds the run.
        run_id: The run's `id`.
        score: From 0 (bad) to 1 (good). Under a half is a complaint.
        about: The part that it concerns: `plan`, `role:NAME` or `tool:NAME`. For a complaint
            without one, Retinue may infer it from the run.
        comment: Text to keep with the score.
        key: Makes it safe to send twice. Of several with one key, only the first is stored, and
            each call returns that one.
    """
    if not (isinstance(score, int | float) and 0 <= score <= 1):
        raise ConfigError(f"A score is a number from 0 (bad) to 1 (good), not {_shown(score)}.")
    require_text("A comment", comment)
    require_text("The key of feedback", "" if key is None else key)
    access = access_to(runtime)
    access(lambda store: load_state(store, run_id))  # refuses an unknown id
    reader = access(lambda store: RunReader.load(store, run_id))
    if reader is None or (run := metrics_of(reader)) is None:
        raise ConfigError(f"Run {run_id} has not ended, so it cannot take feedback yet.")
    # A plan from the cache was proposed in no answer.
    had_cached_plan = about == PLAN and any(c.kind == "cached_plan" for c in reader.each(CHOICES))
    parts = sorted(parts_of(run) | ({PLAN} if had_cached_plan else set()))
    if about is not None and about not in parts:
        raise ConfigError(
            f"{_shown(about)} had no part in run {run_id}. "
            f"Feedback on it can be about: {', '.join(parts) or 'the whole run only'}."
        )
    inferred = _likely_cause(reader) if about is None and score < 0.5 else None
    inferred = inferred if inferred in parts else None
    id = secrets.token_hex(8) if key is None else digest(key)
    new = Feedback(
        id, run_id, float(score), about or inferred, bool(inferred), comment, time.time()
    )
    stored = access(lambda store: _store(store, run, new))
    access(lambda store: learn_from(store, reader.state))
    update_turn(access, run)
    return stored


def feedback_on(runtime: Runtime, run_id: str) -> list[Feedback]:
    """The feedback that a run has been given, oldest first."""
    access = access_to(runtime)
    access(lambda store: load_state(store, run_id))
    return access(lambda store: read_feedback(store, run_id))


def parts_of(run: RunMetrics) -> set[str]:
    """What feedback on the run can be about."""
    parts = {f"role:{key.role}" for key in run.counts if key.role}
    parts |= {f"tool:{key.name}" for key in run.counts if key.family == "tool_calls"}
    return parts | {PLAN for key in run.counts if key.family == "plans"}


async def _store(store: Store, run: RunMetrics, new: Feedback) -> Feedback:
    earlier = {each.id: each for each in await read_feedback(store, run.id)}
    if new.id in earlier:
        return earlier[new.id]
    if len(earlier) >= MAX_FOR_A_RUN:
        raise ConfigError(f"Run {run.id} already has {MAX_FOR_A_RUN} pieces of feedback.")
    key = Key("feedback", name=new.about or "", outcome="bad" if new.is_complaint else "good")
    amounts = {} if run.is_dry_run else {prometheus.scope_of(run.team, key): 1}
    if await prometheus.add(store, run.id, FEEDBACK.record(new.id, new), amounts):
        return new
    return await Journal(store, run.id).get(FEEDBACK, new.id) or new


def _likely_cause(reader: RunReader) -> str | None:
    """The trouble that is furthest upstream, or else the role that replied last."""
    failing = Counter(
        used.tool
        for used in reader.tools
        if used.code and tool_outcome(used) in ("failed", "fallback")
    )
    if failing:
        return f"tool:{failing.most_common(1)[0][0]}"
    if not all(plan.valid for plan in reader.all(PLANS)):
        return PLAN
    for reply in last_replies(reader.replies).values():
        if (stop := failure_in(reply)) and stop.cause not in (Cause.PERSON, Cause.CANCELLED):
            return f"role:{reply.sender}"
    return f"role:{reader.replies[-1].sender}" if reader.replies else None


def require_text(label: str, text: object) -> None:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{label} is text of at most {MAX_CHARACTERS:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{label} holds bytes that are not Unicode text.") from None


def _shown(value: object) -> str:
    return clip(repr(value), 80)
