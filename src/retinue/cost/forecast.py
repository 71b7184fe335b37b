"""Predict one task of one role by replaying its past tasks on the new first prompt."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SCENARIOS = 200
Samples = NDArray[np.float64]


@dataclass(frozen=True)
class PastTasks:
    """Totals for each past task, in arrays of equal length, oldest first."""

    first_prompt: Samples
    calls: Samples
    input_tokens: Samples
    output_tokens: Samples
    cut_short: NDArray[np.bool_]


@dataclass(frozen=True)
class Scenarios:
    """Equally likely outcomes of one task, sorted by total tokens."""

    calls: Samples
    input_tokens: Samples
    output_tokens: Samples
    source: NDArray[np.intp]


def forecast(past: PastTasks, first_prompt: float) -> Scenarios:
    """Predict a task whose first prompt has `first_prompt` tokens."""
    replayed = past.input_tokens + past.calls * (first_prompt - past.first_prompt)
    inputs = np.maximum(replayed, first_prompt)
    order = np.argsort(inputs + past.output_tokens, kind="stable")
    source = order[np.arange(SCENARIOS) * len(order) // SCENARIOS]
    return Scenarios(past.calls[source], inputs[source], past.output_tokens[source], source)
