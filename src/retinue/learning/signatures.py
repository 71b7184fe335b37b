"""MinHash signatures of the texts that a tenant's screens have lately blocked."""

from __future__ import annotations

import asyncio
import re
import time
import unicodedata
import zlib
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from retinue.learning.evidence import Evidence
from retinue.store.journal import Topic
from retinue.util.hashing import digest

LIFETIME = 3 * 24 * 3600.0
MAX_SIGNATURES = 1000
"""Of one tenant. The oldest go first."""

_HASHES = 512
_LONG_TEXT_BYTES = 20_000
_SHORT_SHINGLE, _LONG_SHINGLE = 5, 12
"""In bytes, so a Chinese character counts as three letters. Long texts share most short ones."""
_SHINGLES_A_BATCH = 4096
_TENANTS_CACHED = 32
_NOT_LETTERS = re.compile(r"[\W_]+")

Hashes = NDArray[np.uint8]


@dataclass(frozen=True)
class Signature:
    run: str
    """A digest."""
    at: float
    shingle: int
    hashes: str
    """In hexadecimal."""

    @property
    def key(self) -> str:
        """A text that is blocked again takes its own place, and pushes out no other."""
        return digest(self.hashes)

    @property
    def is_live(self) -> bool:
        return time.time() - self.at < LIFETIME


SIGNATURES = Topic("screen/blocked", Signature)


def normalised(text: str) -> bytes:
    """Without case, spacing, punctuation or invisible characters, unless that is all there is."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return (_NOT_LETTERS.sub("", folded) or folded.strip()).encode()


def shingle_for(data: bytes) -> int:
    return _SHORT_SHINGLE if len(data) <= _LONG_TEXT_BYTES else _LONG_SHINGLE


def hashes_of(data: bytes, shingle: int) -> Hashes:
    """They are stored, so every setting is spelt out."""
    from datasketch import MinHash  # type: ignore[import-untyped]

    sketch = MinHash(_HASHES, seed=1, hashfunc=zlib.crc32, scheme="affine32")
    starts = range(max(len(data) - shingle + 1, 1))
    for first in starts[::_SHINGLES_A_BATCH]:
        sketch.update_batch({data[n : n + shingle] for n in starts[first:][:_SHINGLES_A_BATCH]})
    # A whole minimum can be turned back into its shingle, so only a byte of each is kept.
    mixed = sketch.hashvalues * np.uint32(0x9E3779B1)
    return np.asarray(mixed >> 24, np.uint8)


def similarities(known: Hashes, hashes: Hashes) -> NDArray[np.float64]:
    """To each row. One byte in 256 matches by chance."""
    return np.asarray(((known == hashes).mean(axis=-1) * 256 - 1) / 255)


async def sweep(evidence: Evidence) -> list[Signature]:
    """Deletes those that have expired or are too many, and gives the others."""
    stored = await SIGNATURES.all(evidence.store, evidence.space)
    live = [each for each in stored if each.is_live][-MAX_SIGNATURES:]
    if gone := {*stored} - {*live}:
        ids = [SIGNATURES.id(each.key) for each in gone]
        await evidence.store.remove(evidence.space, SIGNATURES.name, ids)
    return live


async def remember(evidence: Evidence, text: str, run: str) -> None:
    if not (data := await asyncio.to_thread(normalised, text)):
        return
    shingle = shingle_for(data)
    hashes = await asyncio.to_thread(hashes_of, data, shingle)
    signature = Signature(run, time.time(), shingle, hashes.tobytes().hex())
    if await evidence.write([SIGNATURES.record(signature.key, signature)]):
        await sweep(evidence)


class _Table:
    def __init__(self, signatures: list[Signature]) -> None:
        self._oldest = min(signatures, key=lambda each: each.at)
        self._by_shingle: dict[int, Hashes] = {}
        for shingle in {each.shingle for each in signatures}:
            rows = bytes.fromhex("".join(s.hashes for s in signatures if s.shingle == shingle))
            self._by_shingle[shingle] = np.frombuffer(rows, np.uint8).reshape(-1, _HASHES)

    @property
    def is_live(self) -> bool:
        return self._oldest.is_live

    def nearest(self, text: str) -> float:
        data = normalised(text)
        return max(
            float(similarities(known, hashes_of(data, shingle)).max())
            for shingle, known in self._by_shingle.items()
        )


class SignatureIndex:
    """Reads a tenant's signatures again only when there is a new one, or one has expired."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Signature, _Table] = OrderedDict()
        """By the newest signature of each."""
        self._reading = asyncio.Lock()

    async def nearest(self, evidence: Evidence, text: str) -> float:
        """The text's highest similarity to any of them."""
        if not (last := await SIGNATURES.all(evidence.store, evidence.space, last=1)):
            return 0
        async with self._reading:
            table = self._tables.get(last[0])
            if not (table and table.is_live):
                if not (signatures := await sweep(evidence)):
                    return 0
                table = self._tables[last[0]] = _Table(signatures)
            self._tables.move_to_end(last[0])
            if len(self._tables) > _TENANTS_CACHED:
                self._tables.popitem(last=False)
        return await asyncio.to_thread(table.nearest, text)
