"""Retinue beside its peers, on three workloads, in one run.

    python -m benchmarks.speed [--url BASE_URL] [--repeats N] [--write]

`--write` replaces the table in docs/performance.md. Run it on an idle machine.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders.environments import ROOT, run_python
from scripts.services import redis_server
from tests.support import provider

WORKLOADS = ("burst", "wide", "chain")
ON_SQLITE, ON_REDIS = "Retinue on Ray, SQLite", "Retinue on Ray, Redis"
IN_PROCESS = "Retinue in-process, SQLite"
LANGGRAPH, CHECKPOINTED = "LangGraph 1.3.6", "LangGraph with SQLite checkpoints"
FLOOR = "Bare aiohttp: the floor"


def contenders(folder, redis_url):
    return {
        ON_SQLITE: ("retinue", "local", folder / "on-ray"),
        ON_REDIS: ("retinue", "local", redis_url),
        IN_PROCESS: ("retinue", "none", folder / "in-process"),
        "AutoGen 0.7.5, bare agents": ("autogen",),
        "OpenAI Agents 0.28": ("openai_agents",),
        LANGGRAPH: ("langgraph",),
        CHECKPOINTED: ("langgraph", folder / "checkpoints.sqlite"),
        "Pydantic AI 2.82": ("pydantic_ai",),
        FLOOR: ("aiohttp",),
    }


def time_contender(name, url, workloads, *options):
    """The seconds of each workload, timed in the contender's own environment."""
    module = f"benchmarks.contenders.in_{name}"
    printed = run_python(name, "-m", module, url, ",".join(workloads), *options)
    return json.loads(printed.splitlines()[-1])


def one_round(url, only):
    """Every contender once, each with an empty store."""
    with tempfile.TemporaryDirectory() as folder, redis_server() as redis:
        seconds = {}
        for label, (name, *options) in contenders(Path(folder), redis.url).items():
            if re.search(only, label):
                seconds[label] = time_contender(name, url, WORKLOADS, *options)
                print(label, seconds[label], file=sys.stderr)
        return seconds


def targets(seconds):
    peers = [label for label in seconds if "Retinue" not in label and label != FLOOR]
    for ours in (ON_SQLITE, ON_REDIS):
        for workload in ("burst", "wide"):
            yield ours, workload, min(peers, key=lambda peer: seconds[peer][workload]), 2
        yield ours, "chain", CHECKPOINTED, 1.5
    yield IN_PROCESS, "chain", LANGGRAPH, 1


def tables(seconds):
    lines = ["| Seconds | " + " | ".join(WORKLOADS) + " |", "|---|---:|---:|---:|"]
    for label, row in seconds.items():
        lines.append(f"| {label} | " + " | ".join(f"{row[name]:.2f}" for name in WORKLOADS) + " |")
    if len(seconds) < len(contenders(Path(), "")):
        return "\n".join(lines)
    lines += ["", "| | Workload | Against | Times as fast | Target |", "|---|---|---|---:|---|"]
    for ours, workload, peer, target in targets(seconds):
        ratio = seconds[peer][workload] / seconds[ours][workload]
        verdict = "met" if ratio >= target else "**missed**"
        lines.append(f"| {ours} | {workload} | {peer} | {ratio:.2f} | {target:g}: {verdict} |")
    return "\n".join(lines)


def write_section(name, text):
    page = ROOT / "docs" / "performance.md"
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a stand-in provider that is already running")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the contenders to run")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        url = options.url or stack.enter_context(provider.start()).url
        rounds = [one_round(url, options.only) for _ in range(options.repeats)]
    medians = {
        label: {name: statistics.median(each[label][name] for each in rounds) for name in WORKLOADS}
        for label in rounds[0]
    }
    print(text := tables(medians))
    if options.write:
        write_section("speed", text)


if __name__ == "__main__":
    main()
