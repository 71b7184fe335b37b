"""A run's report says what went wrong, who decided what, and how to go on."""

import getpass
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from retinue import Account, Budget, FanOut, Limits, Pipeline, Price, Role, Runtime, role, tool
from retinue.evaluation.confidence import Interval
from retinue.evaluation.results import Comparison
from retinue.evaluation.views import wording
from retinue.reports.formats import format_seconds
from retinue.service.http.redaction import redacted_run
from retinue.testing import ModelError, ScriptedModel, call_tool
from tests.cli.conftest import cli, teams, write  # noqa: F401
from tests.reports import samples
from tests.reports.test_html import Page, page_of
from tests.reports.test_terminal import words

FAILING = (3, 18, 31)
PAYER = """
@tool(approval=True)
def pay(amount: int) -> str:
    "Pays."
    return "paid"

@role(uses=[pay])
async def payer(task, ctx):
    try:
        return await ctx.call(pay, 250)
    except Exception:
        return "not paid"
"""


def section(page, title, following):
    return page.text.partition(title)[2].partition(following)[0]


@pytest.mark.parametrize("on_error", ["fail", "keep"])
def test_each_failed_item_is_named_with_its_reason_input_and_answer(on_error):
    run = samples.run_of(samples.labeller(on_error), samples.DOCUMENTS)
    listed = section(page_of(run), "What did not finish", "Estimate against")
    assert [each.key for each in run.failures] == [f"doc{n}.txt" for n in FAILING]
    for n, failure in zip(FAILING, run.failures, strict=True):
        reason = " ".join(failure.reason.split())
        assert f"item doc{n}.txt reader {reason} Its input text {n} " in listed
        assert f"last answer no idea of text {n} " in listed
    assert f"item doc3.txt, item doc18.txt, item doc31.txt: {reason}" in words(run)


def test_an_item_from_the_fan_out_before_shows_what_it_was_given():
    texts = FanOut(role(lambda n: f"text {n}", name="spell"))
    run = samples.run_of(Pipeline(texts, samples.labeller("fail")), [1, 18])
    assert "Its input text 18 The model's last answer no idea of text 18" in page_of(run).text


def test_kept_failures_are_a_warning_at_the_top():
    run = samples.kept_failures()
    page = page_of(run)
    assert "Completed, with 1 warning" in page.text and "completed, with 1 warning" in words(run)
    assert page.find("span", "badge warn") and page.tags.index(
        ("span", {"class": "badge warn"})
    ) < page.tags.index(("section", {}))
    for top in page.text.partition("Output")[0], words(run).partition("What did not")[0]:
        assert "(doc3.txt, doc18.txt, doc31.txt)" in top


def test_failures_and_decisions_are_redacted():
    def hide(text):
        return re.sub(r"doc18|text 18|script", "[hidden]", text)

    failed = page_of(redacted_run(samples.kept_failures(), hide)).text
    assert "item [hidden].txt" in failed and "Its input [hidden]" in failed
    assert "doc18" not in failed and "text 18" not in failed
    decided = section(
        page_of(redacted_run(samples.rejected(), hide)), "Decisions", "Estimate against"
    )
    assert "The reason" in decided and "script" not in decided


@pytest.mark.parametrize(
    "limit",
    [
        ("--budget", "0.002"),
        ("--tokens", "1500"),
        ("--budget", "0.002", "--tokens", "3000"),
        ("--budget", "0.004", "--tokens", "1500"),
    ],
)
def test_the_page_and_the_terminal_give_a_budget_that_finishes(cli, provider, limit):  # noqa: F811
    provider.reset(output_tokens=100, bytes_per_token=2)
    items = str([f"item {n} " * 9 for n in range(32)]).replace("'", '"')
    stopped = cli("run", "team.py:readers", items, *limit, "--partial", "--html", "out.html")
    page, paid = Page(Path("out.html").read_text()), provider.bill().calls
    assert stopped.code == 3 and 0 < paid < 32
    kept, total, command = stopped.err.partition("Wrote")[0].splitlines()[-3:]
    assert kept.startswith(f"each reader finished {paid} of 32 items.")
    assert f"{kept} {total} {command.removesuffix(' --ray none')}" in page.text
    assert cli(*shlex.split(command.partition("retinue ")[2])).code == 0
    assert provider.bill().calls == 32


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        ({"per_role": {"reader": 0.06}}, "reader's own cap of $0.06"),
        ({"account": Account("ann", 0.06)}, "the limit of the account ann"),
        ({"per_role": {"reader": 9}, "account": Account("ann", 9), "tokens": 10**6}, None),
    ],
)
def test_no_total_is_said_to_finish_a_run_that_a_cap_would_stop(limits, named):
    model = ScriptedModel(lambda _: "x" * 390, price=Price(10, 50))
    team = FanOut(Role("reader", model=model, limits=Limits(output_tokens=100)), width="full")
    budget = Budget(usd=0.03, partial=True, **limits)
    text = page_of(samples.run_of(team, ["word " * 30] * 20, budget=budget)).text
    assert re.search(r"A total of \$\S+ should", text)
    assert (f"but {named} may stop it first" in text) == (named is not None)
    assert ("should finish it" in text) == (named is None)


