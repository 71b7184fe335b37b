"""A preview leads with the answer, and each saving that it offers has the estimator's price."""

import pickle
import re
from decimal import Decimal

import pytest

from retinue import Account, Budget, FanOut, Limits, Model, Pipeline, Price, Role, role
from retinue.coordinator.estimation import savings
from retinue.cost.advice import Pilot, advice_of
from retinue.cost.money import format_usd
from retinue.reports import preview_wording
from tests.reports.test_html import page_of
from tests.reports.test_terminal import row, words

ITEMS = ["word " * 400] * 24
SMALL, LARGE = "openai:gpt-6-luna", "anthropic:claude-sonnet-5-5"


def team(reader=SMALL, writer=LARGE, width="full", batch=False, effort="high"):
    settings = {"reasoning_effort": effort} if effort and reader == SMALL else None
    model = Model(reader, batch=batch, settings=settings)
    each = FanOut(Role("reader", model=model, instructions="Read. " * 3000), width=width)
    return Pipeline(each, Role("writer", model=Model(writer, batch=batch)))


def price_of(preview, start):
    (offer,) = [each for each in preview_wording.offers(preview) if each.change.startswith(start)]
    return offer.price


def test_the_terminal_and_the_page_lead_with_the_same_answer(runtime):
    preview = team().preview(ITEMS, budget=Budget(usd=2), runtime=runtime)
    answer = preview_wording.answer(preview)
    assert answer.startswith(f"The run should cost about {format_usd(preview.usd.expected)} ")
    assert answer.endswith("That fits the budget of $2.00. It cannot cost more than $2.00.")
    assert words(preview).startswith(f"Preview of pipeline {answer}")
    dearest = max(preview.roles, key=lambda row: row.usd)
    for text in words(preview), page_of(preview).text:
        assert f"{dearest.name} accounts for {dearest.usd / preview.usd.expected:.0%}" in text
        assert text.count(format_usd(preview.usd.ceiling)) == 1
        assert text.index(answer) < text.index("Ways to lower") < text.index("set a ceiling of")
        assert text.count("times as much as") == 1
        for offer in preview_wording.offers(preview):
            assert all(part in text for part in offer)


@pytest.mark.parametrize(
    ("before", "start", "after"),
    [
        ({}, "Set batch=True", {"batch": True}),
        ({}, "Set reasoning_effort", {"effort": "low"}),
        ({"reader": LARGE, "writer": SMALL}, "Run reader on", {"writer": SMALL, "effort": None}),
    ],
)
def test_a_saving_costs_what_the_changed_team_previews_at(runtime, before, start, after):
    preview = team(**before).preview(ITEMS, budget=Budget(), runs=3, runtime=runtime)
    changed = team(**after).preview(ITEMS, budget=Budget(), runs=3, runtime=runtime)
    assert price_of(preview, start) == format_usd(changed.usd.expected)


def test_packs_are_priced_as_the_width_that_is_named(runtime):
    preview = team(LARGE).preview(ITEMS, budget=Budget(), runtime=runtime)
    best = min((o for o in preview.fan_outs[0].options if not o.exceeds), key=lambda o: o.usd)
    packed = team(LARGE, width=best.width).preview(ITEMS, budget=Budget(), runtime=runtime)
    assert price_of(preview, f"Set width={best.width} ") == format_usd(packed.usd.expected)


def test_a_saving_rests_on_the_history_that_the_preview_had(provider, runtime):
    def model(name, price):
        return Model(name, base_url=provider.url, price=Price(price, price))

    pair = Pipeline(Role("a", model=model("dear", 10)), Role("b", model=model("cheap", 1)))
    pair.run("hi", runtime=runtime)
    preview = pair.preview("hi", runtime=runtime)
    provider.reset(output_tokens=900)
    pair.run("hi", runtime=runtime)
    a, b = preview.roles
    assert a.basis != "defaults"
    assert price_of(preview, "Run a on cheap") == format_usd(a.usd / 10 + b.usd)


def test_a_change_that_could_not_do_the_job_is_not_offered(runtime):
    @role(uses=[LARGE])
    def agent(task, ctx):
        return task

    with_gateway = words(Pipeline(agent, Role("a", model=SMALL)).preview("hi", runtime=runtime))
    assert "one role" not in with_gateway.lower()
    many = FanOut(Role("a", model=LARGE, instructions="Do. " * 400))
    preview = many.preview(["word " * 200] * 300, budget=Budget(seconds=600), runtime=runtime)
    assert preview.one_role.fits and preview.one_role.multiple > 1.1
    assert "Give the whole job" not in words(preview) and "batch=True" not in words(preview)


def test_nothing_is_priced_until_a_preview_is_shown(model, runtime, monkeypatch):
    priced = []
    monkeypatch.setattr(savings, "_price_changes", lambda *_: priced.append(1) or [])
    writer = Role("writer", model=model)
    run, preview = writer.run("hi", runtime=runtime), writer.preview("hi", runtime=runtime)
    assert run.to_html() and str(run.preview) and preview.to_json()
    assert pickle.loads(pickle.dumps(preview)) == preview
    assert not priced
    assert "No change that a preview tries" in str(preview) and preview.to_html()
    assert priced == [1]


