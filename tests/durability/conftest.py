import asyncio
from contextlib import contextmanager

import pytest

from retinue import Runtime, StoreError
from retinue.store.sqlite import SqliteStore


@pytest.fixture
def open_runtime(tmp_path):
    """Makes runtimes that share nothing but a store, as separate processes would."""
    made = []

    def make(store=tmp_path / "store", **options):
        made.append(Runtime(ray=None, store=store, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def crash(monkeypatch):
    """Within `with crash(when)`, SQLite takes no write from the first batch that `when` picks.

    That leaves the store exactly as the death of the process at that moment would.
    """

    @contextmanager
    def crash(when):
        apply, lost = SqliteStore._apply, []

        async def apply_until_the_crash(store, batch):
            if lost or when([entry for commit in batch for entry in commit.records]):
                lost.append(batch)
                await asyncio.sleep(0)
                raise StoreError("The process has died.")
            return await apply(store, batch)

        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "_apply", apply_until_the_crash)
            yield lost

    return crash
