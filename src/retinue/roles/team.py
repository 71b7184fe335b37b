"""What every team has, whether it is one role or a topology."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypedDict, Unpack, get_origin

from typing_extensions import TypeVar

from retinue.protocol.errors import ConfigError
from retinue.tables.items import as_items
from retinue.util.checks import require_name

if TYPE_CHECKING:
    from retinue.coordinator.driver import Driver
    from retinue.coordinator.run import Run
    from retinue.coordinator.runtime import Runtime
    from retinue.coordinator.stream import Stream
    from retinue.cost.budget import Budget
    from retinue.cost.preview import Preview
    from retinue.models.model import Model

OutputT = TypeVar("OutputT", covariant=True, default=Any)

MAX_DEPTH = 24
_BY = "a Python program"


class ResumeOptions(TypedDict, total=False):
    budget: Budget | None
    runtime: Runtime | None


class _TaskOptions(ResumeOptions, total=False):
    shared: Mapping[str, Any] | None
    """Values that seed read-only namespaces, for roles that name them in `reads`."""
    user: str | None
    """Whose memory the run reads and writes."""
    conversation: str | None
    """Makes the run a turn of one of the user's conversations."""
    history: Sequence[Mapping[str, Any]] | None
    """Earlier turns, each a "role" and a "content". Every model role sees them before its task."""
    caller: Any
    """JSON that reaches tools as `ctx.caller`, and never a prompt."""
    reuse: bool
    """Takes answers from earlier runs wherever the request is the same."""


class PreviewOptions(_TaskOptions, total=False):
    runs: int
    """Projects this many runs of tasks like this one."""


class RunOptions(_TaskOptions, total=False):
    run_id: str | None
    """The same id with the same task resumes the run."""


