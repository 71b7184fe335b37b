"""Runs a role's checks on one text. Its verdict is journaled, and holds for the whole run."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from retinue.journal import step_ids
from retinue.journal.records import ScreenAction, Screened
from retinue.journal.topics import SCREENED, latest_retry, warning
from retinue.learning.evidence import Evidence, tenant_of
from retinue.learning.signatures import SignatureIndex, remember
from retinue.protocol.errors import Stop, Suspended, clip, describe
from retinue.protocol.status import Cause
from retinue.roles.screens import Check, CheckFunction, NearCopies, Screen, name_of, takes_tool
from retinue.tools.tool import call_within
from retinue.util.concurrency.threads import Threads
from retinue.util.hashing import digest
from retinue.util.secrets import without_secrets

if TYPE_CHECKING:
    from retinue.roles.execution.task import Task

CHECK_SECONDS = 30.0
_THREADS = 64
_REASON_BYTES = 300
_NEAR_COPY = "It is a near-copy of a text that was blocked in the last three days."


class Incoming(NamedTuple):
    """A text on its way to a role."""

    what: str
    """In words, such as "the task"."""
    text: str
    tool: str | None = None
    via: Sequence[str] = ()
    """The alternatives through which the text came."""

    @property
    def tools(self) -> list[str | None]:
        return [self.tool, *self.via]


class Screener:
    def __init__(self, checks: Sequence[Check]) -> None:
        self._functions = [(c, takes_tool(c)) for c in checks if not isinstance(c, NearCopies)]
        floors = [each.similarity for each in checks if isinstance(each, NearCopies)]
        self._similarity = min(floors, default=None)
        self._index = SignatureIndex()
        self._threads = Threads(_THREADS)
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def verdict(self, task: Task, incoming: Incoming) -> Screened:
        """Named by the text, so a role that is given it again neither checks nor asks again."""
        content = digest(task.name, *incoming.tools, incoming.text)
        async with self._turns.setdefault((task.config.nonce, content), asyncio.Lock()):
            block = None
            for attempt in itertools.count():
                id = step_ids.screened(content, attempt)
                if (earlier := await task.journal.get(SCREENED, id)) is None:
                    break
                if earlier.action != "block":
                    return earlier
                block = earlier
            retry = await latest_retry(task.journal) if task.journal.epoch > 1 else 0
            # Work may rest on a withheld result. None rests on a blocked task.
            if block and (incoming.tool or block.retry == retry):
                return block
            return await self._judge(task, incoming, id, retry)

    async def remember(self, task: Task, incoming: Incoming) -> None:
        if self._similarity and not task.config.dry_run:
            await remember(_evidence(task), incoming.text, digest(task.config.nonce))

    async def _judge(self, task: Task, incoming: Incoming, id: str, retry: int) -> Screened:
        found: dict[str, list[str]] = {"block": [], "ask": [], "flag": []}
        for check, wants_tool in self._functions:
            ways = [{"tool": each} for each in incoming.tools] if wants_tool else [{}]
            verdicts = [await self._call(task, check, keywords, incoming) for keywords in ways]
            for given in dict.fromkeys(filter(None, verdicts)):
                found[given.action].append(_one_line(given.reason))
            if found["block"]:
                await self.remember(task, incoming)
                break
        # Last, so that a copy is remembered only if another check blocks it too.
        if self._similarity and not found["block"]:
            with task.waiting():
                nearest = await self._index.nearest(_evidence(task), incoming.text)
            found["block"] += [_NEAR_COPY] * (nearest >= self._similarity)
        action: ScreenAction = "block" if found["block"] else "ask" if found["ask"] else "pass"
        reason = " ".join(found["block"] or found["ask"])
        verdict = Screened(id, task.origin, action, reason, tuple(found["flag"]), retry)
        rival = await task.journal.first(SCREENED.record(id, verdict))
        return SCREENED.parse(rival) if rival else verdict

    async def _call(
        self, task: Task, check: CheckFunction, keywords: dict[str, str | None], incoming: Incoming
    ) -> Screen | None:
        call = partial(check, incoming.text, **keywords)
        try:
            given = await call_within(CHECK_SECONDS, call, self._threads, task.waiting())
        except TimeoutError:
            _fail(task, check, incoming, f"timed out (a check has {CHECK_SECONDS:g} s)")
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            # Its message may quote the text, and the reason for a failure can reach a prompt.
            said = _one_line(without_secrets(describe(error), task.config.keys.values()))
            task.journal.note(warning(f"{task.name}'s check {name_of(check)} failed: {said}"))
            _fail(task, check, incoming, f"raised {type(error).__name__}")
        if not (given is None or isinstance(given, Screen)):
            how = f"returned a value of type {type(given).__name__}, and not None or a Screen"
            _fail(task, check, incoming, how)
        return given


def _fail(task: Task, check: Check, incoming: Incoming, how: str) -> NoReturn:
    """No verdict is journaled, so a resume checks again. A role's code cannot catch this."""
    reason = f"{task.name} could not screen {incoming.what}: its check {name_of(check)} {how}."
    raise Suspended(Stop(Cause.ERROR, reason)) from None


def _evidence(task: Task) -> Evidence:
    return Evidence(task.journal.store, tenant_of(task.config.caller))


def _one_line(reason: str) -> str:
    line = "".join(c if c.isprintable() else " " for c in clip(reason, _REASON_BYTES)).strip()
    return line if line.endswith((*".!?。！？…",)) else f"{line}."
