"""Runs a team's present code over a stored run's answers, with no model and no tool.

It is a resume in a scratch store that sees the run's steps but not its results.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from pydantic_core import to_json

from retinue.blackboard.access import READS
from retinue.blackboard.board import Entry
from retinue.coordinator.cast import Cast
from retinue.coordinator.fleet import Fleet
from retinue.coordinator.launch import Launch
from retinue.coordinator.outline import outline
from retinue.coordinator.records import OWNERS, RUN, Owner, Start
from retinue.coordinator.run import Run
from retinue.coordinator.runtime import Runtime
from retinue.coordinator.widths import VERDICTS
from retinue.cost.budget import Budget
from retinue.cost.history import History
from retinue.evaluation.tasks import TOOL_ROUND, last_replies, require_run
from retinue.memory.scope import Scope
from retinue.models.scripted import ScriptedModel
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.events import ToolUsed
from retinue.protocol.messages import Message
from retinue.protocol.status import Cause, Status
from retinue.roles.context import Context
from retinue.roles.people import DECISIONS
from retinue.roles.role import FunctionRole, Member
from retinue.roles.team import Team
from retinue.roles.tool_calls import TOOLS
from retinue.roles.work import MESSAGES
from retinue.store import open_store
from retinue.store.base import Commit, Record, Store
from retinue.store.journal import STEPS, Journal, adapter_for, record
from retinue.store.sqlite import MEMORY, SqliteStore
from retinue.tools.controls import Rehearsal
from retinue.tools.tool import Tool
from retinue.tools.toolbox import declared_tools

T = TypeVar("T")

_SEEN_AS_THEY_WERE = (STEPS, VERDICTS, READS, DECISIONS, "blobs")
_LABEL = re.compile(r"(?P<step>.*):(?P<kind>[a-z]+)(?P<number>[0-9]*)(:[a-z_]+)?")


def replay(team: Team[T], run: Run[Any]) -> Run[T]:
    """What `team`, as it is now, makes of the answers and tool results that `run` got.

    It needs no key and costs nothing. The run that it gives is kept only in memory.
    """
    require_run(run)
    if run.status is Status.RUNNING:
        raise ConfigError(f"Run {run.id} has not ended, so it cannot be replayed.")
    if not run.messages:
        raise ConfigError(f"Run {run.id} ended before it began work, so it has no step to replay.")
    if (now := outline(team)["the team"]) != (was := run._state.start.outline["the team"]):
        raise ConfigError(f"Run {run.id} was made by the {was}, and this is the {now}.")
    offline = ScriptedModel(())
    cast = Cast(team, {each.name: offline for each in team._walk()})
    # Code that holds a connection cannot run without it, so what it did is taken as it was.
    connected = (each for each in cast.roles.values() if _holds_a_connection(each))
    recording = _Recording(run, {each.name for role in connected for each in role._walk()})
    # Today's, so that a diff names a changed prompt, which the replay cannot test.
    instructions = {name: cast.subject(role).wording for name, role in cast.roles.items()}
    called = run._trace.tools
    cast.roles = {
        name: _inert(role, recording, [each for each in called if each.role == name])
        for name, role in cast.roles.items()
    }
    launch = Launch(cast, run.id, Budget())

    async def begin(store: Store, fleet: Fleet, history: History) -> Run[Any]:
        try:
            await recording.attach(team, {n: each for n, each in instructions.items() if each})
            return await launch.resume(store, fleet, history)
        finally:
            await recording.detach()

    with Runtime(None, MEMORY) as runtime:
        runtime._store = recording
        replayed: Run[T] = runtime._launch(launch, begin).wait()
    return replayed


class _Recording(SqliteStore):
    """A store in memory that takes over each record of the original when a step asks for it."""

    def __init__(self, run: Run[Any], taken_whole: set[str]) -> None:
        super().__init__(MEMORY)
        self.taken_whole = taken_whole
        self._original = run
        self._space = Journal(self, run.id).space
        self._source: Store | None = None
        self._replies: dict[str, Message] = {}

    async def attach(self, team: Team, instructions: dict[str, str]) -> None:
        await self.open()
        run = self._original
        location = run._store.location
        self._source = source = run._store if location == MEMORY else await open_store(location)
        journal, start = Journal(source, run.id), run._state.start
        messages = await journal.all(Message, MESSAGES)
        self._replies = last_replies(messages)
        # Faults are in the recorded results already, and a conversation must not gain a turn.
        rehearsal = start.rehearsal and Rehearsal({}, start.rehearsal.blocks_effects)
        start = replace(start, outline=outline(team), scope=Scope(start.scope.user))
        start = replace(start, rehearsal=rehearsal, instructions=instructions)
        records = [
            Record(RUN, f"{RUN}/start", adapter_for(Start).dump_json(start).decode()),
            record(OWNERS, "1", Owner.after(0, None)),
        ]
        for message in messages:
            role = message.sender if message.reply_to else message.recipient
            if role in self.taken_whole and message.type != "note":
                records.append(record(MESSAGES, message.id, message))
        for topic in await source.topics(self._space):
            for entry in await journal.all(Entry, topic) if topic.startswith("board/") else ():
                if entry.key[0] not in "#~" or entry.namespace in self.taken_whole:
                    records.append(record(topic, f"{entry.key}@{entry.version}", entry))
        await self.commit(Commit(self._space, records))

    async def detach(self) -> None:
        source, self._source = self._source, None
        if source and source is not self._original._store:
            await source.aclose()

    async def get(self, space: str, ids: Sequence[str]) -> list[str | None]:
        bodies = await super().get(space, ids)
        if space != self._space or self._source is None:
            return bodies
        return [body or await self._take(id) for id, body in zip(ids, bodies, strict=True)]

    def stop_at(self, step: str, missing: str) -> Stop:
        """The task's own failure, such as an outage, if that is why nothing was recorded."""
        if (reply := self._replies.get(step)) and reply.type == "failure":
            return Stop(Cause(reply.payload["cause"]), reply.payload["reason"])
        return _unrecorded(f"{missing} at step {step}")

    async def _take(self, id: str) -> str | None:
        topic, _, name = id.partition("/")
        if topic == "board":  # of the by-products, only tools' results are not made again
            namespace, _, key = name.rpartition("@")[0].partition("/")
            is_result = key.startswith("~") and TOOL_ROUND.fullmatch(key)
            return await self._copy(f"board/{namespace}", id) if is_result else None
        if topic == STEPS and TOOL_ROUND.fullmatch(name):
            await self._copy(TOOLS, f"{TOOLS}/{name}")
        elif topic == STEPS and (label := _LABEL.fullmatch(name)):
            return await self._take_step(id, label["step"], label["kind"], label["number"])
        return await self._copy(topic, id) if topic in _SEEN_AS_THEY_WERE else None

    async def _take_step(self, id: str, step: str, kind: str, number: str) -> str | None:
        if kind == "handled":  # a failed call is not tried again, unless the run itself did
            if not (tried := TOOL_ROUND.fullmatch(step)):
                return None
            again = await self._find(f"{STEPS}/{tried['call']}/{int(tried['number']) + 1}")
            return None if again else to_json(True).decode()
        # These marks tell a resume to skip work, or to go on past a stop.
        if kind in ("round", "failed"):
            return None
        if kind == "exit" and not await self._find(f"{STEPS}/{step}:m{int(number) + 1}"):
            return None
        if kind == "fruitless" and not await self._find(f"{MESSAGES}/{step}.again.plan"):
            return None
        body = await self._copy(STEPS, id)
        if body is None and kind == "m":
            raise self.stop_at(step, f"answer {number}")
        return body

    async def _copy(self, topic: str, id: str) -> str | None:
        if (body := await self._find(id)) is not None:
            await self.commit(Commit(self._space, [Record(topic, id, body)]))
        return body

    async def _find(self, id: str) -> str | None:
        assert self._source
        return (await self._source.get(self._space, [id]))[0]


