"""The parts of a run's journal that say what happened, without what was said."""

from __future__ import annotations

import asyncio
import math
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

from retinue.coordinator.dispatcher import HOSTS, Posting
from retinue.coordinator.records import ENDINGS, OWNERS, RUN, Ending, Owner, Start
from retinue.coordinator.run import Run
from retinue.coordinator.runtime import Runtime
from retinue.cost.guard import CHARGES
from retinue.protocol.events import Charge, ToolUsed
from retinue.protocol.messages import Message
from retinue.roles.plans import PLANS, Proposal
from retinue.roles.recall import RECALLS, Recalled
from retinue.roles.tool_calls import TOOLS
from retinue.roles.work import MESSAGES
from retinue.store.base import Store
from retinue.store.journal import Journal, parse

T = TypeVar("T")

UNKNOWN_TOOL = "(unknown)"
_TOPICS = (OWNERS, ENDINGS, MESSAGES, CHARGES, TOOLS, PLANS, RECALLS, HOSTS)


class Access(Protocol):
    """Does something with the store, on a loop that may use it, and waits for the result."""

    def __call__(self, act: Callable[[Store], Awaitable[T]], /) -> T: ...


def access_to(source: Runtime | Run[Any]) -> Access:
    def access(act: Callable[[Store], Awaitable[T]]) -> T:
        if isinstance(source, Runtime):
            return source._with_store(lambda store, _: act(store), None)
        if source._loop is None or not source._loop.is_running():
            return source._trace._fetch(lambda board: act(board.journal.store))

        async def on_its_loop() -> T:
            return await act(source._store)

        return asyncio.run_coroutine_threadsafe(on_its_loop(), source._loop).result()

    return access


class Chronicle:
    """Records are parsed on first use, so by the caller's thread and not the runtime's loop."""

    def __init__(self, start: str, bodies: Mapping[str, list[str]], epoch: int | None) -> None:
        self._start = start
        self._bodies = bodies
        self._epoch = epoch

    @classmethod
    async def read(cls, store: Store, run_id: str, epoch: int | None = None) -> Chronicle | None:
        """The run as owner number `epoch` left it, or as it is now. None if it has gone."""
        space = Journal(store, run_id).space
        pages = await asyncio.gather(*(store.scan(space, topic) for topic in _TOPICS))
        (start,) = await store.get(space, [f"{RUN}/start"])
        if start is None or not pages[0].bodies:
            return None
        return cls(start, {t: page.bodies for t, page in zip(_TOPICS, pages, strict=True)}, epoch)

    @cached_property
    def start(self) -> Start:
        return parse(Start, self._start)

    @cached_property
    def owners(self) -> list[Owner]:
        return self._all(Owner, OWNERS)[: self._epoch]

    @cached_property
    def endings(self) -> dict[int, Ending]:
        """By epoch. An owner that died, or is still at work, has none."""
        return {ending.epoch: ending for ending in self._all(Ending, ENDINGS)}

    @property
    def ending(self) -> Ending | None:
        return self.endings.get(self.owners[-1].epoch)

    @cached_property
    def tasks(self) -> dict[str, Message]:
        return {m.id: m for m in self._messages if m.type in ("task", "pack", "undo")}

    @cached_property
    def replies(self) -> list[Message]:
        return [m for m in self._messages if m.reply_to in self.tasks]

    @cached_property
    def charges(self) -> list[Charge]:
        return [each for each in self._all(Charge, CHARGES) if each.started < self._until]

    @cached_property
    def tools(self) -> list[ToolUsed]:
        return [each for each in self._all(ToolUsed, TOOLS) if each.started < self._until]

    @cached_property
    def plans(self) -> list[Proposal]:
        return self._all(Proposal, PLANS)

    @cached_property
    def recalls(self) -> list[Recalled]:
        return self._all(Recalled, RECALLS)

    @cached_property
    def postings(self) -> list[Posting]:
        return self._all(Posting, HOSTS)

    @cached_property
    def models(self) -> dict[str, str | None]:
        """Each role's first model. A function role has none."""
        return {row.name: row.model for row in self.start.preview.roles}

    def owner_at(self, moment: float) -> Owner:
        position = bisect_right(self.owners, moment, key=lambda owner: owner.at)
        return self.owners[max(position - 1, 0)]

    def began(self, task: Message, owner: Owner) -> float:
        """A task that is taken up again has only its first message, from before the pause."""
        return task.at if self.owner_at(task.at) is owner else owner.at

    def is_embedding(self, charge: Charge) -> bool:
        """A charge does not say so, but only an embedder reads and writes nothing."""
        first = self.models.get(charge.role)
        writes_nothing = charge.usage.input_tokens > 0 and charge.usage.output_tokens == 0
        return first is None or (charge.name != first and writes_nothing)

    @cached_property
    def _messages(self) -> list[Message]:
        messages = (each for each in self._all(Message, MESSAGES) if each.at < self._until)
        return sorted(messages, key=lambda each: each.at)

    @cached_property
    def _until(self) -> float:
        later = self._bodies[OWNERS][len(self.owners) :]
        return parse(Owner, later[0]).at if later else math.inf

    def _all(self, kind: type[T], topic: str) -> list[T]:
        return [parse(kind, body) for body in self._bodies[topic]]


def tool_name(used: ToolUsed) -> str:
    """A name that a model made up is content, and there is no end to such names."""
    return UNKNOWN_TOOL if used.code == "unknown_tool" else used.tool
