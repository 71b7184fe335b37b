"""Erasing one user, and deleting what has expired."""

from __future__ import annotations

from retinue.coordinator import runs
from retinue.coordinator.memory.knowledge_service import USER_COLLECTIONS, KnowledgeService
from retinue.cost.reservations.guard import forfeit
from retinue.journal.topics import INDEX
from retinue.learning import signatures
from retinue.learning.evidence import Evidence, list_tenants
from retinue.memory.conversation import CONVERSATION, ConversationLog
from retinue.memory.facts import sweep_facts
from retinue.memory.relations import sweep_relations
from retinue.memory.scope import USERS, Scope
from retinue.roles.planning.cache import sweep_plans
from retinue.store.base import Store


async def forget_user(store: Store, knowledge: KnowledgeService, user: str) -> list[str]:
    """The user's space goes last, since it says where else to look. So a failure can be retried."""
    space, deleted = Scope(user).space, []
    requests = await runs.unbegun_requests(store)
    ids = [id for id, request in requests.items() if request.is_from(user)]
    ids += [listed.id for listed in await INDEX.all(store, INDEX.name) if listed.space == space]
    for run_id in ids:
        deleted += await runs.delete_run(store, run_id, stop=True)
    await forfeit(store, [hold for hold in await store.holds() if hold.space == space])
    for base in await USER_COLLECTIONS.all(store, space):
        await knowledge.forget(base, user)
    await store.drop(space)
    await store.remove(USERS, USERS, [space])
    return deleted


async def sweep_expired(store: Store) -> None:
    for tenant in await list_tenants(store):
        await signatures.sweep(Evidence(store, tenant))
    for space in (await store.scan(USERS, USERS)).bodies:
        await sweep_facts(store, space)
        await sweep_relations(store, space)
        await sweep_plans(store, space)
        for topic in await store.topics(space):
            if topic.startswith(CONVERSATION):
                await ConversationLog(store, space, topic).sweep()
