"""What a transcript says of each kind of request, and what that takes to store."""

import json
import random
from dataclasses import replace

import openai
import pytest
from pydantic import BaseModel, SecretStr

from retinue import (
    ConfigError,
    FanOut,
    File,
    Limits,
    Model,
    Pipeline,
    Price,
    Quality,
    Role,
    Runtime,
    role,
    tool,
)
from retinue.coordinator.runtime import driver_of
from retinue.journal.transcript import forwarded, reading
from retinue.journal.transcript.stored import PARTS, PROBLEMS, REQUESTS
from retinue.journal.transcript.writer import RequestLog
from retinue.protocol.chat import Answer
from retinue.testing import ModelError, ScriptedModel, call_tool
from tests.memory.test_conversation import CHAT, LONG, assistant, drain, held_summary
from tests.support import media
from tests.support.batch_provider import model_at
from tests.transcript.test_as_it_was import HISTORY, as_received, as_told


def prose(seed, words=60):
    dice = random.Random(seed)
    return " ".join(f"w{dice.randrange(10**6)}" for _ in range(words))


def stored(runtime, run_id, *topics):
    async def read(store):
        space = f"run/{run_id}"
        names = topics or await store.topics(space)
        return [body for name in names for body in (await store.scan(space, name)).bodies]

    return "\n".join(driver_of(runtime).with_store(read))


def own_records(runtime, run):
    return stored(runtime, run.id, REQUESTS.name, PARTS.name, PROBLEMS.name)


@tool
def look_up(query: str) -> str:
    """Finds a page."""
    return prose("page", 600)


def test_no_text_is_stored_twice(runtime, model, provider):
    provider.reset(tool_rounds=2, keep_requests=True, string_tokens=30)
    limits = Limits(tool_result_bytes=2000)
    reader = Role("reader", model=model, instructions=prose("job"), tools=[look_up], limits=limits)
    items = [prose(n) for n in range(5)]
    run = FanOut(reader).run(items, history=HISTORY, runtime=runtime)
    assert sorted(map(as_told, run.transcript())) == sorted(
        map(as_received, provider.bill().requests)
    )
    own = own_records(runtime, run)
    assert own.count(prose("job")) == 1
    for text in (*items, prose("page"), "Two. Two.", "Noted.", "Three.", "the the"):
        assert text[:30] in str(run.transcript())
        assert text[:30] not in own


def test_a_request_takes_the_same_few_bytes_however_long_its_conversation(runtime, script):
    @tool
    def echo(text: str) -> str:
        """Repeats."""
        return text

    model = script(*(call_tool("echo", text=prose(n)) for n in range(30)), "Done")
    run = Role("agent", model=model, tools=[echo], limits=Limits(steps=40)).run(
        "Go", runtime=runtime
    )
    assert max(map(len, stored(runtime, run.id, REQUESTS.name).split("\n"))) < 200
    assert len(list(run.transcript())[-1].turns) == 61
    assert str(run.transcript()).count(prose(3)) == 2  # as an argument, and as a result


def test_reading_on_shows_the_stretch_that_was_sent(runtime, script):
    model = script(
        call_tool("look_up", query="x"), call_tool("read_more", ref="ref:2", start=900), "Ok"
    )
    agent = Role("agent", model=model, tools=[look_up], limits=Limits(tool_result_bytes=1000))
    run = agent.run("Go", runtime=runtime)
    last = list(run.transcript())[-1]
    assert [each.text for each in last.turns] == [each.text for each in model.prompts[-1].turns]
    assert last.turns[-1].text.startswith(prose("page", 600)[900:1900])
    assert prose("page", 600)[900:950] not in own_records(runtime, run)


def test_a_model_without_native_tools_is_shown_the_json_that_it_saw(runtime, provider):
    steps = [{"tool": "look_up", "arguments": {"query": "x"}}, {"answer": "Ok"}]
    provider.reset(
        keep_requests=True, replies=[{"content": json.dumps({"next": s})} for s in steps]
    )
    model = Model("small", base_url=provider.url, native_tools=False)
    run = Role("agent", model=model, tools=[look_up]).run("Go", runtime=runtime)
    assert list(map(as_told, run.transcript())) == list(map(as_received, provider.bill().requests))


