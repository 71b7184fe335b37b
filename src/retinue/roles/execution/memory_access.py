"""A task's reach into memory. Whatever it reads is journaled first, so a resume sees the same."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from retinue.blackboard.values import Value
from retinue.journal import step_ids
from retinue.journal.records import LayerName, Recalled
from retinue.journal.topics import RECALLS, checkpoints, warning
from retinue.memory import graph
from retinue.memory.assembly import LABEL, assemble
from retinue.memory.conversation import ConversationLog, StoredConversation
from retinue.memory.entities import require_entity
from retinue.memory.facts import Fact, read_facts, sweep_facts, write_fact
from retinue.memory.knowledge import (
    MAX_ENTITIES,
    Add,
    KnowledgeRequest,
    Passage,
    Scalar,
    Search,
    Where,
    search_for,
)
from retinue.memory.references import TaskEntities, entities_of
from retinue.memory.relations import (
    Relation,
    key_of,
    new_relation,
    read_relations,
    remove_relation,
    write_relation,
)
from retinue.memory.settings import Memory
from retinue.protocol.errors import ConfigError, RetinueError, Stop, ToolError
from retinue.protocol.status import Cause
from retinue.roles.execution.learned import best_passages
from retinue.util.hashing import digest

if TYPE_CHECKING:
    from retinue.roles.execution.loaded_role import LoadedRole
    from retinue.roles.execution.task import Task

T = TypeVar("T")
StepFor = Callable[[str, bytes], str]

AT_ONCE = 8


async def recall(task: Task, memory: Memory, query: str) -> list[tuple[str, Value]]:
    """The entry for the prompt's context, if there is anything to recall."""
    store, scope = task.journal.store, task.config.scope
    wants_entities = (memory.relations and scope.user) or memory.about_entities

    async def layer(
        name: LayerName, is_wanted: object, read: Callable[[], Awaitable[T]]
    ) -> T | None:
        if not is_wanted:
            return None
        found = None
        try:
            found = await read()
        except ToolError as error:
            task.journal.note(warning(f"{task.name} went on without its {name}: {error}"))
        _count(task, f"{task.step}/{name}", name, found)
        return found

    async def conversation() -> StoredConversation:
        is_wanted = (memory.conversation or wants_entities) and scope.conversation
        log = ConversationLog.of(store, scope)
        found = await layer("conversation", is_wanted, lambda: _within(task, log.read()))
        return found or StoredConversation()

    async def entities(earlier: Awaitable[StoredConversation]) -> TaskEntities:
        known = await _within(task, read_relations(store, scope.space)) if scope.user else []
        history = [] if task.history is None else task.history.data
        said = (await earlier).as_seen_by(task.config.nonce, history)
        return await asyncio.to_thread(entities_of, query, known, said, history)

    async def passages(named: Awaitable[TaskEntities | None]) -> Any:
        if not memory.about_entities:
            return await _consult(task, Search.of(query))
        if (found := await named) is None:
            raise ToolError("it could not tell which entities the task names.", code="memory")
        if len(found.entities) > MAX_ENTITIES:
            text = f"{task.name} searched only for the first {MAX_ENTITIES} entities of its task."
            task.journal.note(warning(text))
        return await _consult(task, search_for(query, None, found.entities[:MAX_ENTITIES] or None))

    async def read() -> str:
        earlier = asyncio.create_task(conversation())
        named = asyncio.create_task(layer("relations", wants_entities, lambda: entities(earlier)))
        facts, transcript, about, found = await asyncio.gather(
            layer(
                "facts",
                memory.facts and scope.user,
                lambda: _within(task, read_facts(store, scope.space)),
            ),
            earlier,
            named,
            layer("knowledge", memory.knowledge, lambda: passages(named)),
        )
        shown = transcript if memory.conversation else StoredConversation()
        return assemble(
            memory, query, facts or (), shown, found or (), about if scope.user else None
        )

    step = step_ids.within(task.step, LABEL)
    recalled = Value(await task.once(step, str, read))
    task.requests.source(recalled, checkpoints(str).id(step))
    return [(LABEL, recalled)] if recalled.text else []


