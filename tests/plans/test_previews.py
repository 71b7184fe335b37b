"""A plan's ceiling holds, and history brings its estimate close."""

import itertools
import json
import math

import pytest

from retinue import Limits, Planner, Price, Role, Template, tool
from retinue.protocol.chat import Usage
from retinue.testing import Answer, ScriptedModel
from tests.plans.support import Shop, call, pick, refund_template
from tests.teams.helpers import plan

PRICE = Price(input=1, output=2)


def test_full_plans_of_paid_tools_reach_the_ceiling_and_do_not_pass_it(runtime):
    @tool(price=0.01)
    def search(page: int) -> str:
        return "é" * 50_000

    pages = itertools.count(1)

    def lead(prompt):
        ids = [next(pages) for _ in range(3)]
        return plan(*(call(id, "search", page=id) for id in ids)) if prompt.schema else "done"

    team = Shop().planner(lead, lead={"tools": [search]}, max_rounds=2, max_subtasks=3)
    run = team.run("go", runtime=runtime)
    assert run.output == "done"
    assert float(run.cost.usd) == pytest.approx(0.06) == float(run.preview.usd.ceiling)


def test_the_ceiling_holds_for_a_provider_that_bills_every_byte(runtime):
    def dump(page: int) -> str:
        return "x" * 100_000

    def billed(reply):
        def answer(prompt):
            usage = Usage(model.prompt_bytes(prompt), prompt.output_cap)
            return Answer(json.dumps(reply), usage=usage)

        return answer

    steps = plan(*(call(id, "dump", page=id) for id in range(4)))
    model = ScriptedModel([billed(steps), billed("done")], price=PRICE)
    lead = Role("lead", model=model, tools=[dump], limits=Limits(steps=1, output_tokens=100))
    run = Planner(lead, max_rounds=1, max_subtasks=4).run("go", runtime=runtime)
    assert run.status == "completed"
    assert run.preview.tokens.ceiling / 2 < run.cost.tokens <= run.preview.tokens.ceiling


def test_a_template_costs_at_most_its_own_steps(runtime):
    free = Template("greet", description="Greets.", result="Hello.")
    team = Shop(price=0.25).planner([], templates=[free, refund_template()])
    usd = team.preview("go", runtime=runtime).usd
    assert (usd.low, float(usd.ceiling)) == (0, 0.25)
    assert 0 < usd.expected < usd.ceiling


def test_a_variable_that_a_template_repeats_is_counted_each_time(runtime):
    model = ScriptedModel(lambda prompt: "ok", price=PRICE)
    writer = Role("writer", model=model, limits=Limits(steps=1, output_tokens=5))
    steps = [{"id": "text", "worker": writer, "task": "${words}" * 500}]
    template = Template("t", description="", variables={"words": str}, steps=steps, result="ok")
    lead = {"limits": Limits(steps=1, output_tokens=100)}
    team = Shop().planner([pick("t", words="x" * 300)], writer, templates=[template], lead=lead)
    run = team.run("go", runtime=runtime)
    assert 500 * 300 / 4 < run.cost.tokens <= run.preview.tokens.ceiling < math.inf


@pytest.mark.parametrize("templated", [True, False])
def test_history_brings_the_estimate_close(templated, model, provider, runtime):
    steps = plan(call(1, "find", number=7), call(2, "refund", number=7, euros="${1.euros}"))
    replies = [pick(number=7)] if templated else [steps, {"answer": "done"}]
    greet = Template("greet", description="Greets.", result="Hello.")
    lead = Role("clerk", model=model, tools=Shop(price=0.001).tools)
    team = Planner(lead, templates=[greet, refund_template()] if templated else [])
    for _ in range(4):
        provider.reset(replies=[{"content": json.dumps(each)} for each in replies])
        run = team.run("Refund order 7.", runtime=runtime)
    assert (run.status, run.cost.tokens) == ("completed", provider.bill().tokens)
    assert run.preview.tokens.expected == pytest.approx(run.cost.tokens, rel=0.1)
    assert float(run.preview.usd.expected) == pytest.approx(float(run.cost.usd), rel=0.1)