def _holds_a_connection(role: Member[Any]) -> bool:
    return isinstance(role, FunctionRole) and bool(role.deps or role.memory)


def _inert(role: Member[Any], recording: _Recording, called: list[ToolUsed]) -> Member[Any]:
    """A copy that opens nothing, and whose tools cannot run."""

    async def as_recorded(task: Any, ctx: Context) -> NoReturn:
        raise recording.stop_at(ctx._step, f"output of {role.name}")

    tools = {each.name: each for each in declared_tools(role.tools)}
    for name in {each.tool for each in called if each.code != "unknown_tool"} - tools.keys():
        if isinstance(role, FunctionRole):  # a server that is not started here offered it
            tools[name] = Tool(_nothing, name=name)
    inert = copy.copy(role)
    inert.deps = inert.memory = None
    inert.tools = tuple(map(_InertTool, tools.values()))
    if isinstance(inert, FunctionRole) and role.name in recording.taken_whole:
        inert.function, inert.takes_context = as_recorded, True
    return inert


def _nothing() -> None:
    pass


class _InertTool(Tool):
    def __init__(self, tool: Tool) -> None:
        vars(self).update(vars(tool), health=None, effect=None, on_error={}, price=0, retries=0)

    async def invoke(self, *_: Any, **__: Any) -> NoReturn:
        raise _unrecorded(f"result for this call of {self.name}")


def _unrecorded(what: str) -> Stop:
    return Stop(Cause.ERROR, f"The replay needs what the stored run never got: it has no {what}.")