class _Layer:
    def __init__(self, task: Task, step_for: StepFor) -> None:
        self._task = task
        self._step_for = step_for

    @property
    def _may_write(self) -> bool:
        dry_run = self._task.config.dry_run
        return not (dry_run and dry_run.blocks_effects)

    async def _do(
        self, action: str, arguments: object, kind: type[T], work: Callable[[], Awaitable[T]]
    ) -> T:
        task = self._task
        step = self._step_for(action, to_json(arguments))
        try:
            return await task.once(step, kind, work)
        except ToolError as error:  # the run says so, even if the role's code hides it
            text = f"{task.name} could not {action}: {error}"
            await task.journal.commit(warning(text))
            raise ToolError(text, code=error.code) from None


class _UserLayer(_Layer):
    def __init__(self, task: Task, step_for: StepFor) -> None:
        super().__init__(task, step_for)
        self._store, self._scope = task.journal.store, task.config.scope
        if self._scope.user is None:
            raise ConfigError(f"{type(self).__name__} belong to a user. Start the run with user=.")


class Facts(_UserLayer):
    """The profile of the run's user. Only code can write to it."""

    async def all(self) -> dict[str, Fact]:
        """Each of the user's facts, by key."""
        facts = await self._do(
            "read facts",
            None,
            list[Fact],
            lambda: _within(self._task, read_facts(self._store, self._scope.space)),
        )
        return {fact.key: fact for fact in facts}

    async def get(self, key: str, default: Any = None) -> Any:
        """The value of a fact, or `default` if there is none or it has expired."""
        fact = (await self.all()).get(key)
        return fact.value if fact else default

    async def set(
        self, key: str, value: Any, *, source: str, lifetime: float | None = None
    ) -> None:
        """Replaces the key's fact. `source` says what confirmed it."""
        fact = Fact.of(key, value, source, lifetime)
        if not self._may_write:
            return
        await self._do(
            f"write the fact {key}",
            fact.value,
            type(None),
            lambda: _within(self._task, write_fact(self._store, self._scope, fact)),
        )

    async def delete(self, key: str) -> None:
        """Removes the key's fact."""
        if not self._may_write:
            return
        await self._do(
            f"delete the fact {key}",
            None,
            type(None),
            lambda: _within(self._task, sweep_facts(self._store, self._scope.space, also=key)),
        )


class Relations(_UserLayer):
    """How the entities of the run's user are connected. Only code can write to it.

    An entity is a kind and an id, such as "order:12345". The case of its letters does not matter.
    """

    async def add(
        self,
        subject: str,
        predicate: str,
        object: str,
        *,
        source: str,
        lifetime: float | None = None,
    ) -> None:
        """Stores a relation, or renews it. `source` says what confirmed it."""
        relation = new_relation(subject, predicate, object, source, lifetime)
        if not self._may_write:
            return
        await self._do(
            "add a relation",
            (subject, predicate, object),
            type(None),
            lambda: _within(self._task, write_relation(self._store, self._scope, relation)),
        )

    async def remove(self, subject: str, predicate: str, object: str) -> None:
        """Removes a relation, if it is there."""
        key = key_of(subject, predicate, object)
        if not self._may_write:
            return
        await self._do(
            "remove a relation",
            key,
            type(None),
            lambda: _within(self._task, remove_relation(self._store, self._scope.space, key)),
        )

    async def neighbours(self, entity: str, *, depth: int = 1) -> list[Relation]:
        """Every relation within `depth` steps of the entity, in either direction, nearest first."""
        require_entity(entity)
        graph.require_up_to("depth", depth, graph.MAX_DEPTH)
        return await self._ask("find neighbours", list[Relation], graph.neighbours, entity, depth)

    async def paths(
        self, start: str, end: str, *, depth: int = 4, limit: int = 10
    ) -> list[list[Relation]]:
        """The `limit` shortest chains of up to `depth` relations from one entity to another."""
        graph.require_up_to("depth", depth, graph.MAX_DEPTH)
        graph.require_up_to("limit", limit, graph.MAX_PATHS)
        arguments = require_entity(start), require_entity(end), depth, limit
        return await self._ask("find paths", list[list[Relation]], graph.paths, *arguments)

    async def _ask(self, action: str, kind: type[T], find: Callable[..., T], *arguments: Any) -> T:
        async def work() -> T:
            known = await _within(self._task, read_relations(self._store, self._scope.space))
            return await asyncio.to_thread(find, known, *arguments)

        return await self._do(action, arguments, kind, work)