class Team(Generic[OutputT]):
    """Something that takes a task and gives an output: one role, or several that work together.

    Every role and topology is a `Team`, so they all have these methods. To make a new kind of
    team, subclass `retinue.topology.Topology`.
    """

    task_type: Any = str
    """The type of task that it is written for."""
    _kind: ClassVar[str] = "Team"
    """Stored with each run. Retinue's own classes spell it out, so that they can be renamed."""
    _cheaper: tuple[Model, ...] = ()
    """Other models that it may ask in place of its first member's."""
    _passes_task_on = False
    _has_fixed_calls = False
    """Whether the task alone decides how often its members are called."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._kind = vars(cls).get("_kind", cls.__name__)

    def __init__(self, name: str, description: str, members: tuple[Team, ...] = ()) -> None:
        require_name("A name", name)
        if not isinstance(description, str):
            raise ConfigError(f"The description of {name} must be text, not {description!r}.")
        for member in members:
            if not isinstance(member, Team):
                hint = " Decorate the function with @role." if callable(member) else ""
                raise ConfigError(f"{name} is made of roles and teams, not {member!r}.{hint}")
        self.name = name
        self.description = description
        self.members = members
        self._depth: int = 1 + max((member._depth for member in members), default=0)
        if self._depth > MAX_DEPTH:
            raise ConfigError(f"Teams cannot be nested more than {MAX_DEPTH} levels deep.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def preview(self, task: Any, **options: Unpack[PreviewOptions]) -> Preview:
        """Says what a run would cost. It calls no model, needs no key and does not start Ray.

        It takes the options of `run`, apart from `run_id`.

        Args:
            task: The input that the run would be given.

        Keyword Args:
            runs: Projects the cost of this many runs, on tasks like this one.
        """
        return _driver(options).preview(self, task, **_given(options, PreviewOptions))

    def run(self, task: Any, **options: Unpack[RunOptions]) -> Run[OutputT]:
        """Runs the team on a task, and waits for the run to end.

        A run that stops early is returned too, so check its `status`.

        Args:
            task: The input, such as text, a pydantic model, or the items of a fan-out.

        Keyword Args:
            budget: The `Budget` for the whole run. Without one, the run is capped at $1.
            runtime: The `Runtime` to run on. Runs that are given none share a default one.
            run_id: Your own id for the run. The same id with the same task resumes that run.
            reuse: If true, takes answers from earlier runs wherever the request is the same.
            shared: Values by name, for the roles that list that name in their `reads`.
            user: Whose memory the run reads and writes.
            conversation: Makes the run a turn of the user's conversation with this id.
            history: Earlier turns of a chat, each a dict with a "role" and a "content". Every
                model role sees them before its task.
            caller: JSON that reaches tools as `ctx.caller`. It never enters a prompt.

        Raises:
            ConfigError: There is a mistake in the team or the input. Nothing was spent.
        """
        return _driver(options).start(self, task, **_given(options, RunOptions)).wait()

    async def arun(self, task: Any, **options: Unpack[RunOptions]) -> Run[OutputT]:
        """The async form of `run`, with the same options. Cancelling it cancels the run."""
        with (driver := _driver(options)).awaited():
            handle = driver.start(self, task, **_given(options, RunOptions))
        return await handle.finish()

    def stream(self, task: Any, **options: Unpack[RunOptions]) -> Stream[OutputT]:
        """Like `run`, but yields events from every role as they happen, and then the `Run`.

        It takes the options of `run`. Iterate with `for` or `async for`.
        """
        return _driver(options).stream(self, task, **_given(options, RunOptions))

    def resume(
        self, run_id: str, *, retry_failed: bool = False, **options: Unpack[ResumeOptions]
    ) -> Run[OutputT]:
        """Continues a run that crashed, waited or ran out. Finished calls are not paid for again.

        Args:
            run_id: The run's `id`.
            retry_failed: Redoes the failures that the run kept, and what depends on them.

        Keyword Args:
            budget: A new total for the run, which includes what it has already spent.
            runtime: A `Runtime` whose store holds the run.
        """
        given = _given(options, ResumeOptions)
        return _driver(options).resume(self, run_id, retry_failed=retry_failed, **given).wait()

    async def aresume(
        self, run_id: str, *, retry_failed: bool = False, **options: Unpack[ResumeOptions]
    ) -> Run[OutputT]:
        """The async form of `resume`, with the same options."""
        given = _given(options, ResumeOptions)
        with (driver := _driver(options)).awaited():
            handle = driver.resume(self, run_id, retry_failed=retry_failed, **given)
        return await handle.finish()

    def approve(
        self,
        run_id: str,
        request: str | None = None,
        *,
        answer: str = "",
        **options: Unpack[ResumeOptions],
    ) -> Run[OutputT]:
        """Grants one of `run.pending`, or answers its question, and continues the run.

        It also takes `budget` and `runtime`, as `resume` does.

        Args:
            run_id: The `id` of the waiting run.
            request: The `id` of the pending request. It is needed when there are several.
            answer: The answer, if the request is a question.
        """
        given = _given(options, ResumeOptions)
        return _driver(options).resume(self, run_id, (request, True, answer, _BY), **given).wait()

    def reject(
        self,
        run_id: str,
        request: str | None = None,
        *,
        reason: str = "",
        **options: Unpack[ResumeOptions],
    ) -> Run[OutputT]:
        """Turns down one of `run.pending`, and continues the run.

        It also takes `budget` and `runtime`, as `resume` does.

        Args:
            run_id: The `id` of the waiting run.
            request: The `id` of the pending request. It is needed when there are several.
            reason: Why it was turned down.
        """
        given = _given(options, ResumeOptions)
        return _driver(options).resume(self, run_id, (request, False, reason, _BY), **given).wait()

    def undo(self, run_id: str, **options: Unpack[ResumeOptions]) -> Run[OutputT]:
        """Gives up a run that stopped, and undoes its side effects. It cannot be resumed after."""
        given = _given(options, ResumeOptions)
        return _driver(options).resume(self, run_id, undo=True, **given).wait()

    def ask_again(
        self, run_id: str, comment: str, **options: Unpack[ResumeOptions]
    ) -> Run[OutputT]:
        """Asks for another answer, in a new run that sees the old answer and the comment.

        The old run gets a complaint. It must have completed, and have had no side effect.

        Args:
            run_id: The `id` of the run whose answer was not good enough.
            comment: What was wrong with it.

        Keyword Args:
            budget: The new run's. By default, it has the same limits as the old one.
            runtime: A `Runtime` whose store holds the run.
        """
        from retinue.monitoring.ask_again import ask_again

        given = _given(options, ResumeOptions)
        return ask_again(self, run_id, comment, given.get("budget"), options.get("runtime"))

    def _fingerprint(self) -> dict[str, str]:
        """What else, beside its members, must stay the same for a run to be resumed."""
        return {}


def walk(team: Team, seen: set[int] | None = None) -> Iterator[Team]:
    """A team and all within it, each once."""
    seen = set() if seen is None else seen
    if id(team) not in seen:
        seen.add(id(team))
        yield team
        for member in team.members:
            yield from walk(member, seen)


def first_reader(team: Team) -> Team:
    """The team that reads the task, once those around it have passed it on as it is."""
    return first_reader(team.members[0]) if team._passes_task_on else team


def takes_items(team: Team) -> bool:
    """Whether it is written for a list, as a fan-out is."""
    return (get_origin(team.task_type) or team.task_type) is list


def takes_pages(team: Team) -> bool:
    """Whether it reads its task an item at a time, so that the task may be of any length."""
    return first_reader(team)._kind == "FanOut"


def task_for(team: Team, task: Any) -> Any:
    """A table or another iterable becomes a list, for a team that starts by taking items."""
    return as_items(task) if takes_items(first_reader(team)) else task


def as_name(text: str) -> str:
    return re.sub(r"[^\w .-]", "", text)[:64]


def _driver(options: ResumeOptions) -> Driver:
    from retinue.coordinator.runtime import choose_runtime, driver_of

    return driver_of(choose_runtime(options.get("runtime")))


def _given(options: Mapping[str, Any], allowed: Any) -> dict[str, Any]:
    if unknown := options.keys() - allowed.__optional_keys__:
        known = ", ".join(sorted(allowed.__optional_keys__))
        raise TypeError(f"There is no argument {min(unknown)!r}. There are: {known}.")
    return {name: value for name, value in options.items() if name != "runtime"}
