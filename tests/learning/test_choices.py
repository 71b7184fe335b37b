"""Outcomes and feedback move the ranking of templates, tools and passages."""

import pytest

from benchmarks.ranking import of_templates, of_tools, simulate
from retinue import (
    Budget,
    Context,
    Effect,
    Knowledge,
    Memory,
    OnError,
    Planner,
    Role,
    Template,
    ToolError,
    role,
    tool,
)
from retinue.evaluation import replay
from retinue.monitoring import give_feedback, stats
from retinue.testing import ScriptedModel, call_tool
from tests.learning.support import WAYS, answers_by_template, learned, pick, scored, teach, trials
from tests.teams.helpers import asked, scripted


@pytest.mark.slow
@pytest.mark.parametrize("choices", [of_templates, of_tools])
def test_the_best_of_three_is_found_and_found_again_after_a_swap(choices):
    before, after, _ = simulate(choices, seed=0)
    assert before >= 85
    assert after > 50


def test_feedback_moves_alternative_templates(any_runtime):
    teach(any_runtime, WAYS, [("a", 0)] * 30 + [("b", 1)] * 30)
    assert scored(answers_by_template("a", "b"), any_runtime, lambda _: 0.5, 2) == ["b", "b"]
    assert [each.outcome for each in trials(any_runtime, "template")[-3:]] == [1, 0.5, 0.5]


@pytest.mark.parametrize("names", ["ba", "zab"])
def test_what_was_learned_outlasts_a_new_order_of_templates(runtime, names):
    scored(answers_by_template("a", "b"), runtime, lambda output: output == "b", 20)
    runtime.freeze_learning()
    templates = [Template(name, description="Answers.", result=name) for name in names]
    team = Planner(scripted("lead", lambda _: pick("a"), learn=True), templates=templates)
    assert team.run("Help.", runtime=runtime).output == "b"


def test_a_template_for_another_request_is_never_taken(runtime):
    templates = [
        Template("track", description="Tracks an order.", result="tracked"),
        Template("refund", description="Refunds an order.", result="refunded"),
        Template("other", description="Tracks an order.", variables={"n": int}, result="other"),
    ]
    team = Planner(scripted("lead", lambda _: pick("track"), learn=True), templates=templates)
    assert scored(team, runtime, lambda _: 0, 8) == ["tracked"] * 8


def two_ways(first, second):
    steps = [[{"id": "go", "tool": each}] for each in (first, second)]
    templates = [
        Template(name, description="Answers.", steps=own, result="${go}")
        for name, own in zip("ab", steps, strict=True)
    ]
    lead = scripted("lead", lambda _: pick("a"), tools=[first, second], learn=True)
    return Planner(lead, templates=templates)


def service(name, calls, *, fails=False, **options):
    def function() -> str:
        calls.append(name)
        if fails:
            raise ToolError("It is down.")
        return name

    return tool(function, name=name, breaker=None, **options)


def test_a_template_that_fails_falls_behind_with_no_feedback(runtime):
    team = two_ways(service("old", [], fails=True), service("new", []))
    statuses = [team.run("Help.", runtime=runtime).status for _ in range(20)]
    assert "failed" in statuses
    assert statuses[-8:] == ["completed"] * 8
    assert "Went well, best first: b 100%, a 0%." in learned(runtime, "template")[0].finding


def test_an_alternative_whose_tool_is_off_is_passed_over(runtime):
    team = two_ways(service("old", []), service("new", []))
    teach(runtime, WAYS, [("a", 0), ("b", 1)] * 30)
    runtime.switch("new", False)
    assert team.run("Help.", runtime=runtime).output == "old"


def test_a_resume_and_a_replay_keep_the_choice_whatever_was_learned_since(runtime):
    team = two_ways(service("old", [], approval=True), service("new", []))
    teach(runtime, WAYS, [("a", 1), ("b", 0)] * 30)
    waiting = team.run("Help.", runtime=runtime)
    teach(runtime, WAYS, [("a", 0), ("b", 1)] * 30)
    run = team.approve(waiting.id, runtime=runtime)
    assert run.output == replay(team, run).output == "old"


def test_a_run_that_ran_out_of_money_teaches_nothing(runtime):
    team = two_ways(service("old", [], price=1), service("new", [], price=1))
    run = team.run("Help.", runtime=runtime, budget=Budget(usd=0.5, partial=True))
    assert (run.status, stats(runtime).learned) == ("over_budget", ())


def caller_of(search):
    @role(uses=[search], learn=True)
    async def finder(task: str, ctx: Context) -> str:
        return await ctx.call(search)

    return finder


