"""A tool is a function with a contract."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import UnionType
from typing import Annotated, Any, Generic, TypedDict, Union, Unpack, get_args, get_origin, overload
from weakref import WeakKeyDictionary

from typing_extensions import ParamSpec, TypeVar

from retinue.protocol.chat import JsonSchema, ToolSpec
from retinue.protocol.errors import ConfigError, describe
from retinue.tools.binding import Binding, bound_texts, texts_in
from retinue.tools.contract import ascii_name, check_contract, introduced
from retinue.tools.failures import ToolFailure, as_failure
from retinue.tools.fields.access import FieldRules, VisibleSignature
from retinue.tools.fields.undoing import check_undo, open_defaults
from retinue.tools.results import Result, classes_in, drained, with_fields
from retinue.tools.rules import OnError
from retinue.tools.signature import PythonSignature, Signature
from retinue.util.breaker import Breaker
from retinue.util.checks import require_type
from retinue.util.concurrency.tasks import detached
from retinue.util.concurrency.threads import Threads
from retinue.util.files import prefixed
from retinue.util.pickling import portable

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

THREADS_PER_TOOL = 32

# Each tool has its own threads, so that a stuck one starves no other.
_THREADS: WeakKeyDictionary[Tool, Threads] = WeakKeyDictionary()
# By the permissions that are lacking. Kept apart, so that a tool pickles the same after use.
_VISIBLE: WeakKeyDictionary[Tool, dict[tuple[str, ...], VisibleSignature]] = WeakKeyDictionary()


class Injected:
    """A parameter annotated with a subclass is hidden from the model, and given the context."""


@dataclass(frozen=True, init=False)
class Effect:
    """Declares that a tool changes something outside the run."""

    repeatable: bool
    """Repeating a call under the same idempotency key is harmless."""
    undo: Tool | None
    """Gets those of the original arguments that it names, and `result` if it names that."""

    def __init__(self, repeatable: bool = False, undo: Callable[..., Any] | None = None) -> None:
        require_type("Effect.repeatable", repeatable, bool)
        object.__setattr__(self, "repeatable", repeatable)
        object.__setattr__(self, "undo", None if undo is None else Tool.of(undo, unnamed="undo"))


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    timeout: float
    retries: int
    breaker: Breaker | None
    price: float
    cache: float | None
    health: Callable[[], Any] | None
    check: Callable[[Any], Any] | None
    on_error: Mapping[str, OnError | Sequence[OnError]]
    isolated: bool
    approval: bool
    permissions: Sequence[str]
    field_permissions: Mapping[str, str | Sequence[str]]
    effect: Effect | None


class Tool(Generic[P, R]):
    """A function with a contract, as `@tool` makes it. It takes the options of `tool`.

    Calling it directly calls the plain function, with no timeout, retries or other rules.
    """

    def __init__(
        self,
        function: Callable[P, R],
        signature: Signature | None = None,
        /,
        **options: Unpack[ToolOptions],
    ) -> None:
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"A tool is made from a function, not from {function!r}.")
        if isinstance(function, Tool):
            raise ConfigError(f"{function.name!r} is a tool already. Pass its `.function`.")
        named = Binding.of(function).function
        if isinstance(named, Tool):
            raise ConfigError(
                f"A partial of the tool {named.name!r} would lose its contract. Make a tool of "
                f"partial({named.name}.function, ...)."
            )
        if not isinstance(function, partial):
            named = function
        self.function = function
        self._inherited: dict[str, Any] = {}
        own_name, doc = getattr(named, "__name__", type(named).__name__), inspect.getdoc(named)
        self.name: str = options.get("name", ascii_name(own_name))
        self.description = options.get("description", doc or "")
        if "name" not in options and isinstance(self.description, str):
            self.description = introduced(own_name, self.description)
        self.timeout = options.get("timeout", 30)
        self.retries = options.get("retries", 0)
        self.breaker = options.get("breaker", Breaker())
        self.price = options.get("price", 0)
        self.cache = options.get("cache")
        self.health = options.get("health")
        self.check = options.get("check")
        self.isolated = options.get("isolated", False)
        self.approval = options.get("approval", False)
        self.effect = options.get("effect")
        with prefixed(f"Tool {self.name!r}"):
            if unknown := sorted(options.keys() - ToolOptions.__annotations__):
                known = ", ".join(ToolOptions.__annotations__)
                raise ConfigError(f"there is no option {unknown[0]!r}. There are: {known}.")
            require_type("effect", self.effect, Effect | None)
            self.permissions = _permission_names(options.get("permissions", ()))
            self.on_error = _rule_lists(options.get("on_error", {}))
            self.signature = signature or _signature_of(function)
            others = [t._fields for rule in self.rules if rule.kind == "use" for t in rule.tools]
            paths = options.get("field_permissions", {})
            self._fields: FieldRules = FieldRules(self.signature, paths, others)
            if self.effect and self.effect.undo and signature is None:
                undo = self.effect.undo._inheriting(Binding.of(function).values())
                if undo is not self.effect.undo:
                    self.effect = Effect(self.effect.repeatable, undo)
            check_contract(self)
            if self.effect and self.effect.undo:
                check_undo(self, self.effect.undo)

    def _visible(self, lacking: tuple[str, ...]) -> VisibleSignature:
        known = _VISIBLE.setdefault(self, {})
        if lacking not in known:
            known[lacking] = VisibleSignature(self.signature, self._fields, lacking)
        return known[lacking]

    def _seen_with(self, held: frozenset[str]) -> Tool:
        """For its schemas and `validate`: the tool as a caller with these permissions knows it."""
        if not (lacking := self._fields.lacking(held)):
            return self
        copy = self._copy()
        copy.signature = self._visible(lacking)
        return copy

    def _missing_for_arguments(self, held: frozenset[str]) -> str:
        """A permission that the caller lacks, without which no call has all its arguments."""
        lacking = self._fields.lacking(held)
        if not lacking or self._visible(lacking).is_callable:
            return ""
        return next((p for p in lacking if not self._visible((p,)).is_callable), lacking[0])

    @property
    def _described_by(self) -> Signature:
        # Hiding a field can split a definition in two. Previews count on no view being larger.
        is_whole = self._fields.permissions and not isinstance(self.signature, VisibleSignature)
        return self._visible(()) if is_whole else self.signature

    def _copy(self) -> Tool:
        copy: Tool = Tool.__new__(Tool)
        vars(copy).update(vars(self))
        return copy

    def _inheriting(self, bound: Mapping[str, Any]) -> Tool:
        """As an undo, given the bound arguments that it names, since no journal holds them."""
        names = self.input_schema.get("properties", {})
        inherited = {name: bound[name] for name in names if name in bound and name != "result"}
        if not inherited:
            return self
        if not isinstance(self.signature, PythonSignature):
            raise ConfigError(f"only a Python undo can take the bound {min(inherited)!r}.")
        copy = self._copy()
        copy._inherited = self._inherited | inherited
        copy.signature = _signature_of(self.function, copy._inherited)
        return copy

    @staticmethod
    def of(function: Callable[..., Any], *, unnamed: str | None = None) -> Tool:
        """`function` if it is a tool, or else a tool with the default contract."""
        if isinstance(function, Tool):
            return function
        if unnamed and getattr(function, "__name__", "") == "<lambda>":
            return Tool(function, name=unnamed)
        return Tool(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": portable(self.function)}

    @property
    def spec(self) -> ToolSpec:
        """The name, description and schema that a model is shown."""
        return ToolSpec(self.name, self.description, self.input_schema)

    @property
    def input_schema(self) -> JsonSchema:
        """The JSON Schema of its arguments."""
        return self._described_by.input_schema

    @property
    def output_schema(self) -> JsonSchema:
        """The JSON Schema of its result."""
        return self._described_by.output_schema

    @property
    def returns(self) -> Any:
        """The type of a good result."""
        return self.signature.returns

    @property
    def repeatable(self) -> bool:
        """Whether a second call is harmless: it has no effect, or a repeatable one."""
        return self.effect is None or self.effect.repeatable

    @property
    def rules(self) -> tuple[OnError, ...]:
        """All of its failure rules, for every error code."""
        return tuple(rule for rules in self.on_error.values() for rule in rules)

    @property
    def worst_usd(self) -> float:
        """The most that one call can cost, with its retries and failure rules."""
        price = float(self.price)

        def worst(rule: OnError) -> float:
            return sum(each.worst_usd for each in rule.tools) + price * (rule.kind == "refresh")

        recoveries = (sum(map(worst, rules)) for rules in self.on_error.values())
        return price * (1 + self.retries) + max(recoveries, default=0)

    def rules_for(self, code: str) -> tuple[OnError, ...]:
        """The failure rules for an error code, or else for its family (`http_5xx`), or for "*"."""
        family = re.sub(r"^(http_\d)\d\d$", r"\1xx", code)
        return next((self.on_error[key] for key in (code, family, "*") if key in self.on_error), ())

    def reachable(self) -> tuple[Tool, ...]:
        """This tool, and every tool that its failure rules or its undoing may call."""
        others = [each for rule in self.rules for each in rule.tools]
        if self.effect and self.effect.undo:
            others.append(self.effect.undo)
        return tuple(dict.fromkeys([self, *(t for each in others for t in each.reachable())]))

    def undo_arguments(self, arguments: Mapping[str, Any], result: Any) -> dict[str, Any]:
        """The arguments with which `effect.undo` reverses a finished call."""
        assert self.effect and self.effect.undo
        known = {**open_defaults(self), **arguments, "result": result}
        wanted = self.effect.undo.input_schema.get("properties", {})
        return {name: known[name] for name in wanted if name in known}

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """JSON arguments as Python ones. Raises ValueError if they break the schema."""
        return self.signature.arguments(arguments)

    def hidden_texts(self) -> set[str]:
        """The bound values that no error may repeat."""
        hidden = texts_in(self._inherited).union(bound_texts(self.health), bound_texts(self.check))
        if isinstance(self.signature, PythonSignature):
            hidden |= bound_texts(self.function)
        return hidden

    def failure(self, error: BaseException) -> ToolFailure:
        """What an error from this tool's own code means."""
        return as_failure(error, repeatable=self.repeatable, hidden=self.hidden_texts())

    async def invoke(
        self, arguments: dict[str, Any], context: object, *, timeout: float | None = None
    ) -> Any:
        """Runs the bare function once, on validated arguments."""
        return (await self._call_function(arguments, context, timeout)).value

    async def _run(
        self, arguments: dict[str, Any], context: object, timeout: float | None = None
    ) -> Result:
        """A subclass's own `invoke` takes the function's place, as in a replay."""
        if type(self).invoke is Tool.invoke:
            return await self._call_function(arguments, context, timeout)
        value = await self.invoke(arguments, context, timeout=timeout)
        return Result(value, classes=with_fields(classes_in(value)))

    async def _call_function(
        self, arguments: dict[str, Any], context: object, timeout: float | None
    ) -> Result:
        function: Callable[..., Any] = self.function
        injected = dict.fromkeys(self.signature.injected, context)
        call = partial(function, **arguments, **self._inherited, **injected)
        if self not in _THREADS:
            _THREADS[self] = Threads(THREADS_PER_TOOL)
        result = await call_within(timeout, call, _THREADS[self])
        if isinstance(result, AsyncIterator):
            async with asyncio.timeout(timeout):
                result = [each async for each in result]
        if isinstance(result, Result):
            return result
        classes = classes_in(result)
        if any(issubclass(each, Iterator) for each in classes):
            # Its work is yet to be done, and it can be read only once.
            result = await _THREADS[self].run_within(timeout, partial(drained, result, classes))
        return Result(result, classes=with_fields(classes))


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Makes a tool of a typed sync or async function. Its docstring describes it to the model.

    Write `@tool`, or `@tool(...)` with options.

    Keyword Args:
        name: By default, the function's name.
        description: By default, the function's docstring.
        timeout: Seconds for one attempt. The default is 30.
        retries: Attempts after the first. The default is 0.
        breaker: A `Breaker`, which stops calls while the tool keeps failing. None turns it off.
        price: Dollars for one attempt, which count against the budget.
        cache: Seconds for which equal arguments get the same result.
        health: A function of no arguments that returns true while the tool is usable.
        check: A function of the result that returns true to accept it.
        on_error: An `OnError` rule, or a list of them, for each error code.
        effect: An `Effect`, which declares that the tool changes something outside the run.
        approval: If true, a person must approve each call.
        permissions: Names that must all be in the run's `caller["permissions"]`.
        field_permissions: What `Requires` says, by path, for fields that have no annotation, as in
            `{"result.salary": "payroll", "arguments.bonus": ["payroll", "managers"]}`.
        isolated: If true, the function runs in a Ray actor of its own.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)


