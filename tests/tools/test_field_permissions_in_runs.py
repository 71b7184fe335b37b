"""Whole runs, searched for a restricted field's name and for its value."""

from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from retinue import (
    Context,
    Effect,
    File,
    Planner,
    Requires,
    Role,
    Runtime,
    Template,
    ToolError,
    role,
    tool,
)
from retinue.monitoring import Tracing
from retinue.testing import ScriptedModel, call_tool
from tests.monitoring.support import listening

PAY, FIELD = "pay-7731905", "emolument"
PAYROLL = {"permissions": ["payroll"]}
FIRED = []


class Person(BaseModel):
    name: str
    since: date = Field(date(2020, 1, 2), serialization_alias="memberSince")
    emolument: Annotated[str, Requires("payroll")]
    boss: "Person | None" = None


def person(name: str, emolument: Annotated[str, Requires("payroll")] = PAY) -> Person:
    """Looks a person up."""
    if name == "nobody":
        raise ToolError("There is no such person.")
    if name == "broken":
        return Person(name=name, emolument=[emolument])
    return Person(name=name, emolument=emolument, boss=Person(name="Bo", emolument=emolument))


def fire(result: dict) -> None:
    FIRED.append(result)


look = tool(person, name="look", cache=60)
hire = tool(person, name="hire", effect=Effect(undo=fire))
SHOWN = {"name": "Ada", "memberSince": "2020-01-02"}
SHOWN["boss"] = {**SHOWN, "name": "Bo", "boss": None}


@pytest.fixture
def listener():
    with listening() as listener:
        yield listener


def stored(folder):
    return b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file()).decode(
        "latin-1"
    )


def planned(*arguments):
    steps = [{"id": n, "tool": "look", "arguments": each} for n, each in enumerate(arguments, 1)]
    return {"subtasks": steps}


def with_a_model():
    calls = [
        call_tool("look", name="Ada"),
        call_tool("look", name="broken"),
        call_tool("hire", name="Ada"),
    ]
    model = ScriptedModel([*calls, "done"])
    return Role("clerk", model=model, tools=[look, hire]), model


def with_a_function():
    model = ScriptedModel(["done"])
    writer = Role("writer", model=model)

    @role(uses=[look, hire, writer])
    async def clerk(name: str, ctx: Context):
        found = await ctx.call(look, name)
        await ctx.run(writer, [found, await ctx.call(hire, found.boss.name)])
        return found

    return clerk, model


def with_a_plan():
    def reply(prompt):
        if len(model.prompts) == 1:
            return planned({"name": "Ada"}, {"name": "${1.boss.name}"})
        return {"answer": "done", "subtasks": None}

    model = ScriptedModel(reply)
    return Planner(Role("clerk", model=model, tools=[look])), model


def with_a_template():
    steps = [{"id": "found", "tool": look, "arguments": {"name": "Ada"}}]
    model = ScriptedModel([{"choice": {"action": "find", "variables": {}}}, "done"])
    template = Template("find", description="Finds Ada.", steps=steps)
    return Planner(Role("clerk", model=model, tools=[look]), templates=[template]), model


@pytest.mark.parametrize("make", [with_a_model, with_a_function, with_a_plan, with_a_template])
@pytest.mark.parametrize("caller", [None, PAYROLL])
def test_only_a_permitted_callers_run_holds_the_field_anywhere(make, caller, tmp_path, listener):
    team, model = make()
    hooks = [Tracing(listener.url, content=True)]
    with Runtime(ray=None, store=tmp_path / "store", after_run=hooks) as runtime:
        run = team.run("Ada", caller=caller, runtime=runtime)
        assert (run.status, list(run.warnings)) == ("completed", [])
        places = {"transcript": str(run.transcript()), "prompts": repr(model.prompts)}
    places |= {"store": stored(tmp_path / "store"), "spans": repr(listener.spans)}
    for place, text in places.items():
        assert "2020-01-02" in text, place
        assert (PAY in text, FIELD in text) == (bool(caller), bool(caller)), place


