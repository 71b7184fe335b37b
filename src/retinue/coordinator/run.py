"""A run, as users see it."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from pydantic_core import from_json, to_json

from retinue.blackboard.board import Board
from retinue.blackboard.values import Value
from retinue.coordinator.records import Compensation, State
from retinue.coordinator.trace import BoardView, Trace
from retinue.cost.budget import Cost
from retinue.cost.guard import CHARGES
from retinue.cost.preview import Preview, Verdict
from retinue.protocol.errors import RunIncomplete
from retinue.protocol.events import Charge
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause, Status
from retinue.roles.people import DECISIONS, PENDING, Decision, Handover, Pending
from retinue.roles.recall import WARNINGS
from retinue.roles.team import OutputT
from retinue.store.journal import Journal

if TYPE_CHECKING:
    from rich.console import RenderableType


class Run(Generic[OutputT]):
    """`messages`, `board`, `partial` and `fan_outs` are read from the store when first used."""

    def __init__(self, board: Board, state: State, charges: Sequence[Charge]) -> None:
        ending = state.ending
        self.id: str = state.start.id
        self.team: str = state.start.team
        self.started: datetime = datetime.fromtimestamp(state.start.at, UTC)
        self.seconds: float | None = ending.seconds if ending else None
        """Time spent running, which leaves out any spent stopped or waiting."""
        self.status: Status = ending.status if ending else Status.RUNNING
        self.cause: Cause | None = ending.cause if ending else None
        self.reason: str | None = ending.reason if ending else None
        self.preview: Preview = state.start.preview
        self.cost: Cost = Cost.of(charges)
        by_role: defaultdict[str, list[Charge]] = defaultdict(list)
        for charge in charges:
            by_role[charge.role].append(charge)
        self.cost_by_role: dict[str, Cost] = {
            row.name: Cost.of(by_role[row.name]) for row in self.preview.roles
        }
        self.pending: tuple[Pending, ...] = ()
        """What a waiting run needs from a person."""
        self.handover: Handover | None = None
        """For a run that did not complete: the task that stopped it, and what was tried."""
        self.compensations: tuple[Compensation, ...] = ending.compensations if ending else ()
        self.warnings: tuple[str, ...] = ()
        """What the run went on without, such as a memory that was down."""
        self._state = state
        self._output = Value(None)
        self._codec = board.codec
        self._store = board.journal.store
        self._loop: asyncio.AbstractEventLoop | None = None
        """For `after_run` functions: the loop on which the store is still open."""

    def __repr__(self) -> str:
        reason = f", reason={self.reason!r}" if self.reason else ""
        return f"Run({self.id!r}, status={self.status.value!r}{reason}, cost={self.cost!r})"

    @cached_property
    def output(self) -> OutputT:
        if self.status is not Status.COMPLETED:
            raise RunIncomplete(self.reason or "The run has not ended.", self.status)
        output: OutputT = self._codec.decode(self._output, lenient=True)
        return output

    @cached_property
    def partial(self) -> dict[str, list[Any]]:
        """Each role's finished outputs, and any best answer that it gave as a `Partial`."""
        return self._trace.outputs()

    @property
    def messages(self) -> list[Message]:
        return self._trace.messages

    @property
    def board(self) -> BoardView:
        return self._trace.board

    @property
    def fan_outs(self) -> list[Verdict]:
        """The verdicts that the run acted on, made with the real items and the money left."""
        return self._trace.verdicts

    def to_json(self) -> str:
        is_completed = self.status is Status.COMPLETED
        fields = {
            "id": self.id,
            "team": self.team,
            "status": self.status,
            "cause": self.cause,
            "reason": self.reason,
            "started": self.started,
            "seconds": self.seconds,
            "output": self._output.data,
            "partial": None if is_completed or self.cause is Cause.STORE else self.partial,
            "cost": _cost_json(self.cost),
            "cost_by_role": {name: _cost_json(cost) for name, cost in self.cost_by_role.items()},
            "pending": self.pending,
            "handover": self.handover,
            "compensations": self.compensations,
            "warnings": self.warnings,
            "preview": from_json(self.preview.to_json()),
        }
        return to_json(fields, indent=2, inf_nan_mode="null", fallback=str).decode()

    def to_html(self) -> str:
        """One self-contained page."""
        from retinue.reports.html import run_page

        return run_page(self)

    def __rich__(self) -> RenderableType:
        from retinue.reports.terminal import run_view

        return run_view(self)

    def _repr_html_(self) -> str:
        from retinue.reports.html import inline

        return inline(self.to_html())

    @cached_property
    def _trace(self) -> Trace:
        return Trace(self._store, self._state, self._codec)


async def load_run(board: Board, state: State, charges: Sequence[Charge] | None = None) -> Run[Any]:
    journal, ending = board.journal, state.ending
    run: Run[Any] = Run(
        board, state, await journal.all(Charge, CHARGES) if charges is None else charges
    )
    if ending and ending.output:
        run._output = await board.read(ending.output)
    if ending and ending.handover:
        packet = board.codec.decode(await board.read(ending.handover), lenient=True)
        task = packet["task"] and await board.read(ContextRef(**packet["task"]))
        packet["task"] = task and board.codec.decode(task, lenient=True)
        packet |= {"cause": Cause(packet["cause"]), "trajectory": tuple(packet["trajectory"])}
        run.handover = Handover(**packet)
    if ending and (ending.status is Status.WAITING or ending.compensations):
        run.pending = await undecided(journal)
    if state.start.has_memory:
        run.warnings = tuple(await journal.all(str, WARNINGS))
    return run


async def undecided(journal: Journal) -> tuple[Pending, ...]:
    decided = {decision.id for decision in await journal.all(Decision, DECISIONS)}
    return tuple(each for each in await journal.all(Pending, PENDING) if each.id not in decided)


def _cost_json(cost: Cost) -> dict[str, Any]:
    return vars(cost) | {"usd": float(cost.usd)}
