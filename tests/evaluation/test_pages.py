"""An evaluation's terminal view and its page say the same, and claim no more than is known."""

import re
from pathlib import Path

import pytest

from retinue import Budget, Model, Price, Role, role
from retinue.cost.money import format_usd
from retinue.evaluation import Case, evaluate
from retinue.evaluation.views.wording import forecast_line
from tests.reports.test_html import Page, page_of
from tests.reports.test_terminal import words
from tests.teams.helpers import asked, scripted

PRICE = Price(1, 2)
CASES = [Case(f"task {n}") for n in range(6)]


def views(evaluation):
    return words(evaluation), page_of(evaluation).text


@pytest.fixture
def on_stand_in(provider):
    def make(name, price=PRICE):
        return Role(name, model=Model(name, base_url=provider.url, price=price))

    return make


def test_an_unpriced_team_has_no_price_and_is_not_called_cheaper(on_stand_in, runtime):
    own, paid = on_stand_in("own", None), on_stand_in("paid")
    evaluation = evaluate(own, CASES, against=paid, budget=Budget(tokens=10**6), runtime=runtime)
    assert (evaluation.scores[0].usd, evaluation.comparisons[0].usd) == (None, None)
    for text in views(evaluation):
        assert re.search(r"ost a run ?No price ?\$0\.0+[1-9]", text)
        assert "own has a model with no price" in text
        assert "cheaper" not in text and "$0.00 " not in text


def test_missing_usage_gives_marked_upper_bounds(on_stand_in, provider, runtime):
    provider.reset(faults=["no_usage"])
    one, two = on_stand_in("one"), on_stand_in("two")
    evaluation = evaluate(one, CASES, against=two, concurrency=1, runtime=runtime)
    assert evaluation.cost.tokens > provider.bill().tokens
    assert [score.unconfirmed for score in evaluation.scores] == [1, 0]
    assert (evaluation.comparisons[0].usd, evaluation.comparisons[0].tokens) == (None, None)
    for text in views(evaluation):
        assert f"Spent at most {format_usd(evaluation.cost.usd)}" in text
        assert f"at most {format_usd(evaluation.scores[0].usd)}" in text
        assert f"at most {format_usd(evaluation.scores[1].usd)}" not in text
        assert "some of one's requests reported no usage" in text


def test_a_comparison_names_the_better_team_and_shows_the_failures_of_both(runtime):
    cases = [Case(f"t{n}", f"t{n}", name=f"case {n}") for n in range(12)]
    good = scripted("good", lambda prompt: asked(prompt).replace("t0", "slip"))
    bad = scripted("bad", lambda prompt: "nonsense")
    for ours, theirs in (good, bad), (bad, good):
        evaluation = evaluate(ours, cases, against=theirs, runtime=runtime)
        for text in views(evaluation):
            assert "On 12 cases, good is better than bad: its pass rate is 92 points higher" in text
            assert text.count('but is "slip"') == 1 and text.count('but is "nonsense"') == 12
        assert page_of(evaluation).text.count("The output") == 13
    alike = evaluate(good, cases, against=scripted("echo", asked), runtime=runtime)
    assert "neither good nor echo is clearly better" in words(alike)


def test_a_preview_is_written_as_a_page(cli, write, provider):
    write("cases.yaml", "- task: Hello\n- task: Goodbye")
    done = cli("eval", "team.py", "cases.yaml", "--preview", "--html", "out.html")
    page = Page(Path("out.html").read_text())
    assert (done.code, provider.bill().calls) == (0, 0)
    assert done.out.strip() in page.text and "script" not in dict(page.tags)


@pytest.mark.parametrize(("share", "passed"), [("0.9", True), ("0.95", False)])
def test_a_share_that_is_met_has_passed(cli, write, share, passed):
    cases = [Case(f"t{n}", f"t{n}" if n else "other") for n in range(10)]
    write("cases.jsonl", "\n".join(case.to_json() for case in cases))
    options = "--min-pass", share, "--html", "out.html", "--json", "--ray", "none"
    done = cli("eval", "team.py:echo", "cases.jsonl", *options)
    page = Page(Path("out.html").read_text())
    assert (done.code == 0, done.json["passed"]) == (passed, passed)
    assert ("evaluation echo Passed" if passed else "evaluation echo 1 failed") in page.text
    assert bool(page.find("p", "alert answer bad")) != passed
    assert f"passed 9 of 10 runs, which {'meets' if passed else 'is short of'}" in page.text


