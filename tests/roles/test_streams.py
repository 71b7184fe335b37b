"""The ways to wait for a run: streams, event loops, and many at once."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from retinue import FanOut, Message, Pipeline, Role, Run, Status, role
from retinue.events import Charge, FannedOut, Started, Token, ToolUsed
from retinue.testing import ScriptedModel
from tests.roles.support import look


@role
def double(task):
    return task * 2


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


async def test_a_stream_gives_every_roles_events_and_then_the_run(any_runtime, provider, model):
    provider.reset(tool_rounds=1, output_tokens=5)
    finder, writer = Role("finder", model=model, tools=[look]), Role("writer", model=model)
    team = Pipeline(FanOut(finder, width="full"), writer)
    streams = [team.stream(["a", "b"], runtime=any_runtime) for _ in range(2)]
    for *events, run in (list(streams[0]), [event async for event in streams[1]]):
        assert isinstance(run, Run) and events[0] == Started(run.id)
        tokens = only(Token, events)
        assert [token.role for token in tokens] == sorted(token.role for token in tokens)
        assert len({token.step for token in tokens}) == 3
        assert "".join(token.text for token in tokens if token.role == "writer") == run.output
        assert sum(charge.usage.tokens for charge in only(Charge, events)) == run.cost.tokens
        assert [(used.tool, used.ok) for used in only(ToolUsed, events)] == [("look", True)] * 2
        assert [each.width for each in only(FannedOut, events)] == [2]
        assert {m.id for m in only(Message, events)} == {m.id for m in run.messages}


def test_a_retry_starts_its_text_again_under_a_new_request(runtime, provider, model, quick_retries):
    provider.reset(faults=["drop"])
    *events, run = Role("r", model=model).stream("x", runtime=runtime)
    tokens = only(Token, events)
    assert "".join(t.text for t in tokens if t.request == tokens[-1].request) == run.output


def test_leaving_a_stream_cancels_its_run_and_settles_it(any_runtime, provider, model):
    provider.reset(faults=["ok", "hang"])
    writer = Role("writer", model=model)
    for event in Pipeline(writer, writer).stream("x", runtime=any_runtime, run_id="left"):
        if isinstance(event, Token):  # it has come while the run is still going
            while provider.bill().calls < 2:
                time.sleep(0.01)
            break
    run = any_runtime.load("left")
    assert run.status is Status.CANCELLED
    assert run.cost.tokens >= provider.bill().tokens


@pytest.fixture
def stuck():
    entered = threading.Event()

    @role
    async def stuck(task):
        entered.set()
        await asyncio.Event().wait()

    return stuck, entered


async def test_leaving_an_async_stream_cancels_its_run(runtime, stuck):
    async with aclosing(aiter(stuck[0].stream(1, runtime=runtime))) as events:
        started = await anext(events)
    assert runtime.load(started.run_id).status is Status.CANCELLED


async def test_cancelling_arun_cancels_the_run(runtime, stuck):
    waiting = asyncio.create_task(stuck[0].arun(1, runtime=runtime, run_id="left"))
    await asyncio.to_thread(stuck[1].wait)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    assert runtime.load("left").status is Status.CANCELLED


def test_a_stream_starts_when_iterated_and_only_once(runtime):
    stream = double.stream(None, runtime=runtime)
    assert runtime.runs() == []
    assert list(stream)[-1].status is Status.FAILED
    with pytest.raises(RuntimeError, match="iterated once"):
        list(stream)


async def test_run_works_inside_a_running_loop_as_in_a_notebook(runtime):
    run = double.run(2, runtime=runtime)
    assert (run.output, run.partial) == (4, {"double": [4]})


async def test_many_runs_share_a_runtime_and_keep_apart(any_runtime):
    echo = Role("echo", model=ScriptedModel(lambda prompt: prompt.turns[0].text))
    runs = await asyncio.gather(*(echo.arun(n, runtime=any_runtime) for n in range(30)))
    with ThreadPoolExecutor(5) as threads:
        runs += threads.map(lambda n: echo.run(n, runtime=any_runtime), range(30, 40))
    assert [(run.output, run.cost.calls) for run in runs] == [(str(n), 1) for n in range(40)]
