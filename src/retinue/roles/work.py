"""From a message to its reply: read the references, do the work, write the result."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from retinue.blackboard.board import result_ref, working_ref
from retinue.blackboard.values import Codec, Value
from retinue.protocol.chat import ToolSpec
from retinue.protocol.errors import BoardError, RetinueError, Stop, describe
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.context import Context, context_maker
from retinue.roles.forms import Interim
from retinue.roles.loop import ModelLoop
from retinue.roles.plan_forms import Directing
from retinue.roles.planning import Calling, call_tool, direct
from retinue.roles.prompts import label_of
from retinue.roles.recall import recall
from retinue.roles.role import FunctionRole, Role
from retinue.roles.task import Task
from retinue.roles.tool_calls import EFFECTS, SideEffect, ToolCall
from retinue.store.base import Record
from retinue.store.journal import Journal, record
from retinue.tools.failures import without_secrets
from retinue.tools.tool import call_within

MESSAGES = "messages"
CLOCK_SKEW = 5.0
"""How late a message may seem, by another machine's clock, before it counts as expired."""

inside_a_role = contextvars.ContextVar("inside_a_role", default=False)


class Brief(NamedTuple):
    """References that would not fit in a message, kept on the blackboard instead."""

    attached: Sequence[tuple[str, ContextRef]] = ()
    items: Sequence[tuple[str, ContextRef]] = ()
    """For a pack: each item's own step, and its task."""

    def encode(self) -> Value:
        return Value([[[label, ref.model_dump()] for label, ref in part] for part in self])

    @classmethod
    def decode(cls, value: Value) -> Brief:
        return cls(*([(label, ContextRef(**ref)) for label, ref in part] for part in value.data))


async def handle(task: Task) -> Message:
    """Always gives a reply, which is journaled if the store allows."""
    message, journal = task.message, task.journal
    if task.replaying and (earlier := await finished(journal, message.id)):
        return earlier
    inside_a_role.set(True)
    journal.note(record(MESSAGES, message.id, message))
    try:
        if message.deadline and time.time() > message.deadline + CLOCK_SKEW:
            raise Stop(Cause.TIME, f"The message to {task.name} expired before it was delivered.")
        async with task.clock:
            ref, records = await _work(task)
        reply = reply_to(message, ref)
        await journal.commit(*records, record(MESSAGES, reply.id, reply))
    except asyncio.CancelledError:
        reply = await _fail(task, Stop(Cause.CANCELLED, f"{task.name} was cancelled."))
    except BaseException as error:  # user code may raise anything, even SystemExit
        reply = await _fail(task, _as_stop(task, error))
    task.tally.seconds = task.clock.counted
    return reply


async def finished(journal: Journal, step: str) -> Message | None:
    return await journal.get(Message, MESSAGES, f"{step}/result")


def reply_to(message: Message, outcome: ContextRef | Stop | None, epoch: int = 0) -> Message:
    """A task has one result, but can fail once under each owner of the run."""
    fields: dict[str, Any] = {
        "type": "result",
        "id": f"{message.id}/result",
        "context_ref": outcome,
    }
    if isinstance(outcome, Stop):
        fields = {
            "type": "failure",
            "id": f"{message.id}/failure{epoch}",
            "payload": {"cause": outcome.cause, "reason": outcome.reason},
            "context_ref": outcome.handover,
        }
    return Message(
        sender=message.recipient, recipient=message.sender, reply_to=message.id, **fields
    )


def handover_packet(
    role: str, step: str, stop: Stop, task: ContextRef | None, trajectory: Sequence[str]
) -> dict[str, Any]:
    return {
        "role": role,
        "step": step,
        "cause": stop.cause.value,
        "reason": stop.reason,
        "task": task and task.model_dump(mode="json"),
        "trajectory": list(trajectory),
    }


async def _work(task: Task) -> tuple[ContextRef | None, list[Record]]:
    message, role = task.message, task.role
    if message.type == "undo":
        await _undo(task, message.payload["effect"])
        return None, []
    assert message.context_ref is not None
    brief = Brief()
    if "brief" in message.payload:
        brief = Brief.decode(await task.board.read(ContextRef(**message.payload["brief"])))
    refs = [ref for _, ref in brief.items] or [message.context_ref]
    task.attached = dict(brief.attached)
    for ref in (*refs, *task.attached.values()):
        task.access._grant(ref)
    items = await task.access._open(refs)
    task.tally.task_bytes = sum(len(item.text.encode()) for item in items)

    if isinstance(role, FunctionRole):
        result = await _call_function(task, role, items[0])
    elif isinstance(task.duty, Calling):
        result = await call_tool(task, task.duty, items[0].data)
    else:
        assert isinstance(role, Role)
        result = await _converse(task, role, items)
    if brief.items:
        return _stage_pack(task, [step for step, _ in brief.items], result)
    if isinstance(result, Interim):
        ref, result = working_ref(task.name, task.step), result.data
    else:
        ref = result_ref(task.name, task.step)
    value = task.board.codec.encode(result)
    task.tally.add_result(value.text, len(value.data) if value.has_parts else 0)
    return ref, task.board.stage(ref, value, task.step)


