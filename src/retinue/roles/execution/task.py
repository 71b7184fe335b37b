"""One task of one role, and everything that it can reach."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from retinue.blackboard.access import BoardAccess
from retinue.blackboard.board import Board
from retinue.blackboard.values import Value
from retinue.cost.budget import Budget
from retinue.cost.history import UsageCounter
from retinue.cost.reservations.guard import Guard, Holdback
from retinue.journal.records import Decision, PaidRequest, Pending
from retinue.journal.replies import origin_of
from retinue.journal.topics import checkpoints
from retinue.journal.transcript.writer import RequestLog, SharedParts
from retinue.memory.knowledge import KnowledgeRequest
from retinue.memory.scope import Scope
from retinue.models.batches.records import Line
from retinue.models.http.failures import InjectedFault
from retinue.models.model import Model
from retinue.models.outages import Outages, is_probe
from retinue.models.scripted import ScriptedModel
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import clip
from retinue.protocol.events import Event, Token
from retinue.protocol.messages import ContextRef, Message
from retinue.roles.execution.approvals import decide
from retinue.roles.execution.functions.call_log import IntentIndex
from retinue.roles.execution.learned import RunEvidence
from retinue.roles.execution.timer import TaskTimer
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.request_keys import AnswerRequest
from retinue.store.journal import Journal
from retinue.tools.controls import Controls, DryRun, recent_switches
from retinue.tools.state import ToolStates
from retinue.tools.tool import Tool

if TYPE_CHECKING:
    from retinue.roles.execution.loaded_role import LoadedRole

T = TypeVar("T")

MAX_TRAJECTORY_LINE = 400


@dataclass(frozen=True)
class RunConfig:
    """What a worker must know to work for one run. It is never stored."""

    run_id: str
    epoch: int
    nonce: str
    """Sets this run apart from a deleted one of the same id, in idempotency keys."""
    budget: Budget | None
    caller: Any
    keys: Mapping[Model, str | None] = field(repr=False)
    streaming: bool
    scope: Scope = field(default_factory=Scope)
    dry_run: DryRun | None = None
    fanned_out: frozenset[str] = frozenset()
    """The roles within a fan-out."""
    reuse: bool = False
    has_history: bool = False


class Assignment(NamedTuple):
    """A message, with what the coordinator adds on delivery."""

    message: Message
    kind: TaskKind
    held_back: Holdback
    replaying: bool
    """The journal may already hold some of this task's steps."""


class Isolation(Protocol):
    async def run(self, task: Task, tool: Tool, arguments: dict[str, Any], key: str) -> Any:
        """Runs a tool in a process of its own, under the idempotency `key`."""


class WorkerServices(Protocol):
    """What a task asks of the coordinator and of its worker."""

    isolation: Isolation | None

    def emit(self, event: Event) -> None: ...

    async def run_team(self, task: Task, index: int, step: str, ref: ContextRef) -> ContextRef: ...

    async def run_script(self, task: Task, position: int, prompt: Prompt) -> Answer: ...

    async def consult(
        self, task: Task, request: KnowledgeRequest | AnswerRequest | Line
    ) -> Any: ...


@dataclass
class RunSession:
    """One run, as one worker sees it."""

    config: RunConfig
    board: Board
    guard: Guard
    services: WorkerServices

    @cached_property
    def outages(self) -> Outages:
        return Outages(self.board.journal, self.config.fanned_out, self.services.emit)

    @cached_property
    def own_tool_states(self) -> ToolStates | None:
        """A dry run keeps its breakers and caches apart from those of real runs."""
        return ToolStates() if self.config.dry_run else None

    @cached_property
    def evidence(self) -> RunEvidence:
        return RunEvidence(self.board.journal.store, self.config)

    @cached_property
    def intents(self) -> IntentIndex:
        return IntentIndex(self.board.journal)

    @cached_property
    def request_parts(self) -> SharedParts:
        return SharedParts(self.board.journal, tuple(self.config.keys.values()))


