"""The attempts of one call at one tool: retries, the breaker, and the checks of a result."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from retinue.protocol.errors import Stop, StoreError, ToolError
from retinue.tools.call_context import CallContext
from retinue.tools.controls import SWITCHED_OFF
from retinue.tools.failures import ToolFailure, as_failure
from retinue.tools.fields.outcomes import OutcomeFilter
from retinue.tools.results import Result, lost_fields
from retinue.tools.state import ToolState
from retinue.tools.tool import Tool, call_within
from retinue.util.breaker import CircuitOpen
from retinue.util.retries import backoff

FIRST_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 5.0
_MAX_RETRY_AFTER_SECONDS = 30.0

_ATTEMPTING: ContextVar[Attempts] = ContextVar("attempting")


async def run_elsewhere(call: Awaitable[Result]) -> Any:
    """For an attempt that is made without `run`. Hides from the caller what `run` would."""
    return await _ATTEMPTING.get()._receive(call)


class Attempts:
    """Its results are whole. Its failures, and what the call's context sees, are filtered."""

    def __init__(
        self,
        tool: Tool,
        arguments: dict[str, Any],
        call_context: CallContext,
        state: ToolState,
        filter: OutcomeFilter,
    ) -> None:
        self._tool = tool
        self._arguments = arguments
        self._call_context = call_context
        self._state = state
        self._filter = filter
        self.count = 0
        self.effect_in_doubt = False
        self._received = Result(None)
        self._validated: Result | None = None

    @property
    def needs_person(self) -> bool:
        return self.effect_in_doubt and not self._tool.repeatable

    async def make(self, retries: int) -> Result | ToolFailure:
        attempt = 0
        while True:
            try:
                return await self._attempt()
            except ToolFailure as failure:
                self.effect_in_doubt |= failure.in_doubt and self._tool.effect is not None
                if attempt == retries or not self._may_retry(failure):
                    return failure
                pause = backoff(attempt, FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
                await asyncio.sleep(max(failure.retry_after, pause))
                attempt += 1

    async def accept(self, given: Result, validated: Result | None = None) -> Result:
        """The schema, then the user's rules. A refused result's side effect has still happened."""
        tool, code = self._tool, "invalid_result"
        try:
            value = (validated or self.validate(given.value)).value
            if tool.check is not None:
                code, check = "check_failed", partial(tool.check, value)
                if not (
                    verdict := await call_within(tool.timeout, check, self._state.check_threads)
                ):
                    raise ValueError(f"its check returned {verdict!r}")
        except (Exception, SystemExit) as error:
            why = self._filter.reason(reason_of(tool, error))
            reason = f"its result was refused: {why}"
            raise ToolFailure(reason, code=code, retryable=True, in_doubt=True) from error
        return Result(value, given.left_out + lost_fields(given.value, value), given.beside)

    def validate(self, value: Any) -> Result:
        validated = self._tool.signature.checked(value)
        self._filter.note(validated.classes)
        return validated

    def _may_retry(self, failure: ToolFailure) -> bool:
        return (
            failure.retryable
            and failure.retry_after <= _MAX_RETRY_AFTER_SECONDS
            and not self.needs_person
            and not (self._state.circuit and self._state.circuit.is_open)
        )

    async def _attempt(self) -> Result:
        if not (await self._call_context.controls()).is_on(self._tool):
            raise ToolFailure(SWITCHED_OFF, code="switched_off")
        if problem := await self._state.health.problem():
            raise ToolFailure(problem, code="unhealthy")
        circuit = self._state.circuit
        try:
            with circuit.attempt(_is_outage) if circuit else nullcontext():
                self.count += 1
                started = time.monotonic()
                value = await self._send()
                given = (
                    self._received
                    if self._filter.is_active
                    else replace(self._received, value=value)
                )
                result = await self.accept(given, self._validated)
        except CircuitOpen as error:
            raise ToolFailure(str(error), code="breaker_open") from None
        except ToolFailure as failure:
            self._state.record(started, failed=failure.retryable)
            raise
        self._state.record(started, failed=False)
        return result

    async def _send(self) -> Any:
        self._validated, token = None, _ATTEMPTING.set(self)
        try:
            return await self._call_context.attempt(self._tool, self._arguments, self._run)
        except (Stop, StoreError):
            raise
        except Exception as error:
            raise as_failure(error, repeatable=self._tool.repeatable) from error
        finally:
            _ATTEMPTING.reset(token)

    async def _run(self, context: object) -> Any:
        return await self._receive(self._invoke(context))

    async def _receive(self, call: Awaitable[Result]) -> Any:
        """The call's context sees only the value, which it journals for an undo."""
        try:
            self._received = await call
        except ToolError as error:
            failure = as_failure(error, repeatable=self._tool.repeatable)
            raise self._filter.failure(failure) from error.__cause__
        self._filter.note(self._received.classes)
        if not self._filter.is_active:
            return self._received.value
        try:  # until it is validated, a hidden field could be anywhere in it
            self._validated = self.validate(self._received.value)
        except (Exception, SystemExit):
            return None
        return self._filter.result(self._validated).value

    async def _invoke(self, context: object) -> Result:
        tool, started = self._tool, time.monotonic()
        try:
            # Validated afresh, because an earlier attempt may have changed its arguments in place.
            return await tool._run(tool.validate(self._arguments), context, tool.timeout)
        except (Stop, StoreError):
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            cause = error
            # The function may have had a shorter timeout of its own.
            ran_out = time.monotonic() - started > 0.9 * tool.timeout
            if isinstance(error, TimeoutError) and not error.args and ran_out:
                cause = TimeoutError(f"no answer within {tool.timeout:g} s")
            raise tool.failure(cause) from error


def reason_of(tool: Tool, error: BaseException) -> str:
    return str(tool.failure(error)).removeprefix("ValueError: ")


def _is_outage(error: Exception) -> bool:
    # A refused result or a "not found" says something about the arguments, not about the tool.
    return isinstance(error, ToolFailure) and error.retryable and error.code != "check_failed"
