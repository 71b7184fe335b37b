import pytest

from tests.cli.conftest import cli, refused, teams, write  # noqa: F401
from tests.monitoring.support import tree_of
from tests.monitoring.test_metrics import total

# ruff: noqa: F811

SHOP = """
@tool
def stock(item: str) -> int:
    '''How many there are.'''
    return 3

@role(uses=[stock])
async def shop(task: str, ctx):
    return await ctx.call(stock, task)
"""


def test_stats_cover_runs_that_nothing_watched(cli, provider):
    assert "No run" in cli("stats").out
    cli("run", "team.py", "a"), cli("run", "team.py:echo", "a")

    shown = cli("stats").out
    assert "2 runs: 2 completed" in shown
    assert "stand-in" in shown
    assert cli("stats", "--json", "--team", "echo", "--since", "1h").json["runs"] == 1
    for _ in range(2):
        assert total(cli("stats", "--prometheus").out, "tokens_total") == provider.bill().tokens


def test_feedback_is_given_and_listed_as_text(cli):
    run = cli("run", "team.py", "a", "--json").json["id"]
    given = cli("feedback", run, "Bad", "--comment", "[red]\x1b[2J\nx", "--json").json
    cli("feedback", run, "0.75", "--about", "role:writer")

    assert (given["score"], given["about"]) == (0, "role:writer")
    _, first, second = cli("feedback", run).out.splitlines()
    assert first.endswith(r"role:writer (inferred)  [red]\x1b[2J\nx")
    assert second.endswith("0.75  role:writer")


def test_a_switch_stops_a_tool_and_an_alert_notices(cli, teams, listener):
    teams(SHOP)
    check = ("stats", "--last", "1", "--alert", "success_rate<1", "--safe-mode")
    assert cli("run", "team.py:shop", "a").code == cli(*check).code == 0
    assert cli("switch", "stock", "OFF", "--json").json == {"safe-mode": False, "stock": False}
    assert "switched_off" in cli("run", "team.py:shop", "a").err

    done = cli(*check, "--webhook", listener.url)
    assert (done.code, len(listener.posted)) == (1, 1)
    assert "Crossed: success_rate is 0.0%" in done.err
    assert cli("switch", "stock", "on").out.split() == ["switch", "position", "safe-mode", "on"]


def test_an_alert_with_too_few_runs_says_that_it_was_not_checked(cli):
    cli("run", "team.py:echo", "a")
    assert "Not checked: success_rate has 1 of the 20" in cli("stats", "--alert=success_rate<1").err
    rules = ("--alert", "success_rate<1", "--alert", "tool_availability of tool:stcok < 1")
    done = cli("stats", "--prometheus", "--last", "1", *rules)
    assert done.err.count("Not checked") == done.err.count("tool:stcok has 0 of the 1") == 1


def test_a_variable_turns_tracing_on(cli, listener, monkeypatch):
    monkeypatch.setenv("RETINUE_OTLP", listener.url)
    monkeypatch.setenv("RETINUE_OTLP_CONTENT", "true")
    assert cli("run", "team.py", "Write to ada@example.org").code == 0

    agent = ("invoke_agent writer", [("chat stand-in", [])])
    assert tree_of(listener.spans) == ("invoke_workflow writer", [agent])
    assert "Write to [email]" in listener.spans[0].attributes["gen_ai.input.messages"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats", "--since", "lately"], "--since takes an age"),
        (["stats", "--alert", "speed > 3"], "no metric 'speed'"),
        (["stats", "--safe-mode"], "needs an --alert"),
        (["stats", "--prometheus", "--json"], "Choose one"),
        (["feedback", "r", "great"], "good, bad, or a number"),
        (["feedback", "r", "--comment", "x"], "Give a score"),
        (["feedback", "r", "good"], "no run 'r'"),
        (["switch", "safe-mode"], "Say on or off"),
        (["switch", "safe-mode", "on", "--store", "elsewhere"], "no store at"),
    ],
)
def test_a_mistake_gets_one_line(refused, arguments, message):
    assert message in refused(*arguments)
