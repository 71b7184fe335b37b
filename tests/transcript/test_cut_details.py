"""Where a text was cut before it was stored, a masked transcript shows no half of a detail."""

import re

import pytest

from retinue import Context, FanOut, File, Limits, Pipeline, Role, ToolError, role, tool
from retinue.journal.transcript.cut_ends import without_cut_ends
from retinue.protocol.chat import Answer
from retinue.service.http.redaction import redacted_run
from retinue.testing import ScriptedModel, call_tool
from retinue.util.pii import redact

DETAILS = ["4111 1111 1111 1111", "annabel.smithers@example.com"]
HALF = re.compile(r"\b4111|\b1111\b|annab|smithers")
each_detail = pytest.mark.parametrize("detail", DETAILS)


def crossing(detail, cut):
    """A text in which the detail starts six characters before `cut`."""
    return f"{'z' * (cut - 7)} {detail} and so on" + " and on" * 100


def check(run):
    assert HALF.search(str(run.transcript()))
    masked = str(redacted_run(run, redact).transcript())
    assert not HALF.search(masked), masked


@each_detail
def test_an_answer_that_was_cut_off_and_the_start_that_is_sent_back(runtime, detail):
    cut_off = Answer(f"{crossing(detail, 197)} {detail[:9]}", finish="length")
    check(Role("writer", model=ScriptedModel([cut_off, "Done"])).run("Go", runtime=runtime))


@each_detail
@pytest.mark.parametrize("shift", [0, 4])
def test_a_tools_error(runtime, detail, shift):
    @tool
    def look_up() -> str:
        """Looks up."""
        raise ToolError("z" * shift + f" {detail}," * 200)

    model = ScriptedModel([call_tool("look_up"), "Done"])
    check(Role("agent", model=model, tools=[look_up]).run("Go", runtime=runtime))


@each_detail
def test_a_failure_that_the_next_stage_is_given(runtime, detail):
    @role
    def broken(shift):
        raise ValueError("z" * shift + f" {detail}," * 200)

    team = Pipeline(FanOut(broken, on_error="keep"), Role("writer", model=ScriptedModel(["Done"])))
    check(team.run(list(range(30)), runtime=runtime))


@each_detail
@pytest.mark.parametrize("is_file", [False, True])
def test_an_excerpt_and_the_page_after_it(runtime, detail, is_file):
    text = f"{detail}, " * 300

    @tool
    def look_up():
        """Looks up."""
        return File(text.encode(), media_type="text/plain") if is_file else text

    for start in range(1000, 1030, 5):
        more = call_tool("read_more", ref="ref:2", start=start)
        model = ScriptedModel([call_tool("look_up"), more, "Done"])
        limits = Limits(tool_result_bytes=start)
        run = Role("agent", model=model, tools=[look_up], limits=limits).run("Go", runtime=runtime)
        check(run)
        sent = [each.text for each in model.prompts[-1].turns]
        assert [each.text for each in list(run.transcript())[-1].turns] == sent


def test_an_ellipsis_of_the_user_or_the_model_hides_nothing(runtime):
    run = Role("writer", model=ScriptedModel(["Maybe…"])).run("Well… go on…", runtime=runtime)
    assert str(redacted_run(run, redact).transcript()) == str(run.transcript())


def test_a_key_on_the_blackboard_is_masked_on_the_page(runtime):
    @role
    async def clerk(task, ctx: Context):
        await ctx.board.write(DETAILS[1], "Seen")

    run = clerk.run("Go", runtime=runtime)
    assert HALF.search(run.to_html()) and not HALF.search(redacted_run(run, redact).to_html())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("card 4111 11…", "card [cut]…"),
        ("call +1 (415) …", "call [cut]…"),
        ("(to ann.s…, bob@ex…)", "(to [cut]…, [cut]…)"),
        ("卡号4111…", "卡号[cut]…"),
        ("paid by [card]…", "paid by [card]…"),
        ("12 whole words", "12 whole words"),
    ],
)
def test_only_the_word_or_number_at_the_cut_is_left_out(text, shown):
    assert without_cut_ends(text) == shown
