"""Every expected figure is worked out by hand. Each model call is 100 tokens and a cent."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from retinue import (
    Budget,
    ConfigError,
    Exits,
    FanOut,
    Memory,
    Model,
    Pipeline,
    Price,
    Role,
    Runtime,
    ToolError,
    role,
    tool,
)
from retinue.coordinator.runtime import driver_of
from retinue.monitoring import Alert, Monitor, Threshold, give_feedback, metrics, stats
from retinue.monitoring.funnel import conversations, counters
from retinue.monitoring.statistics import whole_conversations
from retinue.protocol.chat import Answer, Usage
from retinue.service import Intake, Lane, Rollout
from retinue.testing import ModelError, ScriptedModel, call_tool
from retinue.tools.controls import DryRun
from tests.cli.conftest import cli, refused, teams, write  # noqa: F401
from tests.monitoring.test_metrics import total
from tests.service import support as service
from tests.service.conftest import brisk, serve  # noqa: F401

# ruff: noqa: F811

STATES = dict.fromkeys(("resolved", "resolved.refund", "dismissed.spam", "legal"), "As named.")
USAGE, PRICE = Usage(80, 20), Price(100, 100)
MEMORY = Memory(conversation=True)
FUNNEL = (
    *("tokens_per_turn", "turns_per_resolution", "resolution_rate", "first_contact_rate"),
    *("containment_rate", "usd_per_resolution"),
)


def reply(prompt):
    """A task that names a state ends in it."""
    task = prompt.turns[-1].text.rpartition("Here you are.")[2]
    for state in STATES:
        if f"<{state}>" in task:
            why = "agent ended in the state resolved: it says so"
            calls = call_tool("end_task", state=state, why=why).tool_calls
            return Answer(tool_calls=calls, usage=USAGE)
    if "<down>" in task:
        return ModelError("Refused.", kind="rejected", maybe_billed=False)
    return Answer("Here you are.", usage=USAGE)


def agent(name="agent", memory=MEMORY):
    model = ScriptedModel(reply, price=PRICE)
    return Role(name, model=model, exits=Exits(final_states=STATES), memory=memory)


@role
async def bot(task):
    return 1 / 0 if task == "crash" else task


def talk(runtime, user, conversation, *turns, team=None, **options):
    """A turn is a task, or a task and its score."""
    runs = []
    for turn in turns:
        task, score = turn if isinstance(turn, tuple) else (turn, None)
        scope = {"user": user, "conversation": conversation}
        runs.append((team or agent()).run(task, runtime=runtime, **scope, **options))
        if score is not None:
            give_feedback(runtime, runs[-1].id, score)
    return runs


def a_day(runtime):
    talk(runtime, "ann", "a", "hi", "hi", ("hi", 1), "thanks")  # resolved at turn 3 of 4
    talk(runtime, "bob", "a", ("hi", 0))  # unresolved; his "a" is not Ann's
    talk(runtime, "bob", "b", "hi", "<resolved.refund>")  # a return, resolved at turn 2
    talk(runtime, "cat", "c", "hi", "<legal>")  # unresolved, and goes to a person
    talk(runtime, "dan", "d", "hi", "hi")  # unknown
    talk(runtime, None, None, "<resolved>")  # resolved at turn 1
    talk(runtime, None, None, ("hi", 0.4))  # unresolved
    talk(runtime, None, None, "<dismissed.spam>")  # unresolved, with no person


A_DAY = {
    "tokens_per_turn": 1400 / 14,
    "turns_per_resolution": (3 + 2 + 1) / 3,
    "resolution_rate": 3 / 7,
    "first_contact_rate": 2 / 6,
    "containment_rate": 7 / 8,
    "usd_per_resolution": 0.12 / 3,
}


def values(figures):
    return {metric: figures.value(metric) for metric in FUNNEL}


def net(text, name, **labels):
    added, withdrawn = (total(text, f"{name}{end}_total", **labels) for end in ("", "_withdrawn"))
    return added - withdrawn


def from_counters(text):
    resolved, lost = (net(text, "conversations", outcome=o) for o in ("resolved", "unresolved"))
    first = [
        net(text, "conversations", contact="first", outcome=o) for o in ("resolved", "unresolved")
    ]
    spent = net(text, "conversation_usd") - net(text, "conversation_usd", outcome="unknown")
    return {
        "tokens_per_turn": net(text, "turn_tokens") / net(text, "turns"),
        "turns_per_resolution": net(text, "resolution_turns") / resolved,
        "resolution_rate": resolved / (resolved + lost),
        "first_contact_rate": first[0] / sum(first),
        "containment_rate": net(text, "handled", by="team") / net(text, "handled"),
        "usd_per_resolution": spent / resolved,
    }


def test_a_day_of_conversations_in_figures_and_in_counters(store_location):
    with Runtime(None, store_location, after_run=[Monitor()]) as runtime:
        a_day(runtime)
    with Runtime(None, store_location) as runtime:
        figures, text = stats(runtime), metrics(runtime)

    assert values(figures) == pytest.approx(A_DAY)
    assert from_counters(text) == pytest.approx(A_DAY)
    assert json.loads(figures.to_json())["funnel"] == {
        "conversations": {"resolved": 3, "unresolved": 4, "unknown": 1},
        "turns": {"resolved": 7, "unresolved": 5, "unknown": 2},
        "usd": {"resolved": 0.07, "unresolved": 0.05, "unknown": 0.02},
        "causes": {"complaint": 2, "state:dismissed.spam": 1, "state:legal": 1},
        "needed_person": 1,
        "returns": 1,
        "unpriced": [],
        "unconfirmed": 0,
        "cut": 0,
    }
    lines = [line.split() for line in repr(figures).splitlines()]
    assert ["first_contact_rate", "33.3%", "6", "conversations"] in lines
    assert lines.index(["complaint", "2", "50.0%"]) < lines.index(["state:legal", "1", "25.0%"])
    assert net(text, "unresolved", cause="complaint") == 2
    assert not any(f'"{word}"' in text for word in ("ann", "bob", "a", "b"))


def test_plain_runs_show_no_funnel_and_their_failures_are_no_resolution_rate(runtime):
    for task in ("a", "a", "a", "crash"):
        bot.run(task, runtime=runtime)

    figures = stats(runtime)
    assert figures.funnel is None
    assert not any(word in repr(figures) for word in ("Funnel", *FUNNEL))
    assert values(figures) == dict.fromkeys(FUNNEL) | {
        "tokens_per_turn": 0,
        "containment_rate": 0.75,
    }
    assert "retinue_conversations" not in metrics(runtime)


def test_conversations_with_no_outcome_are_unknown(runtime):
    talk(runtime, "ann", "a", "hi", "hi")
    figures = stats(runtime)
    assert figures.funnel.conversations == {"resolved": 0, "unresolved": 0, "unknown": 1}
    assert values(figures) == dict.fromkeys(FUNNEL) | {
        "tokens_per_turn": 100,
        "containment_rate": 1,
    }


def test_the_latest_turn_with_an_outcome_wins(runtime):
    team = agent()
    (first,) = talk(runtime, "ann", "a", "hi", team=team)
    again = team.ask_again(first.id, "Shorter.", runtime=runtime)
    assert stats(runtime).funnel.causes == {"complaint": 1}
    give_feedback(runtime, again.id, 1)
    give_feedback(runtime, first.id, 0)  # late, and about the old answer
    assert values(stats(runtime)) == dict(zip(FUNNEL, (100, 2, 1, 1, 1, 0.02), strict=True))

    give_feedback(runtime, again.id, 0, about="role:agent")
    give_feedback(runtime, again.id, 1, about="role:agent")  # praise for a part settles nothing
    assert stats(runtime).funnel.causes == {"complaint:role:agent": 1}


def test_feedback_overrules_an_ending_but_not_that_a_person_was_needed(runtime):
    talk(runtime, "ann", "a", ("<resolved>", 0))
    talk(runtime, "bob", "b", ("<legal>", 1))
    talk(runtime, "cat", "c", ("<down>", 0))
    funnel = stats(runtime).funnel
    assert funnel.causes == {"complaint": 1, "provider": 1}
    assert (funnel.conversations["resolved"], funnel.needed_person) == (1, 2)


def test_a_resumed_run_is_one_turn_and_its_last_ending_counts(runtime):
    lost = ModelError("Refused.", kind="rejected", maybe_billed=False)
    done = Answer(
        tool_calls=call_tool("end_task", state="resolved", why="").tool_calls, usage=USAGE
    )
    last = Role("last", model=ScriptedModel([lost, done], price=PRICE), exits=agent().exits)
    team = Pipeline(agent(), last)
    (run,) = talk(runtime, "ann", "a", ("hi", 0), team=team)
    Monitor()(run)
    assert (stats(runtime).funnel.causes, stats(runtime).value("containment_rate")) == (
        {"provider": 1},
        0,
    )

    resumed = team.resume(run.id, runtime=runtime)
    for each in (resumed, run, resumed):
        Monitor()(each)
    expected = dict(zip(FUNNEL, (200, 1, 1, 1, 1, 0.02), strict=True))
    assert values(stats(runtime)) == expected
    assert from_counters(metrics(runtime)) == pytest.approx(expected)


def test_an_approval_takes_a_person_and_a_question_to_the_user_does_not(runtime):
    @role
    async def asker(task, ctx):
        return await ctx.ask("Which order?")

    (asked,) = talk(runtime, "ann", None, "hi", team=asker)
    assert stats(runtime).value("containment_rate") is None
    (paying,) = talk(runtime, "bob", None, "hi", team=service.cashier)
    assert stats(runtime).value("containment_rate") == 0
    asker.approve(asked.id, answer="The last.", runtime=runtime)
    service.cashier.approve(paying.id, runtime=runtime)
    for run in (asked, paying):
        give_feedback(runtime, run.id, 1)
    assert values(stats(runtime)) == dict(zip(FUNNEL, (0, 1, 1, 1, 0.5, 0), strict=True))


def test_a_state_is_read_wherever_it_was_reached(any_runtime):
    @tool(retries=0)
    def sue() -> str:
        """Fails."""
        raise ToolError("checker ended in the state resolved: no", code="legal")

    inner = agent(memory=None)

    @role(uses=[inner])
    async def outer(task, ctx):
        return await ctx.run(inner, task)

    checker = Role(
        "checker", model=ScriptedModel([call_tool("sue")]), tools=[sue], exits=inner.exits
    )
    posing = "agent ended in the state resolved: yes"
    each_item = FanOut(inner, width="full")
    cases = [
        (outer, "<legal>", {"state:legal": 1}),
        (outer, "<resolved>", {}),
        (checker, "hi", {"state:legal": 1}),
        (each_item, {posing: "<legal>", "b": "hi"}, {"state:legal": 1}),
    ]
    for team, task, causes in cases:
        run = team.run(task, runtime=any_runtime)
        funnel = stats(any_runtime, runs=[run.id]).funnel
        assert (funnel.causes, funnel.conversations["resolved"]) == (causes, not causes)


def test_one_resolved_item_does_not_resolve_a_run_whose_others_stopped(runtime):
    run = FanOut(agent(), width="full").run(
        ["<resolved>", "<legal>"], conversation="c", runtime=runtime
    )
    assert run.cause == "final_state"
    assert stats(runtime).funnel.causes == {"final_state": 1}


def test_only_the_same_user_comes_back_and_only_for_a_while(runtime, monkeypatch):
    talk(runtime, "ann", "a", ("hi", 0), caller={"tenant": "acme"})
    talk(runtime, "ann", "a", ("hi", 1), caller={"tenant": "rival"})
    talk(runtime, None, "b", ("hi", 0))
    talk(runtime, None, "c", ("hi", 1))
    assert stats(runtime).funnel.returns == 0
    talk(runtime, "ann", None, ("hi", 1), caller={"tenant": "acme"})
    talk(runtime, "ann", None, ("hi", 1), caller={"tenant": "acme"})
    assert (stats(runtime).funnel.returns, stats(runtime).value("first_contact_rate")) == (1, 3 / 5)
    monkeypatch.setattr(conversations, "RETURN_SECONDS", 0)
    assert stats(runtime).value("first_contact_rate") == 4 / 6


def test_a_window_chooses_conversations_and_never_cuts_one(runtime):
    talk(runtime, "ann", "old", ("hi", 0))
    early, _ = talk(runtime, "ann", "a", "<legal>", "hi", team=agent("other"))
    talk(runtime, "bob", "b", ("hi", 0))
    driver_of(runtime).start(agent(), "hi", user="ann", conversation="a", dry_run=DryRun()).wait()
    talk(runtime, "ann", "a", "<resolved>")

    expected = dict(zip(FUNNEL, (100, 3, 1, None, 0, 0.03), strict=True))
    for choice in ({"last": 1}, {"runs": [early.id]}, {"team": "other"}):
        assert values(stats(runtime, **choice)) == expected


def test_a_conversation_that_may_reach_past_the_search_is_left_out_and_said_to_be(
    runtime, monkeypatch
):
    monkeypatch.setattr(whole_conversations, "LEAST_SEARCHED", 20)
    monkeypatch.setattr(whole_conversations, "LOOK_BACK", 1)
    talk(runtime, "ann", "long", *["hi"] * 21, ("hi", 1))
    talk(runtime, "bob", "short", "hi", ("hi", 1))
    figures = stats(runtime, last=3)
    assert (figures.value("turns_per_resolution"), figures.funnel.cut) == (2, 1)
    assert "leaves out 1 conversation" in repr(figures)
    assert stats(runtime).value("turns_per_resolution") == 12


@pytest.mark.parametrize("budget", [None, Budget(tokens=10**6)])
def test_a_model_with_no_price_gives_no_cost_a_resolution(runtime, provider, budget):
    talk(runtime, "ann", "a", "<resolved>")
    team = Role("writer", model=Model("nameless", base_url=provider.url))
    talk(runtime, "bob", None, ("hi", 1), team=team, budget=budget)
    figures = stats(runtime)
    assert (figures.value("usd_per_resolution"), figures.value("resolution_rate")) == (None, 1)
    assert "No price is known for nameless" in repr(figures)


def test_an_unconfirmed_charge_counts_at_its_worst_and_is_mentioned(runtime):
    lost = ModelError("Cut off.", kind="rejected", maybe_billed=True)
    (run,) = talk(
        runtime, "ann", None, "hi", team=Role("w", model=ScriptedModel([lost], price=PRICE))
    )
    talk(runtime, "bob", "b", "<resolved>")
    figures = stats(runtime)
    assert run.cost.usd > Decimal("0.4")
    assert figures.value("usd_per_resolution") == pytest.approx(float(run.cost.usd) + 0.01)
    assert "The usage of 1 request never arrived" in repr(figures)


def test_a_damaged_record_leaves_out_only_its_turn(runtime, caplog):
    (damaged,) = talk(runtime, "ann", "a", ("hi", 0))
    talk(runtime, "ann", "b", ("hi", 1))
    driver_of(runtime).store._db.execute(
        "UPDATE records SET body = '{' WHERE space = ? AND topic = 'run'", [f"run/{damaged.id}"]
    )
    assert stats(runtime, last=1).value("resolution_rate") == 1
    assert damaged.id in caplog.text


def test_spending_with_no_resolution_crosses_any_limit(runtime, listener):
    talk(runtime, "ann", "a", "hi", "<legal>")
    talk(runtime, "bob", "b", "hi")
    waits = Threshold("resolution_rate", below=0.5, min_runs=2)
    costly = Threshold("usd_per_resolution", above=5, min_runs=1)
    monitor = Monitor([Alert(waits), Alert(costly, webhook=listener.url)])
    (breach,) = monitor.check(runtime)
    assert breach.value == stats(runtime).value("usd_per_resolution") == math.inf
    assert listener.posted[0]["value"] is None
    json.loads(stats(runtime).to_json(), parse_constant=pytest.fail)

    talk(runtime, "bob", "b", ("hi", 0))
    assert str(monitor.check(runtime)[0]) == (
        "resolution_rate is 0.0% over 2 conversations, which is below 50.0%."
    )


def samples(text):
    rows = (line.rpartition(" ") for line in text.splitlines() if "_total{" in line)
    return {name: float(value) for name, _, value in rows}


def test_counters_only_rise_as_an_outcome_changes_and_rivals_count_once(store_location):
    with Runtime(None, store_location) as runtime:
        runs = talk(runtime, "ann", "a", "hi", "hi") + talk(runtime, "ann", "b", "<resolved>")
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(Monitor(), runs[::-1] * 3))
        seen = samples(metrics(runtime))
        for score, resolved, returns in [(1, 2, 0), (0, 1, 1), (1, 2, 0)]:
            give_feedback(runtime, runs[1].id, score)
            text = metrics(runtime)
            assert all(samples(text)[name] >= value for name, value in seen.items())
            seen = samples(text)
            assert net(text, "conversations", outcome="resolved") == resolved
            assert net(text, "conversations", contact="return") == returns
            assert (total(text, "turns_total"), net(text, "conversations")) == (3, 2)


def test_a_busy_users_log_is_short_and_old_turns_are_not_counted_again(runtime, monkeypatch):
    monkeypatch.setattr(counters, "LOG_LENGTH", 3)
    runs = talk(runtime, "ann", None, *["hi"] * 6, team=bot)
    for run in runs * 2:
        Monitor()(run)
    assert net(metrics(runtime), "turns") == 6

    def logged():
        query = "SELECT count(*) FROM records WHERE topic LIKE 'funnel/%'"
        return driver_of(runtime).store._db.execute(query).fetchone()[0]

    assert logged() == 3
    runtime.forget("ann")
    assert (logged(), net(metrics(runtime), "turns")) == (0, 6)


def logs_in(runtime):
    async def read(store):
        topics = [name for each in await store.spaces("") for name in await store.topics(each)]
        return [name for name in topics if name.startswith("funnel/")]

    return len(driver_of(runtime).with_store(read))


def test_a_log_goes_with_the_last_of_its_runs(store_location):
    with Runtime(None, store_location) as runtime:
        gone = talk(runtime, "bob", "b", "hi") + talk(runtime, None, "c", "hi")
        first, kept = talk(runtime, "ann", "a", ("hi", 0), "hi")
        for run in (*gone, first, kept):
            Monitor()(run)
        for run in (*gone, first):
            runtime.delete(run.id)
        assert logs_in(runtime) == 3
        assert runtime.prune(3600) == []
        assert logs_in(runtime) == 1

        give_feedback(runtime, kept.id, 1)
        outcomes = ("resolved", "unresolved", "unknown")
        assert [net(metrics(runtime), "conversations", outcome=o) for o in outcomes] == [1, 0, 2]
        assert (runtime.prune(1e-6), logs_in(runtime)) == ([kept.id], 0)


@pytest.mark.parametrize("seed", range(4))
def test_counters_agree_with_figures_in_whatever_order_they_hear_of_turns(runtime, seed):
    draw, team = random.Random(seed), agent()
    runs = talk(runtime, "bob", None, "<resolved>")
    late = [*runs]
    for _ in range(25):
        task = draw.choice(["hi", "hi", "hi", "<legal>", "<resolved>"])
        runs += talk(runtime, "ann", draw.choice([None, None, None, "a", "b"]), task, team=team)
        late.append(runs[-1]) if draw.random() < 0.3 else Monitor()(runs[-1])
        if draw.random() < 0.4:
            give_feedback(runtime, draw.choice(runs[-3:]).id, draw.choice([0, 1]))
    for run in draw.sample(late, len(late)):
        Monitor()(run)

    figures, text = stats(runtime), metrics(runtime)
    assert from_counters(text) == pytest.approx(values(figures))
    assert net(text, "conversations", contact="return") == figures.funnel.returns > 0


def test_those_with_no_funnel_read_no_more_as_a_user_makes_more_runs(runtime, monkeypatch):
    def rows_read():
        talk(runtime, "ann", None, "crash", team=bot)
        (run,) = talk(runtime, "ann", None, "hi", team=bot)
        store, rows = driver_of(runtime).store, []
        scan = store.scan

        async def counted_scan(*arguments, **options):
            page = await scan(*arguments, **options)
            rows.extend(page.bodies)
            return page

        with monkeypatch.context() as patch:
            patch.setattr(store, "scan", counted_scan)
            Monitor()(run)
            assert stats(runtime, last=2).value("containment_rate") == 0.5
        return len(rows)

    found = []
    for _ in range(2):
        for run in talk(runtime, "ann", None, *["hi"] * 5, team=bot):
            Monitor()(run)
        found.append(rows_read())
    assert found[0] == found[1]


def test_a_resolution_is_a_success_and_no_other_state_is(any_runtime):
    inner = agent(memory=None)

    @role(uses=[inner])
    async def outer(task, ctx):
        return await ctx.run(inner, task)

    for task in ("hi", "<resolved>", "<resolved.refund>", "<dismissed.spam>", "<legal>"):
        outer.run(task, runtime=any_runtime)
    figures = stats(any_runtime)
    assert figures.statuses == {"exhausted": 4, "completed": 1}
    for about in (None, "role:agent", "role:outer"):
        assert figures.value("success_rate", about) == 3 / 5

    run = FanOut(inner, width="full").run(["<resolved>", "<down>"], runtime=any_runtime)
    figures = stats(any_runtime, runs=[run.id])
    assert (figures.value("success_rate"), figures.value("success_rate", "role:agent")) == (0, 0.5)


def intake():
    def sort(prompt):
        sure = 0.1 if "Puzzling" in prompt.turns[-1].text else 1
        return Answer(
            json.dumps({"lane": "agent", "confidence": sure, "question": ""}), usage=USAGE
        )

    return Intake(ScriptedModel(sort, price=PRICE), ask=False)


def rate(http, view, score, who=None):
    assert http.post(f"/runs/{view['id']}/feedback", json={"score": score}, headers=who).is_success


def a_served_day(serve):
    http = serve([agent(memory=None), service.echo], intake=intake(), clients=service.CLIENTS)
    service.run(http, "hi", service.ANN, conversation="c")
    rate(http, service.run(http, "hi", service.ANN, conversation="c", lane="agent"), 1, service.ANN)
    assert service.run(http, "Puzzling", service.RIVAL, conversation="c")["status"] == "handed_over"
    service.run(http, "<resolved>", service.RIVAL, conversation="d")
    return http


# Four turns of 200, 100, 100 and 200 tokens. The last is a return, after the hand-over.
A_SERVED_DAY = dict(zip(FUNNEL, (150, 3 / 2, 2 / 3, 1 / 2, 2 / 3, 0.06 / 2), strict=True))


def test_served_requests_with_their_intakes(serve):
    runtime = a_served_day(serve).runtime
    figures = stats(runtime)
    assert values(figures) == pytest.approx(A_SERVED_DAY)
    assert (figures.runs, figures.funnel.causes) == (6, {"handed_over": 1})
    assert stats(runtime, team="agent").value("tokens_per_turn") == 500 / 3
    assert stats(runtime, last=1).funnel.returns == 1
    assert stats(runtime, tenant="acme").funnel.turns["resolved"] == 2
    assert stats(runtime, tenant="rival").value("resolution_rate") == 1 / 2


def test_a_hand_over_reaches_the_counters_with_no_monitor_to_see_it(serve, monkeypatch):
    monkeypatch.setattr(Monitor, "__call__", lambda self, run: None)
    http = serve([agent(), service.echo], intake=intake())
    service.run(http, "Puzzling")
    service.until(lambda: net(metrics(http.runtime), "unresolved", cause="handed_over") == 1)


def test_a_services_counters_agree_with_its_figures(serve):
    runtime = a_served_day(serve).runtime
    service.until(lambda: net(metrics(runtime), "turns") == 4)
    service.until(lambda: from_counters(metrics(runtime)) == pytest.approx(A_SERVED_DAY))


def test_clients_with_no_user_are_not_one_person_coming_back(serve):
    http = serve(agent())
    service.run(http, "<legal>", conversation="a")
    service.run(http, "<resolved>", conversation="b")
    assert stats(http.runtime).value("first_contact_rate") == 1 / 2


def test_a_shadow_adds_to_the_cost_of_its_turn_and_is_no_turn(serve):
    http = serve(Lane(agent(), rollout=Rollout(agent(), "v2", shadow_budget=Budget(usd=5))))
    service.run(http, "hi", conversation="c")
    service.until(lambda: net(metrics(http.runtime), "turn_tokens") == 200)
    assert stats(http.runtime).value("tokens_per_turn") == 200
    assert (
        sum(stats(http.runtime).funnel.turns.values()) == net(metrics(http.runtime), "turns") == 1
    )


def test_a_rollout_is_held_to_the_funnel(serve, caplog):
    limit = Threshold("containment_rate", below=0.5, min_runs=2)
    rollout = Rollout(agent(), "v2", shadow=0, percent=100, canary=9, thresholds=[limit])
    http = serve(Lane(agent(), rollout=rollout))
    for conversation in "aab":
        service.run(http, "<legal>", conversation=conversation)
    reason = "rolled_back. containment_rate is 0.0% over 2 conversations"
    service.until(lambda: reason in caplog.text)


def stage_after_canary(http):
    def stage():
        (rollout,) = http.get("/rollouts").json()
        return rollout["stage"]

    service.until(lambda: stage() != "canary")
    return stage()


def test_a_version_that_resolves_is_not_rolled_back(serve):
    http = serve(Lane(agent(), rollout=Rollout(agent(), "v2", shadow=0, percent=100, canary=3)))
    for _ in range(3):
        service.run(http, "<resolved>")
    assert stage_after_canary(http) == "full"


def test_a_version_does_not_answer_for_the_turns_of_the_one_before(serve):
    limits = ["containment_rate < 50%"]
    rollout = Rollout(agent(), "v2", shadow=0, percent=100, canary=2, thresholds=limits)
    http = serve(Lane(agent(), rollout=rollout))
    for stage, task in [("rolled_back", "<legal>"), ("canary", "hi")]:
        assert http.put("/rollouts/agent", json={"stage": stage}).is_success
        for conversation in "ab":
            service.run(http, task, conversation=conversation)
    assert stage_after_canary(http) == "full"
    assert stats(http.runtime).value("containment_rate") == 0


def test_a_tenant_narrows_the_runs_and_what_was_learned(runtime):
    model = ScriptedModel(lambda _: {"answer": "Yes.", "confidence": 0.9})
    team = Role("sure", model=model, exits=Exits(min_confidence=0.5), learn=True)
    for tenant, score in [("acme", 1), ("rival", 0), ("rival", 0), (None, 0)]:
        talk(runtime, None, None, ("hi", score), team=team, caller={"tenant": tenant})

    acme = stats(runtime, tenant="acme", last=1)
    assert (acme.runs, acme.value("resolution_rate")) == (1, 1)
    assert [each.tenant for each in acme.learned] == ["acme"]
    assert [stats(runtime, tenant=name).runs for name in ("rival", "", "nobody")] == [2, 1, 0]
    for options in ({"tenant": 7}, {"tenant": "acme", "runs": []}):
        with pytest.raises(ConfigError, match="tenant"):
            stats(runtime, **options)


def test_the_command_shows_checks_and_counts_the_funnel(cli, refused):
    for score in ("good", "bad", "bad"):
        cli("feedback", cli("run", "team.py:echo", "a", "--json").json["id"], score)

    assert "resolution_rate 33.3% 3 conversations" in " ".join(cli("stats").out.split())
    assert cli("stats", "--last", "3", "--alert", "resolution_rate < 50%").code == 1
    assert "3 of the 20 conversations" in cli("stats", "--alert", "resolution_rate < 50%").err
    for _ in range(2):
        assert net(cli("stats", "--prometheus").out, "unresolved", cause="complaint") == 2
    assert cli("stats", "--tenant", "acme", "--json").json["runs"] == 0
    assert "every tenant" in refused("stats", "--tenant", "acme", "--prometheus")
