"""Options: "local" or "none" for Ray, then the store."""

from contextlib import asynccontextmanager
from functools import cache

from benchmarks.contenders.harness import INSTRUCTIONS, MODEL, STAGES, main
from retinue import Budget, FanOut, Model, Pipeline, Price, Role, Runtime


@asynccontextmanager
async def contender(url, ray, store):
    def summariser(name, **options):
        model = Model(MODEL, base_url=url, price=Price(input=0.15, output=0.60), **options)
        return Role(name, model=model, instructions=INSTRUCTIONS)

    @cache
    def wide_team(at_once):
        return FanOut(summariser("reader", max_concurrency=at_once), width="full")

    line = Pipeline(*(summariser(f"stage{number}") for number in range(STAGES)))
    async with Runtime(ray=None if ray == "none" else ray, store=store) as runtime:

        async def complete(team, task):
            return (await team.arun(task, budget=Budget(usd=10), runtime=runtime)).output

        yield (
            lambda documents, at_once: complete(wide_team(at_once), documents),
            lambda document: complete(line, document),
        )


if __name__ == "__main__":
    main(contender)
