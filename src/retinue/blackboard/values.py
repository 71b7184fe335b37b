"""Python values as plain JSON, with a shape that restores their types."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import pathlib
import re
import sys
import typing
import uuid
import zoneinfo
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationError, from_json, to_json

from retinue.blackboard.fields import SECRETS, field_types, has_fields, put_together, take_apart
from retinue.blackboard.files import FILE, FileStore, Held, NewFiles, described_in, info_of
from retinue.files.file import File, FileInfo, as_label, known_by_label
from retinue.protocol.errors import BoardError, describe

MAX_BYTES = 64 * 2**20
MAX_NESTING = 64
MAX_INT_BITS = 14_000
"""JSON readers refuse a number of more than 4,300 digits."""

_MOVED = {
    "retinue.coordinator.archive:RunSummary": "retinue.coordinator.runs:RunSummary",
    "retinue.coordinator.records:Compensation": "retinue.journal.records:Compensation",
    "retinue.evaluation.cases:Case": "retinue.evaluation.cases.case:Case",
    "retinue.evaluation.diffing:Difference": "retinue.evaluation.run_diff:Difference",
    "retinue.evaluation.diffing:Parting": "retinue.evaluation.run_diff:Divergence",
    "retinue.evaluation.intervals:Interval": "retinue.evaluation.confidence:Interval",
    "retinue.evaluation.metrics:Trajectory": "retinue.evaluation.trajectory:Trajectory",
    "retinue.evaluation.results:Span": "retinue.evaluation.results:ForecastRange",
    "retinue.models.breaker:Breaker": "retinue.util.breaker:Breaker",
    "retinue.monitoring.feedback:Feedback": "retinue.journal.feedback:Feedback",
    "retinue.monitoring.summary:Stats": "retinue.monitoring.statistics.summary:Stats",
    "retinue.monitoring.figures:Figure": "retinue.monitoring.statistics.definitions:Statistic",
    "retinue.monitoring.trends:Decline": "retinue.monitoring.statistics.regressions:Regression",
    "retinue.roles.people:Handover": "retinue.journal.records:Handover",
    "retinue.roles.people:Pending": "retinue.journal.records:Pending",
}
"""A value is stored with its class's name, so Retinue's own classes keep theirs when they move."""
_STORED_NAMES = {now: stored for stored, now in _MOVED.items()}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_LABEL = re.compile(r"\[file (?:(?!\[file )[^\n]){1,130}? #[0-9a-f]{16}\]")
_WITH_FILES = "JSON with files"
_DECLARED = ["declared"]
_NESTING = {dict, *_COLLECTIONS.values()}
_SCALARS = (
    bytes,
    decimal.Decimal,
    uuid.UUID,
    pathlib.PurePath,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    zoneinfo.ZoneInfo,
    fractions.Fraction,
    complex,
    re.Pattern,
)


@dataclasses.dataclass(frozen=True)
class Value:
    """`shape` is None for plain JSON. Otherwise it is one of:

    ["object", type name]
    ["object", type name, {field: [data, shape]}] if validating `data` would not restore it
    ["file", its `FileInfo` as a dict], where `data` is the file's label
    ["declared"] for such a field, if its annotation restores it
    ["list" | "tuple" | "set" | "frozenset", [the shape of each item]]
    ["dict", [the shape of each value], null or [[key, its shape], ...] if a key is no string]

    Only `data` is ever shown, to a model or a person. Secrets and excluded fields are in `shape`.
    """

    data: Any
    shape: Any = None

    @property
    def text(self) -> str:
        """The value as a model reads it."""
        return self.data if isinstance(self.data, str) else to_json(self.data).decode()

    @property
    def has_parts(self) -> bool:
        return isinstance(self.data, list | dict) and (not self.shape or self.shape[0] != "object")

    @cached_property
    def parts(self) -> list[Value]:
        """The items of a list, or the values of a dict."""
        data = self.data.values() if isinstance(self.data, dict) else self.data
        if self.shape is None:
            return [Value(item) for item in data]
        return [Value(item, shape) for item, shape in zip(data, self.shape[1], strict=True)]

    @property
    def unshown(self) -> list[Any]:
        """What the value holds besides `data`, without the names of classes."""
        return list(_unshown(self.shape))

    @property
    def described_files(self) -> list[dict[str, Any]]:
        return list(described_in(self.shape)) if self.shape else []

    @property
    def files(self) -> list[FileInfo]:
        """Those in it at any depth, each once."""
        return list(dict.fromkeys(map(info_of, self.described_files))) if self.shape else []

    @property
    def stray_label(self) -> str | None:
        """A label that stands without its file, as formatting one into a sentence leaves it."""
        labels = _LABEL.findall(self.text)
        held = {each.label for each in self.files} if labels else set()
        return next((each for each in labels if each not in held), None)

    def with_files(self, described: Sequence[dict[str, Any]]) -> Value:
        """For plain JSON that holds labels: the same, with the files that they stand for."""
        fields = {str(n): [info_of(each).label, [FILE, each]] for n, each in enumerate(described)}
        return Value(self.data, ["object", _WITH_FILES, fields]) if fields else self

    def at(self, path: Sequence[int]) -> Value:
        value = self
        for position in path:
            if not value.has_parts or not 0 <= position < len(value.parts):
                raise BoardError(f"The entry has no part {list(path)}.")
            value = value.parts[position]
        return value

    def with_parts(self, parts: Sequence[Value]) -> Value:
        """A dict with the same keys as this one, or else a list, that holds `parts`."""
        if isinstance(self.data, dict):
            return _dict_of(self.data, parts, self.shape[2] if self.shape else None)
        return list_of(parts)

    def dump(self) -> bytes:
        try:
            content = to_json((self.data, self.shape))
        except PydanticSerializationError:
            raise BoardError("Text with an unpaired surrogate cannot be stored.") from None
        if len(content) > MAX_BYTES:
            raise _too_large()
        return content

    @classmethod
    def load(cls, body: str) -> Value:
        return cls(*from_json(body))


def _unshown(shape: Any) -> Iterator[Any]:
    if not shape or shape == _DECLARED:
        return
    if shape[0] == FILE:
        yield shape[1]["digest"]
    elif shape[0] != "object":
        for each in shape[1]:
            yield from _unshown(each)
    elif len(shape) > 2:
        for data, inner in shape[2].values():
            yield data
            yield from _unshown(inner)


def list_of(parts: Sequence[Value], kind: str = "list") -> Value:
    shapes = [part.shape for part in parts]
    plain = kind == "list" and not any(shapes)
    return Value([part.data for part in parts], None if plain else [kind, shapes])


def _dict_of(labels: Iterable[str], parts: Sequence[Value], keys: Any) -> Value:
    shapes = [part.shape for part in parts]
    data = {label: part.data for label, part in zip(labels, parts, strict=True)}
    return Value(data, ["dict", shapes, keys] if keys or any(shapes) else None)


class Codec:
    """Converts the values of one run, and knows the classes that they name."""

    def __init__(self) -> None:
        self.types: dict[str, type] = {}
        self._files: FileStore | None = None

    def reading_from(self, files: FileStore) -> Codec:
        """The same codec, for one run's store."""
        codec = Codec()
        codec.types, codec._files = self.types, files
        return codec

    def learn(self, annotation: object) -> None:
        """Notes the classes in an annotation, so that another process's values can be restored."""
        if isinstance(annotation, type) and _is_object(annotation):
            self.types.setdefault(_name(annotation), annotation)
        for argument in typing.get_args(annotation):
            self.learn(argument)

    def encode(self, value: Any) -> Value:
        _measure(value, 0, {})
        encoded = self._encode(value, 0)
        if encoded.shape:
            NewFiles().add(encoded.described_files)
        return encoded

    def _encode(self, value: Any, depth: int) -> Value:
        kind = type(value)
        if value is None or kind is str or kind is int or kind is bool:
            return Value(value)
        if kind is float:
            if not math.isfinite(value):
                raise BoardError(f"{value} cannot be stored, because JSON has no such number.")
            return Value(value)
        if kind is dict:
            return self._encode_dict(value, depth + 1)
        if kind is list or kind is tuple:
            return list_of([self._encode(item, depth + 1) for item in value], kind.__name__)
        if kind is set or kind is frozenset:
            items = [self._encode(item, depth + 1) for item in value]
            return list_of(sorted(items, key=Value.dump), kind.__name__)
        if isinstance(value, File):
            return Value(str(value), [FILE, Held(value)])
        if _is_object(kind):
            return self._encode_object(value, depth)
        raise BoardError(
            f"A value of type {kind.__name__} cannot be stored and come back the same. Convert it "
            "to a dict, a list, text, a number, a dataclass or a pydantic model."
        )

    def decode(self, value: Value, *, lenient: bool = False) -> Any:
        """A fresh copy. With `lenient`, an object of an unknown class stays plain JSON."""
        if not isinstance(value.data, list | dict) and value.shape is None:
            return value.data
        if value.shape and value.shape[0] == FILE:
            return self.file(value.shape[1])
        if not value.has_parts:
            return self._decode_object(value, lenient)
        items = [self.decode(part, lenient=lenient) for part in value.parts]
        if isinstance(value.data, list):
            kind = value.shape[0] if value.shape else "list"
            unhashable = lenient and any(isinstance(item, list | dict) for item in items)
            return items if unhashable and "set" in kind else _COLLECTIONS[kind](items)
        keys: Iterable[Any] = value.data
        if value.shape and value.shape[2]:
            try:
                keys = [self.decode(Value(*key)) for key in value.shape[2]]
            except BoardError:
                if not lenient:
                    raise
        return dict(zip(keys, items, strict=True))

    def file(self, described: dict[str, Any]) -> File:
        if isinstance(described, Held):
            return described.file
        info = info_of(described)
        return self._files.file(info) if self._files else File._stored(info, None)

    def _encode_dict(self, value: dict[Any, Any], depth: int) -> Value:
        parts = [self._encode(item, depth) for item in value.values()]
        if all(type(key) is str for key in value):
            return _dict_of(value, parts, None)
        keys = [self._encode(key, depth) for key in value]
        labels = [key.text for key in keys]
        if len(set(labels)) < len(labels):
            raise BoardError("A dict cannot be stored when two keys read alike, as 1 and '1' do.")
        return _dict_of(labels, parts, [[key.data, key.shape] for key in keys])

    def _encode_object(self, value: Any, depth: int) -> Value:
        kind: type = type(value)
        name = _name(kind)
        if self.types.setdefault(name, kind) is not kind:
            raise BoardError(f"Two different classes in this run are both named {name}.")
        if not issubclass(kind, SECRETS) and (body := _restorable_json(kind, value)):
            data = from_json(body)
            _measure(data, depth, {})
            return Value(data, ["object", name])
        if depth >= MAX_NESTING:
            raise _too_deep()
        try:
            data = from_json(
                _adapter(kind).dump_json(
                    value, by_alias=False, round_trip=True, warnings=False, fallback=as_label
                )
            )
            fields = take_apart(value) if has_fields(kind) else None
        except Exception as error:  # the class's own serializers run here
            raise BoardError(
                f"A {kind.__name__} cannot be stored as JSON: {describe(error).splitlines()[0]}"
            ) from None
        if fields is None:
            raise BoardError(f"This {kind.__name__} would not come back the same from JSON.")
        _measure(data, depth, {})
        types, stored = field_types(kind), {}
        for field, each in fields.items():
            try:
                part = self._encode_field(each, types.get(field, Any), depth + 1)
                if isinstance(data, dict) and _hides_fields(data.get(field), part):
                    raise BoardError("It holds a subclass with fields that would not be shown.")
            except BoardError as error:
                raise BoardError(f"{kind.__name__}.{field}: {error}") from None
            stored[field] = [part.data, part.shape]
        return Value(data, ["object", name, stored])

    def _encode_field(self, value: Any, annotation: Any, depth: int) -> Value:
        _measure(value, depth, {})
        if body := _restorable_json(annotation, value):
            return Value(from_json(body), _DECLARED)
        return self._encode(value, depth)

    def _decode_object(self, value: Value, lenient: bool) -> Any:
        if value.shape[1] == _WITH_FILES:
            files = {label: self.file(shape[1]) for label, shape in value.shape[2].values()}
            return with_files_in_place(value.data, files)
        kind = self._find(value.shape[1])
        if kind is not None and len(value.shape) == 2:
            return _validated(kind, to_json(value.data))
        if kind is not None:
            try:
                return self._decode_fields(kind, value.shape[2])
            except BoardError:
                if not lenient:
                    raise
        if lenient:
            return self.decode(Value(value.data))
        raise BoardError(
            f"The class {value.shape[1]} is not known here. Name it in the annotations of the "
            "role that returns it."
        )

    def _decode_fields(self, kind: type, stored: dict[str, Any]) -> Any:
        types = field_types(kind)
        for annotation in types.values():
            self.learn(annotation)
        fields = {
            name: _validated(types.get(name, Any), to_json(data))
            if shape == _DECLARED
            else self.decode(Value(data, shape))
            for name, (data, shape) in stored.items()
        }
        return put_together(kind, fields)

    def _find(self, name: str) -> type | None:
        if found := self.types.get(name) or self.loaded(name):
            return self.types.setdefault(name, found)
        # A script is `__main__` when run, and has its file's name when the command line loads it.
        path = name.partition(":")[2]
        namesakes = [kind for kind in self.types.values() if kind.__qualname__ == path]
        return namesakes[0] if len(namesakes) == 1 else None

    @staticmethod
    def loaded(name: str) -> type | None:
        """The class, if its module is already loaded. Stored data never causes an import."""
        module, _, path = _MOVED.get(name, name).partition(":")
        found: object = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, part, None)
        return found if isinstance(found, type) and _is_object(found) else None


