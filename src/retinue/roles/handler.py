"""From a message to its reply: read the references, do the work, write the result."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from retinue.blackboard.board import result_ref, working_ref
from retinue.blackboard.values import Codec, Value, list_of
from retinue.journal import step_ids
from retinue.journal.records import Attachments
from retinue.journal.replies import finished, handover_packet, reply_to, result_for
from retinue.journal.topics import EFFECTS, MESSAGES
from retinue.protocol.chat import ToolSpec
from retinue.protocol.errors import BoardError, RetinueError, Stop, describe
from retinue.protocol.messages import ContextRef, Message
from retinue.protocol.status import Cause
from retinue.roles.execution.context import Context, context_maker, warn_of_stray_label
from retinue.roles.execution.functions.call_log import CallLog
from retinue.roles.execution.functions.own_threads import watching_threads
from retinue.roles.execution.memory_access import recall
from retinue.roles.execution.model_loop import ModelLoop
from retinue.roles.execution.reusable import offer_answers, offer_items
from retinue.roles.execution.screening import screen_task
from retinue.roles.execution.task import Task
from retinue.roles.execution.tool_calls import JournaledToolCall
from retinue.roles.planning.formats import LeadTask, MergeTask, ReviewTask
from retinue.roles.planning.lead import ToolStepTask, run_lead, run_tool_step
from retinue.roles.prompting.drafts import SECOND_ANSWER, Draft, stated_confidence
from retinue.roles.prompting.formats import ControlOutput
from retinue.roles.prompting.history import HISTORY, HISTORY_REF
from retinue.roles.prompting.prompts import label_of
from retinue.roles.role import FunctionRole, Role
from retinue.store.base import Record
from retinue.tools.results import measure_files
from retinue.tools.tool import call_within
from retinue.util.concurrency.tasks import callers_loop, inside_a_role
from retinue.util.secrets import without_secrets

CLOCK_SKEW = 5.0
"""How late a message may seem, by another machine's clock, before it counts as expired."""


async def handle(task: Task) -> Message:
    """Always gives a reply, which is journaled if the store allows."""
    message, journal = task.message, task.journal
    if task.replaying and (earlier := await finished(journal, message.id)):
        task.counter.is_whole = False  # or cost history would learn of a task that cost nothing
        return earlier
    inside_a_role.set(True)
    if not task.loaded.is_on_callers_loop:  # in process, it may have another role's context
        callers_loop.set(task.loaded.own_loop)
    journal.note(MESSAGES.record(message.id, message))
    try:
        if message.deadline and time.time() > message.deadline + CLOCK_SKEW:
            raise Stop(Cause.TIME, f"The message to {task.name} expired before it was delivered.")
        async with task.timer:
            ref, records = await _work(task)
        reply = reply_to(message, ref)
        await journal.commit(*records, MESSAGES.record(reply.id, reply))
    except asyncio.CancelledError:
        reply = await _fail(task, Stop(Cause.CANCELLED, f"{task.name} was cancelled."))
    except BaseException as error:  # user code may raise anything, even SystemExit
        reply = await _fail(task, _as_stop(task, error))
    task.counter.seconds = task.timer.counted
    return reply


async def _work(task: Task) -> tuple[ContextRef | None, list[Record]]:
    message, role = task.message, task.role
    if message.type == "undo":
        await _undo(task, message.payload["effect"])
        return None, []
    assert message.context_ref is not None
    attachments = Attachments()
    if "brief" in message.payload:
        attachments = Attachments.decode(
            await task.board.read(ContextRef(**message.payload["brief"]))
        )
    refs = [ref for _, ref in attachments.items] or [message.context_ref]
    task.attached = dict(attachments.attached)
    for ref in (*refs, *task.attached.values()):
        task.access._grant(ref)
    items = await _open(task, refs)
    if task.config.has_history:
        task.history = await task.board.read(HISTORY_REF)
    task.counter.task_bytes = sum(len(item.text.encode()) for item in items)
    if role.screen and not isinstance(task.kind, ToolStepTask):  # whose task is its own plan's
        is_review = isinstance(task.kind, ReviewTask | MergeTask)  # of work that it asked for
        await screen_task(task, items, with_attached=not is_review)

    if isinstance(role, FunctionRole):
        result = await _call_function(task, role, items[0])
    elif isinstance(task.kind, ToolStepTask):
        result = await run_tool_step(task, task.kind, items[0])
    else:
        assert isinstance(role, Role)
        result = await _converse(task, role, items)
    if isinstance(task.kind, Draft):
        return _stage_drafts(task, result if attachments.items else {0: result}, len(items))
    if attachments.items:
        return _stage_pack(task, [step for step, _ in attachments.items], items, result)
    if isinstance(result, ControlOutput):
        ref, result = working_ref(task.name, task.step), result.data
    else:
        ref = result_for(message)
    value = task.board.codec.encode(result)
    if isinstance(role, FunctionRole):
        warn_of_stray_label(task, value)
    task.counter.add_result(value.text, len(value.data) if value.has_parts else 0)
    return ref, task.board.stage(ref, value, task.step) + offer_answers(task, ref)


