"""Whatever a run leaves out is in its warnings and its failures."""

import json

import pytest

from retinue import (
    Failure,
    FanOut,
    Limits,
    Model,
    OnError,
    Pipeline,
    Role,
    Supervisor,
    ToolError,
    role,
    tool,
)
from retinue.testing import ScriptedModel, call_tool


@role
def invert(number):
    return 1 / number


def test_kept_failures_are_listed_by_key_and_warned_of(any_runtime):
    team = FanOut(invert, on_error="keep")
    run = team.run({"a": 1, (1, 2): 0, "c": 4, "d": 0}, runtime=any_runtime)
    reason = "invert failed: ZeroDivisionError: division by zero"
    for each in (run, any_runtime.load(run.id)):
        assert each.status == "completed"
        assert each.failures == tuple(
            Failure(key, "invert", reason, "each invert") for key in [(1, 2), "d"]
        )
        assert each.warnings == (
            "each invert went on without 2 of 4 items, which did not finish ([1,2], d). "
            f"The first reason: {reason}",
        )
    assert json.loads(run.to_json())["failures"][1]["key"] == "d"


def test_a_failure_that_stops_the_run_is_listed_until_a_resume_mends_it(runtime):
    broken = {0}
    team = FanOut(role(lambda n: 1 / (n not in broken), name="check"))
    run = team.run([5, 0], runtime=runtime)
    assert ([each.key for each in run.failures], run.warnings) == ([1], ())
    broken.clear()
    assert team.resume(run.id, runtime=runtime).failures == ()


def test_a_failure_names_the_role_within_an_items_team_and_is_listed_once(runtime):
    same = role(lambda n: n, name="same")
    team = Pipeline(FanOut(Pipeline(same, invert), on_error="keep"), FanOut(same))
    run = team.run([1, 0], runtime=runtime)
    assert [(each.key, each.role) for each in run.failures] == [(1, "invert")]
    assert len(run.warnings) == 1


def test_failures_within_a_function_role_or_many_fan_outs_make_one_warning(runtime):
    inner = FanOut(FanOut(invert, on_error="keep"))

    @role(uses=[inner])
    async def outer(task, ctx):
        return len(await ctx.run(inner, [[0, 1]] * 7))

    run = outer.run("go", runtime=runtime)
    assert (run.output, len(run.failures)) == (7, 7)
    (warning,) = run.warnings
    assert "went on without 7 items" in warning
    assert "and 2 more" in warning


def test_a_subtask_that_a_lead_worked_around_is_a_warning(runtime, script):
    @role
    def worker(task: str):
        return str(1 / len(task.replace("bad", "")))

    subtasks = [{"id": n, "worker": "worker", "task": t} for n, t in [(1, "good"), (2, "bad")]]
    lead = Role("lead", model=script(json.dumps({"subtasks": subtasks}), "All done."))
    run = Supervisor(lead, [worker], max_rounds=1).run("go", runtime=runtime)
    assert run.output == "All done."
    assert [(each.key, each.role) for each in run.failures] == [(2, "worker")]
    assert "supervisor went on without 1 of 2 subtasks" in run.warnings[0]


@pytest.fixture
def small(provider, model):
    provider.reset(keep_requests=True)
    return Model("stand-in", base_url=provider.url, price=model.price, context_window=4000)


def test_a_cut_input_says_how_much_was_seen(any_runtime, small, provider):
    run = Role("reader", model=small).run("¤" * 30_000, runtime=any_runtime)
    seen = provider.bill().requests[0]["messages"][-1]["content"].count("¤")
    assert 0 < seen < 30_000
    (warning,) = run.warnings
    assert f"reader saw {seen // 300}% of its input ({seen:,} of 30,000 characters)" in warning


def test_cuts_of_many_items_and_of_shared_values_are_added_up(runtime, small):
    reader = Role("reader", model=small, reads=["notes"])
    run = FanOut(reader, width="full").run(
        [*"abc"], shared={"notes": "x" * 40_000}, runtime=runtime
    )
    (warning,) = run.warnings
    assert "of its input in 3 tasks" in warning
    assert "of 120,003 characters" in warning


