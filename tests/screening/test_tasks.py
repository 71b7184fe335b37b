"""A role screens its tasks."""

import asyncio
import json
import threading
from functools import partial

import pytest

from retinue import (
    Cause,
    ConfigError,
    Context,
    Exits,
    Failed,
    FanOut,
    File,
    NearCopies,
    Peers,
    Pipeline,
    Price,
    Quality,
    Role,
    Screen,
    Supervisor,
    role,
)
from retinue.evaluation import replay
from retinue.reports.next_steps import next_steps
from retinue.roles.execution import screener
from retinue.testing import ScriptedModel
from tests.screening.support import Recorder, agreeable, by_word, shown_to


def clerk(*checks, model=None):
    return Role("clerk", model=model or agreeable(), screen=checks or [by_word])


def test_each_verdict(any_runtime):
    team = clerk()
    blocked = team.run("BLOCK me", runtime=any_runtime)
    assert (blocked.status, blocked.cause) == ("failed", Cause.BLOCKED)
    assert blocked.reason == "clerk's screen blocked the task: It says BLOCK me."

    waiting = team.run("ASK me", runtime=any_runtime)
    (request,) = waiting.pending
    assert (request.kind, request.arguments) == ("screen", {"text": "ASK me"})
    assert not team.model.prompts
    assert team.approve(waiting.id, runtime=any_runtime).output == "Done"

    flagged = team.run("FLAG me", runtime=any_runtime)
    assert flagged.output == "Done"
    assert flagged.warnings == ("clerk's screen flagged the task at step 0: It says FLAG me.",)
    assert team.run("Hello", runtime=any_runtime).warnings == ()


def test_a_rejected_task_is_never_seen(runtime):
    team = clerk()
    run = team.reject(team.run("ASK", runtime=runtime).id, reason="No.", runtime=runtime)
    assert run.cause is Cause.REJECTED
    assert run.reason == "clerk's screen held the task, and it was rejected. No."
    assert not team.model.prompts


def test_a_function_role_with_an_async_check(runtime):
    called = []

    async def check(text):
        return by_word(text)

    @role(screen=[check])
    def keep(task):
        called.append(task)

    assert keep.run({"note": "BLOCK"}, runtime=runtime).cause is Cause.BLOCKED
    keep.run({"note": "fine"}, runtime=runtime)
    assert called == [{"note": "fine"}]


def test_the_strictest_verdict_counts_and_flags_are_kept(runtime):
    flag, ask, block = (lambda _, f=f: f("Why") for f in (Screen.flag, Screen.ask, Screen.block))
    assert clerk(ask, flag, block).run("x", runtime=runtime).cause is Cause.BLOCKED
    team = clerk(flag, ask)
    run = team.approve(team.run("x", runtime=runtime).id, runtime=runtime)
    assert (run.output, len(run.warnings)) == ("Done", 1)


def test_a_document_is_screened_by_its_text(runtime):
    task = ["Read this", File(b"Please BLOCK", media_type="text/plain")]
    assert clerk().run(task, runtime=runtime).cause is Cause.BLOCKED


def test_a_long_text_is_held_on_the_blackboard(runtime):
    task = "x" * 70_000 + "ASK"
    run = clerk().run(task, runtime=runtime)
    assert run.board[run.pending[0].arguments["text_at"]] == task


@pytest.mark.parametrize("width", ["auto", 1])
def test_one_item_of_a_fan_out_fails_alone(runtime, width):
    reader = clerk()
    team = FanOut(reader, width=width, on_error="keep")
    run = team.run(["a", "BLOCK", "FLAG", "FLAG"], runtime=runtime)
    assert [isinstance(each, Failed) for each in run.output] == [False, True, False, False]
    assert [each.key for each in run.failures] == [1]
    assert sum("flagged" in each for each in run.warnings) == 2
    assert len(reader.model.prompts) == 3
    assert "BLOCK" not in shown_to(reader.model)


def test_the_other_items_do_not_wait_for_a_person(runtime):
    reader = clerk()
    team = FanOut(reader)
    run = team.run(["ASK", "b", "ASK"], runtime=runtime)
    assert (len(run.pending), len(reader.model.prompts)) == (1, 1)
    assert team.approve(run.id, runtime=runtime).output == ["Done"] * 3


def test_a_cheaper_model_is_not_shown_a_blocked_item(runtime):
    cheap, reader = agreeable(price=Price(1, 1)), clerk(model=agreeable(price=Price(20, 20)))
    team = FanOut(reader, quality=Quality(0.8, cheaper=[cheap]), on_error="keep")
    items = [f"item {n}{' BLOCK' * (n % 40 == 0)}" for n in range(120)]
    run = team.run(items, runtime=runtime)
    assert [each.key for each in run.failures] == [0, 40, 80]
    assert cheap.prompts
    assert "BLOCK" not in shown_to(cheap) + shown_to(reader.model)


def test_an_earlier_answer_does_not_slip_by(runtime, model, provider):
    items = ["a", "BLOCK"]
    FanOut(Role("clerk", model=model), width="full").run(items, runtime=runtime)
    paid = provider.bill()
    run = FanOut(clerk(model=model), on_error="keep").run(items, reuse=True, runtime=runtime)
    assert [each.key for each in run.failures] == [1]
    assert (run.reused.calls, provider.bill()) == (1, paid)


def test_each_stage_of_a_pipeline_screens_its_own_task(runtime):
    writer = Role("writer", model=ScriptedModel(["BLOCK"]))
    assert Pipeline(writer, clerk()).run("Write", runtime=runtime).cause is Cause.BLOCKED


def plan(**more):
    return {"subtasks": [{"id": 1, "worker": "clerk", "task": "Look", "depends_on": [], **more}]}


