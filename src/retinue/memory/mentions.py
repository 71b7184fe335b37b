"""Finds by rule where a text names an entity, and where it points at one, as "that order" does.

Text, kinds and ids are all cut into the same tokens, so a match is always of whole ones.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from retinue.memory.entities import MAX_ID, distinct, split
from retinue.memory.keywords import STOP_WORDS
from retinue.util.text import SPACED_LETTER, UNSPACED, folded

T = TypeVar("T")

COMMON_KINDS = {
    "order": "订单 訂單",
    "ticket": "工单 工單",
    "invoice": "发票 發票",
    "customer": "客户 客戶 顾客 顧客",
    "product": "商品 产品 產品",
    "account": "账户 帐户 账号 帐号 賬戶 帳戶 帳號",
    "booking": "预订 預訂",
    "parcel": "包裹 快递 快遞",
    "contract": "合同 合約",
}
"""They are known in both languages, even to a user who has no entity of the kind."""
_IN_ENGLISH = {word: kind for kind, words in COMMON_KINDS.items() for word in words.split()}

_TOKEN = re.compile(
    rf"""[a-z0-9][a-z0-9._+-]{{0,63}}+@[a-z0-9-]++(?:\.[a-z0-9-]++)++     # an address
       | {SPACED_LETTER}++ (?: (?: [-_] | (?<=\d)[.:/](?=\d) | (?<=\d),(?=\d{{3}}(?!\d)) )
                               {SPACED_LETTER}++ )*+                     # 123.5 is not 123
       | \S | \n""",
    re.VERBOSE,
)
_JOINED = re.compile(r"([^\W\d]{1,64}?)[-_]?(\d.*|(?<=[-_])(?:id|no|nr|number)s?)")
"""As in order49, order-49 and order_id."""
_GAP_IN_CODE = re.compile(r"(?<=[a-z])[- ](?=\d)")
"""AB-77 is often typed as AB77."""
# Folding would make "12345，300" one number.
_BEFORE_FOLDING = str.maketrans({"，": ", ", "：": ": ", "\u2010": "-", "\u2011": "-", "№": "#"})
_UNSPACED = re.compile(f"[{UNSPACED}]")

# These are matched against a few tokens, each of which is followed by a space.
_LINK = re.compile(
    r"""(?:["'] )?(?P<label>(?:(?:number|num|id|no|nr|ref|reference)s? (?:\. )?"""
    r"""|(?:[编編单單] )?[号號] )(?:[码碼] )?"""
    r"""(?:is |was |are |['\u2019] s |(?:就 )?[是为為] )?)?"""
    r"""(?:[是为為] )?(?:[-\u2013\u2014:=/"'“「【(\[*`] """
    r"""|(?<=: )\n (?!\d+ [.)] )|(?P<hash># )){0,4}"""
)
_CURRENCY = r"[$€£¥] |(?:usd|eur|gbp|cny|rmb) "
_MONEY = re.compile(
    rf"(?:{_CURRENCY})(?!\d)|(?:% |(?:dollar|euro|pound|cent|buck)s? |yuan |yen |percent )"
    r"|元 (?![旦宵件])|[块塊] |[美欧歐日港] 元 |英 [镑鎊] |人 民 [币幣] "
)
_BEFORE_MONEY = re.compile(_CURRENCY)
_UNIT = re.compile(
    r"(?:(?:second|minute|hour|day|week|month|year|time|item|piece|unit|point|mile)s?|kg|km|more) "
    r"|[天周週月年个個件次张張份台折] |小 [时時] |分 [钟鐘] "
)
_QUANTITY = re.compile(
    r"[\d.,]+-?(?:st|nd|rd|th|x|k?g|ml|[ck]?m|eur|usd|gbp|euros?|days?)|\d+[.:/]\d\d?"
)
_DATE = re.compile(
    r"(?:(?:19|20)\d\d(?:[-/.]\d\d?){2}|(?:\d\d?[-/.]){2}(?:19|20)\d\d|(?:\d\d?/){2}\d\d"
    r"|(?:19|20)\d\d 年) "
)
_MEASURE = re.compile(rf"\d{{1,4}}(?:[a-z]{{1,3}} | (?:{_UNIT.pattern}|[人位号號日点點星箱] ))")
"""As in 7pm, "1000 units" and 11号. Only a known id is taken for one in spite of it."""
_OTHER_LABEL = re.compile(
    r"(?:^| )(?:zip|zipcode|postcode|postal|pin|verification|phone|mobile|tel"
    r"|[邮郵] [编編]|[验驗] [证證]|[电電] [话話]|手 [机機]) "
    r"(?:(?:code|number|no|is|[.:#号號码碼是为為]) ){0,3}$"
)
_AS_A_VERB = re.compile(r"(?:^| )(?:(?:want|like|need|wish|going|how) to|i|we|please|ll) $")
_POINTER = re.compile(
    r"(?:^| )(?P<words>(?:(?P<sure>that|this|those|these|both|the same)|the|my|our) (?:same )?"
    r"|(?:(?<![应應不因如合] )[那这這该該此同] (?:一 )?"
    r"(?P<measure>[个個张張笔筆份位件条條些两兩] ){0,2}"
    r"|(?:刚 才|剛 才|上 面) 的 |上 述 |(?P<mine>我 的 )))$"
)
_ANOTHER = re.compile(
    r"(?:^| )(?:other|another|new|different|second|\S*\d\S*|[另新] (?:[一外的个個] ){0,3}?)\s?$"
)
_NARROWED_BEFORE = re.compile(
    r"(?:^| )(?:not|['\u2019] t(?: mean)?|不 是|另 外|其 [他它]|上 次|[之以] 前|最 早"
    r"|[后後] [面来來]|[年月周週天日份]|(?:[周週]|星 期) \S|\d+ [号號]"
    r"|(?<![我才刚剛好] )的) (?:[下买買的] ){0,2}$"
)
"""In Chinese, whatever ends in 的 describes the noun after it."""
_MONTH_OR_DAY = (
    "jan(?:uary)?|feb(?:ruary)?|march|april|may|june|july|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?|[a-z]+day|\d\S*"
)
_NARROWED_AFTER = re.compile(
    r"(?:i|we|that|which|where|from|placed|made|bought|dated|containing|without|last|yesterday"
    r"|(?:before|after) (?:that|this|it|last)(?= (?:\W|one |$))|prior"
    r"|(?:for|with)(?! (?:me|us|you|now|good|free|it|immediate) )"
    rf"|(?:in|on) (?:the )?(?:{_MONTH_OR_DAY})) "
)
_CORRECTION = re.compile(
    r"(?:^| )(?:meant?|but|or|rather|actually|sorry|no|(?:, |[该該而] )是|或(?: 者)?)"
    r" (?:(?:,|it|is|was|s|['\u2019]|#) ){0,4}$"
)
_THE_OTHER = re.compile(r"(?:^| )(?:(?:other|another|different) one|另 (?:外 )?一 [个個单單]) ")
_PRONOUN = re.compile(r"(?:^| )(?:its?|(?<!其 )它) ")
_AND = frozenset({",", "and", "or", "&", "、", "和", "与", "與", "及", "或", "跟", "#"})
SHORTEST_LOOSE_ID = 3
_NEAR = 10
"""How many tokens around a word can change what it means."""


class Pointer(NamedTuple):
    """A phrase such as "that order"."""

    phrase: str
    kind: str
    is_plural: bool
    is_weak: bool
    """As "the order" is, which only repeats an order that the same text names."""
    is_narrowed: bool
    """As "the order from May" and "not that order" are, which need not be the last one."""


class Mentions(NamedTuple):
    named: list[str]
    shared_ids: dict[str, list[str]]
    """Each id that stands without a kind and fits several entities."""
    loose_ids: dict[str, list[str]]
    """Each number that may be an id or not, as in "I meant 456", and the entities that it fits."""
    pointers: list[Pointer]
    has_pronoun: bool
    unread_kinds: set[str]
    """Those of which it may mean one that no rule names, as "my other order" does."""

    @property
    def loose_entities(self) -> list[str]:
        return [each for fitting in self.loose_ids.values() for each in fitting]

    @property
    def entities(self) -> list[str]:
        return list(dict.fromkeys([*self.named, *(e for s in self.shared_ids.values() for e in s)]))


def kind_of(entity: str) -> str:
    """One name for a kind, whichever language it is written in."""
    kind = " ".join(re.split("[ _-]+", folded(split(entity)[0])))
    return _IN_ENGLISH.get(kind, kind)


class _Phrases(Generic[T]):
    """Looks up runs of tokens, in a time that does not depend on how many it holds."""

    def __init__(self) -> None:
        self._values: defaultdict[tuple[str, ...], list[T]] = defaultdict(list)
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)

    def add(self, tokens: Sequence[str], value: T) -> None:
        self._values[tuple(tokens)].append(value)
        self._lengths[tokens[0]].add(len(tokens))

    def at(self, tokens: Sequence[str], start: int) -> tuple[list[T], int]:
        """The values of the longest phrase that starts there, and its end."""
        lengths = self._lengths.get(tokens[start], ()) if start < len(tokens) else ()
        for end in sorted((start + n for n in lengths if start + n <= len(tokens)), reverse=True):
            if found := self._values.get(tuple(tokens[start:end])):
                return found, end
        return [], start


