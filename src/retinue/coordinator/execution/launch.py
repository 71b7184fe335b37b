"""Starts or resumes a run, having checked all that can be checked for free."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic_core import to_json

from retinue.blackboard.board import SEEDED_KEY, TASK, Board
from retinue.blackboard.pages import Spooled
from retinue.blackboard.values import Codec, Value
from retinue.coordinator.estimation.file_warnings import bare_paths
from retinue.coordinator.estimation.preview import make_estimator, preview_with_reuse, refusal_in
from retinue.coordinator.execution.compensation import (
    GivenUp,
    failure_being_undone,
    start_of_undoing,
)
from retinue.coordinator.execution.execution import Execution
from retinue.coordinator.execution.fingerprint import (
    changed_roles,
    definitions,
    fingerprint,
    require_same,
)
from retinue.coordinator.execution.retry import retry_record
from retinue.coordinator.execution.run_batches import ShuttingDown
from retinue.coordinator.execution.seeds import content_of, encoded
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.coordinator.reuse import Reuse
from retinue.coordinator.run import Run, load_run, undecided
from retinue.coordinator.runs import delete_run
from retinue.coordinator.workers.pool import WorkerPool
from retinue.cost.budget import Budget, updated_budget
from retinue.cost.history import History
from retinue.cost.preview import Preview
from retinue.journal import ownership, step_ids
from retinue.journal.fan_outs import ROW_WARNINGS
from retinue.journal.records import Decision, Owner, RunStarted, RunState
from retinue.journal.topics import DECISIONS, MESSAGES, warning
from retinue.memory.scope import Scope
from retinue.protocol.errors import BoardError, ConfigError, Stop, StoreError
from retinue.protocol.events import Event
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause, Status
from retinue.roles.role import declared_classes
from retinue.store.base import Record, Store
from retinue.store.journal import Journal, Superseded
from retinue.tools.controls import DryRun
from retinue.util.checks import require_list
from retinue.util.concurrency.threads import if_imported

MAX_CALLER_BYTES = 64 * 1024

_AFTER_A_LOSS = (
    "Redis lost writes before this run was resumed. Its cost may leave out calls that were paid "
    "for, and side effects from that time may have happened twice."
)
_TRACEPARENT_LENGTH = 55
_RUN_ID = re.compile(r"[\w.:@+=-]{1,128}")


class Approval(NamedTuple):
    request: str | None
    approved: bool
    text: str
    by: str = ""


class Resources(NamedTuple):
    """What the runs of one runtime share."""

    store: Store
    pool: WorkerPool
    history: History


@dataclass(frozen=True)
class RunInput:
    """A task, converted in the caller's thread so that later changes to it cannot reach the run."""

    seeds: Mapping[str, Value | Spooled]
    caller: Any
    scope: Scope
    digest: str
    source: str | None = None
    dry_run: DryRun | None = None
    traceparent: str | None = None
    reuse: bool = False
    repeat: int = 0
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, codec: Codec, task: Any, shared: Mapping[str, Any], scope: Scope, caller: Any = None
    ) -> RunInput:
        seeds, digest = {}, hashlib.sha256()
        shared = dict(shared)
        warnings = tuple(map(str, require_list(ROW_WARNINGS, shared.pop(ROW_WARNINGS, ()))))
        for name, value in sorted({**shared, TASK: task}.items()):
            try:
                seeds[name] = encoded(codec, value)
                digest.update(to_json(name))
                for content in content_of(seeds[name]):
                    digest.update(content)
            except BoardError as error:
                what = "The task" if name == TASK else f"The shared value {name!r}"
                raise ConfigError(f"{what} was refused. {error}") from None
        try:
            identity = Codec().encode(caller)
            is_fit = identity.shape is None and len(identity.dump()) <= MAX_CALLER_BYTES
        except BoardError:
            is_fit = False
        if not is_fit:
            raise ConfigError(f"caller= takes plain JSON of at most {MAX_CALLER_BYTES // 1024} KB.")
        digest.update(identity.dump())
        if scope:
            digest.update(to_json(scope))
        return cls(seeds, identity.data, scope, digest.hexdigest(), warnings=warnings)


