"""Cached plans that draw a complaint, and the score of a plan before it runs."""

import random

import pytest

from retinue import Planner, ToolError, tool
from retinue.learning.evidence import Trial
from retinue.learning.plan_scores import PlanScores
from retinue.monitoring import give_feedback
from tests.learning.support import answers_by_template, learned, teach, trials
from tests.teams.helpers import plan, scripted, subtask


@pytest.mark.parametrize(
    ("learn", "score", "about", "calls"),
    [(True, 0, None, 2), (True, 0, "plan", 2), (True, 1, None, 1), (False, 0, None, 1)],
)
def test_a_cached_plan_that_drew_a_complaint_is_dropped(runtime, learn, score, about, calls):
    team = answers_by_template("a", learn=learn, cache=60)
    team.run("Help.", runtime=runtime, user="ann")
    cached = team.run("Help.", runtime=runtime, user="ann")
    assert cached.cost.calls == 0
    give_feedback(runtime, cached.id, score, about=about)
    team.run("Help.", runtime=runtime, user="ann")
    assert len(team.lead.model.prompts) == calls


def simulated(rates, count, seed):
    chance = random.Random(seed)
    shapes = [chance.choice([*rates]) for _ in range(count)]
    return [Trial(str(n), s, float(chance.random() < rates[s])) for n, s in enumerate(shapes)]


def test_scores_are_used_only_where_the_shape_tells_something():
    telling = [PlanScores.fit(simulated({"a": 0.9, "b": 0.2}, 150, seed)) for seed in range(50)]
    assert all(each.poor.keys() == {"b"} for each in telling)
    noise = [PlanScores.fit(simulated(dict.fromkeys("abcde", 0.4), 200, s)) for s in range(50)]
    assert not any(each.poor for each in noise)
    assert min(min(each.scores.values()) for each in noise) < 0.5


def test_a_shape_seen_once_is_no_evidence_that_scores_work():
    once_each = [Trial(str(n), f"shape {n}", n % 2) for n in range(200)]
    assert not PlanScores.fit(once_each).beats_chance


def supervised(*replies):
    workers = [scripted(name, lambda _: "Done.") for name in ("quick", "careful")]
    return Planner(scripted("lead", replies, learn=True), workers, max_rounds=1)


QUICK, CAREFUL = plan(subtask(1, "quick")), plan(subtask(1, "careful"))


def with_history(runtime, runs):
    for written in (QUICK, CAREFUL):
        supervised(written, "Done.").run("Help.", runtime=runtime)
    quick, careful = (each.option for each in trials(runtime, "plan"))
    teach(runtime, ("plan", "lead"), [(quick, 0), (careful, 1)] * (runs // 2))


def test_a_poor_plan_is_sent_back_before_it_runs(runtime):
    with_history(runtime, 60)
    team = supervised(QUICK, CAREFUL, "Done.")
    run = team.run("Help.", runtime=runtime)
    assert (run.cost_by_role["quick"].calls, run.cost_by_role["careful"].calls) == (0, 1)
    assert (
        "of earlier plans with these steps went well" in team.lead.model.prompts[1].turns[-1].text
    )
    assert run.warnings == ()
    assert "Poor: 1 shape." in learned(runtime, "plan")[0].finding


def test_a_lead_that_has_no_other_plan_goes_on_with_a_warning(runtime):
    with_history(runtime, 60)
    run = supervised(QUICK, QUICK, "Done.").run("Help.", runtime=runtime)
    assert run.output == "Done."
    assert run.warnings[0].startswith("lead went on with its plan, though only ")


def test_a_score_that_is_not_proven_changes_nothing(runtime):
    with_history(runtime, 10)
    run = supervised(QUICK, "Done.").run("Help.", runtime=runtime)
    assert (run.output, run.warnings) == ("Done.", ())
    assert "do not beat chance" in learned(runtime, "plan")[0].finding


def test_complaints_that_come_late_and_together_are_no_trend(runtime):
    team = answers_by_template("a")
    runs = [team.run("Help.", runtime=runtime) for _ in range(60)]
    for run in random.Random(0).sample(runs, 25):
        give_feedback(runtime, run.id, 0)
    assert "do not beat chance" in learned(runtime, "plan")[0].finding
    assert team.run("Help.", runtime=runtime).warnings == ()


@pytest.mark.parametrize(("decision", "outcomes"), [("reject", []), ("approve", [0])])
def test_a_persons_refusal_is_no_fault_of_the_plan(runtime, decision, outcomes):
    @tool(approval=True)
    def pay() -> str:
        """Pays."""
        raise ToolError("The bank is closed.")

    step = {"id": 1, "tool": "pay", "arguments": {}, "depends_on": []}
    lead = scripted("lead", [plan(step), "Not paid."], tools=[pay], learn=True)
    team = Planner(lead, max_rounds=1)
    run = getattr(team, decision)(team.run("Pay.", runtime=runtime).id, runtime=runtime)
    assert run.output == "Not paid."
    assert [each.outcome for each in trials(runtime, "plan")] == outcomes
