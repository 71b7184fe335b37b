"""Fields that need a permission, one call at a time."""

import json
import sys
from collections import deque, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import pytest
from aiohttp import web
from jsonschema import Draft202012Validator
from pydantic import (
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    PlainValidator,
    RootModel,
    SkipValidation,
    WithJsonSchema,
    computed_field,
    field_serializer,
    model_serializer,
)
from pydantic.alias_generators import to_camel
from pydantic_core import to_json, to_jsonable_python
from typing_extensions import TypeAliasType, TypedDict

from retinue import ConfigError, Effect, HttpTools, McpTools, OnError, Requires, ToolError, tool
from retinue.tools.controls import Controls
from retinue.tools.toolbox import Toolbox
from tests.tools.support import PlainSite, opened

PAY = "pay-7731905"
Pay = Annotated[str, Requires("payroll")]
SALARY = {"result.salary": "payroll"}
CSV = f"name,salary\nAda,{PAY}"
LEFT_OUT = "[content that cannot be filtered for this caller left out]"
T = TypeVar("T")


class Site(PlainSite):
    def __init__(self, *permissions):
        super().__init__()
        self.given = Controls(caller={"permissions": list(permissions)})
        self.journaled = []

    async def controls(self):
        return self.given

    async def attempt(self, tool, arguments, run):
        self.journaled.append(await super().attempt(tool, arguments, run))
        return self.journaled[-1]


def giving(returns, value, **options):
    def look():
        if isinstance(value, Exception):
            raise value
        return value

    look.__annotations__["return"] = returns
    return tool(look, **options)


def taking(hint, **options):
    def save(given):
        return "saved"

    save.__annotations__["given"] = hint
    return tool(save, **options)


async def call(made, *held, **arguments):
    return await Toolbox([made]).call(made.name, arguments, Site(*held))


async def specs(box, *held):
    return {each.name: each.parameters for each in await box.offered("", 99, Site(*held).given)}


class Person(BaseModel):
    name: str
    salary: Pay


@dataclass
class Plain:
    name: str
    salary: Pay


class Row(TypedDict):
    name: str
    salary: Pay


class Chain(BaseModel):
    name: str
    salary: Pay
    boss: "Chain | None" = None


@dataclass
class Page(Generic[T]):
    items: list[T]


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    full_name: str
    base_salary: Pay


class Computed(BaseModel):
    name: str

    @computed_field(alias="salary")
    def pay(self) -> Pay:
        return PAY


class Excluded(BaseModel):
    name: str
    salary: Pay = Field(exclude=True)


class Renaming(Person):
    @model_serializer
    def written(self):
        return {"name": self.name, "earns": self.salary}


class Named(BaseModel):
    name: str


class Paid(Named):
    salary: Pay


class Place(BaseModel):
    street: str


class Homes(BaseModel):
    work: Place
    home: Annotated[Place, Requires("payroll")]


def with_salary(hint):
    return TypedDict("WithSalary", {"name": str, "salary": hint})


