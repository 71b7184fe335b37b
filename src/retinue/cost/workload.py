"""What one task of a role will use: from defaults, from `Expect`, or from history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from retinue.cost.estimate import Quantity, mean, normal, shuffle
from retinue.cost.expect import Expect
from retinue.cost.forecast import SCENARIOS, PastTasks, Samples, forecast
from retinue.cost.history import Lesson, PastTask, Subject

BYTES_PER_TOKEN = 4.0
SURE_BYTES_PER_TOKEN = 5.0
"""Plain English comes near this, so the input is at least about so many tokens."""
TOKENS_AROUND_A_PROMPT = 8.0
TOKENS_AROUND_AN_ITEM = 6.0
"""What `{"item": 1, "answer": ...}` adds to each answer in a pack."""
DEFAULT_OUTPUT_TOKENS = 300.0
DEFAULT_TOOL_CALL_TOKENS = 60.0
DEFAULT_TOOL_RESULT_TOKENS = 400.0
DEFAULT_CALLS_WITH_TOOLS = 3.0
DEFAULT_LATENCY = np.array([0.6, 0.02, 0.0001])
"""Seconds for each call, each output token and each input token."""

TASKS_CONSIDERED = 500
ENOUGH_TASKS = 5
_DEFAULT_SPREAD, _EXPECT_SPREAD, _TOKENISER_SPREAD = 0.7, 0.25, 0.12


class Bounds(NamedTuple):
    calls: int
    output_tokens: int
    """For each call, and each item in it."""
    tool_result_tokens: float
    has_tools: bool


class Use(NamedTuple):
    """The totals of one conversation."""

    calls: Quantity
    first_tokens: Quantity
    input_tokens: Quantity
    output_tokens: Quantity
    result_bytes: Quantity
    seconds: Quantity
    tool_nanos: Quantity | None = None
    """None where only the tools' prices are known."""


