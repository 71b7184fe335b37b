"""Roles: a model with a job, or a Python function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

from retinue.blackboard.board import TASK
from retinue.blackboard.values import Codec
from retinue.cost.expect import Expect
from retinue.memory.settings import Memory
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError
from retinue.roles.limits import GATEWAY_STEPS, Exits, Limits, Placement
from retinue.roles.output_type import require_storable
from retinue.roles.screens import Check, checked_screen
from retinue.roles.team import OutputT, Team, as_name
from retinue.tools.signature import resolve_hints
from retinue.tools.source import ToolSource
from retinue.tools.tool import Tool
from retinue.tools.toolbox import declared_tools
from retinue.util.checks import require_list, require_type
from retinue.util.defaults import is_default
from retinue.util.pickling import portable

T = TypeVar("T")

BUILT_IN_TOOLS = ("read_more", "end_task")
STEPS_TO_ASK = 3

Deps: TypeAlias = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
Used: TypeAlias = Team | Callable[..., Any] | ToolSource | Model | str


class BaseRoleOptions(TypedDict, total=False):
    description: str
    reads: Iterable[str]
    deps: Deps | None
    limits: Limits
    expect: Expect | None
    memory: Memory | None
    placement: Placement
    learn: bool
    screen: Iterable[Check]


class RoleOptions(BaseRoleOptions, total=False):
    instructions: str
    tools: Iterable[Callable[..., Any] | ToolSource]
    exits: Exits


class FunctionOptions(BaseRoleOptions, total=False):
    name: str
    uses: Iterable[Used]


class BaseRole(Team[OutputT]):
    """A role of either kind: the unit that a worker runs."""

    output: Any
    gateway_models: tuple[Model, ...] = ()
    """The models in a function role's `uses`."""

    def __init__(
        self,
        name: str,
        teams: Iterable[Team] = (),
        tools: Sequence[Callable[..., Any] | ToolSource] = (),
        *,
        description: str = "",
        reads: Iterable[str] = (),
        deps: Deps | None = None,
        limits: Limits = Limits(),
        expect: Expect | None = None,
        memory: Memory | None = None,
        placement: Placement = Placement(),
        learn: bool = False,
        screen: Iterable[Check] = (),
    ) -> None:
        super().__init__(name, description, tuple(teams))
        if name == TASK:
            raise ConfigError(f"A role cannot be named {TASK!r}: that namespace holds the input.")
        if not (deps is None or callable(deps)):
            raise ConfigError(f"{name}'s deps must be a function that returns a context manager.")
        self.reads = (reads,) if isinstance(reads, str) else require_list(f"{name}'s reads", reads)
        if not all(isinstance(each, str) for each in self.reads):
            raise ConfigError(f"{name}'s reads must list names, not {list(self.reads)!r}.")
        if team := next((each for each in tools if isinstance(each, Team)), None):
            raise ConfigError(
                f"{name} cannot have {team!r} as a tool. Put it in a Supervisor, or in the `uses` "
                "of a function role."
            )
        self.tools = tuple(t if isinstance(t, ToolSource) else Tool.of(t) for t in tools)
        self.deps = deps
        self.limits = require_type(f"{name}'s limits", limits, Limits)
        self.expect = require_type(f"{name}'s expect", expect, Expect | None)
        self.memory = require_type(f"{name}'s memory", memory, Memory | None)
        self.placement = require_type(f"{name}'s placement", placement, Placement)
        self.learn = require_type(f"{name}'s learn", learn, bool)
        self.screen = checked_screen(name, screen)
        for each in declared_tools(self.tools):
            if each.name in BUILT_IN_TOOLS:
                raise ConfigError(f"{name} has a tool named {each.name!r}, which Retinue reserves.")

    @property
    def _is_plain(self) -> bool:
        """Whether it needs no process of its own, since it only calls a model."""
        return False


