import pytest

from retinue.learning import ranking


@pytest.fixture(autouse=True)
def seeded():
    ranking.chance.seed(0)
