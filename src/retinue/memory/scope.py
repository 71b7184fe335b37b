"""Whose memory a run reads and writes."""

from __future__ import annotations

import secrets
from dataclasses import dataclass

from retinue.protocol.errors import ConfigError, clip
from retinue.store.base import Commit, Record, Store
from retinue.util.hashing import digest

MAX_ID = 256
USERS = "users"
"""Lists the spaces that hold memory, so that what has expired can be found."""
_GENERATION = "generation"


@dataclass(frozen=True)
class Scope:
    user: str | None = None
    conversation: str | None = None

    def __post_init__(self) -> None:
        for name, id in vars(self).items():
            is_fit = isinstance(id, str) and id.strip() and len(id) <= MAX_ID and id.isprintable()
            if not (id is None or is_fit):
                raise ConfigError(
                    f"A {name} is named by 1 to {MAX_ID} printable characters, "
                    f"not {clip(repr(id), 80)}."
                )

    def __bool__(self) -> bool:
        return not (self.user is None and self.conversation is None)

    @property
    def space(self) -> str:
        """All that the store remembers of one user. Runs without a user share one space."""
        return f"user/{digest(self.user)}"

    async def generation(self, store: Store) -> str | None:
        """Changes when the user is forgotten, so that no process uses what it has cached."""
        if self.user is None:
            return None
        if (found := (await store.get(self.space, [_GENERATION]))[0]) is None:
            await self.write(store, Record(_GENERATION, _GENERATION, secrets.token_hex(8)))
            (found,) = await store.get(self.space, [_GENERATION])
        return found

    async def write(self, store: Store, entry: Record) -> None:
        await store.commit(Commit(USERS, [Record(USERS, self.space, self.space)]))
        await store.commit(Commit(self.space, [entry]))
