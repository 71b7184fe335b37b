"""What one caller may see of what a call gives, be it a result or an error."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from retinue.tools.failures import ToolFailure
from retinue.tools.fields.access import FieldRules, mentions
from retinue.tools.fields.annotations import rules_of_class
from retinue.tools.fields.rules import Place, Rule, at_any_depth, hidden_names, permissions_in
from retinue.tools.fields.values import UNFILTERED, FieldFilter, is_opaque
from retinue.tools.results import LOST_FIELDS, Flattened, Result, placeholder

_WITHHELD = "the details are withheld from this caller"
_STATUS = re.compile(r"http_(\d{3})")


class Scope(NamedTuple):
    """Whom a remembered result is for."""

    held: frozenset[str]
    is_filtered: bool


class OutcomeFilter:
    def __init__(self, rules: FieldRules, held: frozenset[str]) -> None:
        self._rules, self._held = rules, held
        self._hides_declared = not held.issuperset(rules.result_permissions)
        self._of_classes: set[Rule] = set()
        self._met_restricted_class = False
        self._is_flattened = False

    @property
    def is_active(self) -> bool:
        """Whether something in a result is hidden from this caller."""
        return self._hides_declared or bool(self._of_classes)

    def note(self, classes: Collection[type]) -> None:
        """A Python function may return objects of classes that its annotation does not name."""
        self._is_flattened |= Flattened in classes
        for rules in filter(None, map(rules_of_class, classes)):
            self._met_restricted_class = True
            if not self._held.issuperset(permissions_in(rules)):
                self._of_classes.update(rules)

    @property
    def scope_to_remember(self) -> Scope | None:
        """None for a result that callers share whatever other permissions they have."""
        is_restricted = self.is_active or self._met_restricted_class
        return Scope(self._held, self.is_active) if is_restricted else None

    def scopes_to_recall(self, *, whole_only: bool) -> list[Scope | None]:
        whole = [] if self._hides_declared else [None, Scope(self._held, is_filtered=False)]
        return whole if whole_only else [*whole, Scope(self._held, is_filtered=True)]

    def result(self, whole: Result) -> Result:
        if not self.is_active:
            return whole
        left_out = [LOST_FIELDS if e.startswith(LOST_FIELDS) else e for e in whole.left_out]
        fields = FieldFilter(self._held)
        value = self._value(whole.value, fields)
        if value is UNFILTERED or fields.met_opaque:
            left_out.append(UNFILTERED)
        if value is UNFILTERED:
            value = placeholder(UNFILTERED)
        if whole.beside and self._hides_declared:
            return Result(value, (*left_out, UNFILTERED))
        return Result(value, tuple(left_out), whole.beside)

    def failure(self, failure: ToolFailure) -> ToolFailure:
        if self._shows(str(failure), failure.is_deliberate):
            return failure
        status = _STATUS.fullmatch(failure.code)
        return ToolFailure(
            f"HTTP {status[1]}; {_WITHHELD}" if status else _WITHHELD,
            code=failure.code,
            retryable=failure.retryable,
            in_doubt=failure.in_doubt,
            retry_after=failure.retry_after,
        )

    def reason(self, text: str) -> str:
        """Why a result was refused."""
        return text if self._shows(text, is_deliberate=False) else _WITHHELD

    def _shows(self, text: str, is_deliberate: bool) -> bool:
        """An unplanned error may quote a hidden value, and there is no telling which."""
        if self.is_active and not is_deliberate:
            return False
        # One that names a hidden field has probably quoted a whole record, or another error.
        rules = [*self._rules.arguments, *self._rules.result, *self._of_classes]
        return not mentions(text, hidden_names(rules, self._held))

    def _value(self, value: Any, fields: FieldFilter) -> Any:
        try:
            hides_by_path = not self._held.issuperset(permissions_in(self._rules.result_paths))
            # No id stands in for a whole result, so any text is suspect.
            if hides_by_path and is_opaque(value, is_suspect=bool, expects_record=True):
                return UNFILTERED
            # Validation can turn an object into plain data, which no longer shows its class.
            lost = self._of_classes
            if lost and not self._is_flattened:
                lost = lost - fields.rules_of_classes_in(value)
            return fields.visible(value, Place([*self._rules.result, at_any_depth(lost)]))
        except Exception:  # it is nested too deep, or a property or a serializer of its own failed
            return UNFILTERED
