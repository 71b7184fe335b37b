"""A runtime's knowledge bases: each search and each write passes through here to one client."""

from __future__ import annotations

import asyncio
import logging
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from retinue.coordinator.memory.guarded_call import BillingContext, GuardedCall
from retinue.coordinator.memory.local_chroma import ChromaClient, OpenChroma
from retinue.cost.budget import Budget, has_default_cap
from retinue.cost.reservations.guard import Guard
from retinue.memory import chunks, ranking
from retinue.memory.chroma import KnowledgeView
from retinue.memory.keywords import Keywords
from retinue.memory.knowledge import (
    MULTILINGUAL,
    Add,
    Knowledge,
    KnowledgeRequest,
    Passage,
    Search,
    SearchAbout,
)
from retinue.memory.local_embedder import Vectors
from retinue.memory.relations import read_relations
from retinue.memory.remote_embedder import as_prompt, embed_remotely
from retinue.memory.scope import Scope
from retinue.models.caller import Models, ModelTarget
from retinue.models.model import Model
from retinue.protocol.chat import Answer, Prompt
from retinue.protocol.errors import ConfigError, ModelError, Stop, StoreError, describe
from retinue.protocol.status import Cause
from retinue.store import is_redis
from retinue.store.base import Store
from retinue.store.journal import Journal, Topic
from retinue.store.sqlite import MEMORY
from retinue.util.checks import require_type
from retinue.util.concurrency.threads import Threads
from retinue.util.hashing import digest
from retinue.util.secrets import without_secrets

logger = logging.getLogger("retinue")

Warn = Callable[[str], None]

BATCH = 64
TIMEOUT = 60.0
"""For one call to Chroma. Within a run, the role's own timeout comes first."""
START_TIMEOUT = 600.0
"""The first start may have to download the embedder."""


@dataclass(frozen=True)
class UserCollection:
    """Where a user has passages of their own, so that they can be erased."""

    location: str
    """In the store, it is empty for the store's own folder, which can be moved or copied."""
    name: str
    embedder: str


USER_COLLECTIONS = Topic("shelves", UserCollection)