class Launch:
    def __init__(
        self,
        resolved: ResolvedTeam,
        run_id: str | None,
        budget: Budget | None,
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        if not (run_id is None or (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id))):
            raise ConfigError(
                f"A run id is 1 to 128 letters, digits or any of _.:@+=-, not {run_id!r}."
            )
        self.resolved = resolved
        self.codec = Codec()
        self.codec.types |= declared_classes(resolved.roles.values())
        self.is_named = run_id is not None
        self.run_id = (
            run_id or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        )
        self._budget = budget
        self._listener = listener
        self.has_executed = False
        """False if all that it did was to find the run completed."""
        self._execution: Execution | None = None
        self._loading: asyncio.Task[None] | None = None
        self._is_cancelled = self._is_shutdown = False

    def cancel(self, is_shutdown: bool = False) -> None:
        self._is_cancelled = True
        self._is_shutdown |= is_shutdown
        if self._loading:
            self._loading.cancel()
        if self._execution:
            cancelled = Stop(Cause.CANCELLED, "The run was cancelled.")
            self._execution.interrupt(ShuttingDown() if self._is_shutdown else cancelled)

    async def start(self, resources: Resources, inputs: RunInput) -> Run[Any]:
        store, pool, history = resources
        while True:
            if self.is_named and (state := await ownership.find_state(store, self.run_id)):
                if state.start.task_digest != inputs.digest:
                    raise ConfigError(
                        f"Run {self.run_id} already exists with another task, shared value, "
                        "caller, user or conversation. Use a new run_id."
                    )
                return await self.resume(resources)
            self.resolved.keys()  # a missing one is reported without waiting for Ray
            pool.start()
            estimator = await make_estimator(
                self.resolved,
                store,
                history,
                inputs.seeds,
                self._budget,
                inputs.scope,
                inputs.caller,
            )
            reuse = Reuse.of(store, self.run_id, self.resolved, inputs.seeds, inputs, self._budget)
            start = self._started(inputs, await preview_with_reuse(estimator, reuse, self._budget))
            state = RunState(start, Owner.after(0, self._budget, store.losses), None)
            execution = Execution(store, pool, estimator, reuse, self.codec, state, self._listener)
            first = [ownership.start_record(start), *map(warning, inputs.warnings)]
            first += map(warning, bare_paths(estimator))
            for name, value in inputs.seeds.items():
                ref = ContextRef(namespace=name, key=SEEDED_KEY)
                first += execution.board.stage(ref, value, step_ids.ROOT)
                if isinstance(value, Value):
                    execution.board.remember(ref, value)
            paged = [each for each in inputs.seeds.values() if isinstance(each, Spooled)]
            refusal = refusal_in(start.preview, estimator)
            if run := await self._take(execution, state, first, refusal, paged):
                return run
            self.is_named = True

    async def resume(
        self,
        resources: Resources,
        approval: Approval | None = None,
        *,
        retry_failed: bool = False,
        undo: bool = False,
    ) -> Run[Any]:
        store, pool, history = resources
        board = Board(Journal(store, self.run_id), self.codec)
        while True:
            state = await ownership.load_state(store, self.run_id)
            require_same(self.run_id, state.start.fingerprint, self.resolved.team)
            if undo:
                await _require_stopped(store, state)
            if approval and state.ending and state.ending.status is Status.CANCELLED:
                raise ConfigError(f"Run {self.run_id} was cancelled. Resume it first.")
            if approval and approval.request is None:  # the one open now, never a later one
                approval = approval._replace(request=(await _decision(board.journal, approval)).id)
            if approval and await ownership.is_at_work(store, state):
                # Taking over would cut off the calls that it has under way.
                if self._is_cancelled:
                    raise asyncio.CancelledError
                await asyncio.sleep(ownership.POLL)
                continue
            decided = [await _decision(board.journal, approval)] if approval else []
            decisions = [DECISIONS.record(each.id, each) for each in decided]
            retry = await retry_record(board, state, self.resolved.roles) if retry_failed else None
            changes = await changed_roles(board.journal, state.start, self.resolved)
            if state.ending and state.ending.status is Status.COMPLETED and not retry:
                run = await load_run(board, state)
                run.warnings = tuple(dict.fromkeys([*run.warnings, *changes]))
                return run
            decisions += [*map(warning, changes), *filter(None, [retry])]
            if state.owner.losses != store.losses:
                decisions.append(warning(_AFTER_A_LOSS))
            budget, scope = updated_budget(state.owner.budget, self._budget), state.start.scope
            names = (*state.start.shared, TASK)
            seeds = {
                name: await board.open(ContextRef(namespace=name, key=SEEDED_KEY)) for name in names
            }
            self.resolved.check(budget, state.start.shared)
            estimator = await make_estimator(
                self.resolved, store, history, seeds, budget, scope, state.start.caller
            )
            reuse = Reuse.of(store, self.run_id, self.resolved, seeds, state.start, budget)
            refusal: Stop | None = None
            if undo:
                refusal = GivenUp()
                decisions = [start_of_undoing(refusal)]
            elif not await board.journal.all(MESSAGES, last=1):
                refusal = await failure_being_undone(board.journal)
                refusal = refusal or refusal_in(
                    await preview_with_reuse(estimator, reuse, budget), estimator
                )
            state = replace(state, owner=Owner.after(state.owner.epoch, budget, store.losses))
            execution = Execution(
                store,
                pool,
                estimator,
                reuse,
                self.codec,
                state,
                self._listener,
                calls_models=not undo,
            )
            if taken := await self._take(execution, state, decisions, refusal):
                return taken

    def _started(self, inputs: RunInput, preview: Preview) -> RunStarted:
        resolved = self.resolved
        wordings = {
            name: resolved.history_key(role).wording for name, role in resolved.roles.items()
        }
        return RunStarted(
            id=self.run_id,
            team=resolved.team.name,
            at=time.time(),
            nonce=secrets.token_hex(8),
            task_digest=inputs.digest,
            fingerprint=fingerprint(resolved.team),
            shared=tuple(name for name in inputs.seeds if name != TASK),
            caller=inputs.caller,
            source=inputs.source,
            preview=preview,
            scope=inputs.scope,
            has_memory=bool(inputs.scope) or any(role.memory for role in resolved.roles.values()),
            instructions={name: digest for name, digest in wordings.items() if digest},
            definitions=definitions(resolved),
            reuse=inputs.reuse,
            repeat=inputs.repeat,
            dry_run=inputs.dry_run,
            traceparent=inputs.traceparent and inputs.traceparent[:_TRACEPARENT_LENGTH],
        )

    async def _take(
        self,
        execution: Execution,
        state: RunState,
        first: list[Record],
        refusal: Stop | None,
        paged: Sequence[Spooled] = (),
    ) -> Run[Any] | None:
        """None if another process took the run first."""
        store = execution.journal.store
        try:
            if self._is_cancelled:
                raise asyncio.CancelledError
            if refusal is None or isinstance(refusal, GivenUp):  # undoing needs the roles
                self._loading = asyncio.create_task(execution.open())
                await self._loading
            if paged:
                self._loading = asyncio.create_task(_put_pages(execution.board, state, paged))
                try:
                    await self._loading
                except Superseded:
                    return None
                except (asyncio.CancelledError, StoreError):
                    if not self.is_named:  # so no other process has it, and none can go on with it
                        with suppress(StoreError):
                            await delete_run(store, self.run_id)
                    raise
            is_ours, _ = await asyncio.gather(
                ownership.claim(store, self.run_id, state.owner, first),
                ownership.list_run(store, state.start),
            )
            if not is_ours:
                return None
            self._execution, self.has_executed = execution, True
            if self._is_cancelled:
                self.cancel()
            return await execution.run(refusal)
        finally:
            execution.close()
            self._execution = self._loading = None


