"""A runtime's inner side: its event loop, its store and its pool of workers."""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from retinue import store as stores
from retinue.blackboard.values import Codec
from retinue.coordinator.estimation.preview import make_estimator, make_preview, preview_with_reuse
from retinue.coordinator.estimation.savings import advise
from retinue.coordinator.execution.launch import (
    Approval,
    Launch,
    Resources,
    RunInput,
    callers_trace,
)
from retinue.coordinator.execution.seeds import read_task
from retinue.coordinator.hooks import AfterRunHooks
from retinue.coordinator.memory import erasure
from retinue.coordinator.ray.pool import RayPool
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.coordinator.reuse import Reuse
from retinue.coordinator.run import Run
from retinue.coordinator.stream import FORKED, Handle, Stream, awaited, awaiting_loop
from retinue.coordinator.workers.pool import LocalPool, WorkerPool
from retinue.cost.advice import Advice, advised
from retinue.cost.budget import Budget
from retinue.cost.history import History
from retinue.cost.preview import Preview
from retinue.memory.knowledge import Knowledge, KnowledgeRequest
from retinue.memory.scope import Scope
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError, StoreError
from retinue.protocol.events import Event
from retinue.roles.prompting.history import TASK_IS_MESSAGES, looks_like_messages, with_history
from retinue.roles.role import Role
from retinue.roles.team import Team, first_reader
from retinue.store.base import Store
from retinue.store.sqlite import MEMORY
from retinue.tools.controls import DryRun
from retinue.util.checks import require_count, require_type
from retinue.util.concurrency.tasks import callers_loop, contain_exits

T = TypeVar("T")

logger = logging.getLogger("retinue")


class NestedRunError(ConfigError):
    """A run was started from inside another, where no budget would cover it."""