def test_an_input_that_fits_is_no_warning(runtime, small):
    run = Role("reader", model=small).run("x" * 3000, runtime=runtime)
    assert run.warnings == run.preview.warnings == ()


def test_the_preview_says_that_an_input_will_not_fit(runtime, small):
    reader = Role("reader", model=small)
    for team, task in [(reader, "x" * 30_000), (FanOut(reader), ["x" * 7000] * 9 + ["x" * 9000])]:
        preview = team.preview(task, runtime=runtime)
        assert "reader will not fit its context window" in preview.warnings[0]
        assert "will not fit" in repr(preview)
        assert "will not fit" in preview.to_html()


@tool
def fetch() -> str:
    """Fetches a page."""
    return "x" * 1500


@tool
def save(text: str) -> str:
    """Saves a text."""
    return "Saved."


@pytest.mark.parametrize(
    ("then", "warned"),
    [
        ([], "saw 66% of its tools' results (1,000 of 1,500 characters)"),
        ([call_tool("read_more", ref="ref:2", start=1000)], None),
        ([call_tool("read_more", ref="ref:2", start=1200)], "(1,300 of 1,500 characters)"),
        ([call_tool("save", text="ref:2")], None),
    ],
)
def test_a_tool_result_that_was_not_read_or_passed_on_is_a_warning(runtime, script, then, warned):
    model, limits = script(call_tool("fetch"), *then, "Done."), Limits(tool_result_bytes=1000)
    run = Role("clerk", model=model, tools=[fetch, save], limits=limits).run("go", runtime=runtime)
    assert run.output == "Done."
    assert warned in run.warnings[0] if warned else run.warnings == ()


@pytest.mark.parametrize("what", ["instructions", "model, which was stand-in,", "model's settings"])
def test_an_old_answer_under_a_changed_role_is_a_warning(runtime, model, provider, what):
    def reader(name="stand-in", instructions="In English.", settings=None):
        own = Model(name, base_url=provider.url, price=model.price, settings=settings)
        return Role("reader", model=own, instructions=instructions)

    change = {
        "instructions": {"instructions": "In French."},
        "model, which was stand-in,": {"name": "other"},
        "model's settings": {"settings": {"temperature": 1}},
    }[what]
    assert reader().run("go", run_id="x", runtime=runtime).warnings == ()
    (warning,) = reader(**change).run("go", run_id="x", runtime=runtime).warnings
    assert warning.startswith(f"reader's {what} ha")
    assert reader().run("go", run_id="x", runtime=runtime).warnings == ()
    assert provider.bill().calls == 1


def test_a_resume_warns_only_of_changed_roles_that_had_finished(runtime):
    def team(first, second):
        return Pipeline(role(first, name="first"), role(second, name="second"))

    run = team(lambda task: "old", lambda task: 1 / 0).run("go", runtime=runtime)
    run = team(lambda task: "new", lambda task: task).resume(run.id, runtime=runtime)
    assert run.output == "old"
    assert [each.split(" has ")[0] for each in runtime.load(run.id).warnings] == ["first's code"]


def test_a_script_that_stands_in_is_no_change(runtime):
    reader = Role("reader", model=ScriptedModel(["Yes."]))
    assert [reader.run("go", run_id="x", runtime=runtime).warnings for _ in "12"] == [(), ()]


@pytest.mark.parametrize(
    ("rule", "output", "instead"),
    [
        (OnError.last_good(), 1.1, "with an earlier result of it"),
        (OnError.default(1.0), 1.0, "with a default value"),
        (OnError.skip(), None, "without its result"),
    ],
)
def test_a_substitute_for_a_tools_result_is_warned_of(runtime, rule, output, instead):
    rates = [1.1]

    @tool(on_error={"*": rule})
    def rate() -> float:
        if not rates:
            raise ToolError("It is down.", code="down")
        return rates.pop()

    @role(uses=[rate])
    async def quote(task, ctx):
        return await ctx.call(rate)

    assert quote.run("", runtime=runtime).warnings == ()
    run = quote.run("", runtime=runtime)
    assert run.output == output
    assert run.warnings == (f"rate failed (down), so the run went on {instead}.",)
