"""The little that deleting needs to know of a server's requests. `service` writes the records."""

from __future__ import annotations

from dataclasses import dataclass

from retinue.protocol.errors import StoreError
from retinue.store.base import Store
from retinue.store.journal import Journal, Topic
from retinue.util.hashing import digest

EVENTS = "request"
QUEUE = "queue"


def intake_id(run_id: str) -> str:
    return f"{run_id}.intake"


def shadow_id(run_id: str) -> str:
    return f"{run_id}.shadow"


def owner_id(run_id: str) -> str | None:
    """The request whose intake or shadow has this id, if the id has that form."""
    owner = run_id.rpartition(".")[0]
    return owner if run_id in (intake_id(owner), shadow_id(owner)) else None


def service_space(service: str) -> str:
    return f"service/{service}"


def listing(tenant: str, user: str | None) -> str:
    """The topic that lists a tenant's requests, or those of one of its users."""
    return f"runs/{digest(tenant, user)}"


def turns(tenant: str, user: str | None, conversation: str) -> str:
    """The topic that lists a conversation's requests, if its intake confirms drift."""
    return f"turns/{digest(tenant, user, conversation)}"


@dataclass(frozen=True)
class Request:
    service: str
    tenant: str
    user: str | None
    """A digest of the name."""
    at: float
    conversation: str | None = None

    def is_from(self, memory_user: str) -> bool:
        tenant, _, user = memory_user.partition("/")
        return (self.tenant, self.user or None) == (tenant, digest(tenant, user) if user else None)


@dataclass(frozen=True)
class _Acceptance:
    fact: Request


@dataclass(frozen=True)
class _QueueEntry:
    run: str


async def find_request(store: Store, run_id: str) -> Request | None:
    topic = Topic(EVENTS, _Acceptance)
    (body,) = await store.get(Journal(store, run_id).space, [topic.id("accepted/")])
    try:
        return topic.parse(body).fact if body else None
    except StoreError:  # a damaged request must not stop its own deletion
        return None


async def is_queued(store: Store, run_id: str, request: Request) -> bool:
    """Whether a server is working on it, or will."""
    entries = await Topic(QUEUE, _QueueEntry).all(store, service_space(request.service))
    return any(entry.run == run_id for entry in entries)


async def unlist_request(store: Store, run_id: str, request: Request) -> None:
    topics = {listing(request.tenant, None), listing(request.tenant, request.user)}
    if request.conversation:
        topics.add(turns(request.tenant, request.user, request.conversation))
    for topic in topics:
        await store.remove(service_space(request.service), topic, [f"{topic}/{run_id}"])
