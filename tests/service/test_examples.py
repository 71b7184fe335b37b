"""Lanes that give example requests, sorted by the real embedder."""

import sys
import threading

import numpy as np
import pytest

from retinue import Budget, ConfigError, Model, role
from retinue.memory.knowledge import MINILM
from retinue.memory.local_embedder import local_embedder
from retinue.service import Intake, Lane, Service, examples
from retinue.service.examples import Sorter
from retinue.testing import ScriptedModel
from tests.service.support import Turnstile, accept, echo, ended, run, start, until

EXAMPLES = {
    "billing": [
        "I was charged twice this month.",
        "Can I get a copy of my invoice?",
        "Please refund my last payment.",
        "Why is my bill so high?",
        "I need to change my credit card.",
    ],
    "delivery": [
        "Where is my parcel?",
        "The package has not arrived yet.",
        "Can you deliver to another address?",
        "The courier left it at the wrong door.",
        "How long does shipping take?",
    ],
    "account": [
        "I forgot my password.",
        "I cannot log in.",
        "How do I delete my account?",
        "Change the e-mail address on my profile.",
        "Turn on two-factor authentication.",
    ],
}
BILLING, DELIVERY = "I have been charged twice.", "My parcel has not arrived."
ACCOUNT, OFF_TOPIC = "I have forgotten my password.", "Who won the football last night?"


def lanes(**changes):
    return [Lane(echo, name=name, examples=each) for name, each in (EXAMPLES | changes).items()]


def choosing(lane, confidence=1):
    return ScriptedModel(lambda _: {"lane": lane, "confidence": confidence})


def sorter(given):
    return Sorter(given, local_embedder(MINILM))


def test_examples_sort_with_no_model_call_and_no_budget(serve, script):
    http = serve(lanes(), intake=Intake(script(), budget=Budget(tokens=1)))
    views = [run(http, task) for task in (BILLING, DELIVERY, ACCOUNT)]
    assert [(v["lane"], v["sorted_by"], v["cost"]["calls"]) for v in views] == [
        (name, "examples", 0) for name in EXAMPLES
    ]
    assert views[0]["output"] == BILLING
    assert len(http.runtime.runs()) == 3
    assert "chosen by its examples" in http.get(f"/runs/{views[0]['id']}/report").text


@pytest.mark.parametrize(
    "task",
    [
        OFF_TOPIC,
        "Please refund my parcel, it has not arrived.",
        {"text": BILLING},
        "???",
        f"{BILLING} " * 60 + "But that is settled. Now I cannot log in.",
    ],
    ids=["off topic", "two lanes", "not text", "no words", "too long"],
)
def test_what_the_examples_cannot_settle_goes_to_the_model(serve, task):
    view = run(serve(lanes(), intake=Intake(choosing("account"))), task)
    assert (view["lane"], view["sorted_by"], view["cost"]["calls"]) == ("account", "model", 1)
    assert view["output"] == task


def test_a_named_lane_and_a_rule_come_before_the_examples(serve, script):
    http = serve([*lanes(), Lane(echo, when="twice")], intake=Intake(script()))
    views = run(http, BILLING), run(http, DELIVERY, lane="account")
    assert [(v["lane"], v["sorted_by"]) for v in views] == [("echo", None), ("account", None)]


def test_a_hand_over_says_so(serve):
    intake = Intake(choosing("billing", 0), ask=False, hand_over="account")
    assert run(serve(lanes(), intake=intake), OFF_TOPIC)["sorted_by"] == "hand_over"


@pytest.mark.parametrize(
    "given",
    [
        {"billing": EXAMPLES["billing"]},
        {"billing": EXAMPLES["billing"][:1]},
        {"billing": EXAMPLES["billing"], "delivery": []},
        {"billing": EXAMPLES["billing"] * 50, "account": EXAMPLES["account"][:1]},
    ],
    ids=["one lane", "one example", "a lane with none", "uneven"],
)
def test_a_lane_does_not_win_for_want_of_a_rival(given):
    sort = sorter(given).sort
    assert sort("I was charged twice this week.") == "billing"
    assert [sort(task) for task in (DELIVERY, OFF_TOPIC, "Hello", "Yes, please")] == [None] * 4


def on_a_circle(*lanes):
    """A sorter whose examples lie on a circle, at each lane's angles."""

    class Angles:
        def embed(self, texts):
            angles = np.radians([float(text.split()[1]) for text in texts])
            return np.stack([np.cos(angles), np.sin(angles)], axis=1)

        def unread_script(self, text):
            return None

    given = {f"lane {n}": [f"at {angle}" for angle in each] for n, each in enumerate(lanes)}
    return Sorter(given, Angles())


def test_a_lane_with_no_examples_makes_the_others_more_careful():
    angles = [0, 20, 40, 42, 44]
    usual, careful = on_a_circle(angles).sort, on_a_circle(angles, []).sort
    assert [usual(f"at {n}") for n in (45, 54, 70)] == ["lane 0", "lane 0", None]
    assert [careful(f"at {n}") for n in (45, 54, 70)] == ["lane 0", None, None]