ADA, SEEN = {"name": "Ada", "salary": PAY}, {"name": "Ada"}
RESULTS = {
    "model": (Person, Person(**ADA), SEEN),
    "model from a dict": (Person, ADA, SEEN),
    "dataclass": (Plain, Plain(**ADA), SEEN),
    "typed dict": (Row, ADA, SEEN),
    "collections": (dict[int, list[tuple[Person, int]]], {1: [(ADA, 2)]}, {"1": [[SEEN, 2]]}),
    "union": (list[Person | Place | None], [ADA, None], [SEEN, None]),
    "recursive": (Chain, {**ADA, "boss": ADA}, {**SEEN, "boss": {**SEEN, "boss": None}}),
    "generic": (Page[Row], Page([ADA]), {"items": [SEEN]}),
    "type alias": (TypeAliasType("Rows", list[Row]), [ADA], [SEEN]),
    "root model": (RootModel[list[Person]], [ADA], [SEEN]),
    "alias": (Camel, {"fullName": "Ada", "base_salary": PAY}, {"fullName": "Ada"}),
    "computed": (Computed, SEEN, SEEN),
    "excluded": (Excluded, ADA, SEEN),
    "own serializer": (Renaming, ADA, SEEN),
    "no annotation": (Any, {"all": [Person(**ADA), Plain(**ADA)]}, {"all": [SEEN, SEEN]}),
    "iterable": (Iterable[Any], [Person(**ADA)], [SEEN]),
    "view of a dict": (list, {1: Person(**ADA)}.values(), [SEEN]),
    "subclass": (Named, Paid(**ADA), SEEN),
    "nested subclass": (Page[Named], Page([Paid(**ADA)]), {"items": [SEEN]}),
    "whole model": (
        Homes,
        {"work": {"street": "a"}, "home": {"street": PAY}},
        {"work": {"street": "a"}},
    ),
    "optional": (with_salary(Pay | None), ADA, SEEN),
    "items": (with_salary(list[Pay]), {**SEEN, "salary": [PAY]}, SEEN),
    "values": (dict[str, Pay], {"Ada": PAY}, {}),
    **{
        f"before {type(later).__name__}": (with_salary(Annotated[Pay, later]), ADA, SEEN)
        for later in (
            Field(min_length=1, alias="salary"),
            PlainSerializer(str),
            PlainValidator(lambda value: value),
            SkipValidation(),
            WithJsonSchema({"type": "string"}),
        )
    },
}


@pytest.mark.parametrize(("returns", "value", "expected"), RESULTS.values(), ids=RESULTS)
async def test_a_restricted_field_is_absent_from_a_result(returns, value, expected):
    made, site = giving(returns, value), Site("other")
    seen = await Toolbox([made]).call("look", {}, site)
    assert (to_jsonable_python(seen.value), seen.advice()) == (expected, "")
    assert to_jsonable_python(site.journaled) == [expected]
    schema = made._seen_with(frozenset()).output_schema
    assert "alary" not in json.dumps(schema).replace("WithSalary", "")
    Draft202012Validator(schema).validate(expected)
    assert (await call(made, "payroll")).value == made.signature.result(value)


async def test_every_permission_of_a_field_is_needed():
    made = giving(with_salary(Annotated[Pay, Requires("a", "b")]), ADA)
    for held in (["a", "b"], ["payroll", "a"], ["payroll", "b"]):
        assert (await call(made, *held)).value == SEEN
    assert (await call(made, "a", "b", "payroll")).value == ADA


async def test_code_keeps_its_attributes_and_a_model_gets_what_the_class_would_write():
    class Card(BaseModel):
        since: date = Field(serialization_alias="memberSince")
        number: str
        copy_: str = Field("kept", serialization_alias="copy")
        pin: str = Field("1234", exclude=True)
        salary: Pay = PAY

        @field_serializer("number", when_used="json")
        def masked(self, number):
            return number[-2:]

    card = (await call(giving(Card, Card(since=date(2020, 1, 2), number="4111")))).value
    assert (card.since, card.number, card.pin) == (date(2020, 1, 2), "4111", "1234")
    assert card.copy == "kept"
    assert not hasattr(card, "salary")
    assert json.loads(to_json(card)) == {
        "memberSince": "2020-01-02",
        "number": "11",
        "copy": "kept",
    }
    again = giving(Any, card, field_permissions={"result.memberSince": "hr"})
    assert not hasattr((await call(again)).value, "since")


async def test_a_class_that_cannot_be_read_hides_its_field_from_all():
    @dataclass
    class Unreadable:
        name: "NotImported"  # noqa: F821
        salary: "Pay"

    assert to_jsonable_python((await call(giving(Any, Unreadable(**ADA)))).value) == SEEN


async def test_an_undeclared_object_that_holds_an_iterator_hides_its_field():
    class Team(Person):
        tags: Iterable[str]

    @tool
    def look():
        return iter([Team(**ADA, tags=["a"])])

    assert (await call(look)).value == [{**SEEN, "tags": ["a"]}]


class Loose(BaseModel, extra="allow", frozen=True):
    rows: Any = None


