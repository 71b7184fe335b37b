"""A server that redacts shows no half of a detail in a warning, a reason or a handover."""

import pytest

from retinue import FanOut, Limits, Role, role, tool
from retinue.testing import ScriptedModel, call_tool
from tests.service.support import run
from tests.transcript.test_cut_details import DETAILS, HALF, crossing


def check(http, task):
    id = run(http, task)["id"]
    for path in ("", "/page", "/report"):
        response = http.get(f"/runs/{id}{path}")
        assert response.status_code == 200 and not HALF.search(response.text), path
    assert "[cut]…" in response.text


@pytest.mark.parametrize("detail", DETAILS)
@pytest.mark.parametrize("on_error", ["keep", "fail"])
def test_the_keys_and_reasons_of_failed_items(serve, detail, on_error):
    @role
    def broken(shift):
        raise ValueError("z" * shift + f" {detail}," * 200)

    http = serve(FanOut(broken, on_error=on_error), redact=True)
    check(http, {f"{crossing(detail, 37)[:70]} {n}": n for n in range(30)})


@pytest.mark.parametrize("detail", DETAILS)
def test_the_steps_of_a_handover(serve, detail):
    @tool
    def send(text: str) -> str:
        """Sends."""
        return "Not sent"

    model = ScriptedModel(lambda _: call_tool("send", text=crossing(detail, 138)))
    check(
        serve(Role("agent", model=model, tools=[send], limits=Limits(steps=2)), redact=True), "Go"
    )
