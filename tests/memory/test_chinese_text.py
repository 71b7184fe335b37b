"""Passages, pins and the choice of tools, for text without spaces."""

import random

import pytest

from retinue import Memory
from retinue.memory import chunks
from retinue.memory.assembly import assemble
from retinue.memory.conversation import StoredConversation, StoredTurn
from retinue.memory.pins import pins_in
from retinue.protocol.chat import ToolSpec
from retinue.tools.relevance import most_relevant


@pytest.mark.parametrize("mark", ["。", "！", "？", "；", "，", "、", "。”", "?", "……"])
def test_a_passage_ends_at_punctuation_and_fits_the_embedder(mark):
    text = "".join(f"第{n}条规定适用于所有门店{mark}" for n in range(120))
    passages = chunks.split(text)
    assert "".join(passages) == text
    assert all(each.endswith(mark) and len(each) < 300 for each in passages)


def test_the_end_of_a_sentence_is_preferred_to_a_comma():
    text = "".join(f"第{n}步先洗净，再切块，然后下锅，最后装盘！" for n in range(60))
    assert {each[-1] for each in chunks.split(text)} == {"！"}


@pytest.mark.parametrize("seed", range(3))
def test_mixed_text_loses_nothing(seed):
    dice = random.Random(seed)
    pieces = ["。", "，", "”", " ", "\n", "word. ", "字" * 300, "x" * 300]
    text = "".join(f"{n}{dice.choice(pieces)}" for n in range(300))
    passages = chunks.split(text)
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(map(len, passages)) <= chunks.CHUNK_CHARACTERS


@pytest.mark.parametrize(
    "pin",
    [
        "不要放香菜！",
        "价格不超过500元；",
        "价格不超过五百元！",
        "我能出５０块！",
        "两百元以内的有吗？",
        "我对花生过敏！",
        "千万别打电话！",
        "必须开发票！",
        "请在周五前送到！",
        "下午三点前送到！",
        "我不想要红色的！",
        "不用放葱！",
        "不放香菜！",
        "不加糖！",
        "三月五日送到！",
        "订单号是42！",
        "型号ZX9KQ有货吗？",
        "預算有限，請勿推薦新款！",
        "他说：“不要辣！”",
    ],
)
def test_a_constraint_is_pinned_with_its_own_sentence(pin):
    assert pins_in(f"早上好！今天天气真好。{pin}谢谢你？再见") == (pin,)


@pytest.mark.parametrize("text", ["你好，特别感谢！", "不要紧，别人也这样。", "我们一块去吧？"])
def test_small_talk_is_not_pinned(text):
    assert pins_in(text) == ()


def test_a_pin_from_a_long_sentence_holds_whole_clauses():
    filler = "我们随便聊聊天气，" * 30
    (pin,) = pins_in(f"{filler}不要放香菜，{filler}")
    assert set(pin.split("，")) == {"我们随便聊聊天气", "不要放香菜"}


def test_the_pin_whose_number_the_task_names_is_shown():
    said = "".join(f"订单{70000 + n}还没有送到。" for n in range(200))
    conversation = StoredConversation("", [StoredTurn.of("1", said, "好", 60)])
    text = assemble(
        Memory(conversation=True, tokens=400), "请查７０１００的进度", [], conversation, []
    )
    assert '"订单70100还没有送到"' in text


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("上海，明天？", "city"),
        ("海上，明天？", "sea"),
        ("请问我的退款呢？", "refund"),
        ("查ＳＫＵ", "stock"),
    ],
)
def test_tools_are_chosen_by_chinese_words(task, name):
    descriptions = {
        "chat": "请问你呢？我的呢？",
        "sea": "海上的天气。",
        "city": "上海的天气。",
        "refund": "办理退款。",
        "stock": "按SKU给出库存。",
    }
    specs = [ToolSpec(each, text, {}) for each, text in descriptions.items()]
    assert [spec.name for spec in most_relevant(specs, task, 1)] == [name]