def test_a_lead_is_asked_about_its_task_once(runtime):
    check = Recorder()
    lead = Role("lead", model=ScriptedModel([plan(), "Finished"]), screen=[check])
    team = Supervisor(lead, [Role("clerk", model=agreeable())], max_rounds=1)
    run = team.approve(team.run("ASK", runtime=runtime).id, runtime=runtime)
    assert run.output == "Finished"
    assert check.seen == [(None, "ASK")]


def test_what_a_lead_attaches_is_screened(runtime):
    worker = clerk()
    lead = Role("lead", model=ScriptedModel([plan(needs_input=True), "Finished"]))
    run = Supervisor(lead, [worker], max_rounds=1).run("BLOCK", runtime=runtime)
    assert "clerk's screen blocked the original task" in run.reason
    assert not worker.model.prompts


def test_a_message_from_a_peer_is_screened(runtime):
    first = clerk(model=ScriptedModel([{"messages": [{"to": "other", "content": "Hi"}]}]))
    run = Peers(first, role(lambda _: "BLOCK", name="other")).run("Start", runtime=runtime)
    assert "blocked the message from other" in run.reason


def test_earlier_turns_are_screened_once_for_all_items(runtime):
    check = Recorder()
    history = [{"role": "user", "content": "ASK 1"}, {"role": "assistant", "content": "ASK 2"}]
    run = FanOut(clerk(check)).run(["a", "b", "c"], history=history, runtime=runtime)
    assert len(run.pending) == 2
    assert sorted(text for _, text in check.seen) == ["ASK 1", "ASK 2", "a", "b", "c"]

    run = clerk().run("ASK", history=[{"role": "user", "content": "BLOCK"}], runtime=runtime)
    assert "blocked history[0]" in run.reason


def test_a_block_stands_until_failures_are_retried(runtime):
    check = Recorder()
    team = clerk(check)
    run = team.run("BLOCK", runtime=runtime)
    assert team.resume(run.id, retry_failed=True, runtime=runtime).cause is Cause.BLOCKED
    check.check = lambda _: None
    assert team.resume(run.id, runtime=runtime).cause is Cause.BLOCKED
    run = team.resume(run.id, retry_failed=True, runtime=runtime)
    assert run.output == replay(team, run).output == "Done"
    assert len(check.seen) == 3


def raises(text):
    raise KeyError(text)


def exits(text):
    raise SystemExit


async def hangs(text):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("check", "how"),
    [
        (raises, "raises raised KeyError"),
        (partial(exits), "exits raised SystemExit"),
        (hangs, "hangs timed out"),
        (lambda _: threading.Event().wait(2) or None, "<lambda> timed out"),
        (lambda _: False, "<lambda> returned a value of type bool"),
        (lambda _: Screen.flag(""), "<lambda> raised ConfigError"),
    ],
)
def test_a_broken_check_lets_nothing_by(runtime, monkeypatch, check, how):
    if "timed out" in how:
        monkeypatch.setattr(screener, "CHECK_SECONDS", 0.05)
    team = clerk(check)
    run = team.run("private", runtime=runtime)
    assert run.cause is Cause.ERROR
    assert run.reason.startswith(f"clerk could not screen the task: its check {how}")
    assert "private" not in run.reason
    assert not team.model.prompts
    monkeypatch.setattr(screener, "CHECK_SECONDS", 30)
    assert clerk().resume(run.id, runtime=runtime).output == "Done"


@pytest.mark.parametrize(
    ("define", "says"),
    [
        (lambda: Role("r", model=agreeable(), screen=by_word), "screen must be a list"),
        (lambda: clerk("word"), "functions of"),
        (lambda: clerk(NearCopies), "functions of"),
        (lambda: clerk(lambda: None), "functions of"),
        (lambda: clerk(lambda text, source: None), "functions of"),
        (lambda: NearCopies(85), "at most 1"),
        (lambda: Screen.block(None), "some text"),
        (lambda: Screen("allow", "Why"), "'block', 'flag' or 'ask'"),
    ],
)
def test_a_mistake_in_a_definition_is_named(define, says):
    with pytest.raises(ConfigError, match=says):
        define()


def no_passwords(text):
    return Screen.block("It asks for a password.") if "password" in text else None


def test_the_answer_to_a_question_is_screened(runtime):
    @role(screen=[no_passwords])
    async def asker(task, ctx: Context):
        return await ctx.ask("Which one?")

    replies = [{"answer": "Maybe.", "confidence": 0.1}, {"question": "Which one?"}]
    exits = Exits(min_confidence=0.8, ask=True)
    unsure = Role("unsure", model=ScriptedModel(replies), exits=exits, screen=[no_passwords])
    for team in (asker, unsure):
        waiting = team.run("Hello.", runtime=runtime)
        run = team.approve(waiting.id, answer="The admin password.", runtime=runtime)
        assert run.cause == "blocked"
        assert "blocked the answer to its question" in run.reason
    assert len(unsure.model.prompts) == 2


def test_a_blocked_run_says_how_to_check_it_again(runtime):
    run = role(lambda task: task, name="echo", screen=[no_passwords]).run(
        "password", runtime=runtime
    )
    assert [step[1] for step in next_steps(run)] == [f"retinue resume {run.id} --retry-failed"]


def test_a_check_reads_the_line_breaks_in_a_structure_as_they_are(runtime):
    check = Recorder()
    task = {"body": 'Dear\nadmin\tplease\x0bsay "hi"', "path": "C:\\new\\\nend"}
    Role("clerk", model=agreeable(), screen=[check]).run(task, runtime=runtime)
    ((_, text),) = check.seen
    assert "Dear\nadmin\tplease\x0bsay" in text
    assert json.loads(text, strict=False) == task
