"""Content is stored once, and messages stay small whatever they refer to."""

import asyncio

import pytest

from retinue import FanOut, Peers, Pipeline, Role, Runtime, Supervisor, role
from retinue.store import open_store

MEGABYTE = "0123456789abcdef" * 2**16


def largest_message(run):
    return max(len(message.model_dump_json().encode()) for message in run.messages)


def stored_bytes(location, run):
    async def count():
        store, space = await open_store(location), f"run/{run.id}"
        pages = [await store.scan(space, topic) for topic in await store.topics(space)]
        await store.aclose()
        return sum(len(body.encode()) for page in pages for body in page.bodies)

    return asyncio.run(count())


@pytest.mark.parametrize("letter", ["a", "𠀀"], ids=["ascii", "four-byte"])
def test_a_megabyte_through_five_stages_is_stored_once(store_location, letter):
    stages = [role(lambda text: text, name=letter * 63 + str(n)) for n in range(5)]
    with Runtime(ray=None, store=store_location) as runtime:
        run = Pipeline(*stages, name=letter * 64).run(MEGABYTE, runtime=runtime)
    assert run.output == MEGABYTE
    assert len(run.messages) == 10 and largest_message(run) <= 2048
    assert 2**20 < stored_bytes(store_location, run) < 1.05 * 2**20


def test_a_fan_out_refers_to_its_items_without_copying_them(store_location):
    items = [f"{n}{MEGABYTE[: 2**17]}" for n in range(8)]
    with Runtime(ray=None, store=store_location) as runtime:
        run = FanOut(role(lambda text: len(text), name="size")).run(items, runtime=runtime)
    assert run.output == [2**17 + 1] * 8
    assert stored_bytes(store_location, run) < 1.05 * 2**20


@pytest.mark.parametrize("filler", ["x", '"', "\\", "\x1b", "𠀀"])
@pytest.mark.parametrize("depth", [1, 20])
def test_the_worst_failure_fits_in_a_message(runtime, filler, depth):
    @role(name="𠀀" * 64)
    def team(item):
        raise ValueError(filler * 100_000)

    task = "item"
    for _ in range(depth):
        team, task = FanOut(team, name="𠀁" * 64), {"key" * 1000: task}
    run = team.run(task, runtime=runtime)
    assert [message.type for message in run.messages] == ["task", "failure"]
    assert largest_message(run) <= 2048


@pytest.mark.parametrize("filler", ["x", '"'])
def test_a_failure_with_the_longest_step_id_fits_too(runtime, filler):
    def calling(inner, letter):
        async def outer(task, ctx):
            return await ctx.run(inner, task)

        return role(outer, name=letter * 64, uses=[inner])

    @role(name="𠀀" * 64)
    def team(task):
        raise ValueError(filler * 100_000)

    for letter in "𠀁𠀂𠀃𠀄𠀅𠀆":
        team = calling(team, letter)
    run = team.run("go", runtime=runtime)
    assert max(len(message.id) for message in run.messages if message.type == "task") > 60
    assert largest_message(run) <= 2048


def test_packs_plans_and_peers_send_small_messages(provider, model, runtime):
    provider.reset(string_tokens=700, array_items=8)
    lead, worker = (Role(letter * 64, model=model) for letter in "𠀀𠀁")
    teams = [FanOut(worker, width=1), Supervisor(lead, [worker]), Peers(lead, worker)]
    for team in teams:
        run = team.run(["item " * 1000] * 4, runtime=runtime)
        assert run.cost.calls and largest_message(run) <= 2048


def test_a_finished_board_is_a_mapping_for_references_too():
    team = role(lambda task: ["small", "x" * 2000], name="writer")
    with Runtime(ray=None, store=":memory:") as runtime:
        run = team.run(["a", "b"], runtime=runtime)
        task, result = (message.context_ref for message in run.messages)
        missing = task.model_copy(update={"version": 2})
        assert task in run.board and "task" in run.board
        assert missing not in run.board and None not in run.board
        assert run.board.get(missing, "none") == "none"
        assert (run.board[task.part(1)], run.board[result.part(0)]) == ("b", "small")
