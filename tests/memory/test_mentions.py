"""Which entities a text names, and what "that order" means."""

import random

import pytest

from retinue import Knowledge, Memory
from retinue.memory.assembly import assemble
from retinue.memory.conversation import StoredConversation, StoredTurn
from retinue.memory.mentions import Names
from retinue.memory.references import entities_of
from retinue.memory.relations import new_relation

KNOWN = [
    *("order:2", "order:49", "order:123", "order:1234", "order:12345", "order:AB-77"),
    *("ticket:7", "ticket:49", "support_case:900", "product:kettle", "product:Blue Kettle"),
    *("customer:Will", "customer:ada@example.org", "customer:张三", "customer:张三丰", "仓库:3"),
]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Where is order 123?", "order:123"),
        ("ORDER #1234.", "order:1234"),
        ("order:123, order-49 and order1234", "order:123|order:49|order:1234"),
        ("My order number is 49.", "order:49"),
        ("order 49 $5 off", "order:49"),
        ("Order:\n49", "order:49"),
        ("我的订单是【49】", "order:49"),
        ("order no. 49", "order:49"),
        ("What happened to order 49?", "order:49"),
        ('{"order_id":"49","note":"late\\nticket 7"}', "order:49|ticket:7"),
        ("https://shop.example/orders/123", "order:123"),
        ("orders 49, 123 and 1234", "order:49|order:123|order:1234"),
        ("order 49 and 2 cups", "order:49"),
        ("orders 123 and 49 euros", "order:123"),
        ("Support case 900", "support_case:900"),
        ("Is 12345 late? And ab-77?", "order:12345|order:AB-77"),
        ("\uff2f\uff32\uff24\uff25\uff32\u3000\uff11\uff12\uff13", "order:123"),
        ("My blue kettle leaks", "product:Blue Kettle"),
        ("Write to Ada@Example.org.", "customer:ada@example.org"),
        ("customer Will", "customer:Will"),
        # They are named, though nothing is known of them.
        ("order 12", "order:12"),
        ("order 123456", "order:123456"),
        ("order 123-4", "order:123-4"),
        ("order Xy-9", "order:Xy-9"),
        ("invoice 12345", "invoice:12345"),
        ("我的订单123到了吗", "order:123"),
        ("订单号：1234，还没到", "order:1234"),
        ("訂單編號是49", "order:49"),
        ("请查49号订单和工单7", "order:49|ticket:7"),
        ("订单12345，300元", "order:12345"),
        ("订单123和1234", "order:123|order:1234"),
        ("订单12345元旦能到吗", "order:12345"),
        ("张三丰在仓库3", "customer:张三丰|仓库:3"),
        ("查一下AB-77吧", "order:AB-77"),
        ("Is ab77 late?", "order:AB-77"),
        ("The order number's 123", "order:123"),
        ("Order \u2014 123 \u2014 came", "order:123"),
        ("订单号码就是123", "order:123"),
        ("订单49号", "order:49"),
        ("orders 49, 5678 and 50", "order:49|order:5678|order:50"),
        ("order #2026-11-05", "order:2026-11-05"),
    ],
)
def test_a_text_names_exactly_these(text, named):
    assert Names(KNOWN).find(text).entities == named.split("|")


@pytest.mark.parametrize(
    "text",
    [
        "I paid 49 euros",
        "Is the order 49 euros?",
        "order: $49",
        "It cost €12345, or 12345 dollars, or 12,345 or 12345.50",
        "I want to order 2 cups",
        "I placed the order 2 days ago",
        "I placed an order. 49 were broken",
        "reorder 123 of them",
        "123 and 1234 and 123456 and X12345 and AB-777",
        "Will it come? The kettles did",
        "not.ada@example.org",
        "这个订单49元",
        "一共12345块",
        "订单2天了还没到",
        "5月2号订单还没到",
        "I placed an order 2026-11-05",
        "the invoice 11/05/2026",
        "我的订单2026年11月5日下的",
        "订单11号下的",
        "I put in the order 30 mins ago",
        "快递3公斤多少钱",
        "Is the minimum order 1000 units?",
        "我们有客户3000人",
        "Move my booking 7pm to 8pm",
        "My zip code is 12345",
        "验证码12345不对",
        "",
    ],
)
def test_a_text_names_nothing(text):
    assert Names(KNOWN).find(text).entities == []


