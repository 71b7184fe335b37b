"""Turns a model's own confidence into the share of such answers that were right."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retinue.learning.evidence import Trial

MIN_LABELS = 30

_LEAST_DOUBT = 1e-6
_LEAST_CHANCE = 1e-30
"""The probability of an answer is a product over its tokens, so it can be tiny."""
_RIDGE = 1e-3
_NEWTON_STEPS = 30


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: a logistic curve over the log-odds of the confidence."""

    level: float
    slope: float
    lowest: float
    """The least confidence that has a label."""
    bounds: tuple[float, float]
    """A confidence is held within them: short of 0 and 1, and not above every label."""
    has_praise: bool
    """Whether any label says that an answer was right."""

    @classmethod
    def fit(cls, labels: Sequence[Trial]) -> Calibration | None:
        """None until there are enough labels."""
        if len(labels) < MIN_LABELS:
            return None
        given = [each.confidence or 0 for each in labels]
        least = _edge(given, _LEAST_CHANCE)
        most = min(1 - _edge([1 - each for each in given], _LEAST_DOUBT), max(least, *given))
        odds = np.array([_log_odds(each, least, most) for each in given])
        is_right = np.array([each.outcome >= 0.5 for each in labels])
        # Platt's targets stop short of 0 and 1, by as much as so few labels leave open.
        right, wrong = int(is_right.sum()), int((~is_right).sum())
        targets = np.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2))

        features, weights = np.column_stack([np.ones(len(odds)), odds]), np.zeros(2)
        for _ in range(_NEWTON_STEPS):
            chances = (1 + np.tanh(features @ weights / 2)) / 2
            curvature = (features.T * (chances * (1 - chances))) @ features + _RIDGE * np.eye(2)
            weights -= np.linalg.solve(curvature, features.T @ (chances - targets))
        if not weights[1] > 0:  # the confidence says nothing, so every answer gets the average
            weights = np.array([_log_odds(float(targets.mean()), 0, 1), 0])
        return cls(float(weights[0]), float(weights[1]), min(given), (least, most), right > 0)

    def __call__(self, confidence: float) -> float:
        odds = self.level + self.slope * _log_odds(confidence, *self.bounds)
        calibrated = (1 + math.tanh(odds / 2)) / 2
        # Answers below the floor seldom get labels, so nothing there may be talked up.
        return min(calibrated, confidence) if confidence < self.lowest else calibrated


def _edge(distances: Sequence[float], least: float) -> float:
    """A stated 1.0 lies just beyond 0.99, and a probability of 1.0 beyond 0.999999."""
    return max(min([0.01, *filter(None, distances)]) / 2, least)


def _log_odds(chance: float, least: float, most: float) -> float:
    chance = min(max(chance, least), most)
    return math.log(chance / (1 - chance))
