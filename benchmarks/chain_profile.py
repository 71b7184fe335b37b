"""Where the time of one short five-stage run goes. The parts are timed in turn, in one process.

python -m benchmarks.chain_profile
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack

from benchmarks.contenders import in_aiohttp
from benchmarks.contenders.harness import DOCUMENT, INSTRUCTIONS, MODEL, STAGES
from retinue import Budget, Model, Pipeline, Price, Role, Runtime
from tests.support import provider

ROUNDS, RUNS_A_ROUND = 10, 20
BUDGET = Budget(usd=10)


class Echo:
    async def echo(self, data):
        return data


async def parts(stack, url, folder):
    model = Model(MODEL, base_url=url, price=Price(input=0.15, output=0.60))
    stages = (Role(f"stage{n}", model=model, instructions=INSTRUCTIONS) for n in range(STAGES))
    team = Pipeline(*stages)
    on_ray, here, in_memory = [
        await stack.enter_async_context(Runtime(*place))
        for place in (("local", f"{folder}/a"), (None, f"{folder}/b"), (None, ":memory:"))
    ]
    _, bare_chain = await stack.enter_async_context(in_aiohttp.contender(url))

    async def run(runtime):
        return (await team.arun(DOCUMENT, budget=BUDGET, runtime=runtime)).output

    await run(on_ray)  # so that it is the runtime that starts Ray
    import ray

    echo = ray.remote(num_cpus=0, enable_task_events=False)(Echo)
    actors = [echo.remote() for _ in range(STAGES)]

    async def bare_actors():
        for actor in actors:
            await actor.echo.remote(b"x")

    async def preview():
        team.preview(DOCUMENT, budget=BUDGET, runtime=here)

    return {
        "A run on Ray": lambda: run(on_ray),
        "A run in-process": lambda: run(here),
        "The same with the store in memory": lambda: run(in_memory),
        "Its preview, with nothing new to learn": preview,
        "Five bare Ray calls": bare_actors,
        "Five bare HTTP requests": lambda: bare_chain(DOCUMENT),
    }


async def main(url, folder):
    seconds = defaultdict(list)
    async with AsyncExitStack() as stack:
        timed = await parts(stack, url, folder)
        for _ in range(ROUNDS):
            for label, part in timed.items():
                began = time.perf_counter()
                for _ in range(RUNS_A_ROUND):
                    await part()
                seconds[label].append((time.perf_counter() - began) / RUNS_A_ROUND)
    for label, each in seconds.items():
        print(f"| {label} | {statistics.median(each) * 1000:.1f} |")


if __name__ == "__main__":
    with provider.start() as stand_in, tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(stand_in.url, scratch))
