"""A site that only runs what it is given, and tools that fail on cue."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from retinue.tools.controls import Controls
from retinue.tools.tool import Injected, tool
from retinue.tools.toolbox import Toolbox


@dataclass
class Caller(Injected):
    name: str = "ada"
    idempotency_key: str = "key-1"


@dataclass
class PlainSite:
    caller: str = "ada"
    attempted: list = field(default_factory=list)
    spent: float = 0

    async def cache_scope(self):
        return self.caller

    async def controls(self):
        return Controls()

    async def ranked(self, tool, options):
        return None

    def note_outcome(self, tool, option, worked):
        pass

    async def attempt(self, tool, arguments, run):
        self.attempted.append(tool.name)
        self.spent += tool.price
        return await run(Caller(self.caller))


def scripted(name, *outcomes, **options):
    """A tool that returns or raises each outcome in turn, and then repeats the last."""
    remaining = list(outcomes)

    async def function(city: str = "Oslo") -> int:
        outcome = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return tool(function, name=name, **options)


@asynccontextmanager
async def opened(*entries):
    box = Toolbox(entries)
    await box.open()
    try:
        yield box
    finally:
        await box.aclose()


async def call(box, name, /, **arguments):
    return await box.call(name, arguments, PlainSite())


async def call_once(tool, /, **arguments):
    return await call(Toolbox([tool]), tool.name, **arguments)


async def offered_names(box, text="", limit=100):
    return [spec.name for spec in await box.offered(text, limit)]
