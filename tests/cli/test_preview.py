import json
import os
from pathlib import Path

import pytest

from retinue.cli.commands.preview import split_sample
from retinue.cost.money import format_usd
from retinue.util.text import counted

ITEMS = json.dumps([f"item {n} " + "word " * n for n in range(20)])


def test_a_preview_needs_no_key_and_leaves_nothing(cli, provider):
    done = cli("preview", "team.py:readers", ITEMS, "--model", "reader=openai:gpt-6-luna")
    assert (done.code, done.err, provider.bill().calls) == (0, "", 0)
    assert "openai:gpt-6-luna" in done.out
    assert "20 items" in done.out
    assert list(Path(os.environ["RETINUE_STORE"]).iterdir()) == []


def test_runs_multiply_the_cost(cli):
    one, many = (cli("preview", "team.py", "hi", "--json", "--runs", n).json for n in ("1", "30"))
    assert many["usd"]["expected"] == pytest.approx(30 * one["usd"]["expected"], rel=0.001)


def test_fail_over_judges_the_expected_cost(cli):
    expected = cli("preview", "team.py", "hi", "--json").json["usd"]["expected"]
    assert cli("preview", "team.py", "hi", "--fail-over", str(expected)).code == 0
    done = cli("preview", "team.py", "hi", "--fail-over", str(expected * 0.99))
    assert (done.code, "is over" in done.err, "writer" in done.out) == (3, True, True)


@pytest.mark.parametrize("runs", [1, 3])
def test_fail_over_counts_the_pilot(cli, runs):
    def preview(store, *options):
        pilot = "--pilot", "10", "--budget", "0.1", "--runs", str(runs), "--store", store
        return cli("preview", "team.py:readers", ITEMS, *pilot, "--json", *options)

    first = preview("first.db").json
    rest, paid = first["usd"]["expected"], first["pilot"]["cost"]["usd"] * runs
    over = preview("second.db", "--fail-over", str(rest + paid * 0.9))
    assert (over.code, f"{format_usd(rest + paid)}, is over" in over.err) == (3, True)
    assert preview("third.db", "--fail-over", str(rest + paid * 1.1)).code == 0


def test_fail_over_does_not_pass_a_model_with_no_price(cli):
    done = cli("preview", "team.py", "hi", "--model", "writer=other", "--fail-over", "1")
    assert (done.code, "no known price" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        ([], [1, None, None]),
        (["--partial"], [1, None, None]),
        (["--seconds", "9"], [1, None, 9]),
        (["--seconds", "9", "--model", "writer=unpriced"], [None, None, 9]),
        (["--tokens", "500"], [None, 500, None]),
        (["--budget", "7", "--tokens", "500"], [7, 500, None]),
    ],
)
def test_only_a_limit_on_spending_lifts_the_default_cap(cli, options, budget):
    done = cli("preview", "team.py", "hi", "--json", *options)
    assert list(done.json["budget"].values()) == budget


def test_a_limit_on_time_leaves_paid_tools_capped(cli, tmp_path):
    (tmp_path / "paid.py").write_text(
        "from retinue import role, tool\n"
        "@tool(price=0.01)\n"
        "def search() -> None: 'Searches.'\n"
        "@role(uses=[search])\n"
        "async def team(task, ctx): await ctx.call(search)\n"
    )
    done = cli("preview", str(tmp_path / "paid.py"), "hi", "--json", "--seconds", "9")
    assert done.json["budget"]["usd"] == 1


def test_a_pilot_pays_for_a_few_items_and_previews_the_rest(cli, provider):
    done = cli("preview", "team.py:readers", ITEMS, "--pilot", "5", "--budget", "0.1", "--json")
    bill, preview = provider.bill(), done.json
    (reader,) = preview["roles"]
    assert (done.code, bill.calls, preview["fan_outs"][0]["items"]) == (0, 5, 15)
    assert preview["pilot"]["cost"]["input_tokens"] == bill.input_tokens
    assert f"{bill.tokens:,} tokens" in done.err
    assert "1 run" in reader["basis"]
    assert reader["output_tokens"] == pytest.approx(3 * bill.output_tokens, rel=0.1)
    assert (preview["budget"]["usd"], preview["refusal"]) == (None, None)


