"""How answers are read, whole and streamed."""

import asyncio
import json
import random

import pytest

from retinue.protocol.chat import Answer, ToolCall, Usage
from retinue.protocol.errors import ModelError
from tests.models.support import (
    HELLO,
    STREAM_HEAD,
    chunk,
    completion,
    function_call,
    message,
    output_text,
    response,
    sse,
)

TEXT = {"type": "text", "text": "Hi"}
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "get_weather", "input": {}}
COUNTS = {"prompt_tokens": 1200, "completion_tokens": 20}
CACHED = COUNTS | {"prompt_tokens_details": {"cached_tokens": 1000}}


@pytest.fixture
def ask(client, server):
    return lambda name="small", **options: client.send(
        server.model(name), HELLO, key=None, **options
    )


def cut(reason):
    return {"status": "incomplete", "incomplete_details": {"reason": reason}}


@pytest.mark.parametrize(
    ("name", "body", "finish"),
    [
        ("small", completion(finish="length", tool_calls=[function_call()]), "length"),
        ("small", completion(finish="content_filter"), "refusal"),
        ("small", completion(None, refusal="Hi"), "refusal"),
        ("small", completion([{"type": "thinking"}, TEXT]), "stop"),
        ("anthropic:x", message(TEXT, TOOL_USE, stop_reason="max_tokens"), "length"),
        ("anthropic:x", message(TEXT, stop_reason="refusal"), "refusal"),
        ("anthropic:x", message(TEXT, stop_reason="model_context_window_exceeded"), "context"),
        ("openai:x", response(output_text("Hi"), **cut("max_output_tokens")), "length"),
        ("openai:x", response(output_text("Hi"), **cut("content_filter")), "refusal"),
        (
            "openai:x",
            response(output_text("", content=[{"type": "refusal", "refusal": "Hi"}])),
            "refusal",
        ),
    ],
)
async def test_each_ending_is_told_apart_and_runs_no_tool(ask, server, name, body, finish):
    server.reply(body)
    assert await ask(name) == Answer("Hi", (), finish, Usage(9, 2))


async def test_an_answer_that_broke_its_schema_is_paid_for_and_discarded(ask, server):
    server.reply(message(TEXT, TOOL_USE, stop_reason="schema_enforcement_failed"))
    assert await ask("anthropic:x") == Answer(usage=Usage(9, 2))


async def test_commentary_is_not_part_of_the_answer(ask, server):
    server.reply(response(output_text("Hm.", phase="commentary"), output_text("{}")))
    assert (await ask("openai:x")).text == "{}"


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (CACHED, Usage(1200, 20, 1000)),
        (COUNTS | {"prompt_cache_hit_tokens": 1000}, Usage(1200, 20, 1000)),
        (COUNTS | {"prompt_tokens_details": {"cache_write_tokens": 7}}, Usage(1200, 20, 0, 7)),
        (COUNTS | {"prompt_tokens_details": None, "total_tokens": None}, Usage(1200, 20)),
        (COUNTS | {"total_tokens": 1320}, Usage(1200, 120)),
        (COUNTS | {"completion_tokens_details": {"reasoning_tokens": 100}}, Usage(1200, 120)),
        (COUNTS | {"completion_tokens_details": {"reasoning_tokens": 15}}, Usage(1200, 20)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        (COUNTS | {"completion_tokens": 0}, None),
        (COUNTS | {"completion_tokens": -1}, None),
        (COUNTS | {"prompt_tokens": "1200"}, None),
        (COUNTS | {"prompt_tokens": 10**30}, None),
        (CACHED | {"prompt_tokens": 999}, None),
        ({"total_tokens": 5}, None),
        ("plenty", None),
    ],
)
async def test_usage(ask, server, usage, expected):
    server.reply(completion(usage=usage))
    assert (await ask()).usage == expected


async def test_totals_repeated_in_a_stream_are_billed_once(ask, server):
    server.stream(chunk(content="H", usage=CACHED), chunk("stop", content="i", usage=CACHED))
    assert await ask(on_text=[].append) == Answer("Hi", usage=Usage(1200, 20, 1000))


async def test_a_total_from_the_middle_of_a_stream_is_not_trusted(ask, server):
    server.stream(chunk(content="H", usage=COUNTS), chunk(content="i"), chunk("stop"))
    assert (await ask(on_text=[].append)).usage is None


async def test_streamed_calls_and_reasoning_are_put_together(ask, server):
    def detail(**more):
        return {"type": "reasoning.text", "index": 0, **more}

    server.stream(
        chunk(reasoning_details=[detail(text="Le")]),
        chunk(reasoning_details=[detail(text="t me"), detail(signature="S")]),
        chunk(tool_calls=[function_call("a", "", index=0), function_call("b", "{", index=1)]),
        chunk(tool_calls=[{"index": 1, "function": {"arguments": '"x": 1}'}}]),
        chunk("tool_calls", tool_calls=[function_call("c", "{}", index=1)]),
    )
    answer = await ask(on_text=[].append)
    calls = [(call.id, call.arguments) for call in answer.tool_calls]
    assert calls == [("a", "{}"), ("b", '{"x": 1}'), ("c", "{}")]
    assert answer.opaque["data"] == {"reasoning_details": [detail(text="Let me", signature="S")]}


