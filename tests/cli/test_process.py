"""The installed command, in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

RETINUE = str(Path(sys.executable).with_name("retinue"))

SIBLING = """
from __future__ import annotations
from pydantic import BaseModel

class Clause(BaseModel):
    quote: str
"""
ON_RAY = '''
from __future__ import annotations
import atexit, os, sys
from pydantic import BaseModel
from clauses import Clause
from retinue import Context, role, tool

atexit.register(print, "leaving")

class Finding(BaseModel):
    clause: Clause
    parent: int

@tool
def find(clause: Clause) -> Finding:
    """Finds."""
    print("finding")
    return Finding(clause=clause, parent=os.getppid())

@role(uses=[find])
async def team(clause: Clause, ctx: Context) -> Finding:
    finding = await ctx.call(find, clause)
    assert isinstance(finding, Finding) and isinstance(finding.clause, Clause)
    return finding
'''


def retinue(*arguments, **options):
    return subprocess.run([RETINUE, *arguments], capture_output=True, text=True, **options)


def test_help_and_version_do_not_load_the_library():
    done = retinue("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "preview" in done.stdout
    assert "typer" in imported
    assert not imported & {"ray", "numpy", "httpx", "retinue.coordinator"}
    assert retinue("--version").stdout == f"retinue {version('retinue')}\n"


def test_a_team_file_named_like_a_standard_module_reaches_an_actor(write):
    write("clauses.py", SIBLING)
    done = retinue("run", write("sqlite3.py", ON_RAY), '{"quote": "é"}', "--json")
    assert done.returncode == 0, done.stderr
    output = json.loads(done.stdout)["output"]
    assert output["clause"] == {"quote": "é"}
    assert output["parent"] != os.getpid()


def test_a_terminal_shows_progress_and_ctrl_c_leaves_a_run_to_resume(cli, teams, provider):
    teams("""
        import asyncio, os

        @role
        async def gate(text):
            while not os.path.exists("open"):
                await asyncio.sleep(0.01)
            return "\\x1b]0;title\\x07"

        chain = Pipeline(team, gate)
    """)

    def on_a_terminal(*arguments, interrupt_at=None):
        ours, theirs = os.openpty()
        command = [RETINUE, *arguments, "--ray", "none"]
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80"}
        process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        seen = b""
        try:
            with suppress(OSError):  # how Linux reports that the other end has closed
                while chunk := os.read(ours, 65536):
                    seen += chunk
                    if interrupt_at and re.search(interrupt_at, seen):
                        process.send_signal(signal.SIGINT)
                        interrupt_at = None
            return process.wait(), seen.decode()
        finally:
            process.kill()
            os.close(ours)

    arguments = "run", "team.py:chain", "hi", "--run-id", "r", "--budget", "2"
    code, screen = on_a_terminal(*arguments, interrupt_at=rb"gate +1 +0")
    assert code == 130
    assert f"of $2.00, and {provider.bill().tokens} tokens" in screen
    assert "retinue resume r --ray none" in screen
    assert "Traceback" not in screen
    assert cli("show", "r", "--json").json["status"] == "cancelled"

    Path("open").touch()
    code, screen = on_a_terminal("resume", "r")
    assert (code, provider.bill().calls) == (0, 1)
    assert r"\x1b]0;title\x07" in screen
