"""Relations: written by code, asked for by code and models, and shown for what a task names."""

import asyncio
import re
from datetime import datetime, timedelta
from itertools import combinations

import pytest

from retinue import (
    ConfigError,
    Context,
    FanOut,
    Knowledge,
    Memory,
    Relation,
    Role,
    Runtime,
    StoreError,
    role,
    tool,
)
from retinue.coordinator.runtime import driver_of
from retinue.memory import graph, relations
from retinue.memory.scope import Scope
from retinue.roles.execution import memory_access
from retinue.testing import ModelError, ScriptedModel, call_tool
from retinue.tools.controls import DryRun
from tests.cli.conftest import cli, teams, write  # noqa: F401
from tests.memory.helpers import POLICIES, REFUND, SHIPPING, assistant, clerk, last_prompt, stored

SHOP = [
    "customer:ada bought order:123",
    "customer:ada bought order:1234",
    "order:123 has ticket:7",
    "order:1234 holds product:kettle",
    "ticket:7 concerns product:kettle",
]


@role
async def keeper(calls, ctx):
    """Makes each call on `ctx.relations`, and returns the last one's result."""
    for method, arguments, options in calls:
        found = await getattr(ctx.relations, method)(*arguments, **options)
    return as_text(found)


def as_text(found):
    if isinstance(found, Relation):
        return f"{found.subject} {found.predicate} {found.object}"
    return found and [as_text(each) for each in found]


def adding(*lines, **options):
    return [["add", line.split(), {"source": "shop", **options}] for line in lines]


def fill(runtime, *lines, user="ada", **options):
    run = keeper.run(adding(*lines or SHOP, **options), user=user, runtime=runtime)
    assert run.status == "completed", run.reason


def ask(runtime, method, *arguments, user="ada", **options):
    return keeper.run([[method, list(arguments), options]], user=user, runtime=runtime).output


def test_neighbours_and_paths(store_location):
    with Runtime(None, store_location) as runtime:
        fill(runtime)
        assert ask(runtime, "neighbours", "ORDER:123") == [SHOP[2], SHOP[0]]
        assert ask(runtime, "neighbours", "order:123", depth=2) == [SHOP[n] for n in (2, 0, 4, 1)]
        assert ask(runtime, "neighbours", "order:12") == []
        assert ask(runtime, "neighbours", "order:123", user="bob") == []
        short, long = [SHOP[2], SHOP[0]], [SHOP[4], SHOP[3], SHOP[1]]
        assert ask(runtime, "paths", "ticket:7", "customer:ada") == [short, long]
        assert ask(runtime, "paths", "ticket:7", "customer:ada", depth=2) == [short]
        assert ask(runtime, "paths", "ticket:7", "customer:ada", limit=1) == [short]
        fill(runtime, "customer:ada returned order:123", "order:9 has ticket:9")
        assert len(ask(runtime, "paths", "customer:ada", "order:123", depth=1)) == 2
        assert ask(runtime, "paths", "customer:ada", "order:9") == []
        ask(runtime, "remove", "Order:123", "HAS", "ticket:7")
        assert ask(runtime, "paths", "ticket:7", "customer:ada", depth=3) == [long]


def test_a_dense_graph_gives_its_shortest_paths_without_listing_the_rest():
    pairs = combinations([f"n:{n}" for n in range(40)], 2)  # 60 million paths of up to 6 steps
    dense = [relations.new_relation(a, "knows", b, "test", None) for a, b in pairs]
    found = graph.paths(dense, "n:0", "n:1", graph.MAX_DEPTH, graph.MAX_PATHS)
    assert [len(path) for path in found] == [1] + [2] * 38 + [3] * 11


def test_adding_again_renews_and_what_has_expired_is_swept(runtime, monkeypatch):
    fill(runtime, SHOP[0], source="the old shop")
    fill(runtime, SHOP[0].upper(), lifetime=60)
    assert ask(runtime, "neighbours", "order:123") == [SHOP[0].upper()]
    assert "the old shop" not in stored(runtime, Scope("ada"))

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(seconds=61)

    monkeypatch.setattr(relations, "datetime", Later)
    assert ask(runtime, "neighbours", "order:123") == []
    runtime.prune(3600)
    assert stored(runtime, Scope("ada")) == ""


