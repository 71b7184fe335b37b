import importlib.util
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("team_file.py").read_text()


def load_by_path(path, monkeypatch, source=SOURCE):
    """Imports a team file from a folder that is on nobody's `sys.path`."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module