class Task:
    def __init__(self, loaded: LoadedRole, session: RunSession, assignment: Assignment) -> None:
        self.loaded = loaded
        self.session = session
        self.message, self.kind, self.held_back, self.replaying = assignment
        self.role = loaded.role
        self.targets = loaded.targets_for(self.kind)
        self.name = loaded.role.name
        self.step = self.message.id
        self.origin = origin_of(self.message)
        self.config = session.config
        self.services = session.services
        self.guard = session.guard
        self.outages = session.outages
        self.board = session.board
        self.journal: Journal = session.board.journal
        self.access = BoardAccess(
            session.board,
            self.name,
            self.role.reads,
            self.step,
            replaying=self.replaying,
            origin=self.origin,
        )
        self.requests = RequestLog(session.request_parts, self.name, self.step)
        self.attached: dict[str, ContextRef] = {}
        self.counter = UsageCounter()
        self.shown: list[tuple[str, Value]] = []
        """What its model sees beside the task."""
        self.history: Value | None = None
        """The earlier turns that the run was given."""
        self.paid: list[PaidRequest] = []
        self.is_first_hand = True
        """False once an answer is replayed or reused, is a fallback's, or missed some input."""
        self.trajectory: list[str] = []
        self.best_answer: list[Any] = []
        """Holds one value once there is one, since None is an answer too."""
        self.last_answer = Answer("")
        """The one that its output was read from."""
        self.timer = TaskTimer(self.role.limits.seconds)
        self.is_cancelled = False
        """Stays true even if the role's code swallows the cancellation."""

    def trace(self, line: str) -> None:
        self.trajectory.append(clip(line, MAX_TRAJECTORY_LINE))

    def waiting(self) -> TaskTimer:
        return self.timer

    async def once(self, id: str, kind: type[T], work: Callable[[], Awaitable[T]]) -> T:
        """Journals what depends on timing or history before it is used, and replays it."""
        journal, topic = self.journal, checkpoints(kind)
        if self.replaying:
            (body,) = await journal.store.get(journal.space, [topic.id(id)])
            if body is not None:
                return topic.parse(body)
        result = await work()
        await journal.commit(topic.record(id, result))
        return result

    async def controls(self) -> Controls:
        config = self.config
        return Controls(await recent_switches(self.journal.store), config.caller, config.dry_run)

    async def why_unusable(self, tool: Tool) -> str:
        return await self.loaded.toolbox.why_unusable(tool, await self.controls())

    async def ask_person(self, pending: Pending) -> Decision:
        """Suspends the task until there is a decision, unless the run must trouble nobody."""
        if (dry_run := self.config.dry_run) and dry_run.blocks_effects:
            return Decision(pending.id, False, "This run is a trial.", time.time())
        return await decide(self.journal, pending)

    def key_of(self, model: Model) -> str | None:
        return self.config.keys.get(model)

    async def send(
        self, model: Model, prompt: Prompt, request_id: str, on_sent: Callable[[], None]
    ) -> Answer:
        try:
            answer = await self._send(model, prompt, request_id, on_sent)
        except BaseException as error:
            self.requests.sent(request_id, model, prompt, error)
            raise
        learned = self.loaded.models.client.output_limits
        if learned and learned.get(model.identity, prompt.output_cap) < prompt.output_cap:
            prompt = replace(prompt, output_cap=learned[model.identity])
        self.requests.sent(request_id, model, prompt, answer)
        return answer

    async def _send(
        self, model: Model, prompt: Prompt, request_id: str, on_sent: Callable[[], None]
    ) -> Answer:
        config = self.config
        fault = config.dry_run and config.dry_run.faults.get(self.name)
        if fault and model is self.targets[0].model:
            raise InjectedFault(model.name, fault)
        is_shown = config.streaming and not is_probe(prompt)
        on_text = partial(self.pass_on, request_id) if is_shown else None
        if not isinstance(model, ScriptedModel):
            client = self.loaded.models.client
            key = config.keys.get(model)
            return await client.send(model, prompt, key=key, on_text=on_text, on_sent=on_sent)
        on_sent()
        position = [target.model for target in self.targets].index(model)
        answer = await self.services.run_script(self, position, prompt)
        if on_text and answer.text:
            on_text(answer.text)
        return answer

    def pass_on(self, request_id: str, text: str) -> None:
        self.services.emit(Token(self.name, self.step, request_id, text))
