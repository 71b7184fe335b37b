"""Keys, prices and failures that others have reported, from the start of a run to its end."""

import asyncio
import json
import random
import threading
from dataclasses import replace
from decimal import Decimal

import pytest
from aiohttp import web

from retinue import (
    Budget,
    Cause,
    ConfigError,
    Model,
    OnError,
    Pipeline,
    Price,
    Role,
    Runtime,
    Status,
    ToolError,
    role,
    tool,
)
from retinue.testing import ScriptedModel, call_tool
from retinue.tools.tool import THREADS_PER_TOOL
from tests.roles.support import broken, look, results, together

KEY = "sk-not-a-real-key-0123456789"


@pytest.fixture
async def serve():
    """Starts a provider on loopback that answers with `handler`, and gives its base URL."""
    runners = []

    async def serve(handler):
        app = web.Application()
        app.router.add_post("/{path:.*}", handler)
        runners.append(runner := web.AppRunner(app))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    yield serve
    for runner in runners:
        await runner.cleanup()


async def test_no_key_reaches_a_reason_a_prompt_or_the_store(serve, script, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)

    async def echo_the_key(request):
        message = f"Bad key: {request.headers['Authorization']}"
        return web.json_response({"error": {"message": message}}, status=401)

    def leak(task: str) -> str:
        raise ValueError(f"{KEY} was refused" + "." * 540 + KEY)

    keyed = Model("m", base_url=await serve(echo_the_key), api_key_env="SHOP_API_KEY")
    model = script(*[call_tool("leak", task="a")] * 2)
    teams = [Role("asker", model=keyed), role(leak), Role("user", model=model, tools=[leak])]
    async with Runtime(ray=None, store=tmp_path) as runtime:
        runs = [await team.arun("x", runtime=runtime) for team in teams]
        with pytest.raises(ConfigError) as refusal:
            await role(look, deps=lambda: leak("")).arun("x", runtime=runtime)
    assert [run.cause for run in runs] == [Cause.PROVIDER, Cause.ERROR, Cause.REPEATED_FAILURE]
    stored = "".join(file.read_text("latin-1") for file in tmp_path.rglob("*") if file.is_file())
    assert "was refused" in stored and "Bad key" in stored
    for text in (stored, str(refusal.value), repr(model.prompts), *(r.to_json() for r in runs)):
        assert KEY[:10] not in text


async def test_thinking_reported_apart_and_repeated_totals_are_billed_once(serve, runtime):
    usage = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 130}
    usage["prompt_tokens_details"] = {"cached_tokens": 10}

    async def answer(request):
        choices = [{"delta": {"content": "a"}}, {"delta": {}, "finish_reason": "stop"}]
        chunks = [json.dumps({"choices": [each], "usage": usage}) for each in choices]
        body = "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]"))
        return web.Response(text=body, content_type="text/event-stream")

    thinker = Role("r", model=Model("m", base_url=await serve(answer), price=Price(1, 2)))
    *_, run = [event async for event in thinker.stream("x", runtime=runtime)]
    assert (run.output, run.cost.input_tokens, run.cost.output_tokens) == ("a", 10, 120)


def test_an_unpriced_model_under_a_dollar_budget_is_never_called(runtime, provider, model):
    unpriced = Role("r", model=replace(model, price=None))
    with pytest.raises(ConfigError, match=r"Price\("):
        unpriced.run("x", runtime=runtime, budget=Budget(usd=1))
    assert provider.bill().calls == 0


def test_a_model_that_repeats_a_failing_call_leaves_the_finished_work(runtime, provider, model):
    provider.reset(tool_rounds=-1)
    team = Pipeline(role(look), Role("r", model=model, tools=[broken]))
    run = team.run("x", runtime=runtime)
    assert (run.cause, run.partial) == (Cause.REPEATED_FAILURE, {"look": ["found x"]})
    assert provider.bill().calls == 2


def test_a_fallback_model_carries_on_the_conversation(runtime, provider, model, script):
    provider.reset(faults=[503] * 2)
    spare = script(call_tool("look", query="a"), lambda prompt: results(prompt)[0])
    asker = Role("r", model=replace(model, retries=0, fallback=spare), tools=[look])
    assert asker.run("x", runtime=runtime).output == "found a"


def test_stuck_calls_do_not_pile_up_threads(runtime):
    over, entered = threading.Event(), []

    @tool(timeout=0.02, breaker=None)
    def stuck(n: int) -> None:
        entered.append(n)
        over.wait()

    def model(prompt):
        calls = (call_tool("stuck", n=n) for n in range(8))
        return "gave up" if results(prompt) else together(*calls)

    waiter = Role("r", model=ScriptedModel(model), tools=[stuck])
    try:
        assert {waiter.run("x", runtime=runtime).output for _ in range(8)} == {"gave up"}
        assert len(entered) == THREADS_PER_TOOL
    finally:
        over.set()


def test_each_attempt_at_a_priced_tool_is_charged_and_none_passes_the_budget(runtime):
    attempts = []

    @tool(price=0.01, retries=1)
    def search(query: str) -> str:
        attempts.append(query)
        if len(attempts) == 1:
            raise ToolError("busy", retryable=True)
        return query

    @role(uses=[search])
    async def digger(task, ctx):
        return [await ctx.call(search, query) for query in task]

    run = digger.run("abc", runtime=runtime, budget=Budget(usd=0.035, partial=True))
    assert (run.status, run.cost.usd) == (Status.OVER_BUDGET, Decimal("0.03"))
    assert attempts == ["a", "a", "b"]


async def test_a_thousand_runs_with_a_fifth_of_tool_calls_failing(runtime):
    faults, served = [], []

    def service(name):
        async def square(n: int) -> int:
            served.append(n)
            rng = random.Random(f"{name} {n}")
            if rng.random() >= 0.2:
                return n * n
            faults.append(fault := rng.choice([ConnectionError(), TimeoutError(), "junk", -1]))
            if isinstance(fault, Exception):
                raise fault
            return fault

        return square

    # No breaker, whose state would depend on how the runs interleave.
    contract = {"check": lambda value: value >= 0, "breaker": None}
    spares = [tool(name=name, **contract)(service(name)) for name in ("second", "third")]
    square = tool(on_error={"*": OnError.use(*spares)}, **contract)(service("first"))

    def model(prompt):
        """Believes whatever it is not told is a failure."""
        last = prompt.turns[-1]
        if not results(prompt) or last.failed:
            return call_tool("square", n=int(prompt.turns[0].text))
        return last.text

    solver, runs = Role("solver", model=ScriptedModel(model), tools=[square]), []
    for start in range(0, 1000, 50):
        runs += await asyncio.gather(
            *(solver.arun(n, runtime=runtime) for n in range(start, start + 50))
        )
    done = {n: run.output for n, run in enumerate(runs) if run.status is Status.COMPLETED}
    print(f"{len(done)} completed; {len(faults)} of {len(served)} attempts failed")
    assert len(done) >= 990 and 0.17 < len(faults) / len(served) < 0.25
    assert all(output == str(n * n) for n, output in done.items())
    assert all(run.handover for n, run in enumerate(runs) if n not in done)
