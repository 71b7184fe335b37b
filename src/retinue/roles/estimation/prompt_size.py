"""The sizes of a role's real prompts, and the most that its limits let one task cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from retinue.cost.estimate import CostVector
from retinue.cost.money import NANOS_PER_USD
from retinue.cost.prices import Pricing
from retinue.models.caller import ModelTarget
from retinue.protocol.chat import Prompt, ToolSpec
from retinue.roles.planning.formats import PlanTask, ReviewTask, described
from retinue.roles.prompting import prompts
from retinue.roles.prompting.context_window import EXCERPT_NOTE_BYTES, MIN_EXCERPT_BYTES
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.role import BaseRole, Role
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools

GRACE_SECONDS = 10
"""What delivering a task, and stopping it at its limit, may add to its time."""
UNLISTED_TOOLS_BYTES = 2000
"""Assumed for a source that lists its tools only once it is connected."""
SMALLEST_EXCERPT_BYTES = MIN_EXCERPT_BYTES + EXCERPT_NOTE_BYTES
_BYTES_BESIDE_A_RESULT = 1200
_BYTES_ADDED_BY_A_REPAIR = 1000
_TOKENS_BESIDE_A_TURN = 64
_EMPTY_TASK_BYTES = len(prompts.opening([], [""]).text)


class ToolPrices(NamedTuple):
    """Nano-dollars for one call."""

    average: float
    largest: float
    """For one attempt."""
    worst: float
    """With every retry and stand-in."""

    @classmethod
    def of(cls, role: BaseRole[Any]) -> ToolPrices:
        tools = declared_tools(role.tools)
        prices = [float(tool.price) * NANOS_PER_USD for tool in tools] or [0.0]
        worst = max((sum(each.worst_usd for each in tool.reachable()) for tool in tools), default=0)
        return cls(sum(prices) / len(prices), max(prices), math.ceil(worst * NANOS_PER_USD))


class _Terms(NamedTuple):
    """How the guard reserves for one of the role's models."""

    pricing: Pricing | None
    attempts: int
    output_cap: int
    added_tokens: int
    """The template, and whatever this model's wire format adds to the first model's."""
    excerpt_tokens: int
    """The tool that comes with an excerpt."""
    raised_cap: int
    """The largest cap of any step but the first."""

    def reservation(self, prompt_bytes: float) -> CostVector:
        tokens = prompt_bytes + self.added_tokens
        if self.pricing is None or self.pricing.free:
            nanos: float = 0
        elif math.isinf(tokens):
            nanos = math.inf
        else:
            nanos = self.pricing.worst(math.ceil(tokens), self.output_cap)
        return CostVector(nanos, tokens + self.output_cap)


