import subprocess
import sys

import pytest

from scripts import check_layers
from scripts.check_layers import SOURCE, violations

IN_FUNCTION = "class Team:\n async def run(self):\n  from retinue.cli import main"
FOR_TYPES = "if TYPE_CHECKING:\n from retinue.cli import main"


def check(folder, name, code):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(code)
    return violations(folder)


def test_the_library_keeps_its_layers():
    assert violations(SOURCE) == []


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("cost/guard.py", "from retinue.store.base import Store"),
        ("cost/guard.py", "from retinue import protocol"),
        ("cost/guard.py", "from . import money\nfrom ..store import base"),
        ("cost/guard.py", "import tools, other.roles, retinue_plugin.cli"),
        ("cost/deep/guard.py", "from .. import models"),
        ("__init__.py", "from retinue.cli import main"),
        ("testing.py", "from retinue import Role"),
        ("roles/team.py", IN_FUNCTION),
        ("cost/preview.py", FOR_TYPES),
        ("coordinator/run.py", "if typing.TYPE_CHECKING:\n import retinue.reports"),
    ],
)
def test_allowed_imports(tmp_path, name, code):
    assert check(tmp_path, name, code) == []


@pytest.mark.parametrize(
    ("name", "code", "imported"),
    [
        ("cost/guard.py", "import os, retinue.models", "retinue.models"),
        ("cost/guard.py", "from retinue.roles.team import Team", "retinue.roles.team.Team"),
        ("cost/guard.py", "from .. import store, tools", "retinue.tools"),
        ("cost/__init__.py", "from ..models import Model", "retinue.models.Model"),
        ("cost/deep/guard.py", "from ... import cli", "retinue.cli"),
        ("cli/main.py", "import retinue", "retinue"),
        ("cli/main.py", "from retinue import Role", "retinue.Role"),
        ("cli/main.py", "import retinue.testing", "retinue.testing"),
        ("roles/loop.py", IN_FUNCTION, "retinue.cli.main"),
        ("tools/team.py", FOR_TYPES, "retinue.cli.main"),
        ("roles/team.py", "import retinue.cli", "retinue.cli"),
        ("roles/team.py", "class Team:\n import retinue.cli", "retinue.cli"),
        ("roles/team.py", "if DEBUG:\n import retinue.cli", "retinue.cli"),
        ("roles/team.py", f"{FOR_TYPES}\nelse:\n import retinue.service", "retinue.service"),
    ],
)
def test_forbidden_imports_are_named_with_their_line(tmp_path, name, code, imported):
    line, layer = len(code.splitlines()), name.partition("/")[0]
    assert check(tmp_path, name, code) == [f"{name}:{line}: {layer} may not import {imported}"]


@pytest.mark.parametrize("name", ["utils/__init__.py", "utils.py"])
def test_an_unknown_package_is_an_error(tmp_path, name):
    (message,) = check(tmp_path, name, "")
    assert "utils is not one of the LAYERS" in message


def test_an_empty_folder_does_not_pass(tmp_path):
    assert violations(tmp_path) == [f"{tmp_path}: no Python files to check"]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [("import retinue.cli", 1), ("import os", 0)])
def test_the_command_fails_on_a_violation(tmp_path, code, status):
    expected = check(tmp_path, "store/base.py", code)
    command = [sys.executable, check_layers.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()) == (status, expected)
