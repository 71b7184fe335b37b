"""What a tool takes and gives: from Python annotations, or from JSON Schema."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, NotRequired, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import ConfigDict, Field, SecretStr, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from retinue.files.file import File, as_label
from retinue.protocol.chat import JsonSchema
from retinue.protocol.errors import ConfigError, clip, describe
from retinue.tools.binding import Binding
from retinue.tools.permissions import MISPLACED, Requires
from retinue.tools.results import BYTES, Result, classes_in, parts_of, with_fields, without_binary
from retinue.util.json_schema import WithoutFieldTitles

_MAX_PROBLEMS = 5

# Kept beside the signatures, so that a definition pickles to the same bytes after use.
_ADAPTERS: WeakKeyDictionary[PythonSignature, tuple[TypeAdapter[Any], TypeAdapter[Any]]]
_ADAPTERS = WeakKeyDictionary()


class Signature:
    """Both checks raise ValueError with a message that a model can act on."""

    input_schema: JsonSchema
    output_schema: JsonSchema
    returns: Any = Any
    injected: tuple[str, ...] = ()
    """The parameters that are given the context."""

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def result(self, value: Any) -> Any:
        raise NotImplementedError

    def checked(self, value: Any) -> Result:
        """What `result` gives, with the classes that validation made."""
        return Result(self.result(value))


class PythonSignature(Signature):
    def __init__(
        self,
        function: Callable[..., Any],
        is_injected: Callable[[Any], bool],
        also_bound: Collection[str] = (),
    ) -> None:
        signature = Binding.of(function).signature(also_bound)
        hints = resolve_hints(function, signature)
        self.returns = hints.get("return", Any)
        self._fields: dict[str, tuple[Any, Any]] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"a model passes arguments by name, and cannot fill {name!r}")
            if name == "self" and name not in hints:
                raise ConfigError("it is a method, so pass one that is bound: tool(shop.refund)")
            if isinstance(parameter.default, Requires):
                raise ConfigError(MISPLACED)
            if is_injected(hints.get(name)):
                self.injected += (name,)
            else:
                self._fields[name] = hints.get(name, Any), parameter.default
        inputs, output = self._adapters()
        self.input_schema = inputs.json_schema(schema_generator=WithoutFieldTitles)
        self.input_schema.pop("title", None)
        self.output_schema = output.json_schema(
            schema_generator=WithoutFieldTitles, mode="serialization"
        )

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            checked = dict(self._adapters()[0].validate_json(to_json(arguments)))
        except ValidationError as error:
            raise ValueError(_explain(error)) from None
        for name, value in checked.items():
            if _holds_mask(value):
                raise ValueError(f"{name}: it holds the mask of a secret, and not the secret")
        return checked

    def result(self, value: Any) -> Any:
        return self.checked(value).value

    def checked(self, value: Any) -> Result:
        output = self._adapters()[1]
        try:
            value = output.validate_python(value)
        except ValidationError as error:
            raise ValueError(_explain(error)) from None
        classes = classes_in(value)
        if any(issubclass(each, BYTES) for each in classes) and without_binary(value):
            # JSON cannot hold it, and `as_delivered` sees to that.
            return Result(value, classes=with_fields(classes))
        # A result must be storable. This also finds a model that was changed after it was built.
        written = output.dump_json(value, warnings="error", fallback=as_label)
        # Writing uses up an iterator, which is what pydantic makes of any `Iterable`.
        is_used_up = output.dump_json(value, fallback=as_label).count(b"[]") > written.count(b"[]")
        return Result(from_json(written) if is_used_up else value, classes=with_fields(classes))

    def core_schemas(self) -> tuple[Any, Any]:
        """Pydantic's own, of the arguments and of the result."""
        inputs, output = self._adapters()
        return inputs.core_schema, output.core_schema

    def _adapters(self) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
        if self not in _ADAPTERS:
            fields = {name: _field(*field) for name, field in self._fields.items()}
            inputs = TypedDict("Arguments", fields)  # type: ignore[misc]
            strict_inputs = with_config(ConfigDict(extra="forbid"))(inputs)
            _ADAPTERS[self] = TypeAdapter(strict_inputs), TypeAdapter(self.returns)
        return _ADAPTERS[self]