class KnowledgeService:
    def __init__(self, store: Store, models: Models, open_chroma: OpenChroma) -> None:
        self._store = store
        self._models = models
        self._open_chroma = open_chroma
        self._opening = asyncio.Lock()
        self._clients: dict[str, ChromaClient] = {}
        self._prepared: set[UserCollection] = set()
        self._warned: set[tuple[UserCollection, str]] = set()
        self._writing: defaultdict[UserCollection, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._threads = Threads(4)
        self._resources = ExitStack()
        self._scratch: str | None = None

    async def prepare(self, knowledge: Knowledge) -> None:
        """Finds every mistake that is not an outage, before anything is spent."""
        base, embedder = self._locate(knowledge), knowledge.embedder
        if isinstance(embedder, Model):
            embedder.api_key()
        if base not in self._prepared:
            view = KnowledgeView(base.name, base.embedder, None)
            is_local = isinstance(embedder, str)
            await self._ask(base, "prepare", view, is_local, timeout=START_TIMEOUT)
            self._prepared.add(base)

    async def serve(
        self,
        knowledge: Knowledge,
        request: KnowledgeRequest,
        user: str | None,
        billing: BillingContext,
        on_document: Callable[[], None] | None = None,
        warn: Warn = lambda _: None,
    ) -> Any:
        base = self._locate(knowledge)
        view = KnowledgeView(base.name, base.embedder, user)
        if not isinstance(request, Add):
            return await self._search(knowledge, view, request, billing, warn)
        if user is not None:
            stored = replace(base, location=str(knowledge.location or ""))
            await Scope(user).write(self._store, USER_COLLECTIONS.record(digest(stored), stored))
        added = 0
        for source in request.documents:
            async with self._writing[base]:
                added += await self._replace(knowledge, view, request, source, billing, warn)
            if on_document:
                on_document()
        return added

    async def serve_alone(
        self,
        knowledge: Knowledge,
        request: KnowledgeRequest,
        scope: Scope,
        budget: Budget | None,
        on_document: Callable[[], None] | None,
    ) -> Any:
        """Outside a run, a request has a ledger of its own for as long as it takes."""
        require_price(knowledge, budget)
        await self.prepare(knowledge)
        journal = Journal(self._store, f"memory/{secrets.token_hex(8)}")
        guard = Guard(journal, budget, journal.run_id, lambda _: None)
        try:
            billing = BillingContext(guard, knowledge.name, "0")
            return await self.serve(knowledge, request, scope.user, billing, on_document)
        finally:
            guard.close()
            if isinstance(knowledge.embedder, Model):
                await self._store.drop(journal.space)

    async def forget(self, base: UserCollection, user: str) -> None:
        base = replace(base, location=base.location or self._own_folder())
        async with self._writing[base]:
            await self._ask(base, "forget", KnowledgeView(base.name, base.embedder, user))

    async def aclose(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._clients.values()))
        self._resources.close()

    async def _search(
        self,
        knowledge: Knowledge,
        view: KnowledgeView,
        request: Search | SearchAbout,
        billing: BillingContext,
        warn: Warn,
    ) -> list[Passage]:
        search, entities = request if isinstance(request, SearchAbout) else (request, None)
        if not search.query.strip() or entities == ():
            return []
        vector = await self._embed(knowledge, [search.query], billing)
        count = knowledge.results * ranking.CANDIDATES_PER_RESULT
        filters = knowledge.where, search.where
        base = self._locate(knowledge)
        by_meaning = await self._reads(knowledge, [search.query], warn)
        asked = view, vector, filters, count
        neighbours = [] if entities else await self._ask(base, "nearest", *asked)
        keywords = Keywords.of(search.query, by_meaning=by_meaning)
        is_answered = any(each.similarity >= knowledge.threshold for each in neighbours)
        if entities:  # to be about one counts as a match by keywords
            known = await read_relations(self._store, Scope(view.user).space) if view.user else []
            others = [end for each in known for end in (each.subject, each.object)]
            matches = await self._ask(base, "about", *asked, keywords, entities, others)
        elif not keywords.terms or (keywords.is_plain and is_answered):  # spares reading the base
            texts = {n: each.text for n, each in enumerate(neighbours)}
            matches = [
                (neighbours[n], s) for n, s in keywords.search(lambda _: texts, count).items()
            ]
        else:
            matches = await self._ask(base, "matching", *asked, keywords)
        rank = partial(ranking.rank, knowledge, search.query, neighbours, matches, by_meaning)
        if knowledge.reranker is None:
            return rank()
        try:
            return await self._threads.run(rank)
        except Exception as error:
            cause = without_secrets(describe(error))
            raise Stop(Cause.ERROR, f"The reranker of {knowledge.name} failed: {cause}") from None

    async def _replace(
        self,
        knowledge: Knowledge,
        view: KnowledgeView,
        add: Add,
        source: str,
        billing: BillingContext,
        warn: Warn,
    ) -> int:
        """Only what has changed is embedded, and the old goes only once the new is there."""
        base, fields = self._locate(knowledge), sorted(add.metadata.items())
        texts = await self._threads.run(chunks.split, add.documents[source])
        wanted = {digest(view.user, source, fields, text): text for text in texts}
        present = await self._ask(base, "ids", view, source)
        new = [id for id in wanted if id not in present]
        for start in range(0, len(new), BATCH):
            batch = {id: wanted[id] for id in new[start : start + BATCH]}
            vectors = await self._embed(knowledge, list(batch.values()), billing)
            await self._reads(knowledge, list(batch.values()), warn)
            await self._ask(base, "put", view, source, batch, vectors, add.metadata)
        if stale := present - wanted.keys():
            await self._ask(base, "remove", view, list(stale))
        return len(new)

    async def _reads(self, knowledge: Knowledge, texts: Sequence[str], warn: Warn) -> bool:
        """Whether the embedder knows their script. If not, every run is warned, and the log once.

        A `Model` does not show its vocabulary, so it is trusted.
        """
        base = self._locate(knowledge)
        if isinstance(knowledge.embedder, Model) or all(map(str.isascii, texts)):
            return True
        script = await self._ask(base, "unread_script", base.embedder, texts)
        if script is None:
            return True
        text = (
            f"The embedder {base.embedder} cannot read {script} text, so the knowledge base "
            f"{base.name} finds it by keywords and not by meaning. For both, add the documents to "
            f"a new base with a multilingual Knowledge(embedder=), such as {MULTILINGUAL}."
        )
        warn(text)
        if (base, script) not in self._warned:
            self._warned.add((base, script))
            logger.warning("%s", text)
        return False

    async def _embed(
        self, knowledge: Knowledge, texts: Sequence[str], billing: BillingContext
    ) -> Vectors:
        embedder, results = knowledge.embedder, list[Vectors]()

        async def send(model: Model, _: Prompt, on_sent: Callable[[], None]) -> Answer:
            vectors, usage = await embed_remotely(self._models.client, model, texts, on_sent)
            results.append(vectors)
            return Answer(usage=usage)

        if isinstance(embedder, str):
            results.append(await self._ask(self._locate(knowledge), "embed", embedder, texts))
        else:
            target = ModelTarget(embedder, embedder.resolved())
            try:
                await GuardedCall(billing, send).call(self._models, target, as_prompt(texts))
            except ModelError as error:
                raise Stop(Cause.PROVIDER, str(error)) from None
        return results[-1]

    async def _ask(
        self, base: UserCollection, method: str, *arguments: Any, timeout: float = TIMEOUT
    ) -> Any:
        location = base.location
        if location not in self._clients:
            async with self._opening:
                if location not in self._clients:
                    self._clients[location] = await self._open_chroma(location)
        try:
            async with asyncio.timeout(timeout):
                return await self._clients[location].call(method, *arguments)
        except TimeoutError:
            raise StoreError(f"Chroma at {location} gave no answer in {timeout:g} s.") from None

    def _locate(self, knowledge: Knowledge) -> UserCollection:
        embedder = knowledge.embedder
        name = embedder.name if isinstance(embedder, Model) else embedder
        return UserCollection(str(knowledge.location or self._own_folder()), knowledge.name, name)

    def _own_folder(self) -> str:
        location = self._store.location
        if is_redis(location):
            raise ConfigError(
                "A Redis store has no folder for knowledge. Give Knowledge(location=) the URL of "
                "a Chroma server, or a folder."
            )
        if location != MEMORY:
            return str(Path(location, "knowledge"))
        if self._scratch is None:
            self._scratch = self._resources.enter_context(tempfile.TemporaryDirectory("-retinue"))
        return self._scratch


def require_price(knowledge: Knowledge, budget: Budget | None) -> None:
    model = knowledge.embedder
    require_type("budget", budget, Budget | None)
    in_dollars = budget and (
        (budget.usd is not None and not has_default_cap(budget))
        or budget.account
        or budget.per_role
    )
    if in_dollars and isinstance(model, Model) and model.resolved().pricing is None:
        raise ConfigError(
            f"The embedder {model.name} has no known price, so a dollar budget cannot be kept. "
            "Give one with Model(..., price=Price(input=, output=0)), or use Budget(tokens=)."
        )