def test_the_limit_holds_for_writers_who_race_and_loses_nothing(store_location, monkeypatch):
    @role
    async def racing(task, ctx):
        adds = (ctx.relations.add("a:1", "has", f"b:{n}", source="test") for n in range(20))
        return [str(each) for each in await asyncio.gather(*adds, return_exceptions=True) if each]

    monkeypatch.setattr(relations, "MAX_RELATIONS", 8)
    with Runtime(None, store_location) as runtime:
        fill(runtime)
        run = racing.run("", user="ada", runtime=runtime)
        assert len(run.output) == 17
        assert "A user can have 8 relations" in run.warnings[0]
        fill(runtime)  # renewing takes no more room
        assert len(ask(runtime, "neighbours", "a:1")) == 3
        assert len(ask(runtime, "neighbours", "ticket:7", depth=6)) == 5


def test_forgetting_erases_one_users_relations(store_location):
    with Runtime(None, store_location) as runtime:
        fill(runtime)
        fill(runtime, user="bob")
        runtime.forget("ada")
        assert stored(runtime, Scope("ada")) == ""
        assert ask(runtime, "neighbours", "ticket:7", user="bob") == [SHOP[4], SHOP[2]]


def test_no_cache_gives_back_what_was_forgotten(any_runtime):
    @tool(cache=3600)
    async def related(ctx: Context) -> list[str]:
        """The relations of the ticket."""
        return as_text(await ctx.relations.neighbours("ticket:7"))

    @role(uses=[related])
    async def asking(task, ctx):
        return await ctx.call(related)

    def both():
        return [asking.run("", user=user, runtime=any_runtime).output for user in ("ada", "bob")]

    for user in ("ada", "bob"):
        fill(any_runtime, SHOP[2], user=user)
    assert both() == [[SHOP[2]], [SHOP[2]]]
    ask(any_runtime, "remove", *SHOP[2].split(), user="bob")  # only the cache has it now
    any_runtime.forget("ada")
    assert both() == [[], [SHOP[2]]]


def test_a_resume_reads_what_it_read_and_does_not_write_again(runtime):
    @role
    async def asking(task, ctx):
        await ctx.relations.add("order:123", "has", "ticket:8", source="the form")
        seen = await ctx.relations.paths("customer:ada", "ticket:8")
        await ctx.ask("Is that all?")
        return as_text(seen)

    fill(runtime, SHOP[0])
    run = asking.run("Hi", user="ada", runtime=runtime)
    ask(runtime, "remove", "order:123", "has", "ticket:8")
    resumed = asking.approve(run.id, answer="Yes", runtime=runtime)
    assert resumed.output == [[SHOP[0], "order:123 has ticket:8"]]
    assert ask(runtime, "neighbours", "ticket:8") == []


def test_a_dry_run_reads_and_writes_nothing(runtime):
    fill(runtime, SHOP[0])
    calls = [*adding(SHOP[2]), ["remove", SHOP[0].split(), {}], ["neighbours", ["order:123"], {}]]
    before, dry = stored(runtime, Scope("ada")), DryRun(blocks_effects=True)
    run = driver_of(runtime).start(keeper, calls, user="ada", dry_run=dry).wait()
    assert run.output == [SHOP[0]]
    assert stored(runtime, Scope("ada")) == before


def test_a_model_is_shown_that_order_and_asks_for_more(any_runtime):
    async def related(entity: str, ctx: Context) -> list[Relation]:
        """The relations of an entity."""
        return await ctx.relations.neighbours(entity)

    calls = [call_tool("related", entity=each) for each in ("ticket 7", "ticket:7")]
    model = ScriptedModel(["Noted.", *calls, "Done."])
    memory = Memory(conversation=True, relations=True)
    helper = Role("assistant", model=model, tools=[related], memory=memory)
    fill(any_runtime)
    for text in ("I am writing about order 123.", "那个订单有工单吗？"):
        run = helper.run(text, user="ada", conversation="c", runtime=any_runtime)
        assert (run.status, run.warnings) == ("completed", ())
    first, second = (prompt.turns[0].text for prompt in model.prompts[:2])
    assert '{"phrase":"那个订单","last named as":["order:123"]}' in second
    for text in (first, second):
        assert '["order:123","has","ticket:7","shop, 20' in text
        assert "1234" not in text
    assert "a kind, a colon and an id" in model.prompts[2].turns[-1].text
    assert "product:kettle" in model.prompts[3].turns[-1].text


