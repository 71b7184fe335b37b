"""A tool's result on its way to a model or to code. Whatever does not arrive is named."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, MappingView
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel, TypeAdapter
from pydantic_core import to_jsonable_python

from retinue.files.file import File
from retinue.protocol.errors import clip
from retinue.tools.observation import Observation

BINARY = "binary data"
LOST_FIELDS = "fields that its return type lacks"
_MAX_DEPTH = 64
_MAX_NAMES = 8
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a]")
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}")
_PLAIN = frozenset({str, int, float, bool, type(None)})
_ANY: TypeAdapter[Any] = TypeAdapter(Any)
BYTES = (bytes, bytearray, memoryview)
COLLECTIONS = (list, tuple, set, frozenset, deque)


@dataclasses.dataclass(frozen=True)
class Result:
    """A value, with what its source gave that the value does not hold."""

    value: Any
    left_out: tuple[str, ...] = ()
    beside: Any = ""
    """Text that came with a structured value, or a list of the text and files that came too."""
    classes: frozenset[type] = frozenset()
    """Those with fields that the value was made of, even if it is plain data by now."""


@dataclasses.dataclass
class Flattened:
    """Among a result's classes, it says that objects of any of the others may be plain data."""


def looks_binary(text: str) -> bool:
    """Text has no such control characters, and nearly every binary format has."""
    return _CONTROL.search(text) is not None


def of_type(what: str, media_type: str | None) -> str:
    """Such as "an image (image/png)"."""
    found = _MEDIA_TYPE.match(media_type or "")
    return f"{what} ({found[0]})" if found else what


def placeholder(what: str) -> str:
    return f"[{what} left out]"


def as_delivered(seen: Observation, *, to_code: bool) -> Observation:
    """Code gets the value in its declared type. A model gets all of it that it can read."""
    value, left_out = seen.value, list(seen.left_out)
    if not to_code and (readable := without_binary(value)):
        value, left_out = readable.value, [*left_out, *readable.left_out]
    if isinstance(seen.beside, list):
        value = value if to_code else [value, *seen.beside]
        left_out += [getattr(each, "name", "some text") for each in seen.beside] * to_code
    elif seen.beside and to_code:
        left_out.append("the text beside its structured content")
    elif seen.beside:
        value = {"structured": value, "text": seen.beside}
    return dataclasses.replace(seen, value=value, left_out=left_out, beside="")


def recordable(value: Any) -> Any:
    """A result as JSON, for the record of a side effect, which must be written come what may."""
    readable = without_binary(value)
    return to_jsonable_python(readable.value if readable else value, serialize_unknown=True)


def without_binary(value: Any) -> Result | None:
    """The value with a placeholder for all bytes that are no text, or None if it has none."""
    if not _holds(value, BYTES):
        return None
    found = False

    def visit(part: Any) -> Any:
        nonlocal found
        if _is_binary(part):
            found = True
            return placeholder(BINARY)
        if isinstance(part, dict):
            return {key: visit(each) for key, each in part.items()}
        is_collection = isinstance(part, list | tuple | set | frozenset)
        return [visit(each) for each in part] if is_collection else part

    readable = visit(_ANY.dump_python(value, by_alias=True, warnings=False))
    return Result(readable, (BINARY,)) if found else None


def _is_binary(value: Any) -> bool:
    # The lines of a binary file are judged together, since some would pass for text.
    if isinstance(value, list) and value and all(isinstance(each, bytes) for each in value):
        value = b"".join(value)
    if not isinstance(value, BYTES):
        return False
    try:
        return looks_binary(bytes(value).decode())
    except UnicodeDecodeError:
        return True


