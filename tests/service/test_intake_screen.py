"""The intake's own screen."""

import pytest

from retinue import Budget, ConfigError, NearCopies
from retinue.monitoring import stats
from retinue.service import Intake, Lane
from retinue.testing import ScriptedModel
from tests.screening.support import Recorder, by_word
from tests.service.support import ANN, BOB, CLIENTS, RIVAL, echo, ended, run
from tests.service.test_drift import answer, say
from tests.service.test_examples import ACCOUNT, BILLING, DELIVERY, OFF_TOPIC, choosing, lanes


@pytest.fixture
def desk(serve):
    def desk(model, *checks, clients=None, ray=None, redact=False, **options):
        intake = Intake(model, screen=checks or [by_word], hand_over="people", **options)
        every = [*lanes(), Lane(echo, name="people", examples=["Let me talk to a human."])]
        return serve(every, intake=intake, clients=clients, ray=ray, redact=redact)

    return desk


def outcome(view):
    return view["status"], view["cause"], view["lane"]


@pytest.mark.parametrize(
    "request_",
    [
        {"task": f"{OFF_TOPIC} BLOCK"},
        {"task": "Far too long to read. " * 200 + "BLOCK"},
        {"task": OFF_TOPIC, "history": [{"role": "user", "content": "BLOCK"}]},
    ],
)
def test_a_blocked_request_reaches_no_model_and_no_lane(desk, request_):
    model = choosing("billing")
    view = run(desk(model), **request_)
    assert outcome(view) == ("failed", "blocked", None)
    assert view["reason"].startswith("intake's screen blocked")
    assert not model.prompts


def test_what_the_examples_sort_is_screened_too_with_no_model_call(desk):
    check = Recorder(lambda text: by_word("BLOCK") if text == DELIVERY else None)
    http = desk(choosing("account"), check)
    view = run(http, BILLING)
    assert (view["lane"], view["sorted_by"], view["cost"]["calls"]) == ("billing", "examples", 0)
    assert outcome(run(http, DELIVERY)) == ("failed", "blocked", None)
    assert run(http, DELIVERY, lane="delivery")["output"] == DELIVERY
    assert check.seen == [(None, BILLING), (None, DELIVERY)]


def test_drift_is_still_confirmed(desk):
    http = desk(choosing("billing"), confirm_drift=True)
    view = say(http, BILLING, DELIVERY, ACCOUNT)
    assert answer(http, view, "no")["lane"] == "delivery"


def test_a_flag_is_shown_with_the_request(desk):
    http = desk(choosing("billing"), redact=True)
    view = run(http, f"{OFF_TOPIC} FLAG ann@example.com")
    assert view["status"] == "completed"
    (warning,) = view["warnings"]
    assert warning.startswith("intake's screen flagged the task")
    page = http.get(f"/runs/{view['id']}/page").text
    assert "screen flagged the task" in page
    assert "ann@example.com" not in page + warning


@pytest.mark.parametrize(
    ("verb", "expected"),
    [("approve", ("completed", None, "billing")), ("reject", ("failed", "rejected", None))],
)
def test_a_held_request_waits_over_a_restart(desk, verb, expected):
    model = choosing("billing")
    http = desk(model, clients=CLIENTS)
    held = run(http, f"{OFF_TOPIC} ASK", BOB)
    assert (held["pending"][0]["kind"], model.prompts) == ("screen", [])
    assert http.post(f"/runs/{held['id']}/approve", json={}, headers=BOB).status_code == 403
    http.stop()
    http = desk(model, clients=CLIENTS)
    assert http.post(f"/runs/{held['id']}/{verb}", json={}, headers=ANN).is_success
    assert outcome(ended(http, held["id"], BOB)) == expected


def test_the_answer_to_its_question_is_screened(desk):
    model = choosing("billing", 0.1)
    http = desk(model)
    assert outcome(answer(http, run(http, OFF_TOPIC), "BLOCK")) == ("failed", "blocked", None)
    assert len(model.prompts) == 1


def test_a_request_that_was_not_screened_is_not_handed_over(desk):
    http = desk(choosing("billing"), lambda text: 1 / 0)
    view = run(http, OFF_TOPIC)
    assert outcome(view) == ("failed", "error", None)
    assert "ZeroDivisionError" in view["warnings"][0]


def test_only_the_model_needs_the_budget(desk):
    http = desk(choosing("account"), budget=Budget(tokens=1), confirm_drift=True)
    assert answer(http, say(http, BILLING, DELIVERY, ACCOUNT), "yes")["lane"] == "account"
    assert outcome(run(http, "BLOCK")) == ("failed", "blocked", None)
    assert outcome(run(http, OFF_TOPIC)) == ("failed", "budget", None)


@pytest.mark.parametrize("reply", ["No JSON", {"lane": "billing", "confidence": 0}])
def test_one_that_passed_is_handed_over_if_the_model_cannot_choose(desk, reply):
    view = run(desk(ScriptedModel(lambda _: reply), ask=False), OFF_TOPIC)
    assert (view["lane"], view["sorted_by"], view["output"]) == ("people", "hand_over", OFF_TOPIC)


def test_near_copies_are_kept_apart_by_tenant(desk):
    http = desk(choosing("billing"), by_word, NearCopies(), clients=CLIENTS)
    assert run(http, f"{OFF_TOPIC} BLOCK", ANN)["cause"] == "blocked"
    assert "near-copy" in run(http, f"{OFF_TOPIC} block", BOB)["reason"]
    assert run(http, f"{OFF_TOPIC} block", RIVAL)["status"] == "completed"


@pytest.mark.slow
def test_on_ray(desk, local_ray):
    http = desk(choosing("account"), ray="local")
    assert outcome(run(http, "BLOCK")) == ("failed", "blocked", None)
    assert run(http, BILLING)["sorted_by"] == "examples"


def test_the_funnel_names_the_block(desk):
    http = desk(choosing("billing"))
    run(http, "BLOCK")
    praised = run(http, BILLING)["id"]  # the funnel is shown once a turn has been judged
    assert http.post(f"/runs/{praised}/feedback", json={"score": 1}).is_success
    assert "blocked" in repr(stats(http.runtime).funnel)


def test_a_bad_check_is_refused_at_once():
    with pytest.raises(ConfigError, match="The intake's screen takes"):
        Intake(choosing("billing"), screen=["password"])
