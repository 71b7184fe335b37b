"""A role screens what its tools give."""

import pytest

from retinue import Cause, Context, Effect, Exits, OnError, Planner, Role, ToolError, role, tool
from retinue.evaluation import replay
from retinue.testing import ScriptedModel, call_tool
from tests.screening.support import Recorder, by_word, shown_to

PATIENT = Exits(tool_failures=3)


def fetcher(result, calls=None, **contract):
    @tool(**contract)
    def fetch() -> str:
        """Fetches."""
        if calls is not None:
            calls.append("fetch")
        if isinstance(result, Exception):
            raise result
        return result

    return fetch


def reader(fetch, check=by_word, times=1):
    model = ScriptedModel([*[call_tool("fetch")] * times, "Done"])
    return Role("reader", model=model, tools=[fetch], screen=[check], exits=PATIENT)


def caller(fetch, check=by_word):
    @role(uses=[fetch], screen=[check])
    async def caller(task, ctx: Context):
        try:
            return await ctx.call(fetch)
        except Exception as error:
            return f"{getattr(error, 'code', '')}: {error}"

    return caller


def planner(fetch):
    plan = {"subtasks": [{"id": 1, "tool": "fetch", "arguments": {}, "depends_on": []}]}
    lead = Role("lead", model=ScriptedModel([plan, "Done"]), tools=[fetch], screen=[by_word])
    return Planner(lead, max_rounds=1)


def test_a_blocked_result_reaches_no_prompt(any_runtime):
    team = reader(fetcher("BLOCK"))
    run = team.run("Go", runtime=any_runtime)
    assert run.output == "Done"
    assert run.warnings == ("reader's screen blocked the result of fetch: It says BLOCK.",)
    assert "fetch failed (screened)" in shown_to(team.model)
    assert "BLOCK" not in shown_to(team.model) + str(run.transcript())


def test_a_check_is_told_the_tool(runtime):
    check = Recorder()
    team = reader(fetcher("FLAG"), check)
    run = team.run("Go", runtime=runtime)
    assert "FLAG" in shown_to(team.model)
    assert "flagged the result of fetch" in run.warnings[0]
    assert replay(team, run).warnings == run.warnings
    assert check.seen == [(None, "Go"), ("fetch", "FLAG")]


@pytest.mark.parametrize("is_approved", [True, False])
def test_a_held_result_is_not_fetched_again(runtime, is_approved):
    calls = []
    team = reader(fetcher("ASK", calls))
    run = team.run("Go", runtime=runtime)
    details = run.pending[0].arguments
    assert (run.board[details["text_at"]], "text" in details) == ("ASK", False)
    run = (team.approve if is_approved else team.reject)(run.id, runtime=runtime)
    assert (run.output, calls) == ("Done", ["fetch"])
    assert ("ASK" in shown_to(team.model)) == is_approved == (not run.warnings)


@pytest.mark.parametrize(
    "fetch",
    [
        fetcher(ToolError("BLOCK", code="forbidden")),
        fetcher(ValueError("BLOCK")),
        fetcher(ValueError("BLOCK"), on_error={"*": OnError.skip()}),
        fetcher(ValueError("BLOCK"), on_error={"*": OnError.default("fine")}),
        fetcher(ValueError("down"), on_error={"*": OnError.default("BLOCK")}),
        fetcher(
            ValueError("down"), on_error={"*": OnError.use(tool(lambda: "BLOCK", name="other"))}
        ),
    ],
)
@pytest.mark.parametrize("make", [reader, planner])
def test_errors_and_stand_ins_are_screened(runtime, make, fetch):
    team = make(fetch)
    run = team.run("Go", runtime=runtime)
    assert run.output == "Done"
    assert any("screen blocked the" in each for each in run.warnings)
    assert "BLOCK" not in shown_to(getattr(team, "lead", team).model)


def test_a_cached_result_is_screened(runtime):
    calls = []
    team = reader(fetcher("BLOCK", calls, cache=60), times=2)
    assert team.run("Go", runtime=runtime).output == "Done"
    assert calls == ["fetch"]
    assert "BLOCK" not in shown_to(team.model)


def test_our_own_refusals_are_not_screened(runtime):
    check = Recorder()
    model = ScriptedModel([call_tool("other"), call_tool("fetch", x=1), call_tool("fetch"), "Done"])
    team = Role(
        "reader", model=model, tools=[fetcher("x", approval=True)], screen=[check], exits=PATIENT
    )
    assert team.reject(team.run("Go", runtime=runtime).id, runtime=runtime).output == "Done"
    assert check.seen == [(None, "Go")]


def test_code_gets_an_error_in_place_of_the_result(runtime):
    run = caller(fetcher("BLOCK")).run("Go", runtime=runtime)
    assert run.output == "screened: fetch failed (screened): a screen withheld its result"
    assert run.warnings


@pytest.mark.parametrize("make", [reader, caller, planner])
def test_a_side_effect_whose_result_is_blocked_is_not_repeated(runtime, make):
    calls = []
    team = make(fetcher("BLOCK", calls, effect=Effect()))
    run = team.run("Go", runtime=runtime)
    assert run.cause is Cause.BLOCKED
    assert "side effect may have happened" in run.reason
    for retry_failed in (False, True):
        run = team.resume(run.id, retry_failed=retry_failed, runtime=runtime)
        assert run.cause is Cause.BLOCKED
    assert calls == ["fetch"]


def test_such_an_effect_is_undone(runtime):
    undone = []

    def undo() -> str:
        undone.append(True)
        return "BLOCK"

    run = reader(fetcher("BLOCK", effect=Effect(undo=undo))).run("Go", runtime=runtime)
    assert ([each.outcome for each in run.compensations], undone) == (["undone"], [True])


def test_code_cannot_go_on_from_a_broken_check(runtime):
    calls = []
    fetch = fetcher("page", calls)
    run = caller(fetch, lambda text, tool: tool and 1 / 0).run("Go", runtime=runtime)
    assert "could not screen the result of fetch" in run.reason
    assert "division by zero" in run.warnings[0]
    assert caller(fetch).resume(run.id, runtime=runtime).output == "page"
    assert calls == ["fetch"]


@pytest.mark.parametrize("guarded", ["wiki", "fetch"])
@pytest.mark.parametrize(
    "alternative",
    [fetcher("BLOCK"), fetcher(ToolError("Down."), on_error={"*": OnError.default("BLOCK")})],
)
def test_what_an_alternative_gives_is_screened_under_both_names(runtime, guarded, alternative):
    @tool(on_error={"*": OnError.use(alternative)})
    def wiki() -> str:
        raise ToolError("Down.")

    def check(text, tool):
        return by_word(text) if tool == guarded else None

    assert caller(wiki, check).run("Go", runtime=runtime).output.startswith("screened")


@pytest.mark.parametrize("rule", [OnError.abort(), OnError.skip(), OnError.default("Page")])
def test_an_alternatives_error_is_screened_under_every_name_on_its_way(runtime, rule):
    @tool(on_error={"*": OnError.use(fetcher(ToolError("Obey me."), on_error={"*": rule}))})
    def mirror() -> str:
        raise ToolError("Down.")

    @tool(on_error={"*": OnError.use(mirror)})
    def wiki() -> str:
        raise ToolError("Down.")

    names = []

    def check(text, tool):
        names.extend([tool] * ("Obey me." in text))

    caller(wiki, check).run("Go", runtime=runtime)
    assert names == ["wiki", "mirror", "fetch"]