class Workload:
    """Answers for one role on one duty. Later evidence replaces earlier, figure by figure."""

    def __init__(
        self, bounds: Bounds, expect: Expect | None, subject: Subject, lessons: Sequence[Lesson]
    ) -> None:
        self.bounds = bounds
        self._expect = expect or Expect()
        self.basis = "Expect" if expect else "defaults"
        self.shared_error = 1.0
        self.cache_read_share = self.cache_write_share = 0.0
        self.result_items = self._expect.items
        self._tokeniser = np.array([TOKENS_AROUND_A_PROMPT, 1 / BYTES_PER_TOKEN])
        self._density: Quantity = _around(1, _TOKENISER_SPREAD, 2)
        self._latency: Samples | None = None
        self._past: _Past | None = None
        self._forecast = lru_cache(maxsize=8)(self._forecast_for)
        if lessons:
            self._learn_about_the_model(Columns.of(lessons))
            self._learn_about_the_task(subject, lessons)

    def tokens_in(self, prompt_bytes: Quantity) -> Quantity:
        tokens: Quantity = self._tokeniser[0] + self._tokeniser[1] * prompt_bytes
        return tokens

    def use(
        self, alone_bytes: float, prompt_bytes: Quantity, firm_bytes: Quantity, items: int
    ) -> tuple[Use, Use]:
        """The likely use and the firm part of it. `alone_bytes` is one item's prompt by itself."""
        first = self.tokens_in(prompt_bytes) * self._density
        firm_first = self.tokens_in(firm_bytes) * self._density
        if self._past:
            outcome = self._forecast(float(self.tokens_in(alone_bytes)))
            return self._from_history(outcome, first, items), self._from_history(
                outcome, firm_first, items
            )
        if self._latency is None:
            firm_first = firm_bytes / SURE_BYTES_PER_TOKEN
        return self._guess(first, items, firm=False), self._guess(firm_first, items, firm=True)

    def _guess(self, first: Quantity, items: int, *, firm: bool) -> Use:
        expect, bounds = self._expect, self.bounds

        def figure(given: float | None, default: float, most: float, seed: int) -> Quantity:
            if given is not None:
                return _around(given, _EXPECT_SPREAD, seed, most)
            return 0 if firm else _around(default, _DEFAULT_SPREAD, seed, most)

        later = None if expect.calls is None else max(expect.calls - 1, 0)
        rounds = figure(
            later, (DEFAULT_CALLS_WITH_TOOLS - 1) * bounds.has_tools, bounds.calls - 1, 3
        )
        answer = figure(expect.output_tokens, DEFAULT_OUTPUT_TOKENS, bounds.output_tokens, 4)
        request = figure(expect.output_tokens, DEFAULT_TOOL_CALL_TOKENS, bounds.output_tokens, 4)
        default_result = DEFAULT_TOOL_RESULT_TOKENS * bounds.has_tools
        result = figure(expect.tool_result_tokens, default_result, bounds.tool_result_tokens, 5)

        calls = 1 + rounds
        # Each round's request and result are sent again with every later call.
        growth = (request + result + TOKENS_AROUND_A_PROMPT) * rounds * calls / 2
        input_tokens = first * calls + growth * items
        output = (answer + request * rounds) * items + _wrapping(items)
        seconds: Quantity = self._seconds(calls, output, input_tokens)
        if expect.seconds is not None:
            alone = self._seconds(calls, answer + request * rounds, first * calls + growth)
            seconds = seconds * expect.seconds / mean(alone)
        elif firm and self._latency is None:
            seconds = 0
        return Use(calls, first, input_tokens, output, answer * BYTES_PER_TOKEN, seconds)

    def _forecast_for(self, first: float) -> Use:
        past = self._past
        assert past is not None
        outcome, order = forecast(past.tasks, first), shuffle(6)
        source = outcome.source[order]
        calls = np.minimum(outcome.calls[order], self.bounds.calls)
        kept = calls / outcome.calls[order]  # a limit that has been lowered cuts the task short
        output = np.minimum(outcome.output_tokens[order] * kept, calls * self.bounds.output_tokens)
        return Use(
            calls,
            first,
            np.maximum(outcome.input_tokens[order] * kept, first),
            output,
            past.result_bytes_a_token[source] * output,
            past.other_seconds[source],
            past.tool_nanos[source],
        )

    def _from_history(self, alone: Use, first: Quantity, items: int) -> Use:
        assert alone.tool_nanos is not None
        growth = alone.input_tokens - alone.first_tokens * alone.calls
        # Later calls may send less than the first, so growth can be negative.
        input_tokens = np.maximum(first * alone.calls + growth * items, first)
        output = alone.output_tokens * items + _wrapping(items)
        seconds = self._seconds(alone.calls, output, input_tokens) + alone.seconds
        tools = alone.tool_nanos * items
        return Use(alone.calls, first, input_tokens, output, alone.result_bytes, seconds, tools)

    def _seconds(self, calls: Quantity, output: Quantity, input_tokens: Quantity) -> Quantity:
        rates = DEFAULT_LATENCY if self._latency is None else self._latency
        seconds: Quantity = rates[0] * calls + rates[1] * output + rates[2] * input_tokens
        return seconds if self._latency is None else seconds * self._slowness

    def _learn_about_the_model(self, seen: Columns) -> None:
        """Token density, speed and caching hold whatever the role was asked."""
        sizes = np.column_stack([np.ones(len(seen.calls)), seen.prompt_bytes])
        self._tokeniser, errors = _fit(sizes, seen.first_tokens, self._tokeniser, [4, 0.5])
        self._density = _spread_over(errors, 2)
        work = np.column_stack([seen.calls, seen.output_tokens, seen.input_tokens])
        seconds = np.maximum(seen.model_seconds, 1e-4)
        scaled = DEFAULT_LATENCY * seconds.sum() / (work @ DEFAULT_LATENCY).sum()
        self._latency, errors = _fit(work, seconds, scaled, [3, 1, 1])
        self._slowness = _spread_over(errors, 7)
        repeated = (seen.input_tokens - seen.task_bytes * self._tokeniser[1]).sum()
        self.cache_read_share = min(seen.cache_read_tokens.sum() / max(repeated, 1), 1)
        self.cache_write_share = seen.cache_write_tokens.sum() / max(seen.input_tokens.sum(), 1)

    def _learn_about_the_task(self, subject: Subject, lessons: Sequence[Lesson]) -> None:
        relevant, note = relevant_lessons(subject, lessons)
        if not relevant:
            return
        seen = Columns.of(relevant)
        if (seen.items == 1).sum() >= ENOUGH_TASKS:  # a pack's average hides how items differ
            seen = seen.where(seen.items == 1)
        self.basis = note
        self.shared_error = 1 / max(len(seen.calls) - 2, 1)
        self._past = _Past.of(seen, self._tokeniser[1])
        if seen.result_items.any():
            self.result_items = float(seen.result_items.sum() / seen.items[~seen.cut].sum())


