"""What is learned is free of content, kept apart by tenant, shown, frozen and reset."""

import pytest

from retinue import ConfigError, Context, Pipeline, Runtime, role
from retinue.coordinator.runtime import driver_of
from retinue.evaluation import Case, evaluate
from retinue.learning import evidence
from retinue.monitoring import give_feedback, stats
from tests.learning.support import WAYS, answers_by_template, learned, scored, teach, trials

ACME, RIVAL = {"tenant": "acme"}, {"tenant": "rival"}
TEAM = answers_by_template("a", "b")


def test_tenants_learn_apart(store_location):
    with Runtime(None, store_location) as runtime:
        for_acme = scored(TEAM, runtime, lambda name: name == "a", 16, caller=ACME)
        for_rival = scored(TEAM, runtime, lambda name: name == "b", 16, caller=RIVAL)
        assert (for_acme[-6:], for_rival[-6:]) == (["a"] * 6, ["b"] * 6)
        assert [(e.tenant, e.runs) for e in learned(runtime, "template")] == [
            ("acme", 16),
            ("rival", 16),
        ]
        assert runtime.reset_learning(tenant="acme") == ["acme"]
        assert [each.tenant for each in learned(runtime, "template")] == ["rival"]
        assert (runtime.reset_learning(), stats(runtime).learned) == (["rival"], ())


def test_nothing_is_learned_unless_the_role_asks(runtime):
    team = answers_by_template("a", "b", learn=False)
    assert scored(team, runtime, lambda _: 0, 5) == ["a"] * 5
    assert stats(runtime).learned == ()


def test_the_evidence_holds_no_content_and_outlives_its_user(runtime):
    run = TEAM.run("secret-task", runtime=runtime, user="secret-user")
    give_feedback(runtime, run.id, 0, comment="secret-comment")
    runtime.forget("secret-user")

    async def everything(store):
        spaces = await store.spaces("learned")
        pages = [await store.scan(s, t) for s in spaces for t in await store.topics(s)]
        return str([spaces, pages])

    stored = driver_of(runtime).with_store(everything)
    assert '"outcome":0' in stored
    assert "secret" not in stored
    assert run.id not in stored


def test_a_run_counts_once_however_much_feedback_it_has(runtime):
    run = TEAM.run("Help.", runtime=runtime)
    assert [each.outcome for each in trials(runtime, "template")] == [1]
    for score in (0, 0, 0, 1):
        give_feedback(runtime, run.id, score)
    assert [each.outcome for each in trials(runtime, "template")] == [0.25]


def test_frozen_evidence_is_used_with_no_exploring_and_does_not_change(runtime):
    teach(runtime, WAYS, [("a", 1), ("a", 0), ("b", 1)])
    runtime.freeze_learning()
    assert scored(TEAM, runtime, lambda _: 0, 10) == ["b"] * 10
    assert [(each.runs, each.frozen) for each in learned(runtime, "template")] == [(3, True)]
    assert "Learned (frozen)" in str(stats(runtime))
    runtime.freeze_learning(False)
    assert "a" in scored(TEAM, runtime, lambda _: 0, 10)


def test_one_tenant_can_be_frozen(runtime):
    runtime.freeze_learning(tenant="acme")
    for caller in (ACME, RIVAL):
        TEAM.run("Help.", runtime=runtime, caller=caller)
    assert [each.tenant for each in learned(runtime, "template")] == ["rival"]
    runtime.freeze_learning()
    with pytest.raises(ConfigError, match="frozen for every tenant"):
        runtime.freeze_learning(False, tenant="acme")


def test_an_evaluation_uses_the_ranking_and_leaves_it_as_it_was(runtime):
    teach(runtime, WAYS, [("a", 0), ("b", 1)])
    result = evaluate(TEAM, [Case("Help.", expect="b")], repeat=8, runtime=runtime)
    assert [each.outcome for each in result.trials] == ["passed"] * 8
    assert len(trials(runtime, "template")) == 2


def test_only_the_latest_trials_are_kept(runtime):
    count = evidence.MAX_TRIALS + 150
    teach(runtime, WAYS, [("a", 1)] * count)
    space = evidence.Evidence(None, "").space
    page = driver_of(runtime).with_store(lambda store: store.scan(space, WAYS.topic.name))
    assert len(page.bodies) == evidence.MAX_TRIALS
    assert trials(runtime, "template")[-1].run == f"taught {count - 1}"


def test_a_resume_keeps_the_complaint_that_the_run_had(runtime):
    @role
    async def confirm(task, ctx: Context) -> str:
        return await ctx.ask("Send it?")

    team = Pipeline(answers_by_template("a", "b"), confirm)
    waiting = team.run("Help.", runtime=runtime)
    give_feedback(runtime, waiting.id, 0)
    assert team.approve(waiting.id, answer="Yes.", runtime=runtime).output == "Yes."
    assert [each.outcome for each in trials(runtime, "template")] == [0]