@pytest.mark.parametrize(
    "holding",
    [
        lambda rows: Loose(rows=rows),
        lambda rows: Loose(extra=rows),
        lambda rows: Loose(rows=[{"inner": Loose(rows=rows)}]),
        lambda rows: Loose(rows=iter([Loose(rows=rows)])),
        lambda rows: Page(rows),
        lambda rows: deque([rows]),
    ],
)
@pytest.mark.parametrize("held", [(), ("payroll",)])
async def test_what_an_iterator_gives_hides_its_field_wherever_the_iterator_is(holding, held):
    made = giving(Any, holding(Person(**ADA) for _ in range(2)))
    written = to_json((await call(made, *held)).value).decode()
    assert (written.count(ADA["name"]), written.count(PAY)) == (2, 2 * len(held))


async def test_what_an_iterator_gives_hides_its_field_beside_an_object_of_the_same_class():
    seen = await call(giving(Any, [Person(**ADA), Loose(rows=iter([Person(**ADA)]))]))
    assert to_jsonable_python(seen.value) == [SEEN, {"rows": [SEEN]}]


@pytest.mark.parametrize(
    ("annotation", "paths"), [(list[Person], {}), (Any, {"result.rows.salary": "payroll"})]
)
async def test_a_computed_field_is_filtered_by_its_annotation_or_a_path(annotation, paths):
    class Report(BaseModel):
        @computed_field(return_type=annotation)
        def rows(self):
            return [Person(**ADA)]

    written = to_json((await call(giving(Any, Report(), field_permissions=paths))).value).decode()
    assert ADA["name"] in written and PAY not in written


async def test_an_object_that_a_validator_makes_hides_its_field():
    made = giving(Annotated[Named, BeforeValidator(lambda given: Paid(**given))], ADA)
    assert to_jsonable_python((await call(made)).value) == SEEN


async def test_a_named_tuple_with_a_hidden_item_is_left_out_with_a_warning():
    class Pair(NamedTuple):
        name: str
        salary: Pay

    seen = await call(made := giving(Any, [Pair(**ADA)]))
    assert (PAY in repr(seen), "cannot be filtered" in seen.omission()) == (False, True)
    assert (await call(made, "payroll")).value == [("Ada", PAY)]


def test_requires_leaves_a_model_as_it_was():
    assert Person.model_json_schema()["properties"]["salary"] == {
        "title": "Salary",
        "type": "string",
    }


# Paths


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("result.salary", ADA, SEEN),
        ("result.salary", [ADA, [ADA]], [SEEN, [SEEN]]),
        ("result.salary", json.dumps(ADA), json.dumps(SEEN)),
        ("result.staff.salary", {"staff": [ADA], "salary": 1}, {"staff": [SEEN], "salary": 1}),
        ("result.*.salary", {"a": ADA, "b": 1}, {"a": SEEN, "b": 1}),
        ("result.**.salary", {**ADA, "a": [{"b": ADA}]}, {**SEEN, "a": [{"b": SEEN}]}),
    ],
)
async def test_a_path_names_a_field(path, value, expected):
    made = giving(Any, value, field_permissions={path: "payroll"})
    assert (await call(made)).value == expected
    assert (await call(made, "payroll")).value == value


async def test_a_path_hides_one_use_of_a_shared_class_and_no_view_is_larger():
    class Two(BaseModel):
        work: Place
        home: Place

    both = {"work": {"street": "a"}, "home": {"street": "b"}}
    made = giving(Two, both, field_permissions={"result.home.street": "hr"})
    expected = {"work": {"street": "a"}, "home": {}}
    assert to_jsonable_python((await call(made)).value) == expected
    schema = made._seen_with(frozenset()).output_schema
    assert Draft202012Validator(schema).is_valid(expected)
    assert not Draft202012Validator(schema).is_valid({"work": {}, "home": {}})
    assert len(json.dumps(schema)) < len(json.dumps(made.output_schema))


async def test_a_path_covers_every_spelling_of_its_field():
    aliased = with_salary(Annotated[str, Field(serialization_alias="pay")])
    assert (await call(giving(aliased, ADA, field_permissions={"result.pay": "x"}))).value == SEEN


