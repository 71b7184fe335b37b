"""The support example, from a complaint to an approved refund."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from retinue import Runtime
from retinue.testing import call_tool

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAT = {"user": "c1", "conversation": "monday"}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.setenv("ORDERS_DATABASE", str(tmp_path / "orders.sqlite"))
    return runpy.run_path(str(EXAMPLES / "support.py"))


def state_of(example, number):
    with closing(sqlite3.connect(example["DATABASE"])) as database:
        return database.execute("SELECT state FROM orders WHERE number = ?", [number]).fetchone()[0]


def test_a_refund_waits_for_approval_and_is_remembered(example, script):
    team, files = example["team"], (EXAMPLES / "policies").iterdir()
    models = {
        "triage": script(*({"answer": kind} for kind in ("question", "refund", "question"))),
        "adviser": script("I am sorry.", call_tool("find_order", number=20001), "No such order."),
        "cashier": script({"choice": {"action": "refund", "variables": {"number": 12345}}}),
    }
    with Runtime(None, ":memory:", models) as runtime:
        example["policies"].add({file.name: file.read_text() for file in files}, runtime=runtime)
        team.run("The kettle in order 12345 arrived broken.", runtime=runtime, **CHAT)
        assert "we refund it and do not ask" in models["adviser"].prompts[0].turns[0].text

        run = team.run("Please refund it.", runtime=runtime, **CHAT)
        assert "12345" in models["cashier"].prompts[0].turns[0].text
        assert (run.status, state_of(example, 12345)) == ("waiting", "delivered")
        assert team.approve(run.id, runtime=runtime).output == "Order 12345 was refunded: 49 EUR."
        assert state_of(example, 12345) == "refunded"

        team.run("Where is order 20001?", runtime=runtime, user="c1", conversation="tuesday")
    opening, _, result = models["adviser"].prompts[-1].turns
    assert '"last refund",{"order":12345,"euros":49}' in opening.text
    assert "kettle" not in opening.text
    assert result.failed
    assert "blender" not in result.text
