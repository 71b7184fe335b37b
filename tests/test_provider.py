"""The stand-in provider is the judge of every budget test, so it is checked with OpenAI's SDK."""

import asyncio
import json
from typing import Literal

import httpx
import openai
import pytest
from pydantic import BaseModel, Field

TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    },
}
CALL = {"id": "a", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "found"}


def question(text="12345678", **options):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **options}


@pytest.fixture
def chat(provider):
    with openai.OpenAI(base_url=provider.url, api_key="unused", max_retries=0) as client:
        yield client.chat.completions


@pytest.fixture
def http(provider):
    with httpx.Client(base_url=provider.url) as client:
        yield client


@pytest.mark.parametrize(("bytes_per_token", "prompt"), [(4, 2 + 4), (1, 8 + 4)])
def test_the_bill_counts_utf8_bytes_and_matches_usage(provider, chat, bytes_per_token, prompt):
    provider.reset(bytes_per_token=bytes_per_token, output_tokens=7)
    usage = chat.create(**question("éééé")).usage
    bill = provider.bill()
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 7)
    assert (bill.calls, bill.input_tokens, bill.output_tokens) == (1, prompt, 7)
    assert bill.tokens == usage.total_tokens == prompt + 7


def test_a_large_prompt_is_accepted(provider, chat):
    assert chat.create(**question("x" * 2_000_000)).usage.prompt_tokens == 500_004


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_the_cap_truncates_the_answer_and_the_bill(provider, chat, field):
    choice = chat.create(**question(**{field: 2})).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "the the ")
    assert provider.bill().output_tokens == 2


def test_structured_answers_fit_their_schema(provider, chat):
    class Item(BaseModel):
        number: int = Field(ge=5)
        kind: Literal["a", "b"]
        note: str | None

    class Report(BaseModel):
        items: list[Item] = Field(max_length=2)

    provider.reset(string_tokens=2)
    answer = chat.parse(**question(response_format=Report))
    message = answer.choices[0].message
    assert message.parsed.items == [Item(number=n, kind="a", note="the the ") for n in (5, 6)]
    assert answer.usage.completion_tokens == -(-len(message.content) // 4)


def test_tools_are_billed_and_called_for_the_set_rounds(provider, chat):
    provider.reset(tool_rounds=1)
    request = question(tools=[TOOL])
    first = chat.create(**request)
    assert first.usage.prompt_tokens > len(json.dumps(TOOL)) / 4
    assert first.choices[0].message.tool_calls[0].function.arguments == '{"word": "text"}'
    request["messages"] += [CALLING, RESULT]
    assert chat.create(**request).choices[0].finish_reason == "stop"


def test_a_stream_adds_up_to_the_whole_answer(provider, chat):
    provider.reset(replies=[{"content": "Looking.", "tool_calls": [CALL]}])
    with chat.stream(**question(stream_options={"include_usage": True})) as stream:
        answer = stream.get_final_completion()
    message = answer.choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("Looking.", "{}")
    assert answer.usage.total_tokens == provider.bill().tokens
    assert not any(chunk.usage for chunk in chat.create(**question(stream=True)))


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (question(messages=[CALLING]), "unpaired_tool_call"),
        (question(messages=[RESULT]), "unpaired_tool_call"),
        (question(messages=[CALLING, RESULT, RESULT]), "unpaired_tool_call"),
        (question(max_tokens=0), "integer_below_min_value"),
        (question(max_tokens=95), "context_length_exceeded"),
    ],
)
def test_an_invalid_request_is_refused_for_free(provider, chat, body, code):
    provider.reset(context_window=100)
    with pytest.raises(openai.BadRequestError, match=code):
        chat.create(**body)
    assert (provider.bill().rejected, provider.bill().tokens) == (1, 0)


def test_an_error_status_is_free(provider, http):
    provider.reset(faults=[429, 502], retry_after=0.25)
    limited, failed = (http.post("chat/completions", json=question()) for _ in range(2))
    assert (limited.status_code, limited.headers["retry-after"]) == (429, "0.25")
    assert failed.status_code == 502
    assert (provider.bill().rejected, provider.bill().tokens) == (2, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "error"), [("drop", httpx.RemoteProtocolError), ("hang", httpx.ReadTimeout)]
)
def test_an_answer_that_never_arrives_is_billed(provider, http, fault, error, stream):
    provider.reset(faults=[fault])
    patience = 0.5 if fault == "hang" else 30
    with pytest.raises(error):
        http.post("chat/completions", json=question(stream=stream), timeout=patience)
    assert provider.bill().tokens == 56


def test_gateway_errors_and_missing_usage_are_billed(provider, http):
    provider.reset(faults=["gateway", "no_usage"])
    lost, silent = (http.post("chat/completions", json=question()) for _ in range(2))
    assert (lost.status_code, lost.text[:6]) == (502, "<html>")
    assert set(silent.json()) & {"choices", "usage"} == {"choices"}
    assert provider.bill().tokens == 2 * 56


def test_random_faults_follow_the_seed(provider, http):
    def statuses(seed):
        provider.reset(fault_rate=0.5, random_faults=[429, "gateway"], seed=seed)
        return [http.post("chat/completions", json=question()).status_code for _ in range(30)]

    first = statuses(1)
    assert set(first) == {200, 429, 502}
    assert first == statuses(1) != statuses(2)


def test_echo_answers_depend_on_the_messages_and_repeats_are_counted(provider, chat):
    provider.reset(echo=True, keep_requests=True)
    a, b, a_again = (chat.create(**question(text)).choices[0].message.content for text in "aba")
    assert a == a_again != b
    assert list(provider.bill().answered.values()) == [2, 1]
    assert provider.bill().requests == [question(text) for text in "aba"]


async def test_requests_in_flight_are_counted_until_their_clients_leave(provider):
    provider.reset(faults=["hang"] * 5)
    async with httpx.AsyncClient(base_url=provider.url, timeout=None) as client:
        calls = asyncio.gather(*(client.post("chat/completions", json=question()) for _ in "12345"))
        while provider.bill().in_flight < 5:
            await asyncio.sleep(0.01)
        calls.cancel()
        await asyncio.gather(calls, return_exceptions=True)
    while provider.bill().in_flight:
        await asyncio.sleep(0.01)
    assert provider.bill().peak_in_flight == 5


@pytest.mark.parametrize("settings", [{"explode": 1}, {"faults": ["explode"]}])
def test_a_mistyped_setting_is_named(provider, settings):
    with pytest.raises(ValueError, match="explode"):
        provider.reset(**settings)
