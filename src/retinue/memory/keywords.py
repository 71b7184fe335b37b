"""Finds passages by what is written in them: codes, names, and text that has no spaces.

Chroma matches the patterns against its own copy of each passage. So there is no second index to
keep in step, and owners, filters and deletion apply as they do to vectors.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from retinue.util.text import SPACED_LETTER, folded, pairs, phrases

K = TypeVar("K", bound=Hashable)

MAX_FETCHED = 300
"""The most passages that one look-up reads."""

_ROUNDS = 3
_NAME_WORDS = 2
"""A query of so few words may be a name, which an embedder does not know."""
_WORD_SIZE = 2
"""A word says about as much as two Chinese characters."""
_CODE_WEIGHT = 4
_VARIANT_COUNT = 0.1
"""ZX-9001-B bears on ZX-9001, but must not come before it."""
_LONG_QUERY_FACTOR = 1.3

_CODE = re.compile(
    r"""(?<![a-z0-9]) (?=[a-z0-9_.-]{0,40}?[0-9])
        [a-z0-9]{1,40}+ (?: (?:[-_]|\.(?=[0-9])) [a-z0-9]{1,40}+ ){0,7} (?![a-z0-9])""",
    re.VERBOSE,
)
_QUANTITY = re.compile(r"[0-9.]+(?:-?[a-z]{1,6})?|[0-9]{1,3}-[0-9]{1,3}(?:[a-z]{1,3})?")
_SERIAL = re.compile(r"[0-9]{5,}(?<!000)[a-z]*")
_WORD = re.compile(rf"{SPACED_LETTER}{{2,40}}")
_DASHES = "-_.\u2010-\u2015\uff0d"
_TO_FULL_WIDTH = 0xFEE0

_WEAK_CHARACTERS = frozenset(
    "是在有和与或及能要会可做用请想把被给对就都也还很不没这那个一么得去来到时后里上下才又再"
)
"""They say little alone, but are part of words such as 有效期, so they match and do not count."""
_HIRAGANA = frozenset(map(chr, range(0x3041, 0x3097)))
STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """about am an and any are as at be by can could did do does for from go has have hello
        help hey hi how if in is it me mean means my no not of ok okay on or our please should so
        tell than thank thanks that the their there they this to us was we were what when where
        which who why will with would yes you your""",
    )
)


class Term(NamedTuple):
    text: str
    pattern: str
    """In the syntax that Python and Chroma share. It holds only letters, digits and classes."""
    places: frozenset[int]
    """The parts of the query that it accounts for."""
    is_code: bool = False

    def count_in(self, text: str) -> float:
        if self.pattern == self.text:
            return text.count(self.text)
        if not self.is_code:
            return len(re.findall(self.pattern, text))
        pattern = f"(?<![0-9a-z]){self.pattern}"
        whole = len(re.findall(rf"(?<![0-9a-z][-_]){pattern}(?!(?<=[-_])[0-9a-z]|(?<=\.)\d)", text))
        return whole or _VARIANT_COUNT * bool(re.search(pattern, text))


@dataclass(frozen=True)
class Keywords:
    """What is looked for on behalf of one query."""

    terms: tuple[Term, ...]
    needed: float
    """How many of the query's parts a passage must hold, unless it holds a code."""
    is_plain: bool
    """They are only words that the embedder reads, so it may have found their passages already."""

    @classmethod
    def of(cls, query: str, *, by_meaning: bool) -> Keywords:
        """`by_meaning` says that the embedder reads the query, and so covers its plain words."""
        text = folded(query)
        codes = [each for each in _CODE.finditer(text) if _is_code(each[0])]
        for code in codes:
            text = text[: code.start()] + " " * len(code[0]) + text[code.end() :]
        words = {each[0]: each for each in _WORD.finditer(text) if each[0] not in STOP_WORDS}
        unspaced = list(_unspaced_terms(text))
        is_spaced = by_meaning and not unspaced
        if is_spaced and (codes or len(words) > _NAME_WORDS):
            words = {}
        distinct = {
            each.text: each
            for each in (
                *(_spaced_term(code, is_code=True) for code in codes),
                *unspaced,
                *map(_spaced_term, words.values()),
            )
        }
        terms = tuple(distinct.values())
        size = len(_places(terms))
        # Half of a short question. A long one says much that no passage repeats.
        needed = size if is_spaced else min(size / 2, _LONG_QUERY_FACTOR * math.sqrt(size))
        return cls(terms, max(needed, min(size, _WORD_SIZE)), is_spaced and not codes)

    def search(self, fetch: Callable[[list[str]], Mapping[K, str]], count: int) -> dict[K, float]:
        """The best passages that hold enough of the query, each with a score from 0 to 1.

        `fetch` gives the text of up to `MAX_FETCHED` passages that match all of some patterns.
        """
        held = self._gather(fetch)
        passages_with = Counter(term for counts in held.values() for term in counts)
        weights = {
            term: math.log(1 + MAX_FETCHED / passages) * (_CODE_WEIGHT if term.is_code else 1)
            for term, passages in passages_with.items()
        }
        whole = math.fsum(weights.values())
        # As in BM25, a rare term counts for more, and each repeat for less than the one before.
        scores = {
            key: math.fsum(weights[term] * n / (n + 0.5) for term, n in counts.items()) / whole
            for key, counts in held.items()
            if any(term.is_code for term in counts) or len(_places(list(counts))) >= self.needed
        }
        return {key: scores[key] for key in sorted(scores, key=lambda key: -scores[key])[:count]}

    def _gather(self, fetch: Callable[[list[str]], Mapping[K, str]]) -> dict[K, dict[Term, float]]:
        """Terms that fill a look-up are left out of the next, so that they hide no rare one."""
        held: dict[K, dict[Term, float]] = {}

        def read(patterns: list[str]) -> list[K]:
            texts = fetch([f"(?i){each}" for each in patterns])
            for key in (key for key in texts if key not in held):
                text = folded(texts[key])
                held[key] = {term: n for term in self.terms if (n := term.count_in(text))}
            return list(texts)

        rare, common = list(self.terms), list[Term]()
        for _ in range(_ROUNDS):
            if not rare or len(keys := read(["|".join(t.pattern for t in rare)])) < MAX_FETCHED:
                break
            seen = Counter(term for key in keys for term in held[key] if term in rare)
            common += [term for term, n in seen.most_common() if n * len(rare) * 2 >= len(keys)]
            rare = [term for term in rare if term not in common]
        if len(common) > 1:  # common terms can still be rare together
            read([term.pattern for term in common[-_ROUNDS:]])
        return held


