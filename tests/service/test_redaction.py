"""Nothing that leaves the server holds a detail that the hook masks."""

import re

import pytest
from fastapi.testclient import TestClient
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from retinue import Context, Effect, Pipeline, Role, role, tool
from retinue.monitoring import Tracing, feedback_on
from retinue.reports.listings import EXCERPT_CHARS
from retinue.service import Service
from retinue.testing import ScriptedModel, call_tool
from tests.service.support import HERE, echo, run

CARD = "4111 1111 1111 1111"
DETAILS = f"ann@example.com, +44 20 7946 0958, {CARD}"
TRACES = re.compile("ann@|7946 0958|4111 1111")


def everything_sent(http, id):
    paths = [f"/runs/{id}", f"/runs/{id}/events", f"/runs/{id}/report", "/runs", "/", "/metrics"]
    answers = [http.get(path) for path in paths]
    assert all(each.is_success for each in answers)
    return {path: each.text for path, each in zip(paths, answers, strict=True)}


@tool(effect=Effect())
def book(details: str) -> str:
    """Books."""
    return details


@tool(approval=True)
def charge(details: str) -> None:
    """Charges."""


@role(uses=[book, charge])
async def clerk(how: str, ctx: Context):
    await ctx.call(book, DETAILS)
    if how == "failed":
        raise ValueError(DETAILS)
    if how == "waiting":
        await ctx.call(charge, DETAILS)
    return {"ann@example.com": [DETAILS]}


@pytest.mark.parametrize("how", ["completed", "failed", "waiting"])
def test_outputs_events_and_reports_are_masked(serve, how):
    plain = serve(clerk)
    view = run(plain, how)
    assert view["status"] == how
    assert sum(bool(TRACES.search(t)) for t in everything_sent(plain, view["id"]).values()) == 3
    sent = everything_sent(serve(clerk, redact=True), view["id"])
    assert [path for path, text in sent.items() if TRACES.search(text)] == []
    assert sum("[email], [phone], [card]" in text for text in sent.values()) == 3


def test_a_report_masks_before_it_cuts(serve):
    http = serve(Pipeline(echo), redact=True)
    id = run(http, "x" * (EXCERPT_CHARS - 15) + f" {CARD} and more")["id"]
    assert not TRACES.search(http.get(f"/runs/{id}/report").text)


def test_no_token_is_streamed_past_a_hook_of_ones_own(serve):
    team = Role("writer", model=ScriptedModel(lambda _: "The word is plum"))
    http = serve(team, redact=lambda text: text.replace("plum", "[fruit]"))
    view = run(http, "plum", stream=True)
    assert view["output"] == "The word is [fruit]"
    assert not any("plum" in text for text in everything_sent(http, view["id"]).values())
    http.post(f"/runs/{view['id']}/feedback", json={"score": 1, "comment": "A plum"})
    assert feedback_on(http.runtime, view["id"])[0].comment == "A [fruit]"
    assert http.runtime.load(view["id"]).output == "The word is plum"


def test_a_hook_of_ones_own_reaches_traces_with_content():
    exporter = InMemorySpanExporter()
    service = Service(echo, redact=lambda text: text.replace("plum", "[fruit]"))
    app = service.app(None, ":memory:", after_run=[Tracing(exporter=exporter, content=True)])
    with TestClient(app, HERE) as http:
        run(http, "A plum for ann@example.com")
    sent = repr([dict(span.attributes) for span in exporter.get_finished_spans()])
    assert "A [fruit] for [email]" in sent
    assert "plum" not in sent


def test_a_tool_name_that_a_model_made_up_is_masked(serve):
    model = ScriptedModel([call_tool("ann@example.com"), "Done"])
    http = serve(Role("writer", model=model, tools=[book]), redact=True)
    assert not TRACES.search(str(everything_sent(http, run(http, "x")["id"])))
