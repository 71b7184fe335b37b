"""Asking for another answer: a new run that sees the old one, and a complaint."""

import pytest
from pydantic import BaseModel

from retinue import (
    Account,
    Budget,
    ConfigError,
    Context,
    Effect,
    FanOut,
    File,
    Memory,
    Role,
    role,
    tool,
)
from retinue.coordinator.run import reader_of
from retinue.monitoring import feedback_on, stats
from retinue.testing import call_tool
from tests.learning.support import answers_by_template
from tests.teams.helpers import scripted


def test_the_new_run_sees_the_old_answer_and_the_comment(any_runtime, script):
    writer = Role("writer", model=script("A long poem.", "Short.", "Kurz."))
    first = writer.run("Write a poem.", runtime=any_runtime)
    second = writer.ask_again(first.id, "Too long.", runtime=any_runtime)
    assert (second.output, second.id != first.id) == ("Short.", True)
    task, answer, request = (turn.text for turn in writer.model.prompts[1].turns)
    assert (task, answer) == ("Write a poem.", "A long poem.")
    assert "Too long." in request
    assert request.endswith("\n\nWrite a poem.")
    assert [(e.score, e.comment) for e in feedback_on(any_runtime, first.id)] == [(0, "Too long.")]
    assert stats(any_runtime).value("complaint_rate") == 1

    writer.ask_again(second.id, "In German.", runtime=any_runtime)
    seen = " | ".join(turn.text for turn in writer.model.prompts[2].turns)
    assert seen.index("Too long.") < seen.index("Short.") < seen.index("In German.")


class Order(BaseModel):
    number: int
    photo: File


def test_it_keeps_the_task_the_user_the_caller_and_the_limits(runtime):
    writer = scripted("writer", lambda _: "Text.", memory=Memory(conversation=True))

    @role(uses=[writer], reads=["tone"])
    async def team(order: Order, ctx: Context) -> list:
        await ctx.run(writer, "Write.")
        tone = await ctx.board.read("tone")
        return [order.number, order.photo.data.decode(), tone, ctx.user, ctx.caller]

    budget = Budget(usd=3, account=Account("acme", usd=10, per="day"))
    order = Order(number=7, photo=File(b"a note", media_type="text/plain"))
    options = {"shared": {"tone": "dry"}, "user": "ann", "conversation": "c", "caller": {"id": 1}}
    first = team.run(order, budget=budget, runtime=runtime, **options)
    second = team.ask_again(first.id, "No.", runtime=runtime)
    assert second.output == first.output == [7, "a note", "dry", "ann", {"id": 1}]
    assert reader_of(second).state.owner.budget == budget
    third = team.ask_again(first.id, "No.", budget=Budget(usd=1), runtime=runtime)
    assert reader_of(third).state.owner.budget == Budget(usd=1, account=budget.account)
    assert len(feedback_on(runtime, first.id)) == 1


def test_the_complaint_is_learned_from_before_the_new_run_starts(runtime):
    team = answers_by_template("a", "b")
    changed = 0
    for _ in range(20):
        runtime.reset_learning()
        first = team.run("Help.", runtime=runtime)
        changed += team.ask_again(first.id, "No.", runtime=runtime).output != first.output
    assert changed >= 13


def test_a_side_effect_is_not_repeated(runtime, script):
    paid = []

    @tool(effect=Effect())
    def refund() -> str:
        paid.append(1)
        return "Paid."

    clerk = Role("clerk", model=script(call_tool("refund"), "Done."), tools=[refund])
    run = clerk.run("Refund me.", runtime=runtime)
    with pytest.raises(ConfigError, match="called refund, which has a side effect"):
        clerk.ask_again(run.id, "Be polite.", runtime=runtime)
    assert (paid, feedback_on(runtime, run.id)) == ([1], [])


@role
def echo(task):
    if task == "fail":
        raise ValueError("No.")
    return task


@pytest.mark.parametrize(
    ("team", "task", "comment", "message"),
    [
        (echo, "fail", "Why?", "is failed, with no answer"),
        (echo, "Hello", " ", "Say in a comment"),
        (echo, "Hello", "x" * 5000, "at most 4,000"),
        (echo, "Hello", None, "A comment is text"),
        (echo, "x" * 300_000, "No.", "over 256 KB"),
        (FanOut(echo), ["x" * 60_000] * 40, "No.", "over 256 KB"),
    ],
    ids=["failed", "blank", "long comment", "no text", "large task", "pages"],
)
def test_what_cannot_be_asked_again_stores_nothing(runtime, team, task, comment, message):
    run = team.run(task, runtime=runtime)
    with pytest.raises(ConfigError, match=message):
        team.ask_again(run.id, comment, runtime=runtime)
    assert (feedback_on(runtime, run.id), len(runtime.runs())) == ([], 1)


def test_another_team_cannot_answer_for_it(runtime):
    run = echo.run("Hello", runtime=runtime)
    with pytest.raises(ConfigError, match="was made by echo, not by other"):
        scripted("other", []).ask_again(run.id, "No.", runtime=runtime)
