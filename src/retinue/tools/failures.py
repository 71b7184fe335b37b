"""The transport layer of an observation: any exception becomes a code and what it allows."""

from __future__ import annotations

import re
from collections.abc import Collection

from retinue.protocol.errors import MAX_REASON_BYTES, ToolError, clip, describe
from retinue.util.secrets import scrub, without_secrets

REFUSALS = ("bad_arguments", "forbidden", "switched_off", "blocked")
"""The codes of a call that was turned down, which is no fault of the tool."""

_NO_ANSWER = ("timeout", "connection", "crash")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By class name, because each HTTP library has its own tree and few extend the built-in errors.
_CODE_OF_CLASS = (
    (re.compile(r"ConnectionRefused|Connect(or)?(Error|Timeout)"), "unreachable"),
    (re.compile(r"Timeout"), "timeout"),
    (re.compile(r"Connection|Disconnected|TransportError|URLError|IncompleteRead"), "connection"),
)


class ToolFailure(ToolError):
    """A tool's error, with all that is known about what may follow it."""

    def __init__(
        self,
        message: str,
        *,
        code: str,
        retryable: bool = False,
        in_doubt: bool = False,
        retry_after: float = 0,
        is_deliberate: bool = False,
    ) -> None:
        super().__init__(
            clip(" ".join(message.split()), MAX_REASON_BYTES), code=code, retryable=retryable
        )
        self.in_doubt = in_doubt
        """The tool may have done its work, though no good result came back."""
        self.retry_after = retry_after
        self.is_deliberate = is_deliberate
        """Its text was written for a model to read, so it is not an unplanned error's."""


def as_failure(
    error: BaseException, *, repeatable: bool = True, hidden: Collection[str] = ()
) -> ToolFailure:
    """Classifies `error`. An unplanned one is worth a retry only where repeating is harmless."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ToolFailure):
        return error
    if isinstance(error, ToolError):
        code, retryable = str(error.code), error.retryable
    else:
        code = _code_of(error)
        retryable = repeatable or code == "unreachable"
    in_doubt = code in _NO_ANSWER
    # Hidden before the message is clipped, which could leave half a key.
    message = scrub(without_secrets(describe(error)), hidden)
    message = message.partition("Traceback (most recent call last)")[0]
    return ToolFailure(
        message,
        code=code,
        retryable=retryable or in_doubt,
        in_doubt=in_doubt,
        is_deliberate=isinstance(error, ToolError),
    )


def status_failure(message: str, status: int, retry_after: float = 0) -> ToolFailure:
    return ToolFailure(
        message,
        code=f"http_{status}",
        retryable=status in _PASSING_STATUSES,
        # Only a 4xx or a 503 says that the work was not done.
        in_doubt=status // 100 != 4 and status != 503,
        retry_after=retry_after,
    )


def injected_failure(code: str, *, repeatable: bool) -> ToolFailure:
    """A failure that allows just what a real one with this code would."""
    message = "a fault was injected"
    if status := re.fullmatch(r"http_([1-5][0-9][0-9])", code.replace("xx", "00")):
        return status_failure(message, int(status[1]))
    in_doubt = code in (*_NO_ANSWER, "invalid_result", "check_failed")
    retryable = in_doubt or code in ("unreachable", "busy") or (code == "error" and repeatable)
    return ToolFailure(message, code=code, retryable=retryable, in_doubt=in_doubt)


def _code_of(error: BaseException, depth: int = 0) -> str:
    # The root cause knows best: httpx-aiohttp calls a line dropped in mid-request a ConnectError.
    if error.__cause__ and depth < 8 and (code := _code_of(error.__cause__, depth + 1)) != "error":
        return code
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return next((code for pattern, code in _CODE_OF_CLASS if pattern.search(names)), "error")
