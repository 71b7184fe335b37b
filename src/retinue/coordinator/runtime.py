"""Where runs happen: an event loop, a store and a fleet of hosts."""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, Self, TypeVar

from retinue import store as stores
from retinue.blackboard.values import Codec
from retinue.coordinator import archive, forgetting
from retinue.coordinator.aftermath import Aftermath, AfterRun
from retinue.coordinator.archive import RunSummary
from retinue.coordinator.cast import Cast
from retinue.coordinator.containment import contain_exits
from retinue.coordinator.fleet import Fleet, LocalFleet, RayFleet
from retinue.coordinator.launch import Choice, Launch, Order, callers_trace
from retinue.coordinator.previewing import make_estimator, make_preview
from retinue.coordinator.run import Run
from retinue.coordinator.stream import Handle, Stream
from retinue.cost.budget import Account, Budget
from retinue.cost.history import History
from retinue.cost.money import to_usd
from retinue.cost.preview import Preview
from retinue.memory.knowledge import Knowledge, Request
from retinue.memory.scope import Scope
from retinue.models.model import Model
from retinue.protocol.checks import require_amount, require_count
from retinue.protocol.errors import ConfigError, StoreError
from retinue.protocol.events import Event
from retinue.roles.team import Team
from retinue.roles.work import inside_a_role
from retinue.store.base import Balance, Store
from retinue.store.sqlite import MEMORY
from retinue.tools.controls import Rehearsal, list_switches, set_switch

T = TypeVar("T")

logger = logging.getLogger("retinue")

_shared: dict[str, Runtime] = {}
_sharing = threading.Lock()