class Names:
    """The ways to name some entities."""

    def __init__(self, entities: Iterable[str]) -> None:
        self.entities = distinct(entities)
        self._known = frozenset(self.entities)
        self._spelling = {kind: kind for kind in COMMON_KINDS}
        self._spelling |= {kind_of(each): split(each)[0] for each in self.entities}
        words = {word: (kind, False) for word, kind in _IN_ENGLISH.items()}
        words |= {_plural(kind): (kind, True) for kind in self._spelling}
        words |= {kind: (kind, False) for kind in self._spelling}
        words |= {word.replace(" ", s): meant for word, meant in words.items() for s in "_-"}
        self._words = frozenset(words)
        self._kinds, self._ids = _Phrases[tuple[str, bool]](), _Phrases[str]()
        for word, meant in words.items():
            self._kinds.add(_TOKEN.findall(word), meant)
        ids = {entity: folded(split(entity)[1]) for entity in self.entities}
        taken = frozenset(ids.values())
        for entity, id in ids.items():
            self._ids.add(self._tokens(split(entity)[1]), entity)
            if (closed := _GAP_IN_CODE.sub("", id)) not in taken:
                self._ids.add(self._tokens(closed), entity)

    def find(self, text: str) -> Mentions:
        tokens, position = self._tokens(text), 0
        named: list[str] = []
        shared: dict[str, list[str]] = {}
        loose: dict[str, list[str]] = {}
        pointers: list[Pointer] = []
        unread: set[str] = set()
        while position < len(tokens):
            kinds, after = self._kinds.at(tokens, position)
            found, end = self._by_kind(tokens, position, after, kinds)
            if not found:
                found, end = self._by_id(tokens, position)
                if len(found) > 1:
                    shared[split(found[0])[1]], found = found, []
                elif kinds and end <= after:
                    pointers += _pointer(tokens, position, after, *kinds[0])
                    has_number = any(map(_has_digit, tokens[after : after + 2]))
                    if has_number or _ANOTHER.search(_behind(tokens, position)):
                        unread.add(kinds[0][0])
                elif not found and _may_be_id(tokens, position):
                    fitting = self._ids.at(tokens, position)[0]
                    if fitting or len(tokens[position]) >= SHORTEST_LOOSE_ID:
                        loose[tokens[position]] = fitting
                    if not fitting and _may_replace(named, tokens, position):
                        unread.add(kind_of(named[-1]))
            named += found
            position = max(end, position + 1)
        spaced = " ".join([*tokens, ""])
        if _THE_OTHER.search(spaced):
            unread.update(self._spelling)
        has_pronoun = bool(_PRONOUN.search(spaced))
        named = self._as_written([*dict.fromkeys(named)], text)
        return Mentions(named, shared, loose, [*dict.fromkeys(pointers)], has_pronoun, unread)

    def as_doubts(self, said: Mentions) -> Mentions:
        """Nothing in it counts as named, and no id comes out of it that was not known."""
        loose = {each: [each] for each in said.entities if each in self._known}
        unread = {kind_of(each) for each in said.entities if each not in self._known}
        return Mentions([], {}, said.loose_ids | loose, [], False, said.unread_kinds | unread)

    def _as_written(self, named: list[str], text: str) -> list[str]:
        """An unknown id gets its capitals back, since a model may pass it on to a tool."""
        unknown = {each for each in named if each not in self._known}
        if all(_is_number(split(each)[1]) for each in unknown):
            return named
        written = {token.lower(): token for token in _TOKEN.findall(text)}
        return [
            f"{kind}:{written.get(id, id)}" if each in unknown else each
            for each, (kind, id) in zip(named, map(split, named), strict=True)
        ]

    def _tokens(self, text: str) -> list[str]:
        plain = folded(text.translate(_BEFORE_FOLDING)).replace("\\n", "\n")  # a task may be JSON
        tokens: list[str] = []
        for token in _TOKEN.findall(plain):
            joined = None if token.isalpha() else _JOINED.fullmatch(token)
            tokens += joined.groups() if joined and joined[1] in self._words else [token]
        return tokens

    def _by_kind(
        self, tokens: list[str], start: int, after: int, kinds: list[tuple[str, bool]]
    ) -> tuple[list[str], int]:
        """As in "order 49", "orders 49 and 50", "订单号49" and "49号订单"."""
        if not kinds:
            if tokens[start + 1 : start + 2] not in (["号"], ["號"]):
                return [], start
            kinds, end = self._kinds.at(tokens, start + 2)
            is_date = tokens[start - 1 : start] == ["月"]
            if not kinds or is_date:
                return [], start
            return self._id_of(kinds[0][0], tokens, start, is_labelled=True)[0], end
        (kind, is_plural), link = kinds[0], _LINK.match(_ahead(tokens, after))
        assert link
        is_labelled = bool(link["label"] or link["hash"])
        position = after + link[0].count(" ")
        found, end = self._id_of(kind, tokens, position, is_labelled)
        is_count = found and not link[0] and _is_small(tokens[position])
        if is_count and _AS_A_VERB.search(_behind(tokens, start)):
            return [], start
        # After a singular, as in "order 49 and 2 cups", only the likes of an id go on with a list.
        may_be_plural = is_plural or bool(_UNSPACED.match(tokens[start]))
        while found:
            joints = len([*takewhile(_AND.__contains__, tokens[end : end + 3])])
            more, further = self._id_of(kind, tokens, end + joints, is_labelled=False)
            if not (joints and more):
                break
            is_alike = len(tokens[end + joints]) == len(tokens[position])
            is_known = more[0] in self._ids.at(tokens, end + joints)[0]
            is_alike |= is_plural and not _is_small(tokens[end + joints])
            if not (may_be_plural and (is_known or is_alike)) and not (is_known and is_alike):
                break
            found += more
            end = further
        return found, end

    def _id_of(
        self, kind: str, tokens: list[str], start: int, is_labelled: bool
    ) -> tuple[list[str], int]:
        """An id that is not known counts too, or "that order" would skip over it."""
        if start >= len(tokens):
            return [], start
        known, end = self._ids.at(tokens, start)
        found, first = [each for each in known if kind_of(each) == kind], tokens[start]
        if not found:
            if not _has_digit(first) or len(first) > MAX_ID or _QUANTITY.fullmatch(first):
                return [], start
            if known and not first.isdigit():  # as in "product ZX-9", which is known as a filter
                return [], start
            if not is_labelled and _is_date_or_count(tokens, start):
                return [], start
            found, end = [f"{self._spelling[kind]}:{first}"], start + 1
        if not is_labelled and _is_number(first):
            rest = _ahead(tokens, end)
            is_year = rest.startswith("年 ") and _DATE.match(f"{first} {rest}")
            if is_year or _MONEY.match(rest) or (_is_small(first) and _UNIT.match(rest)):
                return [], start
        return found, end

    def _by_id(self, tokens: list[str], start: int) -> tuple[list[str], int]:
        """An id with no kind must be unlikely to mean anything else."""
        found, end = self._ids.at(tokens, start)
        if not found:
            return [], start
        id, before = "".join(tokens[start:end]), "".join(tokens[start - 1 : start])
        if before == "#":
            is_clear = True
        elif _is_number(id):
            is_clear = sum(map(str.isdigit, id)) >= 5 and not _is_other_number(tokens, start, end)
        else:
            is_long = len(id) >= (2 if _UNSPACED.match(id) else 3)
            is_clear = is_long and id not in STOP_WORDS and not _QUANTITY.fullmatch(id)
        return (found, end) if is_clear else ([], start)


