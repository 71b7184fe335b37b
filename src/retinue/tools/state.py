"""What one actor has learnt about one tool."""

from __future__ import annotations

import asyncio
import math
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from retinue.tools.failures import as_failure
from retinue.tools.tool import THREADS_PER_TOOL, Tool, call_within
from retinue.util.breaker import Circuit
from retinue.util.concurrency.threads import Threads

MAX_RESULTS = 1024
HEALTHY_SECONDS = 10.0
UNHEALTHY_SECONDS = 1.0
_HEALTH_TIMEOUT = 5.0
_RECENT_ATTEMPTS = 20
_RECENT_SECONDS = 300.0
_QUICK_SECONDS = 0.1


class _Attempt(NamedTuple):
    at: float
    seconds: float
    failed: bool


class ToolState:
    def __init__(self, tool: Tool) -> None:
        self.circuit = Circuit(tool.breaker) if tool.breaker else None
        self.health = _Health(tool)
        self.check_threads = Threads(THREADS_PER_TOOL)
        self._price = tool.price
        self.keeps_results = bool(tool.cache) or any(r.kind == "last_good" for r in tool.rules)
        self._results: OrderedDict[Hashable, tuple[float, Any]] = OrderedDict()
        self._attempts: deque[_Attempt] = deque(maxlen=_RECENT_ATTEMPTS)

    def remember(self, key: Hashable, value: Any) -> None:
        if self.keeps_results:
            self._results[key] = time.monotonic(), deepcopy(value)
            self._results.move_to_end(key)
            if len(self._results) > MAX_RESULTS:
                self._results.popitem(last=False)

    def recall(self, keys: Sequence[Hashable], max_age: float | None) -> Any:
        """A copy of the last good result under any key. Raises KeyError if none is this young."""
        kept = [self._results[key] for key in keys if key in self._results]
        if not kept:
            raise KeyError(keys)
        at, value = max(kept, key=lambda each: each[0])
        if max_age is not None and time.monotonic() - at > max_age:
            raise KeyError(keys)
        return deepcopy(value)

    def record(self, started: float, *, failed: bool) -> None:
        now = time.monotonic()
        self._attempts.append(_Attempt(now, now - started, failed))
        if failed:
            self.health.doubt()

    def rank(self) -> tuple[float, int, float]:
        """Lower is better. Errors and latency count in coarse steps, so price breaks near ties."""
        recent = [each for each in self._attempts if time.monotonic() - each.at < _RECENT_SECONDS]
        if not recent:
            return 0, 0, self._price
        error_rate = statistics.fmean(each.failed for each in recent)
        latency = statistics.median(each.seconds for each in recent)
        return round(error_rate, 1), int(math.log2(max(latency / _QUICK_SECONDS, 1))), self._price


class ToolStates:
    """Weak, so that a tool which a reload replaces takes its state with it."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Tool, ToolState] = WeakKeyDictionary()

    def of(self, tool: Tool) -> ToolState:
        if tool not in self._states:
            self._states[tool] = ToolState(tool)
        return self._states[tool]


class _Health:
    """Runs the tool's health check when someone asks and the last verdict is old."""

    def __init__(self, tool: Tool) -> None:
        self._check = tool.health
        self._hidden = tool.hidden_texts() if tool.health else set()
        self._timeout = min(tool.timeout, _HEALTH_TIMEOUT)
        self._threads = Threads(2)
        self._lock = asyncio.Lock()
        self._problem = ""
        self._due = -math.inf

    @property
    def is_due(self) -> bool:
        return self._check is not None and time.monotonic() >= self._due

    def doubt(self) -> None:
        if not self._problem:
            self._due = -math.inf

    async def problem(self) -> str:
        """Why the tool is out of use, or nothing."""
        if self.is_due and not (self._problem and self._lock.locked()):
            async with self._lock:
                if self.is_due:
                    await self._run()
        return self._problem

    async def _run(self) -> None:
        assert self._check is not None
        started = time.monotonic()
        try:
            passed = await call_within(self._timeout, self._check, self._threads)
            self._problem = "" if passed else f"its health check returned {passed!r}"
        except (Exception, SystemExit) as error:
            self._problem = f"its health check failed: {as_failure(error, hidden=self._hidden)}"
        now = time.monotonic()
        # A check that fails slowly is repeated less often, because a task waits for it.
        pause = max(UNHEALTHY_SECONDS, 5 * (now - started)) if self._problem else HEALTHY_SECONDS
        self._due = now + pause