def parts_of(value: Any) -> Collection[Any]:
    """The items of a collection, or the fields of an object."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, COLLECTIONS):
        return value
    return (_fields(value) or {}).values()


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _holds(value: Any, kind: Any) -> bool:
    return any(True for _ in instances_in(value, kind))


def files_in(value: Any) -> list[File]:
    return list(dict.fromkeys(instances_in(value, File)))


async def measure_files(value: Any) -> None:
    """Away from the event loop, since a long PDF takes seconds. A file keeps its measures."""
    for each in files_in(value):
        await asyncio.to_thread(getattr, each, "_info")


def instances_in(value: Any, kind: Any) -> Iterator[Any]:
    """At any depth, in order."""
    waiting, seen = [value], {}
    while waiting:
        part = waiting.pop()
        if isinstance(part, kind):
            yield part
        elif id(part) not in seen:
            seen[id(part)] = part
            waiting += [each for each in parts_of(part) if type(each) not in _PLAIN][::-1]


def classes_in(value: Any) -> set[type]:
    """At any depth, so that one pass over a result answers several questions."""
    waiting, seen = [value], {}
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part
        parts: Iterable[Any]
        if isinstance(part, dict | Mapping):
            parts = part.values()
        elif isinstance(part, MappingView):
            parts = part  # type: ignore[assignment]
        else:
            parts = parts_of(part)
        waiting += [each for each in parts if type(each) not in _PLAIN]
    return set(map(type, seen.values()))


def with_fields(classes: Iterable[type]) -> frozenset[type]:
    return frozenset(filter(has_fields, classes))


def has_fields(kind: type) -> bool:
    """Whether it is a model, a dataclass or a `NamedTuple`."""
    is_named_tuple = issubclass(kind, tuple) and bool(getattr(kind, "__annotations__", None))
    return is_named_tuple or issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def drained(value: Any, classes: set[type]) -> Any:
    """The value with a list for each iterator in it. `classes` gets those of what they gave."""
    if not _holds(value, Iterator):
        return value
    if isinstance(value, dict):
        return {key: drained(each, classes) for key, each in value.items()}
    if isinstance(value, Iterator):
        value = list(value)
        classes |= classes_in(value)
    if isinstance(value, COLLECTIONS):
        return [drained(each, classes) for each in value]
    # The fields come first, because writing the object turns their items into plain data.
    classes.add(Flattened)
    record = copy.copy(value)
    extra = getattr(record, "__pydantic_extra__", None) or {}
    for name, part in (_fields(value) or {}).items():
        kept = drained(part, classes)
        kept = iter(kept) if isinstance(part, Iterator) else kept  # as its serializer expects
        if name in extra:
            extra[name] = kept
        else:
            object.__setattr__(record, name, kept)  # it may be frozen
    return drained(_ANY.dump_python(record, by_alias=True, warnings=False), classes)


def lost_fields(given: Any, kept: Any) -> tuple[str, ...]:
    """Names the keys that were dropped when `given` was checked against a return type."""
    names = [clip(each, 60) for each in dict.fromkeys(_lost(given, kept, "", _MAX_DEPTH))]
    if not names:
        return ()
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return (f"{LOST_FIELDS} ({', '.join(names[:_MAX_NAMES])}{more})",)


def _lost(given: Any, kept: Any, path: str, depth: int) -> Iterator[str]:
    if given is kept or not depth:
        return
    if isinstance(kept, RootModel):
        kept = kept.root
    if isinstance(given, list | tuple) and isinstance(kept, list | tuple):
        for pair in zip(given, kept, strict=False):
            yield from _lost(pair[0], pair[1], path, depth - 1)
    elif isinstance(given, Mapping) and (known := _by_key(given, kept)) is not None:
        for key, each in given.items():
            if key in known:
                yield from _lost(each, known[key], f"{path}{key}.", depth - 1)
            else:
                yield f"{path}{key}"


def _by_key(given: Mapping[Any, Any], kept: Any) -> Mapping[Any, Any] | None:
    """What became of each key, under the spelling that it was given in."""
    if isinstance(kept, Mapping):
        was_renamed = len(kept) == len(given) and kept.keys() != given.keys()
        return dict(zip(given, kept.values(), strict=True)) if was_renamed else kept
    if (known := _fields(kept)) is None:
        return None
    for name, field in getattr(type(kept), "__pydantic_fields__", {}).items():
        alias = field.validation_alias
        for each in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(each, AliasPath):
                known.setdefault(str(each.path[0]), None)
            elif each:
                known[each] = known.get(name)
    return known
