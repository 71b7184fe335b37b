"""A confidence that is calibrated on scores, and one question below the floor."""

import random
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest

from benchmarks.calibration import calibration_error
from retinue import Cause, ConfigError, Exits, FanOut, Limits, Pipeline, Role, role
from retinue.evaluation import Case, evaluate, replay
from retinue.learning.calibration import Calibration
from retinue.learning.evidence import Trial
from retinue.monitoring import give_feedback
from retinue.protocol.chat import Answer
from tests.learning.support import learned, scored, trials
from tests.screening.support import by_word
from tests.teams.helpers import asked, scripted


def labels(accuracy, count, seed=0):
    chance = random.Random(seed)
    given = [chance.choice([*accuracy]) for _ in range(count)]
    return [Trial("", "", float(chance.random() < accuracy[each]), each) for each in given]


@pytest.mark.parametrize(
    "accuracy",
    [
        {0.8: 0.4, 0.9: 0.55, 0.95: 0.7, 1.0: 0.9},
        {0.9: 0.5, 0.999: 0.7, 0.99999: 0.85, 1.0: 0.9},
        {0.2: 0.7, 0.4: 0.85, 0.6: 0.95},
        {1e-20: 0.2, 1e-14: 0.5, 1e-8: 0.8},
        {1.0: 0.7},
        {0.0: 0.7},
        {0.0: 0.1, 1.0: 0.9},
        {0.7: 0.6, 0.9: 0.6, 0.99: 0.6},
    ],
)
def test_the_calibrated_confidence_is_the_share_that_is_right(accuracy):
    calibrated, held_out = Calibration.fit(labels(accuracy, 1000)), labels(accuracy, 5000, seed=1)
    confidence = np.array([calibrated(each.confidence) for each in held_out])
    assert calibration_error(confidence, np.array([each.outcome for each in held_out])) < 0.05


def test_labels_that_divide_cleanly_give_a_steep_curve_and_no_certainty():
    calibrated = Calibration.fit(labels({0.6: 0, 0.99: 1}, 200))
    assert 0 < calibrated(0.6) < 0.05
    assert 0.95 < calibrated(0.99) < 1


def test_a_confidence_below_every_label_is_not_talked_up():
    calibrated = Calibration.fit(labels({0.9: 1, 0.95: 1}, 100))
    assert calibrated(0.9) > 0.95
    assert calibrated(0.3) <= 0.3


def test_a_confidence_above_every_label_counts_as_the_highest_with_one():
    calibrated = Calibration.fit(labels({0.8: 0.4, 0.9: 0.7}, 300))
    assert calibrated(1) == calibrated(0.9) < 0.8


def states(prompt):
    """The task is the confidence to state, and the answer repeats it."""
    return {"answer": asked(prompt), "confidence": float(asked(prompt))}


def judge(floor, **options):
    return scripted("judge", states, exits=Exits(min_confidence=floor), learn=True, **options)


@pytest.mark.parametrize("praised", [0, 10])
def test_a_role_that_has_had_only_complaints_says_why_it_holds_back(runtime, praised):
    for number in range(30):
        give_feedback(runtime, judge(0).run("0.9", runtime=runtime).id, int(number < praised))
    run = judge(0.85).run("0.9", runtime=runtime)
    assert run.cause is Cause.LOW_CONFIDENCE
    assert any("drew a complaint" in each for each in run.warnings) is (praised == 0)


