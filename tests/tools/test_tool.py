from __future__ import annotations

import datetime
import functools
import subprocess
import sys
import threading
from typing import Annotated

import cloudpickle
import pytest
from pydantic import BaseModel, Field

from retinue.protocol.errors import ConfigError
from retinue.tools.rules import OnError
from retinue.tools.tool import Effect, Tool, tool
from tests.tools.support import Caller, call_once, scripted

LOCK = threading.Lock()


@tool
def locked(number: int) -> int:
    with LOCK:
        return number + 1


async def test_the_contract_comes_from_annotations_even_local_ones():
    class Trip(BaseModel):
        day: datetime.date

    @tool(timeout=5)
    def book(trip: Trip, who: Caller, seats: Annotated[int, Field(gt=0)] = 1) -> Trip:
        """Books a trip."""
        assert (who.name, seats) == ("ada", 1)
        return trip

    assert (book.spec.name, book.spec.description) == ("book", "Books a trip.")
    assert book.spec.parameters["required"] == ["trip"]
    assert book.spec.parameters["properties"] == {
        "trip": {"$ref": "#/$defs/Trip"},
        "seats": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
    }
    assert book.output_schema["required"] == ["day"]
    trip = Trip(day=datetime.date(2026, 5, 17))
    assert (await call_once(book, trip={"day": "2026-05-17"})).value == trip
    assert book(trip, Caller()) is trip
    assert (await call_once(book, trip={"day": "2026-05-17"}, who="x")).code == "bad_arguments"


async def test_any_parameter_name_and_kind_of_callable():
    def echo(schema: str, _id: int, model_config: int, self: int, who: Caller | None = None):
        return [schema, _id, model_config, self, who.name]

    class Counter:
        def add(self, n: int) -> int:
            return n + 1

        async def __call__(self, n: int) -> int:
            return n + 2

    seen = await call_once(Tool.of(echo), schema="s", _id=1, model_config=2, self=3)
    assert seen.value == ["s", 1, 2, 3, "ada"]
    assert (await call_once(Tool.of(Counter().add), n=1)).value == 2
    assert (await call_once(Tool.of(Counter()), n=1)).value == 3
    assert (await call_once(Tool.of(functools.partial(Counter.add, None)), n=1)).value == 2
    assert Tool.of(locked) is locked


def takes_lock(lock: threading.Thread): ...
def takes_any(*values: int): ...
def takes_unknown(value: Missing): ...  # noqa: F821
def takes_town(town: str) -> int: ...
def yields():
    yield 1


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(takes_lock), "'takes_lock'.*Thread"),
        (lambda: tool(takes_any), "'values'"),
        (lambda: tool(takes_unknown), "Missing"),
        (lambda: tool(yields), "yield"),
        (lambda: tool("search"), "from a function"),
        (lambda: tool(lambda: 1), "name must be"),
        (lambda: scripted("t", 1, timeout=0), "timeout"),
        (lambda: scripted("t", 1, retries=-1), "retries"),
        (lambda: scripted("t", 1, price=float("nan")), "price"),
        (lambda: scripted("t", 1, retry=1), "no option 'retry'"),
        (lambda: scripted("t", 1, effect=True), "Effect"),
        (lambda: scripted("t", 1, effect=Effect(), cache=5), "cache"),
        (lambda: scripted("t", 1, approval=True, on_error={"*": OnError.last_good()}), "approval"),
        (lambda: scripted("t", 1, effect=Effect(undo=takes_town)), "needs 'town'"),
        (lambda: scripted("t", 1, on_error={"*": OnError.skip}), "on_error"),
        (lambda: scripted("t", 1, on_error={"*": OnError.default("many")}), "default"),
        (lambda: scripted("t", 1, on_error={"*": OnError.use(takes_town)}), "'town'"),
        (lambda: scripted("t", 1, on_error={"*": OnError.refresh(takes_town)}), "'town'"),
        (
            lambda: scripted("t", 1, approval=True, on_error={"*": OnError.use(scripted("u", 1))}),
            "must too",
        ),
    ],
)
def test_a_mistake_is_named_at_definition(define, message):
    with pytest.raises(ConfigError, match=message):
        define()


def test_undo_gets_the_arguments_that_it_names():
    def cancel(city: str, result: int) -> None: ...

    spare = scripted("spare", 1)
    book = scripted("book", 1, effect=Effect(undo=cancel), on_error={"*": OnError.use(spare)})
    assert [each.name for each in book.reachable()] == ["book", "spare", "cancel"]
    assert book.undo_arguments({}, 7) == {"city": "Oslo", "result": 7}
    short = scripted("book", 1, effect=Effect(undo=lambda result: None))
    assert short.undo_arguments({"city": "Rome"}, 7) == {"result": 7}


async def test_use_does_not_change_how_a_tool_pickles():
    class Point(BaseModel):
        x: int

    @tool(cache=60, health=lambda: True)
    def shift(point: Point) -> Point:
        return Point(x=point.x + 1)

    before = cloudpickle.dumps(shift)
    assert (await call_once(shift, point={"x": 1})).ok
    assert cloudpickle.dumps(shift) == before


def test_an_importable_tool_keeps_its_modules_globals():
    assert cloudpickle.loads(cloudpickle.dumps(locked)).function is locked.function


@pytest.mark.slow
def test_a_tool_from_main_runs_in_another_process():
    define = """
from __future__ import annotations
import sys, cloudpickle, pydantic
from retinue.tools.tool import tool
class Point(pydantic.BaseModel):
    x: int
@tool(retries=1)
def shift(point: Point, by: int = 2) -> Point:
    return Point(x=point.x + by)
sys.stdout.buffer.write(cloudpickle.dumps(shift))
"""
    use = """
import asyncio, pickle, sys
shift = pickle.load(sys.stdin.buffer)
print(asyncio.run(shift.invoke(shift.validate({"point": {"x": 1}}), None)))
"""
    pickled = subprocess.check_output([sys.executable, "-c", define])
    assert subprocess.check_output([sys.executable, "-c", use], input=pickled).strip() == b"x=3"


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    script = (
        "import sys, retinue.tools.toolbox, retinue.tools.mcp.source, retinue.tools.http.source\n"
        "print(sys.modules.keys() & {'httpx', 'aiohttp', 'mcp', 'jsonschema', 'yaml', 'ray'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


async def test_a_subclass_can_take_the_functions_place():
    class Doubled(Tool):
        async def invoke(self, arguments, context, *, timeout=None):
            return 2 * await super().invoke(arguments, context, timeout=timeout)

    def three() -> int:
        return 3

    assert (await call_once(Doubled(three))).value == 6
