"""Random nested teams, budgets and faults: no overspend, no hang and no reservation left open.

`RETINUE_SEEDS=500 pytest tests/test_random_teams.py` tries more of them.
"""

import asyncio
import itertools
import json
import os
import random
from dataclasses import replace
from decimal import Decimal

import pytest

from retinue import (
    Account,
    Budget,
    Cause,
    FanOut,
    Limits,
    Model,
    Peers,
    Pipeline,
    Price,
    Role,
    RunIncomplete,
    Runtime,
    Supervisor,
    ToolError,
    role,
    tool,
)
from tests.cost.test_spending import billed, open_holds

SEEDS = int(os.environ.get("RETINUE_SEEDS", "30"))
TOOL_PRICE = Decimal("0.0002")
FAULTS = [429, 500, 400, "drop", "gateway", "no_usage"]
HANG_SECONDS = 60


class Builder:
    """Every team that it makes takes any task. Paid tools keep their own bill, in a file."""

    def __init__(self, dice, url, till):
        self.dice, self.url, self.till = dice, url, till
        self.numbers = itertools.count()
        self.names, self.greetings = [], []

    def name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def model(self, name="main"):
        dice = self.dice
        return Model(
            name,
            base_url=self.url,
            price=Price(1, 2),
            retries=dice.randrange(3),
            max_concurrency=dice.choice([1, 3, 64]),
            fallback=self.model("backup") if name == "main" and dice.random() < 0.3 else None,
        )

    def tool(self):
        till, fails = self.till, self.dice.random() < 0.2

        @tool(price=float(TOOL_PRICE), name=self.name("search"))
        async def search(query: str) -> str:
            with open(till, "a") as file:
                file.write("$")
            if fails:
                raise ToolError("no results")
            return f"result {os.path.getsize(till)} " * 20

        return search

    def role(self):
        dice = self.dice
        self.names.append(self.name("role"))
        return Role(
            self.names[-1],
            model=self.model(),
            instructions="Be thorough. " * dice.choice([0, 5, 100]),
            output=dice.choice([str, str, list[str], int]),
            tools=[self.tool()] if dice.random() < 0.3 else [],
            limits=Limits(steps=dice.choice([2, 5]), output_tokens=dice.choice([60, 200, 1000])),
        )

    def pipeline(self, depth):
        return Pipeline(*self.teams(depth), name=self.name("pipeline"))

    def fan_out(self, depth):
        dice, count = self.dice, self.dice.choice([1, 3, 7])
        split = role(
            lambda task: [f"{n} {task}"[:300] for n in range(count)], name=self.name("cut")
        )
        spread = FanOut(
            self.team(depth),
            width=dice.choice(["auto", "full", 1, 2]),
            on_error=dice.choice(["fail", "keep"]),
        )
        return Pipeline(split, spread, name=self.name("spread"))

    def supervisor(self, depth):
        return Supervisor(self.role(), self.teams(depth), max_rounds=2, name=self.name("led"))

    def peers(self, depth):
        first, others = self.role(), self.teams(depth)
        # Left to itself, the stand-in would have the first peer answer at once.
        messages = [{"to": each.name, "content": "Help."} for each in others]
        self.greetings = [{"content": json.dumps({"messages": messages})}] * self.dice.randint(1, 3)
        return Peers(first, *others, max_messages=5, name=self.name("peers"))

    def function(self, depth):
        teams, search, shrugs = self.teams(depth), self.tool(), self.dice.random() < 0.5

        @role(uses=[*teams, search], name=self.name("function"))
        async def function(task, ctx):
            calls = [ctx.call(search, "query"), *(ctx.run(team, task) for team in teams)]
            outcomes = await asyncio.gather(*calls, return_exceptions=shrugs)
            for each in outcomes:
                if isinstance(each, Exception) and not isinstance(each, RunIncomplete | ToolError):
                    raise each
            await ctx.board.append("done", len(outcomes))
            return "done"

        return function

    def teams(self, depth):
        return [self.team(depth) for _ in range(self.dice.randint(1, 2))]

    def team(self, depth):
        if depth == 0 or (self.names and self.dice.random() < 0.25):
            return self.role()
        kinds = [self.pipeline, self.fan_out, self.supervisor, self.peers, self.function]
        return self.dice.choice(kinds)(depth - 1)


def random_budget(dice, names):
    def usd():
        return Decimal(round(10 ** dice.uniform(2.8, 5))) / 10**6

    limits = {
        "usd": usd(),
        "tokens": int(usd() * 10**6),
        "per_role": {dice.choice(names): usd()},
        "account": Account("tenant", usd()),
    }
    chosen = dice.sample(sorted(limits), dice.randint(1, 2))
    return Budget(partial=dice.random() < 0.7, **{name: limits[name] for name in chosen})


async def check(seed, depth, provider, runtime, location, till):
    dice = random.Random(seed)
    till.touch()
    builder = Builder(dice, provider.url, str(till))
    team = builder.team(depth)
    budget, fault_rate = random_budget(dice, builder.names), dice.choice([0, 0, 0.1, 0.5])
    provider.reset(
        bytes_per_token=dice.choice([1, 4]),
        output_tokens=dice.choice([10, 50, 100]),
        tool_rounds=dice.choice([0, 1, 2, -1]),
        latency_ms=dice.choice([0, 2]),
        replies=builder.greetings,
        fault_rate=fault_rate,
        random_faults=FAULTS,
        retry_after=0,
        seed=seed,
    )

    def audit(run, budget):
        bill, usd = provider.bill(), billed(provider) + TOOL_PRICE * till.stat().st_size
        assert run.cause not in (Cause.OVERRUN, Cause.STORE, Cause.CRASH), run.reason
        # Nothing here raises, so the only error is a lead whose workers all failed.
        assert run.cause is not Cause.ERROR or "None of the subtasks" in run.reason
        assert usd <= run.cost.usd <= (budget.usd or run.cost.usd)
        assert bill.tokens <= run.cost.tokens <= (budget.tokens or run.cost.tokens)
        for name, cap in budget.per_role.items():
            assert run.cost_by_role[name].usd <= cap
        if budget.account:
            assert run.cost.usd == runtime.spent(budget.account) <= budget.account.usd
        if not run.cost.unconfirmed or not fault_rate:
            assert (run.cost.tokens, run.cost.calls) == (bill.tokens, bill.calls)
            assert run.cost.usd == usd
        assert open_holds(location) == []

    task = "Review this. " * dice.choice([1, 50])
    run = await asyncio.wait_for(team.arun(task, budget=budget, runtime=runtime), HANG_SECONDS)
    await asyncio.to_thread(audit, run, budget)
    if run.status == "over_budget":
        more = replace(
            budget, usd=budget.usd and budget.usd * 3, tokens=(budget.tokens or 9**9) * 3
        )
        run = await asyncio.wait_for(
            team.aresume(run.id, budget=more, runtime=runtime), HANG_SECONDS
        )
        await asyncio.to_thread(audit, run, more)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_in_process(seed, provider, store_location, tmp_path, quick_retries):
    async with Runtime(ray=None, store=store_location) as runtime:
        await check(seed, 3, provider, runtime, store_location, tmp_path / "till")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "store_location"), [(1, "sqlite"), (5, "redis")], indirect=["store_location"]
)
async def test_on_ray(seed, provider, local_ray, store_location, tmp_path):
    async with Runtime(store=store_location) as runtime:
        await check(seed, 1, provider, runtime, store_location, tmp_path / "till")
