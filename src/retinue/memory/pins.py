"""Finds identifiers and hard constraints by rule, so that no model has to remember them."""

from __future__ import annotations

import re

AROUND = 70
"""Characters kept on each side of a match in a long sentence."""

_SENTENCE_END = re.compile(r"(?<=[.!?;])(?<!\b[Nn][or]\.)\s+|[\n。]")  # not in "order no. 7"
_WORTH_KEEPING = re.compile(
    r"""\d{3} | \d[.,:/-]\d | \b[a-z]{1,8}-?\d{2} | \#\d | \w@\w     # identifiers and dates
      | (?-i:\b(?=[A-Z]{0,15}\d)[A-Z\d]{5,16}\b) | \bn[or]\.\s?\d
      | [$€£¥]\s?\d | \d\s?(?:[$€£¥%]|(?:usd|eur|gbp|dollars?|euros?|pounds?)\b)
      | \b(?:under|below|over|above|within|before|after|by|until|than|up\sto|max(?:imum)?
          |min(?:imum)?|order|invoice|ticket|account|booking|case|id|number)\s\d
      | \b(?:must|never|always|only|cannot|can['\u2019]t|do\snot|don['\u2019]t|at\s(?:most|least)
          |no\s(?:more|less|later)\sthan|deadline|budget|allerg\w{0,4})\b""",
    re.IGNORECASE | re.VERBOSE,
)


def pins_in(text: str) -> tuple[str, ...]:
    """The sentences that hold one, word for word."""
    pins = []
    for sentence in _SENTENCE_END.split(text):
        end = 0
        while match := _WORTH_KEEPING.search(sentence, end):
            # Whole words only: half an identifier would be a wrong one.
            start = max(match.start() - AROUND, 0)
            space = sentence.rfind(" ", max(start - AROUND, 0), start)
            start = start if space < 0 and start > AROUND else space + 1
            end = match.end() + AROUND
            space = sentence.find(" ", end, end + AROUND)
            end = end + AROUND if space < 0 else space
            pins.append(sentence[start:end].strip())
    return tuple(dict.fromkeys(pins))
