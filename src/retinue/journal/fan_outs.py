"""Each fan-out of a run, item by item, however far it got."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from retinue.blackboard.board import SEEDED_KEY, TASK_REF, Board, is_result, result_ref, step_of
from retinue.blackboard.pages import Parts, key_at, keys_of
from retinue.blackboard.values import Codec, Value
from retinue.cost.preview import Node
from retinue.journal import step_ids
from retinue.journal.item_refs import ItemRefs
from retinue.journal.reader import RunReader
from retinue.journal.records import FailureList, FanOutRecord
from retinue.journal.topics import FAN_OUTS
from retinue.protocol.errors import ConfigError
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Status

FAILED_SHAPE = ["object", "retinue.protocol.status:Failed"]
WHOLE_ROWS = "_rows"
"""A shared value with the task's rows in full, when the roles see only some of their columns."""
ROW_WARNINGS = "_row_warnings"
"""Given like a shared value, by whoever read the task from a file. They become the run's."""

_WHOLE_ROWS = ContextRef(namespace=WHOLE_ROWS, key=SEEDED_KEY)
_FOUND_AT_ONCE = 1000


class ItemResult(NamedTuple):
    key: Any
    has_key: bool
    """False for an item of a list, whose key is its position."""
    item: Value
    output: Value | None
    error: str | None


class Progress(NamedTuple):
    team: str
    finished: int
    total: int


class _Cells(NamedTuple):
    given: dict[str, Any]
    gave: dict[str, Any]
    error: str | None


class Rows:
    """Each item of a fan-out beside its output. Unless `keep`, each pass reads the store again.

    Every row has every column. Where two share a name, the item's keeps it.
    """

    def __init__(self, reader: RunReader, name: str | None = None, *, keep: bool = False) -> None:
        nodes = [each for each in _walk(reader.start.preview.team) if each.kind == "FanOut"]
        records = _records(reader, nodes)
        names = list(dict.fromkeys([*(e.team for e in records), *(e.name for e in nodes)]))
        if not names:
            raise ConfigError(f"{reader.start.team} has no fan-out, so its run has no rows.")
        if name not in (None, *names):
            raise ConfigError(f"The run has no fan-out {name!r}. It has: {', '.join(names)}.")
        self._reader = reader
        self._records = records
        self._chosen = [each for each in records if each.team == name] if name else _first(records)
        self._finished: dict[str, ItemRefs] = {}
        """By step, as the first pass found them, so that a run at work gives the same rows."""
        self._kept = list(self._cells()) if keep else None
        self.count = self.errors = 0
        given, gave = dict[str, Any](), dict[str, Any]()
        for cells in self._cells() if self._kept is None else self._kept:
            given |= cells.given
            gave |= cells.gave
            self.count += 1
            self.errors += cells.error is not None
        if self.count == self.errors:  # no answer shows the fields, but the output's type does
            team = self._chosen[0].team if self._chosen else None
            gave = dict.fromkeys(next((n.output_fields for n in nodes if n.name == team), ()))
        taken = {"error"}
        self._inputs = _columns(given, taken, "item_")
        self._outputs = _columns(gave or ["output"], taken, "output_")
        self.columns = [*self._inputs.values(), *self._outputs.values(), "error"]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for given, gave, error in self._cells() if self._kept is None else self._kept:
            yield (
                {column: given.get(name) for name, column in self._inputs.items()}
                | {column: gave.get(name) for name, column in self._outputs.items()}
                | {"error": error}
            )

    def _cells(self) -> Iterator[_Cells]:
        async def read(board: Board) -> AsyncIterator[list[ItemResult]]:
            for record in self._chosen:
                async for page in self._results(board, record):
                    yield page

        results = chain.from_iterable(self._reader.stream(read))
        return (_cells_of(each, self._reader.codec) for each in results)

    async def _results(self, board: Board, record: FanOutRecord) -> AsyncIterator[list[ItemResult]]:
        reasons = {
            position: reason
            for each in self._reader.failures
            if each.step == record.step
            for position, (_, _, reason) in zip(each.positions, each.failures, strict=True)
        }
        ending, start = self._reader.state.ending, 0
        unfinished = f"It has not finished. {ending.reason or '' if ending else ''}".strip()
        async for items in self._items(board, record):
            positions = range(start, start := start + len(items))
            outputs, results = await self._outputs_at(board, record, positions), []
            for position, (key, has_key, item) in zip(positions, items, strict=True):
                output, error = outputs.get(position), None
                if output is None:
                    error = reasons.get(position, unfinished)
                elif output.shape == FAILED_SHAPE:
                    error, output = output.data["reason"], None
                results.append(ItemResult(key, has_key, item, output, error))
            yield results

    async def _items(
        self, board: Board, record: FanOutRecord
    ) -> AsyncIterator[list[tuple[Any, bool, Value]]]:
        # If it took each item as the fan-out before it finished that, the two stopped together.
        if not await board.has(record.task):
            async for earlier in self._results(board, self._before(record)):
                yield [(e.key, e.has_key, e.output or Value(None)) for e in earlier]
            return
        is_whole = WHOLE_ROWS in self._reader.start.shared and await _takes_the_task(board, record)
        parts = await board.parts(_WHOLE_ROWS if is_whole else record.task)
        async for start, page in parts.pages():
            keys = [board.codec.decode(key, lenient=True) for key in keys_of(page, start)]
            yield [(key, parts.is_dict, item) for key, item in zip(keys, page.parts, strict=True)]

    async def _outputs_at(
        self, board: Board, record: FanOutRecord, positions: range
    ) -> dict[int, Value]:
        if record.result:
            results = await board.parts(record.result)
            return {n: await results.at((n,)) for n in positions}
        if record.step not in self._finished:
            self._finished[record.step] = await self._find_finished(board, record)
        refs = {n: ref for n in positions if (ref := self._finished[record.step].get(n))}
        return dict(zip(refs, await board.read_many(list(refs.values())), strict=True))

    async def _find_finished(self, board: Board, record: FanOutRecord) -> ItemRefs:
        first = record
        while not await board.has(first.task):
            first = self._before(first)
        count = (await board.parts(first.task)).count
        refs = ItemRefs(record.step, count, record.finished)
        # Its driver may have died, or stopped before it heard of the last few. A role's own results
        # can still be found, though in a retry they may be those of an earlier input.
        for start in () if record.finished and record.retry else range(0, count, _FOUND_AT_ONCE):
            positions = [
                n for n in range(start, min(start + _FOUND_AT_ONCE, count)) if n not in refs
            ]
            own = [result_ref(record.member, step_ids.child(record.step, n)) for n in positions]
            for position, entry in zip(positions, await board.find(own), strict=True):
                if entry and entry.at < self._reader.until:
                    refs.set(position, entry.ref)
        return refs

    def _before(self, record: FanOutRecord) -> FanOutRecord:
        return next(each for each in self._records if each.step == step_of(record.task.key))


