import pytest

from retinue.store import open_store


@pytest.fixture
async def store(store_location):
    store = await open_store(store_location)
    yield store
    await store.aclose()
