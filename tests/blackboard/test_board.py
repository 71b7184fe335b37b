"""Versions, access rules, concurrent writers and the audit trail."""

import asyncio
import os

import pytest

from retinue import BoardError, ContextRef, FanOut, Pipeline, Placement, Role, Runtime, role
from retinue.blackboard.access import BoardAccess
from retinue.blackboard.board import Board
from retinue.blackboard.values import Codec
from retinue.store import open_store
from retinue.store.journal import Journal


@pytest.fixture
async def access(store_location):
    """Makes a role's view of one run, each with a connection and a Board of its own."""
    stores = []

    async def make(name="me", reads=(), step=None, replaying=False):
        stores.append(await open_store(store_location))
        board = Board(Journal(stores[-1], "r"), Codec())
        return BoardAccess(board, name, reads, step or str(len(stores)), replaying=replaying)

    yield make
    for store in stores:
        await store.aclose()


async def test_a_reference_names_one_version_for_ever(access):
    me = await access()
    first, second = await me.write("k", "old"), await me.write("k", ("new",) * 1000)
    other = await access()
    assert (first.version, second.version) == (1, 2)
    assert await other.read(first) == "old"
    assert await other.read("k") == await other.read("me/k") == ("new",) * 1000
    assert await other.read(second.part(999)) == "new"
    assert await other.refs() == {"k": second}


async def test_what_is_missing(access):
    me = await access()
    ref = await me.write("k", [1])
    assert await me.read("nothing", None) is None
    for address in ("nothing", ContextRef(namespace="me", key="k", version=2)):
        with pytest.raises(BoardError, match="has no entry"):
            await me.read(address)
    for part in (ref.part(1), ref.part(-1), ref.part(0, 0)):
        with pytest.raises(BoardError, match="has no part"):
            await me.read(part)


async def test_a_role_reads_only_its_own_its_reads_and_what_it_was_sent(access):
    ref = await (await access("owner")).write("k", [["sent"], "not sent"])
    assert await (await access("friend", reads=["owner"])).read("owner/k") == [["sent"], "not sent"]
    me = await access()
    me._grant(ref.part(0))
    assert await me.read(ref.part(0, 0)) == "sent"
    for address in (ref, ref.part(1), "owner/k", "owner/missing"):
        with pytest.raises(BoardError, match="may not read the namespace 'owner'"):
            await me.read(address, "a default does not hide it")
    with pytest.raises(BoardError, match="may not read"):
        await me.refs("owner")


async def test_bad_keys_are_refused_and_harm_no_later_write(access):
    me = await access(reads=["other"])
    with pytest.raises(BoardError, match="only its own namespace"):
        await me.write("other/k", 1)
    for key in ("", "#0", "~0", "k@2", "a\nb", "k" * 129, "\ud800", 7):
        with pytest.raises(BoardError, match="A key is"):
            await me.write(key, 1)
    for address in ("\ud800", 7):
        with pytest.raises(BoardError, match="An address is"):
            await me.read(address, None)
    assert await me.read(await me.write("naïve key", 1)) == 1


async def test_concurrent_appends_and_writes_are_all_kept(access):
    writers = [await access(), await access()]
    await asyncio.gather(*(writers[n % 2].append("list", n) for n in range(30)))
    refs = await asyncio.gather(*(writers[n % 2].write("k", n) for n in range(30)))
    reader = await access()
    assert sorted(await reader.read("list")) == list(range(30))
    assert sorted(ref.version for ref in refs) == list(range(1, 31))
    assert [await reader.read(ref) for ref in refs] == list(range(30))


async def test_of_two_writers_that_expect_one_version_one_is_told(access):
    writers = [await access(), await access()]
    writes = (each.write("k", "same", expect=0) for each in writers)
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    (conflict,) = [each for each in outcomes if isinstance(each, BoardError)]
    assert "is at version 1, not 0" in str(conflict)


async def test_a_version_of_a_list_is_the_list_so_far(access):
    me = await access()
    first, _ = await me.append("k", (1,)), await me.append("k", "x" * 5000)
    assert (await me.read(first), await me.read("k")) == ([(1,)], [(1,), "x" * 5000])
    await me.write("k", [])
    with pytest.raises(BoardError, match="written whole"):
        await me.append("k", 3)


async def test_a_replay_reads_what_it_read_and_writes_nothing_twice(access):
    async def work(board):
        return await board.read("k", "unset"), await board.append("k", "item")

    before = await work(await access(step="a"))
    await (await access()).append("k", "later")
    replay = await access(step="a", replaying=True)
    assert await work(replay) == before
    assert await replay.read("k") == ["item", "later"]


def test_every_read_and_write_is_in_the_audit_trail(store_location):
    @role(reads=["policy"])
    async def clerk(task, ctx):
        await ctx.board.write("note", await ctx.board.read("policy"))
        await ctx.board.write("note", "final")
        return task

    @role(reads=["clerk"])
    async def auditor(task, ctx):
        await ctx.board.read("clerk/note")
        return await ctx.board.read("policy/value")

    with Runtime(ray=None, store=store_location) as runtime:
        run = Pipeline(clerk, auditor).run("go", shared={"policy": "be brief"}, runtime=runtime)
    assert "auditor may not read the namespace 'policy'" in run.reason
    assert [(read.role, *map(str, read.refs)) for read in run.board.reads] == [
        ("clerk", "task/value@1"),
        ("clerk", "policy/value@1"),
        ("auditor", "clerk/#0.0@1"),
        ("auditor", "clerk/note@2"),
    ]
    written = [entry.ref for entry in run.board.writes if entry.namespace == "clerk"]
    assert [run.board[ref] for ref in written] == ["be brief", "final", "go"]
    assert (run.board["clerk/note"], run.board["policy"]) == ("final", "be brief")


def test_a_model_sees_only_the_namespaces_that_it_reads(provider, model, runtime):
    provider.reset(keep_requests=True)
    shared = {"open": "for the reader", "closed": "for nobody"}
    Role("reader", model=model, reads=["open"]).run("go", shared=shared, runtime=runtime)
    (request,) = provider.bill().requests
    assert "for the reader" in str(request) and "for nobody" not in str(request)


@pytest.mark.slow
def test_two_ray_replicas_append_to_one_key(local_ray, store_location):
    @role(placement=Placement(replicas=2))
    async def scribe(number, ctx):
        await ctx.board.append("seen", number)
        return os.getpid()

    with Runtime(store=store_location) as runtime:
        run = FanOut(scribe).run(list(range(40)), runtime=runtime)
    assert len(set(run.output)) == 2
    assert sorted(run.board["scribe/seen"]) == list(range(40))