async def test_calls_get_distinct_ids(ask, server):
    server.reply(completion(tool_calls=[function_call(id) for id in ("", None, "a", "a")]))
    assert len({call.id for call in (await ask()).tool_calls if call.id}) == 4


async def test_an_anthropic_stream_equals_the_whole_message(ask, server):
    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    cache = {"cache_read_input_tokens": 1000, "cache_creation_input_tokens": 50}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "S"}
    call = TOOL_USE | {"input": {"city": "Oslo"}}
    server.reply(message(thought, TEXT, call, stop_reason="tool_use", output_tokens=30, **cache))
    server.stream(
        {"type": "message_start", "message": message(**cache)},
        {"type": "ping"},
        *block(0, {"type": "thinking", "thinking": ""}, {"thinking": "Hm"}, {"signature": "S"}),
        *block(1, {"type": "text", "text": ""}, {"text": "H"}, {"text": "i"}),
        *block(2, TOOL_USE, {"partial_json": '{"city": '}, {"partial_json": '"Oslo"}'}),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"output_tokens": 30, "input_tokens": None, "cache_read_input_tokens": 1000},
        },
        {"type": "message_stop"},
    )
    pieces, whole = [], await ask("anthropic:x")
    assert await ask("anthropic:x", on_text=pieces.append) == whole
    assert pieces == ["H", "i"]
    assert whole.usage == Usage(1059, 30, 1000, 50)
    assert whole.tool_calls == (ToolCall("c1", "get_weather", '{"city": "Oslo"}'),)


async def test_text_arrives_before_the_stream_ends(ask, server):
    heard = asyncio.Event()
    done = {"type": "response.completed", "response": response(output_text("Hi"))}
    delta = {"type": "response.output_text.delta", "delta": "Hi"}
    server.replies.append([STREAM_HEAD, sse(delta), heard, sse(done)])
    answer = await asyncio.wait_for(ask("openai:x", on_text=lambda _: heard.set()), 30)
    assert answer == Answer("Hi", usage=Usage(9, 2))


async def test_events_may_be_split_anywhere(ask, server):
    text = "漢\u2028🙂\n"
    data = b": ping\n\nevent: x\n" + sse(chunk(content=text)) + sse(chunk("stop")).rstrip()
    data = data.replace(b"\n", b"\r\n")
    server.replies.append([STREAM_HEAD, *(p for byte in data for p in (bytes([byte]), 0.0001))])
    pieces = []
    assert (await ask(on_text=pieces.append)).text == text
    assert pieces == [text]


async def test_a_server_that_will_not_stream_still_reaches_the_listener(ask, server):
    server.reply(completion())
    pieces = []
    await ask(on_text=pieces.append)
    assert pieces == ["Hi"]


async def test_a_listeners_own_error_is_not_blamed_on_the_model(ask, server):
    server.stream(chunk("stop", content="Hi"))
    with pytest.raises(KeyError):
        await ask(on_text={}.__getitem__)


def damaged(value, rng):
    if rng.random() < 0.08:
        return rng.choice([None, 5, -1.5, "x", [], {}, [None], True])
    if isinstance(value, dict):
        return {key: damaged(item, rng) for key, item in value.items() if rng.random() > 0.03}
    return [damaged(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("small", completion(tool_calls=[function_call()], usage=CACHED)),
        ("small", [chunk(content="a", tool_calls=[function_call(index=0)]), chunk("stop", COUNTS)]),
        ("anthropic:x", message({"type": "thinking", "signature": "S"}, TEXT, TOOL_USE)),
        ("openai:x", response(output_text("Hi", phase="final_answer"))),
    ],
)
async def test_a_damaged_answer_is_read_soundly_or_counted_as_billed(ask, server, name, body):
    rng, outcomes = random.Random(4), set()
    for _ in range(150):
        if isinstance(body, list):
            server.stream(*(damaged(event, rng) for event in body))
        else:
            server.reply(damaged(body, rng))
        try:
            answer = await ask(name, on_text="".join)
        except ModelError as error:
            assert error.maybe_billed
            outcomes.add("error")
        else:
            fields = [answer.text, *(f for c in answer.tool_calls for f in (c.id, c.name))]
            assert all(isinstance(field, str) for field in fields)
            assert json.loads(json.dumps(answer.opaque)) == answer.opaque
            outcomes.add("answer")
    assert outcomes == {"error", "answer"}