@pytest.mark.parametrize(
    ("returns", "paths", "problem"),
    [
        (Person, {"result.wage": "x"}, "no 'wage'. There are: name, salary"),
        (list[Chain] | None, {"result.boss.boss.salry": "x"}, "no 'salry'"),
        (Person, {"result.name.first": "x"}, "no 'first'"),
        (Chain, {"result.**.wage": "x"}, "no 'wage'"),
        (dict[str, Person], {"result.salary": "x"}, r"Put \* before it"),
        (list[dict], {"result.0.salary": "x"}, "no '0'"),
        (dict, {"arguments.salary": "x"}, "no 'salary'"),
        (dict, {"salary": "x"}, "`arguments` or `result`"),
        (dict, {"result.staff[].salary": "x"}, "A list needs no part"),
        (dict, {"result.salary": []}, "must name permissions"),
        (dict, ["result.salary"], "must map paths"),
        (Pay, {}, "on its whole result"),
    ],
)
def test_a_rule_that_would_hide_nothing_is_refused(returns, paths, problem):
    with pytest.raises(ConfigError, match=problem):
        giving(returns, None, field_permissions=paths)


def test_requires_in_the_wrong_place_is_refused():
    class Wrong(BaseModel):
        salary: str = Requires("payroll")

    def pay(salary: str = Requires("payroll")): ...

    for make in (lambda: tool(pay), lambda: giving(Wrong, None)):
        with pytest.raises(ConfigError, match="goes in an annotation"):
            make()
    for names in ((), ("",), (["a"],)):
        with pytest.raises(ConfigError, match="names of permissions"):
            Requires(*names)


async def test_prose_where_paths_expect_fields_is_left_out_with_a_warning():
    seen = await call(giving(Any, f"Ada earns {PAY}", field_permissions=SALARY))
    assert PAY not in repr(seen)
    assert "cannot be filtered" in seen.omission()


@pytest.mark.parametrize("path", ["result.members.salary", "result.**.members.salary"])
@pytest.mark.parametrize(
    "members",
    [
        f"name,salary\nAda,{PAY}",
        f"{json.dumps(ADA)}\n{json.dumps(ADA)}",
        [f"Ada earns {PAY}"],
        f"工资是{PAY}",
        [("Ada", PAY)],
        PAY.encode(),
    ],
)
async def test_what_has_no_fields_further_in_is_left_out_alone(path, members):
    whole = {"name": "Sales team", "members": members}
    made = giving(Any, whole, field_permissions={path: "payroll"})
    seen = await call(made)
    assert (seen.value["name"], PAY in repr(seen)) == ("Sales team", False)
    assert "cannot be filtered" in seen.omission()
    assert (await call(made, "payroll")).value == whole


@pytest.mark.parametrize("members", ["group_17", "", None, 3, [], [[{"name": "Ada Lovelace"}]]])
async def test_an_id_may_stand_where_a_path_expects_a_record(members):
    paths = {"result.members.salary": "payroll"}
    seen = await call(giving(Any, {"members": members}, field_permissions=paths))
    assert (seen.value, seen.left_out) == ({"members": members}, [])


@pytest.mark.parametrize("path", ["result.members.salary", "result.**.salary"])
@pytest.mark.parametrize(
    "row", [namedtuple("Row", "name salary")(**ADA), namedtuple("Row", "members")(ADA)]
)
async def test_a_path_names_the_items_of_a_named_tuple(path, row):
    value = row if row._fields == ("members",) else {"members": [row]}
    assert PAY not in repr(await call(giving(Any, value, field_permissions={path: "payroll"})))


async def by_path(path, value):
    """What a caller without the permission gets, and whether there is a warning."""
    made = giving(Any, value, field_permissions={path: "payroll"})
    assert (await call(made, "payroll")).value == value
    seen = await call(made)
    return to_jsonable_python(seen.value), bool(seen.left_out)


class Shouting(BaseModel):
    members: Any

    @field_serializer("members")
    def written(self, members):
        return str(members).upper()