class Role(BaseRole[OutputT]):
    """A model with a job: it takes a task, may call tools, and gives an output.

    Args:
        name: Its name in previews and reports. Two roles of one team cannot share a name.
        model: A name such as "openai:gpt-6-luna", or a `Model`.
        instructions: The system prompt.
        output: The type of its answer, which can be any type that pydantic validates.
        tools: Functions, tools and tool sources that the model may call.
        exits: When it gives up before it reaches its limits.

    Keyword Args:
        description: What a lead or a peer is told about this role, beside its name.
        reads: What else it may read: other roles' names, keys of the run's `shared`, or "task"
            for the run's input.
        deps: A function that returns a context manager, sync or async. Its value reaches tools
            as `ctx.deps`.
        limits: The `Limits` on each of its tasks.
        expect: An `Expect`, which previews use until the role has a history of runs.
        memory: The `Memory` that it keeps between runs.
        placement: The `Placement` of its Ray actors.
        learn: If true, outcomes and feedback change its choices among templates, alternative
            tools and passages, and calibrate its confidence.
        screen: Checks that see each task and each tool's result first, and may give a `Screen`.
    """

    _kind = "Role"

    @overload
    def __init__(
        self: Role[str], name: str, *, model: Model | str, **options: Unpack[RoleOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Role[T],
        name: str,
        *,
        model: Model | str,
        output: type[T],
        **options: Unpack[RoleOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: Role[Any],
        name: str,
        *,
        model: Model | str,
        output: Any,
        **options: Unpack[RoleOptions],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        instructions: str = "",
        output: Any = str,
        tools: Iterable[Callable[..., Any] | ToolSource] = (),
        exits: Exits = Exits(),
        **options: Unpack[BaseRoleOptions],
    ) -> None:
        super().__init__(name, (), require_list(f"{name}'s tools", tools), **options)
        self.model = Model.of(model)
        self.instructions = require_type(f"{name}'s instructions", instructions, str)
        self.output = output
        self.exits = require_type(f"{name}'s exits", exits, Exits)
        if exits.ask and self.limits.steps < STEPS_TO_ASK:
            raise ConfigError(
                f"{name} needs Limits(steps={STEPS_TO_ASK}) or more for Exits(ask=True): one to "
                "answer, one to write the question, and one to answer again."
            )
        require_storable(output)

    @property
    def _is_plain(self) -> bool:
        return not (self.tools or self.deps or self.screen) and self.placement == Placement()

    @property
    def _judges_answers(self) -> bool:
        """With a floor of 0, a role that learns gathers labels and holds nothing back."""
        floor = self.exits.min_confidence
        return floor is not None and (floor > 0 or self.learn)


class FunctionRole(BaseRole[OutputT]):
    """A role made by `@role`. Calling it directly calls the plain function."""

    _kind = "FunctionRole"

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        uses: Iterable[Used] = (),
        **options: Unpack[BaseRoleOptions],
    ) -> None:
        if not callable(function) or isinstance(function, Team):
            raise ConfigError(f"@role makes a role of a function, not of {function!r}.")
        name = name or as_name(getattr(function, "__name__", type(function).__name__))
        used = require_list(f"{name}'s uses", uses)
        options.setdefault("description", inspect.getdoc(function) or "")
        teams = [each for each in used if isinstance(each, Team)]
        tools = [each for each in used if not isinstance(each, Team | Model | str)]
        super().__init__(name, teams, tools, **options)
        models = (Model.of(each) for each in used if isinstance(each, Model | str))
        self.gateway_models = tuple(dict.fromkeys(models))
        if any(model.batch for model in self.gateway_models):
            raise ConfigError(f"{name}'s gateway cannot use batch=True: no client waits for a day.")
        if self.gateway_models and is_default(self.limits.steps):
            self.limits = replace(self.limits, steps=GATEWAY_STEPS)
        if self.memory and (self.memory.conversation or self.memory.facts or self.memory.relations):
            raise ConfigError(
                f"{name} has no prompt, so its memory takes only knowledge=. "
                "Use ctx.facts and ctx.relations."
            )
        self.function = function
        given = _parameters(name, function, may_be_sync=bool(self.gateway_models))
        self.takes_context = len(given) == 2
        if self.gateway_models and not self.takes_context:
            raise ConfigError(f"{name} uses a model, so it needs (task, ctx) for ctx.gateway.")
        try:
            hints = resolve_hints(function)
        except NameError:  # a role works without them
            hints = {}
        self.task_type = hints.get(given[0], Any)
        self.output = hints.get("return", Any)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": portable(self.function)}


class _RoleDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[..., Awaitable[T]], /) -> FunctionRole[T]: ...
    @overload
    def __call__(self, function: Callable[..., T], /) -> FunctionRole[T]: ...


@overload
def role(
    function: Callable[..., Awaitable[T]], /, **options: Unpack[FunctionOptions]
) -> FunctionRole[T]: ...
@overload
def role(function: Callable[..., T], /, **options: Unpack[FunctionOptions]) -> FunctionRole[T]: ...
@overload
def role(**options: Unpack[FunctionOptions]) -> _RoleDecorator: ...
def role(function: Callable[..., Any] | None = None, /, **options: Unpack[FunctionOptions]) -> Any:
    """Makes a role of a function `(task)`, or of an async function `(task, ctx)`.

    Write `@role`, or `@role(...)` with options. It also takes `reads`, `deps`, `limits`, `expect`,
    `memory`, `placement`, `learn` and `screen`, as `Role` does.

    Keyword Args:
        name: By default, the function's name.
        description: By default, the function's docstring.
        uses: The teams, tools and models that the function may call through its `Context`.
    """
    if function is None:
        return partial(FunctionRole, **options)
    return FunctionRole(function, **options)


def declared_classes(roles: Iterable[BaseRole[Any]]) -> dict[str, type]:
    """The classes that these roles say that they take and give."""
    codec = Codec()
    for each in roles:
        for annotation in (
            each.output,
            each.task_type,
            *(t.returns for t in declared_tools(each.tools)),
        ):
            codec.learn(annotation)
    return codec.types


def _parameters(name: str, function: Callable[..., Any], *, may_be_sync: bool) -> list[str]:
    """Those that the role's function is given: the task's, and perhaps the context's."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"The role {name} must return its output, and cannot yield it.")
    with suppress(TypeError, ValueError):  # it has no signature, or cannot be called by position
        signature = inspect.signature(function)
        plain = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        given = [p.name for p in plain if p.default is p.empty or p.name == "ctx"]
        given = given or [p.name for p in plain][:1]
        signature.bind(*given)
        has_use_for_context = may_be_sync or inspect.iscoroutinefunction(function)
        if len(given) == 1 or (len(given) == 2 and has_use_for_context):
            return given
    raise ConfigError(
        f"The role {name} must be a function of (task), or an async one of (task, ctx)."
    )
