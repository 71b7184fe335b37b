"""Long lists, with pages so small that a few dozen items fill several."""

import asyncio
import gc
import sqlite3
import threading
from contextlib import closing
from datetime import date

import pytest

from retinue import (
    Budget,
    ConfigError,
    Failed,
    FanOut,
    Model,
    Pipeline,
    Price,
    Role,
    Runtime,
    StoreError,
    events,
    role,
)
from retinue.blackboard import board, pages, values
from retinue.coordinator.runtime import driver_of
from retinue.coordinator.workers import worker
from retinue.journal import reader
from retinue.journal.answer_index import AnswerIndex
from retinue.protocol.messages import Message
from retinue.store import journal
from retinue.testing import ScriptedModel


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_ITEMS", 4)
    monkeypatch.setattr(pages, "WHOLE_PAGES", 2)
    monkeypatch.setattr(pages, "CACHED_BYTES", 1)
    monkeypatch.setattr(journal, "RECORDS_A_PAGE", 7)
    monkeypatch.setattr(reader, "RECORDS_A_PAGE", 7)
    monkeypatch.setattr(reader, "MAX_BYTES", 0)


@pytest.fixture
def runtime(tmp_path):
    with Runtime(ray=None, store=str(tmp_path)) as runtime:
        yield runtime


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.delattr(pages.Parts, "whole")


@role
def double(n):
    return 2 * n


@role
def invert(n):
    return 1 / n


def is_paged(run, namespace):
    return all(each.paged for each in run.board.writes if each.namespace == namespace)


@pytest.mark.usefixtures("never_whole")
def test_a_generator_goes_through_two_fan_outs_in_pages(runtime):
    team = Pipeline(FanOut(double), FanOut(invert, on_error="keep"))
    *seen, run = team.stream((n % 20 for n in range(45)), runtime=runtime)
    assert is_paged(run, "task")
    assert is_paged(run, "team:each invert")
    for each in (run, runtime.load(run.id)):
        assert [o for o in each.output if not isinstance(o, Failed)] == [
            1 / (2 * (n % 20)) for n in range(45) if n % 20
        ]
        assert [failure.key for failure in each.failures] == [0, 20, 40]
        assert each.rows()[44] == {"key": 44, "item": 4, "output": 8, "error": None}
    done = [e for e in seen if isinstance(e, events.ItemDone) and e.team == "each double"]
    assert {e.key: e.output for e in done} == {n: 2 * (n % 20) for n in range(45)}
    assert "3 of 45 items" in run.warnings[0]
    assert "each invert" in run.to_html()


def test_a_dict_keeps_its_keys_and_types_across_pages(runtime):
    task = {f"k{n}": n for n in range(10)} | {date(2026, 1, n): (n,) for n in range(1, 12)}
    team = Pipeline(FanOut(double), role(lambda whole: whole, name="after"))
    run = team.run(task, runtime=runtime)
    assert is_paged(run, "task")
    assert list(run.output.items()) == [(key, 2 * item) for key, item in task.items()]
    assert [row["key"] for row in run.rows()] == list(task)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ([*range(40), float("inf")], "JSON has no such number"),
        ([*range(40), "\ud800"], "surrogate"),
        ({1: 0} | {f"k{n}": 0 for n in range(40)} | {"1": 0}, "two keys read alike"),
    ],
)
def test_a_bad_last_item_is_found_before_the_run(task, message, runtime):
    with pytest.raises(ConfigError, match=message):
        FanOut(double).run(task, runtime=runtime)
    assert runtime.runs() == []


def test_an_item_that_a_nested_fan_out_cannot_take_is_found_by_the_preview(runtime):
    task = [[n] for n in range(2000)]
    task[1001] = "a"
    with pytest.raises(ConfigError, match="needs a list or a dict"):
        FanOut(FanOut(double)).preview(task, runtime=runtime)


@pytest.mark.parametrize("task", [[*range(30)], {str(n): (date(2026, 1, 1), n) for n in range(30)}])
def test_a_run_stored_whole_is_the_same_task_in_pages(task, runtime, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pages, "WHOLE_PAGES", 1000)
        first = FanOut(double).run(task, run_id="same", runtime=runtime)
    assert not is_paged(first, "task")
    assert FanOut(double).run(task, run_id="same", runtime=runtime).output == first.output


@pytest.mark.parametrize("nested", [False, True])
def test_the_preview_of_pages_matches_that_of_the_whole(nested, runtime, monkeypatch):
    team = FanOut(Role("reader", model="openai:gpt-4o-mini", instructions="Read it."), width="full")
    task = ["word " * (9000 if n == 701 else 10 + n % 50) for n in range(1500)]
    if nested:
        team, task = FanOut(team), [[text] * (1 + n % 3) for n, text in enumerate(task)]
    paged = team.preview(task, runtime=runtime)
    monkeypatch.setattr(pages, "WHOLE_PAGES", 10_000)
    whole = team.preview(task, runtime=runtime)
    assert float(paged.usd.expected) == pytest.approx(float(whole.usd.expected), rel=0.02)
    assert paged.usd.ceiling >= whole.usd.ceiling


