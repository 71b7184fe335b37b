"""Search by keywords, with real Chroma and the default embedder, which cannot read Chinese."""

# ruff: noqa: RUF001

import json
import pickle
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

from retinue import Knowledge, Runtime
from retinue.memory import keywords
from retinue.memory.chroma import Chroma, KnowledgeView
from retinue.memory.knowledge import MINILM
from retinue.memory.local_embedder import local_embedder
from scripts.services import chroma_server
from tests.memory.helpers import POLICIES, REFUND, assistant, last_prompt

HELP = {
    "退款": "# 退款\n签收后七天内可以退款，退货的运费由商家承担。",
    "发票": "# 发票\n电子发票在付款后发送到邮箱，抬头可以修改一次。",
    "会员": "# 会员\n会员的有效期为一年，到期后不会自动续费。",
    "配送": "# 配送\n新疆和西藏的包裹需要十天，其他地区三天送达。",
    "宠物": "# 宠物\n猫和狗不能进入门店。",
    "返品": "返品は商品の到着から七日以内に受け付けます。",
    "доставка": "Доставка по Москве занимает два дня.",
}
PARTS = {
    code: f"The {code} filter fits every kettle, and lasts for a year."
    for code in ("ZX-9001", "ZX-90011", "ZX-9010", "AZX-9001", "ＱＰ－７７", "48213")
}
shop = Knowledge("shop")


def sources(query, runtime, knowledge=shop, **options):
    return [passage.source for passage in knowledge.search(query, runtime=runtime, **options)]


@pytest.fixture(scope="module")
def filled():
    with Runtime(None, ":memory:") as runtime:
        shop.add(HELP | PARTS | POLICIES, runtime=runtime)
        yield runtime


@pytest.mark.parametrize(
    ("query", "source"),
    [
        ("如何申请退款？", "退款"),
        ("发票抬头写错了怎么办", "发票"),
        ("有效期是多久？", "会员"),
        ("寄到西藏要几天？", "配送"),
        ("你好，我上周买了一台洗衣机，现在想退货，请问运费谁承担？", "退款"),
        ("猫", "宠物"),
        ("返品について", "返品"),
        ("ДОСТАВКА по Москве", "доставка"),
    ],
)
def test_text_that_the_embedder_cannot_read_is_found_by_its_words(query, source, filled):
    assert sources(query, filled) == [source]


@pytest.mark.parametrize(
    "query",
    [
        "明天北京的天气怎么样？",
        "怎样学习钢琴？",
        "可以吗？",
        "你好！",
        "（.*[",
        "Кто написал оперу?",
    ],
)
def test_an_off_topic_question_finds_nothing(query, filled):
    assert sources(query, filled) == []


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ("ZX-9001", "ZX-9001"),
        ("zx9001", "ZX-9001"),
        ("ZX 9001", "ZX-9001"),
        ("请问ＺＸ－９００１有货吗", "ZX-9001"),
        ("Which kettle does the ZX-9010 filter fit?", "ZX-9010"),
        ("My aunt in Leeds was told to ask you about qp77 before Friday.", "ＱＰ－７７"),
        ("订单里的48213是什么", "48213"),
    ],
)
def test_a_code_is_found_however_it_is_typed_and_ahead_of_its_like(query, code, filled):
    assert sources(query, filled)[0] == code


@pytest.mark.parametrize("query", ["ZX-9001", "Which kettle does the zx9001 filter fit?"])
def test_a_code_comes_before_its_variants(runtime, query):
    codes = ["ZX-9001", "ZX-9001-B", "ZX-9001-C", "ZX-9001_D", "ZX-9001.2", "EU-ZX-9001"]
    for code in codes:  # so the variants are newer too
        shop.add({code: f"The {code} filter fits the kettle."}, runtime=runtime)
    assert sources(query, runtime)[0] == "ZX-9001"


def test_a_name_is_found_in_a_passage_about_something_else(runtime):
    text = (
        "Parcels to Norway travel by boat and arrive within two weeks. Customs forms are filled in "
        "at the harbour by Okonkwo, and heavy freight goes by rail, which takes a month in winter."
    )
    shop.add({"boats": text}, runtime=runtime)
    (found,) = shop.search("Who is okonkwo?", runtime=runtime)
    assert found.similarity < shop.threshold
    assert sources("Who is Konkwo?", runtime) == []


def test_a_code_matches_only_whole(filled):
    assert sources("请问ZX-9001现在有货吗", filled) == ["ZX-9001"]
    assert sources("请问ZX-900现在有货吗", filled) == []


@pytest.mark.parametrize("figure", ["500ml", "30-day", "3.10", "10000", "2nd", "1998", "9-5"])
def test_a_quantity_is_no_code(figure):
    assert keywords.Keywords.of(f"Quick brown foxes need {figure}", by_meaning=True).terms == ()


@pytest.mark.parametrize(
    "filler",
    [
        "".join(chr(0x5000 + n) for n in range(650)),
        " ".join(f"k{n:02}" for n in range(400)),
        " ".join(f"я{chr(0x430 + n % 30)}{chr(0x430 + n // 30)}" for n in range(280)),
    ],
    ids=["pairs", "codes", "words"],
)
def test_the_longest_query_is_searched_whole(filler, filled):
    assert sources(f"{filler} ZX-9010", filled)[0] == "ZX-9010"


