"""An installed copy runs a team away from the checkout.

Only Retinue is installed afresh. Its dependencies and the build back end are this environment's.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TEAM = """
import retinue
from retinue import Model, Pipeline, Price, Role, role

@role
def locate(text):
    return retinue.__file__

team = Pipeline(Role("writer", model=Model("m", base_url={url!r}, price=Price(1, 2))), locate)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """A repository of the files as they are now, committed or not."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ["git", "-C", folder, *(word for setting in settings for word in ("-c", setting))]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_team(package, tmp_path, provider, redis_url, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home, work = tmp_path / "venv", tmp_path / "work"
    venv.create(home, symlinks=True)
    # A folder named in a .pth file has its own .pth files ignored, so the checkout stays unseen.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    only_retinue = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    pip = [home / "bin/python", "-m", "pip", "install", "--no-compile", *only_retinue]
    run(*pip, package(tmp_path / "package"))

    work.mkdir()
    (work / "team.py").write_text(TEAM.format(url=provider.url))
    # Redis and the page need the files of the package that are not Python.
    options = ["--ray", "none", "--store", redis_url, "--html", "run.html", "--json"]
    result = json.loads(run(home / "bin/retinue", "run", "team.py", "hi", *options, cwd=work))
    assert Path(result["output"]) == site / "retinue/__init__.py"
    assert result["cost"]["input_tokens"] == provider.bill().input_tokens > 0
    assert result["id"] in (work / "run.html").read_text()