@pytest.mark.parametrize(
    ("team", "expected"),
    [
        (Shouting(members=CSV), {"members": LEFT_OUT}),
        (Shouting(members=[ADA]), {"members": LEFT_OUT}),
        (namedtuple("Team", "name members")("Sales team", CSV), ["Sales team", LEFT_OUT]),
        ({"members": RootModel[str](CSV)}, {"members": LEFT_OUT}),
    ],
)
async def test_what_has_no_fields_is_left_out_whatever_holds_it(team, expected):
    assert await by_path("result.team.members.salary", {"team": team}) == ({"team": expected}, True)


ROWS = [
    [[1, 52000], [2, 61000]],
    [(Decimal(52000),)],
    deque([(1, 52000)]),
    json.dumps([["Ada Lovelace", 52000]]),
    RootModel[list[list[int]]]([[1, 52000]]),
    ("Ada", 52000),
    ["Ada", 52000],
]


@pytest.mark.parametrize("value", [*ROWS, (1, 52000), json.dumps([CSV]), bytearray(b"52000")])
async def test_the_same_things_have_no_fields_at_the_top_and_further_in(value):
    assert await by_path("result.salary", value) == (LEFT_OUT, True)
    assert await by_path("result.a.salary", {"a": value}) == ({"a": LEFT_OUT}, True)


@pytest.mark.parametrize("value", [PAY, ["Ada", PAY]])
async def test_a_whole_result_is_not_taken_for_an_id(value):
    assert await by_path("result.salary", value) == (LEFT_OUT, True)


@pytest.mark.parametrize("path", ["result.d.*.salary", "result.*.*.salary", "result.**.salary"])
@pytest.mark.parametrize(
    "value",
    [
        *ROWS,
        CSV,
        f'Staff\r\n"Name";"Salary"\r\nAda;{PAY}',
        f"| name | salary |\n|---|---|\n| Ada | {PAY} |",
        f"{json.dumps(ADA)}\n{json.dumps(ADA)}",
    ],
)
async def test_a_wildcard_leaves_out_rows_and_text_that_labels_the_field(path, value):
    assert await by_path(path, {"d": {"a": value}}) == ({"d": {"a": LEFT_OUT}}, True)


@pytest.mark.parametrize("path", ["result.*.salary", "result.**.salary"])
async def test_a_wildcard_shows_prose_and_plain_lists(path):
    whole = {
        "about": "We discuss leave, salary, and hours.",
        "notes": ["Founded in May.\nMoved in June.", "张三"],
        "columns": ("name", "salary"),
        "scores": [1, 2.5, None],
    }
    assert await by_path(path, whole) == (to_jsonable_python(whole), False)


def test_the_samples_in_a_schema_are_not_taken_for_rows():
    class Scored(Named):
        salary: int
        grade: Literal["a", 1]
        scores: list[int] = Field(examples=[[1, 2]])

    made = giving(Scored, None, field_permissions={"result.**.salary": "payroll"})
    shown = made._seen_with(frozenset()).output_schema["properties"]
    assert (shown["grade"]["enum"], shown["scores"]["examples"]) == (["a", 1], [[1, 2]])


@pytest.mark.parametrize(
    ("value", "is_id"),
    [
        ("gid:7", True),
        ("https://api.example.com/customers/7", True),
        ([7, 8, None], True),
        (["cus_7", "cus_8"], True),
        ("salary:52000", False),
        ("https://api.example.com/customers/7?pay=52000", False),
        ("张三", False),
    ],
)
async def test_what_counts_as_an_id(value, is_id):
    expected = {"a": value if is_id else LEFT_OUT}
    assert await by_path("result.a.salary", {"a": value}) == (expected, not is_id)


# Arguments


class Change(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    name: str
    salary: Pay = Field(PAY, validation_alias=AliasPath("money", "base"))


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (Change, ADA),
        (Change, {**SEEN, "money": {"base": "1"}}),
        (dict[str, list[Change]], {"a": [SEEN, ADA]}),
        (Json[Change], json.dumps(ADA)),
        (Person | Place, ADA),
    ],
)
async def test_a_hidden_argument_is_not_offered_and_is_refused(hint, sent):
    made = taking(hint)
    box = Toolbox([made])
    assert "salary" in str(await specs(box, "payroll"))
    assert "salary" not in (offered := str(await specs(box)))
    assert PAY not in offered
    seen = await call(made, given=sent)
    assert (seen.code, seen.attempts) == ("bad_arguments", 0)
    assert (await call(made, "payroll", given=sent)).value == "saved"


