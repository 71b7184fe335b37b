"""Remote embeddings go through the guard."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openai.types import CreateEmbeddingResponse

from retinue import Budget, ConfigError, Knowledge, Memory, Model, Price, RunIncomplete, role
from retinue.memory.knowledge import MINILM
from retinue.memory.local_embedder import local_embedder
from tests.memory.helpers import POLICIES, REFUND, assistant, last_prompt


class Endpoint(BaseHTTPRequestHandler):
    """Serves real vectors in the SDK's own format, last first, and bills a token a byte."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        assert (self.path, request["model"]) == ("/v1/embeddings", "small")
        status, body = self.server.faults.pop() if self.server.faults else self.answer(request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def answer(self, request):
        tokens = len("".join(request["input"]).encode())
        self.server.billed.append(tokens)
        vectors = enumerate(local_embedder(MINILM).embed(request["input"]).tolist())
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in vectors][::-1]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        response = CreateEmbeddingResponse(object="list", model="small", data=data, usage=usage)
        return 200, response.model_dump_json()

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.billed, server.faults = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(endpoint):
    return Knowledge("remote", embedder=Model("small", base_url=endpoint.url, price=Price(1, 0)))


def test_a_query_is_charged_to_the_role_and_counted_in_the_ceiling(
    runtime, remote, endpoint, quick_retries
):
    remote.add(POLICIES, runtime=runtime)
    endpoint.faults.append((429, '{"error": {"message": "Slow down."}}'))
    helper = assistant(knowledge=remote, timeout=60)
    run = helper.run(REFUND, runtime=runtime)
    assert "thirty days" in last_prompt(helper)
    assert endpoint.billed[len(POLICIES) :] == [len(REFUND)]
    assert run.cost_by_role["assistant"].usd * 10**6 == len(REFUND)
    assert 0 < run.preview.usd.expected < run.preview.usd.ceiling < math.inf


def test_nothing_is_sent_that_the_budget_cannot_pay(runtime, remote, endpoint):
    @role(memory=Memory(knowledge=remote))
    async def writer(documents, ctx):
        return await ctx.knowledge.add(documents)

    budget = Budget(usd=0.0001)
    with pytest.raises(RunIncomplete, match="the budget has"):
        remote.add({"long.md": "Many words. " * 50}, budget=budget, runtime=runtime)
    run = writer.run({"long.md": "Many words. " * 50}, budget=budget, runtime=runtime)
    assert run.status == "over_budget"
    assert math.isinf(run.preview.usd.ceiling)
    assert endpoint.billed == []


def test_an_unreadable_answer_is_charged_and_reported(runtime, remote, endpoint, quick_retries):
    endpoint.faults += [(200, '{"data": []}')] * 3
    run = assistant(knowledge=remote, timeout=60).run(REFUND, runtime=runtime)
    assert "cannot be read" in run.warnings[0]
    assert run.cost.unconfirmed == 3


def test_an_embedder_needs_a_price_and_a_key_before_anything_is_spent(runtime, endpoint):
    unpriced = assistant(knowledge=Knowledge("a", embedder=Model("small", base_url=endpoint.url)))
    with pytest.raises(ConfigError, match="no known price"):
        unpriced.run(REFUND, budget=Budget(usd=1), runtime=runtime)
    hosted = assistant(knowledge=Knowledge("b", embedder="openai:text-embedding-3-small"))
    assert hosted.preview(REFUND, runtime=runtime).usd.ceiling > 0
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        hosted.run(REFUND, runtime=runtime)
