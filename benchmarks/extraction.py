"""A real 360M model extracts header fields on Ray, and a pilot predicts what the rest will use.

    python -m benchmarks.extraction FOLDER

FOLDER holds text files and `truth.json`: {"documents": {FILE: {"title", "status", "type"}}}.
A field is right only if it equals the truth exactly, and a failed document has none right.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel

from retinue import Failed, FanOut, Limits, Model, Price, Role, Runtime
from scripts.services import llama_server

HEAD_CHARACTERS = 600
PATIENCE = 1800
PILOT = 5
LEAST_RIGHT = 0.85
MOST_ERROR = 0.10

INSTRUCTIONS = """\
Copy what follows "Title:", "Status:" and "Type:" in the document's header, letter for letter, \
with the same capitals. Ignore the text below the header. For example:

Title: Rules for naming a branch
Status: Under Review
Type: House Style

{"title": "Rules for naming a branch", "status": "Under Review", "type": "House Style"}"""


class Header(BaseModel):
    title: str
    status: str
    type: str


def make_reader(url: str) -> Role[Header]:
    model = Model(
        "SmolLM2-360M-Instruct",
        base_url=url,
        price=Price(input=0, output=0),
        context_window=4096,
        max_concurrency=2,
        timeout=PATIENCE,
        settings={"temperature": 0},
    )
    return Role(
        "reader",
        model=model,
        instructions=INSTRUCTIONS,
        output=Header,
        limits=Limits(output_tokens=96, seconds=PATIENCE),
    )


def read_folder(folder: Path) -> tuple[dict[str, str], dict[str, Header]]:
    try:
        listed = json.loads((folder / "truth.json").read_bytes())["documents"]
        truth = {name: Header.model_validate(listed[name]) for name in sorted(listed)}
        heads = {name: (folder / name).read_text("utf-8")[:HEAD_CHARACTERS] for name in truth}
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"Cannot read {folder}: {type(error).__name__}: {error}")
    if len(heads) <= PILOT:
        sys.exit(f"{folder} needs more than the pilot's {PILOT} documents.")
    return heads, truth


def count_right(answers: dict[str, Header | Failed], truth: dict[str, Header]) -> int:
    right = 0
    for name, header in truth.items():
        for field, wanted in header:
            given = getattr(answers[name], field, answers[name])
            right += given == wanted
            if given != wanted:
                print(f"{name}: {field} is {wanted!r}, not {given!r}")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    heads, truth = read_folder(parser.parse_args().folder)
    names = list(heads)
    middles = (names[(2 * n + 1) * len(names) // (2 * PILOT)] for n in range(PILOT))
    sample = {name: heads[name] for name in middles}
    rest = {name: head for name, head in heads.items() if name not in sample}

    with (
        llama_server() as server,
        tempfile.TemporaryDirectory() as store,
        Runtime(store=store) as runtime,
    ):
        # A model this small cannot be trusted with several documents in one prompt.
        team = FanOut(make_reader(server.url), width="full", on_error="keep")
        unlearned = team.preview(rest, runtime=runtime).tokens
        pilot = team.run(sample, runtime=runtime)
        learned = team.preview(rest, runtime=runtime).tokens
        run = team.run(rest, runtime=runtime)
        right = count_right(pilot.output | run.output, truth)

    fields, actual = len(truth) * len(Header.model_fields), run.cost.tokens
    print(f"Fields right: {right} of {fields}, {right / fields:.1%} (target {LEAST_RIGHT:.0%})")
    print(f"Tokens for the {len(rest)} documents after the pilot: {actual:,}")
    for basis, tokens in (("no history", unlearned), (f"a pilot of {PILOT}", learned)):
        print(
            f"  expected from {basis}: {tokens.expected:,.0f} ({tokens.expected / actual - 1:+.1%})"
            f", range {tokens.low:,.0f} to {tokens.high:,.0f}"
        )
    if right / fields < LEAST_RIGHT:
        sys.exit("Too few fields are right.")
    if abs(learned.expected / actual - 1) > MOST_ERROR:
        sys.exit(f"The pilot's estimate is more than {MOST_ERROR:.0%} out.")


if __name__ == "__main__":
    main()