def _is_date_or_count(tokens: list[str], start: int) -> bool:
    """No list of units is whole, so any word after one or two digits is taken for one."""
    rest, word = _ahead(tokens, start), "".join(tokens[start + 1 : start + 2])
    is_short = tokens[start].isdigit() and len(tokens[start]) < SHORTEST_LOOSE_ID
    is_unit = word.isalpha() and word not in STOP_WORDS and word not in _AND
    return bool((is_short and is_unit) or _DATE.match(rest) or _MEASURE.match(rest))


def _may_be_id(tokens: list[str], start: int) -> bool:
    token = tokens[start]
    if not _has_digit(token) or _QUANTITY.fullmatch(token) or _DATE.match(_ahead(tokens, start)):
        return False
    return not _is_other_number(tokens, start, start + 1)


def _may_replace(named: list[str], tokens: list[str], start: int) -> bool:
    """Whether a number may stand for the last one named, as in "order 12345, I mean 77777"."""
    id = folded(split(named[-1])[1]) if named else None
    if id is None or id == tokens[start] or len(tokens[start]) < SHORTEST_LOOSE_ID:
        return False
    return len(id) == len(tokens[start]) or bool(_CORRECTION.search(_behind(tokens, start)))


def _is_other_number(tokens: list[str], start: int, end: int) -> bool:
    """Whether the words around it make it an amount, a postcode or the like."""
    before, rest = "".join(tokens[start - 1 : start]), _ahead(tokens, end)
    is_amount = _BEFORE_MONEY.match(f"{before} ") or _MONEY.match(rest) or _UNIT.match(rest)
    return bool(is_amount or _OTHER_LABEL.search(_behind(tokens, start)))