class RoleKnowledge(_Layer):
    """The role's knowledge base, as the run's user sees it."""

    def __init__(self, task: Task, step_for: StepFor) -> None:
        super().__init__(task, step_for)
        if not (task.role.memory and task.role.memory.knowledge):
            raise ConfigError(f"{task.name} has no knowledge. Give it memory=Memory(knowledge=).")

    async def search(
        self, query: str, *, where: Where | None = None, about: Sequence[str] | None = None
    ) -> list[Passage]:
        """The relevant passages, best first.

        `where` gives metadata that each must have, and `about` entities that it must be about.
        """
        search = search_for(query, where, about)
        found = await self._ask("search its knowledge", search, list[Passage])
        _count(self._task, f"{self._task.step}/{digest(search)}", "knowledge", found)
        return found

    async def add(
        self, documents: Mapping[str, str], *, metadata: Mapping[str, Scalar] | None = None
    ) -> int:
        """Stores texts by source, and counts the new passages.

        In a run that has a user, only that user can find them.
        """
        request = Add.of(documents, metadata)
        return await self._ask("add to its knowledge", request, int) if self._may_write else 0

    async def _ask(self, action: str, request: KnowledgeRequest, kind: type[T]) -> T:
        return await self._do(action, request, kind, lambda: _consult(self._task, request))


class _Line:
    """A role's requests to its knowledge. Waiting behind a fan-out's others is no outage."""

    def __init__(self) -> None:
        self.places = asyncio.Semaphore(AT_ONCE)
        self.timeouts = 0


_LINES: WeakKeyDictionary[LoadedRole, _Line] = WeakKeyDictionary()


async def _consult(task: Task, request: KnowledgeRequest) -> Any:
    line = _LINES.setdefault(task.loaded, _Line())
    before = line.timeouts
    with task.waiting():
        await line.places.acquire()
    try:
        # One that was ahead of it timed out, so it does not wait as long again.
        if line.timeouts > before:
            raise _timeout(task)
        try:
            found = await _within(task, task.services.consult(task, request))
        except ToolError as error:
            line.timeouts += error.code == "timeout"
            raise
    finally:
        line.places.release()
    is_ranked = task.role.learn and not isinstance(request, Add)
    return await best_passages(task, found) if is_ranked else found


def _count(task: Task, id: str, layer: LayerName, found: object) -> None:
    task.journal.note(RECALLS.record(id, Recalled(task.name, task.step, layer, bool(found))))


def _seconds_allowed(task: Task) -> float:
    return float((task.role.memory or Memory).timeout)


def _timeout(task: Task) -> ToolError:
    return ToolError(f"no answer came within {_seconds_allowed(task):g} s.", code="timeout")


async def _within(task: Task, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_seconds_allowed(task)):
            return await work
    except TimeoutError:
        raise _timeout(task) from None
    except RetinueError as error:
        if isinstance(error, Stop) and error.cause not in (Cause.PROVIDER, Cause.ERROR):
            raise  # the budget, or the end of the run
        raise ToolError(str(error), code="memory") from None