def test_a_budget_that_will_not_do_is_named_with_one_that_would(runtime):
    writer = FanOut(Role("writer", model=LARGE), width="full")
    free = writer.preview(["hi"] * 40, budget=Budget(), runtime=runtime)
    half, enough = free.usd.expected / 2, free.usd.high + free.worst_request.usd

    def answer(**limits):
        return words(writer.preview(["hi"] * 40, budget=Budget(**limits), runtime=runtime))

    assert preview_wording.answer(free).endswith("No budget limits it.")
    assert f"own limits keep it under {format_usd(free.usd.ceiling)}" in answer(usd=10**6)
    assert "probably run out of its budget" in answer(usd=half)
    named = Decimal(re.search(r"A budget of \$(\S+) would very likely finish", answer(usd=half))[1])
    assert enough <= named < enough * Decimal("1.01")
    assert "That fits the budget" in answer(usd=enough)
    assert "more than writer's own cap" in answer(usd=9, per_role={"writer": half})
    assert "the account ann has left" in answer(usd=9, account=Account("ann", half))


def test_every_limit_that_is_too_small_is_named_with_what_would_do(runtime):
    def preview(usd, left, cap):
        budget = Budget(usd=usd, account=Account("ann", left), per_role={"reader": cap})
        return team(LARGE).preview(ITEMS, budget=budget, runtime=runtime)

    named = re.search(
        r"A budget of \$(\S+) together with a balance of \$(\S+) in the account "
        r"together with a cap of \$(\S+) for reader would very likely finish it",
        preview_wording.answer(preview(0.1, 0.1, 0.1)),
    )
    assert preview_wording.fit(preview(*map(Decimal, named.groups()))) == "fits"


@pytest.mark.parametrize("size", range(1, 9))
@pytest.mark.parametrize(("limit", "low"), [("usd", 0.001), ("tokens", 10), ("seconds", 0.1)])
def test_the_budget_that_is_named_fits(runtime, limit, low, size):
    writer = Role("writer", model=LARGE)

    def preview(amount):
        return writer.preview(
            "word " * 777 * size, budget=Budget(**{limit: amount}), runtime=runtime
        )

    named = re.search(r"A budget of \$?([\d.,]+)", preview_wording.answer(preview(low)))[1]
    kind = {"usd": Decimal, "tokens": int, "seconds": float}[limit]
    assert preview_wording.fit(preview(kind(named.replace(",", "")))) == "fits"


@pytest.mark.parametrize("cap", [{"per_role": {"dear": 0.01}}, {"account": Account("ann", 0.01)}])
def test_a_cap_that_cannot_hold_a_reservation_does_not_fit(provider, runtime, cap):
    dear = Role("dear", model=Model("dear", base_url=provider.url, price=Price(3, 15)))
    cheap = Role("cheap", model=Model("cheap", base_url=provider.url, price=Price(0.1, 0.1)))
    pair = Pipeline(cheap, dear)
    for budget, fit, status in (
        (Budget(usd=1, **cap), "blocked", "over_budget"),
        (Budget(usd=1, per_role={"dear": 0.066}), "tight", "completed"),
        (Budget(usd=1, per_role={"cheap": 0.01}), "fits", "completed"),
    ):
        preview = pair.preview("hi", budget=budget, runtime=runtime)
        assert preview_wording.fit(preview) == fit
        assert ("No request of dear can start" in words(preview)) == (fit == "blocked")
        assert ("may not cover that" in words(preview)) == (fit == "tight")
        assert pair.run("hi", budget=budget, runtime=runtime).status == status


@pytest.mark.parametrize(("own", "other"), [("high", None), (None, "high")])
def test_another_model_is_priced_at_the_effort_that_the_role_has(runtime, own, other):
    def preview(name):
        first, second = ({"reasoning_effort": each} if each else None for each in (own, other))
        a = Role("a", model=Model(name, settings=first))
        b = Role("b", model=Model(SMALL, settings=second))
        return Pipeline(a, b).preview("hi", budget=Budget(), runtime=runtime)

    offered = price_of(preview("openai:gpt-6-sol"), "Run a on")
    assert offered == format_usd(preview(SMALL).usd.expected)


def test_a_pilot_does_not_say_that_there_was_no_budget(runtime):
    preview = team().preview(ITEMS, budget=Budget(), runtime=runtime)
    advice_of(preview).pilot = Pilot("first", 5, len(ITEMS), Decimal("0.01"), 100)
    assert preview_wording.answer(preview).endswith("The budget applied only to the pilot.")


def short_answers(provider, name="writer", price=Price(3, 15), **options):  # noqa: B008
    model = Model(name, base_url=provider.url, price=price, **options)
    return Role(name, model=model, limits=Limits(output_tokens=1000))


