import os

import pytest

from tests.monitoring.support import listening


@pytest.fixture(autouse=True)
def no_settings_for_opentelemetry(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OTEL_", "RETINUE_OTLP", "RETINUE_WEBHOOK")):
            monkeypatch.delenv(name)


@pytest.fixture
def listener():
    with listening() as listener:
        yield listener
