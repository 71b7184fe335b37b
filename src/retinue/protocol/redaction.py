"""Masks phone numbers, card numbers and e-mail addresses in text that leaves the process."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from retinue.protocol.errors import ConfigError

# Every repetition is bounded, which keeps the time linear in the length of the text.
_LETTER = r"[^\W\u2e80-\ud7ff]"  # not Chinese, Japanese or Korean, which put no space around one
_LABEL = rf"{_LETTER}(?:{_LETTER}|-){{0,62}}+"
_MAILBOX = re.compile(rf"{_LETTER}(?:{_LETTER}|[.%+'-]){{0,63}}\Z")
_AT_DOMAIN = re.compile(rf"@(?:{_LABEL}\.){{1,8}}(?!\d){_LABEL}")

_GAP = r"[ \u00a0\u202f\u2010-\u2013-]"
_CARD_START = re.compile(r"(?<![0-9A-Za-z+])(?<!\d\.)[1-6]\d{3}")
_CARD_LAYOUTS = [
    re.compile(rf"{layout}(?![0-9A-Za-z])")
    for layout in (
        r"[2-6]\d{12,18}",  # one that starts with 1 is more likely a timestamp
        rf"(?:\d{{4}}{_GAP}){{3}}\d{{4}}",
        rf"(?:\d{{4}}{_GAP}){{4}}\d{{3}}",
        rf"\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}",
    )
]

# Finds the stretches that are worth the phone library's time, which is far slower.
_DIGITS = re.compile(r"[+\uff0b(]{0,2}\d(?:[ \u00a0\u202f\u2010-\u2013().-]{0,3}\d){7,23}")
_AS_WRITTEN_AT_HOME = re.compile(
    r"(1\W)?\(?\d{3}\)?\W?\d{3}\W\d{4}"  # North America
    r"|\(?0[1-9]\d{0,3}\)?[ -]\d{2,8}([ -]\d{2,4}){0,3}"  # where a trunk prefix is dialled
)


def redact(text: str, regions: Sequence[str] = ("US", "GB")) -> str:
    """`text` with `[email]`, `[card]` and `[phone]` in place of such details.

    A phone number with no country code is read as one of `regions`.
    """
    text = _masked(text, _emails(text), "[email]")
    text = _masked(text, _cards(text), "[card]")
    return _masked(text, _phones(text, regions), "[phone]")


def redacted(value: Any, hook: Callable[[str], str] = redact) -> Any:
    """A copy of a JSON value with `hook` applied to each of its strings, keys included."""
    if isinstance(value, str):
        return hook(value)
    if isinstance(value, list | tuple):
        return [redacted(each, hook) for each in value]
    if not isinstance(value, dict):
        return value
    copy = {}
    for position, (key, each) in enumerate(value.items(), 1):
        masked = redacted(key, hook)
        # Two addresses as keys have one mask, and neither entry may be lost.
        if masked != key and (masked in copy or masked in value):
            masked = f"{masked} {position}"
        copy[masked] = redacted(each, hook)
    return copy


def _masked(text: str, spans: Iterator[tuple[int, int]], mask: str) -> str:
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += text[done:start], mask
        done = max(done, end)
    return "".join(parts) + text[done:]


def _emails(text: str) -> Iterator[tuple[int, int]]:
    for domain in _AT_DOMAIN.finditer(text):
        if mailbox := _MAILBOX.search(text, max(domain.start() - 64, 0), domain.start()):
            yield mailbox.start(), domain.end()


def _cards(text: str) -> Iterator[tuple[int, int]]:
    for start in _CARD_START.finditer(text):
        for layout in _CARD_LAYOUTS:
            if (card := layout.match(text, start.start())) and _has_check_digit(card[0]):
                yield card.span()
                break


def _has_check_digit(number: str) -> bool:
    """The Luhn check."""
    digits = [int(each) for each in reversed(number) if each.isdecimal()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * each, 10)) for each in digits[1::2])) % 10 == 0


def _phones(text: str, regions: Sequence[str]) -> Iterator[tuple[int, int]]:
    try:
        from phonenumbers import Leniency, PhoneNumberMatcher, is_valid_number
    except ImportError:
        raise ConfigError("Redaction needs an extra: pip install 'retinue[serve]'") from None
    spans = []
    for region in regions or [None]:
        for found in PhoneNumberMatcher(text, region, Leniency.POSSIBLE, sys.maxsize):
            raw = found.raw_string
            if raw[0] == "+" or is_valid_number(found.number) or _AS_WRITTEN_AT_HOME.fullmatch(raw):
                spans.append((found.start, found.end))
    yield from sorted(spans)
