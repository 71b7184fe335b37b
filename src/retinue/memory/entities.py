"""An entity is a kind and an id, written as in "order:12345"."""

from __future__ import annotations

import re
from collections.abc import Iterable

from retinue.protocol.errors import ConfigError, clip
from retinue.util.text import folded

MAX_ID = 200

_ENTITY = re.compile(rf"[^\W\d_](?:[\w -]{{0,62}}\w)?:(?=.*[^\W_])\S(?:.{{0,{MAX_ID - 2}}}\S)?")


def require_entity(entity: object) -> str:
    if isinstance(entity, str) and _ENTITY.fullmatch(entity[:1000]) and entity.isprintable():
        return entity
    raise ConfigError(
        f'An entity is a kind, a colon and an id of up to {MAX_ID} characters, as in "order:12345"'
        f", not {clip(repr(entity), 80)}."
    )


def split(entity: str) -> tuple[str, str]:
    """Its kind and its id."""
    kind, _, id = entity.partition(":")
    return kind, id


def identity(entity: str) -> str:
    """The same for spellings that differ only in the case or the width of their letters."""
    return folded(entity)


def distinct(entities: Iterable[str]) -> list[str]:
    return list({identity(each): each for each in entities}.values())