async def call_within(
    seconds: float | None,
    call: Callable[[], Any],
    threads: Threads,
    queued: AbstractContextManager[None] | None = None,
) -> Any:
    """Calls a user's function, sync or async, without blocking the event loop."""
    is_async = inspect.iscoroutinefunction(call)
    result = None if is_async else await threads.run_within(seconds, call, queued)
    if is_async or inspect.isawaitable(result):
        async with asyncio.timeout(seconds):
            return await detached(lambda: result or call(), is_users=not _is_built_in(call))
    return result


def _is_built_in(call: Callable[[], Any]) -> bool:
    """HTTP and MCP tools use connections that were made on the worker's own event loop."""
    while isinstance(call, partial):
        call = call.func
    return str(getattr(call, "__module__", "")).startswith("retinue.tools.")


def _signature_of(function: Callable[..., Any], also_bound: Collection[str] = ()) -> Signature:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError("a tool returns its result, and cannot yield it.")
    try:
        return PythonSignature(function, _is_injected, also_bound)
    except ConfigError as error:
        raise ConfigError(f"{error}.") from None
    except Exception as error:
        cause = re.split(r"\. |\n", describe(error))[0]
        raise ConfigError(f"its signature has no JSON schema: {cause}.") from None


def _is_injected(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Union, UnionType, Annotated):
        return any(map(_is_injected, get_args(hint)))
    return inspect.isclass(origin or hint) and issubclass(origin or hint, Injected)


def _permission_names(names: object) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        raise ConfigError(f'permissions must be a list of names, such as ["pay"], not {names!r}.')
    return tuple(names)


def _rule_lists(on_error: object) -> dict[str, tuple[OnError, ...]]:
    example = 'such as {"timeout": OnError.skip()}'
    if not isinstance(on_error, Mapping):
        raise ConfigError(f"on_error must map error codes to rules, {example}.")
    lists = {
        code: tuple(rules) if isinstance(rules, list | tuple) else (rules,)
        for code, rules in on_error.items()
    }
    for code, rules in lists.items():
        if not isinstance(code, str) or not all(isinstance(rule, OnError) for rule in rules):
            raise ConfigError(f"on_error[{code!r}] must pair a code with rules, {example}.")
    return lists
