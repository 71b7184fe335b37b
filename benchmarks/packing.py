"""What packing does to a real 360M model's answers, measured by `retinue eval`.

    python -m benchmarks.packing FOLDER [OPTION...]

FOLDER is as for `benchmarks.extraction`. Each case is eight documents, which are read one, two and
eight to a prompt. The options, such as `--html FILE`, go to `retinue eval`.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.extraction import read_folder
from retinue.evaluation import Case
from scripts.services import llama_server

ROOT = Path(__file__).resolve().parents[1]
DOCUMENTS_A_CASE = 8

TEAMS = """
import sys
sys.path.append({root!r})

from benchmarks.extraction import make_reader
from retinue import FanOut

reader = make_reader({url!r})
full = FanOut(reader, width="full", on_error="keep")
packs_of_2 = FanOut(reader, width=4, on_error="keep")
packs_of_8 = FanOut(reader, width=1, on_error="keep")
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    given, options = parser.parse_known_args()
    heads, truth = read_folder(given.folder)
    names = list(heads)
    batches = (names[at : at + DOCUMENTS_A_CASE] for at in range(0, len(names), DOCUMENTS_A_CASE))
    cases = [
        Case({n: heads[n] for n in batch}, {n: truth[n] for n in batch}, name=f"from {batch[0]}")
        for batch in batches
    ]
    with llama_server() as server, tempfile.TemporaryDirectory() as scratch:
        teams, file = Path(scratch, "teams.py"), Path(scratch, "cases.jsonl")
        teams.write_text(TEAMS.format(root=str(ROOT), url=server.url), "utf-8")
        file.write_text("\n".join(case.to_json() for case in cases), "utf-8")
        command = [Path(sys.executable).with_name("retinue"), "eval", f"{teams}:full", file]
        command += ["--against", f"{teams}:packs_of_2", "--against", f"{teams}:packs_of_8"]
        command += ["--min-pass", "0", "--concurrency", "1", "--ray", "none", "--store", scratch]
        return subprocess.run([*command, *options], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