def test_a_part_finished_evaluation_has_one_denominator(on_stand_in, provider, runtime):
    provider.reset(output_tokens=2000)
    budget = Budget(tokens=9000, partial=True)
    evaluation = evaluate(on_stand_in("one"), CASES, budget=budget, concurrency=1, runtime=runtime)
    done = evaluation.scores[0].passed
    assert 0 < done < 6
    for text in views(evaluation):
        assert f"Only {done} of 6 runs of one could be decided" in text
        assert f"{done} of {done}" in text and text.count(" of 6") == 1


def test_a_team_that_passed_fewer_cases_is_not_called_better(runtime):
    right = dict.fromkeys("abcdefghij", 1)

    @role
    def nearly(number):
        return right | {"a": 0}

    @role
    def seldom(number):
        return right if number < 2 else {}

    cases = [Case(number, right) for number in range(20)]
    evaluation = evaluate(nearly, cases, against=seldom, runtime=runtime)
    assert [score.passed for score in evaluation.scores] == [0, 2]
    assert evaluation.comparisons[0].accuracy.sign == 1
    assert "neither nearly nor seldom is clearly better at passing" in words(evaluation)


@pytest.mark.parametrize(
    ("limits", "badge", "said", "code"),
    [
        ([], "Likely within budget", "That fits the budget of $1.00.", 0),
        (["--tokens", "1500"], "Likely to run out", "probably run out of its budget of 1,500", 0),
        (["--tokens", "100", "--partial"], "Budget too small", "No request can start", 0),
        (["--budget", "0"], "Would not start", "It would not start. The evaluation needs", 3),
        (["--seconds", "9"], "Likely within budget", "so the limit of 9.0 s may stop it.", 0),
    ],
)
def test_a_preview_says_whether_the_evaluation_fits(cli, write, limits, badge, said, code):
    write("cases.jsonl", "\n".join(Case(f"task {n}").to_json() for n in range(20)))
    done = cli("eval", "team.py", "cases.jsonl", "--preview", "--html", "out.html", *limits)
    page = Page(Path("out.html").read_text()).text
    assert done.code == code and said in done.out and said in page and badge in page


def test_the_budget_that_a_forecast_names_finishes_the_evaluation(on_stand_in, runtime):
    def evaluated(tokens):
        budget = Budget(tokens=tokens, partial=True)
        return evaluate(on_stand_in("one"), CASES, repeat=2, budget=budget, runtime=runtime)

    named = re.search(r"A budget of ([\d,]+) tokens", forecast_line(evaluated(1).forecast))[1]
    enough = evaluated(int(named.replace(",", "")))
    assert enough.passed and f"That fits the budget of {named}" in forecast_line(enough.forecast)


def test_a_forecast_counts_every_run_against_a_roles_cap(on_stand_in, runtime):
    one, budget = on_stand_in("one"), Budget(usd=1, per_role={"one": 0.01})
    assert "That fits" in words(one.preview("task 0", budget=budget, runtime=runtime))
    forecast = evaluate(one, CASES, repeat=3, budget=budget, runtime=runtime).forecast
    assert "more than one's own cap of $0.01" in forecast_line(forecast)


def test_one_large_case_does_not_keep_the_others_from_starting(on_stand_in, runtime):
    cases, budget = [Case("short"), Case("long " * 2000)], Budget(tokens=6000, partial=True)
    evaluation = evaluate(on_stand_in("one"), cases, budget=budget, concurrency=1, runtime=runtime)
    line = forecast_line(evaluation.forecast)
    assert evaluation.scores[0].passed == 1
    assert "No request" not in line and "Its largest request may never start" in line
