"""The tutorial and the guides can be followed as written, with the installed command.

A block with `title="NAME"` is saved as that file. One with `title="NAME, continued"` is added to
it and run. Every `sh` block is run, and prints what the `text` block after it shows. It exits with
0, unless that block shows a run that stopped. A `bash` block is not run: it may install or spend.
"""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openpyxl
import pytest

from tests.test_docs import FENCE, ROOT, is_shown, shown_after

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

TITLE = re.compile(r'[^\n]* title="(?P<name>[^",]+)(?P<continued>, continued)?"')
EXIT_CODES = {"over_budget": 3, "waiting": 5}
UNSEEN = re.compile("\\N{BYTE ORDER MARK}|\\x1b\\[0m|\\r(?=\\r)")


@pytest.fixture(autouse=True)
def terminal(monkeypatch, tmp_path):
    """An empty folder, with this Python active. There is no key, so no provider can be called."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RETINUE_STORE")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TERM", "dumb")  # no colours, and no progress that redraws itself
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def in_a_terminal(commands):
    """The exit code, and what a reader would see, which differs from what a pipe gets."""
    screen, device = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": device, "stderr": device}
    seen = b""
    with subprocess.Popen(["bash", "-ec", commands], **streams) as shell:
        os.close(device)
        with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux's end of file
            while chunk := file.read(4096):
                seen += chunk
    return shell.returncode, UNSEEN.sub("", seen.decode())


@contextmanager
def serving(command):
    """Gives the line in which the server says that it is ready."""
    with subprocess.Popen(shlex.split(command), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next((line for line in server.stderr if line.startswith("Serving")), "")
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate(timeout=60)


def follow(text):
    printed, unshown = "", []
    with ExitStack() as servers:
        for block in FENCE.finditer(text):
            code = block["code"]
            if title := TITLE.match(block[0]):
                with open(title["name"], "a" if title["continued"] else "w") as file:
                    file.write(code)
                if not title["continued"]:
                    continue
                code = f"python {title['name']}"
            elif block["language"] != "sh":
                continue
            if code.startswith("retinue serve"):
                printed = servers.enter_context(serving(code))
            else:
                if "/RUN/" in code:
                    code = code.replace("/RUN/", f"/{json.loads(printed)['id']}/")
                status, printed = in_a_terminal(code)
                stop = re.match(r"Run .+: (over_budget|waiting)", shown_after(block))
                assert status == (EXIT_CODES[stop[1]] if stop else 0), code + printed
            if not is_shown(printed, shown_after(block)):
                unshown.append(f"{code.strip()} printed:\n{printed}")
    if unshown:
        pytest.fail("\n".join(unshown), pytrace=False)


def test_the_tutorial_needs_no_key():
    follow(read("tutorial.md"))
    assert "5 customers are happy" in Path("report.html").read_text()


def test_the_bulk_guide_pays_once_for_each_row(provider):
    text = read("bulk-jobs.md")
    hosted, stand_in = re.findall(r"^model = .+", text, re.M)
    follow(text.replace(hosted, stand_in).replace("http://127.0.0.1:8000/v1", provider.url))
    heading, *rows = openpyxl.load_workbook("labelled.xlsx").active.values
    assert heading == ("id", "customer", "text", "topic", "urgent", "error")
    assert [row[0] for row in rows] == [f"{number:03}" for number in range(1, 11)]
    assert provider.bill().calls == len(rows) + 2
    assert Path("summary.txt").read_text()


def test_the_support_guide_refunds_after_approval(provider, monkeypatch, tmp_path):
    def refund(number):
        plan = {"choice": {"action": "refund", "variables": {"number": number}}}
        return [json.dumps({"answer": "refund"}), json.dumps(plan)]

    def advice(text):
        return [json.dumps({"answer": "question"}), json.dumps({"answer": text, "confidence": 0.9})]

    sorry = "I am sorry. We refund damaged goods, and you need not send the kettle back."
    how_long = "The money reaches your card within five working days."
    replies = [*advice(sorry), *advice(how_long), *refund(12345), refund(30001)[1]]
    provider.reset(replies=[{"content": reply} for reply in replies])
    monkeypatch.setenv("RETINUE_MODEL", "stand-in")
    monkeypatch.setenv("RETINUE_BASE_URL", provider.url)
    monkeypatch.setenv("ORDERS_DATABASE", str(tmp_path / "orders.sqlite"))
    example = Path(shutil.copytree(ROOT / "examples", "examples"), "support.py")
    address = 'base_url=os.getenv("RETINUE_BASE_URL")'
    priced = example.read_text().replace(address, f"{address}, price=Price(1, 4)")
    example.write_text(priced.replace("    Planner,", "    Planner,\n    Price,"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    text = read("support-service.md")
    assert FENCE.search(text, text.index("```py\n"))["code"] in example.read_text()
    follow(re.sub(r"\b8000\b", str(port), text))
    assert provider.bill().calls == len(replies)


@pytest.mark.parametrize(
    ("command", "problem"), [("echo b", pytest.fail.Exception), ("echo a; exit 3", AssertionError)]
)
def test_other_output_or_another_exit_code_fails(command, problem):
    with pytest.raises(problem):
        follow(f"```sh\n{command}\n```\n\n```text\na\n```\n")
