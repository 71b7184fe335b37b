"""No framework: the floor."""

from contextlib import asynccontextmanager

import aiohttp

from benchmarks.contenders.harness import INSTRUCTIONS, MODEL, from_single_call, main


@asynccontextmanager
async def contender(url):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def call(document):
            turns = [("system", INSTRUCTIONS), ("user", document)]
            body = {"model": MODEL, "messages": [{"role": r, "content": c} for r, c in turns]}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        yield from_single_call(call)


if __name__ == "__main__":
    main(contender)
