"""`POST /runs/{id}/ask-again`."""

from retinue.monitoring import feedback_on
from tests.service.support import ANN, BOB, CLIENTS, RIVAL, cashier, run
from tests.teams.helpers import scripted


def again(http, id, who=None, comment="Too long.", **headers):
    path = f"/runs/{id}/ask-again?wait=30"
    return http.post(path, json={"comment": comment}, headers={**(who or {}), **headers})


def test_a_client_gets_another_answer_and_a_retry_is_harmless(serve):
    writer = scripted("writer", ["Long.", "Short."])
    http = serve(writer, clients=CLIENTS, redact=True)
    first = run(http, "Write.", BOB, conversation="c")
    key, comment = {"idempotency-key": "k"}, "Too long. Mail bob@example.com."
    second, retry = (again(http, first["id"], BOB, comment, **key) for _ in range(2))
    assert (second.status_code, second.json()["output"]) == (202, "Short.")
    assert (second.json()["conversation"], retry.json()["id"]) == ("c", second.json()["id"])
    assert http.get(second.url.join(second.headers["location"]), headers=BOB).status_code == 200
    assert [turn.text for turn in writer.model.prompts[1].turns][:2] == ["Write.", "Long."]
    (complaint,) = feedback_on(http.runtime, first["id"])
    assert (complaint.score, "bob@" in complaint.comment) == (0, False)


def test_only_its_own_user_may_ask(serve):
    http = serve(scripted("writer", ["Long."]), clients=CLIENTS)
    id = run(http, "Write.", BOB)["id"]
    assert [again(http, id, who).status_code for who in (ANN, RIVAL)] == [403, 404]
    assert [again(http, id, BOB, text).status_code for text in ("", " ")] == [422, 422]
    assert feedback_on(http.runtime, id) == []


def test_a_run_with_no_answer_is_refused(serve):
    http = serve(cashier)
    assert again(http, run(http, "Pay.")["id"]).status_code == 409
