"""The calibration error after 300 labels, on the other items of recorded answers.

    python -m benchmarks.calibration FOLDER [--splits 50]

FOLDER holds `plaut_*.jsonl`: token probabilities and grades of four models, from Ben Plaut's
llm-calibration-and-correctness-prediction (MIT). The error is the gap between confidence and
accuracy in ten bins of equal width, weighted by their items. The method was chosen on `arc`.
"""

from __future__ import annotations

import argparse
import json
import random
from pathlib import Path

import numpy as np

from retinue.learning.calibration import Calibration
from retinue.learning.evidence import Trial

LABELS, BINS, FLOOR = 300, 10, 0.85


def calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(bins))


def held_out(answers: list[tuple[float, int]], seed: int) -> tuple[float, int, int]:
    """The error, how many answers reach the floor, and how many of those are right."""
    drawn = random.Random(seed).sample(answers, len(answers))
    calibrated = Calibration.fit([Trial("", "", right, given) for given, right in drawn[:LABELS]])
    confidence = np.array([calibrated(given) for given, _ in drawn[LABELS:]])
    is_right = np.array([right for _, right in drawn[LABELS:]])
    passed = is_right[confidence >= FLOOR]
    return calibration_error(confidence, is_right), len(passed), int(passed.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=50)
    options = parser.parse_args()
    print(f"| Items | Model | Raw | Calibrated | Splits within 0.05 | Right at {FLOOR} |")
    for path in sorted(options.folder.glob("plaut_*.jsonl")):
        rows = [json.loads(line)["models"] for line in path.read_text().splitlines()]
        for model in (name for name, answer in rows[0].items() if "conf" in answer):
            given = (row[model] for row in rows if row.get(model, {}).get("conf") is not None)
            answers = [(each["conf"], each["correct"]) for each in given]
            confidence, is_right = np.array(answers).T
            errors, passed, right = np.array(
                [held_out(answers, n) for n in range(options.splits)]
            ).T
            share = f"{right.sum() / passed.sum():.0%}" if passed.sum() else "none pass"
            print(
                f"| {path.stem.removeprefix('plaut_')} | {model} "
                f"| {calibration_error(confidence, is_right):.3f} | {errors.mean():.3f} "
                f"| {(errors <= 0.05).sum()} of {options.splits} "
                f"| {is_right[confidence >= FLOOR].mean():.0%} raw, {share} calibrated |"
            )


if __name__ == "__main__":
    main()