class Desk:
    """A conversation in which "Refund" waits for approval, and "Break" fails."""

    def __init__(self, runtime):
        @tool(approval=True)
        def refund() -> str:
            """Refunds."""
            return "Done."

        def reply(prompt):
            task = prompt.turns[-1].text.rpartition("<task>")[2].strip()
            if task.startswith("Break"):
                return ModelError("No.", kind="rejected", maybe_billed=False)
            return call_tool("refund") if task.startswith("Refund") else "Noted."

        memory = Memory(conversation=True, relations=True)
        self.role = Role("desk", model=ScriptedModel(reply), tools=[refund], memory=memory)
        self.runtime = runtime
        fill(runtime)

    def say(self, text):
        return self.role.run(text, user="ada", conversation="c", runtime=self.runtime)

    @property
    def prompt(self):
        return "\n".join(turn.text for turn in self.role.model.prompts[-1].turns)

    def that_order(self):
        self.say("Cancel that order.")
        return re.search('{"phrase":"that order",(.*)}', self.prompt)[1]


BOTH = '"unclear, may mean":["order:123","order:1234"]'


@pytest.mark.parametrize(
    ("unfinished", "meant"),
    [
        ("Refund order 1234.", BOTH),
        ("Break order 1234.", BOTH),
        ("Refund order secret-99.", '"unclear, may mean":["order:123"]'),
        ("Refund order 123.", '"last named as":["order:123"]'),
        ("Refund that order.", '"last named as":["order:123"]'),
    ],
)
def test_a_turn_that_has_not_completed_casts_doubt(store_location, unfinished, meant):
    with Runtime(None, store_location) as runtime:
        desk = Desk(runtime)
        desk.say("Where is order 123?")
        assert desk.say(unfinished).status != "completed"
        assert desk.that_order() == meant
        assert unfinished not in desk.prompt and "secret" not in desk.prompt
        desk.say("I mean order 123.")
        assert desk.that_order() == '"last named as":["order:123"]'
        runtime.forget("ada")
        assert stored(runtime, Scope("ada")) == ""


def test_a_late_approval_does_not_make_its_order_the_last_one_named(runtime):
    desk = Desk(runtime)
    waiting = desk.say("Refund order 123.")
    desk.say("Meanwhile, where is order 1234?")
    assert desk.role.approve(waiting.id, runtime=runtime).status == "completed"
    assert desk.that_order() == BOTH


def test_asking_again_means_the_order_that_was_meant_then(runtime):
    desk = Desk(runtime)
    desk.say("Where is order 123?")
    old = desk.say("When does that order come?")
    desk.say("Where is order 1234?")
    for comment in "Be exact.", "Be brief.":
        old = desk.role.ask_again(old.id, comment, runtime=runtime)
        assert '"last named as":["order:123"]' in desk.prompt
    assert desk.that_order() == '"unclear, may mean":["order:1234","order:123"]'


def test_asking_again_doubts_which_of_two_like_turns_is_meant(runtime):
    desk = Desk(runtime)
    desk.say("Where is order 123?")
    old = desk.say("When does that order come?")
    desk.say("Where is order 1234?")
    desk.say("When does that order come?")
    desk.role.ask_again(old.id, "Be exact.", runtime=runtime)
    assert '"unclear, may mean":["order:123","order:1234"]' in desk.prompt


def test_asking_again_keeps_a_doubt(runtime):
    desk = Desk(runtime)
    desk.say("Where is order 123?")
    desk.say("Refund order 1234.")  # it waits
    old = desk.say("When does that order come?")
    desk.role.ask_again(old.id, "Be exact.", runtime=runtime)
    assert '"unclear, may mean":["order:123","order:1234"]' in desk.prompt


def test_asking_again_about_the_last_order_leaves_it_settled(runtime):
    desk = Desk(runtime)
    desk.say("Where is order 123?")
    desk.role.ask_again(desk.say("When does that order come?").id, "Be exact.", runtime=runtime)
    assert desk.that_order() == '"last named as":["order:123"]'


def test_the_conversation_keeps_the_comment_of_asking_again(runtime):
    desk = Desk(runtime)
    old = desk.say("Where is order 123?")
    desk.role.ask_again(old.id, "I meant order 1234. Never phone me.", runtime=runtime)
    assert desk.that_order() == BOTH
    assert '\n"Never phone me."\n' in desk.prompt  # as a pin


