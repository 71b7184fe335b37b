"""A conversation that changes lane on two turns in a row."""

import pytest

from retinue import Role
from retinue.coordinator.runtime import driver_of
from retinue.service import Client, Intake, Lane
from retinue.service.jobs import runner
from tests.service.support import (
    ANN,
    BOB,
    CLIENTS,
    RIVAL,
    Turnstile,
    accept,
    echo,
    ended,
    run,
    until,
)
from tests.service.test_deleting import stored
from tests.service.test_examples import ACCOUNT, BILLING, DELIVERY, OFF_TOPIC, choosing, lanes


@pytest.fixture
def desk(serve, script):
    def desk(*answers, confirm_drift=True, hand_over=None, more=(), **options):
        intake = Intake(script(*answers), confirm_drift=confirm_drift, hand_over=hand_over)
        return serve([*lanes(), *more], intake=intake, **options)

    return desk


def say(http, *tasks, who=None, **body):
    """The view of the last turn. Those before it must not be questioned."""
    views = [run(http, task, who, **{"conversation": "c"} | body) for task in tasks]
    assert [each["status"] for each in views[:-1]] == ["completed"] * (len(tasks) - 1)
    return views[-1]


def answer(http, view, text, who=None):
    verb, body = ("reject", {}) if text is None else ("approve", {"answer": text})
    return http.post(f"/runs/{view['id']}/{verb}?wait=30", json=body, headers=who).json()


def choice(lane, confidence=1):
    return {"lane": lane, "confidence": confidence}


@pytest.mark.parametrize(
    ("text", "lane"),
    [
        ("Yes.", "account"),
        ("是的。", "account"),
        (" NO", "delivery"),
        (None, "delivery"),
        ("Billing", "billing"),
    ],
)
def test_the_second_change_is_confirmed_and_goes_by_the_answer(desk, text, lane):
    http = desk()
    view = say(http, BILLING, DELIVERY, ACCOUNT)
    assert (view["status"], view["lane"]) == ("waiting", None)
    (pending,) = view["pending"]
    assert pending["kind"] == "question"
    assert "went to delivery, and this one seems to be for account" in pending["text"]
    view = answer(http, view, text)
    assert (view["lane"], view["sorted_by"], view["output"]) == (lane, "answer", ACCOUNT)
    assert view["cost"]["calls"] == 0


@pytest.mark.parametrize(("confidence", "lane"), [(1, "billing"), (0.2, None)])
def test_the_model_reads_any_other_answer(desk, confidence, lane):
    http = desk(choice("billing", confidence))
    view = answer(http, say(http, BILLING, DELIVERY, ACCOUNT), "No, it is about money")
    assert (view["lane"], view["status"]) == (lane, "completed" if lane else "handed_over")
    assert not lane or view["output"].endswith("Answered: No, it is about money")


def test_only_two_changes_in_a_row_are_questioned(desk):
    http = desk()
    assert say(http, BILLING, DELIVERY, DELIVERY, ACCOUNT, ACCOUNT, BILLING)["lane"] == "billing"
    assert len(http.runtime.runs()) == 6
    assert say(http, ACCOUNT)["status"] == "waiting"


def test_an_answer_starts_the_count_again(desk):
    http = desk()
    answer(http, say(http, BILLING, DELIVERY, ACCOUNT), "yes")
    assert say(http, BILLING, DELIVERY)["status"] == "waiting"


def test_it_is_off_by_default_and_needs_a_conversation(desk):
    off = desk(confirm_drift=False, name="off")
    assert say(off, BILLING, DELIVERY, ACCOUNT)["status"] == "completed"
    assert say(desk(), BILLING, DELIVERY, ACCOUNT, conversation=None)["status"] == "completed"


def test_the_models_choice_is_confirmed_too_and_is_paid_for_once(serve, script):
    model = script(*map(choice, ["a", "b", "b", "a", "b"]))
    wording = "从{old}转到{new}吗？{0}"
    http = serve([Lane(echo, name=n) for n in "ab"], intake=Intake(model, confirm_drift=wording))
    view = say(http, "1", "2", "3", "4", "5")
    assert view["pending"][0]["text"] == wording.replace("{old}", "a").replace("{new}", "b")
    assert (answer(http, view, "是")["lane"], len(model.prompts)) == ("b", 5)