class Driver:
    """Any thread may call it. The work is done on its own event loop."""

    awaited = staticmethod(awaited)

    def __init__(
        self, ray: str | None, location: str, models: Mapping[str, Model], hooks: AfterRunHooks
    ) -> None:
        self.location = location
        self.models = models
        """The models that stand in for roles' own, by the role's name."""
        self.store: Store | None = None
        """None until something has opened it."""
        self.is_closing = False
        self._ray = ray
        self._hooks = hooks
        self._history = History()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._opening = asyncio.Lock()
        self._pool: WorkerPool | None = None
        self._launches: dict[Launch, asyncio.Task[Any]] = {}
        self._is_closed = False
        self._pid: int | None = None
        """The process that started the loop. A forked child does not have its thread."""

    def close(self) -> None:
        if self._is_inherited:
            return
        with self._lock:
            if self.is_closing:
                return
            self.is_closing, self._is_closed = True, self._loop is None
        if self._loop is None or self._thread is None:
            return
        atexit.unregister(self.close)
        try:
            asyncio.run_coroutine_threadsafe(self._aclose(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            if self._pool:
                self._pool.disconnect()

    def preview(
        self,
        team: Team,
        task: Any,
        budget: Budget | None = None,
        shared: Mapping[str, Any] | None = None,
        runs: int = 1,
        user: str | None = None,
        conversation: str | None = None,
        caller: Any = None,
        reuse: bool = False,
        repeat: int = 0,
        history: object = None,
    ) -> Preview:
        require_count("runs", runs)
        resolved = ResolvedTeam(team, self.models)
        resolved.check(budget, shared := with_history(_as_shared(shared), history))
        task = read_task(codec := Codec(), team, task)
        inputs = RunInput.of(codec, task, shared, Scope(user, conversation), caller)
        inputs = replace(inputs, reuse=require_type("reuse", reuse, bool), repeat=repeat)

        async def preview() -> tuple[Preview, Advice]:
            store = await self.open_store() if stores.exists(self.location) else None
            estimator = await make_estimator(
                resolved, store, self._history, inputs.seeds, budget, inputs.scope, inputs.caller
            )
            if store is None:
                made = make_preview(estimator, budget, runs)
            else:
                earlier = Reuse.of(store, "", resolved, inputs.seeds, inputs, budget)
                made = await preview_with_reuse(estimator, earlier, budget, runs)
            return made, advise(estimator, self._history, made, budget)

        made, advice = self.submit(preview).result()
        warnings = (*made.warnings, *_task_warnings(team, task))
        return advised(replace(made, warnings=warnings), advice)

    def start(
        self,
        team: Team[T],
        task: Any,
        listener: Callable[[Event], None] | None = None,
        *,
        budget: Budget | None = None,
        shared: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        caller: Any = None,
        user: str | None = None,
        conversation: str | None = None,
        source: str | None = None,
        dry_run: DryRun | None = None,
        traceparent: str | None = None,
        reuse: bool = False,
        repeat: int = 0,
        history: object = None,
    ) -> Handle[T]:
        launch = Launch(ResolvedTeam(team, self.models), run_id, budget, listener)
        launch.resolved.check(budget, shared := with_history(_as_shared(shared), history))
        task = read_task(launch.codec, team, task)
        inputs = RunInput.of(launch.codec, task, shared, Scope(user, conversation), caller)
        inputs = replace(inputs, warnings=(*inputs.warnings, *_task_warnings(team, task)))
        traceparent = traceparent or callers_trace()
        inputs = replace(inputs, source=source, dry_run=dry_run, traceparent=traceparent)
        inputs = replace(inputs, reuse=require_type("reuse", reuse, bool), repeat=repeat)
        return self.launch(launch, partial(launch.start, inputs=inputs))

    def stream(self, team: Team[T], task: Any, **options: Any) -> Stream[T]:
        return Stream(partial(self.start, team, task, **options))

    def resume(
        self,
        team: Team[T],
        run_id: str,
        approval: tuple[str | None, bool, str, str] | None = None,
        listener: Callable[[Event], None] | None = None,
        *,
        budget: Budget | None = None,
        **options: Any,
    ) -> Handle[T]:
        launch = Launch(ResolvedTeam(team, self.models), run_id, budget, listener)
        return self.launch(
            launch, partial(launch.resume, approval=approval and Approval(*approval), **options)
        )

    def consult(
        self,
        knowledge: Knowledge,
        request: KnowledgeRequest,
        user: str | None,
        budget: Budget | None,
        on_document: Callable[[], None] | None = None,
    ) -> Any:
        scope = Scope(user)

        async def consult() -> Any:
            service = (await self._open_pool(await self.open_store())).memory_services.knowledge
            return await service.serve_alone(knowledge, request, scope, budget, on_document)

        return self.submit(consult).result()

    def launch(
        self, launch: Launch, begin: Callable[[Resources], Awaitable[Run[Any]]]
    ) -> Handle[Any]:
        loop = None if self._ray else awaiting_loop.get()

        async def run() -> Run[Any]:
            awaiting_loop.set(None)  # a run that an `after_run` function starts has its own caller
            callers_loop.set(loop)
            task = asyncio.current_task()
            assert task is not None
            if self.is_closing:
                raise ConfigError(_CLOSED)
            self._launches[launch] = task
            try:
                store = await self.open_store()
                ended = await begin(Resources(store, await self._open_pool(store), self._history))
                if launch.has_executed:
                    self._hooks.add(ended)
                return ended
            except asyncio.CancelledError:
                raise ConfigError("The run was cancelled before it started.") from None
            finally:
                del self._launches[launch]

        def cancel(is_shutdown: bool = False) -> None:
            if self._loop and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(launch.cancel, is_shutdown)

        return Handle(launch.run_id, self.submit(run), cancel)

    def forget(self, user: str) -> list[str]:
        async def forget(store: Store) -> list[str]:
            if store is not self.store:
                return []
            service = (await self._open_pool(store)).memory_services.knowledge
            return await erasure.forget_user(store, service, user)

        return self.with_store(forget)

    def with_store(
        self, act: Callable[..., Awaitable[T]], *arguments: Any, create: bool = False
    ) -> T:
        """Waits for `act(store, *arguments)`. Looking at a store does not create it."""

        async def with_store() -> T:
            exists = create or self.store or stores.exists(self.location)
            store = await (self.open_store() if exists else stores.open_store(MEMORY))
            return await act(store, *arguments)

        return self.submit(with_store).result()

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if self._is_inherited:
            raise ConfigError(FORKED)
        if threading.current_thread() is self._thread:
            raise NestedRunError(NOT_FROM_A_ROLE)
        with self._lock:
            if self._is_closed:
                raise ConfigError(_CLOSED)
            if self._loop is None:
                self._pid = os.getpid()
                self._loop = asyncio.new_event_loop()
                self._loop.call_soon(contain_exits)
                self._thread = threading.Thread(
                    target=self._loop.run_forever, name="retinue", daemon=True
                )
                self._thread.start()
                atexit.register(self.close)
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    @property
    def _is_inherited(self) -> bool:
        return self._pid not in (None, os.getpid())

    async def open_store(self) -> Store:
        if self.store is None:
            async with self._opening:
                self.store = self.store or await stores.open_store(self.location)
        return self.store

    async def _open_pool(self, store: Store) -> WorkerPool:
        if self._pool is None:
            self._pool = (
                RayPool(store, self._ray, self._close_before_ray) if self._ray else LocalPool(store)
            )
            with suppress(StoreError):  # advice is no reason to fail; the run waits out an outage
                for risk in await store.risks():
                    logger.warning(risk)
        return self._pool

    def _close_before_ray(self) -> None:
        """Exit handlers run in reverse, and Ray has just added its own."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    async def _aclose(self) -> None:
        for launch in self._launches:
            launch.cancel(is_shutdown=True)
        if self._launches:
            await asyncio.wait(self._launches.values())
        await self._hooks.drain()  # these may still use the runtime
        with self._lock:
            self._is_closed = True
        if self._pool:
            await self._pool.aclose()
        if self.store:
            await self.store.aclose()
        if leftover := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in leftover:
                task.cancel()
            await asyncio.wait(leftover, timeout=1)


_CLOSED = "This Runtime is closed."
NOT_FROM_A_ROLE = (
    "A role or a tool cannot start a run of its own, which would escape the budget. "
    "Use `await ctx.run(team, task)` in a function role."
)


def _task_warnings(team: Team, task: Any) -> list[str]:
    """A function or a fan-out may well be meant for a list of messages."""
    is_mistaken = looks_like_messages(task) and isinstance(first_reader(team), Role)
    return [TASK_IS_MESSAGES] if is_mistaken else []


def _as_shared(shared: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(shared, Mapping | None):
        raise ConfigError(f"shared= maps names to values, and is not a {type(shared).__name__}.")
    return shared or {}
