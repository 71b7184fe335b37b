import json
from dataclasses import replace

import jsonschema
import pytest
from pydantic import create_model

from retinue.models import json_tools, schemas
from retinue.protocol.chat import Answer, ToolCall, ToolResult, ToolSpec, UserTurn
from tests.models.support import CITY, HELLO, WEATHER, chunk

ASK = replace(HELLO, tools=(WEATHER,))
CALL = ToolCall("call_1", "get_weather", '{"city": "Oslo"}')
STEP = '{"next": {"tool": "get_weather", "arguments": {"city": "Oslo"}}}'


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (Answer(STEP), Answer(tool_calls=(CALL,))),
        (Answer(f"```json\n{STEP}\n```"), Answer(tool_calls=(CALL,))),
        (Answer('{"next": {"answer": "Warm."}}'), Answer("Warm.")),
        (Answer('{"next": {"answer": {"city": "Oslo"}}}'), Answer('{"city": "Oslo"}')),
        (Answer("Just words."), Answer("Just words.")),
        (Answer(STEP[:-5], finish="length"), Answer(STEP[:-5], finish="length")),
        (Answer(STEP[:-5]), Answer(STEP[:-5], finish="length")),
        (
            Answer('{"next": {"answer": "It is 1'),
            Answer('{"next": {"answer": "It is 1', finish="length"),
        ),
        (
            Answer('{"tool": "get_weather", "arguments": {"city": "Oslo"},}'),
            Answer(tool_calls=(CALL,)),
        ),
        (Answer('{"answer": "Warm."}'), Answer("Warm.")),
        (Answer('Send {"answer": 42} to it.'), Answer('Send {"answer": 42} to it.')),
        (Answer('{"answer": "a", "sure": 1}'), Answer('{"answer": "a", "sure": 1}')),
    ],
)
def test_a_step_is_read_as_a_call_or_an_answer(written, expected):
    assert json_tools.read(written, ASK) == expected


def test_an_output_with_a_field_named_answer_keeps_it():
    typed = replace(ASK, schema=create_model("Reply", answer=str).model_json_schema())
    for text in ('{"answer": "Warm."}', '{"next": {"answer": {"answer": "Warm."}}}'):
        assert json_tools.read(Answer(text), typed).text == '{"answer": "Warm."}'


def test_history_becomes_plain_turns_that_keep_their_prefix():
    turns = (*ASK.turns, Answer(tool_calls=(CALL,)), ToolResult("call_1", "17 C"), UserTurn("Now."))
    first, later = json_tools.translate(ASK), json_tools.translate(replace(ASK, turns=turns))
    assert (later.tools, later.system, later.turns[0]) == ((), first.system, first.turns[0])
    assert [type(turn) for turn in later.turns] == [UserTurn, Answer, UserTurn]
    assert later.turns[1].text == STEP
    assert "get_weather returned: 17 C" in later.turns[2].text


def test_must_answer_leaves_only_the_answer():
    schema = json_tools.translate(replace(ASK, schema=CITY, must_answer=True)).schema
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"next": {"answer": {"city": "Oslo"}}})
    assert not validator.is_valid(json.loads(STEP))


def test_tools_with_definitions_of_one_name_keep_their_own():
    def taking(name, kind):
        parameters = create_model("Arguments", item=create_model("Item", value=kind))
        return ToolSpec(name, "", parameters.model_json_schema())

    schema = json_tools.translate(replace(ASK, tools=(taking("a", int), taking("b", str)))).schema
    fits = jsonschema.Draft202012Validator(schemas.strict(schema, "openai")).is_valid
    assert fits({"next": {"tool": "a", "arguments": {"item": {"value": 1}}}})
    assert fits({"next": {"tool": "b", "arguments": {"item": {"value": "x"}}}})
    assert not fits({"next": {"tool": "a", "arguments": {"item": {"value": "x"}}}})


async def test_a_listener_hears_the_answer_without_its_wrapping(client, server):
    server.stream(chunk(content='{"next": {"answer": '), chunk("stop", content='"Warm."}}'))
    pieces = []
    await client.send(server.model(native_tools=False), ASK, key=None, on_text=pieces.append)
    assert pieces == ["Warm."]
    assert "tools" not in server.received[0].body