async def test_the_function_gets_the_default_of_a_hidden_argument():
    @tool
    def hire(name: str, salary: Pay = "usual", like: Chain | None = None, to: Person = None) -> str:
        return salary

    offered = (await specs(Toolbox([hire])))["hire"]
    assert offered["properties"] == {
        "name": {"type": "string"},
        "like": {"anyOf": [{"type": "null"}], "default": None},
    }
    assert "$defs" not in offered
    assert (await call(hire, name="Ada")).value == "usual"
    assert (await call(hire, name="Ada", to=SEEN)).cause == "to: the caller may not give this field"


@pytest.mark.parametrize(
    "hint", [Pay, Person, list[Chain], Annotated[Literal["a"], Requires("payroll")]]
)
async def test_a_tool_that_must_be_given_a_hidden_field_is_forbidden(hint):
    made = taking(hint)
    assert await specs(Toolbox([made])) == {}
    seen = await call(made, given=ADA)
    assert (seen.code, seen.cause) == ("forbidden", "the caller lacks the permission 'payroll'")


# Errors, caches and failure rules


def refuse(person):
    raise ValueError(f"{person.salary} is too much")


@pytest.mark.parametrize(
    ("made", "code"),
    [
        (giving(Person, ValueError(PAY)), "error"),
        (giving(Person, ToolError(f"{Person(**ADA)} earns too much", code="too_high")), "too_high"),
        (giving(Person, ADA, check=refuse), "check_failed"),
        (giving(Any, Person(**ADA), check=refuse), "check_failed"),
        (giving(Person, SEEN | {"salary": {PAY: 1}}), "invalid_result"),
        (
            giving(
                with_salary(dict[str, Annotated[int, Requires("payroll")]]),
                SEEN | {"salary": {PAY: "x"}},
            ),
            "invalid_result",
        ),
    ],
)
async def test_an_error_keeps_its_code_and_loses_its_text(made, code):
    site = Site()
    seen = await Toolbox([made]).call("look", {}, site)
    assert seen.code == code
    assert "withheld" in seen.cause
    assert PAY not in repr([seen, site.journaled])
    assert "withheld" not in (await call(made, "payroll")).cause


@pytest.mark.parametrize(
    ("text", "is_shown"),
    [
        ("There is no order 7.", True),
        ("Ask a salaryman.", True),
        (f"A Salary of {PAY} is too much.", False),
        (f"她的salary是{PAY}", False),
    ],
)
async def test_a_deliberate_error_is_shown_unless_it_names_a_hidden_field(text, is_shown):
    for made in (
        giving(Person, ToolError(text)),
        giving(dict, ToolError(text), field_permissions=SALARY),
    ):
        withheld = "the details are withheld from this caller"
        assert (await call(made)).cause == (text if is_shown else withheld)
        assert (await call(made, "payroll")).cause == text


async def test_a_hidden_argument_withholds_only_errors_that_name_it():
    @tool
    def save(problem: str, salary: Pay = "usual"):
        raise ValueError(problem)

    assert (await call(save, problem="no such order")).cause == "ValueError: no such order"
    assert "withheld" in (await call(save, problem="salary is missing")).cause


async def test_a_mistake_in_a_union_does_not_name_the_hidden_field_of_another_option():
    seen = await call(taking(Person | Place), given=SEEN)
    assert (seen.code, seen.cause) == ("bad_arguments", "given.Place.street: Field required")


async def test_the_names_of_dropped_keys_are_withheld():
    made = giving(Homes, {"work": {"street": "a"}, "home": {"street": "b", PAY: 1}})
    assert PAY in (await call(made, "payroll")).omission()
    assert (await call(made)).left_out == ["fields that its return type lacks"]