class PromptSize:
    """One role on one kind of task, whatever its history."""

    def __init__(self, role: Role[Any], kind: TaskKind, targets: Sequence[ModelTarget]) -> None:
        self.role = role
        self.model, self.profile = targets[0]
        self.models = [target.model for target in targets]
        self.calls_tools = bool(role.tools) and kind.calls_tools
        self.tool_prices = ToolPrices.of(role) if self.calls_tools else ToolPrices(0, 0, 0)
        shown = role.tools if self.calls_tools or isinstance(kind, PlanTask) else ()
        self._unlisted = sum(isinstance(t, ToolSource) and not t.complete for t in shown)
        # With more tools than are offered, which ones depends on the task. Assume the largest.
        tools = declared_tools(shown)
        if isinstance(kind, PlanTask) and kind.plans_tools:
            listed = sorted(tools, key=lambda t: -len(described(t).encode()) - 3 * len(t.name))
            kind, tools = kind.offering(listed[: role.limits.tools]), ()
        # In a review it can read on in the results of its plan's tools.
        self._has_results = self.calls_tools or bool(role.tools and kind.name == ReviewTask.name)
        self.prompter = prompts.Prompter(role, kind, self.profile)
        specs = sorted((t.spec for t in tools), key=lambda s: -len(str(s)))
        self._specs = (*specs[: role.limits.tools], *self.prompter.built_in)
        self._is_throttled = any(target.model.rate for target in targets)
        self._terms = [self._terms_of(target) for target in targets]
        self._fixed: dict[tuple[str, ...], int] = {}

    def fixed_bytes(self, labels: tuple[str, ...] = ()) -> int:
        """The first prompt, less the task and the text under each of the context's labels."""
        if labels not in self._fixed:
            size = self.model.prompt_bytes(self._blank(labels, self._specs)) - self.prompter.items
            self._fixed[labels] = size + self._unlisted * UNLISTED_TOOLS_BYTES
        return self._fixed[labels]

    def largest_reservation(self, prompt_bytes: float) -> CostVector:
        room = self.prompter.room or math.inf
        largest = CostVector(self.tool_prices.largest)
        for terms in self._terms:
            size = prompt_bytes if prompt_bytes <= room else room + terms.excerpt_tokens
            largest = largest.at_least(terms.reservation(size))
        return largest

    def ceiling(self, fixed_bytes: float, text_bytes: float) -> CostVector:
        """Every step is taken, every attempt is charged its reservation, and every tool is dear."""
        limits, room = self.role.limits, self.prompter.room or math.inf
        later_steps = limits.steps - 1
        first = math.inf if self._unlisted else fixed_bytes + text_bytes + _EMPTY_TASK_BYTES
        has_tools = self._specs or self._has_results
        calls = prompts.MAX_CALLS_A_ROUND * self.prompter.items if has_tools else 0
        answer = 2 * self.prompter.output_cap * prompts.MAX_BYTES_PER_OUTPUT_TOKEN
        growth = answer + _BYTES_ADDED_BY_A_REPAIR + self.role.exits.ask * limits.tool_result_bytes
        if calls:  # calls past the limit are answered too, with a refusal
            growth += answer + calls * (limits.tool_result_bytes + _BYTES_BESIDE_A_RESULT)
        if self._has_results:  # a result may be a file, which only the window bounds
            growth = max(growth, self.prompter.window or 0)

        def request(terms: _Terms, step: int) -> CostVector:
            may_have_excerpt = step or text_bytes > SMALLEST_EXCERPT_BYTES
            size = min(first + step * growth, room) + step * (calls + 2) * _TOKENS_BESIDE_A_TURN
            terms = terms._replace(output_cap=terms.raised_cap) if step else terms
            return terms.reservation(size + (terms.excerpt_tokens if may_have_excerpt else 0))

        # A turn that a rate limit holds up is not on the task's timer.
        seconds = math.inf if self._is_throttled else limits.seconds + GRACE_SECONDS
        total = CostVector(self.tool_prices.worst * calls * later_steps, 0, seconds)
        for terms in self._terms:
            last = request(terms, later_steps)
            # Prompts that grow evenly at one price add up as a series. Otherwise each is the last.
            is_even = room == math.inf and not (terms.pricing and len(terms.pricing.tiers) > 1)
            second = request(terms, 1) if is_even else last
            steps = request(terms, 0).plus(second.plus(last).scaled(later_steps / 2))
            total = total.plus(steps.scaled(terms.attempts))
        return total

    def _blank(self, labels: Sequence[str], specs: tuple[ToolSpec, ...]) -> Prompt:
        turn = prompts.opening([(label, "") for label in labels], ["."] * self.prompter.items)
        return self.prompter.prompt([turn], specs)

    def _terms_of(self, target: ModelTarget) -> _Terms:
        plain = self._blank((), self._specs)
        bound = target.model.input_bound(plain)
        sends = prompts.MAX_BILLED_OVERFLOWS if target.model.provider.bills_refusals else 1
        return _Terms(
            target.profile.pricing,
            (target.model.retries + 1) * sends,
            target.profile.most_output(target.capped(plain).output_cap),
            bound - self.model.prompt_bytes(plain),
            target.model.input_bound(self._blank((), (*self._specs, prompts.READ_MORE))) - bound,
            target.capped(replace(plain, output_cap=self.prompter.raised_cap)).output_cap,
        )
