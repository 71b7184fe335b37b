"""Each example works, and ends properly when nothing else does."""

import asyncio
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from retinue import Budget, Cause, Role, Runtime, Status
from retinue.testing import call_tool
from tests.support.offline import confine

FOLDER = Path(__file__).parents[1] / "examples"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))
CALLS_TO_REACH_A_TOOL = {"peers": 1, "routing": 2, "supervisor": 2, "support": 2}
BUDGET = Budget(usd=0.25)
# By itself, the stand-in is never sure of an answer.
REPLIES = {
    "support": [
        '{"answer": "question"}',
        '{"answer": "Perhaps.", "confidence": 0.1}',
        '{"question": "Which item?"}',
        '{"answer": "Yes.", "confidence": 0.9}',
    ]
}

every_example = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def load(provider, monkeypatch):
    """Loads an example with its default model, which the stand-in answers."""
    monkeypatch.delenv("RETINUE_BASE_URL", raising=False)
    confine(monkeypatch, provider.url)
    return lambda name: SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


def roles_of(example):
    return [each for each in vars(example).values() if isinstance(each, Role)]


@every_example
def test_it_runs_as_a_script_on_the_model_in_the_environment(name, provider, monkeypatch, capsys):
    replies = [{"content": each} for each in REPLIES.get(name, ())]
    provider.reset(tool_rounds=1, keep_requests=True, replies=replies)
    monkeypatch.setattr("builtins.input", lambda question: "The kettle.")
    monkeypatch.setenv("RETINUE_MODEL", "named-model")
    monkeypatch.setenv("RETINUE_BASE_URL", provider.url)
    with Runtime(ray=None, store=":memory:") as runtime:
        monkeypatch.setattr("retinue.coordinator.runtime.choose_runtime", lambda given: runtime)
        script = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert script["run"].status is Status.COMPLETED
    assert script["run"].cost.tokens == provider.bill().tokens
    assert {request["model"] for request in provider.bill().requests} == {"named-model"}
    assert "Preview of" in capsys.readouterr().out


@pytest.mark.slow
def test_an_example_and_its_tool_reach_ray(ray_runtime, load, provider):
    provider.reset(tool_rounds=1, keep_requests=True)
    example = load("supervisor")
    run = example.team.run(example.SAMPLE, budget=BUDGET, runtime=ray_runtime)
    assert isinstance(run.output, example.Diagnosis)
    assert example.LOGS["checkout"][0] in str(provider.bill().requests)


def run_scripted(example, **models):
    with Runtime(ray=None, store=":memory:", models=models) as runtime:
        return example.team.run(example.SAMPLE, runtime=runtime)


def test_the_pipeline_drops_internal_changes_and_leads_with_breaking_ones(load, script):
    kinds = ("fix", "internal", "breaking")
    sorter = script([{"kind": kind, "summary": f"A {kind} change"} for kind in kinds])
    writer = script("Notes")
    assert run_scripted(load("pipeline"), sorter=sorter, writer=writer).output == "Notes"
    task = writer.prompts[0].turns[0].text
    assert task.index("breaking") < task.index("fix")
    assert "internal" not in task


@pytest.mark.parametrize("desk", ["billing", "technical", "spam"])
def test_the_router_calls_only_the_desk_that_was_picked(desk, load, script):
    billing = [call_tool("find_invoice", number=1042), "billing"] if desk == "billing" else []
    run = run_scripted(
        load("routing"),
        triage=script({"answer": desk}),
        billing=script(*billing),
        technical=script(*["technical"] * (desk == "technical")),
    )
    assert desk in run.output


def test_the_peers_hear_from_each_other(load, script):
    def message(to, content):
        return {"messages": [{"to": to, "content": content, "attach_task": False}]}

    plan = {"steps": ["Backfill in batches"], "rollback": "Drop the constraint"}
    developer = script(message("database", "Is this safe?"), {"answer": plan})
    run = run_scripted(
        load("peers"),
        developer=developer,
        database=script(message("operations", "Can we backfill?")),
        operations=script(message("developer", "Backfill in batches.")),
    )
    assert run.output.model_dump() == plan
    assert "Backfill in batches." in developer.prompts[1].turns[0].text


