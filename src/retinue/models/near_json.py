"""JSON as models write it."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

_OPENING = re.compile(r"\A\s*+(?:```\w*+\s*+)?\[|\{")
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|["'{}\[\]]""", re.DOTALL)
_MORE = re.compile(r"[{}]|\A\s*[,\]]")


def loads(text: str) -> Any:
    """Mends slips such as code fences and trailing commas. Unfinished JSON is a ValueError."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        if closed := _closed_value(text):
            import json_repair

            with suppress(ValueError, RecursionError):
                mended = from_json(json_repair.repair_json(closed), allow_inf_nan=False)
                if isinstance(mended, dict if closed[0] == "{" else list):
                    return mended
        raise


def _closed_value(text: str) -> str | None:
    """The one object in `text`, or the list that it opens with, if the model got to its end."""
    if not (start := _OPENING.search(text)):
        return None
    depth = 0
    for token in _TOKEN.finditer(text, start.end() - 1):
        if token[0] in ('"', "'"):  # a string that never ends
            return None
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 0:
            has_more = _MORE.search(text[token.end() :])
            return None if has_more else text[start.end() - 1 : token.end()]
    return None