def _measure(value: Any, depth: int, known: dict[tuple[int, int], int]) -> int:
    """The least bytes that a value can take. Refuses one that is past a limit.

    A collection that appears many times is measured once, so a vast value is refused quickly.
    """
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if kind is int and value.bit_length() > MAX_INT_BITS:
        raise BoardError(f"An integer of more than {MAX_INT_BITS:,} bits cannot be stored.")
    if kind not in _NESTING:
        return 1
    if depth >= MAX_NESTING:
        raise _too_deep()
    if (size := known.get((id(value), depth))) is None:
        size = 1
        for item in (*value, *value.values()) if kind is dict else value:
            size += 1 + (len(item) if type(item) is str else _measure(item, depth + 1, known))
        known[id(value), depth] = size
    if size > MAX_BYTES:
        raise _too_large()
    return size


def with_files_in_place(data: Any, files: dict[str, File]) -> Any:
    """Plain JSON, with each of these files in place of its label."""
    if isinstance(data, dict):
        return {key: with_files_in_place(each, files) for key, each in data.items()}
    if isinstance(data, list):
        return [with_files_in_place(each, files) for each in data]
    return files.get(data, data) if isinstance(data, str) else data


def _too_deep() -> BoardError:
    return BoardError(f"A value cannot be nested more than {MAX_NESTING} levels deep.")