def test_only_examples_that_sort_one_another_well_lower_the_margin():
    apart, mixed = (range(20), range(80, 100)), (range(0, 40, 2), range(1, 40, 2))
    few = (range(3), range(80, 83))
    assert [on_a_circle(*each)._margin for each in (apart, mixed, few)] == [0.2, 0.4, 0.4]
    assert on_a_circle(*mixed).sort("at 20") is None


def test_text_that_the_embedder_cannot_read_goes_to_the_model_with_a_warning(serve, caplog):
    http = serve(
        lanes(billing=["我被重复扣款了", "请给我发票"]), intake=Intake(choosing("billing"))
    )
    assert "leaves out 2 examples of billing" in caplog.text
    assert [run(http, "我被重复扣款了")["sorted_by"] for _ in range(2)] == ["model"] * 2
    assert caplog.text.count("cannot read Chinese text, so such requests") == 1
    assert sorter({"billing": ["请给我发票"]}).sort(BILLING) is None


def test_a_preview_needs_no_lane_if_the_examples_are_sure(serve, script):
    teams = [Lane(role(lambda t: t, name=n), examples=each) for n, each in EXAMPLES.items()]
    http = serve(teams, intake=Intake(script()))
    preview = http.post("/preview", json={"task": DELIVERY}).json()
    assert [each["name"] for each in preview["roles"]] == ["delivery"]
    assert http.post("/preview", json={"task": OFF_TOPIC}).status_code == 422


def test_the_verdict_outlasts_a_restart_with_other_examples(serve, script, store_location):
    held = Turnstile()

    def serving(*names):
        given = [Lane(held.team, name=n, examples=EXAMPLES[of]) for n, of in names]
        return serve(given, name="desk", intake=Intake(script()), store=store_location)

    http = serving(("a", "billing"), ("b", "delivery"))
    id = accept(http, BILLING)
    until(lambda: held.entered)
    http.stop()
    held.let()
    http = serving(("a", "delivery"), ("b", "billing"))
    assert (ended(http, id)["lane"], run(http, BILLING)["lane"]) == ("a", "b")


def test_sorting_fills_the_intakes_queue_and_holds_up_nothing_else(serve, script, monkeypatch):
    entered, go, sort = threading.Event(), threading.Event(), Sorter.sort

    def slow(self, task):
        entered.set()
        assert go.wait(30)
        return sort(self, task)

    monkeypatch.setattr(Sorter, "sort", slow)
    http = serve(lanes(), intake=Intake(script(), concurrency=1, queue=0))
    id = accept(http, BILLING)
    assert entered.wait(30)
    assert start(http, DELIVERY).status_code == 429
    assert run(http, "x", lane="account")["status"] == "completed"
    go.set()
    assert ended(http, id)["sorted_by"] == "examples"


def test_the_model_stands_in_for_an_embedder_that_fails(serve, monkeypatch, caplog):
    http = serve(lanes(), intake=Intake(choosing("billing")))
    monkeypatch.setattr(local_embedder(MINILM), "embed", lambda texts: 1 / 0)
    assert run(http, BILLING)["sorted_by"] == "model"
    assert "embedder raised ZeroDivisionError" in caplog.text


def test_a_missing_embedder_is_reported_at_the_start_but_only_if_it_is_needed(
    script, tmp_path, monkeypatch
):
    intake = Intake(script(), embedder=tmp_path)
    Service(echo, intake=intake).app(None, ":memory:")
    with pytest.raises(ConfigError, match="could not be loaded"):
        Service(lanes(), intake=intake).app(None, ":memory:")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r"need onnxruntime.*retinue\[memory\]"):
        examples.sorter_of(Service(lanes(), intake=intake))


MODEL = choosing("billing")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Lane(echo, examples="One request"), "takes a list of str"),
        (lambda: Lane(echo, examples=[{"text": "Hi"}]), "must be text"),
        (lambda: Lane(echo, examples=[" "]), "with words"),
        (lambda: Lane(echo, examples=["word " * 201]), "at most 1,000 bytes"),
        (lambda: Service(lanes()), "Only an intake"),
        (lambda: Service(lanes(x=["where is  my PARCEL?"]), intake=Intake(MODEL)), "Both delivery"),
        (lambda: Service(lanes(x=["Hi"] * 2000), intake=Intake(MODEL)), "limit is 2,000"),
        (lambda: Intake(MODEL, embedder="openai:text-embedding-3-small"), "Hugging Face name"),
        (lambda: Intake(MODEL, embedder=Model("openai:gpt-6-luna")), "Hugging Face name"),
        (lambda: Intake(MODEL, confirm_drift=" "), "True, False or a question"),
        (lambda: Intake(MODEL, confirm_drift=2), "confirm_drift"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
