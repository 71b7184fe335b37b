"""Where runs happen, as users see it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Self

from retinue import store as stores
from retinue.coordinator import runs
from retinue.coordinator.driver import NOT_FROM_A_ROLE, Driver, NestedRunError
from retinue.coordinator.hooks import AfterRun, AfterRunHooks
from retinue.coordinator.memory import erasure
from retinue.coordinator.memory.turn_logs import sweep_turn_logs
from retinue.coordinator.run import Run
from retinue.coordinator.runs import RunSummary
from retinue.coordinator.switch_names import warn_if_unknown
from retinue.cost.budget import Account
from retinue.cost.corrections import Correction, correct, list_corrections
from retinue.cost.money import to_usd
from retinue.learning import evidence
from retinue.memory.scope import Scope
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError
from retinue.roles.execution.functions.own_threads import is_in_a_role
from retinue.store.base import Balance
from retinue.store.sqlite import MEMORY
from retinue.tools.controls import list_switches, set_switch
from retinue.util.checks import require_amount, require_count, require_type

_shared: dict[str, Runtime] = {}


class Runtime:
    """Where runs happen and are stored. Pass it as `runtime=`, and close it with `with`.

    It serves many runs at once, from any thread. Nothing is started until a run needs it.

    Args:
        ray: "local" starts Ray on this machine, an address joins a cluster, and None runs
            everything in this process.
        store: A folder, a `redis://` URL or, with `ray=None`, ":memory:". The default is the
            variable `RETINUE_STORE`, or else the folder `.retinue`.
        models: Models to use in place of the roles' own, by role name.
        after_run: Functions to call with each `Run` when it ends, such as a `Monitor`.
    """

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
        location = stores.locate(store)
        if location == MEMORY and ray is not None:
            raise ConfigError(
                f"Ray actors cannot share a {MEMORY!r} store. Use Runtime(ray=None), or a folder."
            )
        swaps = {name: Model.of(model) for name, model in (models or {}).items()}
        self._driver = Driver(ray, location, swaps, AfterRunHooks(after_run))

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
        self._driver.close()

    def runs(self, limit: int = 20) -> list[RunSummary]:
        """The latest runs in the store, newest first."""
        require_count("limit", limit)
        return self._driver.with_store(runs.list_runs, limit)

    def load(self, run_id: str) -> Run[Any]:
        """A stored run. An output whose class this process has not imported is plain JSON."""
        return self._driver.with_store(runs.open_run, run_id)

    def cancel(self, run_id: str) -> Run[Any]:
        """Stops a run, whichever process has it, and settles its ledger."""
        return self._driver.with_store(runs.cancel_run, run_id)

    def delete(self, run_id: str) -> None:
        """Deletes a run's content. The cost history and the accounts keep what it taught them."""
        self._driver.with_store(runs.delete_run, run_id)

    def prune(self, older_than: float) -> list[str]:
        """Deletes the runs that ended more than so many seconds ago, and gives their ids."""
        require_amount("older_than", older_than)
        self._driver.with_store(erasure.sweep_expired)
        pruned = self._driver.with_store(runs.prune_runs, older_than)
        self._driver.with_store(sweep_turn_logs)
        return pruned

    def forget(self, user: str) -> list[str]:
        """Erases all of a user's memory and their runs, and gives the runs' ids."""
        if Scope(user).user is None:
            raise ConfigError("forget() needs a user.")

        return self._driver.forget(user)

    def spent(self, account: Account) -> Decimal:
        """The dollars charged to an account in its present day or month."""
        balances = self._driver.with_store(lambda store: store.balances(account.space))
        return to_usd(balances.get(account.scope, Balance()).spent)

    def correct(self, account: Account, usd: float | Decimal, *, note: str = "") -> Correction:
        """Records that the provider billed `usd` in the account's present day or month."""
        require_type("The account", account, Account)
        require_amount("The bill in dollars", usd)
        require_type("note", note, str)
        return self._driver.with_store(correct, account, usd, note)

    def corrections(self, account: Account) -> list[Correction]:
        """The corrections of an account in all periods, oldest first."""
        require_type("The account", account, Account)
        return self._driver.with_store(list_corrections, account)

    def switch(self, name: str, on: bool) -> None:
        """Turns a tool, or "safe-mode", on or off for every process that uses this store."""
        self._driver.with_store(set_switch, name, on, create=True)
        self._driver.with_store(warn_if_unknown, name)

    def switches(self) -> dict[str, bool]:
        """Safe mode, and each tool that is off."""
        return self._driver.with_store(list_switches)

    def freeze_learning(self, frozen: bool = True, *, tenant: str | None = None) -> None:
        """Stops or restarts learning, for one tenant or for all. What is known stays in use."""
        require_type("frozen", frozen, bool)
        require_type("tenant", tenant, str | None)
        self._driver.with_store(evidence.set_frozen, frozen, tenant, create=True)

    def reset_learning(self, *, tenant: str | None = None) -> list[str]:
        """Deletes what was learned, for one tenant or for all, and gives the tenants' names."""
        require_type("tenant", tenant, str | None)
        return self._driver.with_store(evidence.reset, tenant)


def choose_runtime(given: Runtime | None) -> Runtime:
    """The runtime that was given, or else the one that calls without one share."""
    if is_in_a_role():
        raise NestedRunError(NOT_FROM_A_ROLE)
    if given is None:
        location = stores.locate(None)
        # No lock, which a forked child could find taken. A spare Runtime has started nothing.
        return _shared.get(location) or _shared.setdefault(
            location, Runtime(None if location == MEMORY else "local", location)
        )
    if not isinstance(given, Runtime):
        raise ConfigError(f"runtime= takes a Runtime, not {given!r}.")
    return given


def driver_of(runtime: Runtime) -> Driver:
    """The interface that Retinue's other packages use."""
    return runtime._driver