async def failed_positions(items: Parts) -> set[int]:
    """Of the items that an earlier fan-out kept as failed."""
    return {
        position
        async for start, page in items.pages()
        for position, shape in enumerate(page.shape[1] if page.shape else (), start)
        if shape == FAILED_SHAPE
    }


def gaps_in_rows(reader: RunReader) -> Iterator[str]:
    """What a person may expect in the default rows, and will not find."""
    records = fan_out_records(reader)
    if not (chosen := _first(records)):
        return
    name = chosen[0].team
    apart = (
        each.team
        for each in records
        if each.team != name and not any(step_ids.may_lie_within(each.step, c.step) for c in chosen)
    )
    if others := ", ".join(dict.fromkeys(apart)):
        yield f"The rows are those of {name}, without the outputs and errors of {others}."
    if WHOLE_ROWS in reader.start.shared and not all(
        reader.fetch(partial(_takes_the_task, record=each)) for each in chosen
    ):
        yield (
            f"{name} was not given the file's rows as they are, so the rows lack the columns that "
            "--columns left out. Add any that you need to --columns."
        )


def progress(reader: RunReader) -> Progress | None:
    """How far the first fan-out got. It reads no item, so a large job is counted quickly."""
    chosen = _first(fan_out_records(reader))
    failed = {each.step: len(each.failures) for each in reader.failures}

    async def count(board: Board) -> Progress:
        finished = total = 0
        for each in chosen:
            total += (items := (await board.parts(each.task)).count)
            done = sum(stop - start for start, stop, _ in each.finished)
            finished += items - failed.get(each.step, 0) if each.result else done
        return Progress(chosen[0].team, finished, total)

    return reader.fetch(count) if chosen else None


def fan_out_records(reader: RunReader) -> list[FanOutRecord]:
    """In the order in which they started."""
    return _records(reader, [n for n in _walk(reader.start.preview.team) if n.kind == "FanOut"])


def _first(records: list[FanOutRecord]) -> list[FanOutRecord]:
    """A function may give a fan-out its items in batches, and then each has some of the rows."""
    if records and records[0].task == TASK_REF:
        return records[:1]
    return [each for each in records if each.team == records[0].team]


