"""Whole runs, checked against the provider's own bill."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import pytest

from retinue import (
    Account,
    Budget,
    Cause,
    ConfigError,
    Expect,
    FanOut,
    Limits,
    Model,
    Pipeline,
    Price,
    Role,
    Runtime,
    Supervisor,
    role,
    tool,
)
from retinue.store import open_store
from retinue.testing import ScriptedModel
from scripts.services import free_port
from tests.models.support import Server, chunk, completion

SHORT = Limits(output_tokens=200)

pytestmark = pytest.mark.usefixtures("quick_retries")


def billed(provider):
    """In dollars, at the price of the `model` fixture."""
    bill = provider.bill()
    return Decimal(bill.input_tokens + 2 * bill.output_tokens) / 10**6


def items(count, size=10):
    return [f"{n:0{size}}" for n in range(count)]


def open_holds(location):
    async def fetch():
        store = await open_store(location)
        try:
            return await store.holds()
        finally:
            await store.aclose()

    return asyncio.run(fetch())


@pytest.fixture
def worker(model):
    return Role("worker", model=model, limits=SHORT)


@pytest.fixture
def durable(store_location):
    with Runtime(ray=None, store=store_location) as runtime:
        yield runtime
    assert open_holds(store_location) == []


@pytest.mark.parametrize("bytes_per_token", [4, 1])
@pytest.mark.parametrize("fault_rate", [0, 0.3])
def test_the_bill_stays_within_the_budget(provider, worker, durable, bytes_per_token, fault_rate):
    provider.reset(bytes_per_token=bytes_per_token, fault_rate=fault_rate, retry_after=0)
    budget = Budget(usd=Decimal("0.005"), partial=True)
    run = FanOut(worker, width="full").run(items(64, 400), budget=budget, runtime=durable)
    assert run.status == "over_budget"
    assert 0 < billed(provider) <= run.cost.usd <= budget.usd
    assert run.cost.calls == provider.bill().calls
    if not fault_rate:
        assert run.cost.usd == billed(provider) > budget.usd - run.preview.worst_request.usd


def test_a_token_budget_worth_fifty_calls_is_nine_tenths_used(provider, worker, durable):
    team = FanOut(worker, width="full")
    tokens = 50 * team.run(items(1), runtime=durable).cost.tokens
    provider.reset()
    run = team.run(items(64), budget=Budget(tokens=tokens, partial=True), runtime=durable)
    assert 0.9 * tokens <= provider.bill().tokens == run.cost.tokens <= tokens


@pytest.mark.parametrize("text", ["𠀀é" * 500, '"\\\n' * 500, "x"], ids=["wide", "escapes", "tiny"])
def test_the_bound_holds_at_one_byte_a_token(provider, model, runtime, text):
    results = iter(range(99))

    def look(query: str) -> str:
        return f"{next(results)}{text}"

    provider.reset(bytes_per_token=1, tool_rounds=3, output_tokens=200, keep_requests=True)
    team = Role("r", model=model, instructions=text, tools=[look], output=list[int], limits=SHORT)
    run = team.run(text, runtime=runtime)
    assert run.status == "completed" and run.cost.usd == billed(provider)
    caps = [r.get("max_completion_tokens", r.get("max_tokens")) for r in provider.bill().requests]
    assert caps == [200] * 4


def test_eight_workers_with_money_for_five_calls(provider, worker, durable):
    provider.reset(faults=["no_usage"] * 8)  # so that each costs all that was reserved
    team = FanOut(worker, width="full")
    usd = 5 * team.preview(items(8), runtime=durable).worst_request.usd
    run = team.run(items(8), budget=Budget(usd=usd, partial=True), runtime=durable)
    assert provider.bill().calls == len(run.partial["worker"]) == 5


def test_a_nested_team_stops_at_the_runs_budget(provider, worker, runtime):
    inner = FanOut(Pipeline(worker, worker))

    @role(uses=[inner], limits=Limits(steps=1000))
    async def insist(task, ctx):
        while True:
            await ctx.run(inner, items(3))

    run = FanOut(insist).run(items(4), budget=Budget(usd=0.004), runtime=runtime)
    assert run.status == "over_budget"
    assert Decimal("0.003") < billed(provider) == run.cost.usd <= Decimal("0.004")


@pytest.mark.parametrize("shape", ["fan-out", "pipeline", "tool loop", "supervisor"])
@pytest.mark.parametrize("unit", ["usd", "tokens"])
def test_the_real_cost_plus_the_worst_request_completes(provider, model, worker, shape, unit):
    def look(query: str) -> str:
        return "found " * 100

    team = {
        "fan-out": FanOut(worker, width="full"),
        "pipeline": Pipeline(FanOut(worker, width="full"), Role("w", model=model, limits=SHORT)),
        "tool loop": Role("looker", model=model, tools=[look], limits=SHORT),
        "supervisor": Supervisor(Role("lead", model=model, limits=SHORT), [worker]),
    }[shape]

    def run(budget):
        provider.reset(tool_rounds=2)
        with Runtime(ray=None, store=":memory:") as runtime:
            return team.run(items(20, 100), budget=budget, runtime=runtime)

    free = run(Budget())
    enough = getattr(free.cost, unit) + getattr(free.preview.worst_request, unit)
    tight = run(Budget(**{unit: enough if unit == "usd" else int(enough)}))
    assert (tight.status, tight.cost) == ("completed", free.cost)


def test_planning_and_repairs_are_charged(provider, model, worker, runtime):
    provider.reset(replies=[{"content": "not a plan"}])
    run = Supervisor(Role("lead", model=model), [worker]).run("go", runtime=runtime)
    assert {name: cost.calls for name, cost in run.cost_by_role.items()} == {"lead": 3, "worker": 3}
    assert sum(cost.usd for cost in run.cost_by_role.values()) == run.cost.usd == billed(provider)


@pytest.mark.parametrize("fault", ["drop", "gateway", "no_usage", "hang"])
def test_a_request_whose_usage_never_arrives_costs_its_reservation(provider, model, runtime, fault):
    provider.reset(faults=[fault])
    once = replace(model, retries=0, timeout=0.3 if fault == "hang" else 60)
    run = Role("r", model=once).run("go", runtime=runtime)
    assert (run.cost.calls, run.cost.unconfirmed) == (1, 1)
    assert run.cost.usd == run.preview.worst_request.usd > billed(provider)


def test_an_unsent_or_refused_request_is_free(provider, model, runtime):
    provider.reset(faults=[429, 500, 400], retry_after=0)
    nowhere = replace(model, base_url=f"http://127.0.0.1:{free_port()}/v1")
    for each in (model, nowhere):
        run = Role("r", model=each).run("go", runtime=runtime)
        assert (run.cause, run.cost.usd, run.cost.calls) == (Cause.PROVIDER, 0, 0)


async def test_cached_and_thinking_tokens_are_billed_once(runtime):
    usage = {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1120}
    usage["prompt_tokens_details"] = {"cached_tokens": 1000}
    async with Server() as server:
        server.stream(chunk(content="Hi", usage=usage), chunk("stop", usage=usage))
        model = server.model(price=Price(10, 2, cache_read=1))
        run = await Role("r", model=model).arun("x" * 4000, runtime=runtime)
    assert (run.cost.input_tokens, run.cost.output_tokens) == (1000, 120)
    assert run.cost.usd == Decimal("0.00124")


async def test_a_provider_that_ignores_the_cap_stops_the_run(runtime):
    async with Server() as server:
        server.reply(completion(usage={"prompt_tokens": 9, "completion_tokens": 5000}))
        model = server.model(price=Price(1, 2), max_concurrency=1)
        team = FanOut(Role("r", model=model, limits=SHORT), width="full", on_error="keep")
        run = await team.arun(items(5), runtime=runtime)
    assert (run.status, run.cause, len(server.received)) == ("failed", Cause.OVERRUN, 1)
    assert run.cost.output_tokens == 5000 and "ignored the output cap" in run.reason


def test_a_run_that_cannot_finish_does_not_start(provider, model, runtime):
    team = FanOut(Role("r", model=model, limits=SHORT, expect=Expect(1, 50)), width="full")
    budget = Budget(usd=team.preview(items(64), runtime=runtime).usd.low / 2)
    run = team.run(items(64), budget=budget, runtime=runtime)
    assert (run.status, run.cost.usd, provider.bill().calls) == ("over_budget", 0, 0)
    assert "partial=True" in run.reason
    run = team.run(items(64), budget=replace(budget, partial=True), runtime=runtime)
    assert run.status == "over_budget" and 0 < billed(provider) <= budget.usd


def test_with_nothing_to_go_on_only_the_input_can_refuse_a_run(provider, worker, runtime):
    provider.reset(output_tokens=1)
    team, budget = FanOut(worker, width="full"), Budget(tokens=1500)
    assert team.run(items(64, 1000), budget=budget, runtime=runtime).status == "over_budget"
    assert provider.bill().calls == 0
    run = team.run(items(64), budget=budget, runtime=runtime)
    assert run.status == "completed" and run.preview.tokens.expected > budget.tokens


def test_no_budget_means_one_dollar_and_an_empty_one_no_limit(provider, model, runtime):
    dear = Role("r", model=replace(model, price=Price(0, 2000)), limits=Limits(output_tokens=50))
    team = FanOut(dear, width="full")
    run = team.run(items(12), runtime=runtime)
    assert (run.status, run.cost.usd, provider.bill().calls) == ("over_budget", 1, 10)
    assert "capped at $1" in run.reason and "budget=Budget(usd=...)" in run.reason
    assert team.run(items(12), budget=Budget(), runtime=runtime).cost.usd == Decimal("1.2")


@pytest.mark.parametrize(
    "budget", [Budget(usd=1), Budget(per_role={"r": 1}), Budget(account=Account("acme", 1))]
)
def test_dollars_need_a_price_even_for_a_fallback(provider, model, runtime, budget):
    unpriced = Model("unpriced", base_url=provider.url)
    for each in (unpriced, replace(model, fallback=unpriced)):
        with pytest.raises(ConfigError, match=r"Price\("):
            Role("r", model=each).run("go", budget=budget, runtime=runtime)
    assert provider.bill().calls == 0
    assert Role("r", model=unpriced).run("go", runtime=runtime).status == "completed"


def test_a_role_has_its_own_cap(model, worker, runtime):
    first = FanOut(Role("first", model=model, limits=SHORT), width="full")
    team, cap = Pipeline(first, FanOut(worker, width="full")), Decimal("0.001")
    run = team.run(items(20), budget=Budget(per_role={"worker": cap}), runtime=runtime)
    assert run.status == "over_budget" and "own cap" in run.reason
    assert 0 < run.cost_by_role["worker"].usd <= cap < run.cost_by_role["first"].usd
    with pytest.raises(ConfigError, match="wroker"):
        team.run(items(1), budget=Budget(per_role={"wroker": 1}), runtime=runtime)


def test_runtimes_at_once_share_an_account(provider, worker, durable, store_location):
    account = Account("acme", Decimal("0.004"))

    def spend(_):
        with Runtime(ray=None, store=store_location) as runtime:
            team = FanOut(worker, width="full")
            return team.run(items(20), budget=Budget(account=account), runtime=runtime)

    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(spend, range(4)))
    assert any("account acme" in (run.reason or "") for run in runs)
    durable.delete(runs[0].id)
    assert Decimal("0.003") < billed(provider) == durable.spent(account) <= account.usd


def test_a_paid_tool_is_reserved_like_a_model_call(durable):
    searches = []

    @tool(price=0.01)
    async def search(number: int) -> int:
        searches.append(number)
        return number

    @role(uses=[search])
    async def ask(number, ctx):
        return await ctx.call(search, number)

    run = FanOut(ask).run(list(range(8)), budget=Budget(usd=0.05, partial=True), runtime=durable)
    assert (run.status, len(searches)) == ("over_budget", 5)
    assert (run.cost.usd, run.cost.calls) == (Decimal("0.05"), 0)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_stopping_a_run_settles_it(provider, model, durable, ending):
    provider.reset(faults=["hang"] * 8)
    quick = Role("r", model=replace(model, max_concurrency=3), limits=SHORT)
    budget = Budget(seconds=0.5, partial=True) if ending == "deadline" else Budget()
    with ThreadPoolExecutor(1) as thread:
        team = FanOut(quick, width="full")
        running = thread.submit(team.run, items(8), budget=budget, run_id="r", runtime=durable)
        if ending == "cancel":
            while provider.bill().calls < 3 and not running.done():
                time.sleep(0.01)
            assert durable.cancel("r").cost.unconfirmed == 3
    run = running.result()
    assert run.cause == {"cancel": Cause.CANCELLED, "deadline": Cause.DEADLINE}[ending]
    assert provider.bill().calls <= run.cost.calls == run.cost.unconfirmed <= 3


def test_an_answer_that_cannot_be_stored_leaves_nobody_waiting(runtime):
    garbled = ScriptedModel(lambda prompt: "\ud800", max_concurrency=1)
    team = FanOut(Role("r", model=garbled), width="full", on_error="keep")
    assert len(team.run(items(3), runtime=runtime).output) == 3


@pytest.mark.slow
def test_an_actor_that_dies_between_reserve_and_settle(ray_runtime, tmp_path):
    marker = tmp_path / "died"

    @tool(price=0.01)
    def fatal() -> str:
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return "done"

    @role(uses=[fatal])
    async def daredevil(task, ctx):
        return await ctx.call(fatal)

    run = daredevil.run("go", budget=Budget(usd=0.02), runtime=ray_runtime)
    assert (run.output, run.cost.usd, run.cost.unconfirmed) == ("done", Decimal("0.02"), 1)