@pytest.mark.parametrize("options", [{"cache": 60}, {"on_error": {"*": OnError.last_good()}}])
@pytest.mark.parametrize("first", [(), ("payroll",)])
async def test_callers_with_other_permissions_share_no_results(options, first):
    answers = [ADA, ADA]

    @tool(**options)
    def look() -> Row:
        return answers.pop()

    box, second = Toolbox([look]), () if first else ("payroll",)
    for held in (first, second, first, second):
        assert (await box.call("look", {}, Site(*held))).value == (ADA if held else SEEN)
        if not held and answers:
            assert PAY not in repr(box._states.of(look)._results)


@pytest.mark.parametrize("returns", [Any, Iterable[Any]])
@pytest.mark.parametrize("first", [(), ("payroll",)])
async def test_a_cached_object_of_an_undeclared_class_is_filtered_for_each_caller(returns, first):
    box, second = (
        Toolbox([giving(returns, [Person(**ADA)], cache=60)]),
        () if first else ("payroll",),
    )
    for held, attempts in ((first, 1), (second, 1), (first, 0), (second, 0)):
        seen = await box.call("look", {}, Site(*held))
        assert to_jsonable_python(seen.value) == [ADA if held else SEEN]
        assert seen.attempts == attempts


async def test_callers_share_a_cached_result_that_nothing_restricts():
    box = Toolbox([giving(Any, Named(**SEEN), cache=60)])
    assert [(await box.call("look", {}, Site(held))).attempts for held in "ab"] == [1, 0]


async def test_an_alternative_uses_its_cache_only_for_a_caller_who_sees_everything():
    spare = giving(Any, Person(**ADA), name="spare", cache=60)
    made = giving(Person, ValueError(), on_error={"*": OnError.use(spare)}, breaker=None)
    box = Toolbox([made, spare])
    await box.call("spare", {}, Site())
    for held, attempts in (((), 2), (("payroll",), 2), (("payroll",), 1), ((), 2)):
        seen = await box.call("look", {}, Site(*held))
        assert (to_jsonable_python(seen.value), seen.attempts) == (ADA if held else SEEN, attempts)


@pytest.mark.parametrize(("own", "other"), [(Row, dict), (dict, Row), (Person, Row)])
async def test_an_alternative_and_its_tool_hide_what_either_hides(own, other):
    spare = giving(other, ADA, name="spare", cache=60)
    made = giving(
        own, ValueError("down"), on_error={"*": OnError.use(spare)}, check=lambda r: PAY in repr(r)
    )
    box, site = Toolbox([made]), Site()
    seen = await box.call("look", {}, site)
    assert (to_jsonable_python(seen.value), seen.served_by) == (SEEN, "spare")
    assert PAY not in repr([site.journaled, box._states.of(spare)._results])
    assert to_jsonable_python((await box.call("look", {}, Site("payroll"))).value) == ADA


async def test_the_error_of_an_alternative_and_a_default_are_filtered():
    spare = giving(dict, ValueError(PAY), name="spare", on_error={"*": OnError.abort()})
    seen = await call(giving(Row, ValueError(), on_error={"*": OnError.use(spare)}))
    assert (seen.action, PAY in seen.cause) == ("abort", False)
    seen = await call(giving(Row, ValueError(), on_error={"*": OnError.default(ADA)}))
    assert (seen.stand_in, seen.value) == ("default", SEEN)


def test_an_undo_that_some_callers_could_not_use_is_refused():
    def fire(result: Person): ...
    def hire(salary: Pay = "usual") -> Person: ...
    def repay(salary: Pay = "other"): ...
    def repay_usual(salary: Pay = "usual"): ...

    with pytest.raises(ConfigError, match="hidden from callers without 'payroll'"):
        tool(hire, effect=Effect(undo=fire))
    with pytest.raises(ConfigError, match="the same default"):
        tool(hire, effect=Effect(undo=repay))
    assert tool(hire, effect=Effect(undo=fire), permissions=["payroll"]).undo_arguments(
        {}, ADA
    ) == {"result": ADA}
    assert tool(hire, effect=Effect(undo=repay_usual)).undo_arguments({}, SEEN) == {}


# Sources

