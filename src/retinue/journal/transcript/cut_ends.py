"""Leaves out the word or number at which a text was cut, which no mask could recognise."""

from __future__ import annotations

import re
from typing import Any

from retinue.util.text import UNSPACED

LEFT_OUT = "[cut]"
_LONGEST = 320
"""Of an e-mail address."""

_CUT = re.compile(r"…|\n\[Excerpt ends at character ")
_WORD = rf"(?:[^\W{UNSPACED}]|[.%+'@\uff0e\uff20-])*"
_BETWEEN_DIGITS = r"[ \u00a0\u202f\u3000\u2010-\u2013().+\uff08\uff09\uff0d-]"
# From the cut outwards: a number with all of its groups, or a word, or a word that has digits.
_FRAGMENT = re.compile(rf"(?:(?:{_BETWEEN_DIGITS}{{0,2}}\d)+[(+]*)?{_WORD}")


def without_cut_ends(text: str) -> str:
    """For a text that Retinue wrote, such as a reason, where an ellipsis marks a cut."""
    parts, done = list[str](), 0
    for cut in _CUT.finditer(text):
        parts += without_end(text[done : cut.start()]), cut[0]
        done = cut.end()
    return "".join(parts) + text[done:]


def without_cut_reasons(data: Any) -> Any:
    """For JSON that may hold a failure. An ellipsis anywhere else is its author's own."""
    if isinstance(data, list):
        return [without_cut_reasons(each) for each in data]
    if not isinstance(data, dict):
        return data
    copy = {key: without_cut_reasons(each) for key, each in data.items()}
    if isinstance(reason := copy.get("reason"), str):
        copy["reason"] = without_cut_ends(reason)
    return copy


def without_end(text: str) -> str:
    length = _fragment(text[-_LONGEST:][::-1])
    return text[:-length] + LEFT_OUT if length else text


def without_start(text: str) -> str:
    length = _fragment(text[:_LONGEST])
    return LEFT_OUT + text[length:] if length else text


def _fragment(text: str) -> int:
    found = _FRAGMENT.match(text)
    return found.end() if found else 0