def test_a_tool_that_gets_worse_is_checked_and_demoted(runtime):
    calls, checks = [], []
    rules = {"*": OnError.use(service("spare", calls))}
    main = service("main", calls, fails=True, on_error=rules, health=lambda: not checks.append(1))
    model = ScriptedModel(lambda prompt: "Done." if prompt.turns[1:] else call_tool("main"))
    finder = Role("finder", model=model, tools=[main], learn=True)
    for _ in range(15):
        finder.run("Find it.", runtime=runtime)
    calls.clear()
    checks.clear()
    for _ in range(5):
        finder.run("Find it.", runtime=runtime)
    assert (calls, len(checks)) == (["spare"] * 5, 5)
    assert learned(runtime, "tool")[0].finding.endswith("main is demoted.")


def test_a_tool_that_works_keeps_nearly_all_of_its_calls(runtime):
    calls = []
    finder = caller_of(service("main", calls, on_error={"*": OnError.use(service("spare", calls))}))
    for _ in range(40):
        finder.run("Find it.", runtime=runtime)
    assert calls.count("main") >= 34


def test_complaints_demote_a_tool_whose_calls_succeed(runtime):
    finder = caller_of(service("main", [], on_error={"*": OnError.use(service("spare", []))}))
    assert scored(finder, runtime, lambda name: name == "spare", 30)[-5:] == ["spare"] * 5


def test_a_demoted_tool_is_still_tried_and_no_alternative_twice(runtime):
    calls = []
    spare = service("spare", calls, fails=True, on_error={"*": OnError.default("made up")})
    rules = {"*": [OnError.use(spare), OnError.default("nothing")]}
    teach(runtime, ("tool", "main"), [("main", 0), ("spare", 1)] * 50)
    assert (
        caller_of(service("main", calls, on_error=rules)).run("", runtime=runtime).output == "main"
    )
    broken = service("main", calls, fails=True, on_error=rules)
    demoted = caller_of(broken).run("", runtime=runtime)
    assert calls == ["spare", "main"] * 2
    runtime.reset_learning()
    runtime.freeze_learning()
    assert demoted.output == caller_of(broken).run("", runtime=runtime).output == "made up"
    assert calls[4:] == ["main", "spare"]


@pytest.mark.parametrize(
    ("code", "options"),
    [("*", {"effect": Effect()}), ("*", {"approval": True}), ("timeout", {})],
)
def test_a_tool_that_its_alternative_may_not_replace_stays_first(runtime, code, options):
    calls = []
    spare = service("spare", calls, **options)
    main = service("main", calls, on_error={code: OnError.use(spare)}, **options)
    teach(runtime, ("tool", "main"), [("main", 0), ("spare", 1)] * 50)
    caller_of(main).run("Find it.", runtime=runtime)
    assert "spare" not in calls


def test_alternatives_for_one_kind_of_failure_are_ranked(runtime):
    calls = []
    rules = {"down": OnError.use(service("b", calls), service("c", calls))}

    @tool(on_error=rules)
    def main() -> str:
        raise ToolError("It is down.", code="down")

    assert scored(caller_of(main), runtime, lambda name: name == "c", 15)[-5:] == ["c"] * 5


def test_a_complaint_about_another_part_spares_the_tool(runtime):
    main = service("main", [], on_error={"*": OnError.use(service("spare", []))})
    after = scripted("writer", lambda _: "Text.")

    @role(uses=[main, after], learn=True)
    async def team(task: str, ctx: Context) -> str:
        return await ctx.run(after, await ctx.call(main))

    for about, outcome in (("role:writer", 1), ("tool:main", 0), (None, 0)):
        give_feedback(runtime, team.run("Go.", runtime=runtime).id, 0, about=about)
        assert trials(runtime, "tool")[-1].outcome == outcome


def test_a_passage_that_draws_complaints_gives_way(runtime):
    policies = Knowledge("policies", results=1)
    documents = {
        "old.md": "How long does a refund take? A refund takes ninety days.",
        "new.md": "We pay refunds within five days.",
        "menu.md": "The canteen serves soup on Mondays.",
    }
    policies.add(documents, runtime=runtime)
    adviser = scripted("adviser", asked, memory=Memory(knowledge=policies), learn=True)
    shown = scored(
        adviser, runtime, lambda text: "five" in text, 20, "How long does a refund take?"
    )
    assert "ninety" in shown[0]
    assert all("five" in each and "ninety" not in each for each in shown[-5:])
    assert not any("soup" in each for each in shown)
    assert learned(runtime, "passage")[0].finding.startswith("1 of 2 passages")


@pytest.mark.parametrize(("description", "is_frozen"), [("", False), ("Answers.", True)])
def test_the_leads_pick_stands_with_no_description_or_no_evidence(runtime, description, is_frozen):
    templates = [Template(n, description=description, result=n) for n in ("refund", "cancel")]
    team = Planner(scripted("lead", lambda _: pick("cancel"), learn=True), templates=templates)
    runtime.freeze_learning(is_frozen)
    assert {team.run("Help.", runtime=runtime).output for _ in range(10)} == {"cancel"}
