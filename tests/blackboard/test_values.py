"""A value comes back as the type that went in, or is refused."""

import collections
import dataclasses
import datetime
import enum
import pathlib
import random
import uuid
from decimal import Decimal
from typing import Any, NamedTuple

import pytest
from pydantic import BaseModel, Field, SecretStr

from retinue import BoardError
from retinue.blackboard import values
from retinue.blackboard.values import MAX_NESTING, Codec, Value
from retinue.monitoring import Feedback


class Colour(enum.StrEnum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: str


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float = 0.5


class Finding(BaseModel):
    risk: str = Field(alias="Risk")
    at: tuple[Point, ...] = ()
    seen: dict[int, Colour] = {}


class Loose(BaseModel):
    anything: Any


class Login(BaseModel):
    password: SecretStr


HASHABLE = [
    *(None, True, False, 0, -7, 2**63, -(10**40), 1.0, -0.0, 1e300, 5e-324, 0.1),
    *("", "text", "a\0b", 'é😀"\\\n', "object", b"bytes", Decimal("1.10"), uuid.UUID(int=7)),
    *(datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 3, 4, 5, 6), datetime.time(1, 2)),
    *(datetime.timedelta(days=-1, seconds=3), pathlib.Path("a/b")),
    *(Colour.RED, Pair(1, "x"), Point(2.5)),
]
LEAVES = [
    *HASHABLE,
    Login(password="hunter2"),
    Loose(anything=(1, 2)),
    Loose(anything={"colour": [Colour.RED]}),
    Finding(Risk="r", at=(Point(1.0),), seen={1: Colour.RED}),
    Finding(Risk=""),
]


def stored(value, reader=None):
    writer = Codec()
    return (reader or writer).decode(Value.load(writer.encode(value).dump().decode()))


def invent(dice, depth, hashable=False):
    if depth == 0 or dice.random() < 0.25:
        return dice.choice(HASHABLE if hashable else LEAVES)
    kind = dice.choice([tuple, frozenset] if hashable else [tuple, frozenset, list, set, dict])
    count = range(dice.randrange(4))
    if kind is dict:
        keys = [dice.choice([f"k{n}", 100 + n, (n, invent(dice, 1, True))]) for n in count]
        return {key: invent(dice, depth - 1) for key in keys}
    return kind(invent(dice, depth - 1, hashable or kind in (set, frozenset)) for _ in count)


def anatomy(value):
    if type(value) is dict:
        return "dict", [anatomy(item) for item in value.items()]
    if type(value) in (set, frozenset):
        return type(value), sorted(map(anatomy, value), key=repr)
    return type(value), list(map(anatomy, value)) if type(value) in (list, tuple) else repr(value)


def nested(depth, wrap=lambda inner: [inner]):
    value = 0.5
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("seed", range(5))
def test_random_values_come_back_with_their_types(seed):
    dice = random.Random(seed)
    for _ in range(200):
        value = invent(dice, 4)
        assert anatomy(stored(value)) == anatomy(stored(value, Codec())) == anatomy(value)


def test_a_secret_comes_back_and_is_never_shown():
    assert stored(Login(password="hunter2")).password.get_secret_value() == "hunter2"
    assert "hunter2" not in Codec().encode([Login(password="hunter2"), SecretStr("hunter2")]).text


def test_tuple_keys_come_back():
    assert stored({(1, "a"): {2: None}}) == {(1, "a"): {2: None}}


def test_a_whole_number_may_stand_in_a_float_field():
    assert stored(Point(1)) == Point(1.0)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (collections.Counter("aab"), "type Counter"),
        (collections.defaultdict(list), "type defaultdict"),
        ([object()], "type object"),
        (float("nan"), "no such number"),
        ({"x": float("-inf")}, "no such number"),
        ({1: "a", "1": "b"}, "read alike"),
        ("\ud800", "surrogate"),
        (b"\xff", "cannot be stored as JSON"),
        ([1 << 20_000], "14,000 bits"),
        (Point(float("nan")), "Point"),
        (Loose(anything=collections.Counter("aab")), "Loose.anything: A value of type Counter"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isascii() else "value",
)
def test_what_json_would_change_is_refused(value, cause):
    with pytest.raises(BoardError, match=cause):
        stored(value)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {1: x}])
def test_the_nesting_limit_is_exact(wrap):
    assert stored(nested(MAX_NESTING, wrap)) == nested(MAX_NESTING, wrap)
    with pytest.raises(BoardError, match="64 levels"):
        stored(nested(MAX_NESTING + 1, wrap))


def test_no_way_around_the_nesting_limit():
    circle = []
    circle.append(circle)
    for value in (circle, [Loose(anything=nested(MAX_NESTING - 1))]):
        with pytest.raises(BoardError, match="64 levels"):
            stored(value)


def test_a_value_too_large_to_write_out_is_refused_without_trying():
    for value in (nested(60, lambda x: [x, x]), ["x" * 2**20] * 100_000):
        with pytest.raises(BoardError, match="limit of 64 MB"):
            Codec().encode(value)


def test_the_size_limit_counts_bytes_of_json(monkeypatch):
    monkeypatch.setattr(values, "MAX_BYTES", 2**20)
    assert stored("e" * 600_000) == "e" * 600_000
    with pytest.raises(BoardError, match="limit of 1 MB"):
        stored("é" * 600_000)


def test_neither_the_writer_nor_a_reader_can_change_an_entry():
    codec, original = Codec(), {"items": [1]}
    value = codec.encode(original)
    original["items"].append(2)
    codec.decode(value)["items"].append(3)
    assert codec.decode(value) == {"items": [1]}


@pytest.mark.parametrize("name", ["this:Class", "subprocess:Popen"])
def test_stored_data_cannot_import_or_call_anything(name, capsys):
    value = Value({"args": "true"}, ["object", name])
    with pytest.raises(BoardError, match="is not known here"):
        Codec().decode(value)
    assert Codec().decode(value, lenient=True) == {"args": "true"}
    assert capsys.readouterr().out == ""  # importing `this` would print


def test_a_class_of_retinues_that_moved_is_stored_under_its_released_name():
    feedback = Feedback("f", "r", 1.0, None, False, "", 0.0)

    stored = Codec().encode(feedback)

    assert b'"retinue.monitoring.feedback:Feedback"' in stored.dump()
    assert Codec().decode(stored) == feedback