def test_a_turn_gets_one_question_at_most(desk):
    http = desk(choice("account", 0.1), choice("account"))
    view = say(http, BILLING, DELIVERY, OFF_TOPIC)
    assert "say more" in view["pending"][0]["text"]
    assert answer(http, view, "My profile")["lane"] == "account"


@pytest.mark.parametrize("how", [{"lane": "echo"}, {}], ids=["named", "ruled"])
def test_a_lane_that_the_intake_did_not_choose_is_taken_as_meant(desk, how):
    http = desk(more=[Lane(echo, when="hours")])
    say(http, BILLING, DELIVERY)
    assert say(http, "Your hours?", **how)["status"] == "completed"
    assert say(http, BILLING, DELIVERY)["status"] == "waiting"


def test_asking_again_is_not_questioned(desk):
    http = desk()
    first = say(http, BILLING)
    say(http, DELIVERY)
    again = http.post(f"/runs/{first['id']}/ask-again?wait=30", json={"comment": "More"}).json()
    assert (again["status"], again["lane"]) == ("completed", "billing")


def test_turns_that_got_no_lane_of_their_own_are_passed_over(desk):
    http = desk(choice("billing", 0), hand_over="account")
    assert answer(http, say(http, BILLING, DELIVERY, OFF_TOPIC), None)["sorted_by"] == "hand_over"
    assert say(http, ACCOUNT)["status"] == "waiting"
    assert say(http, DELIVERY)["status"] == "completed"


def test_turns_that_are_queued_together_count_in_their_order(desk, monkeypatch):
    monkeypatch.setattr(runner, "TURNS_READ", 2)
    held = Turnstile()
    http = desk(more=[held.team])
    accept(http, "first", lane="held", conversation="c")
    ids = [accept(http, task, conversation="c") for task in (BILLING, DELIVERY, *[BILLING] * 6)]
    held.let()
    assert [ended(http, id)["status"] for id in ids] == ["completed", "waiting", *["completed"] * 6]


def test_users_tenants_and_conversations_are_kept_apart(desk):
    no_user = {"authorization": "Bearer token-of-acme-itself"}
    http = desk(clients=CLIENTS | {"token-of-acme-itself": Client("acme")})
    say(http, BILLING, DELIVERY, who=ANN)
    for who in (BOB, RIVAL, no_user):
        assert say(http, ACCOUNT, who=who)["status"] == "completed"
    assert say(http, ACCOUNT, who=ANN, conversation="d")["status"] == "completed"
    assert say(http, ACCOUNT, who=ANN)["status"] == "waiting"


def test_the_count_and_the_question_outlast_restarts(desk, store_location):
    http = desk(store=store_location)
    say(http, BILLING, DELIVERY)
    http.stop()
    http = desk(store=store_location)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    view = say(http, ACCOUNT, history=history)
    http.stop()
    view = answer(desk(store=store_location, confirm_drift=False), view, "no")
    assert (view["lane"], view["output"]) == ("delivery", ACCOUNT)


@pytest.mark.parametrize("how", ["forget", "prune"])
def test_the_turns_go_with_their_requests(desk, store_location, how):
    http = desk(store=store_location, clients=CLIENTS)
    ids = [say(http, task, who=ANN)["id"] for task in (BILLING, DELIVERY)]
    until(lambda: not [each for id in ids for each in stored(http, id) if each[1] == "queue"])

    def turns():
        topics = driver_of(http.runtime).with_store(lambda store: store.topics("service/billing"))
        return [each for each in topics if each.startswith("turns/")]

    assert turns()
    getattr(http.runtime, how)({"forget": "acme/ann", "prune": 0}[how])
    assert turns() == stored(http, ids[0]) == stored(http, ids[1]) == []
    assert say(http, ACCOUNT, who=ANN)["status"] == "completed"


@pytest.mark.slow
def test_examples_and_drift_on_ray(serve, local_ray, model):
    given = [*lanes(), Lane(Role("writer", model=model))]
    http = serve(given, intake=Intake(choosing("writer"), confirm_drift=True), ray="local")
    assert say(http, BILLING)["sorted_by"] == "examples"
    view = say(http, OFF_TOPIC, ACCOUNT)
    assert view["status"] == "waiting"
    assert answer(http, view, "yes")["lane"] == "account"
