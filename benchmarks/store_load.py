"""What one model call asks of Redis, by Redis's own counters.

python -m benchmarks.store_load
"""

from collections import Counter
from unittest.mock import patch

import redis

from retinue import Budget, FanOut, Model, Price, Role, Runtime, tool
from retinue.store.base import Commit
from retinue.store.redis import RedisStore
from scripts.services import redis_server
from tests.support import provider as stand_in

TASKS = 400


@tool
def look_up(query: str) -> str:
    """Looks something up."""
    return "Found."


def measure(provider, *, at_once, tool_rounds):
    provider.reset(tool_rounds=tool_rounds)
    model = Model("stand-in", base_url=provider.url, price=Price(1, 2), max_concurrency=at_once)
    team = FanOut(Role("reader", model=model, tools=[look_up]), width="full")
    operations, apply = Counter(), RedisStore._apply

    async def count(store, batch):
        operations.update("commit" if type(each) is Commit else each[0] for each in batch)
        return await apply(store, batch)

    with (
        redis_server("--appendonly", "yes", "--appendfsync", "always") as server,
        redis.Redis.from_url(server.url) as client,
        Runtime(ray=None, store=server.url) as runtime,
        patch.object(RedisStore, "_apply", count),
    ):
        team.run(["warm up"], runtime=runtime)
        operations.clear()
        before = _counters(client)
        run = team.run([f"Item {n}" for n in range(TASKS)], budget=Budget(), runtime=runtime)
        assert run.status == "completed"
        calls = run.cost.calls
        cpu, trips, memory = (
            (now - then) / calls for now, then in zip(_counters(client), before, strict=True)
        )
    commits = operations.pop("commit") / calls
    print(
        f"| {tool_rounds + 1} | {at_once} | {commits:.2f} | {operations.total() / calls:.2f} "
        f"| {trips:.2f} | {cpu * 1000:.2f} | {memory / 1000:.1f} |"
    )


def _counters(client):
    info = client.info("everything")
    cpu = info["used_cpu_user_main_thread"] + info["used_cpu_sys_main_thread"]
    return cpu, info["cmdstat_evalsha"]["calls"], info["used_memory"]


def main():
    print("| Calls a task | In flight | Commits | Reads | Round trips | CPU ms | Memory kB |")
    with stand_in.start() as provider:
        for tool_rounds, at_once in [(0, 1), (0, 64), (2, 64)]:
            measure(provider, at_once=at_once, tool_rounds=tool_rounds)


if __name__ == "__main__":
    main()