async def _put_pages(board: Board, state: RunState, paged: Sequence[Spooled]) -> None:
    """Before the run exists, so that none lacks part of its task. Listed, they can be pruned."""
    await ownership.list_run(board.journal.store, state.start)
    for each in paged:
        await board.put_pages(each)


def callers_trace() -> str | None:
    """The span that is current in this thread, if the application uses OpenTelemetry."""
    otel = if_imported("opentelemetry.trace")
    if otel and (span := otel.get_current_span().get_span_context()).is_valid:
        return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return os.environ.get("TRACEPARENT")


async def _require_stopped(store: Store, state: RunState) -> None:
    if state.ending and state.ending.status is Status.COMPLETED:
        raise ConfigError(f"Run {state.start.id} completed. Only a run that stopped can be undone.")
    if await ownership.is_at_work(store, state):
        raise ConfigError(f"Run {state.start.id} is still running. Cancel it first.")


async def _decision(journal: Journal, approval: Approval) -> Decision:
    wanted, approved, text, by = approval
    pending = await undecided(journal)
    matches = [each for each in pending if wanted in (None, each.id)]
    if len(matches) != 1:
        ids = ", ".join(each.id for each in pending[:10])
        if not pending:
            raise ConfigError(f"Run {journal.run_id} is not waiting for a decision.")
        problem = f"has no open request {wanted!r}" if wanted else "has several open requests"
        raise ConfigError(f"Run {journal.run_id} {problem}. Name one of: {ids}.")
    if matches[0].kind == "question" and approved and not text:
        raise ConfigError(f"The request is a question, so it needs an answer: {matches[0].text}")
    return Decision(matches[0].id, approved, text, time.time(), by)
