import asyncio

import pytest
from pydantic import BaseModel

from retinue import (
    Budget,
    ConfigError,
    Expect,
    Failed,
    FanOut,
    Model,
    Peers,
    Pipeline,
    Role,
    RunIncomplete,
    Runtime,
    Supervisor,
    role,
)
from tests.teams.helpers import asked, plan, run, scripted, send, subtask, task_in


class Word(BaseModel):
    text: str


@role
def shout(word: Word) -> str:
    return word.text.upper()


def test_each_stage_gets_the_typed_output_of_the_one_before(any_runtime):
    first = scripted("first", [{"text": "hello"}], output=Word)
    last = scripted("last", lambda prompt: f"<{asked(prompt)}>")
    result = Pipeline(first, shout, last).run("go", runtime=any_runtime)
    assert result.output == "<HELLO>"
    assert result.partial == {
        "first": [Word(text="hello")],
        "shout": ["HELLO"],
        "last": ["<HELLO>"],
    }


def test_a_failed_stage_ends_the_run_and_keeps_what_came_before():
    @role
    def broken(task):
        raise KeyError("price")

    never = scripted("never", [])
    result = run(Pipeline(scripted("first", ["draft"]), broken, never), "go")
    assert (result.status, result.reason) == ("failed", "broken failed: KeyError: 'price'")
    assert result.partial == {"first": ["draft"]}
    assert never.model.prompts == []
    with pytest.raises(RunIncomplete, match="KeyError"):
        _ = result.output


def test_one_role_may_stand_in_several_places():
    twice = scripted("twice", lambda prompt: asked(prompt) + "!")
    result = run(Pipeline(twice, Pipeline(twice, twice)), "go")
    assert result.output == "go!!!"
    assert result.cost_by_role["twice"].calls == 3


def test_all_four_topologies_nest(any_runtime):
    @role
    def words(text: str) -> list[str]:
        return text.split()

    first = scripted(
        "first", lambda p: {"answer": "fine"} if "fine" in asked(p) else send(second="?")
    )
    pair = Peers(first, scripted("second", lambda p: send(first="fine")), name="pair")
    lead = scripted(
        "lead",
        lambda p: (
            {"answer": task_in(p).upper()} if "fine" in asked(p) else plan(subtask(1, "pair"))
        ),
    )
    team = Pipeline(words, FanOut(Supervisor(lead, [pair])))
    assert team.run("a b c", runtime=any_runtime).output == ["A", "B", "C"]


def test_a_later_fan_out_starts_on_an_item_while_others_are_still_in_the_first():
    overtaken = asyncio.Event()

    @role
    async def early(item):
        if item == "slow":
            await overtaken.wait()
        return item

    @role
    async def late(item):
        overtaken.set()
        return item.upper()

    result = run(Pipeline(FanOut(early), FanOut(late)), ["slow", "quick"])
    assert result.output == ["SLOW", "QUICK"]
    assert [(v.team, v.width) for v in result.fan_outs] == [("each early", 2), ("each late", 2)]


def test_a_fan_out_that_reads_an_earlier_one_waits_for_all_of_it():
    @role
    async def score(seconds):
        await asyncio.sleep(seconds)
        return seconds

    @role(reads=["score"])
    async def rivals(item, ctx):
        return len(await ctx.board.refs("score"))

    assert run(Pipeline(FanOut(score), FanOut(rivals)), [0.2, 0, 0]).output == [3, 3, 3]


@pytest.mark.parametrize(("second_model", "seconds"), [("other", 11), ("first", 20)])
def test_the_preview_counts_overlap_unless_the_stages_queue_at_one_model(second_model, seconds):
    def stage(name, model):
        served = Model(model, base_url="http://127.0.0.1:1/v1", max_concurrency=2)
        return FanOut(Role(name, model=served, expect=Expect(calls=1, seconds=1)), width="full")

    team = Pipeline(stage("a", "first"), stage("b", second_model))
    preview = team.preview(list(range(20)), budget=Budget(seconds=14))
    assert preview.seconds.low == pytest.approx(seconds)
    assert (preview.refusal is None) == (seconds < 14)


def test_an_overlapped_stage_resumes_on_the_items_that_reached_it():
    outage = [True]

    @role
    def invert(number):
        return 1 / number

    @role
    def double(number):
        if number == 1 and outage:
            raise OSError(outage.pop())
        return 2 * number

    team = Pipeline(FanOut(invert, on_error="keep"), FanOut(double))
    with Runtime(ray=None, store=":memory:") as runtime:
        first = team.run([1, 0, 2], runtime=runtime)
        assert first.status == "failed"
        one, failed, half = team.resume(first.id, runtime=runtime).output
    assert (one, type(failed), half) == (2, Failed, 1)


@pytest.mark.parametrize(("output", "kind"), [(str, "str"), (Word, "Word")])
def test_a_role_that_gives_no_items_to_a_fan_out_is_refused_before_it_is_paid(output, kind):
    first = scripted("first", [], output=output)
    for stage in (first, Pipeline(shout, first), Supervisor(first, [shout])):
        with pytest.raises(ConfigError, match=rf"first gives one {kind}\..* list\[{kind}\]"):
            run(Pipeline(stage, Pipeline(FanOut(shout))), "go")
    assert first.model.prompts == []


@pytest.mark.parametrize("width", ["full", "auto"])
def test_an_item_kept_as_failed_passes_through_a_later_fan_out(width):
    @role
    def invert(number):
        return 1 / number

    echo = scripted("echo", asked)
    team = Pipeline(FanOut(invert, on_error="keep"), FanOut(echo, width=width))
    failed = Failed("invert failed: ZeroDivisionError: division by zero")
    assert run(team, {"a": 2, "b": 0}).output == {"a": "0.5", "b": failed}
    assert len(echo.model.prompts) == 1


@pytest.mark.parametrize("task", [[], {}, ()])
def test_an_empty_task_costs_nothing_whatever_the_topology(task):
    first = scripted("first", [])
    for team in (first, FanOut(first), Supervisor(first, [shout]), Peers(first, shout)):
        with pytest.raises(ConfigError, match="task is empty"):
            run(Pipeline(team, shout), task)
    assert first.model.prompts == []


def test_mistakes_in_the_definition_are_named():
    with pytest.raises(ConfigError, match="at least one stage"):
        Pipeline()
    with pytest.raises(ConfigError, match="Decorate the function with @role"):
        Pipeline(len)
    with pytest.raises(ConfigError, match="Two different roles are named 'same'"):
        run(Pipeline(scripted("same", []), scripted("same", [])), "go")
    team = shout
    with pytest.raises(ConfigError, match="nested more than 24"):
        for _ in range(30):
            team = Pipeline(team)
