"""A lead's plan, which is checked before any of it runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

from retinue.protocol.chat import JsonSchema
from retinue.roles.forms import (
    Duty,
    Form,
    Interim,
    InvalidAnswer,
    Output,
    field,
    or_null,
    record_of,
    roster,
)

_WORKERS = """\
You lead these workers:
{workers}

A plan is a list of at most {limit} subtasks, which run in parallel unless one depends on another. \
Give each a new number as its `id`. A worker sees only its `task`, the results of the ids in \
`depends_on`, and the original task if `needs_input` is true."""
_PLAN = "Write the plan."
_REVIEW = (
    "The results so far are given. If they are enough, give the final `answer` and null "
    "`subtasks`. If not, give a null `answer` and plan only what remains."
)
_MERGE = "Your workers' results are given. Give the final answer to the task from them."


class Subtask(TypedDict):
    id: int
    worker: str
    task: str
    depends_on: list[int]
    needs_input: bool


@dataclass(frozen=True)
class Planning(Duty):
    name: ClassVar[str] = "plan"

    workers: tuple[tuple[str, str], ...]
    """Each worker's name and description."""
    limit: int
    finished: tuple[int, ...] = ()
    failed: tuple[int, ...] = ()

    def form(self, output: Output) -> Form:
        return _PlanForm(output, self, _PLAN, record_of(subtasks=self.schema))

    @property
    def schema(self) -> JsonSchema:
        subtask = record_of(
            id={"type": "integer"},
            worker={"type": "string", "enum": [name for name, _ in self.workers]},
            task={"type": "string"},
            depends_on={
                "anyOf": [{"type": "null"}, {"type": "array", "items": {"type": "integer"}}]
            },
            needs_input={"type": "boolean"},
        )
        return {"type": "array", "items": subtask, "minItems": 1, "maxItems": self.limit}

    def check(self, written: list[Any]) -> list[Subtask]:
        if not 1 <= len(written) <= self.limit:
            raise InvalidAnswer(f"a plan has 1 to {self.limit} subtasks, not {len(written)}")
        plan = [_subtask(each) for each in written]
        ids = Counter(subtask["id"] for subtask in plan)
        names = [name for name, _ in self.workers]
        for subtask in plan:
            id = subtask["id"]
            if ids[id] > 1 or id in self.finished:
                raise InvalidAnswer(f"the id {id} is used twice")
            if subtask["worker"] not in names:
                raise InvalidAnswer(
                    f"subtask {id} names the unknown worker {subtask['worker'][:64]!r}; "
                    f"the workers are {', '.join(names)}"
                )
            for other in subtask["depends_on"]:
                if other not in ids and other not in self.finished:
                    state = "failed" if other in self.failed else "does not exist"
                    raise InvalidAnswer(f"subtask {id} depends on {other}, which {state}")
        if cycle := find_cycle(
            [(each["id"], other) for each in plan for other in each["depends_on"]]
        ):
            raise InvalidAnswer(f"the plan has a cycle: {cycle}")
        return plan


@dataclass(frozen=True)
class Reviewing(Planning):
    name: ClassVar[str] = "review"

    def form(self, output: Output) -> Form:
        schema = record_of(answer=or_null(output.schema), subtasks=or_null(self.schema))
        return _PlanForm(output, self, _REVIEW, schema)


@dataclass(frozen=True)
class Merging(Duty):
    """The last round's review, when there is no time for another plan."""

    name: ClassVar[str] = "review"

    def form(self, output: Output) -> Form:
        return Form(output, _MERGE)


class _PlanForm(Form):
    def __init__(self, output: Output, duty: Planning, request: str, schema: JsonSchema) -> None:
        self._duty = duty
        workers = _WORKERS.format(workers=roster(duty.workers), limit=duty.limit)
        super().__init__(output, f"{workers}\n\n{request}", schema)

    def read(self, data: Any) -> Any:
        if isinstance(self._duty, Reviewing):
            answer = field(data, "answer", object, None)
            if answer is not None and (answer != "" or not data.get("subtasks")):
                return self.output.validate(answer)
        return Interim(self._duty.check(field(data, "subtasks", list)))


def _subtask(written: Any) -> Subtask:
    depends_on = field(written, "depends_on", list, [])
    id = field(written, "id", int)
    if not all(type(each) is int and abs(each) < 10**9 for each in (id, *depends_on)):
        raise InvalidAnswer("ids, in `id` and `depends_on`, are small whole numbers")
    return Subtask(
        id=id,
        worker=field(written, "worker", str),
        task=field(written, "task", str),
        depends_on=sorted(set(depends_on)),
        needs_input=field(written, "needs_input", bool, True),
    )


def find_cycle(edges: list[tuple[Any, Any]]) -> str | None:
    """One cycle among the edges, written out, if there is any."""
    if not edges:
        return None
    import networkx

    try:
        cycle = networkx.find_cycle(networkx.DiGraph(edges))
    except networkx.NetworkXNoCycle:
        return None
    return " -> ".join(str(node) for node in [*(edge[0] for edge in cycle), cycle[0][0]])