STAFF_YAML = """
tools:
  person:
    path: /person
    parameters:
      band: {type: string, required: false}
    field_permissions: {result.salary: payroll, arguments.band: [payroll]}
"""


async def test_an_http_tool_hides_what_its_file_and_its_options_name(server, tmp_path):
    (path := tmp_path / "staff.yaml").write_text(STAFF_YAML)
    options = {
        "*": {"field_permissions": {"result.age": "hr"}},
        "person": {"field_permissions": {"result.home": "hr"}},
    }
    async with opened(HttpTools(path, base_url=server.url, options=options)) as box:
        assert (await specs(box))["person"]["properties"] == {}
        assert (await box.call("person", {"band": "a"}, Site())).code == "bad_arguments"
        assert server.requests == []
        server.answer = lambda _: web.json_response({**ADA, "age": 1, "home": 2})
        assert (await box.call("person", {}, Site())).value == SEEN
        assert (await box.call("person", {"band": "a"}, Site("payroll"))).value == ADA
        server.answer = lambda _: web.Response(text=json.dumps(ADA))
        assert json.loads((await box.call("person", {}, Site())).value) == SEEN
        server.answer = lambda _: web.json_response(ADA, status=409)
        seen = await box.call("person", {}, Site())
        assert (seen.code, PAY in seen.cause) == ("http_409", False)


async def test_an_openapi_tool_hides_fields_behind_references(server, tmp_path):
    person = {"$ref": "#/components/schemas/Person"}
    content = {"content": {"application/json": {"schema": person}}}
    own = {"properties": {"salary": {"type": "string"}, "boss": person}, "default": ADA}
    operation = {"operationId": "save", "requestBody": content, "responses": {"200": content}}
    document = {
        "openapi": "3.1.0",
        "paths": {"/person": {"put": operation}},
        "components": {"schemas": {"Person": {"allOf": [Named.model_json_schema(), own]}}},
    }
    (path := tmp_path / "staff.json").write_text(json.dumps(document))

    def source(*paths):
        options = {"save": {"field_permissions": dict.fromkeys(paths, "payroll")}}
        return HttpTools(path, base_url=server.url, options=options)

    with pytest.raises(ConfigError, match="no 'wage'"):
        source("result.boss.wage")
    server.answer = lambda _: web.json_response({**ADA, "boss": ADA})
    async with opened(source("result.**.salary", "arguments.body.**.salary")) as box:
        offered = str(await specs(box))
        assert ("boss" in offered, "salary" in offered) == (True, False)
        assert (await box.call("save", {"body": SEEN}, Site())).value == {**SEEN, "boss": SEEN}
        seen = await box.call("save", {"body": {**SEEN, "boss": ADA}}, Site())
        assert (seen.code, len(server.requests)) == ("bad_arguments", 1)


@pytest.mark.slow
async def test_an_mcp_tool_hides_a_field_in_its_content_its_text_and_its_errors():
    command = [sys.executable, Path(__file__).with_name("mcp_staff.py")]
    options = {
        "*": {"field_permissions": SALARY},
        "typed": {"field_permissions": {"arguments.bonus": "payroll"}},
    }
    async with opened(McpTools(command, options=options)) as box:
        assert list((await specs(box))["typed"]["properties"]) == ["name"]
        for name, arguments, value, is_whole in [
            ("typed", SEEN, SEEN, True),
            ("typed", {"name": "nobody"}, None, True),
            ("loose", {"form": "json"}, json.dumps(SEEN), True),
            ("loose", {"form": "both"}, SEEN, False),
            (
                "loose",
                {"form": "prose"},
                "[content that cannot be filtered for this caller left out]",
                False,
            ),
        ]:
            assert PAY in repr(await box.call(name, arguments, Site("payroll")))
            seen = await box.call(name, arguments, site := Site())
            assert (seen.value, not seen.left_out) == (value, is_whole)
            assert PAY not in repr([seen, site.journaled])
    typo = {"typed": {"field_permissions": {"result.wage": "payroll"}}}
    with pytest.raises(ConfigError, match="no 'wage'"):
        await McpTools(command, options=typo).connect()