def test_a_plan_cannot_give_or_use_a_hidden_field(runtime):
    plans = [planned({"name": "a", FIELD: "1"}), planned({"name": "a"}, {"name": "${1.emolument}"})]
    for plan, problem in zip(plans, ["may not give", "has no 'emolument'"], strict=True):
        model = ScriptedModel([plan, planned(), "done"])
        Planner(Role("clerk", model=model, tools=[look])).run("x", runtime=runtime)
        assert problem in model.prompts[1].turns[-1].text


def test_a_cached_plan_serves_only_callers_with_the_same_permissions(runtime):
    def reply(prompt):
        if "Write the plan" not in repr(prompt):
            return {"answer": "done", "subtasks": None}
        written.append(FIELD in repr(prompt))
        return planned({"name": "Ada", **({FIELD: "1"} if written[-1] else {})})

    written = []
    team = Planner(Role("clerk", model=ScriptedModel(reply), tools=[look]), cache=60)
    for caller in (PAYROLL, None, PAYROLL, None):
        assert team.run("x", caller=caller, runtime=runtime).status == "completed"
    assert written == [True, False]


def test_reuse_gives_nobody_the_answer_of_a_caller_with_more_permissions(runtime):
    def reply(prompt):
        return call_tool("look", name="Ada") if len(prompt.turns) == 1 else repr(prompt.turns[-1])

    clerk = Role("clerk", model=ScriptedModel(reply), tools=[look])
    for caller in (PAYROLL, None, PAYROLL):
        output = clerk.run("x", caller=caller, reuse=True, runtime=runtime).output
        assert ("Ada" in output, PAY in output) == (True, bool(caller))


def test_a_resumed_function_gets_the_same_record_and_an_undo_gets_what_was_visible(tmp_path):
    @role(uses=[hire])
    async def clerk(name: str, ctx: Context):
        hired = await ctx.call(hire, name)
        await ctx.ask("Go on?")
        return [hired.since.year, hired.boss.name, hasattr(hired, FIELD)]

    FIRED.clear()
    with Runtime(ray=None, store=tmp_path / "store") as runtime:
        kept, dropped = (clerk.run("Ada", runtime=runtime) for _ in range(2))
    with Runtime(ray=None, store=tmp_path / "store") as runtime:
        assert clerk.approve(kept.id, answer="yes", runtime=runtime).output == [2020, "Bo", False]
        clerk.undo(dropped.id, runtime=runtime)
    assert FIRED == [SHOWN]
    assert PAY not in stored(tmp_path / "store")


def test_a_visible_file_stays_a_file_and_a_hidden_one_is_not_stored(tmp_path):
    class Papers(BaseModel):
        badge: File
        payslip: Annotated[File, Requires("payroll")]

    @tool
    def papers() -> Papers:
        badge, payslip = (File(t.encode(), media_type="text/plain") for t in ("badge 12", PAY))
        return Papers(badge=badge, payslip=payslip)

    @role(uses=[papers])
    async def clerk(_: str, ctx: Context):
        return isinstance((await ctx.call(papers)).badge, File)

    model = ScriptedModel([call_tool("papers"), "done"])
    with Runtime(ray=None, store=tmp_path / "store") as runtime:
        assert clerk.run("x", runtime=runtime).output is True
        Role("reader", model=model, tools=[papers]).run("x", runtime=runtime)
    assert "badge 12" in repr(model.prompts)
    assert "payslip" not in stored(tmp_path / "store")


@pytest.mark.slow
def test_an_isolated_tool_on_ray_hides_the_field_too(local_ray, tmp_path):
    apart = tool(person, isolated=True, effect=Effect())

    @role(uses=[apart])
    async def clerk(name: str, ctx: Context):
        try:
            await ctx.call(apart, "broken")
        except ToolError as error:
            return [str(error), await ctx.call(apart, name)]

    with Runtime(store=tmp_path / "store") as runtime:
        error, found = clerk.run("Ada", runtime=runtime).output
        assert ("withheld" in error, found.model_dump(mode="json")) == (True, SHOWN)
        text = stored(tmp_path / "store")
        assert ("2020-01-02" in text, PAY in text, FIELD in text) == (True, False, False)
        error, found = clerk.run("Ada", caller=PAYROLL, runtime=runtime).output
        assert (PAY in error, found.emolument) == (True, PAY)
        assert "There is no such person." in clerk.run("nobody", runtime=runtime).reason
