"""Times the workloads for one contender, and prints the result as JSON. Standard library only.

A contender is an async context manager that gives `fan_out(documents, at_once)` and
`chain(document)`. The provider's own bill confirms that every call was made.
"""

import asyncio
import json
import sys
import time
import urllib.request

MODEL = "gpt-4o-mini"
INSTRUCTIONS = "Summarise the document."
DOCUMENT = "word " * 400
STAGES = 5
CHAINS = 100
FAN_OUTS = {"burst": (2000, 64, 0), "wide": (2000, 500, 500)}
"""Calls, how many at once, and the milliseconds that each takes."""


def reset(url, **settings):
    urllib.request.urlopen(f"{url}/reset", json.dumps(settings).encode()).close()


def bill(url):
    with urllib.request.urlopen(f"{url}/bill") as response:
        return json.load(response)


def from_single_call(call):
    """The two workloads for a framework whose unit is one agent call."""

    async def fan_out(documents, at_once):
        places = asyncio.Semaphore(at_once)

        async def limited(document):
            async with places:
                await call(document)

        await asyncio.gather(*map(limited, documents))

    async def chain(document):
        for _ in range(STAGES):
            document = await call(document)

    return fan_out, chain


async def measure(url, workload, fan_out, chain):
    reset(url)
    if workload == "chain":
        calls = CHAINS * STAGES
        await chain(DOCUMENT)
        reset(url)
        started = time.perf_counter()
        for _ in range(CHAINS):
            await chain(DOCUMENT)
    else:
        calls, at_once, latency_ms = FAN_OUTS[workload]
        await fan_out([DOCUMENT] * 20, at_once)
        documents = [f"{number} {DOCUMENT}" for number in range(calls)]
        reset(url, latency_ms=latency_ms)
        started = time.perf_counter()
        await fan_out(documents, at_once)
    seconds = time.perf_counter() - started
    if (made := bill(url)["calls"]) != calls:
        raise SystemExit(f"{workload}: the provider saw {made} calls, not {calls}")
    return seconds


def main(contender):
    """Arguments: the provider's URL, the workloads joined by commas, then the contender's own."""
    url, workloads, *options = sys.argv[1:]

    async def measure_all():
        async with contender(url, *options) as (fan_out, chain):
            return {name: await measure(url, name, fan_out, chain) for name in workloads.split(",")}

    print(json.dumps(asyncio.run(measure_all())))
