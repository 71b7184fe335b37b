"""Runs async user code in a task of its own, so that it cannot outstay a limit."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

T = TypeVar("T")

GRACE_SECONDS = 1.0
"""How long cancelled code has to clean up, before it is left behind."""


async def detached(call: Callable[[], Awaitable[T]]) -> T:
    """Awaits `call()`, and can be cancelled even if that swallows its own cancellation."""
    body = asyncio.create_task(_caught(call))
    try:
        result, error = await asyncio.shield(body)
    except asyncio.CancelledError:
        body.cancel()
        await asyncio.wait([body], timeout=GRACE_SECONDS)
        raise
    if isinstance(error, asyncio.CancelledError):  # nobody cancelled the caller
        raise RuntimeError("something that it awaited was cancelled") from error
    if error is not None:
        raise error
    return cast(T, result)


async def _caught(call: Callable[[], Awaitable[T]]) -> tuple[T | None, BaseException | None]:
    # The error travels as a value, because a task that ends in SystemExit stops its event loop.
    try:
        return await call(), None
    except BaseException as error:
        return None, error