def labeller(runtime):
    def answer(prompt):
        text = prompt.turns[0].text
        return "x" if "hard" in text or ("odd" in text and len(prompt.turns) == 1) else '{"n": 1}'

    class Count(BaseModel):
        n: int

    counter = Role("counter", model=ScriptedModel(answer), output=Count, limits=Limits(repairs=1))
    writer = Role("writer", model=ScriptedModel(lambda _: "Done"))
    team = Pipeline(FanOut(counter, width="full", on_error="keep"), writer)
    return team.run({"a": "easy", "b": "odd", 7: "hard"}, runtime=runtime)


def test_filters(runtime):
    run = labeller(runtime)

    def found(**filters):
        return [
            (*each.items, each.outcome, bool(each.task_failure))
            for each in run.transcript(**filters)
        ]

    assert found(role="writer") == [("answered", False)]
    assert found(item="b") == [("b", "rejected", False), ("b", "answered", False)]
    assert found(item=7) == found(item="7") == [(7, "rejected", True)] * 2
    assert sorted(found(failed=True), key=str) == [("b", "rejected", False), *found(item=7)]
    rejected, repaired = run.transcript(item="b")
    assert rejected.answer.text == "x" and rejected.reason in repaired.turns[-1].text
    assert str(run.transcript(item="a", failed=True)) == "No request matches."
    with pytest.raises(ConfigError, match="It has: counter, writer"):
        run.transcript(role="reader")
    with pytest.raises(ConfigError, match="no item 'z'"):
        str(run.transcript(item="z"))


def refusal(text):
    return ModelError(text, kind="rejected", maybe_billed=False)


@pytest.mark.parametrize("on_error", ["fail", "keep"])
def test_a_task_is_judged_by_how_it_ended_last(runtime, on_error):
    reader = Role("reader", model=ScriptedModel([refusal("down"), refusal("still down"), "fine"]))
    team = FanOut(reader, width="full", on_error=on_error)
    first = team.run({"B": "b"}, runtime=runtime)
    second, third = (
        team.resume(first.id, retry_failed=on_error == "keep", runtime=runtime) for _ in range(2)
    )

    def endings(run):
        return [each.task_failure.rpartition(": ")[2] for each in run.transcript(failed=True)]

    assert (endings(first), endings(second)) == (["down"], ["still down"] * 2)
    assert (third.output, endings(third)) == ({"B": "fine"}, ["", ""])
    assert "In the end" in second.to_html()
    assert "In the end" not in str(third.transcript()) + third.to_html()


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_task_that_a_retry_gave_new_input_is_judged_by_that(runtime, is_mended):
    reader = Role("reader", model=ScriptedModel([refusal("down"), "read"]))
    answers = [refusal("no"), "written" if is_mended else refusal("no")]
    team = Pipeline(FanOut(reader, on_error="keep"), Role("writer", model=ScriptedModel(answers)))
    run = team.resume(team.run(["a"], runtime=runtime).id, retry_failed=True, runtime=runtime)
    written = list(run.transcript(role="writer"))
    assert len({each.step for each in written}) == 2
    assert [bool(each.task_failure) for each in written] == [not is_mended] * 2


def test_a_pack_belongs_to_each_of_its_items(runtime, model, provider):
    provider.reset(keep_requests=True)
    items = [prose(n) for n in range(6)]
    run = FanOut(Role("reader", model=model), width=2).run(items, runtime=runtime)
    (pack,) = run.transcript(item=4)
    assert (pack.kind, len(pack.items), 4 in pack.items) == ("pack", 3, True)
    assert as_told(pack) in map(as_received, provider.bill().requests)
    assert items[4][:30] not in own_records(runtime, run)


def test_a_pack_says_how_many_answers_it_lacked(runtime, script):
    model = script('{"answers": [{"item": 1, "answer": "A"}, {"item": 2, "answer": ""}]}', "B")
    run = FanOut(Role("reader", model=model), width=1).run(["a", "b"], runtime=runtime)
    pack, alone = run.transcript(item=1)
    assert (pack.reason, alone.items) == ("It had no valid answer for 1 of its 2 items.", (1,))