@dataclass(frozen=True)
class JsonSignature(Signature):
    input_schema: JsonSchema
    output_schema: JsonSchema
    injected: tuple[str, ...] = ()
    may_stray: bool = False
    """The output schema is a service's account of itself, so only its outline is checked."""

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        _require_match(dict(arguments), self.input_schema)
        return dict(arguments)

    def result(self, value: Any) -> Any:
        shown = str(value) if isinstance(value, File) else value
        _require_match(shown, self.output_schema, may_stray=self.may_stray)
        return value


def resolve_hints(
    function: Callable[..., Any], signature: inspect.Signature | None = None
) -> dict[str, Any]:
    """Annotations as types, even strings that name classes local to a function still running."""
    signature = signature or inspect.signature(function)
    written = {name: each.annotation for name, each in signature.parameters.items()}
    written["return"] = signature.return_annotation
    holder = SimpleNamespace(
        __annotations__={name: hint for name, hint in written.items() if hint != signature.empty}
    )
    plain = _innermost(function)
    return get_type_hints(
        holder, getattr(plain, "__globals__", {}), _enclosing_names(plain), include_extras=True
    )


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _innermost(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _enclosing_names(function: Any) -> dict[str, Any]:
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        scope = f"{frame.f_code.co_qualname}."
        same_module = frame.f_globals is getattr(function, "__globals__", None)
        if same_module and function.__qualname__.startswith(scope):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def _holds_mask(value: Any) -> bool:
    """Arguments travel as JSON, where a secret is written as its mask."""
    if isinstance(value, SecretStr):
        return bool(value) and value.get_secret_value() == str(value)
    return any(map(_holds_mask, parts_of(value)))


def _field(annotation: Any, default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return annotation
    if isinstance(default, FieldInfo):
        return Annotated[annotation, default]
    if isinstance(default, str | int | float | None):
        return Annotated[annotation, Field(default=default)]
    return NotRequired[annotation]


def _require_match(value: Any, schema: JsonSchema, *, may_stray: bool = False) -> None:
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    dialect = _lenient_on_patterns(validator_for(schema, Draft202012Validator))
    if may_stray:
        dialect = _outline_only(dialect)
        schema = {key: each for key, each in schema.items() if key != "$schema"}
    # With an empty registry, a $ref to another host is an error instead of a download.
    validator = dialect(schema, registry=Registry())
    try:
        problems = _summarise((e.absolute_path, e.message) for e in validator.iter_errors(value))
    except Exception as error:
        raise ValueError(f"the schema cannot be applied: {describe(error)}") from None
    if problems:
        raise ValueError(problems)


@functools.cache
def _lenient_on_patterns(dialect: Any) -> Any:
    """A pattern that only JavaScript reads, such as `\\p{L}`, is left to the service to enforce."""
    from jsonschema.validators import extend

    def pattern(*arguments: Any) -> Iterator[Any]:
        with suppress(re.error):
            yield from dialect.VALIDATORS["pattern"](*arguments)

    return extend(dialect, {"pattern": pattern})  # type: ignore[no-untyped-call]


@functools.cache
def _outline_only(dialect: Any) -> Any:
    """Checks what tells a result from an error page: types, required fields and fixed values.

    Services add fields and choices, send null for what they lack, and outgrow their own limits.
    """
    from jsonschema.validators import create

    checks = dialect.VALIDATORS

    def properties(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        if isinstance(value, dict):
            value = {name: each for name, each in value.items() if each is not None}
        return checks["properties"](validator, rule, value, schema)

    def enum(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        return checks["enum"](validator, rule, value, schema) if len(rule) == 1 else ()

    kept = ("$ref", "type", "required", "const", "items", "prefixItems", "allOf", "anyOf")
    outline = {word: checks[word] for word in kept if word in checks}
    outline |= {"properties": properties, "enum": enum, "oneOf": checks.get("anyOf")}
    return create(dialect.META_SCHEMA, outline, type_checker=dialect.TYPE_CHECKER)


def _explain(error: ValidationError) -> str:
    return _summarise((each["loc"], each["msg"]) for each in error.errors())


def _summarise(problems: Iterable[tuple[Iterable[str | int], str]]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, path))}: {clip(message, 200)}".removeprefix(": ")
        for _, (path, message) in zip(range(_MAX_PROBLEMS), problems, strict=False)
    )