def test_a_failed_run_gives_the_command_that_resumes_it(tmp_path):
    with Runtime(None, str(tmp_path / "runs.db")) as runtime:
        run = samples.labeller("fail").run(samples.DOCUMENTS, runtime=runtime)
    text = page_of(run).text
    finished = sum(row["error"] is None for row in run.rows())
    assert f"each reader finished {finished} of 32 items" in text
    assert f"from where it stopped: retinue resume {run.id}" in text


@pytest.mark.parametrize(
    ("command", "verb"),
    [(["approve"], "Approved"), (["reject", "--reason", "Too much."], "Rejected")],
)
def test_a_report_says_who_decided_what_and_why(cli, teams, command, verb):  # noqa: F811
    teams(PAYER)
    assert cli("run", "team.py:payer", "Pay.", "--run-id", "mine").code == 5
    assert cli(command[0], "mine", *command[1:], "--html", "out.html").code == 0
    page = Page(Path("out.html").read_text())
    decided = section(page, "Decisions", "Estimate against")
    assert f"{verb} by {getpass.getuser()}, on the command line" in decided
    assert '"amount": 250' in decided
    assert ("The reason: Too much." in decided) == (verb == "Rejected")
    outcomes = [row[1] for row in page.rows if row[0] == "pay payer"]
    assert ("done" in outcomes) == (verb == "Approved")
    assert not page.find("tr", "failed") and "1 pause" in page.text


def test_no_time_is_negative():
    assert {format_seconds(each) for each in (-0.0, -1e-9, -0.004)} == {"0.00 s"}
    gap = Interval(mean=-0.001, low=-0.002, high=0.5)
    (time,) = wording.gaps(Comparison("a", "b", 2, None, None, None, None, gap))
    assert (time.mean, time.interval) == ("0.00 s", "0.00 s to +0.50 s")


@pytest.mark.slow
def test_a_run_on_ray_and_redis_has_the_same_report(local_ray, redis_url, model, provider):
    provider.reset(poison="text 18")
    team = FanOut(Role("reader", model=replace(model, retries=0)), width="full", on_error="keep")
    with Runtime(store=redis_url) as runtime:
        run = team.run(samples.DOCUMENTS, runtime=runtime)
    text = page_of(run).text
    assert "Completed, with 1 warning" in text and "Its input text 18" in text
    assert f"retinue resume {run.id} --retry-failed" in text


def fussy(prompt):
    is_bad = prompt.turns[0].text == "bad"
    return ModelError("refused", kind="rejected", maybe_billed=False) if is_bad else "ok"


def test_an_item_of_a_list_has_one_number_everywhere():
    team = FanOut(Role("reader", model=ScriptedModel(fussy)), width="full")
    run = samples.run_of(team, ["first", "bad", "third"])
    assert run.reason.startswith("1 of 3 items did not finish. Item 1: ")
    assert [each.key for each in run.failures] == [1]
    assert [each.outcome for each in run.transcript(item=1)] == ["failed"]
    assert "item 1: reader got no answer" in words(run)
    assert "item 1 reader reader got no answer" in page_of(run).text


def nested():
    split = role(lambda text: text.split(","), name="split")
    inner = FanOut(Role("reader", model=ScriptedModel(fussy)), width="full", on_error="keep")
    return FanOut(Pipeline(split, inner))


@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.parametrize("keys", [(0, 1, 2), ("ann", "bob", "cy")])
def test_a_nested_failure_is_named_with_its_outer_item(keys, is_second):
    task = ["a,b,bad", "c,d", "e,f,bad"]
    team = (
        Pipeline(FanOut(role(lambda text: text, name="same")), nested()) if is_second else nested()
    )
    run = samples.run_of(team, dict(zip(keys, task, strict=True)) if keys[0] else task)
    assert [each.key for each in run.failures] == [2, 2]
    warning, _, listed = words(run).partition("What did not finish")
    for text in warning, listed, section(page_of(run), "What did not finish", "Estimate against"):
        assert sorted(re.findall(r"item 2 in item (\w+)", text)) == [str(keys[0]), str(keys[2])]