def _pointer(tokens: list[str], start: int, end: int, kind: str, is_plural: bool) -> list[Pointer]:
    behind, ahead = _behind(tokens, start), _ahead(tokens, end)
    found = _POINTER.search(behind)
    if not found or ahead.startswith(("of ", "in which ")):
        return []
    if is_plural and found["sure"] == "that":  # as in "I heard that orders ship free"
        return []
    words = [*found["words"].split(), *tokens[start:end]]
    if is_spaced := words[0].isascii():
        is_weak = not found["sure"]
    else:
        is_weak, is_plural = bool(found["mine"]), bool({"些", "两", "兩"}.intersection(words))
    is_narrowed = bool(_NARROWED_BEFORE.search(behind[: found.start("words")]))
    is_narrowed |= bool(_NARROWED_AFTER.match(ahead))
    phrase = (" " if is_spaced else "").join(words)
    return [Pointer(phrase, kind, is_plural, is_weak, is_narrowed)]


def _ahead(tokens: list[str], start: int) -> str:
    return "".join(f"{token} " for token in tokens[start : start + _NEAR])


def _behind(tokens: list[str], end: int) -> str:
    return "".join(f"{token} " for token in tokens[max(end - _NEAR, 0) : end])


def _plural(kind: str) -> str:
    if not kind.isascii():
        return kind
    if re.search("[^aeiou]y$", kind):
        return f"{kind[:-1]}ies"
    return kind + ("es" if kind.endswith(("s", "x", "ch", "sh")) else "s")


def _has_digit(token: str) -> bool:
    return any(map(str.isdigit, token))


def _is_number(token: str) -> bool:
    return not any(map(str.isalpha, token))


def _is_small(token: str) -> bool:
    return token.isdigit() and len(token) <= 3
