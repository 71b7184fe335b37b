"""One tool call, from arguments to observation: the cache, failure rules and alternatives."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from retinue.tools.attempts import Attempts, reason_of
from retinue.tools.call_context import CallContext
from retinue.tools.controls import Controls
from retinue.tools.failures import REFUSALS, ToolFailure
from retinue.tools.fields.outcomes import OutcomeFilter
from retinue.tools.observation import Observation
from retinue.tools.results import Result, classes_in
from retinue.tools.rules import OnError
from retinue.tools.state import ToolStates
from retinue.tools.tool import Tool


class ToolInvocation:
    def __init__(
        self,
        tool: Tool,
        arguments: dict[str, Any],
        call_context: CallContext,
        states: ToolStates,
        controls: Controls,
        serves: OutcomeFilter | None = None,
    ) -> None:
        """An alternative `serves` another call, which checks its whole result and then filters."""
        self._tool = tool
        self._arguments = arguments
        self._call_context = call_context
        self._states = states
        self._state = states.of(tool)
        self._controls = controls
        self._is_alternative = serves is not None
        self._filter = serves or OutcomeFilter(tool._fields, controls.held)
        self._attempts = Attempts(tool, arguments, call_context, self._state, self._filter)
        self._key = ""
        self._tried_first: dict[Tool, Observation] = {}

    async def observe(self) -> Observation:
        return replace(await self._decide(), attempts=self._attempts.count)

    async def _decide(self) -> Observation:
        tool, controls = self._tool, self._controls
        if reason := controls.why_forbidden(tool):
            # No rule applies: an alternative or an earlier result would work around the refusal.
            return self._failed(ToolFailure(reason, code="forbidden"))
        is_scoped = tool.signature.injected and self._state.keeps_results
        scope = await self._call_context.cache_scope() if is_scoped else ""
        try:
            tool._seen_with(controls.held).validate(self._arguments)
            self._key = self._digest(scope)
        except Exception as error:
            # No rule applies: a stand-in would hide a mistake that the model can correct.
            return self._failed(ToolFailure(reason_of(tool, error), code="bad_arguments"))
        if controls.is_on(tool) and controls.blocks(tool) and not controls.fault(tool):
            return self._stand_in(
                ToolFailure("this run is a trial", code="blocked"), "skipped", None
            )
        if tool.cache and controls.is_on(tool):
            with suppress(KeyError):
                return self._served(self._recall(tool.cache))
        if served := await self._try_better_ones():
            return served
        outcome = await self._try(tool.retries)
        if _can_be_demoted(tool):
            self._note(tool, outcome.code if isinstance(outcome, ToolFailure) else "")
        if isinstance(outcome, Observation):
            return outcome
        for rule in tool.rules_for(outcome.code):
            if self._attempts.needs_person:
                break
            outcome = await self._apply(rule, outcome)
            if isinstance(outcome, Observation):
                return outcome
        return self._failed(
            outcome, action="hand_over" if self._attempts.needs_person else "revise"
        )

    async def _try_better_ones(self) -> Observation | None:
        """Alternatives that rank above the tool go first, and the tool's health is checked."""
        tool = self._tool
        if not _can_be_demoted(tool):
            return None
        ranked = await self._call_context.ranked(tool, [tool, *tool.rules[0].tools]) or [tool]
        for other in ranked[: ranked.index(tool)]:
            self._state.health.doubt()
            seen = await self._call(other, self._arguments, self._filter)
            self._tried_first[other] = seen
            if served := await self._served_by(other, seen, takes_stand_ins=False):
                return served
        return None

    async def _try(self, retries: int) -> Observation | ToolFailure:
        outcome = await self._attempts.make(retries)
        if isinstance(outcome, ToolFailure):
            return outcome
        result = self._visible(outcome)
        # An alternative's result is still whole, and nothing that is hidden may be kept.
        if not (self._is_alternative and self._filter.is_active):
            self._state.remember((self._key, self._filter.scope_to_remember), result)
        return self._served(result)

    def _recall(self, max_age: float | None) -> Result:
        """What is kept was filtered already, or has nothing to hide from this caller."""
        scopes = self._filter.scopes_to_recall(whole_only=self._is_alternative)
        result: Result = self._state.recall([(self._key, each) for each in scopes], max_age)
        return result

    def _visible(self, whole: Result) -> Result:
        return whole if self._is_alternative else self._filter.result(whole)

    async def _apply(self, rule: OnError, failure: ToolFailure) -> Observation | ToolFailure:
        """An observation if the rule settles the call, or else the failure that still stands."""
        match rule.kind:
            case "use":
                return await self._use(rule.tools, failure)
            case "refresh":
                refreshed = await self._call(rule.tools[0], {}, serves=None)
                if refreshed.ok:
                    return await self._try(retries=0)
                return failure if refreshed.action == "revise" else self._adopt(refreshed)
            case "last_good":
                with suppress(KeyError):
                    result = self._recall(rule.max_age)
                    return _holding(self._stand_in(failure, "last_good", None), result)
                return failure
            case "default":
                self._filter.note(classes_in(rule.value))
                result = self._visible(self._attempts.validate(deepcopy(rule.value)))
                return _holding(self._stand_in(failure, "default", None), result)
            case "skip":
                return self._stand_in(failure, "skipped", None)
            case "revise" | "abort" | "hand_over":
                return self._failed(failure, action=rule.kind)

    async def _use(
        self, others: tuple[Tool, ...], failure: ToolFailure
    ) -> Observation | ToolFailure:
        # One that went first is not called again, but its stand-in may be all that there is.
        gave_nothing = {each for each, seen in self._tried_first.items() if not seen.stand_in}
        left = [each for each in others if each not in gave_nothing]
        left.sort(key=lambda each: self._states.of(each).rank())
        for other in await self._call_context.ranked(self._tool, left) or left:
            # An idempotency key protects a repeat at one service, not a second try at another.
            if self._attempts.effect_in_doubt:
                return self._failed(failure, action="hand_over")
            earlier = self._tried_first.get(other)
            seen = earlier or await self._call(other, self._arguments, self._filter)
            if seen.action in ("abort", "hand_over") or seen.stand_in == "skipped":
                self._note(other, seen.code)
                return self._adopt(seen)
            self._attempts.effect_in_doubt |= seen.in_doubt
            if served := await self._served_by(other, seen):
                return served
            self._attempts.effect_in_doubt |= seen.ok and other.effect is not None
        return (
            self._failed(failure, action="hand_over") if self._attempts.effect_in_doubt else failure
        )

    async def _served_by(
        self, other: Tool, seen: Observation, *, takes_stand_ins: bool = True
    ) -> Observation | None:
        """An alternative's result, if it meets this tool's contract."""
        served, code = None, seen.code
        if seen.ok and (takes_stand_ins or not seen.stand_in):
            try:
                given = Result(seen.value, (*seen.left_out,), seen.beside)
                adopted = replace(self._adopt(seen), served_by=seen.served_by or other.name)
                served = _holding(adopted, self._visible(await self._attempts.accept(given)))
            except ToolFailure as refusal:
                code = refusal.code
        self._note(other, code)
        return served

    def _note(self, option: Tool, code: str) -> None:
        if code not in REFUSALS:
            self._call_context.note_outcome(self._tool, option, worked=not code)

    async def _call(
        self, other: Tool, arguments: dict[str, Any], serves: OutcomeFilter | None
    ) -> Observation:
        controls = await self._call_context.controls()
        call = ToolInvocation(other, arguments, self._call_context, self._states, controls, serves)
        seen = await call.observe()
        self._attempts.count += seen.attempts
        return seen

    def _digest(self, scope: str) -> str:
        text = json.dumps([scope, self._arguments], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()

    def _adopt(self, seen: Observation) -> Observation:
        cause = seen.cause and f"{seen.tool}: {seen.cause}"
        return replace(seen, tool=self._tool.name, cause=cause, via=[seen.tool, *seen.via])

    def _served(self, result: Result) -> Observation:
        return _holding(Observation(self._tool.name, True, served_by=self._tool.name), result)

    def _stand_in(self, failure: ToolFailure, kind: Any, value: Any) -> Observation:
        return replace(self._failed(failure, "continue"), ok=True, value=value, stand_in=kind)

    def _failed(self, failure: ToolFailure, action: Any = "revise") -> Observation:
        return Observation(
            self._tool.name,
            ok=False,
            code=failure.code,
            cause=str(failure),
            action=action,
            in_doubt=self._attempts.effect_in_doubt,
        )


def _can_be_demoted(tool: Tool) -> bool:
    """Its alternatives stand in for it whatever the failure, and none acts or needs approval."""
    is_replaceable = tool.on_error.keys() == {"*"} and [r.kind for r in tool.rules[:1]] == ["use"]
    return is_replaceable and not any(each.effect or each.approval for each in tool.reachable())


def _holding(seen: Observation, result: Result) -> Observation:
    return replace(seen, value=result.value, left_out=[*result.left_out], beside=result.beside)