async def _open(task: Task, refs: list[ContextRef]) -> list[Value]:
    values = await task.access._open(refs)
    for ref, value in zip(refs, values, strict=True):
        task.requests.source(value, ref)
    return values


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
    values = await _open(task, [ref for _, ref in labelled]) if labelled else []
    context = [(label, value) for (label, _), value in zip(labelled, values, strict=True)]
    if role.memory:
        context += await recall(task, role.memory, items[0].text)
    if task.history is not None:
        context.append((HISTORY, task.history))
    task.shown = context
    tools: tuple[ToolSpec, ...] = ()
    if role.tools:
        controls = await task.controls()
        tools = await task.loaded.toolbox.offered(items[0].text, role.limits.tools, controls)
    if isinstance(task.kind, LeadTask):
        return await run_lead(task, role, tools, context, items[0])
    return await ModelLoop(task, role, tools, context, items, task.kind).run()


async def _call_function(task: Task, role: FunctionRole[Any], item: Value) -> Any:
    argument = _as_declared(task.board.codec, item, role.task_type)
    log = await CallLog.load(task) if role.takes_context else None
    context = Context(task, task.origin, log=log)
    arguments = (argument, context) if role.takes_context else (argument,)
    call = partial(role.function, *arguments)
    try:
        with watching_threads(role.function, task.name, task.journal):
            result = await call_within(None, call, task.loaded.threads, queued=task.waiting())
    except BaseException as error:
        await context._close(error)
        raise
    await context._close(None)
    await measure_files(result)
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
    task: Task, steps: list[str], items: list[Value], answers: dict[int, Any]
) -> tuple[ContextRef, list[Record]]:
    """Each answer is stored as its item's own result. The pack's lists which those are."""
    records, done = [], {}
    for position, answer in answers.items():
        with suppress(BoardError):
            value = task.board.codec.encode(answer)
            result = result_ref(task.name, steps[position])
            records += task.board.stage(result, value, task.step)
            task.counter.add_result(value.text, len(value.data) if value.has_parts else 0)
            done[position] = steps[position], result
    task.counter.is_whole &= len(done) == len(steps)
    ref = working_ref(task.name, task.step)
    records += offer_answers(task, ref) + offer_items(task, done, items)
    return ref, records + task.board.stage(ref, Value(sorted(done)), task.step)


def _stage_drafts(
    task: Task, answers: dict[int, Any], size: int
) -> tuple[ContextRef, list[Record]]:
    """None is a result until its fan-out keeps it. Each has its position, and how sure it was."""
    last, drafts = task.last_answer, []
    sure = (last.probability, stated_confidence(last.text)) if size == 1 else (None, None)
    for position, answer in answers.items():
        with suppress(BoardError):
            value = task.board.codec.encode(answer)
            drafts.append(list_of([Value(position), value, *map(Value, sure)]))
            task.counter.add_result(value.text, len(value.data) if value.has_parts else 0)
    task.counter.is_whole &= len(drafts) == size
    ref = working_ref(task.name, task.step)
    offered = offer_answers(task, ref) if task.kind != SECOND_ANSWER else []
    return ref, task.board.stage(ref, list_of(drafts), task.step) + offered


async def _undo(task: Task, effect_id: str) -> None:
    effect = await task.journal.get(EFFECTS, effect_id)
    assert effect is not None
    tool = task.loaded.toolbox.declared(effect.tool)
    if not (tool and tool.effect and tool.effect.undo):
        raise Stop(Cause.TOOL, f"{effect.tool} no longer says how it is undone.")
    arguments = tool.undo_arguments(effect.arguments, effect.result)
    call = JournaledToolCall(task, task.step, tool.effect.undo, arguments, context_maker(task))
    seen = await call.observe(typed=True)
    if not seen.ok or seen.stand_in:
        raise Stop(Cause.TOOL, f"{seen.tool} failed ({seen.code}): {seen.cause}")


def _as_stop(task: Task, error: BaseException) -> Stop:
    if task.timer.expired():
        limit = f"{task.role.limits.seconds:g} s"
        return Stop(Cause.TIME, f"{task.name} ran out of its {limit}. Raise Limits(seconds=).")
    stop, text = Stop.of(error, task.name), describe(error)
    # Hidden before the reason is clipped, which could leave half a key.
    if (hidden := without_secrets(text, task.config.keys.values())) != text:
        return Stop(stop.cause, f"{task.name} failed: {hidden}", stop.handover, stop.limit)
    return stop


async def _fail(task: Task, stop: Stop) -> Message:
    epoch, records = task.journal.epoch, []
    task.counter.cut_short = stop.cause.status != "failed"
    task.counter.is_whole &= task.counter.cut_short
    if stop.handover is None and stop.cause not in (Cause.CANCELLED, Cause.PERSON, Cause.STORE):
        stop.handover = working_ref(task.name, step_ids.handover(task.step, epoch))
        packet = handover_packet(
            task.name, task.step, stop, task.message.context_ref, task.trajectory
        )
        value = task.board.codec.encode(packet)
        if task.best_answer and not isinstance(task.kind, Draft):
            with suppress(BoardError):
                value = task.board.codec.encode(packet | {"best_answer": task.best_answer[0]})
        records = task.board.stage(stop.handover, value, task.step)
    reply = reply_to(task.message, stop, epoch)
    with suppress(RetinueError):  # the coordinator hears of the failure all the same
        await task.journal.commit(*records, MESSAGES.record(reply.id, reply))
    return reply
