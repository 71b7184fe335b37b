"""What one task of a model role will cost, from its real prompts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from retinue.cost.estimate import Estimate, Figures, Quantity, Size, Spend, mean, shuffle
from retinue.cost.forecast import SCENARIOS
from retinue.cost.history import Lesson, Subject
from retinue.cost.money import NANOS_PER_USD
from retinue.cost.verdict import CONTEXT_WINDOW, OUTPUT_CAP
from retinue.cost.workload import BYTES_PER_TOKEN, Bounds, Use, Workload
from retinue.models.caller import Route
from retinue.protocol.errors import ConfigError
from retinue.roles import prompts
from retinue.roles.conversation import EXCERPT_NOTE_BYTES, FILL_AFTER_CUT, MIN_EXCERPT_BYTES
from retinue.roles.forms import Duty, Output
from retinue.roles.role import Role
from retinue.tools.source import ToolSource
from retinue.tools.toolbox import declared_tools

GRACE_SECONDS = 10
"""What delivering a task, and stopping it at its limit, may add to its time."""
UNLISTED_TOOLS_BYTES = 2000
"""Assumed for a source that lists its tools only once it is connected."""
_BYTES_BESIDE_A_RESULT = 1200
_BYTES_ADDED_BY_A_REPAIR = 1000
_TOKENS_BESIDE_A_TURN = 64

Context = Sequence[tuple[str, Size]]


class Sizing:
    """One role on one duty."""

    def __init__(
        self,
        role: Role[Any],
        duty: Duty,
        routes: Sequence[Route],
        evidence: Workload | tuple[Subject, Sequence[Lesson]],
        seed: int,
    ) -> None:
        self._role = role
        self._routes = routes
        self._model, self._facts = routes[0]
        self._prompter = prompts.Prompter(role, duty, self._facts)
        self._items = self._prompter.items
        self._order = shuffle(10 + seed)  # roles are unlucky independently of each other
        self._tools = declared_tools(role.tools)
        self._unlisted = sum(isinstance(t, ToolSource) and not t.complete for t in role.tools)
        # With more tools than are offered, which ones depends on the task. Assume the largest.
        specs = sorted((tool.spec for tool in self._tools), key=lambda spec: -len(str(spec)))
        self._specs = (*specs[: role.limits.tools], *self._prompter.built_in)
        if not isinstance(evidence, Workload):
            limits = role.limits
            cap = min(limits.output_tokens, self._facts.max_output_tokens or limits.output_tokens)
            results = limits.tool_result_bytes / BYTES_PER_TOKEN
            evidence = Workload(
                Bounds(limits.steps, cap, results, bool(role.tools)), role.expect, *evidence
            )
        self.workload = evidence

    def estimate(self, size: Size, context: Context) -> Estimate:
        """One conversation, in which each item is of this size."""
        fixed = self.fixed_bytes(context)
        self._check_room(fixed, size, context)
        shared: Quantity = fixed + sum(each.likely for _, each in context)
        firm = fixed + sum(each.firm for _, each in context) + size.firm * self._items
        prompt = self._shown(shared + size.likely * self._items)
        alone = mean(self._shown(shared + size.likely))
        uses = self.workload.use(alone, prompt, self._shown(firm), self._items)
        likely = uses[0]

        samples = np.empty((2, 3, SCENARIOS))
        own_tokens = self.workload.tokens_in(mean(size.likely) * self._items)
        for which, use in enumerate(uses):
            samples[which, 0] = self._price(use, own_tokens, firm=bool(which)) + self._tool_nanos(
                use
            )
            samples[which, 1] = use.input_tokens + use.output_tokens
            samples[which, 2] = np.minimum(use.seconds, self._role.limits.seconds)
        calls, output = mean(likely.calls), mean(likely.output_tokens)
        answer = min(mean(likely.result_bytes) / BYTES_PER_TOKEN * self._items, output)
        answer = output if calls < 1.5 else answer
        result = self._result(uses, answer / self._items)
        spend = Spend(
            tasks=self._items,
            calls=calls,
            input_tokens=mean(likely.input_tokens),
            output_tokens=output,
            nanos=mean(samples[0, 0]),
            loop_input_tokens=mean(likely.input_tokens) - mean(likely.first_tokens),
            loop_output_tokens=output - answer,
            tool_nanos=mean(self._tool_nanos(likely)),
            result_bytes=mean(result.likely) * self._items,
            result_ceiling=result.ceiling * self._items,
        )
        most = fixed + sum(each.ceiling for _, each in context) + size.ceiling * self._items
        return Estimate(
            samples[:, :, self._order],
            self._ceiling(most),
            self._largest_request(likely, prompt, size, most),
            result,
            {self._role.name: spend},
            shared_error=self.workload.shared_error,
            at_once=self._model.max_concurrency,
            pace=self._pace(spend),
        )

    def all_at_once(self, size: Size, count: int, context: Context) -> Figures:
        """What `count` items would cost in one conversation, if no window or cap forbade it."""
        shared = self.fixed_bytes(context) + sum(mean(each.likely) for _, each in context)
        item = mean(size.likely)
        use, _ = self.workload.use(shared + item, shared + item * count, 0, count)
        nanos = self._price(use, self.workload.tokens_in(item * count), firm=False)
        tools = self._tool_nanos(use) * (count if use.tool_nanos is None else 1)
        return Figures(mean(nanos + tools), mean(use.input_tokens + use.output_tokens))

    def fixed_bytes(self, context: Context) -> float:
        """The first prompt without the texts that go into it."""
        turn = prompts.opening([(label, "") for label, _ in context], ["."] * self._items)
        size = self._model.prompt_bytes(self._prompter.prompt([turn], self._specs))
        return size - self._items + self._unlisted * UNLISTED_TOOLS_BYTES

    def misfit(self, task_bytes: float, context: Context) -> str | None:
        """What a pack with so many bytes of items would exceed."""
        wanted = self.workload.bounds.output_tokens * self._items
        if wanted > (self._facts.max_output_tokens or math.inf):
            return OUTPUT_CAP
        if window := self._facts.context_window:
            size = self.fixed_bytes(context) + sum(mean(s.likely) for _, s in context) + task_bytes
            use, _ = self.workload.use(size, size, size, self._items)
            # The last prompt of a loop is about twice as far above the first as the average is.
            last = 2 * mean(use.input_tokens) / mean(use.calls) - mean(use.first_tokens)
            if max(last, size / prompts.BYTES_PER_TOKEN) + wanted > window:
                return CONTEXT_WINDOW
        return None

    def _shown(self, prompt_bytes: Quantity) -> Quantity:
        room = self._prompter.room
        if room is None or np.max(prompt_bytes) <= room:
            return prompt_bytes
        shown = np.where(prompt_bytes > room, room * FILL_AFTER_CUT, prompt_bytes)
        return shown if shown.ndim else float(shown)

    def _check_room(self, fixed: float, size: Size, context: Context) -> None:
        if self._prompter.room is None or self._items > 1:
            return
        sizes = [mean(each.firm) for each in (size, *(each for _, each in context))]
        least = fixed + sum(min(each, MIN_EXCERPT_BYTES + EXCERPT_NOTE_BYTES) for each in sizes)
        if least > self._prompter.room:
            raise ConfigError(
                f"The prompt of {self._role.name} cannot fit the context window of "
                f"{self._prompter.window:,} tokens, even with excerpts: it needs about "
                f"{least / prompts.BYTES_PER_TOKEN:,.0f} tokens beside its output. Shorten its "
                "instructions or tools, or lower Limits(output_tokens=)."
            )

    def _price(self, use: Use, own_tokens: Quantity, *, firm: bool) -> Quantity:
        if (tariff := self._facts.tariff) is None:
            return 0
        rates: Any = tariff.tiers[0]
        if len(tariff.tiers) > 1:
            table = np.array(tariff.tiers)
            rates = table[np.searchsorted(table[:, 0], use.input_tokens / use.calls) - 1].T
        _, plain, output, cache_read, cache_write = rates
        # Until history shows how much is cached, only the cached price of repeated text is sure.
        share = 1 if firm and self.workload.shared_error == 1 else self.workload.cache_read_share
        read = np.maximum(use.input_tokens - own_tokens, 0) * share
        written = use.input_tokens * self.workload.cache_write_share
        nanos: Quantity = (
            use.input_tokens * plain
            + read * (cache_read - plain)
            + written * (cache_write - plain)
            + use.output_tokens * output
        )
        return nanos

    def _tool_nanos(self, use: Use) -> Quantity:
        if use.tool_nanos is not None or not self._tools:
            return 0 if use.tool_nanos is None else use.tool_nanos
        average = sum(float(tool.price) for tool in self._tools) / len(self._tools)
        return (use.calls - 1) * self._items * average * NANOS_PER_USD

    def _result(self, uses: tuple[Use, Use], tokens: float) -> Size:
        likely, firm = (
            size[self._order] if isinstance(size := use.result_bytes, np.ndarray) else size
            for use in uses
        )
        # One answer in a pack may take the whole cap, and defaults may fill out an object.
        output = Output.of(self._role.output)
        ceiling = self._prompter.output_cap * prompts.MAX_BYTES_PER_OUTPUT_TOKEN
        ceiling += len(self._prompter.form.guide)
        most = output.schema.get(
            "maxItems", len(output.schema.get("properties", ())) or ceiling / 2
        )
        count = self.workload.result_items or output.schema.get("minItems")
        return Size(likely, firm, ceiling, tokens, count=count, most=most)

    def _worst(self, route: Route, prompt_bytes: float, turns: int) -> Figures:
        """The reservation for one request."""
        model, facts = route
        empty = self._prompter.prompt([prompts.opening([], ["."])], self._specs)
        # Another wire format spells the same prompt differently, and an excerpt adds a tool.
        tokens = prompt_bytes + model.input_bound(empty) - self._model.prompt_bytes(empty)
        tokens += turns * _TOKENS_BESIDE_A_TURN
        cap = route.capped(empty).output_cap
        if facts.tariff is None or facts.tariff.free:
            return Figures(0, tokens + cap)
        if math.isinf(tokens):
            return Figures(math.inf, math.inf)
        return Figures(facts.tariff.worst(math.ceil(tokens), cap), tokens + cap)

    def _largest_request(self, use: Use, prompt: Quantity, size: Size, most: float) -> Figures:
        def high(quantity: Quantity) -> float:
            is_varied = isinstance(quantity, np.ndarray)
            return float(np.sort(quantity)[SCENARIOS * 9 // 10] if is_varied else quantity)

        first = high(prompt)
        if size.values:  # the largest item, not the typical one
            first += (size.ceiling - mean(size.likely)) * self._items
        first = min(first, most, self._prompter.room or math.inf)
        growth = 2 * high(use.input_tokens / use.calls - use.first_tokens) * BYTES_PER_TOKEN
        largest = Figures(
            max((float(tool.price) for tool in self._tools), default=0) * NANOS_PER_USD
        )
        for route in self._routes:
            largest = largest.at_least(self._worst(route, first + max(growth, 0), 0))
        return largest

    def _ceiling(self, first_bytes: float) -> Figures:
        """Every step is taken, every attempt is charged its reservation, and every tool is dear."""
        role, limits = self._role, self._role.limits
        answer = 2 * self._prompter.output_cap * prompts.MAX_BYTES_PER_OUTPUT_TOKEN
        calls = prompts.MAX_CALLS_A_ROUND * self._items if self._specs or role.tools else 0
        growth = answer + _BYTES_ADDED_BY_A_REPAIR
        if calls:  # calls past the limit are answered too, with a refusal
            growth += answer + calls * (limits.tool_result_bytes + _BYTES_BESIDE_A_RESULT)
        first_bytes = math.inf if self._unlisted else first_bytes
        room = self._prompter.room or math.inf

        # Prompts that grow evenly at one price add up as a series. Otherwise each is the last.
        last_step = limits.steps - 1
        total = Figures()
        for route in self._routes:
            first, last = (
                self._worst(
                    route, min(first_bytes + n * growth, room) + 2000 * bool(n), n * (calls + 2)
                )
                for n in (0, last_step)
            )
            is_linear = (
                room == math.inf
                and len(route.facts.tariff.tiers if route.facts.tariff else "1") == 1
            )
            steps = (
                first.plus(last).scaled(limits.steps / 2)
                if is_linear
                else last.scaled(limits.steps)
            )
            total = total.plus(steps.scaled(route.model.retries + 1))
        dearest = max(
            (sum(t.worst_usd for t in tool.reachable()) for tool in self._tools), default=0
        )
        tools = dearest * calls * last_step * NANOS_PER_USD
        return Figures(total.nanos + tools, total.tokens, limits.seconds + GRACE_SECONDS)

    def _pace(self, spend: Spend) -> float:
        if (rate := self._model.rate) is None:
            return 0
        tokens = spend.input_tokens + spend.output_tokens
        return 60 * max(
            spend.calls / (rate.requests or math.inf), tokens / (rate.tokens or math.inf)
        )
