"""Cuts a document into passages that an embedder can read whole."""

from __future__ import annotations

import re
from collections.abc import Iterator

CHUNK_CHARACTERS = 700
"""About 170 tokens of English. MiniLM reads 256."""
_MAX_HEADING = 120

_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_FENCE = re.compile(r" {0,3}(```|~~~)")
_BREAKS = ("\n\n", ". ", "\n", "。", " ")


def split(text: str) -> list[str]:
    """Each passage starts with the Markdown headings that it stands under."""
    chunks = [
        f"{headings}\n{piece}".strip()
        for headings, body in _sections(text)
        for piece in _pieces(body)
    ]
    return list(dict.fromkeys(chunks))


def _sections(text: str) -> Iterator[tuple[str, str]]:
    path: dict[int, str] = {}
    lines: list[str] = []
    fence = None

    def section() -> tuple[str, str]:
        return " > ".join(path.values()), re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()

    for line in map(str.rstrip, text.replace("\N{NO-BREAK SPACE}", " ").splitlines()):
        if (mark := _FENCE.match(line)) and fence in (None, mark[1]):
            fence = None if fence else mark[1]
        if not fence and len(line) <= _MAX_HEADING and (heading := _HEADING.fullmatch(line)):
            level = len(heading[1])
            if any(lines) or level <= max(path, default=0):  # or else it lives on in the path
                yield section()
            path = {n: title for n, title in path.items() if n < level} | {level: heading[2]}
            lines = []
        else:
            lines.append(line)
    if path or any(lines):
        yield section()


def _pieces(body: str) -> Iterator[str]:
    start = 0
    while len(body) - start > CHUNK_CHARACTERS:
        least, most = start + CHUNK_CHARACTERS // 3, start + CHUNK_CHARACTERS
        places = (body.rfind(mark, least, most) + 1 for mark in _BREAKS)
        end = next(filter(None, places), most)
        if piece := body[start:end].strip():
            yield piece
        start = end
    yield body[start:].strip()
