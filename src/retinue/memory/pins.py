"""Finds identifiers and hard constraints by rule, so that no model has to remember them."""

from __future__ import annotations

import re

from retinue.util.text import UNSPACED

AROUND = 70
"""Characters kept on each side of a match in a long sentence."""

_SENTENCE_END = re.compile(
    rf"""(?<=[.!?;])(?<!\b[Nn][or]\.)\s+ | [\n。]     # not in "order no. 7"
       | (?<=[！？；])(?![！？”’」』）]) | (?<=[！？][”’」』）]) | (?<=[!?;])(?=[{UNSPACED}])""",
    re.VERBOSE,
)
_NUMBER = r"[\d零〇一二两兩三四五六七八九十百千万萬半]"
# In both scripts: bans and musts, limits, amounts, dates, and codes that touch a character.
_CHINESE = rf"""
    不要(?!紧) | 不能 | 不可(?!思议|能) | 不得(?!不|了) | 不[许許准]
  | 不想要 | 不用?(?:放(?![心过過弃棄假])|加(?!班)) | 不吃 | 不含 | 禁止 | [严嚴]禁 | [请請切]勿
  | (?:^|(?<=[，,、：:\s请請万萬我你可也就但]))[别別](?![的人处墅名扭])
  | 必[须須] | [务務]必 | 一定要
  | 只[能要限吃用收接] | [仅僅]限 | [绝絕][不对對] | [从從]不 | 永[远遠] | 至[少多] | 最[多少迟遲晚]
  | 不(?:超[过過出]|[高低多少大小晚早][于於]) | [预預]算 | 截止 | [过過]敏 | 忌口 | [上下]限
  | (?:超[过過]|[高低多少大小晚早][于於])\s?{_NUMBER}
  | (?:\d|{_NUMBER}[十百千万萬])\s?(?:[元块塊折％]|[美欧歐日港]元|英[镑鎊]|人民[币幣])
  | {_NUMBER}(?:元|[块塊][钱錢])
  | \d\s?[千万萬] | [￥＄]\s?\d | \d[．：／－]\d | \w＠\w
  | {_NUMBER}\s?\w{{0,3}}(?:[以之][内內]|以[下上]) | \d\s?\w{{0,2}}[以之]前
  | {_NUMBER}\s?(?:[天日号號]|[点點][半钟鐘]?)[以之]?[内內前]
  | {_NUMBER}\s?月\s?{_NUMBER}{{1,3}}\s?[日号號]
  | (?:[周週]|星期|[礼禮]拜)[一二三四五六日天末][以之]?前
  | (?:[订訂工][单單]|[发發]票|[单單账賬帐帳编編尾型房][号號])[号號是为為：:\s]{{0,3}}[a-z]{{0,8}}\d
  | (?<=[{UNSPACED}])(?:[a-z]{{1,8}}-?\d{{2}}|(?-i:(?=[A-Z]{{0,15}}\d)[A-Z\d]{{5}}))
  | (?-i:\b(?=[A-Z]{{0,15}}\d)[A-Z\d]{{5,16}})(?=[{UNSPACED}])
"""
_OUTSIDE_WORD = re.compile("[ ，、]")
_WORTH_KEEPING = re.compile(
    r"""\d{3} | \d[.,:/-]\d | \b[a-z]{1,8}-?\d{2} | \#\d | \w@\w     # identifiers and dates
      | (?-i:\b(?=[A-Z]{0,15}\d)[A-Z\d]{5,16}\b) | \bn[or]\.\s?\d
      | [$€£¥]\s?\d | \d\s?(?:[$€£¥%]|(?:usd|eur|gbp|dollars?|euros?|pounds?)\b)
      | \b(?:under|below|over|above|within|before|after|by|until|than|up\sto|max(?:imum)?
          |min(?:imum)?|order|invoice|ticket|account|booking|case|id|number)\s\d
      | \b(?:must|never|always|only|cannot|can['\u2019]t|do\snot|don['\u2019]t|at\s(?:most|least)
          |no\s(?:more|less|later)\sthan|deadline|budget|allerg\w{0,4})\b
      | """
    + _CHINESE,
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
            gaps = list(_OUTSIDE_WORD.finditer(sentence, max(start - AROUND, 0), start))
            start = gaps[-1].end() if gaps else start if start > AROUND else 0
            end = match.end() + AROUND
            gap = _OUTSIDE_WORD.search(sentence, end, end + AROUND)
            end = gap.start() if gap else end + AROUND
            pins.append(sentence[start:end].strip())
    return tuple(dict.fromkeys(pins))
