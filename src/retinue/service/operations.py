"""What a client can do, whatever the transport. All of it runs on the runtime's event loop."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from typing import Any

from retinue.blackboard.values import Codec
from retinue.coordinator.execution.launch import RunInput
from retinue.coordinator.requests import intake_id
from retinue.coordinator.run import Run, reader_of, undecided
from retinue.coordinator.runs import open_run
from retinue.cost.budget import total_cost
from retinue.cost.preview import Preview
from retinue.journal.ownership import find_state
from retinue.journal.records import Pending
from retinue.memory.scope import Scope
from retinue.protocol.errors import StoreError
from retinue.roles.prompting.history import with_history
from retinue.service import schemas
from retinue.service.config import Client, Lane
from retinue.service.deployment import Deployment
from retinue.service.errors import Refused
from retinue.service.jobs.queue import Queue, QueueEntry
from retinue.service.jobs.runner import end_runs
from retinue.service.jobs.scheduler import POLL, Scheduler, wait_for
from retinue.service.listing import Filter, ListedRun, find_runs
from retinue.service.request_state import (
    PAYLOAD,
    UNFINISHED,
    Accepted,
    Assigned,
    ClientDecision,
    Closed,
    Payload,
    RequestState,
    RunProgress,
    append_once,
    caller_of,
    memory_user,
)
from retinue.service.rollout import RolloutController, Stage
from retinue.store.base import Store
from retinue.store.journal import Journal
from retinue.util.hashing import digest


class Operations:
    def __init__(self, deployment: Deployment, store: Store) -> None:
        self.deployment = deployment
        self.store = store
        self.queue = Queue(store, deployment.service.name)
        self.scheduler = Scheduler(deployment, self.queue)

    @property
    def timeout(self) -> float:
        """How long to go without reading the store. The leader is told of nearly every change."""
        return POLL * (8 if self.scheduler.is_leader else 1)

    async def preview(self, client: Client, body: schemas.PreviewRequest) -> Preview:
        await asyncio.to_thread(_check_storable, client, body)
        if (lane := await self._route(body)) is None:
            if (name := await self.deployment.sort(body.task)) is None:
                raise Refused(422, "A preview calls no model, so it cannot choose. Name the lane.")
            lane = self.deployment.lanes[name]
            await asyncio.to_thread(self.deployment.check_task, lane, body.task)
        is_new = lane.rollout and (await self.controller(lane.name).current()).stage == "full"
        version = lane.rollout.version if lane.rollout and is_new else None
        return await self._preview(client, body, lane.name, version)

    async def accept(
        self, client: Client, body: schemas.RunRequest, key: str | None, traceparent: str | None
    ) -> str:
        """Returns the run's id once the request is in the store."""
        service = self.deployment.service.name
        run_id = digest(service, client.tenant, client.user, key or secrets.token_hex(16))
        body_digest = await asyncio.to_thread(_digest_of, client, body)
        # Before any other check: the server's settings may have changed since it was accepted.
        if key and await self._is_repeat(run_id, body_digest):
            return run_id
        lane = await self._route(body)
        accepted = Accepted(
            service=service,
            tenant=client.tenant,
            user=_user_of(client),
            at=time.time(),
            digest=body_digest,
            lane=lane.name if lane else None,
            conversation=body.conversation,
            limits=body.limits,
            account=client.account,
            stream=body.stream,
            traceparent=traceparent,
        )
        entry = QueueEntry.of(run_id, accepted, accepted.lane)
        with self.scheduler.admit(entry, client.unfinished):
            if lane:
                await self._preview(client, body, lane.name, None)
            payload = PAYLOAD.record(0, Payload(body.task, caller_of(client), body.turns))
            intake = self.deployment.service.intake
            self.queue.post(entry, accepted, as_turn=bool(intake and intake.confirm_drift))
            if not await append_once(self.store, run_id, accepted, payload):
                await self._is_repeat(run_id, body_digest)
        return run_id

    async def find(self, client: Client, run_id: str) -> RequestState:
        """Another's run is not told apart from one that does not exist."""
        request = await RequestState.load(self.store, run_id)
        if not (request and self._may_see(client, request.accepted)):
            raise Refused(404, "There is no such run.")
        return request

    async def find_own(self, client: Client, run_id: str) -> RequestState:
        """A run of the client's own user, whose memory and conversation a new run would use."""
        request = await self.find(client, run_id)
        if request.accepted.user != _user_of(client):
            raise Refused(403, "Only the user who made the request can ask it again.")
        return request

    async def view(self, client: Client, run_id: str, wait: float = 0) -> schemas.RunView:
        until = time.monotonic() + wait
        while True:
            changed = self.scheduler.change_event(run_id)
            request = await self.find(client, run_id)
            left = 0 if self.scheduler.has_closed_streams else until - time.monotonic()
            if request.phase not in UNFINISHED or left <= 0:
                return await self.describe(request)
            await wait_for(changed, min(left, self.timeout))

    async def describe(self, request: RequestState) -> schemas.RunView:
        has_stopped = request.phase not in UNFINISHED and not request.closed
        run = await request.current.open(self.store) if has_stopped else None
        warnings = await request.intake_warnings(self.store)
        return schemas.RunView(
            **dict(await self._summary(request)),
            cause=request.closed.cause if request.closed else run.cause if run else None,
            reason=request.closed.reason if request.closed else run.reason if run else None,
            output=reader_of(run).output.data if run else None,
            pending=list(run.pending) if run else [],
            warnings=[*warnings, *(run.warnings if run else ())],
        )

    async def listed(self, client: Client, limit: int = -1) -> list[str]:
        """The ids of the runs that the client may see, newest first."""
        return await self.queue.listed(*_listing_of(client), limit)

    async def latest(
        self, client: Client, wanted: Filter, offset: int, limit: int
    ) -> list[schemas.RunSummary]:
        while True:
            ids = await self.listed(client, -1 if wanted else offset + limit)
            found = await find_runs(self.store, ids, wanted, offset, limit)
            if found.unreadable:
                raise StoreError(f"Run {found.unreadable[0]} could not be read.")
            if not found.deleted:
                return [await self._summary(each.request) for each in found.runs if each.request]
            await self.queue.unlist(*_listing_of(client), found.deleted)

    async def reported(self, client: Client, run_id: str) -> list[Run[Any]]:
        """The intake's run and then the team's, as far as they have begun."""
        begun = (await self.find_reported(client, run_id)).begun
        return [await open_run(self.store, each.id) for each in begun]

    async def find_reported(self, client: Client, run_id: str) -> ListedRun:
        """A run that has a report, which the client may see."""
        request = await self.find(client, run_id)
        if client.access == "own":
            raise Refused(403, "A report shows the team's workings, so it needs tenant access.")
        if not (run := ListedRun(request.main, request)).begun:
            raise Refused(409, "The run has not begun, so it has no report.")
        return run

    async def cancel(self, client: Client, run_id: str) -> None:
        request = await self.find(client, run_id)
        if request.phase not in (*UNFINISHED, "waiting"):
            return
        await append_once(self.store, run_id, Closed("cancelled", "The run was cancelled."))
        if job := self.scheduler.jobs.get(run_id):
            changed = self.scheduler.change_event(run_id)
            job.stop()  # by itself it settles what it can, which a takeover would forfeit
            await wait_for(changed, self.timeout)
        await end_runs(self.store, request)
        for entry in await self.queue.entries():
            if entry.run == run_id:
                await self.queue.remove(entry)
                self.scheduler.forget(entry)
        self.scheduler.notify(run_id)

    async def decide(
        self, client: Client, run_id: str, pending_id: str | None, approved: bool, text: str
    ) -> None:
        request = await self.find(client, run_id)
        pending = await self._pending(request, pending_id)
        if pending.kind != "question" and approved and client.access == "own":
            raise Refused(403, "This client can answer questions, but cannot approve.")
        if pending.kind == "question" and approved and not text:
            raise Refused(422, "The request is a question, so it needs an answer.")
        entry = QueueEntry.of(run_id, request.accepted, request.lane, pending.id)
        self.queue.post(entry, request.accepted)
        by = f"{client.user or 'a client'} of {client.tenant}, through the service"
        decision = ClientDecision(pending.id, approved, text, by=by)
        is_first = await append_once(self.store, request.current.id, decision)
        self.scheduler.wake()
        # Another client may have made the same decision, which is no conflict.
        if not is_first and decision not in (await self.find(client, run_id)).current.events:
            raise Refused(409, "That request has just been decided otherwise.")

    async def review_rollout(self, request: RequestState) -> None:
        """Feedback can break a threshold long after the run has ended."""
        if request.main.latest(Assigned) and request.lane in self.scheduler.controllers:
            self.controller(request.lane).review_soon()

    def controller(self, lane: str) -> RolloutController:
        if lane not in self.scheduler.controllers:
            raise Refused(404, "There is no rollout in such a lane.")
        return self.scheduler.controllers[lane]

    async def rollout(self, lane: str, move_to: Stage | None = None) -> schemas.RolloutView:
        controller = self.controller(lane)
        if move_to == "shadow" and controller.rollout.shadow_budget is None:
            raise Refused(409, "The rollout has no shadow_budget.")
        while move_to and not await controller.move(
            await controller.current(), move_to, "Set by hand."
        ):
            pass
        history = await controller.history()
        change = history[-1]
        return schemas.RolloutView(
            lane=lane,
            version=controller.rollout.version,
            stage=change.stage,
            percent={"canary": controller.rollout.percent, "full": 100}.get(change.stage, 0),
            runs=len(await controller.samples(change)),
            of=controller.window(change),
            history=[schemas.StageView.model_validate(vars(each)) for each in history],
        )

    async def _route(self, body: schemas.PreviewRequest) -> Lane | None:
        return await asyncio.to_thread(self.deployment.route, body.task, body.lane, body.limits)

    async def _preview(
        self, client: Client, body: schemas.PreviewRequest, lane: str, version: str | None
    ) -> Preview:
        """Also finds all that a start would refuse."""
        deployment, payload = self.deployment, Payload(body.task, caller_of(client), body.turns)
        team = deployment.team(lane, version)
        arguments = deployment.arguments(lane, team, payload, body.conversation)
        budget = deployment.budget(lane, body.limits, client.account)
        return await asyncio.to_thread(deployment.driver.preview, **arguments, budget=budget)

    async def _is_repeat(self, run_id: str, body_digest: str) -> bool:
        # Read first, since it begins only once its request has been stored.
        intake = await find_state(self.store, intake_id(run_id))
        earlier = (await RunProgress.load(self.store, run_id)).latest(Accepted)
        if intake and not earlier:  # a new request would be given the old one's task
            raise Refused(409, "This Idempotency-Key was used for a run that has been deleted.")
        if earlier and earlier.digest != body_digest:
            raise Refused(409, "This Idempotency-Key was used with another body.")
        return earlier is not None

    def _may_see(self, client: Client, accepted: Accepted) -> bool:
        is_ours = (accepted.service, accepted.tenant) == (
            self.deployment.service.name,
            client.tenant,
        )
        return is_ours and (client.access != "own" or accepted.user == _user_of(client))

    async def _pending(self, request: RequestState, pending_id: str | None) -> Pending:
        progress = request.current
        is_undoing = progress.ending and progress.ending.compensations
        can_decide = request.phase in (*UNFINISHED, "waiting") or (
            is_undoing and not request.closed
        )
        pending = await undecided(Journal(self.store, progress.id)) if can_decide else ()
        matches = [each for each in pending if pending_id in (None, each.id)]
        if not pending:
            raise Refused(409, "The run is not waiting for a decision.")
        if len(matches) != 1:
            ids = ", ".join(each.id for each in pending[:10])
            raise Refused(409, f"Name one of the open requests: {ids}.")
        return matches[0]

    async def _summary(self, request: RequestState) -> schemas.RunSummary:
        run, ending = ListedRun(request.main, request), request.main.ending
        return schemas.RunSummary(
            id=request.id,
            status=request.phase,
            lane=request.lane,
            sorted_by=request.sorted_by,
            version=run.version,
            conversation=request.accepted.conversation,
            accepted=run.at,
            seconds=ending.seconds if ending else None,
            cost=schemas.Spent(**vars(total_cost(await run.costs(self.store)))),
            has_report=bool(run.begun),
        )


def _check_storable(client: Client, body: schemas.PreviewRequest) -> None:
    scope = Scope(memory_user(caller_of(client)), body.conversation)
    RunInput.of(Codec(), body.task, with_history({}, body.turns), scope)


def _digest_of(client: Client, body: schemas.RunRequest) -> str:
    _check_storable(client, body)
    # A request with no history keeps the digest that earlier releases stored for it.
    fields = body.model_dump(exclude=None if body.history else {"history"})
    return digest(json.dumps(fields, sort_keys=True))


def _listing_of(client: Client) -> tuple[str, str | None]:
    return client.tenant, _user_of(client) if client.access == "own" else None


def _user_of(client: Client) -> str | None:
    return client.user and digest(client.tenant, client.user)