class Runtime:
    """Serves many runs at once, from any thread. Nothing is started until a run needs it."""

    def __init__(
        self,
        ray: str | None = "local",
        store: str | os.PathLike[str] | None = None,
        models: Mapping[str, Model | str] | None = None,
        *,
        after_run: Sequence[AfterRun] = (),
    ) -> None:
        if not (ray is None or (isinstance(ray, str) and ray)):
            raise ConfigError(f"ray= is 'local', a cluster's address or None, not {ray!r}.")
        self._ray = ray
        self._location = stores.locate(store)
        if self._location == MEMORY and ray is not None:
            raise ConfigError(
                f"Ray actors cannot share a {MEMORY!r} store. Use Runtime(ray=None), or a folder."
            )
        self._models = {name: Model.of(model) for name, model in (models or {}).items()}
        self._history = History()
        self._aftermath = Aftermath(after_run)
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._opening = asyncio.Lock()
        self._store: Store | None = None
        self._fleet: Fleet | None = None
        self._launches: dict[Launch, asyncio.Task[Any]] = {}
        self._is_closing = False
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Cancels the runs that are still going, and stops all that this runtime started."""
        with self._lock:
            if self._is_closing:
                return
            self._is_closing, self._is_closed = True, self._loop is None
        if self._loop is None or self._thread is None:
            return
        atexit.unregister(self.close)
        try:
            asyncio.run_coroutine_threadsafe(self._aclose(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            if self._fleet:
                self._fleet.disconnect()

    def runs(self, limit: int = 20) -> list[RunSummary]:
        """The latest runs in the store, newest first."""
        require_count("limit", limit)
        return self._with_store(archive.list_runs, limit)

    def load(self, run_id: str) -> Run[Any]:
        """A stored run. An output whose class this process has not imported is plain JSON."""
        return self._with_store(archive.open_run, run_id)

    def cancel(self, run_id: str) -> Run[Any]:
        """Stops a run, whichever process has it, and settles its ledger."""
        return self._with_store(archive.cancel_run, run_id)

    def delete(self, run_id: str) -> None:
        """Deletes a run's content. The cost history and the accounts keep what it taught them."""
        self._with_store(archive.delete_run, run_id)

    def prune(self, older_than: float) -> list[str]:
        """Deletes the runs that ended more than so many seconds ago, and gives their ids."""
        require_amount("older_than", older_than)
        self._with_store(lambda store, _: forgetting.sweep_expired(store), None)
        return self._with_store(archive.prune_runs, older_than)

    def forget(self, user: str) -> list[str]:
        """Erases a user's conversations, facts, passages and runs, and gives the runs' ids."""
        if Scope(user).user is None:
            raise ConfigError("forget() needs a user.")

        async def forget(store: Store, user: str) -> list[str]:
            if store is not self._store:
                return []
            librarian = (await self._open_fleet(store)).memories.librarian
            return await forgetting.forget_user(store, librarian, user)

        return self._with_store(forget, user)

    def spent(self, account: Account) -> Decimal:
        """The dollars charged to an account in its present day or month."""
        balances = self._with_store(lambda store, space: store.balances(space), account.space)
        return to_usd(balances.get(account.scope, Balance()).spent)

    def switch(self, name: str, on: bool) -> None:
        """Turns a tool, or "safe-mode", on or off for every process that uses this store."""

        async def switch() -> None:
            await set_switch(await self._open_store(), name, on)

        self._submit(switch).result()

    def switches(self) -> dict[str, bool]:
        """Safe mode, and each tool that is off."""
        return self._with_store(lambda store, _: list_switches(store), None)

    def _preview(
        self,
        team: Team,
        task: Any,
        budget: Budget | None = None,
        shared: Mapping[str, Any] | None = None,
        runs: int = 1,
        user: str | None = None,
        conversation: str | None = None,
    ) -> Preview:
        require_count("runs", runs)
        cast = Cast(team, self._models)
        cast.check(budget, _as_shared(shared))
        order = Order.of(Codec(), task, _as_shared(shared), Scope(user, conversation))

        async def preview() -> Preview:
            store = await self._open_store() if stores.exists(self._location) else None
            estimator = await make_estimator(
                cast, store, self._history, order.seeds, budget, order.scope
            )
            return make_preview(estimator, budget, runs)

        return self._submit(preview).result()

    def _start(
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
        rehearsal: Rehearsal | None = None,
        traceparent: str | None = None,
    ) -> Handle[T]:
        launch = Launch(Cast(team, self._models), run_id, budget, listener)
        launch.cast.check(budget, _as_shared(shared))
        order = Order.of(launch.codec, task, _as_shared(shared), Scope(user, conversation), caller)
        traceparent = traceparent or callers_trace()
        order = replace(order, source=source, rehearsal=rehearsal, traceparent=traceparent)
        return self._launch(launch, partial(launch.start, order=order))

    def _stream(self, team: Team[T], task: Any, **options: Any) -> Stream[T]:
        return Stream(partial(self._start, team, task, **options))

    def _resume(
        self,
        team: Team[T],
        run_id: str,
        choice: Choice | None = None,
        listener: Callable[[Event], None] | None = None,
        *,
        budget: Budget | None = None,
    ) -> Handle[T]:
        launch = Launch(Cast(team, self._models), run_id, budget, listener)
        return self._launch(launch, partial(launch.resume, choice=choice))

    def _consult(
        self,
        knowledge: Knowledge,
        request: Request,
        user: str | None,
        budget: Budget | None,
        on_document: Callable[[], None] | None = None,
    ) -> Any:
        scope = Scope(user)

        async def consult() -> Any:
            librarian = (await self._open_fleet(await self._open_store())).memories.librarian
            return await librarian.serve_alone(knowledge, request, scope, budget, on_document)

        return self._submit(consult).result()

    def _launch(
        self, launch: Launch, begin: Callable[[Store, Fleet, History], Awaitable[Run[Any]]]
    ) -> Handle[Any]:
        async def run() -> Run[Any]:
            task = asyncio.current_task()
            assert task is not None
            if self._is_closing:
                raise ConfigError(_CLOSED)
            self._launches[launch] = task
            try:
                store = await self._open_store()
                ended = await begin(store, await self._open_fleet(store), self._history)
                if launch.has_executed:
                    self._aftermath.add(ended)
                return ended
            except asyncio.CancelledError:
                raise ConfigError("The run was cancelled before it started.") from None
            finally:
                del self._launches[launch]

        def cancel() -> None:
            if self._loop and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(launch.cancel)

        return Handle(launch.run_id, self._submit(run), cancel)

    def _with_store(self, act: Callable[[Store, Any], Awaitable[T]], argument: Any) -> T:
        async def with_store() -> T:
            if self._store is None and not stores.exists(self._location):
                empty = await stores.open_store(MEMORY)  # looking creates nothing
                return await act(empty, argument)
            return await act(await self._open_store(), argument)

        return self._submit(with_store).result()

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if threading.current_thread() is self._thread:
            raise ConfigError(_NOT_FROM_A_ROLE)
        with self._lock:
            if self._is_closed:
                raise ConfigError(_CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.call_soon(contain_exits)
                self._thread = threading.Thread(
                    target=self._loop.run_forever, name="retinue", daemon=True
                )
                self._thread.start()
                atexit.register(self.close)
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    async def _open_store(self) -> Store:
        if self._store is None:
            async with self._opening:
                self._store = self._store or await stores.open_store(self._location)
        return self._store

    async def _open_fleet(self, store: Store) -> Fleet:
        if self._fleet is None:
            self._fleet = (
                RayFleet(store, self._ray, self._close_before_ray)
                if self._ray
                else LocalFleet(store)
            )
            with suppress(StoreError):  # advice is no reason to fail; the run waits out an outage
                for risk in await store.risks():
                    logger.warning(risk)
        return self._fleet

    def _close_before_ray(self) -> None:
        """Exit handlers run in reverse, and Ray has just added its own."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    async def _aclose(self) -> None:
        for launch in self._launches:
            launch.cancel()
        if self._launches:
            await asyncio.wait(self._launches.values())
        await self._aftermath.drain()  # these may still use the runtime
        with self._lock:
            self._is_closed = True
        if self._fleet:
            await self._fleet.aclose()
        if self._store:
            await self._store.aclose()
        if leftover := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in leftover:
                task.cancel()
            await asyncio.wait(leftover, timeout=1)


_CLOSED = "This Runtime is closed."
_NOT_FROM_A_ROLE = (
    "A role or a tool cannot start a run of its own, which would escape the budget. "
    "Use `await ctx.run(team, task)` in a function role."
)


def choose_runtime(given: Runtime | None) -> Runtime:
    """The runtime that was given, or else the one that calls without one share."""
    if inside_a_role.get():
        raise ConfigError(_NOT_FROM_A_ROLE)
    if given is None:
        location = stores.locate(None)
        with _sharing:
            if location not in _shared:
                _shared[location] = Runtime(None if location == MEMORY else "local", location)
            return _shared[location]
    if not isinstance(given, Runtime):
        raise ConfigError(f"runtime= takes a Runtime, not {given!r}.")
    return given


def _as_shared(shared: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(shared, Mapping | None):
        raise ConfigError(f"shared= maps names to values, and is not a {type(shared).__name__}.")
    return shared or {}