RELATIONS = [
    new_relation(*each.split(), "shop", None)
    for each in (
        "customer:c1 bought order:123",
        "customer:c1 bought order:456",
        "order:123 has ticket:456",
    )
]


def chat(*turns, summary="", pins=()):
    exchanges = [each.partition("|") for each in turns]
    stored = [StoredTurn.of(str(n), a, b, 60) for n, (a, _, b) in enumerate(exchanges)]
    return StoredConversation(summary, stored, pins)


@pytest.mark.parametrize(
    ("turns", "task", "candidates", "is_settled"),
    [
        (["order 123", "Thanks"], "Cancel that order", "order:123", True),
        (["order 456", "order 123"], "Where is the order?", "order:123", True),
        (["What did I buy?|Order 456."], "Cancel this order", "order:456", True),
        (["order 123", "order 999"], "Cancel that order", "order:999", True),
        (["order 123", "ticket 456"], "Cancel that order", "order:123", True),
        *(
            (["订单123到了吗"], f"取消{each}订单", "order:123", True)
            for each in ("那个", "这个", "该")
        ),
        (["orders 123 and 456"], "Cancel those orders", "order:123 order:456", True),
        (["订单123和456"], "取消这两个订单", "order:123 order:456", True),
        (["orders 123 and 456"], "Cancel that order", "order:123 order:456", False),
        (["order 123|And order 456?"], "取消那个订单", "order:123 order:456", False),
        (["order 123"], "Is order 456 like that order?", "order:456 order:123", False),
        (["order 123"], "Is order 456 like those orders?", "order:456 order:123", False),
        (["order 123", "My last order was 49"], "Cancel that order", "order:123", False),
        (["order 123", "I have another order"], "Cancel that order", "order:123", False),
        (["订单123", "还有另一个订单"], "取消那个订单", "order:123", False),
        (["I have a new order", "order 123"], "Cancel that order", "order:123", True),
        (["Hello"], "Cancel that order", "order:123 order:456", False),
        (["Hello"], "Close the ticket", "ticket:456", False),
        ([], "What about #456?", "order:456 ticket:456", False),
        (["order 123"], "Cancel it", "order:123", False),
        (["order 123", "Sorry, I meant 456"], "Cancel that order", "order:123 order:456", False),
        (["订单123", "说错了，是456"], "取消那个订单", "order:123 order:456", False),
        (["order 123", "Sorry, I meant 9999"], "Cancel that order", "order:123", False),
        (["order 123"], "I meant 9999. Cancel that order", "order:123", False),
        (["order 123"], "Not that order", "order:123", False),
        (["order 123", "No, the other one"], "Cancel that order", "order:123", False),
        (["order 123"], "The order I placed in May is late", "order:123", False),
        (["order 123"], "Cancel the order for Ann", "order:123", False),
        (["order 123"], "Cancel the order with two kettles", "order:123", False),
        (["订单123"], "取消昨天那个订单", "order:123", False),
        (["order 123", "blah " * 20_000 + "order 456"], "Cancel that order", "order:123", False),
        (["order 123", "I made the order 2026-11-05"], "Cancel that order", "order:123", False),
        (["order 123|Call 5550100.", "It was 456 euros"], "Cancel that order", "order:123", True),
        (["order 123"], "Cancel that order for me", "order:123", True),
        *(
            ([each], "Cancel that order", "order:123", False)
            for each in (
                *("Order 123, sorry, I meant 77777", "Not order 123 but 77777"),
                *("不是订单123，是77777", "Order 123 or 999, I am not sure"),
            )
        ),
        *(
            (["订单123"], f"取消{each}那个订单", "order:123", False)
            for each in ("另外", "五月份的", "去年", "买面包机的", "周五", "11号", "之前")
        ),
        *((["订单123"], f"取消{each}那个订单", "order:123", True) for each in ("我的", "刚才的")),
        *(
            (["order 123"], f"Refund the order {each}", "order:123", False)
            for each in ("before that", "made in May", "on Monday", "with a kettle", "last week")
        ),
        (["order 123"], "Cancel that order before it ships", "order:123", True),
        (["order 123"], "Refund that order in full", "order:123", True),
        ([], "Cancel 123 please", "order:123", False),
        (["order 123", "Is that order late?", "Where is it?"], "取消它", "order:123", False),
    ],
)
def test_a_phrase_is_settled_only_if_it_has_one_meaning(turns, task, candidates, is_settled):
    (found,) = entities_of(task, RELATIONS, chat(*turns), []).references
    assert (" ".join(found.candidates), found.is_settled) == (candidates, is_settled)