@pytest.mark.usefixtures("never_whole")
def test_a_stopped_run_has_rows_and_redoes_only_its_failures(runtime):
    broken, asked = {7, 33}, []

    def answer(prompt):
        asked.append(n := int(prompt.turns[-1].text))
        if n in broken:
            raise ValueError("broken")
        return f"<{n}>"

    echo = Role("echo", model=ScriptedModel(answer), instructions="Echo.")
    task = [str(n) for n in range(40)]
    stopped = FanOut(echo).run(task, runtime=runtime)
    assert "2 of 40 items did not finish. Item 7:" in stopped.reason
    outputs = [row["output"] for row in stopped.rows()]
    assert outputs == [None if n in broken else f"<{n}>" for n in range(40)]
    team = FanOut(echo, on_error="keep")
    assert len(team.resume(stopped.id, runtime=runtime).failures) == 2
    broken.clear()
    asked.clear()
    run = team.resume(stopped.id, retry_failed=True, runtime=runtime)
    assert (run.output, sorted(asked)) == ([f"<{n}>" for n in range(40)], [7, 33])


@pytest.mark.usefixtures("never_whole")
def test_equal_items_on_different_pages_are_each_reused(provider, runtime):
    model = Model("stand-in", base_url=provider.url, price=Price(input=1, output=1))
    team = FanOut(Role("reader", model=model, instructions="Read."), width="full")
    task = [f"item {n % 6}" for n in range(40)]
    first = team.run(task, budget=Budget(usd=5), runtime=runtime)
    assert first.cost.calls == 40
    task += ["new"]
    assert team.preview(task, reuse=True, runtime=runtime).reused == {"reader": 40}
    again = team.run(task, reuse=True, runtime=runtime)
    assert (again.cost.calls, again.reused) == (1, first.cost)
    assert again.output[:40] == first.output


def test_a_page_is_read_once_for_all_its_items(runtime, monkeypatch):
    monkeypatch.setattr(pages, "CACHED_BYTES", 2**20)
    read, reads = board.Board._page, []

    def spy(self, ref, outline, number):
        reads.append((self, number))
        return read(self, ref, outline, number)

    monkeypatch.setattr(board.Board, "_page", spy)
    FanOut(double).run(range(40), runtime=runtime)
    assert [number for reader, number in reads if reader is not reads[0][0]] == [*range(10)]


def test_a_few_items_may_together_be_larger_than_one_value(runtime, monkeypatch):
    monkeypatch.setattr(values, "MAX_BYTES", 100_000)
    monkeypatch.setattr(pages, "WHOLE_BYTES", 25_000)
    monkeypatch.setattr(pages, "WHOLE_PAGES", 32)
    task = ["x" * (40_000 + n) for n in range(4)]
    run = FanOut(role(lambda text: len(text), name="length")).run(task, runtime=runtime)
    assert run.output == [40_000, 40_001, 40_002, 40_003]


@pytest.mark.parametrize("error", [StoreError, ConfigError])
def test_a_task_that_was_only_partly_stored_is_removed(error, runtime, tmp_path, monkeypatch):
    put_pages, has_put = board.Board.put_pages, threading.Event()

    async def cut_short(self, value):
        await put_pages(self, value)
        has_put.set()
        if error is StoreError:
            raise StoreError("The disk is full.")
        await asyncio.Event().wait()

    monkeypatch.setattr(board.Board, "put_pages", cut_short)
    handle = driver_of(runtime).start(FanOut(double), range(40))
    assert has_put.wait(60)
    if error is ConfigError:
        handle.cancel()
    with pytest.raises(error, match=r"disk is full|cancelled before it started"):
        handle.future.result()
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as db:
        assert db.execute("SELECT space, id FROM records").fetchall() == []


def test_a_worker_holds_no_message_for_each_item(runtime, monkeypatch):
    gather, held = board.Board.gather, []

    def count(self, *arguments):
        gc.collect()
        held.append(sum(type(e) is Message and e.sender == "triple" for e in gc.get_objects()))
        return gather(self, *arguments)

    monkeypatch.setattr(board.Board, "gather", count)
    FanOut(role(lambda n: 3 * n, name="triple")).run(range(200), runtime=runtime)
    assert held[0] < 20


def test_a_duplicate_gets_the_first_reply(runtime, monkeypatch):
    take, reply, taken, replies = worker._WorkerRun.take, worker._WorkerRun._reply, [], []

    def remember(self, *arguments):
        taken.append(arguments)
        take(self, *arguments)

    def reply_and_repeat(self, step, message, summary):
        replies.append(message)
        reply(self, step, message, summary)
        if len(replies) == 1:
            take(self, *taken[0])

    monkeypatch.setattr(worker._WorkerRun, "take", remember)
    monkeypatch.setattr(worker._WorkerRun, "_reply", reply_and_repeat)
    assert double.run(4, runtime=runtime).output == 8
    assert replies == [replies[0]] * 2


@pytest.mark.parametrize("votes", [1, 5, 20])
def test_answers_that_were_indexed_twice_are_reused_once(votes, provider, runtime, monkeypatch):
    model = Model("stand-in", base_url=provider.url, price=Price(input=1, output=1))
    team = FanOut(Role("voter", model=model, instructions="Vote."), width="full")
    add = AnswerIndex.add

    async def add_and_fail(self, journal):
        await add(self, journal)
        raise StoreError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(AnswerIndex, "add", add_and_fail)
        first = team.run(["Yes or no?"] * votes, runtime=runtime)
    assert first.status == "failed"
    assert team.resume(first.id, runtime=runtime).cost.calls == votes
    again = team.run(["Yes or no?"] * 2 * votes, reuse=True, runtime=runtime)
    assert (again.reused.calls, again.cost.calls) == (votes, votes)