def test_feedback_holds_back_an_overconfident_answer_and_lets_a_modest_one_pass(runtime):
    unproven = judge(0.85).run("0.9", runtime=runtime)
    assert "calibrated once 30 of its answers have been scored" in unproven.warnings[0]
    chance = random.Random(0)
    for stated, accuracy in (("0.9", 0.5), ("0.99", 1)):
        scored(judge(0), runtime, lambda _, p=accuracy: chance.random() < p, 20, stated)
    held, sure = (judge(0.85).run(each, runtime=runtime) for each in ("0.9", "0.99"))
    assert (held.cause, held.handover.best_answer) == (Cause.LOW_CONFIDENCE, "0.9")
    assert (sure.output, sure.warnings) == ("0.99", ())
    assert replay(judge(0.85), held).cause is Cause.LOW_CONFIDENCE
    assert "0.9 counts as 0." in learned(runtime, "confidence")[0].finding

    other = {"caller": {"tenant": "other"}}
    assert judge(0.85).run("0.9", runtime=runtime, **other).output == "0.9"
    assert judge(0.85, instructions="New.").run("0.9", runtime=runtime).output == "0.9"
    assert judge(0.85).run("0.9", runtime=runtime, reuse=True).cause is Cause.LOW_CONFIDENCE

    runtime.reset_learning()
    scored(judge(0), runtime, lambda _: 1, 30, "0.6")
    assert judge(0.85).run("0.6", runtime=runtime).output == "0.6"
    items = FanOut(judge(0.85), on_error="keep")
    assert not items.run(["0.6"], runtime=runtime).failures
    assert (
        scripted("judge", states, exits=Exits(min_confidence=0.85))
        .run("0.6", runtime=runtime, reuse=True)
        .cause
        is Cause.LOW_CONFIDENCE
    )


def test_another_type_of_output_starts_from_no_labels(runtime):
    scored(judge(0), runtime, lambda _: 0, 30, task="0.9")
    assert judge(0.85).run("0.9", runtime=runtime).cause is Cause.LOW_CONFIDENCE
    run = judge(0.85, output=Literal["0.9", "0.1"]).run("0.9", runtime=runtime)
    assert (run.output, len(run.warnings)) == ("0.9", 1)


def test_a_run_with_no_score_gives_no_label(runtime):
    judge(0).run("0.9", runtime=runtime)
    assert trials(runtime, "confidence") == []


def test_a_score_for_many_answers_labels_none(runtime):
    run = FanOut(judge(0)).run(["0.9", "0.8"], runtime=runtime)
    give_feedback(runtime, run.id, 0)
    assert trials(runtime, "confidence") == []


def test_an_answer_that_was_held_back_is_labelled_only_by_name(runtime):
    run = judge(0.85).run("0.5", runtime=runtime)
    give_feedback(runtime, run.id, 0)
    assert trials(runtime, "confidence") == []
    give_feedback(runtime, run.id, 1, about="role:judge")
    assert [(e.confidence, e.outcome) for e in trials(runtime, "confidence")] == [(0.5, 1)]


def test_an_evaluation_labels_each_case_once_even_below_the_floor(runtime):
    cases = [
        Case("0.9", expect="0.9"),
        Case("0.95", expect="wrong"),
        Case("0.5", expect="0.5"),
        Case("0.4", expect="wrong"),
        Case("0.99"),
    ]
    for _ in range(2):
        evaluate(judge(0.85), cases, repeat=2, runtime=runtime)
    found = sorted((each.confidence, each.outcome) for each in trials(runtime, "confidence"))
    assert found == [(0.4, 0), (0.5, 1), (0.9, 1), (0.95, 0)]


def test_a_comparison_gives_no_labels(runtime):
    @role
    def broken(task: str) -> str:
        return "wrong"

    cases = [Case("0.9", expect="0.9")]
    evaluate(judge(0), cases, runtime=runtime)
    evaluate(judge(0), cases, against=Pipeline(judge(0), broken), runtime=runtime)
    assert [each.outcome for each in trials(runtime, "confidence")] == [1]


@pytest.mark.parametrize(("scores", "label"), [([1, 0], 0), ([0, 1], 0), ([1, 0, 1], 1)])
def test_an_answer_is_right_if_most_of_its_scores_say_so(runtime, scores, label):
    run = judge(0).run("0.9", runtime=runtime)
    for score in scores:
        give_feedback(runtime, run.id, score)
    assert [each.outcome for each in trials(runtime, "confidence")] == [label]


def test_a_complaint_about_missing_items_does_not_label_the_one_that_was_answered(runtime):
    team = FanOut(judge(0, screen=[by_word]), on_error="keep")
    run = team.run(["0.9", "BLOCK"], runtime=runtime)
    give_feedback(runtime, run.id, 0)
    assert (len(run.failures), trials(runtime, "confidence")) == (1, [])


