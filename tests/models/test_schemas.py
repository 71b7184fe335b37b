import copy
import datetime
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from retinue.models.schemas import for_grammar, strict


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int = Field(3, ge=0)


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    guard: Dog = Field(description="At the door.")
    pattern: str | None = Field(None, pattern="^a", max_length=5000)
    built: datetime.date


class Tree(BaseModel):
    children: list["Tree"]


def holding(kind):
    return create_model("Holder", value=kind).model_json_schema()


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_a_strict_schema_is_closed_and_still_takes_a_valid_answer(dialect):
    original = Home.model_json_schema()
    before = copy.deepcopy(original)
    schema = strict(original, dialect)
    assert original == before

    dog = Dog(kind="dog")
    home = Home(pet=dog, guard=dog, built=datetime.date(2020, 1, 1)).model_dump(mode="json")
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(home)
    assert not validator.is_valid(home | {"pet": {"kind": "cat", "extra": 1}})
    assert not validator.is_valid(home | {"guard": {"kind": "dog"}})
    assert schema["properties"]["pet"].keys() == {"anyOf", "title"}
    assert schema["properties"]["guard"] == {"$ref": "#/$defs/Dog"}
    assert schema["properties"]["built"]["format"] == "date"


def test_a_rule_that_cannot_be_enforced_is_described():
    age = {
        d: strict(Dog.model_json_schema(), d)["properties"]["age"] for d in ("openai", "anthropic")
    }
    assert age["openai"]["minimum"] == 0
    assert "minimum" not in age["anthropic"]
    assert '"minimum": 0' in age["anthropic"]["description"]


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
@pytest.mark.parametrize("kind", [dict[str, int], dict, Any, list, tuple[int, str], list[dict]])
def test_open_shapes_cannot_be_strict(kind, dialect):
    assert strict(holding(kind), dialect) is None


def test_anthropic_takes_no_recursion_and_few_unions():
    many = create_model("Many", **{f"f{n}": int | None for n in range(17)}).model_json_schema()
    for schema in (holding(Tree), many):
        assert strict(schema, "openai")
        assert strict(schema, "anthropic") is None


def test_a_grammar_loses_rules_but_not_a_field_of_the_same_name():
    field = for_grammar(Home.model_json_schema())["properties"]["pattern"]
    assert field["anyOf"] == [{"type": "string"}, {"type": "null"}]