def relevant_lessons(subject: Subject, lessons: Sequence[Lesson]) -> tuple[list[Lesson], str]:
    """Lessons of other instructions serve until the present ones have enough of their own."""
    same_job = [each for each in lessons if each.contract == subject.contract]
    same_words = [each for each in same_job if each.wording == subject.wording]
    is_enough = sum(len(each.rows) for each in same_words) >= ENOUGH_TASKS
    relevant = same_words if is_enough else same_job
    note = f"{len(relevant)} run{'s' * (len(relevant) != 1)}"
    return relevant, note if len(relevant) == len(same_words) else f"{note}, earlier instructions"


class Columns:
    """Past tasks, as an array for each field of `PastTask`."""

    def __init__(self, table: Samples) -> None:
        self._table = table
        self.cut = table[:, -1] > 0

    @classmethod
    def of(cls, lessons: Sequence[Lesson]) -> Columns:
        rows: list[PastTask] = []
        for lesson in reversed(lessons):
            rows += reversed(lesson.rows)
            if len(rows) >= TASKS_CONSIDERED:
                break
        return cls(np.array(rows[:TASKS_CONSIDERED][::-1], dtype=float))

    def where(self, wanted: np.ndarray[tuple[int], np.dtype[np.bool_]]) -> Columns:
        return Columns(self._table[wanted])

    def __getattr__(self, name: str) -> Samples:
        return self._table[:, PastTask._fields.index(name)]


@dataclass(frozen=True)
class _Past:
    """Past conversations, each restated as one of its items alone."""

    tasks: PastTasks
    result_bytes_a_token: Samples
    other_seconds: Samples
    tool_nanos: Samples

    @classmethod
    def of(cls, seen: Columns, tokens_a_byte: float) -> _Past:
        items, calls = seen.items, seen.calls
        others = seen.task_bytes * (1 - 1 / items) * tokens_a_byte
        first = np.maximum(seen.first_tokens - others, 1)
        growth = (seen.input_tokens - seen.first_tokens * calls) / items
        output = np.maximum(seen.output_tokens / items - TOKENS_AROUND_AN_ITEM * (items > 1), 1)
        density = np.where(seen.cut, BYTES_PER_TOKEN / calls, seen.result_bytes / items / output)
        return cls(
            PastTasks(first, calls, np.maximum(first * calls + growth, first), output, seen.cut),
            density,
            seen.other_seconds,
            seen.tool_nanos / items,
        )


def _wrapping(items: int) -> float:
    return TOKENS_AROUND_AN_ITEM * items if items > 1 else 0


@lru_cache(maxsize=256)
def _around(average: float, spread: float, seed: int, most: float = np.inf) -> Quantity:
    """Log-normal scenarios with this mean, drawn in as far as they must be to stay under `most`."""
    if average >= most or average <= 0:
        return min(average, most)
    factors = np.exp(normal(seed) * spread)
    deviation = (factors / factors.mean() - 1) * average
    scenarios: Samples = average + deviation * min(1, (most - average) / deviation.max())
    return scenarios


def _spread_over(values: Samples, seed: int) -> Samples:
    """The values as scenarios."""
    return np.sort(values)[(2 * shuffle(seed) + 1) * len(values) // (2 * SCENARIOS)]


def _fit(
    terms: Samples, seen: Samples, prior: Samples, freedom: Sequence[float]
) -> tuple[Samples, Samples]:
    """Rates that explain `seen` and stay near `prior` where it is silent, and each row's error."""
    noise = 0.05
    scaled = terms * prior / (np.maximum(seen, 1e-9)[:, None] * noise)
    stiffness = 1 / np.square(freedom)
    factors = np.linalg.solve(
        scaled.T @ scaled + np.diag(stiffness), scaled.sum(axis=0) / noise + stiffness
    )
    rates = prior * np.maximum(factors, 1e-6)
    predicted = terms @ rates
    errors = seen / predicted
    return rates * seen.sum() / predicted.sum(), errors / errors.mean()