def test_a_model_with_other_settings_has_its_own_labels(runtime, model):
    for temperature in (0, 0, 1):
        each = replace(model, settings={"temperature": temperature})
        asked = Role("judge", model=each, exits=Exits(min_confidence=0), learn=True)
        give_feedback(runtime, asked.run("Is it?", runtime=runtime).id, 1)
    assert sorted(each.runs for each in learned(runtime, "confidence")) == [1, 2]


BY_TOKENS = Exits(min_confidence=0.8, signal="probability")


def test_an_evaluation_labels_the_tenant_of_its_case(runtime):
    evaluate(judge(0), [Case("0.9", "0.9", caller={"tenant": "local"})], runtime=runtime)
    assert [(each.tenant, each.runs) for each in learned(runtime, "confidence")] == [("local", 1)]


def test_token_probabilities_can_be_the_signal(runtime):
    replies = [Answer("Yes", probability=0.9), Answer("No", probability=0.7)]
    role = scripted("judge", replies, exits=BY_TOKENS)
    assert role.run("Is it?", runtime=runtime).output == "Yes"
    assert role.run("Is it?", runtime=runtime).cause is Cause.LOW_CONFIDENCE
    assert (role.model.prompts[0].logprobs, role.model.prompts[0].schema) == (True, None)


def test_a_model_without_token_probabilities_is_not_taken_to_be_sure(runtime):
    run = scripted("judge", ["Yes"], exits=BY_TOKENS).run("Is it?", runtime=runtime)
    assert (run.status, 'Use Exits(signal="stated")' in run.reason) == ("failed", True)


UNSURE, SURE = {"answer": "Maybe", "confidence": 0.3}, {"answer": "Blue", "confidence": 0.95}
QUESTION = {"question": "Which kettle?"}
ASKS = Exits(min_confidence=0.8, ask=True)


def test_below_the_floor_it_asks_and_answers_again(any_runtime, script):
    role = Role("adviser", model=script(UNSURE, QUESTION, SURE), exits=ASKS, learn=True)
    waiting = role.run("What colour is it?", runtime=any_runtime)
    assert [(each.kind, each.text) for each in waiting.pending] == [("question", "Which kettle?")]
    run = role.approve(waiting.id, answer="The small one.", runtime=any_runtime)
    assert (run.output, run.cost.calls) == ("Blue", 3)
    assert role.model.prompts[-1].turns[-1].text.startswith("The small one.")
    assert "The small one." in str(run.transcript())
    give_feedback(any_runtime, run.id, 1)
    assert [each.confidence for each in trials(any_runtime, "confidence")] == [0.95]


def test_it_asks_only_once(runtime, script):
    role = Role("adviser", model=script(UNSURE, QUESTION, UNSURE), exits=ASKS)
    run = role.approve(role.run("Well?", runtime=runtime).id, answer="Any.", runtime=runtime)
    assert (run.cause, run.pending) == (Cause.LOW_CONFIDENCE, ())


def test_it_gives_up_if_the_user_does_not_answer(runtime, script):
    role = Role("adviser", model=script(UNSURE, QUESTION), exits=ASKS)
    run = role.reject(role.run("Well?", runtime=runtime).id, runtime=runtime)
    assert (run.cause, run.handover.best_answer) == (Cause.LOW_CONFIDENCE, "Maybe")


def test_it_gives_up_if_the_model_has_no_question(runtime, script):
    role = Role("adviser", model=script(UNSURE, {"question": " "}), exits=ASKS)
    assert role.run("Well?", runtime=runtime).cause is Cause.LOW_CONFIDENCE


def test_a_reply_that_is_cut_is_reported(runtime, script):
    limits = Limits(tool_result_bytes=200)
    role = Role("adviser", model=script(UNSURE, QUESTION, SURE), exits=ASKS, limits=limits)
    run = role.approve(role.run("Well?", runtime=runtime).id, answer="x" * 300, runtime=runtime)
    assert "saw only the start of a person's answer" in run.warnings[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Exits(ask=True), "need a min_confidence"),
        (lambda: Exits(min_confidence=0.5, signal="logprobs"), "'stated' or 'probability'"),
        (lambda: scripted("a", [], exits=ASKS, limits=Limits(steps=2)), "steps=3"),
        (lambda: scripted("a", [], learn="yes"), "learn"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