def test_a_threshold_that_was_given_holds_for_keywords_too(filled):
    query = "My aunt in Leeds was told to ask you about qp77 before Friday."
    (found,) = shop.search(query, runtime=filled)
    assert found.similarity < shop.threshold
    assert sources(query, filled, pickle.loads(pickle.dumps(replace(shop, results=2))))
    assert sources(query, filled, replace(shop, threshold=0.36)) == []
    assert sources("如何申请退款？", filled, replace(shop, threshold=0.99)) == []
    everything = replace(shop, threshold=0).search(query, runtime=filled)
    assert (len(everything), everything[0].source) == (shop.results, found.source)
    assert everything[0].similarity == pytest.approx(found.similarity, abs=1e-4)


def test_a_low_threshold_lets_no_noise_in_for_text_that_the_embedder_cannot_read(filled):
    lenient, off_topic = replace(shop, threshold=0.01), "谁写了红楼梦？"
    assert sources(off_topic, filled, replace(shop, threshold=0))
    assert sources(off_topic, filled, lenient) == []
    assert sources("如何申请退款？", filled, lenient) == sources("如何申请退款？", filled) != []


def test_a_role_is_shown_a_chinese_passage(filled):
    helper = assistant(knowledge=shop, timeout=60)
    helper.run("如何申请退款？", runtime=filled)
    assert "签收后七天内" in last_prompt(helper)
    assert "发票" not in last_prompt(helper)


@pytest.fixture(params=["folder", pytest.param("server", marks=pytest.mark.slow)])
def location(request, tmp_path):
    if request.param == "folder":
        yield tmp_path / "base"
    else:
        with chroma_server() as server:
            yield server.url


def test_owners_filters_deletion_and_forgetting_apply(runtime, location):
    base = replace(shop, location=location)
    base.add({"all": HELP["退款"]}, metadata={"shop": "north"}, runtime=runtime)
    for user in ("one/ada", "two/ada"):
        base.add({user: "退款的单号是RF-1207。"}, user=user, runtime=runtime)

    def found(query="退款", **options):
        return set(sources(query, runtime, base, **options))

    assert found() == found(user="bo") == {"all"}
    assert found(user="one/ada") == {"all", "one/ada"}
    assert found("查一下rf1207", user="two/ada") == {"two/ada"}
    assert found(user="one/ada", where={"shop": "north"}) == {"all"}
    assert found(where={"shop": "south"}) == set()
    base.add({"all": HELP["发票"]}, runtime=runtime)
    runtime.forget("one/ada")
    assert found(user="one/ada") == set()
    assert found(user="two/ada") == {"two/ada"}


def test_common_words_hide_no_passage_in_a_base_that_holds_only_text_and_vectors(tmp_path):
    """That is all that any release has stored."""
    texts = [
        f"{word}第{n}条" for word in ("会员", "积分") for n in range(keywords.MAX_FETCHED + 50)
    ]
    texts += ["会员可以领取积分", "会员的生日礼物"]
    chroma = Chroma(str(tmp_path))
    vectors = np.random.default_rng(0).standard_normal((len(texts), 384), np.float32)
    passages = {f"{n:04}": text for n, text in enumerate(texts)}
    chroma.put(KnowledgeView("shop", MINILM, None), "rules", passages, vectors, {})
    chroma.close()
    base = replace(shop, location=tmp_path)
    with Runtime(None, ":memory:") as runtime:
        assert base.search("会员积分", runtime=runtime)[0].text == texts[-2]
        assert base.search("会员生日", runtime=runtime)[0].text == texts[-1]


def test_an_embedder_that_cannot_read_the_text_draws_one_warning(runtime, caplog):
    shop.add(POLICIES | {"cafe": "Crème brûlée costs 5 €, or π in 北京."}, runtime=runtime)
    shop.search(REFUND, runtime=runtime)
    assert caplog.messages == []
    shop.add({"退款": HELP["退款"]}, runtime=runtime)
    (warning,) = caplog.messages
    assert f"The embedder {MINILM} cannot read Chinese" in warning
    shop.search("退款", runtime=runtime)
    assert caplog.messages == [warning]


def test_the_vocabulary_decides_which_scripts_are_read(tmp_path):
    def reads(tokenizer):
        embedder = copy(local_embedder(MINILM))
        vars(embedder).pop("_scripts", None)
        embedder._vocabulary = tmp_path / "tokenizer.json"
        embedder._vocabulary.write_text(json.dumps(tokenizer))
        return [embedder.unread_script(text) for text in ("退款", "Москва", "café")]

    unigram = {"model": {"vocab": [[chr(0x4E00 + n), -1.0] for n in range(2000)]}}
    assert reads(unigram) == [None, "Cyrillic", None]
    assert reads({"pre_tokenizer": {"type": "ByteLevel"}}) == [None, None, None]


def test_each_run_whose_query_the_embedder_cannot_read_says_so(runtime):
    shop.add(POLICIES | HELP, runtime=runtime)
    agent = assistant(knowledge=shop)
    for query in ("怎么退款？", "会员的有效期"):
        (warning,) = agent.run(query, runtime=runtime).warnings
        assert "cannot read Chinese" in warning
    assert agent.run(REFUND, runtime=runtime).warnings == ()
