"""Predict one task of one role from its past tasks.

1. Replay. Each past task is moved to the new first prompt, keeping its own luck. Three trends say
   how: the output of a call and the number of calls follow powers of the prompt's size, and later
   calls send some share of the prompt again. Until the history shows otherwise, the powers are 0
   and the share is 1. A task's trends are fitted to the other tasks (as in the jackknife+), so
   fitting them does not narrow the range.
2. Rank. The i-th smallest of n replays stands at probability i / (n + 1), the chance that a new
   task falls below it. A task that was cut short hands its probability on to the larger ones
   (Herd-Johnson, the (n + 1) form of Kaplan-Meier).
3. Fill in. Scenarios are interpolated between the replays. Exponential tails lie beyond the
   smallest and the largest, and are what makes the range of a short history wide.
4. Keep the mean. The last two steps lean towards the extremes, and replays can be biased, which
   would skew the total of a batch. So the top tenth is scaled until the mean is that of the
   replays, corrected by how far off they are when tried on the history's own prompts.

`benchmarks/estimator.py` measures the result on recorded runs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SCENARIOS = 200
Samples = NDArray[np.float64]

_LEVELS = (np.arange(SCENARIOS) + 0.5) / SCENARIOS
_HIGH = SCENARIOS * 9 // 10  # the last scenario that the 90th percentile depends on
_CHECKS = 10  # how many prompts stand for the history when replays are checked against it
_LIKELY_SLOPE = 0.4  # how far a trend is expected to be from its default, before any evidence
_STRONG_EVIDENCE = 10.0  # the squared t statistic at which even an unlikely trend is half believed
LIKELY_SPREAD = 0.8  # the variation assumed around a lone past task, as a share of its size
_TINY = 1e-9


@dataclass(frozen=True)
class PastTasks:
    """Totals for each of one or more past tasks, in arrays of equal length, oldest first."""

    first_prompt: Samples
    calls: Samples
    input_tokens: Samples
    output_tokens: Samples
    cut_short: NDArray[np.bool_]
    """A limit or a budget ended the task, so its totals are lower bounds."""


@dataclass(frozen=True)
class Scenarios:
    """Equally likely outcomes of one task, sorted by total tokens.

    The i-th stands at probability (i + 0.5) / SCENARIOS. Counts need not be whole numbers.
    """

    calls: Samples
    input_tokens: Samples
    output_tokens: Samples
    source: NDArray[np.intp]
    """The index of the past task that each outcome is modelled on."""


def forecast(past: PastTasks, first_prompt: float) -> Scenarios:
    """Predict a task whose first call sends `first_prompt` tokens."""
    # The first prompt is certain, so sizes leave it out until the end.
    prompts = np.append(first_prompt, _typical_prompts(past.first_prompt))
    replays = _replay(past, np.maximum(prompts, 1.0)[:, None])
    later_calls, later_input, output = replays[:, 0]
    unknown = later_input + output
    actual = (past.input_tokens - past.first_prompt + past.output_tokens).mean()
    replayed = replays[1:, 1:].sum(axis=0).mean()

    tasks, levels = _rank(unknown, past.cut_short)
    sizes, mean = _fill_in(unknown, tasks, levels, unfinished=past.cut_short[tasks[-1]])
    sizes = _keep_mean(sizes, mean, corrected=mean * (actual + _TINY) / (replayed + _TINY))
    position = np.interp(_LEVELS, levels, np.arange(len(tasks)))

    def blend(values: Samples) -> Samples:
        return np.interp(_LEVELS, levels, values[tasks])

    # Each scenario has the make-up of the replays on either side of it, stretched to its size.
    blended = blend(unknown)
    stretch = np.divide(sizes, blended, out=np.ones(SCENARIOS), where=blended > 0)
    return Scenarios(
        calls=1 + blend(later_calls) * stretch,
        input_tokens=first_prompt + blend(later_input) * stretch,
        output_tokens=blend(output) * stretch,
        source=tasks[position.round().astype(np.intp)],
    )


def _typical_prompts(prompts: Samples) -> Samples:
    """The mean of each of `_CHECKS` equally likely slices of the prompts, smallest first."""
    means: Samples = np.repeat(np.sort(prompts), _CHECKS).reshape(_CHECKS, -1).mean(axis=1)
    return means


def _replay(past: PastTasks, prompt: Samples) -> Samples:
    """Later calls, their input, and all output, for each of a column of prompts and each task."""
    old_prompt = np.maximum(past.first_prompt, 1.0)
    calls = np.maximum(past.calls, 1.0)
    later_calls = calls - 1
    later_input = np.maximum(past.input_tokens - past.first_prompt, 0.0)
    later_prompt = later_input / np.maximum(later_calls, _TINY)
    log_prompt = np.log(old_prompt)
    every = np.ones(len(calls))

    output_power, calls_power, extra_share = _slopes(
        np.array([log_prompt, log_prompt, old_prompt]),
        np.array([np.log1p(past.output_tokens / calls), np.log(calls), later_prompt - old_prompt]),
        np.array([every, every, later_calls > 0]),
    )

    # A power law is trusted only among the prompts it was fitted to, less the two most extreme.
    # Beyond them calls stay level, and output neither falls nor outgrows the prompt.
    ordered = np.sort(log_prompt)
    edge = int(len(ordered) > 2)
    least, most = ordered[edge], ordered[-1 - edge]
    log_new = np.log(prompt)
    within = log_new.clip(least, most) - log_prompt.clip(least, most)
    beyond = log_new - log_prompt - within
    longer = np.exp(output_power * within + output_power.clip(0, 1) * beyond)

    # The first call is always made, so the later ones carry the whole trend in calls.
    later_power = calls_power / max((later_calls / calls).mean(), _TINY)
    busier = np.exp(later_power.clip(-1, 1) * within)

    # A call cannot have held more of the prompt than its own size allows.
    share = (1 + extra_share).clip(0, later_prompt / old_prompt)
    later_input = np.maximum(later_input + later_calls * share * (prompt - old_prompt), 0.0)
    output = past.output_tokens * longer * ((1 + later_calls * busier) / calls)
    return np.array([later_calls * busier, later_input * busier, output])


def _slopes(x: Samples, y: Samples, used: Samples) -> Samples:
    """For each row and task, the slope of y on x among the other tasks, shrunk towards zero."""
    x = x - x[:, :1]  # keeps the sums small, and exactly zero when all prompts are alike
    terms = np.array([np.ones_like(x), x, y, x * x, x * y, y * y]) * used
    count, sum_x, sum_y, xx, xy, yy = terms.sum(axis=2, keepdims=True) - terms
    divisor = np.maximum(count, 1)
    xx = np.maximum(xx - sum_x * sum_x / divisor, 0)
    xy = xy - sum_x * sum_y / divisor
    yy = yy - sum_y * sum_y / divisor

    slope = np.divide(xy, xx, out=np.zeros_like(x), where=(count > 2) & (xx > _TINY))
    explained = slope * xy
    noise = np.maximum(yy - explained, 0) / np.maximum(count - 2, 1)
    signal = _LIKELY_SLOPE**2 * xx + explained / _STRONG_EVIDENCE
    shrunk: Samples = slope * signal / (signal + noise + _TINY)
    return shrunk


def _rank(sizes: Samples, cut_short: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Samples]:
    """The finished tasks and the largest task, smallest first, and the probability below each."""
    order = np.lexsort((cut_short, sizes))
    finished = ~cut_short[order]
    levels = 1 - np.cumprod(1 - finished / np.arange(len(order) + 1, 1, -1))
    levels[-1] += _TINY  # an unfinished largest task adds no probability, but levels must rise
    finished[-1] = True
    return order[finished], levels[finished]


def _fill_in(
    replays: Samples, tasks: NDArray[np.intp], levels: Samples, unfinished: bool
) -> tuple[Samples, float]:
    """The size of every scenario and the replays' mean. `unfinished` describes the largest."""
    ranked = replays[tasks]
    count, typical = len(replays), replays.mean()
    spread = replays.std()
    if count < 3 or spread > _TINY * typical:  # three that agree exactly are believed
        spread = np.hypot(spread, LIKELY_SPREAD * typical / count)

    # With no finished task above it, an unfinished one is taken to need an average task more.
    unseen = typical if unfinished else 0.0
    above = np.log(np.maximum((1 - levels[-1]) / (1 - _LEVELS), 1))
    below = np.minimum(_LEVELS / levels[0], 1)
    sizes: Samples = np.interp(_LEVELS, levels, ranked) * below ** (spread / max(typical, _TINY))
    sizes += above * (unseen or spread)

    # The steps between levels weigh the replays: all alike when no task was cut short.
    weights = levels.copy()
    weights[1:] -= levels[:-1]
    if unfinished:
        weights[-1] = 1 - levels[-1]
    return sizes, weights @ ranked / weights.sum() + unseen * weights[-1]


def _keep_mean(sizes: Samples, mean: float, corrected: float) -> Samples:
    """Scale what lies above the 90th percentile, at most twofold, towards the corrected mean."""
    tail: Samples = np.maximum(sizes - sizes[_HIGH], 0)
    change = float((corrected - sizes.mean()) / (tail.mean() + _TINY))
    sizes = sizes + tail * min(max(change, -1), 1)
    # A short history has too little tail to give, so there the whole range comes down.
    limit = max(mean, corrected)
    if sizes.mean() > limit * (1 + _TINY):
        sizes *= limit / sizes.mean()
    return sizes
