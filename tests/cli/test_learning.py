"""`retinue ask-again` and `retinue learning`, and what `retinue stats` shows of it."""

LEARNER = """
from retinue import Planner, Template
from retinue.testing import ScriptedModel

picker = ScriptedModel(lambda _: {"choice": {"action": "a", "variables": {}}})
ways = [Template(name, description="Answers.", result=name) for name in "ab"]
learner = Planner(Role("lead", model=picker, learn=True), templates=ways)
"""


def test_ask_again_makes_a_run_that_can_be_asked_again(cli, refused):
    first = cli("run", "team.py", "Write.", "--budget", "0.5", "--json").json
    second = cli("ask-again", first["id"], "Too long.", "--ray", "none", "--json").json
    assert (second["status"], second["preview"]["budget"]["usd"]) == ("completed", 0.5)
    assert "Too long." in cli("show", second["id"], "--transcript").out
    assert cli("feedback", first["id"], "--json").json[0]["score"] == 0
    assert cli("ask-again", second["id"], "Still.", "--ray", "none").code == 0
    assert "Say in a comment" in refused("ask-again", first["id"], "", "--ray", "none")


def test_learning_is_shown_frozen_and_reset(cli, teams, refused):
    teams(LEARNER)
    assert "There is no store" in refused("learning", "freeze")
    cli("run", "team.py:learner", "Help.", "--caller", '{"tenant": "acme"}')
    assert "frozen for 'acme'" in cli("learning", "freeze", "--tenant", "acme").err
    assert "Learned for acme (frozen)" in cli("stats").out
    cli("learning", "unfreeze")
    assert {each["frozen"] for each in cli("stats", "--json").json["learned"]} == {False}
    assert "for 0 tenants" in cli("learning", "reset", "--tenant", "acne").err
    assert "for 1 tenant." in cli("learning", "reset").err
    assert "Learned" not in cli("stats").out