@pytest.mark.parametrize(
    ("turns", "task"),
    [
        (["order 123"], "Where is the order 456?"),
        (["order 123"], "The order is late. I mean order 456, where is it?"),
        (["order 123"], "What is the order of the steps?"),
        (["order 123"], "I heard that orders ship free"),
        (["订单123"], "不同订单能合并吗"),
        (["订单123"], "其它颜色有吗"),
        (["order 123", "What are your hours?"], "Is it open now?"),
    ],
)
def test_these_do_not_point_back(turns, task):
    found = entities_of(task, RELATIONS, chat(*turns), [])
    assert found.references == []
    assert "order:123" not in found.entities


def test_a_code_without_its_dash_is_not_taken_from_an_entity_that_has_it():
    assert Names(["order:AB-77", "order:AB77"]).find("ab77").entities == ["order:AB77"]


def test_a_year_is_not_a_known_id():
    names = Names(["order:2026"])
    assert names.find("订单2026年11月下的").entities == []
    assert names.find("订单2026到了吗").entities == ["order:2026"]


def test_summarised_turns_and_given_history_count():
    def meant(conversation, *history):
        turns = [{"role": "user", "content": each} for each in history]
        return entities_of("That order", RELATIONS, conversation, turns).entities

    assert meant(chat("Hi", pins=["About order 123."])) == ["order:123"]
    assert meant(chat("Hi", summary="Order 456 is late.", pins=["order 123"])) == [
        "order:123",
        "order:456",
    ]
    assert meant(chat(), "order 123", "order 456", "Thanks") == ["order:456"]
    assert meant(chat("order 123"), "order 456") == ["order:123", "order:456"]


@pytest.mark.parametrize("seed", range(5))
def test_relations_fit_the_allowance_and_never_come_without_their_doubts(seed):
    dice = random.Random(seed)
    for _ in range(20):
        orders = [f"order:{n}{'订' * dice.randrange(150)}" for n in range(dice.randint(2, 40))]
        relations = [new_relation("customer:c1", "bought", each, "shop", None) for each in orders]
        about = entities_of("That order, or this order?", relations, chat(), [])
        others = {"conversation": True, "facts": True, "knowledge": Knowledge("any")}
        memory = Memory(relations=True, tokens=dice.randint(400, 900), **others)
        talk = chat(*["Hello " * 50] * 30, summary="Much. " * 900)
        text = assemble(memory, "", [], talk, [], about)
        assert len(text.encode()) <= memory.tokens * 4
        assert text.count("unclear, may mean") == 2
        assert text.count('"bought"') == len(orders) or "more did not fit" in text


def test_an_entity_with_many_relations_leaves_room_for_the_others():
    many = [new_relation("order:123", "holds", f"product:p{n}", "shop", None) for n in range(500)]
    about = entities_of("orders 123 and 456", [*many, *RELATIONS], chat(), [])
    text = assemble(Memory(relations=True, tokens=400), "", [], chat(), [], about)
    assert '"bought","order:456"' in text
    assert text.endswith("more did not fit.)")


def test_a_table_of_numbers_leaves_room_for_what_is_named():
    ids = [str(n) for n in range(1000, 1300)]
    many = [new_relation(f"order:{n}", "holds", "product:cup", "shop", None) for n in ids]
    about = entities_of(f"Ticket 456: {' '.join(ids)}", [*many, *RELATIONS], chat(), [])
    text = assemble(Memory(relations=True, tokens=400), "", [], chat(), [], about)
    assert '"has","ticket:456"' in text
    assert '"not listed":290' in text


def test_long_and_odd_text_is_read_to_its_end():
    for filler in ("a", "1", "a-", "a.", "1,", "a@", "order ", "order 1 euro ", "那个", "#"):
        assert Names(KNOWN).find(filler * 20_000 + "\nticket 7").named[-1] == "ticket:7"
