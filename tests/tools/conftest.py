from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("retinue.tools.attempts.FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
async def serve():
    """Starts loopback servers that record their requests and answer with `server.answer`."""
    started = []

    async def start():
        server = SimpleNamespace(requests=[], answer=lambda _: web.json_response({"id": 7}))

        async def handle(request):
            seen = SimpleNamespace(
                method=request.method,
                target=request.raw_path,
                headers=request.headers,
                body=await request.text(),
            )
            server.requests.append(seen)
            return server.answer(request)

        raw = RawTestServer(handle, host="127.0.0.1")
        await raw.start_server()
        started.append(raw)
        server.url, server.close = f"http://127.0.0.1:{raw.port}", raw.close
        return server

    yield start
    for raw in started:
        await raw.close()


@pytest.fixture
async def server(serve):
    return await serve()
