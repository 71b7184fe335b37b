"""Three choices succeed 60, 75 and 90% of the time, and then the best and the worst swap.

    python -m benchmarks.ranking [--seeds 20]

Each seed makes 300 whole runs before the swap and 300 after it, with a scripted model. Templates
learn from feedback alone, since every run completes. Tools learn from their own failures.
The fading and the sharpness of the ranking were chosen on seeds 1000 to 1199.
"""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Callable

from retinue import Context, OnError, Planner, Role, Runtime, Template, ToolError, role, tool
from retinue.learning import ranking
from retinue.monitoring import give_feedback
from retinue.testing import ScriptedModel

RATES = (0.6, 0.75, 0.9)
NAMES = ("a", "b", "c")
RUNS, LAST = 300, 100
LEAD = 20
"""A choice leads once it has been taken in most of so many runs in a row."""

Succeeds = Callable[[str], bool]


def of_templates(runtime: Runtime, succeeds: Succeeds) -> Callable[[], str]:
    templates = [Template(name, description="Answers.", result=name) for name in NAMES]
    model = ScriptedModel(lambda _: {"choice": {"action": "a", "variables": {}}})
    team = Planner(Role("lead", model=model, learn=True), templates=templates)

    def take() -> str:
        run = team.run("Help.", runtime=runtime)
        give_feedback(runtime, run.id, float(succeeds(run.output)))
        return run.output

    return take


def of_tools(runtime: Runtime, succeeds: Succeeds) -> Callable[[], str]:
    tried: list[str] = []

    def search(name: str, **options):
        async def function() -> str:
            tried.append(name)
            if not succeeds(name):
                raise ToolError("Nothing was found.")
            return name

        return tool(function, name=name, breaker=None, **options)

    first = search("a", on_error={"*": [OnError.use(search("b"), search("c")), OnError.skip()]})

    @role(uses=[first], learn=True)
    async def finder(task: str, ctx: Context) -> str | None:
        return await ctx.call(first)

    def take() -> str:
        tried.clear()
        finder.run("Find it.", runtime=runtime)
        return tried[0]

    return take


def simulate(choices, seed: int) -> tuple[int, int, int | None]:
    """How often the best was taken lately, before and after the swap, and when it led again."""
    world = random.Random(f"world {seed}")
    ranking.chance.seed(seed)
    rates = dict(zip(NAMES, world.sample(RATES, 3), strict=True))
    best, worst = max(rates, key=rates.get), min(rates, key=rates.get)
    with Runtime(None, ":memory:") as runtime:
        take = choices(runtime, lambda name: world.random() < rates[name])
        before = [take() == best for _ in range(RUNS)]
        rates[best], rates[worst] = rates[worst], rates[best]
        after = [take() == worst for _ in range(RUNS)]
    leads = (n for n in range(LEAD, RUNS + 1) if sum(after[n - LEAD : n]) > LEAD / 2)
    return sum(before[-LAST:]), sum(after[-LAST:]), next(leads, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    for name, choices in (("templates", of_templates), ("tools", of_tools)):
        before, after, led = zip(*(simulate(choices, seed) for seed in seeds), strict=True)
        again = [each for each in led if each]
        print(
            f"{name}: the best was taken in {statistics.fmean(before):.1f} of the last {LAST} runs "
            f"(least {min(before)}; 85 or more in {sum(n >= 85 for n in before)} of {len(seeds)} "
            f"seeds). After the swap it led in {len(again)} seeds, from run "
            f"{statistics.median(again):.0f} (latest {max(again)}), and was taken in "
            f"{statistics.fmean(after):.1f} of the last {LAST} (least {min(after)})."
        )


if __name__ == "__main__":
    main()
