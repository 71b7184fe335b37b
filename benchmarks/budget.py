"""Does the provider's own bill stay within the budget, with 64 calls at once on Ray?

    python -m benchmarks.budget [BASE_URL]

It starts the stand-in provider, unless given the URL of a server with the same /reset and /bill.
It exits with 1 if a bill passes its budget, or differs from `run.cost` without faults.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from contextlib import ExitStack

from retinue import Budget, FanOut, Limits, Model, Price, Role, Runtime
from scripts.services import redis_server
from tests.support.provider import Provider, start

ITEMS = 64
CALLS_PAID_FOR = 50
OUTPUT_CAP = 200
LATENCY_MS = 100
EVERY_FOURTH_DROPPED = ["ok", "ok", "ok", "drop"] * ITEMS

COLUMNS = "Store|Item bytes|Bytes a token|Dropped|Budget|Billed|Used|run.cost|Calls|Most at once"


def measure(
    provider: Provider, runtime: Runtime, size: int, bytes_per_token: int, drops: bool
) -> tuple[list[object], bool]:
    """A row of the table, and whether the promise held."""
    model = Model("metered", base_url=provider.url, price=Price(1, 2), max_concurrency=ITEMS)
    reader = Role("reader", model=model, limits=Limits(output_tokens=OUTPUT_CAP))
    team, items = FanOut(reader, width="full"), [f"{n:0{size}}" for n in range(ITEMS)]

    provider.reset(bytes_per_token=bytes_per_token)
    team.run(items[:1], runtime=runtime)
    tokens = CALLS_PAID_FOR * provider.bill().tokens

    faults = EVERY_FOURTH_DROPPED if drops else []
    provider.reset(bytes_per_token=bytes_per_token, latency_ms=LATENCY_MS, faults=faults)
    run = team.run(items, budget=Budget(tokens=tokens, partial=True), runtime=runtime)
    bill, cost = provider.bill(), run.cost
    is_exact = (cost.input_tokens, cost.output_tokens) == (bill.input_tokens, bill.output_tokens)
    row: list[object] = [size, bytes_per_token, "1 in 4" if drops else "none"]
    row += [f"{tokens:,}", f"{bill.tokens:,}"]
    row += [f"{bill.tokens / tokens:.0%}", f"{cost.tokens:,}", bill.calls, bill.peak_in_flight]
    return row, 0 < bill.tokens <= cost.tokens <= tokens and (drops or is_exact)


def main(url: str | None = None) -> int:
    held = []
    with ExitStack() as stack:
        provider = Provider(url) if url else stack.enter_context(start())
        stores = {
            "SQLite": stack.enter_context(tempfile.TemporaryDirectory()),
            "Redis": stack.enter_context(redis_server()).url,
        }
        print("|", " | ".join(COLUMNS.split("|")), "|")
        print("|---" * len(COLUMNS.split("|")) + "|")
        for name, location in stores.items():
            runtime = stack.enter_context(Runtime(store=location))
            for case in itertools.product((8, 2048), (4, 1), (False, True)):
                row, has_held = measure(provider, runtime, *case)
                print("|", " | ".join(map(str, [name, *row])), "|", flush=True)
                held.append(has_held)
    print(f"\nThe promise held in {sum(held)} of {len(held)} cases.")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
