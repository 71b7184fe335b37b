"""Every release uses what was learned, screened and related in a store of format 2."""

import gzip
from types import SimpleNamespace

import pytest

from retinue.learning import signatures
from retinue.monitoring import give_feedback, metrics, stats
from tests.durability.dumps import dump_name, load
from tests.durability.stored_learning import ACME, ATTACK, clerk, desk, sorter
from tests.durability.support import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "format-2-learning"
FOUND = [{"state": "sent"}, "ticket:7"]


def read(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes()).decode()


@pytest.fixture
def old(store_location, open_runtime):
    load(store_location, read(dump_name(store_location)))
    return open_runtime(store_location)


def test_the_evidence_still_decides_and_is_still_frozen(old):
    assert desk.run("Help.", runtime=old, **ACME).output == "b"
    (learned,) = (each for each in stats(old).learned if each.kind == "template")
    assert (learned.tenant, learned.runs, learned.frozen) == ("acme", 6, True)


def test_the_labels_still_calibrate(old):
    assert "confidence of 0.5 is below" in sorter(0.85).run("Hi", runtime=old, **ACME).reason


def test_a_signature_still_catches_a_copy(old, monkeypatch):
    then = old.load("blocked").started.timestamp() + 60
    monkeypatch.setattr(signatures, "time", SimpleNamespace(time=lambda: then))
    assert "near-copy" in clerk.run(ATTACK.format("pass-word"), runtime=old, **ACME).reason


def test_waiting_runs_go_on_with_their_relations_and_filtered_results(old):
    assert clerk.approve("lawyer", runtime=old).output == FOUND
    assert clerk.approve("ask", answer="No.", runtime=old).output == FOUND


def test_the_funnels_counters_go_on_from_their_log(old):
    before = metrics(old)
    give_feedback(old, "link", 1)
    withdrawn = "retinue_conversations_withdrawn_total{"
    added = {line for line in metrics(old).splitlines() if line not in before}
    assert any(line.startswith(withdrawn) and 'outcome="unknown"' in line for line in added)


def test_the_dumps_name_no_file():
    for name in ("sqlite.sql", "redis.jsonl"):
        assert not any(path in read(name) for path in (str(ROOT), "/tmp/", ".py"))
