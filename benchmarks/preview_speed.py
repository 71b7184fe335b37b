"""Time previews: of 10,000 items, and of the short pipeline that comes before a short run.

    python -m benchmarks.preview_speed

Exits with 1 if the large preview takes a second or more.
"""

import random
import sys
import time
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import Budget, FanOut, Model, Pipeline, Price, Role, Runtime
from tests.support.provider import start

ITEMS = 10_000
RUNS = 200


def timed(team, task, runtime, budget=None) -> tuple[float, float]:
    """Milliseconds on the clock, and of CPU."""
    clock, cpu = time.perf_counter(), time.process_time()
    team.preview(task, runtime=runtime, budget=budget)
    return (time.perf_counter() - clock) * 1000, (time.process_time() - cpu) * 1000


def show(what: str, times: list[tuple[float, float]]) -> None:
    clock, cpu = zip(*times, strict=True)
    print(
        f"{what}: {median(clock):.1f} ms (median); "
        f"CPU {mean(cpu):.1f} ms (mean), {median(cpu):.1f} ms (median)"
    )


def main() -> int:
    dice = random.Random(0)
    with start() as provider, Runtime(ray=None, store=":memory:") as runtime:
        model = Model("m", base_url=provider.url, price=Price(input=1, output=4))
        reader = Role("reader", model=model, instructions="Name the main risk. " * 50)
        team = Pipeline(FanOut(reader), Role("writer", model=model))
        items = ["c" * round(dice.lognormvariate(7.5, 0.6)) for _ in range(ITEMS)]
        team.run(items[:20], runtime=runtime)
        large = [timed(team, items, runtime, Budget(usd=100)) for _ in range(5)]
        show(f"{ITEMS:,} items, {sum(map(len, items)) / 1e6:.0f} MB", large)
        show("20 items", [timed(team, items[:20], runtime) for _ in range(50)])

        pipeline = Pipeline(*(Role(f"stage {n}", model=model) for n in range(5)))
        times = []
        for number in range(RUNS):
            task = f"Summarise report {number}."
            times.append(timed(pipeline, task, runtime))
            pipeline.run(task, runtime=runtime)
        show("Five stages, history growing from 0 to 100 runs", times[:100])
        show(f"Five stages, history growing from 100 to {RUNS} runs", times[100:])
    return 0 if median(clock for clock, _ in large) < 1000 else 1


if __name__ == "__main__":
    sys.exit(main())
