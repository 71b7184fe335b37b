"""What a report says of failed items, of people's decisions and of tool calls."""

from __future__ import annotations

from datetime import UTC, datetime
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from retinue.blackboard.board import Board
from retinue.journal import step_ids
from retinue.journal.fan_outs import fan_out_records
from retinue.journal.losses import failure_names, outer_keys
from retinue.journal.reader import RunReader
from retinue.journal.topics import DECISIONS, MESSAGES, PENDING
from retinue.journal.transcript.disclosure import Disclosure
from retinue.journal.transcript.reading import Selection, exchanges
from retinue.reports.listings import MAX_REQUESTS, Listing, text_of

MAX_FAILURES = 50
_REQUESTS_SEARCHED = 1000


class FailedItem(NamedTuple):
    name: str
    role: str
    reason: str
    input: str | None
    answer: str | None
    """The last that a model gave for it, if any."""


class Decided(NamedTuple):
    verb: str
    by: str
    at: datetime
    role: str
    request: str
    arguments: str | None
    text: str
    """The answer or the reason."""


class ToolUse(NamedTuple):
    role: str
    tool: str
    failure: str
    seconds: float


def failed_items(reader: RunReader, disclosure: Disclosure) -> Listing[FailedItem]:
    """A subtask has no position, so only its name and reason are known."""
    every = (
        (each, position, failure)
        for each in reader.failures
        for failure, position in zip_longest(each.failures, each.positions)
    )
    if not (chosen := list(islice(every, MAX_FAILURES))):
        return Listing([], 0)
    places = [(each.step, position) for each, position, _ in chosen if position is not None]
    inputs, answers = _inputs(reader, places), _answers(reader, places, disclosure)
    outer = reader.fetch(lambda board: outer_keys(board, reader.failures[:MAX_FAILURES]))
    names, items = failure_names(reader.failures, outer, disclosure.text), []
    for (each, position, (_, role, reason)), name in zip(chosen, names, strict=False):
        given = inputs.get(place := (each.step, position))
        items.append(
            FailedItem(name, role, reason, given and disclosure.text(given), answers.get(place))
        )
    return Listing(items, sum(len(each.failures) for each in reader.failures))


def decisions(reader: RunReader, disclosure: Disclosure) -> Listing[Decided]:
    made = [each for each in reader.all(DECISIONS) if each.at < reader.until]
    asked = {each.id: each for each in reader.all(PENDING)} if made else {}
    made = [each for each in made if each.id in asked]
    shown, text = [], disclosure.text
    for each in made[:MAX_REQUESTS]:
        request = asked[each.id]
        granted = "Answered" if request.kind == "question" else "Approved"
        arguments = None if request.arguments is None else text(text_of(request.arguments))
        shown.append(
            Decided(
                granted if each.approved else "Rejected",
                text(each.by),
                datetime.fromtimestamp(each.at, UTC),
                request.role,
                text(request.text),
                arguments,
                text(each.text),
            )
        )
    return Listing(shown, len(made))


def tool_uses(reader: RunReader, disclosure: Disclosure) -> Listing[ToolUse]:
    """Failures first. A model can make up a tool's name, so names are content too."""
    failed, others, total = list[ToolUse](), list[ToolUse](), 0
    for used in reader.each_tool():
        total += 1
        if len(kept := others if used.ok else failed) < MAX_REQUESTS:
            failure = "" if used.ok else disclosure.text(used.code or "failed")
            kept.append(
                ToolUse(used.role, disclosure.text(used.tool), failure, used.ended - used.started)
            )
    return Listing([*failed, *others][:MAX_REQUESTS], total)


def _inputs(reader: RunReader, places: list[tuple[str, int]]) -> dict[Any, str]:
    tasks = {each.step: each.task for each in fan_out_records(reader)}

    async def read(board: Board) -> dict[Any, str]:
        found = {}
        for step, position in places:
            if step in tasks and await board.has(tasks[step]):
                found[step, position] = (
                    await (await board.parts(tasks[step])).at((position,))
                ).text
            # It came straight from the fan-out before.
            elif sent := await board.journal.get(MESSAGES, step_ids.child(step, position)):
                assert sent.context_ref
                found[step, position] = (await board.read(sent.context_ref)).text
        return found

    return reader.fetch(read)


def _answers(
    reader: RunReader, places: list[tuple[str, int]], disclosure: Disclosure
) -> dict[Any, str]:
    place_of = {step_ids.child(*place): place for place in places}
    answers = {}
    failed = exchanges(reader, Selection(failed=True), disclosure)
    for each in islice(failed, _REQUESTS_SEARCHED if places else 0):
        for step in place_of.keys() & {each.step, *step_ids.ancestors(each.step)}:
            if said := each.answer:
                calls = [f"{call.name}({call.arguments})" for call in said.tool_calls]
                answers[place_of[step]] = "\n".join(filter(None, [said.text, *calls]))
    return answers