def test_a_failure_keeps_its_outer_item_when_a_retry_changes_the_items(runtime):
    broken = {0}
    check = FanOut(role(lambda n: 1 / (n not in broken), name="check"), on_error="keep")

    @role
    def choose(checked):
        return {"new": None} if checked == [1] else {"ann": "a", "bob": "bad"}

    team = Pipeline(check, choose, nested())
    first = team.run([0], runtime=runtime)
    broken.clear()
    run = team.resume(first.id, retry_failed=True, runtime=runtime)
    assert run.status == "failed" and "(item 0 in item bob)" in run.warnings[0]
    assert "item 0 in item bob" in page_of(run).text
    assert [each.items for each in run.transcript(failed=True)] == [("bob",)]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_request_keeps_its_item_when_a_retry_changes_the_items(runtime, reuse):
    broken = {0}
    check = FanOut(role(lambda n: 1 / (n not in broken), name="check"), on_error="keep")

    @role
    def choose(checked):
        return {"cy": "c"} if checked == [1] else {"ann": "a", "bob": "b"}

    team = Pipeline(check, choose, FanOut(Role("reader", model=ScriptedModel(fussy)), width="full"))
    if reuse:
        team.run([0], runtime=runtime)
    first = team.run([0], runtime=runtime, reuse=reuse)
    broken.clear()
    run = team.resume(first.id, retry_failed=True, runtime=runtime)
    sent = {each.items: each.turns[0].text for each in run.transcript()}
    assert sent == {("ann",): "a", ("bob",): "b", ("cy",): "c"}
    for key in "ann", "bob", "cy":
        assert [each.turns[0].text for each in run.transcript(item=key)] == [key[0]]


def test_a_task_stays_failed_when_another_item_takes_its_position(runtime):
    broken = {0}
    check = FanOut(role(lambda n: 1 / (n not in broken), name="check"), on_error="keep")

    @role
    def choose(checked):
        return {"ann": "a", "bob": "bad"} if checked == [1] else {"bob": "bad"}

    reader = FanOut(Role("reader", model=ScriptedModel(fussy)), width="full", on_error="keep")
    team = Pipeline(check, choose, reader)
    first = team.run([0], runtime=runtime)
    broken.clear()
    run = team.resume(first.id, retry_failed=True, runtime=runtime)
    failures = [each.task_failure for each in run.transcript(item="bob")]
    assert len(failures) == 2 and all("refused" in each for each in failures)


def test_a_run_that_a_cap_stopped_is_told_of_a_total_that_is_too_small(tmp_path):
    model = ScriptedModel(lambda _: "x" * 390, price=Price(10, 50))
    team = FanOut(Role("reader", model=model, limits=Limits(output_tokens=100)), width="full")
    budget = Budget(usd=0.05, per_role={"reader": 0.03}, partial=True)
    with Runtime(None, str(tmp_path / "runs.db")) as runtime:
        text = page_of(run := team.run(["word " * 30] * 20, budget=budget, runtime=runtime)).text
    total = re.search(rf"once that limit has room.*retinue resume {run.id} --budget (\S+)", text)
    assert float(total[1]) > run.preview.usd.expected


def test_the_key_of_an_outer_item_is_redacted():
    run = samples.run_of(nested(), {"ann": "a,bad"})
    text = page_of(redacted_run(run, lambda text: re.sub(r"\bann\b", "[hidden]", text))).text
    assert text.count("item 1 in item [hidden]") == 2 and not re.search(r"\bann\b", text)


@pytest.mark.parametrize("orders", [["a"], ["a", "b"]])
def test_the_python_on_a_waiting_runs_page_decides_a_request(runtime, orders):
    @tool(approval=True)
    def refund(order: str) -> str:
        """Refunds."""
        return "done"

    def answer(prompt):
        return "ok" if len(prompt.turns) > 1 else call_tool("refund", order=prompt.turns[0].text)

    team = FanOut(Role("clerk", model=ScriptedModel(answer), tools=[refund]), width="full")
    run = team.run(orders, runtime=runtime)
    (given,) = re.findall(r"team\.approve\((.*?)\)", page_of(run).text)
    assert team.approve(*json.loads(f"[{given}]"), runtime=runtime).pending == run.pending[1:]
