"""What a role's screen is shown of its tasks and its tools' results, and what a verdict does."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from retinue.blackboard.board import working_ref
from retinue.blackboard.values import Value
from retinue.journal import step_ids
from retinue.journal.records import Pending, Screened
from retinue.journal.topics import MARKS, warning
from retinue.protocol.errors import Stop, Suspended, clip
from retinue.protocol.status import Cause
from retinue.roles.execution.screener import Incoming
from retinue.roles.execution.task import Task
from retinue.roles.prompting.formats import TaskKind
from retinue.tools.observation import Observation

WITHHELD = "screened"
"""The code of a call whose result was blocked."""

_THE_TASK = "the task"
_BYTES_IN_A_REQUEST = 64 * 1024
_ESCAPE = re.compile(r"\\(?:[\\bfnrt]|u00[01][0-9a-f])")


async def screen_task(task: Task, items: Sequence[Value], *, with_attached: bool) -> None:
    """Returns only if the role may see its task, and what came with it."""
    texts = [Incoming(_THE_TASK, await _text_of(task, item)) for item in items]
    for label, ref in task.attached.items() if with_attached else ():
        if ref.namespace != task.name:
            text = await _text_of(task, await task.board.read(ref))
            texts.append(Incoming(f"the {label.removeprefix('your ')}", text))
    for number, turn in enumerate(task.history.data if task.history else ()):
        texts.append(Incoming(f"history[{number}]", turn["content"]))

    verdicts: dict[str, tuple[Incoming, Screened]] = {}
    for each in texts:
        verdict = await task.loaded.screener.verdict(task, each)
        if verdict.action == "block":  # before anyone is asked about another part
            raise _blocked(task, each, verdict)
        verdicts.setdefault(verdict.id, (each, verdict))
    waiting = None
    for each, verdict in verdicts.values():
        try:
            if stop := await _settle(task, each, verdict):
                raise stop
        except Suspended as suspended:  # the others are asked about at the same time
            waiting = waiting or suspended
    if waiting:
        raise waiting


async def screen_answer(task: Task, text: str) -> None:
    """Returns only if the role may see what a person said to its question."""
    if not (task.role.screen and text):
        return
    if stop := await _screen(task, Incoming("the answer to its question", text)):
        raise stop


async def screen_result(
    task: Task, seen: Observation, arguments: dict[str, Any], *, has_effect: bool
) -> Observation:
    """What the role may see of a call. The journal keeps the call as it was, so none is redone."""
    has_value = seen.ok and seen.stand_in != "skipped"
    parts = [await _text_of(task, seen.value) if has_value else "", seen.cause, *seen.left_out]
    what = f"the {'result' if seen.ok else 'error'} of {seen.tool}"
    incoming = Incoming(what, "\n\n".join(filter(None, parts)), seen.tool, seen.via)
    stop = await _screen(task, incoming, arguments)
    if stop is None:
        return seen
    # The check's reason may quote the text, so only people are given it.
    task.journal.note(warning(stop.reason))
    if not seen.ok:
        return replace(seen, cause="a screen withheld the text of its error", left_out=[])
    if has_effect:  # whoever is told that a call failed may make it again
        reason = f"{task.name}'s screen withheld {what}, whose side effect may have happened."
        raise Suspended(Stop(stop.cause, reason))
    return Observation(seen.tool, False, None, WITHHELD, "a screen withheld its result", "revise")


async def _text_of(task: Task, value: Value) -> str:
    documents = [each for each in value.files if each.size and not (each.is_image or each.problem)]
    extracts = [await task.board.files.extract(each) for each in documents]
    text = value.text if isinstance(value.data, str) else _ESCAPE.sub(_unescaped, value.text)
    return "\n\n".join([text, *(each.text for each in extracts)])


def _unescaped(escape: re.Match[str]) -> str:
    """JSON spells a line break with a letter, which would join the next word and hide it."""
    return escape[0] if escape[0] == "\\\\" else str(json.loads(f'"{escape[0]}"'))


async def _screen(
    task: Task, incoming: Incoming, arguments: dict[str, Any] | None = None
) -> Stop | None:
    """A stop if the text is blocked, or a person rejects it."""
    verdict = await task.loaded.screener.verdict(task, incoming)
    if verdict.action == "block":
        return _blocked(task, incoming, verdict)
    return await _settle(task, incoming, verdict, arguments)


def _blocked(task: Task, incoming: Incoming, verdict: Screened) -> Stop:
    return Stop(Cause.BLOCKED, f"{task.name}'s screen blocked {incoming.what}: {verdict.reason}")


async def _settle(
    task: Task, incoming: Incoming, verdict: Screened, arguments: dict[str, Any] | None = None
) -> Stop | None:
    """Warns of flags, and asks a person if a check wants that. A stop if they say no."""
    # Equal items of a fan-out are each reported, but not each time that a lead gets its task.
    is_own = incoming.what == _THE_TASK and type(task.kind) is TaskKind
    where = f"{incoming.what} at step {task.origin if is_own else verdict.step}"
    for reason in verdict.flags:
        task.journal.note(warning(f"{task.name}'s screen flagged {where}: {reason}"))
    if verdict.action != "ask":
        return None
    id = step_ids.pending(verdict.id)
    details: dict[str, Any] = {"text": incoming.text}
    # Whoever sent the task can see a request, and a result may not be for their eyes.
    if incoming.tool or clip(incoming.text, _BYTES_IN_A_REQUEST) != incoming.text:
        ref = working_ref(task.name, step_ids.within(verdict.step, f"held-{id}"))
        await task.board.put(ref, Value(incoming.text), verdict.step)
        details = {"text_at": f"{ref.namespace}/{ref.key}"}
        details |= {"arguments": arguments} if incoming.tool else {}
    text = f"{task.name}'s screen holds {where}: {verdict.reason}"
    decision = await task.ask_person(Pending(id, "screen", task.name, text, details))
    if decision.approved:
        return None
    mark = step_ids.handled(verdict.id)
    if not await task.journal.get(MARKS, mark):  # or each resume would renew it
        await task.loaded.screener.remember(task, incoming)
        await task.journal.commit(MARKS.record(mark, True))
    reason = f"{task.name}'s screen held {incoming.what}, and it was rejected. {decision.text}"
    return Stop(Cause.REJECTED, reason.strip())
