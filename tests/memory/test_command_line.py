"""`retinue memory`, and the flags that give a run its user and its conversation."""

import pytest

from tests.cli.conftest import cli, refused, teams, write  # noqa: F401
from tests.memory.helpers import POLICIES, REFUND

# ruff: noqa: F811


def test_adding_is_safe_to_repeat_from_any_folder(cli, write, monkeypatch):
    for name, text in POLICIES.items():
        write(f"docs/{name}", text)
    write("docs/logo.png", b"\x89PNG\0")
    first = cli("memory", "add", "policies", "docs")
    assert (first.code, first.out) == (0, "Read 2 files, and added 2 new passages to policies.\n")
    assert "Left out 1 file" in first.err
    monkeypatch.chdir("docs")
    as_windows_saves_it = "\ufeff" + POLICIES["refunds.md"].replace("\n", "\r\n")
    write("refunds.md", as_windows_saves_it)
    assert "added 0 new" in cli("memory", "add", "policies", "./refunds.md", "shipping.md").out
    write("refunds.md", POLICIES["refunds.md"].replace("thirty", "sixty"))
    assert "added 1 new" in cli("memory", "add", "policies", ".").out
    (found,) = cli("memory", "search", "policies", REFUND, "--json").json
    assert "sixty" in found["text"]
    nothing = cli("memory", "search", "policies", "Who composed the Magic Flute?")
    assert (nothing.code, nothing.out) == (1, "")


def test_a_user_is_remembered_and_forgotten(cli, teams, write, provider):
    teams("""
        from retinue import Knowledge, Memory
        notes = Knowledge("notes", location="elsewhere")
        team = Role("helper", model=model, memory=Memory(conversation=True, knowledge=notes))
    """)
    provider.reset(keep_requests=True)
    chat, base = ["--user", "ada", "--conversation", "c"], "team.py:notes"
    write("mine.md", POLICIES["refunds.md"])
    assert cli("memory", "add", base, "mine.md", "--user", "ada", "--meta", "kind=own").code == 0
    assert cli("memory", "search", base, REFUND).code == 1
    assert cli("memory", "search", base, REFUND, "--user", "ada", "--meta", "kind=x").code == 1
    assert "thirty days" in cli("memory", "search", base, REFUND, "--user", "ada").out
    for text in ("I live in Oslo.", REFUND):
        assert cli("run", "team.py", text, *chat).code == 0
    prompt = provider.bill().requests[-1]["messages"][-1]["content"]
    assert "Oslo" in prompt
    assert '"source":"mine.md"' in prompt
    alone, chatting = (cli("preview", "team.py", "Hi", "--json", *more).json for more in ([], chat))
    assert chatting["tokens"]["ceiling"] > alone["tokens"]["ceiling"]

    assert cli("memory", "forget", "ada").out == "Erased ada from memory, and deleted 2 runs.\n"
    cli("run", "team.py", REFUND, *chat)
    assert provider.bill().requests[-1]["messages"][-1]["content"] == REFUND


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["add", "policies", "good.md", "missing.md"], "no file or folder missing.md"),
        (["add", "policies", "good.md", "binary.md"], "binary.md is not UTF-8"),
        (["add", "good.md", "good.md"], "A knowledge base is named"),
        (["search", "team.py:team", "Hi"], "no Knowledge called 'team'"),
        (["forget", ""], "A user is named"),
        (["forget", "ada", "--store", "mistyped"], "There is no store at"),
        (["search", "policies", "Hi", "--store", "mistyped"], "There is no store at"),
    ],
)
def test_bad_input_is_refused(arguments, problem, refused, write):
    write("good.md", "Text")
    write("binary.md", b"\xff\xfe\0")
    assert problem in refused("memory", *arguments)
