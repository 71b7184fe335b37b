"""How many requests the lanes' examples sort with no model call, and how many of those rightly.

    python -m benchmarks.intake FOLDER [--draws 10] [--embedder NAME]

FOLDER holds text_clinc150.jsonl, with a `text` and its `domain` on each line. The data is from
github.com/clinc/oos-eval (Larson and others, CC BY 3.0). Each domain is a lane. A seeded draw picks
its examples, and the rest of its requests are held out. The sorter's method and thresholds were
chosen on other data, Banking77.

The first draw is also sent through a service, whose model only counts its calls.
Exits with 1 unless, over all draws, the examples are sure of half and right on 95% of those.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fastapi.testclient import TestClient

from retinue import role
from retinue.memory.knowledge import MINILM
from retinue.memory.local_embedder import local_embedder
from retinue.service import Intake, Lane, Service
from retinue.service.examples import Sorter
from retinue.testing import ScriptedModel

EXAMPLES = 20
SURE, RIGHT = 0.5, 0.95


class CachedEmbedder:
    """Each text is in many draws, and is embedded once."""

    def __init__(self, name):
        real = local_embedder(name)
        self.unread_script = real.unread_script
        self._one = cache(lambda text: real.embed([text])[0])

    def embed(self, texts):
        return np.array([self._one(text) for text in texts])


class Tally(NamedTuple):
    requests: int
    sure: int
    right: int

    @classmethod
    def of(cls, sort, requests):
        chosen = [(sort(text), lane) for text, lane in requests]
        sure = sum(got is not None for got, _ in chosen)
        return cls(len(chosen), sure, sum(got == lane for got, lane in chosen))

    @classmethod
    def total(cls, tallies):
        return cls(*map(sum, zip(*tallies, strict=True)))

    @property
    def meets_target(self):
        return self.sure >= SURE * self.requests and self.right >= RIGHT * self.sure

    def __str__(self):
        share, right = self.sure / self.requests, self.right / max(self.sure, 1)
        return f"sure of {share:.1%} of {self.requests:,}, and right on {right:.1%} of those"


def draw(domains, seed, sizes):
    """Each lane's examples, and the other requests with their lanes."""
    dice, examples, held_out = random.Random(seed), {}, []
    for lane, size in zip(dice.sample(sorted(domains), len(sizes)), sizes, strict=True):
        texts = dice.sample(domains[lane], len(domains[lane]))
        examples[lane] = texts[:size]
        held_out += [(text, lane) for text in texts[size:]]
    return examples, held_out


def through_a_service(examples, held_out, embedder):
    """The tally, and the number of model calls."""
    model = ScriptedModel(lambda _: {"lane": min(examples), "confidence": 0})
    lanes = [Lane(role(lambda task: task, name=n), examples=each) for n, each in examples.items()]
    service = Service(lanes, intake=Intake(model, ask=False, embedder=embedder))
    with TestClient(service.app(None, ":memory:"), "http://127.0.0.1", client=("::1", 1)) as http:

        def sort(text):
            view = http.post("/runs?wait=60", json={"task": text}).raise_for_status().json()
            return view["lane"] if view["sorted_by"] == "examples" else None

        return Tally.of(sort, held_out), len(model.prompts)


def strangers(domains, seeds, embedder, lanes, *, has_lane):
    """Requests of the domains that have no examples. Any that is sorted is sorted wrongly."""
    own, others = [], []
    for seed in seeds:
        for absent in sorted(domains):
            rest = {name: texts for name, texts in domains.items() if name != absent}
            examples, held_out = draw(rest, f"{seed}{absent}", [EXAMPLES] * lanes)
            sort = Sorter(examples | ({absent: []} if has_lane else {}), embedder).sort
            own.append(Tally.of(sort, held_out))
            others.append((absent, Tally.of(sort, [(text, absent) for text in domains[absent]])))
    shares = {
        name: (tally := Tally.total(t for n, t in others if n == name)).sure / tally.requests
        for name in domains
    }
    total, worst = Tally.total(t for _, t in others), max(shares, key=shares.get)
    return (
        f"{total.sure / total.requests:.1%} of {total.requests:,} wrongly sorted (at worst "
        f"{shares[worst]:.1%}, of {worst}). Of the lanes' own: {Tally.total(own)}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--embedder", default=MINILM)
    options = parser.parse_args()
    domains, seeds = defaultdict(list), range(options.draws)
    for line in (options.folder / "text_clinc150.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        domains[row["domain"]].append(row["text"])
    embedder, count = CachedEmbedder(options.embedder), len(domains)

    def measure(sizes):
        draws = (draw(domains, seed, sizes) for seed in seeds)
        return [Tally.of(Sorter(examples, embedder).sort, rest) for examples, rest in draws]

    tallies = measure([EXAMPLES] * count)
    for seed, tally in enumerate(tallies):
        print(f"Draw {seed}: {tally}{'' if tally.meets_target else ' (below the target)'}.")
    print(f"All draws: {Tally.total(tallies)}.")
    served, calls = through_a_service(*draw(domains, 0, [EXAMPLES] * count), options.embedder)
    print(f"Draw 0 through a service: {served}. Model calls: {calls}.\n")

    for size in (3, 5, 10, 50):
        print(f"{size} examples a lane: {Tally.total(measure([size] * count))}.")
    uneven = [(5, 50)[n % 2] for n in range(count)]
    print(f"5 in half of the lanes and 50 in the rest: {Tally.total(measure(uneven))}.\n")

    for label, lanes, has_lane in [
        ("A domain with no lane, beside nine lanes", count - 1, False),
        ("A domain with no lane, beside one lane", 1, False),
        ("A lane with no examples, beside nine lanes", count - 1, True),
    ]:
        print(f"{label}: {strangers(domains, seeds, embedder, lanes, has_lane=has_lane)}.")
    return 0 if Tally.total(tallies).meets_target and served == tallies[0] else 1


if __name__ == "__main__":
    sys.exit(main())
