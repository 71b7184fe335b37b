"""A value as one caller may see it."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, PrivateAttr, RootModel, TypeAdapter
from pydantic_core import to_jsonable_python

from retinue.files.file import File, as_label
from retinue.tools.fields.annotations import rules_of_class
from retinue.tools.fields.rules import Place, Rule, at_any_depth, hidden_names, permissions_in
from retinue.tools.results import BYTES, COLLECTIONS, classes_in, placeholder

UNFILTERED = "content that cannot be filtered for this caller"

# Only ASCII, since a sentence in Chinese has no spaces either.
_ID = re.compile(r"[A-Za-z0-9_@.:/-]*")
_CELL_END = re.compile(r"[,;|\t\r\n]")
_NEVER_OPAQUE = frozenset({dict, int, float, bool, type(None)})  # most of a large result
_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_UNWRITABLE = object()


class PartialRecord(BaseModel):
    """What is left of a model or a dataclass without the fields that the caller may not see.

    The class itself cannot be used: a default or None in a hidden field would pass for its value.
    """

    # Stored values name this class and its module.
    model_config = ConfigDict(extra="allow")
    _attributes: dict[str, list[Any]] = PrivateAttr(default_factory=dict)
    """The key and the value of each attribute that its JSON renames, rewrites or leaves out."""

    def __getattribute__(self, name: str) -> Any:
        # A field comes before a method of `BaseModel` with its name, such as `copy` or `schema`.
        if not name.startswith(("_", "model_")):
            if name in self._attributes:
                return self._attributes[name][1]
            if name in (fields := self.__pydantic_extra__ or {}):
                return fields[name]
        return super().__getattribute__(name)


class FieldFilter:
    def __init__(self, held: Set[str]) -> None:
        self._held = held
        self._of_class: dict[type, list[Rule]] = {}
        self._places: dict[tuple[frozenset[Rule], type], Place] = {}
        self._hidden: dict[Rule, set[str]] = {}
        self.removed: list[str] = []
        """The keys that were taken out so far."""
        self.met_opaque = False

    def rules_of_classes_in(self, value: Any) -> set[Rule]:
        """Those that hide something from this caller."""
        return {rule for kind in classes_in(value) for rule in self._rules_of(kind)}

    def visible(self, value: Any, place: Place) -> Any:
        """The value itself if nothing in it is hidden. It is never changed in place."""
        before = len(self.removed)
        kept: Any
        if place.guards and any(self._withholds(value, each) for each in place.guards):
            self.removed.append(UNFILTERED)
            self.met_opaque = True
            return placeholder(UNFILTERED)
        if isinstance(value, str):
            kept = self._text(value, place)
        elif isinstance(value, Mapping):
            kept = self._mapping(value, place)
        elif isinstance(value, COLLECTIONS):
            items = [*map(self.visible, value, self._places_in(value, place))]
            kept = tuple(items) if isinstance(value, tuple) else items
        elif _is_record(value):
            kept = self._record(value, place)
        else:
            return value
        return kept if len(self.removed) > before else value

    def _withholds(self, value: Any, guard: Rule) -> bool:
        if type(value) in _NEVER_OPAQUE or self._held >= {*guard.requires_if_opaque}:
            return False
        if guard not in self._hidden:
            self._hidden[guard] = {name.lower() for name in hidden_names([guard], self._held)}

        def is_suspect(text: str) -> bool:
            # An id often stands in for a record.
            is_expected = guard.is_wildcard or _ID.fullmatch(text)
            return not is_expected or _labels(text.lower(), self._hidden[guard])

        return is_opaque(value, is_suspect, expects_record=not guard.is_wildcard)

    def _shows(self, key: str, place: Place) -> bool:
        if not (is_shown := place.requires <= self._held):
            self.removed.append(key)
        return is_shown

    def _places_in(self, items: Any, place: Place) -> list[Place]:
        """The items of a named tuple are fields too."""
        if not _is_named_tuple(items):
            return [place] * len(items)
        # Its items have names, so no record is expected in each of them.
        outer = (rule for rule in place.rules if not rule.requires_if_opaque)
        whole = [*outer, *self._rules_of(type(items))]
        fields = [place.child(name) for name in items._fields]
        if not all(each.requires <= self._held for each in (Place(whole), *fields)):
            raise ValueError("without one of its items, the others would change places")
        return [Place([*whole, *each.rules]) for each in fields]

    def _text(self, text: str, place: Place) -> str:
        if place and (data := structured(text)) is not None:
            return json.dumps(self.visible(data, place), ensure_ascii=False)
        return text

    def _mapping(self, value: Mapping[Any, Any], place: Place) -> dict[Any, Any]:
        kept = {}
        for key, each in value.items():
            name = key if type(key) is str else str(_json(key))
            if self._shows(name, child := place.child(name)):
                kept[key] = self.visible(each, child)
        return kept

    def _record(self, value: Any, outer: Place) -> Any:
        if (use := (outer.rules, type(value))) not in self._places:
            self._places[use] = Place([*outer.rules, *self._rules_of(type(value))])
        place, before = self._places[use], len(self.removed)
        if isinstance(value, RootModel):
            return self.visible(value.root, place) if self._shows("root", place) else None
        shown, hidden = {}, set()
        for name, key in _keys(value).items():
            if self._shows(key, place.child(name)) and self._shows(key, place.child(key)):
                whole = getattr(value, name, None)
                shown[name] = key, whole, self.visible(whole, place.child(key))
            else:
                hidden.add(name)
        if not place and len(self.removed) == before:
            return value
        return self._partial(value, place, shown, hidden)

    def _partial(
        self, value: Any, place: Place, shown: dict[str, tuple[str, Any, Any]], hidden: set[str]
    ) -> PartialRecord:
        """Its JSON is what the class would write, so that aliases and serializers still count."""
        written = _json(value, exclude=hidden)
        if is_binary := written is _UNWRITABLE:
            written = _ANY.dump_python(value, by_alias=True, exclude=hidden, warnings=False)
        if not isinstance(written, dict):
            written = {}
        for key in written.keys() - {key for key, _, _ in shown.values()}:
            # A serializer made it, perhaps of a hidden field. This only notes that it is hidden.
            self.visible({key: written[key]}, place)
        fields, attributes = {}, {}
        for name, (key, whole, kept) in shown.items():
            is_as_written = key in written and (is_binary or _json(whole) == written[key])
            if is_as_written:
                fields[key] = kept
            elif key in written:  # its objects are plain data by now, and could be anywhere in it
                anywhere = at_any_depth(self.rules_of_classes_in(whole))
                fields[key] = self.visible(written[key], Place([anywhere, *place.child(key).rules]))
            if name != key or not is_as_written:
                attributes[name] = [key, kept]
        record = PartialRecord.model_validate(fields)
        record._attributes = attributes
        return record

    def _rules_of(self, kind: type) -> list[Rule]:
        if kind not in self._of_class:
            rules = rules_of_class(kind)
            self._of_class[kind] = [] if self._held >= {*permissions_in(rules)} else rules
        return self._of_class[kind]


def structured(text: str) -> Any:
    """The object or the list that the text holds as JSON, or None."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(text)
    return None