def test_drafts_of_a_quality_check(runtime, model, provider):
    provider.reset(keep_requests=True)
    cheap = Model("cheap", base_url=provider.url, price=Price(0.01, 0.02))
    quality = Quality(0.7, confidence=0.8, cheaper=[cheap])
    team = FanOut(Role("reader", model=model, output=bool), quality=quality, max_pack=1)
    run = team.run([prose(n) for n in range(60)], runtime=runtime)
    requests = list(run.transcript())
    assert sorted(map(as_told, requests)) == sorted(map(as_received, provider.bill().requests))
    drafts = [each for each in requests if each.model == "cheap"]
    assert {(each.kind, each.is_fallback, len(each.items)) for each in drafts} == {
        ("draft", False, 1)
    }


def test_failed_attempts_and_the_fallback(runtime, provider, quick_retries):
    provider.reset(faults=[500, "drop"])
    backup = Model("backup", base_url=provider.url)
    model = Model("main", base_url=provider.url, retries=1, fallback=backup)
    refused, lost, answered = Role("reader", model=model).run("Hi", runtime=runtime).transcript()
    assert "500" in refused.reason and (refused.outcome, refused.usage.tokens) == ("failed", 0)
    assert (lost.outcome, lost.is_unconfirmed, lost.turns[0].text) == ("failed", True, "Hi")
    assert (answered.model, answered.is_fallback, answered.outcome) == ("backup", True, "answered")


def test_reused_answers_are_marked(runtime, model):
    team = Pipeline(FanOut(Role("reader", model=model), width="full"), Role("writer", model=model))
    first = team.run(["a", "b"], runtime=runtime)
    again = team.run(["a", "b"], runtime=runtime, reuse=True)
    *items, writer = again.transcript()
    assert [(each.items, each.outcome, each.turns[0].text) for each in items] == [
        ((0,), "reused", "a"),
        ((1,), "reused", "b"),
    ]
    (paid,) = first.transcript(role="writer")
    assert (writer.outcome, writer.usd) == ("reused", 0)
    assert (writer.turns, writer.answer) == (paid.turns, paid.answer)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_batches(runtime, batches, api):
    run = FanOut(Role("reader", model=model_at(batches.url, api)), width="full").run(
        ["a", "b"], runtime=runtime
    )
    requests = sorted(run.transcript(), key=lambda each: each.items)
    assert [(e.is_batched, e.turns[0].text, e.answer.text) for e in requests] == [
        (True, item, output) for item, output in zip("ab", run.output, strict=True)
    ]
    assert sum(each.usd for each in requests) == run.cost.usd


def test_a_file_is_named_and_never_spelled_out(runtime, script):
    data = media.image()
    run = Role("viewer", model=script("Red")).run(
        ["Colour?", File(data, media_type="image/png")], runtime=runtime
    )
    (request,) = run.transcript()
    assert [each[1:] for each in request.turns[0].files] == [("image/png", len(data))]
    assert "iVBOR" not in str(run.transcript()) + repr(request) + own_records(runtime, run)


def test_each_wire_format_of_a_gateway_reads_the_same():
    picture, url = "QUJDRA==", "data:image/png;base64,QUJDRA=="
    call = {"name": "find", "arguments": '{"q":1}'}
    completions = [
        {"role": "developer", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Hi"},
                {"type": "image_url", "image_url": {"url": url}},
            ],
        },
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "Found"},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": picture}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Hi"}, {"type": "image", "source": source}],
        },
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "find", "input": {"q": 1}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Found"}],
        },
    ]
    responses = [
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Hi"},
                {"type": "input_image", "image_url": url},
            ],
        },
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "Found"},
    ]
    first = forwarded.request_fields({"messages": completions})
    assert first == forwarded.request_fields({"system": "Be brief.", "messages": messages})
    assert first == forwarded.request_fields({"instructions": "Be brief.", "input": responses})
    assert first["instructions"] == "Be brief." and first["turns"][0].files == (
        ("", "image/png", 4),
    )
    said = json.dumps({"content": [{"type": "text", "text": "Yes"}], "stop_reason": "end_turn"})
    assert forwarded.answer_in("/messages", said, 99, is_stream=False)[0].text == "Yes"