def test_the_prompt_shows_doubt_and_only_the_users_own_relations(runtime):
    helper = assistant(relations=True)
    fill(runtime)
    history = [{"role": "user", "content": "I have orders 123 and 1234."}]
    helper.run("Cancel that order.", history=history, user="ada", runtime=runtime)
    assert '"unclear, may mean":["order:123","order:1234"]' in str(helper.model.prompts[-1].turns)
    helper.run("Cancel order 123.", user="bob", runtime=runtime)
    assert '{"entity":"order:123","relations":"none are known"}' in last_prompt(helper)
    assert "ticket" not in last_prompt(helper)
    for text, user in (("I paid 123 euros.", "ada"), ("Cancel order 123.", None)):
        helper.run(text, user=user, runtime=runtime)
        assert last_prompt(helper) == text


def test_the_preview_has_room_for_relations(runtime, model):
    helper = Role("helper", model=model, memory=Memory(relations=True, tokens=400))
    fill(runtime, *(f"order:123 holds product:p{n}" for n in range(60)))
    alone, known = (helper.preview("order 123", user=u, runtime=runtime) for u in (None, "ada"))
    assert known.tokens.ceiling >= alone.tokens.ceiling + 400
    run = helper.run("order 123", user="ada", runtime=runtime)
    assert "more did not fit" in str(run.transcript())


NOTES = {
    "a": "Order 123 was delayed by a storm, and will arrive on Friday.",
    "b": "Order 1234 was delayed by a strike, and will arrive on Monday.",
    "c": "A delayed order earns a voucher of 123 euros.",
    "d": "订单１２３的收货地址已经更改。",
}


def test_each_item_of_a_fan_out_gets_its_own_relations_and_passages(runtime, model, provider):
    notes = Knowledge("notes", results=1)
    notes.add(POLICIES, runtime=runtime)
    fill(runtime)
    for memory, items, wanted in (
        (Memory(relations=True), ["order 123", "order 1234"], ["ticket:7", "product:kettle"]),
        (Memory(knowledge=notes), [REFUND, SHIPPING], ["thirty days", "by boat"]),
    ):
        provider.reset(keep_requests=True)
        team = FanOut(Role("helper", model=model, memory=memory), width=1)
        team.run(items, user="ada", runtime=runtime)
        assert [each for each in wanted if each in str(provider.bill().requests)] == wanted


def test_a_search_can_be_limited_to_entities(runtime):
    notes = Knowledge("notes", results=10)
    notes.add(NOTES, runtime=runtime)
    notes.add({"e": "Signed for by a neighbour."}, metadata={"order": 123}, runtime=runtime)
    notes.add({"f": "Packed twice."}, metadata={"order": "AB-7", "shop": "eu"}, runtime=runtime)
    notes.add({"g": "Order 123 is a gift."}, user="ada", runtime=runtime)

    def sources(*about, base=notes, **options):
        found = base.search("When will it arrive?", about=about, runtime=runtime, **options)
        return "".join(each.source for each in found)

    assert sources("order:123")[0] == "a"
    assert sorted(sources("order:123")) == [*"ade"]
    assert sorted(sources("Order:123", user="ada")) == [*"adeg"]
    assert sorted(sources("order:1234", "order:ab-7")) == [*"bf"]
    assert sources("order:1234", "order:ab-7", where={"shop": "eu"}) == "f"
    assert sources("order:12") == sources("order:(.*[1") == sources() == ""
    assert sources("order:123", base=Knowledge("notes", threshold=0.3)) == "a"
    with pytest.raises(ConfigError, match="about= is a list"):
        notes.search("When?", about="order:123", runtime=runtime)


@pytest.mark.parametrize(
    ("entity", "other", "passage"),
    [
        ("customer:Ann", "customer:Ann Lee", "Ann Lee's account is frozen."),
        ("customer:张三", "customer:张三丰", "张三丰的账户已被冻结。"),
        ("order:12345", "shipment:12345", "Shipment 12345 was lost."),
    ],
)
def test_a_passage_about_another_known_entity_is_not_taken(runtime, entity, other, passage):
    notes = Knowledge("notes")
    notes.add({"note": passage}, runtime=runtime)
    for each in (entity, other):
        keeper.run([["add", [each, "in", "shop:1"], {"source": "x"}]], user="ada", runtime=runtime)
    found = [notes.search("News?", about=[e], user="ada", runtime=runtime) for e in (entity, other)]
    assert [len(each) for each in found] == [0, 1]