async def _takes_the_task(board: Board, record: FanOutRecord) -> bool:
    """Itself, or a copy that a function passed on."""
    if record.task == TASK_REF:
        return True
    if not await board.has(record.task):
        return False
    given, task = await board.open(record.task), await board.open(TASK_REF)
    return isinstance(given, Value) and isinstance(task, Value) and given.text == task.text


def failures_in_results(reader: RunReader) -> list[FailureList]:
    """For a run of the first release, whose only record of a kept failure is the result."""
    nodes = [each for each in _walk(reader.start.preview.team) if each.kind == "FanOut"]
    records = [each for each in _records(reader, nodes) if each.result]
    lists = []
    for record in records:
        assert record.result
        task, result = reader.values([record.task, record.result])
        pairs = enumerate(zip(task.parts, result.parts, strict=True))
        failed = [n for n, (item, each) in pairs if each.shape == FAILED_SHAPE != item.shape]
        failures = tuple(
            (key, record.member, result.parts[n].data["reason"])
            for n, key in zip(failed, key_at(task, failed), strict=True)
        )
        lists.append(FailureList(record.step, record.team, "item", len(task.parts), failures, True))
    return lists


def _records(reader: RunReader, nodes: list[Node]) -> list[FanOutRecord]:
    """In the order in which they started."""
    records = {each.step: each for each in reader.all(FAN_OUTS)}
    if not reader.start.definitions:  # the first release wrote neither these nor the records
        records = {each.step: each for each in _inferred(reader, nodes)} | records
    first, step = reader.start.preview.team, step_ids.ROOT
    while first.kind == "Pipeline":
        first, step = first.members[0], step_ids.child(step, 0)
    if first.kind == "FanOut" and step not in records:  # the run was refused
        records = {step: FanOutRecord(step, first.name, first.members[0].name, TASK_REF)} | records
    ending = reader.state.ending
    if ending and ending.status is Status.COMPLETED:
        return _still_current(list(records.values()))
    return list(records.values())


def _still_current(records: list[FanOutRecord]) -> list[FanOutRecord]:
    """A retry that gives a call new items makes a new step, and leaves the old one behind."""
    callers = [step_ids.nearest_caller_of(each.step) for each in records]
    latest: dict[str | None, int] = {}
    for caller, each in zip(callers, records, strict=True):
        latest[caller] = max(latest.get(caller, 0), each.retry)
    return [
        each
        for caller, each in zip(callers, records, strict=True)
        if caller is None or each.retry == latest[caller]
    ]


def _inferred(reader: RunReader, nodes: list[Node]) -> Iterator[FanOutRecord]:
    members = {f"team:{each.name}": each for each in nodes}
    previous = TASK_REF
    for entry in reader.entries:
        if entry.namespace in members and is_result(entry.key):
            step, node = step_of(entry.key), members[entry.namespace]
            given = next(
                m.context_ref for m in reader.tasks.values() if step_ids.may_lie_within(m.id, step)
            )
            assert given
            # An item is a part of the task, or came straight from the fan-out before.
            task = given.model_copy(update={"path": given.path[:-1]}) if given.path else previous
            yield FanOutRecord(step, node.name, node.members[0].name, task, result=entry.ref)
            previous = entry.ref


def _cells_of(result: ItemResult, codec: Codec) -> _Cells:
    key, has_key, item, output, error = result
    given = _fields(item, codec)
    if given is None:
        given = {"key": key, "item": codec.decode(item, lenient=True)}
    elif has_key and not any(str(key) == str(cell) for cell in given.values()):
        given = {_free("key", given, "row_"): key} | given
    gave = _fields(output, codec) if output else {}
    if output and gave is None:
        gave = {"output": codec.decode(output, lenient=True)}
    return _Cells(given, gave or {}, error)


def _fields(value: Value, codec: Codec) -> dict[str, Any] | None:
    if not isinstance(value.data, dict):
        return None
    if value.shape is None or not value.has_parts:
        return dict(value.data)
    decoded = (codec.decode(part, lenient=True) for part in value.parts)
    return dict(zip(value.data, decoded, strict=True))


def _columns(names: Iterable[str], taken: set[str], prefix: str) -> dict[str, str]:
    columns = {}
    for name in names:
        columns[name] = _free(name, {*taken, *names}, prefix) if name in taken else name
        taken.add(columns[name])
    return columns


def _free(name: str, taken: Any, prefix: str) -> str:
    while name in taken:
        name = prefix + name
    return name


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for member in node.members:
        yield from _walk(member)