def _is_code(text: str) -> bool:
    """Such as ZX-9000, A17 or 48213, but not 500ml, 30-day, 3.10 or 10000."""
    has_digit = any(map(str.isdigit, text))
    is_mixed = has_digit and len(text) >= 3 and not _QUANTITY.fullmatch(text)
    return is_mixed or bool(_SERIAL.fullmatch(text))


def _spaced_term(found: re.Match[str], *, is_code: bool = False) -> Term:
    """It matches whole, in either width, and a code with or without its dashes."""
    parts = re.findall(r"[a-z]+|[0-9]+", found[0]) if is_code else [found[0]]
    gap = f"[{_DASHES}]?" if len(parts[0]) == 1 else f"[{_DASHES} ]?"  # A17 is not "a 17"
    body = gap.join("".join(map(_either_width, part)) for part in parts)
    edge = "[^0-9a-z\uff10-\uff19\uff41-\uff5a]"
    places = frozenset(range(found.start(), found.start() + _WORD_SIZE))
    # Looking for the start doubles the time of a look-up, and few codes are the end of another.
    start = "" if is_code else f"(?:^|{edge})"
    return Term(found[0], f"{start}{body}(?:{edge}|$)", places, is_code)


def pattern_for(id: str) -> str:
    """Matches every text that holds the id, and some others."""
    text = folded(id)
    if numbers := re.findall("[0-9]+", text):
        edge = "[^0-9\uff10-\uff19]"
        return f"(?:^|{edge}){''.join(map(_either_width, max(numbers, key=len)))}(?:{edge}|$)"
    return "".join(map(_either_width, max(re.findall(r"[^\W_]+", text), key=len, default="")))


def _either_width(character: str) -> str:
    if not character.isascii():
        return character
    return f"[{character}{chr(ord(character) + _TO_FULL_WIDTH)}]"


def _unspaced_terms(text: str) -> Iterator[Term]:
    """Each pair of neighbouring characters, or lone characters if the query has no more."""
    found = list(phrases(text))
    pieces = [
        (start + offset, pair)
        for start, phrase in found
        for offset, pair in enumerate(pairs(phrase))
    ]
    # Beside other Japanese characters, hiragana are mostly particles and endings.
    has_stems = any(not _HIRAGANA.issuperset(phrase) for _, phrase in found)
    weak = _WEAK_CHARACTERS | _HIRAGANA if has_stems else _WEAK_CHARACTERS
    for start, piece in pieces or found:
        places = {start + n for n, each in enumerate(piece) if each not in weak}
        if places:
            yield Term(piece, piece, frozenset(places))


def _places(terms: Sequence[Term]) -> set[int]:
    return {place for term in terms for place in term.places}