def is_opaque(value: Any, is_suspect: Callable[[str], bool], *, expects_record: bool) -> bool:
    """Whether it may hold a field's value without the name: in text, in a file or in a row."""
    if isinstance(value, RootModel):
        return is_opaque(value.root, is_suspect, expects_record=expects_record)
    if isinstance(value, str):
        if (data := structured(value)) is None:
            return is_suspect(value.strip())
        value = data
    if not _is_list(value):
        return expects_record and isinstance(value, (File, *BYTES))
    # A list of ids or of amounts is of one kind, and is seldom a tuple.
    cells = _cells(value)
    is_mixed = len({isinstance(each, str) for each in cells}) > 1
    if is_mixed or (cells and expects_record and isinstance(value, tuple)):
        return True
    return any(
        (_is_list(each) and _cells(each))
        or is_opaque(each, is_suspect, expects_record=expects_record)
        for each in value
    )


def _cells(row: Any) -> list[Any]:
    plain = (each for each in row if not isinstance(each, (dict, Mapping, *COLLECTIONS)))
    return [each for each in plain if each is not None and not _is_record(each)]


def _labels(text: str, names: Set[str]) -> bool:
    """Whether one of the names heads a column, as in CSV, or is a key, as in JSON Lines."""
    if not (names := {name for name in names if name in text}):
        return False
    heads = _CELL_END.split(text.rpartition("\n")[0])
    return any(each.strip(" \"'\ufeff") in names for each in heads) or any(
        re.search(rf"(?<![a-z]){re.escape(name)}[\"']? *[:=]", text) for name in names
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, COLLECTIONS) and not _is_named_tuple(value)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, BaseModel)


def _keys(record: Any) -> dict[str, str]:
    """The key in JSON for each attribute."""
    kind = type(record)
    keys = (
        {f.name: f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    )
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        keys[name] = field.serialization_alias or name
    if decorators := getattr(kind, "__pydantic_decorators__", None):
        infos = getattr(kind, "__pydantic_computed_fields__", {})
        for name, each in decorators.computed_fields.items():
            keys[name] = infos.get(name, each.info).alias or name
    own = {n: key for n, (key, _) in record._attributes.items()} if kind is PartialRecord else {}
    extra = getattr(record, "__pydantic_extra__", None) or {}
    return keys | {key: key for key in extra if key not in own.values()} | own


def _json(value: Any, exclude: set[str] | None = None) -> Any:
    try:
        return to_jsonable_python(value, exclude=exclude, inf_nan_mode="strings", fallback=as_label)
    except ValueError:  # it holds bytes that are no text
        return _UNWRITABLE