def _too_large() -> BoardError:
    return BoardError(f"The value is over the limit of {MAX_BYTES >> 20} MB as JSON.")


def _restorable_json(annotation: Any, value: Any) -> bytes | None:
    """The value as JSON, if validating that gives the same value again."""
    with suppress(Exception):  # the class's own validators and serializers run here
        adapter = _adapter(annotation)
        body = adapter.dump_json(value, by_alias=False, round_trip=True, warnings="error")
        with known_by_label(()):  # a file must show in the shape, so its label does not restore it
            copy = _validated(annotation, body)
        if copy == value and _same_types(value, copy):
            return body
    return None


def _validated(annotation: Any, body: bytes) -> Any:
    return _adapter(annotation).validate_json(body, by_alias=False, by_name=True)


def _hides_fields(shown: Any, part: Value) -> bool:
    """pydantic writes an object as the class that its field declares, which may be a base class."""
    if not part.shape or part.shape == _DECLARED:
        return False
    if not part.has_parts:
        are_records = isinstance(shown, dict) and isinstance(part.data, dict)
        return are_records and shown.keys() < part.data.keys()
    items = shown.values() if isinstance(shown, dict) else shown if isinstance(shown, list) else ()
    return any(map(_hides_fields, items, part.parts))


def _same_types(value: Any, copy: Any) -> bool:
    """For two equal values. Equality cannot tell a Counter from a dict, or a StrEnum from text."""
    if type(value) is not type(copy):
        return type(value) is int and type(copy) is float  # `score: float = 0` is everywhere
    if isinstance(value, BaseModel):
        return _same_types(dict(value), dict(copy))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return all(_same_types(getattr(value, name), getattr(copy, name)) for name in names)
    if isinstance(value, dict):
        return all(map(_same_types, value.items(), copy.items()))
    return not isinstance(value, list | tuple) or all(map(_same_types, value, copy))


def _name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    return _STORED_NAMES.get(name, name)


def _is_object(kind: type) -> bool:
    return (
        issubclass(kind, (enum.Enum, *_SCALARS))
        or has_fields(kind)
        or kind.__module__ in ("ipaddress", "pydantic.networks")
    )


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    try:
        # `int | str` equals `str | int`, so the text tells them apart.
        return _kept_adapter(annotation, repr(annotation))
    except TypeError:  # it cannot be hashed
        return TypeAdapter(annotation)


@lru_cache(maxsize=256)
def _kept_adapter(annotation: Any, _text: str) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