def test_a_pilot_leads_with_the_whole_job_on_the_page_and_in_the_terminal(cli):
    pilot = "preview", "team.py:readers", ITEMS, "--pilot", "5", "--budget", "0.1"
    preview = cli(*pilot, "--json", "--html", "out.html").json
    paid, whole = preview["pilot"]["cost"]["usd"], preview["pilot"]["whole_job_usd"]
    assert whole == pytest.approx(paid + preview["usd"]["expected"])
    page = Path("out.html").read_text()
    assert f"The whole job of 20 items should cost about {format_usd(whole)}." in page
    assert f"(run {preview['pilot']['run']}) took {format_usd(paid)}" in page
    assert "The other 15 items should cost" in page
    assert "The whole job of 20 items should cost about $" in cli(*pilot).out


FUSSY = """
from retinue.testing import ModelError, ScriptedModel

def answer(prompt):
    is_bad = "bad" in prompt.turns[0].text
    return ModelError("secret", kind="rejected", maybe_billed=False) if is_bad else "ok"

fussy = Role("fussy", model=ScriptedModel(answer, price=Price(1, 2)))
kept = FanOut(fussy, width="full", on_error="keep")
nested = FanOut(Pipeline(role(lambda text: text.split(), name="split"), kept))
regrouped = Pipeline(role(lambda texts: texts[:2], name="two"), kept)
reordered = Pipeline(role(lambda texts: texts[::-1], name="reverse"), kept)
second = Pipeline(FanOut(role(lambda text: text, name="same")), kept)
"""


@pytest.mark.parametrize(
    ("team", "bad", "failures", "again"),
    [
        ("kept", 20, 5, 5),
        ("kept", 8, 2, 2),
        ("nested", 8, 4, 2),
        ("regrouped", 4, 1, 5),
        ("reordered", 8, 2, 5),
        ("second", 8, 2, 2),
    ],
)
def test_a_pilots_failures_are_warned_of_and_priced(cli, teams, team, bad, failures, again):
    teams(FUSSY)
    items = json.dumps(["bad bad"] * bad + ["fit fit"] * (20 - bad))
    pilot = "preview", f"team.py:{team}", items, "--pilot", "5", "--budget", "1"
    done = cli(*pilot, "--html", "out.html")
    page = Path("out.html").read_text()
    for text in " ".join(done.out.split()), page:
        assert f"The pilot had {counted(failures, 'failure')}, so this prices {again} of" in text
        assert "The whole job of 20 items" in text and "does not pay again" not in text
        assert f"The other 15 items and the {again} that the pilot left unfinished" in text
    assert "secret" in done.err and "secret" not in page
    if team == "kept":
        preview = cli(*pilot, "--json").json
        assert (preview["roles"][0]["tasks"], len(preview["warnings"])) == (15 + again, 1)


def test_a_pilots_other_warnings_are_not_lost(cli, teams):
    teams(
        FUSSY
        + """
@role(uses=[fussy])
async def calm(task, ctx):
    try:
        return await ctx.run(fussy, task)
    except Exception:
        return "none"

calmly = FanOut(calm)
"""
    )
    done = cli("preview", "team.py:calmly", "bad", "bad", "--pilot", "1", "--budget", "1", "--json")
    assert "The pilot had 1 warning" in done.json["warnings"][0] and "Warning: " in done.err


def test_a_pilot_that_its_budget_cannot_pay_for_gives_no_preview(cli, provider):
    done = cli("preview", "team.py:readers", ITEMS, "--pilot", "5", "--tokens", "10")
    assert (done.code, done.out, provider.bill().calls) == (3, "", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pilot", "5"], "needs --budget"),
        (["--pilot", "20", "--budget", "1"], "needs more than 20 items"),
        (["--pilot", "0", "--budget", "1"], "--pilot"),
        (["--pilot", "5", "--budget", "1", "--runs", "0"], "--runs"),
        (["--pilot", "5", "--budget", "1", "--fail-over", "-1"], "--fail-over"),
    ],
)
def test_bad_options_are_refused_before_the_pilot(refused, options, message):
    assert message in refused("preview", "team.py:readers", ITEMS, *options)


def test_a_pilot_spans_the_sizes_and_the_positions():
    sizes = [9, 1, 8, 2, 7, 3, 6, 4, 5]
    sample, rest = split_sample({size: "x" * size for size in sizes}, 3)
    assert (list(sample), list(rest)) == ([8, 2, 5], [9, 1, 7, 3, 6, 4])
    assert split_sample(list("abcdef"), 2) == (["b", "e"], ["a", "c", "d", "f"])
    assert split_sample(list("abcdef"), 2, again={1}) == (["b", "e"], ["a", "c", "d", "e", "f"])
