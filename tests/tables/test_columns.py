"""The columns of a run's rows."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
from pydantic import BaseModel, Field, RootModel
from typing_extensions import TypedDict

from retinue import Budget, FanOut, Limits, Model, Pipeline, Price, Role, role
from retinue.testing import ScriptedModel
from tests.cli.conftest import cli, teams, write  # noqa: F401
from tests.cli.test_rows import rows_in


class Label(BaseModel):
    topic: str = Field(alias="theTopic")
    note: str = Field("", exclude=True)


@dataclass
class Plain:
    topic: str


class Typed(TypedDict):
    topic: str


class Pair(NamedTuple):
    topic: str


def test_a_field_keeps_its_name_beside_a_column_in_another_case(runtime):
    team = FanOut(role(lambda _: {"topic": 2}, name="label"))
    assert team.run([{"Topic": 1}], runtime=runtime).rows() == [
        {"Topic": 1, "topic": 2, "error": None}
    ]


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        (Label, '{"theTopic": "a"}'),
        (Plain, '{"topic": "a"}'),
        (Typed, '{"topic": "a"}'),
        (Pair, '["a"]'),
        (RootModel[list[str]], '["a"]'),
        (str, "a"),
    ],
)
def test_a_run_with_no_answer_has_the_columns_of_one_with_answers(runtime, output, answer):
    def rows(said):
        model, limits = ScriptedModel(lambda _: said), Limits(repairs=0)
        label = Role("label", model=model, output=output, limits=limits)
        team = FanOut(Pipeline(role(lambda item: item, name="tidy"), label), on_error="keep")
        return runtime.load(team.run([{"Topic": "x"}], runtime=runtime).id).rows()

    (answered,), (failed,) = rows(answer), rows("")
    assert (answered["error"], bool(failed["error"])) == (None, True)
    assert list(failed) == list(answered)


def test_a_refused_run_and_a_function_have_their_types_columns(provider, runtime):
    @role
    def broken(item) -> Plain:
        raise ValueError("broken")

    paid = Role("label", model=Model("m", base_url=provider.url, price=Price(1, 1)), output=Plain)
    for member in broken, paid:
        run = FanOut(member).run(["a"], budget=Budget(usd=0), runtime=runtime)
        assert list(run.rows()[0]) == ["key", "item", "topic", "error"]


def test_the_file_has_those_columns(cli, write):  # noqa: F811
    write("in.csv", "Risk,text\nlow,Hello\n")
    for name, budget, code in ("full.csv", "1", 0), ("none.csv", "0", 3):
        flags = "--rows", "--output", name, "--budget", budget
        assert cli("run", "team.py:readers", "in.csv", *flags).code == code
        assert list(rows_in(name)[0]) == ["Risk", "text", "risk", "error"]