@pytest.mark.parametrize("stream", [False, True])
def test_a_gateways_answer(runtime, model, provider, stream):
    @role(uses=[model])
    async def agent(task, ctx):
        async with (
            ctx.gateway(model) as g,
            openai.AsyncOpenAI(base_url=g.url, api_key=g.key) as client,
        ):
            turns = [{"role": "user", "content": task}]
            got = await client.chat.completions.create(
                model="stand-in", messages=turns, stream=stream
            )
            return len([chunk async for chunk in got]) if stream else 1

    provider.reset(replies=[{"content": "It is noon."}])
    (request,) = agent.run("Time?", runtime=runtime).transcript()
    assert (request.kind, request.turns[0].text, request.answer.text) == (
        "gateway",
        "Time?",
        "It is noon.",
    )


def test_secrets_stay_out(runtime, script, monkeypatch):
    class Login(BaseModel):
        password: SecretStr
        n: int

    monkeypatch.setenv("SOME_API_KEY", "sk-very-secret")
    model = script('{"password": "hunter22", "n": "x"}', '{"password": "hunter22", "n": 1}')
    run = Role("clerk", model=model, output=Login).run("Use sk-very-secret", runtime=runtime)
    shown = str(run.transcript()) + repr(list(run.transcript()))
    assert "hunter22" not in shown + run.to_html() and "sk-very" not in shown
    assert "Use [secret]" in shown and "may hold a secret" in shown


def test_memorys_summary_is_shown_and_forgetting_leaves_nothing(store_location):
    release, summary = held_summary()
    helper = assistant(summary=summary, conversation=True, tokens=400)
    with Runtime(None, store_location) as runtime:
        release.set()
        runs = [helper.run(LONG, runtime=runtime, **CHAT) for _ in range(2)]
        drain(runtime)
        asked, summed = runs[1].transcript()
        sent = [each.turns[0].text for each in helper.model.prompts[-2:]]
        assert [asked.turns[0].text, summed.turns[0].text] == sent
        assert summed.kind == "summary" and summed.answer.text
        release.clear()
        count = len(helper.model.prompts)
        runs += [helper.run(LONG, runtime=runtime, **CHAT)]
        runtime.forget("ada")
        release.set()  # a summary that arrives now must not bring its run back
        drain(runtime)
        assert len(helper.model.prompts) == count + 2
        assert not any(own_records(runtime, run) for run in runs)


def test_a_request_that_died_with_its_process_shows_its_task(runtime, model, provider, monkeypatch):
    provider.reset(faults=["drop"])
    with monkeypatch.context() as patch:  # such a request leaves only its forfeited reservation
        patch.setattr(RequestLog, "sent", lambda *_: None)
        run = Role("reader", model=replace(model, retries=0)).run("Hi", runtime=runtime)
    (lost,) = run.transcript(failed=True)
    assert (lost.outcome, lost.turns[0].text, lost.usd) == ("failed", "Hi", run.cost.usd)
    assert lost.instructions is None and "only its task is shown" in lost.notes[0]


def test_it_is_read_a_page_at_a_time(store_location, monkeypatch):
    monkeypatch.setattr(reading, "RECORDS_A_PAGE", 7)
    rebuilt, fields = [], reading.Rebuilder.fields
    monkeypatch.setattr(reading.Rebuilder, "fields", lambda *a: rebuilt.append(1) or fields(*a))
    team = FanOut(Role("reader", model=ScriptedModel(lambda _: "Yes")), width="full")
    with Runtime(None, store_location) as runtime:
        run = team.run(list(range(50)), runtime=runtime)
    next(iter(run.transcript()))
    assert len(rebuilt) < 20
    assert sorted(each.items for each in run.transcript()) == [(n,) for n in range(50)]


@pytest.mark.parametrize("finish", ["length", "context"])
def test_an_answer_that_was_cut_off_and_asked_for_again_is_among_the_failed(runtime, finish):
    answers = iter([Answer("Half of i", finish=finish), Answer("All of it")])
    run = Role("writer", model=ScriptedModel(lambda _: next(answers))).run("Hi", runtime=runtime)
    (request,) = run.transcript(failed=True)
    assert (request.outcome, request.answer.text) == ("rejected", "Half of i")
    assert "It was cut off" in run.to_html()