async def _converse(task: Task, role: Role[Any], items: list[Value]) -> Any:
    labelled = [
        (label_of(ref), ref)
        for namespace in role.reads
        for ref in (await task.access.refs(namespace)).values()
    ]
    # What the role was sent is not shown a second time because it also reads it.
    sent = {task.message.context_ref, *task.attached.values()}
    labelled = [(label, ref) for label, ref in labelled if ref not in sent]
    labelled += task.attached.items()
    values = await task.access._open([ref for _, ref in labelled]) if labelled else []
    context = [(label, value) for (label, _), value in zip(labelled, values, strict=True)]
    if role.memory:
        context += await recall(task, role.memory, items[0].text)
    tools: tuple[ToolSpec, ...] = ()
    if role.tools:
        controls = await task.controls()
        tools = await task.resident.toolbox.offered(items[0].text, role.limits.tools, controls)
    if isinstance(task.duty, Directing):
        return await direct(task, role, tools, context, items[0])
    return await ModelLoop(task, role, tools, context, items, task.duty).run()


async def _call_function(task: Task, role: FunctionRole[Any], item: Value) -> Any:
    argument = _as_declared(task.board.codec, item, role._takes)
    context = Context(task, task.step)
    arguments = (argument, context) if role.takes_context else (argument,)
    try:
        result = await call_within(None, partial(role.function, *arguments), task.resident.threads)
    except BaseException as error:
        await context._close(finish=not isinstance(error, asyncio.CancelledError))
        raise
    await context._close(finish=False)
    return result


def _as_declared(codec: Codec, item: Value, annotation: Any) -> Any:
    """Plain JSON, as a file gives it, becomes the classes that the function's annotation names."""
    if item.shape is None and not isinstance(item.data, str):
        named = Codec()
        named.learn(annotation)
        if named.types:
            return TypeAdapter(annotation).validate_json(item.text)
    return codec.decode(item)


def _stage_pack(
    task: Task, steps: list[str], answers: dict[int, Any]
) -> tuple[ContextRef, list[Record]]:
    """Each answer is stored as its item's own result. The pack's lists which those are."""
    records, done = [], []
    for position, answer in answers.items():
        with suppress(BoardError):
            value = task.board.codec.encode(answer)
            records += task.board.stage(result_ref(task.name, steps[position]), value, task.step)
            task.tally.add_result(value.text, len(value.data) if value.has_parts else 0)
            done.append(position)
    task.tally.is_whole &= len(done) == len(steps)
    ref = working_ref(task.name, task.step)
    return ref, records + task.board.stage(ref, Value(sorted(done)), task.step)


async def _undo(task: Task, effect_id: str) -> None:
    effect = await task.journal.get(SideEffect, EFFECTS, effect_id)
    assert effect is not None
    tool = task.resident.toolbox.declared(effect.tool)
    if not (tool and tool.effect and tool.effect.undo):
        raise Stop(Cause.TOOL, f"{effect.tool} no longer says how it is undone.")
    arguments = tool.undo_arguments(effect.arguments, effect.result)
    call = ToolCall(task, task.step, tool.effect.undo, arguments, context_maker(task))
    seen = await call.observe(typed=True)
    if not seen.ok or seen.stand_in:
        raise Stop(Cause.TOOL, f"{seen.tool} failed ({seen.code}): {seen.cause}")


def _as_stop(task: Task, error: BaseException) -> Stop:
    if task.clock.expired():
        limit = f"{task.role.limits.seconds:g} s"
        return Stop(Cause.TIME, f"{task.name} ran out of its {limit}. Raise Limits(seconds=).")
    stop, text = Stop.of(error, task.name), describe(error)
    # Hidden before the reason is clipped, which could leave half a key.
    if (hidden := without_secrets(text, task.visit.ticket.keys.values())) != text:
        return Stop(stop.cause, f"{task.name} failed: {hidden}", stop.handover)
    return stop


async def _fail(task: Task, stop: Stop) -> Message:
    epoch, records = task.journal.epoch, []
    task.tally.cut_short = stop.cause.status != "failed"
    task.tally.is_whole &= task.tally.cut_short
    if stop.handover is None and stop.cause not in (Cause.CANCELLED, Cause.PERSON, Cause.STORE):
        stop.handover = working_ref(task.name, f"{task.step}:handover{epoch}")
        packet = handover_packet(
            task.name, task.step, stop, task.message.context_ref, task.trajectory
        )
        value = task.board.codec.encode(packet)
        if task.best_answer:
            with suppress(BoardError):
                value = task.board.codec.encode(packet | {"best_answer": task.best_answer[0]})
        records = task.board.stage(stop.handover, value, task.step)
    reply = reply_to(task.message, stop, epoch)
    with suppress(RetinueError):  # the coordinator hears of the failure all the same
        await task.journal.commit(*records, record(MESSAGES, reply.id, reply))
    return reply