@pytest.mark.parametrize("learn", [False, True])
def test_a_role_recalls_only_passages_about_what_its_task_names(any_runtime, learn):
    notes = Knowledge("notes", results=1)
    notes.add(NOTES | POLICIES, runtime=any_runtime)
    memory = Memory(conversation=True, relations=True, knowledge=notes, about_entities=True)
    helper = Role("assistant", model=ScriptedModel(lambda _: "Noted."), memory=memory, learn=learn)

    def passages(text):
        helper.run(text, user="ada", conversation="c", runtime=any_runtime)
        return re.findall('{"source":"(.*?)"', last_prompt(helper))

    best = [["a"], ["d"]] if learn else [["a"]]  # one that learns sometimes tries the next best
    assert passages("Was order 123 delayed by a strike?") in best
    assert passages("Was that order delayed by a strike?") in best
    assert passages("Was order 999 delayed by a strike?") == []
    assert learn or passages(REFUND) == ["refunds.md"]


def test_without_its_relations_a_role_says_so_and_does_not_search_everything(runtime, monkeypatch):
    async def fail(*_):
        raise StoreError("The disk is gone.")

    notes = Knowledge("notes")
    notes.add(NOTES, runtime=runtime)
    helper = assistant(relations=True, knowledge=notes, about_entities=True)
    monkeypatch.setattr(memory_access, "read_relations", fail)
    run = helper.run("Was order 123 delayed?", user="ada", runtime=runtime)
    assert last_prompt(helper) == "Was order 123 delayed?"
    assert sorted(each.split(":")[0] for each in run.warnings) == [
        "assistant went on without its knowledge",
        "assistant went on without its relations",
    ]


def test_the_command_line_shows_a_user_and_searches_about_an_entity(cli):  # noqa: F811
    with Runtime(None) as runtime:
        fill(runtime, *SHOP[:2], lifetime=60)
        clerk.run({"key": "city", "value": "Oslo"}, user="ada", runtime=runtime)
        Knowledge("notes").add(NOTES, runtime=runtime)
    lines = cli("memory", "show", "ada").out.splitlines()
    assert [line.split("  (")[0] for line in lines] == ['city = "Oslo"', *SHOP[:2]]
    assert "(shop, 20" in lines[1]
    assert cli("memory", "show", "ada", "--json").json["relations"][0]["object"] == "order:123"
    found = cli("memory", "search", "notes", "Late?", "--about", "order:1234", "--json").json
    assert [each["source"] for each in found] == ["b"]
    cli("memory", "forget", "ada")
    assert cli("memory", "show", "ada").code == 1


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        *((["neighbours", [e], {}], "An entity is") for e in (5, "123", "a:", ":1", "a: 1", "a:-")),
        (["neighbours", ["a:1\nb"], {}], "An entity is"),
        (["neighbours", ["a:" + "1" * 201], {}], "An entity is"),
        (["neighbours", ["a:1"], {"depth": 7}], "depth must be at most 6"),
        (["paths", ["a:1", "a:2"], {"depth": 0}], "depth must be a whole number"),
        (["paths", ["a:1", "a:2"], {"limit": 51}], "limit must be at most 50"),
        (["add", ["a:1", "", "a:2"], {"source": "x"}], "predicate"),
        (["add", ["a:1", "has", "a:2"], {"source": " "}], "source"),
        (["add", ["a:1", "has", "a:2"], {"source": "x", "lifetime": 0}], "lifetime"),
    ],
)
def test_a_bad_call_is_refused(runtime, call, problem):
    assert problem in keeper.run([call], user="ada", runtime=runtime).reason


def test_bad_settings_are_refused(runtime):
    assert "Start the run with user=" in keeper.run(adding(*SHOP), runtime=runtime).reason
    with pytest.raises(ConfigError, match="needs relations=True and knowledge="):
        Memory(relations=True, about_entities=True)
    with pytest.raises(ConfigError, match="has no prompt"):
        role(lambda task: task, name="plain", memory=Memory(relations=True))