REJECTED = {"problems": ["Too vague"], "approved": False}


def test_the_writer_gets_the_critique_until_the_critic_approves(load, script):
    writer, critic = script("First", "Second"), script(REJECTED, {"problems": [], "approved": True})
    assert run_scripted(load("critic"), writer=writer, critic=critic).output == "Second"
    assert "Too vague" in writer.prompts[1].turns[0].text


def test_a_critic_who_never_approves_ends_the_loop(load, script):
    run = run_scripted(load("critic"), writer=script("1", "2", "3"), critic=script(*[REJECTED] * 3))
    assert (run.status, run.cause) == (Status.EXHAUSTED, Cause.STEPS)
    assert run.partial["writer"] == ["1", "2", "3"]
    assert run.handover.role == "editor"


def break_tools(example, fault):
    """Makes every tool fail in the manner of a provider's fault, and returns a log of calls."""
    calls = []

    async def broken(**arguments):
        calls.append(arguments)
        if fault == "hang":
            await asyncio.Event().wait()
        raise ConnectionResetError if fault == "drop" else RuntimeError("The service is down.")

    for tool in {tool for role in roles_of(example) for tool in role.tools}:
        vars(tool).update(function=broken, timeout=0.05)
    return calls


def assert_ended_properly(run, cause, budget, provider):
    assert run.cause is cause, run.reason
    assert run.status is cause.status
    assert run.reason
    assert run.handover.cause is cause
    assert run.handover.task
    assert provider.bill().tokens <= run.cost.tokens
    assert run.cost.usd <= budget.usd


@every_example
@pytest.mark.parametrize("fault", [500, "drop", "hang"])
def test_it_ends_when_everything_fails(name, fault, load, provider, runtime, quick_retries):
    """Where there are tools, the model works for long enough to call one."""
    example, working = load(name), ["ok"] * CALLS_TO_REACH_A_TOOL.get(name, 0)
    tool_calls = break_tools(example, fault)
    for role in roles_of(example):
        role.model = replace(role.model, outage_wait=0.1)
        if fault == "hang":
            role.model = replace(role.model, timeout=0.5, retries=0)
    provider.reset(faults=working, fault_rate=1, random_faults=[fault], tool_rounds=1)
    run = example.team.run(example.SAMPLE, budget=BUDGET, runtime=runtime)
    assert_ended_properly(run, Cause.PROVIDER, BUDGET, provider)
    assert bool(tool_calls) == any(role.tools for role in roles_of(example))


@every_example
def test_a_hang_ends_at_the_time_limit_of_the_role(name, load, provider, runtime):
    example = load(name)
    for role in roles_of(example):
        role.limits = replace(role.limits, seconds=0.2)
    provider.reset(fault_rate=1, random_faults=["hang"])
    run = example.team.run(example.SAMPLE, budget=BUDGET, runtime=runtime)
    assert_ended_properly(run, Cause.TIME, BUDGET, provider)


@every_example
def test_a_hang_ends_at_the_deadline_of_the_run(name, load, provider, runtime):
    example, budget = load(name), replace(BUDGET, seconds=0.5, partial=True)
    provider.reset(fault_rate=1, random_faults=["hang"])
    run = example.team.run(example.SAMPLE, budget=budget, runtime=runtime)
    assert_ended_properly(run, Cause.DEADLINE, budget, provider)


@every_example
def test_dropped_lines_end_at_the_budget(name, load, provider, runtime, quick_retries):
    example = load(name)
    worst = example.team.preview(example.SAMPLE, runtime=runtime).worst_request.usd
    budget = Budget(usd=worst * 2, partial=True)
    for role in roles_of(example):
        role.model = replace(role.model, retries=100, outage_wait=0)
    provider.reset(fault_rate=1, random_faults=["drop"])
    run = example.team.run(example.SAMPLE, budget=budget, runtime=runtime)
    assert_ended_properly(run, Cause.BUDGET, budget, provider)
    assert run.cost.unconfirmed == provider.bill().calls > 0
