"""Facts: written by code, replaced by newer ones, and expiring."""

from datetime import datetime, timedelta

import pytest

from retinue import ConfigError, Context, Memory, Role, Runtime, StoreError, ToolError, role, tool
from retinue.memory import facts
from retinue.memory.scope import Scope
from retinue.testing import ScriptedModel, call_tool
from tests.memory.helpers import assistant, clerk, last_prompt, stored


def test_a_newer_fact_replaces_an_older_one_and_reaches_the_prompt(store_location):
    helper = assistant(facts=True)
    with Runtime(None, store_location) as runtime:
        for city in ("Oslo", "Lima"):
            run = clerk.run({"key": "city", "value": city}, user="ada", runtime=runtime)
        assert run.output == {"city": "Lima"}
        assert "Oslo" not in stored(runtime, Scope("ada"))
        helper.run("Hi", user="ada", runtime=runtime)
    assert '["city","Lima","the clerk, 20' in last_prompt(helper)


def test_an_expired_fact_is_gone_and_does_not_bring_back_the_one_it_replaced(runtime, monkeypatch):
    clerk.run({"key": "tier", "value": 1}, user="ada", runtime=runtime)
    run = clerk.run({"key": "tier", "value": 2, "lifetime": 60}, user="ada", runtime=runtime)
    assert run.output == {"tier": 2}

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(seconds=61)

    monkeypatch.setattr(facts, "datetime", Later)
    assert clerk.run(None, user="ada", runtime=runtime).output == {}
    runtime.prune(3600)
    assert stored(runtime, Scope("ada")) == ""


def test_a_tool_writes_a_fact_and_a_models_words_write_none(any_runtime):
    async def verify(email: str, ctx: Context) -> str:
        """Checks an address."""
        await ctx.facts.set("email", email, source="verify")
        await ctx.facts.delete("unverified")
        return await ctx.facts.get("email")

    model = ScriptedModel([call_tool("verify", email="a@b.org"), "Fact: the user is a pilot."])
    helper = Role("assistant", model=model, tools=[verify], memory=Memory(facts=True))
    clerk.run({"key": "unverified", "value": True}, user="ada", runtime=any_runtime)
    helper.run("Hi", user="ada", runtime=any_runtime)
    assert model.prompts[1].turns[-1].text == "a@b.org"
    assert clerk.run(None, user="ada", runtime=any_runtime).output == {"email": "a@b.org"}


def test_a_resume_reads_what_it_read_and_does_not_write_again(runtime):
    @role
    async def asking(task, ctx):
        before = await ctx.facts.get("city")
        await ctx.facts.set("city", "Oslo", source="the form")
        await ctx.ask("Is that all?")
        return before

    run = asking.run("Hi", user="ada", runtime=runtime)
    clerk.run({"key": "city", "value": "Lima"}, user="ada", runtime=runtime)
    assert asking.approve(run.id, answer="Yes", runtime=runtime).output is None
    assert clerk.run(None, user="ada", runtime=runtime).output == {"city": "Lima"}


def test_a_failed_write_is_reported_even_if_the_role_hides_it(runtime, monkeypatch):
    async def fail(*_):
        raise StoreError("The disk is full.")

    @role
    async def careless(task, ctx):
        try:
            await ctx.facts.set("city", "Oslo", source="the form")
        except ToolError as error:
            return error.code

    monkeypatch.setattr(Scope, "write", fail)
    run = careless.run("Hi", user="ada", runtime=runtime)
    assert run.output == "memory"
    assert run.warnings == ("careless could not write the fact city: The disk is full.",)
    lost = assistant(conversation=True).run("Hi", conversation="c", runtime=runtime)
    assert (lost.status, lost.reason) == ("failed", "The disk is full.")


def test_a_tools_cache_is_kept_apart_by_user(runtime):
    @tool(cache=60)
    async def whoami(ctx: Context) -> str:
        """The user."""
        return ctx.user

    @role(uses=[whoami])
    async def asking(task, ctx):
        return await ctx.call(whoami)

    assert [asking.run("", user=u, runtime=runtime).output for u in "aba"] == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("fact", "user", "problem"),
    [
        ({"key": "a", "value": 1}, None, "Start the run with user="),
        ({"key": "", "value": 1}, "ada", "A fact's key"),
        ({"key": "a", "value": "x" * 2000}, "ada", "plain JSON"),
        ({"key": "a", "value": 1, "lifetime": -1}, "ada", "lifetime"),
    ],
)
def test_a_bad_fact_is_refused(runtime, fact, user, problem):
    assert problem in clerk.run(fact, user=user, runtime=runtime).reason


def test_a_function_role_has_no_prompt_to_remember_in():
    with pytest.raises(ConfigError, match="has no prompt"):
        role(lambda task: task, name="plain", memory=Memory(conversation=True))
