"""Isolated tools, a real model and a real MCP server, each used by a role in an actor."""

import os
import sys
import time
from pathlib import Path

import pytest

from retinue import Context, Limits, McpTools, Model, Price, Role, ToolError, role, tool
from retinue.events import ToolUsed
from retinue.testing import call_tool
from tests.roles.support import look, results

pytestmark = pytest.mark.slow


def is_gone(pid):
    for _ in range(300):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        time.sleep(0.1)
    return False


def test_an_isolated_tool_can_crash_or_stick_without_harming_its_role(ray_runtime):
    @tool(isolated=True, timeout=2, breaker=None)
    def risky(how: str, ctx: Context) -> tuple[int, str]:
        if how == "crash":
            os._exit(1)
        if how == "stick":
            time.sleep(600)
        if how == "refuse":
            raise ToolError("No.", code="refused")
        if how == "board":
            return ctx.board
        if how == "nest":
            role(look).preview("x")
        return os.getpid(), ctx.caller

    @role(uses=[risky])
    async def handler(task, ctx):
        outcomes = []
        for how in task:
            try:
                outcomes.append(await ctx.call(risky, how))
            except ToolError as error:
                outcomes.append(str(error))
        return os.getpid(), outcomes

    task = ["ok", "refuse", "board", "nest", "ok", "stick", "crash", "ok"]
    run = handler.run(task, runtime=ray_runtime, caller="ann")
    own, (first, refused, board, nested, again, stuck, crashed, last) = run.output
    assert first == again and first[1] == "ann"
    assert len({os.getpid(), own, first[0], last[0]}) == 4
    assert "(refused)" in refused and "only ctx.caller" in board and "cannot start a run" in nested
    assert "(timeout)" in stuck and "(crash)" in crashed
    assert is_gone(first[0])
    ray_runtime.close()
    assert is_gone(last[0])


def test_the_real_model_completes_a_task_with_a_tool(ray_runtime, llama_url):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return "17 C and raining" if city == "Oslo" else "unknown"

    smol = Model(
        "smol",
        base_url=llama_url,
        price=Price(0, 0),
        native_tools=False,
        settings={"temperature": 0},
    )
    forecaster = Role(
        "forecaster",
        model=smol,
        instructions="Answer the question.",
        tools=[get_weather],
        limits=Limits(output_tokens=80),
    )
    *events, run = forecaster.stream("What is the weather in Oslo?", runtime=ray_runtime)
    assert "17" in run.output
    assert [event.tool for event in events if isinstance(event, ToolUsed)] == ["get_weather"]


def test_a_role_uses_a_real_mcp_server_which_ends_with_the_runtime(ray_runtime, script):
    server = McpTools([sys.executable, Path(__file__).parents[1] / "tools" / "mcp_server.py"])
    model = script(call_tool("math_add", a=20, b=22), call_tool("pid"), "done")
    assert Role("adder", model=model, tools=[server]).run("x", runtime=ray_runtime).output == "done"
    total, pid = results(model.prompts[2])
    assert total == '{"result":42}'
    assert "math_add" in [spec.name for spec in model.prompts[0].tools]
    ray_runtime.close()
    assert is_gone(int(pid))