@pytest.mark.parametrize("task", ["hi", "word " * 4000, ["word " * 2000, "word " * 3000]])
@pytest.mark.parametrize("unit", ["usd", "tokens"])
def test_no_request_can_start_exactly_when_the_preview_says_so(provider, runtime, task, unit):
    writer = short_answers(provider)
    whole = FanOut(writer, width="full") if isinstance(task, list) else writer

    def preview(amount):
        budget = Budget(**{unit: amount}, partial=True)
        return budget, whole.preview(task, budget=budget, runtime=runtime)

    least = advice_of(preview(0)[1]).blocked.least
    under, over = (type(least)(least * Decimal(share)) for share in ("0.99", "1.01"))
    budget, blocked = preview(under)
    for text in words(blocked), page_of(blocked).text:
        assert "No request can start, since each must first reserve at least" in text
        assert "run out" not in text and "would very likely finish it" in text
    assert whole.run(task, budget=budget, runtime=runtime).cost.calls == 0
    budget, tight = preview(over)
    assert "No request" not in words(tight)
    assert whole.run(task, budget=budget, runtime=runtime).cost.calls > 0


def test_a_later_role_that_can_send_nothing_is_named(provider, runtime):
    pair = Pipeline(short_answers(provider, "cheap", Price(0.1, 0.1)), short_answers(provider))
    preview = pair.preview("hi", budget=Budget(usd=0.01), runtime=runtime)
    assert "No request of writer can start" in words(preview)
    assert "Budget too small for one request" in page_of(preview).text
    run = pair.run("hi", budget=Budget(usd=0.01), runtime=runtime)
    assert (run.status, run.cost.calls) == ("over_budget", 1)


def test_a_dear_fallback_does_not_keep_a_request_from_starting(provider, runtime):
    dear = Model("dear", base_url=provider.url, price=Price(30, 150))
    writer, budget = short_answers(provider, fallback=dear), Budget(usd=0.05)
    answer = preview_wording.answer(writer.preview("hi", budget=budget, runtime=runtime))
    assert "No request" not in answer and "Its largest request may never start" in answer
    assert writer.run("hi", budget=budget, runtime=runtime).status == "completed"


def test_a_share_is_of_the_known_cost_if_a_role_has_no_price(provider, runtime):
    pair = Pipeline(short_answers(provider), short_answers(provider, "own", None))
    preview = pair.preview("hi", budget=Budget(), runtime=runtime)
    for text in words(preview), page_of(preview).text:
        assert "writer accounts for all of the known cost" in text
        assert "one role" not in text.lower()


def test_a_partly_priced_team_is_not_said_to_fit_the_default_cap(provider, runtime):
    each = FanOut(short_answers(provider, "own", None), width="full")
    pair = Pipeline(each, short_answers(provider))
    preview = pair.preview(["a", "b", "c"], runtime=runtime)
    page = page_of(preview).text
    for text in words(preview), page:
        assert "The known cost is within $1.00, but that cannot stop" in text
        assert "fits the budget" not in text
    assert "Part of the cost is unknown" in page and "Likely within budget" not in page
    assert "At most the budget" not in page
    assert row(preview, "known cost")[-2:] == ["unknown", "$1.00"]
    assert not re.search(r"\$0\.00\b", words(preview).partition("each own: 3 items")[2])
    in_tokens = pair.preview(["a"], budget=Budget(tokens=10**6), runtime=runtime)
    assert preview_wording.fit(in_tokens) == "fits"


def test_a_dollar_budget_is_not_suggested_without_the_prices_that_it_needs(provider, runtime):
    dear = short_answers(provider, price=Price(3, 1500))
    pair = Pipeline(short_answers(provider, "own", None), dear)
    for subject in pair.preview("hi", runtime=runtime), pair.run("hi", runtime=runtime):
        assert "first give every model a price" in page_of(subject).text


def test_no_dollars_are_shown_as_zero_where_no_model_has_a_price(provider, runtime):
    own, other = (short_answers(provider, name, None) for name in ("own", "other"))
    pair = Pipeline(FanOut(own), other)
    for subject in pair.preview(ITEMS, runtime=runtime), pair.run(["a", "b"], runtime=runtime):
        assert "$0.00" not in words(subject) + page_of(subject).text


@pytest.mark.parametrize(
    ("price", "budget", "fit", "said"),
    [
        (Price(0, 0), None, "fits", "cost nothing, so it fits the default cap of $1.00."),
        (Price(0, 0), Budget(usd=5), "fits", "cost nothing, so it fits the budget of $5.00."),
        (None, None, "unlimited", "no price is not counted against the default cap of $1.00"),
        (Price(1, 1), Budget(per_role={"writer": 2}), "fits", "fits writer's own cap of $2.00."),
        (Price(1, 1), Budget(account=Account("ann", 2)), "fits", "the account ann has left."),
    ],
)
def test_a_limit_that_applies_is_named(provider, runtime, price, budget, fit, said):
    preview = short_answers(provider, price=price).preview("hi", budget=budget, runtime=runtime)
    assert preview_wording.fit(preview) == fit
    for text in words(preview), page_of(preview).text:
        assert said in text and "No budget limits it" not in text
