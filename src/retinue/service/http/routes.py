"""The HTTP routes. A docstring here is the route's description in OpenAPI."""

from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from retinue.coordinator.run import disclosing
from retinue.cost.preview import Preview
from retinue.journal.transcript.disclosure import Disclosure
from retinue.journal.transcript.exchange import Exchange
from retinue.monitoring import give_feedback, metrics
from retinue.monitoring.ask_again import Again
from retinue.protocol.errors import ConfigError, clip
from retinue.service import schemas
from retinue.service.config import Client
from retinue.service.errors import Refused
from retinue.service.http import pages
from retinue.service.http.auth import require_own_page
from retinue.service.http.metrics import gauges
from retinue.service.http.redaction import redacted_event, redacted_view
from retinue.service.http.sse import EventStream
from retinue.service.http.state import AppState
from retinue.service.listing import Filter, ListedRun
from retinue.service.request_state import UNFINISHED, Phase
from retinue.tools.contract import SAFE_MODE
from retinue.tools.controls import list_switches, set_switch
from retinue.util.files import RepeatedKey, load_json

MAX_WAIT = 60
DECISION_WAIT = 3
"""The seconds that a form waits, so that the next page can show what came of it."""

_ERRORS = {
    400: "The Host is not the server's, or the body cannot be read.",
    401: "The token is missing or wrong.",
    403: "The client, or the page's Origin, may not do this.",
    404: "There is no such thing, or it is another tenant's.",
    409: "It does not fit the present state.",
    413: "The body is too large.",
    422: "The request is not valid.",
    429: "A queue is full. Retry-After says when to try again.",
    503: "The store is out of reach.",
}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {each: {"description": _ERRORS[each], "content": content} for each in statuses}


async def _state(request: Request) -> AppState:
    state: AppState | None = request.app.state.service
    if state is None:
        raise Refused(503, "The service has not started. Its host must run the ASGI lifespan.")
    return state


async def _client(request: Request) -> Client:
    client: Client = request.scope["user"]
    return client


StateDep = Annotated[AppState, Depends(_state)]
ClientDep = Annotated[Client, Depends(_client)]
RunId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]
Wait = Annotated[
    float, Query(ge=0, le=MAX_WAIT, description="Seconds to wait for the run to stop.")
]
Key = Annotated[
    str | None, Header(min_length=1, max_length=256, description="Makes a retry harmless.")
]


async def _operator(client: ClientDep) -> None:
    if client.access != "server":
        raise Refused(403, "This needs a client with access to the server's controls.")


async def _unique_keys(request: Request) -> None:
    """FastAPI would keep the last value of a repeated key. It reports every other fault."""
    with suppress(ValueError, RecursionError):
        try:
            load_json(await request.body(), allow_nan=True)
        except RepeatedKey as error:
            raise Refused(422, f"In the body, {error}") from None


_token = Depends(HTTPBearer(auto_error=False))  # describes what AuthMiddleware enforces
_always = (400, 401, 403, 413, 422, 429, 503)
anyone = APIRouter(responses=_problems(400, 403))
clients = APIRouter(
    dependencies=[_token, Depends(_unique_keys)], responses=_problems(*_always, 404, 409)
)
operators = APIRouter(
    dependencies=[_token, Depends(_operator), Depends(_unique_keys)],
    responses=_problems(*_always, 404, 409),
)


async def _view(state: AppState, client: Client, run_id: str, wait: float = 0) -> schemas.RunView:
    with state.watching if wait else nullcontext():
        view = await state.call(state.operations.view, client, run_id, wait)
    hook = state.deployment.redact
    return await run_in_threadpool(redacted_view, view, hook) if hook else view


async def _view_after(state: AppState, client: Client, run_id: str, wait: float) -> schemas.RunView:
    """A 429 would say that nothing was done, so a wait that finds no slot is left out."""
    return await _view(state, client, run_id, 0 if state.watching.is_full else wait)


@clients.post("/preview", response_model=Preview)
async def preview(body: schemas.PreviewRequest, state: StateDep, client: ClientDep) -> Response:
    """What a run would cost. No model is called."""
    with state.rendering:
        found = await state.call(state.operations.preview, client, body)
    return Response(found.to_json(), media_type="application/json")


@clients.post("/runs", status_code=202)
async def start(
    body: schemas.RunRequest,
    state: StateDep,
    client: ClientDep,
    request: Request,
    response: Response,
    wait: Wait = 0,
    idempotency_key: Key = None,
) -> schemas.RunView:
    """Accepts a run. It is in the store before the answer is sent."""
    trace = clip(request.headers.get("traceparent", ""), 256) or None
    run_id = await state.call(state.operations.accept, client, body, idempotency_key, trace)
    response.headers["location"] = f"runs/{run_id}"
    return await _view_after(state, client, run_id, wait)


@clients.get("/runs")
async def runs(
    state: StateDep,
    client: ClientDep,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    status: Phase | None = None,
    lane: schemas.Name | None = None,
) -> list[schemas.RunSummary]:
    """The client's latest runs, newest first. `offset` skips so many of those that match."""
    with state.rendering if status or lane else nullcontext():
        return await state.call(
            state.operations.latest, client, Filter(status, lane), offset, limit
        )


@clients.get("/runs/{id}")
async def status(id: RunId, state: StateDep, client: ClientDep, wait: Wait = 0) -> schemas.RunView:
    """A run's status, cost and output."""
    return await _view(state, client, id, wait)


async def _stream(
    id: RunId,
    state: StateDep,
    client: ClientDep,
    last_event_id: Annotated[str | None, Header(pattern=r"^([0-9]{1,9}\.){2}[0-9]{1,9}$")] = None,
) -> AsyncIterator[EventStream]:
    """Refuses now, since it is too late once the stream has begun."""
    with state.watching:
        await state.call(state.operations.find, client, id)
        yield EventStream(state.operations, client, id, last_event_id)


@clients.get("/runs/{id}/events", response_class=EventSourceResponse)
async def events(
    state: StateDep, stream: Annotated[EventStream, Depends(_stream)]
) -> AsyncIterator[ServerSentEvent]:
    """The run's events from its start, or from Last-Event-ID. The last is `run`."""
    hook = state.deployment.redact
    while not stream.has_ended:
        for event in await state.call(stream.next):
            name, data, id = await run_in_threadpool(redacted_event, event, hook) if hook else event
            yield ServerSentEvent(event=name, raw_data=to_json(data).decode(), id=id)


@clients.post("/runs/{id}/cancel")
async def cancel(id: RunId, state: StateDep, client: ClientDep) -> schemas.RunView:
    """Stops a run that is queued, running or waiting. Any other is left as it is."""
    await state.call(state.operations.cancel, client, id)
    return await _view(state, client, id)


@clients.post("/runs/{id}/approve", status_code=202)
async def approve(
    id: RunId,
    state: StateDep,
    client: ClientDep,
    given: schemas.Approval | None = None,
    wait: Wait = 0,
) -> schemas.RunView:
    """Grants a pending request, or answers its question. The run then goes on."""
    given = given or schemas.Approval()
    await state.call(state.operations.decide, client, id, given.request, True, given.answer)
    return await _view_after(state, client, id, wait)


@clients.post("/runs/{id}/reject", status_code=202)
async def reject(
    id: RunId,
    state: StateDep,
    client: ClientDep,
    given: schemas.Rejection | None = None,
    wait: Wait = 0,
) -> schemas.RunView:
    """Turns down a pending request. The run then goes on."""
    given = given or schemas.Rejection()
    await state.call(state.operations.decide, client, id, given.request, False, given.reason)
    return await _view_after(state, client, id, wait)


@clients.post("/runs/{id}/feedback", status_code=201)
async def feedback(
    id: RunId,
    body: schemas.FeedbackRequest,
    state: StateDep,
    client: ClientDep,
    idempotency_key: Key = None,
) -> schemas.FeedbackView:
    """Scores a run. The score counts towards alerts and a rollout's thresholds."""
    request = await state.call(state.operations.find, client, id)
    if request.phase in UNFINISHED or not request.main.state:
        raise Refused(409, "The run has no answer to score.")
    runtime, hook = state.deployment.runtime, state.deployment.redact or str

    def save() -> schemas.FeedbackView:
        comment = hook(body.comment)[: schemas.MAX_COMMENT]
        saved = give_feedback(
            runtime, id, body.score, about=body.about, comment=comment, key=idempotency_key
        )
        state.monitor.check(runtime)
        return schemas.FeedbackView(id=saved.id, score=saved.score, about=saved.about)

    view = await run_in_threadpool(save)
    await state.call(state.operations.review_rollout, request)
    return view


@clients.post("/runs/{id}/ask-again", status_code=202)
async def ask_again(
    id: RunId,
    body: schemas.AgainRequest,
    state: StateDep,
    client: ClientDep,
    response: Response,
    wait: Wait = 0,
    idempotency_key: Key = None,
) -> schemas.RunView:
    """Starts a new run that sees this run's answer and the comment. It counts as a complaint."""
    request = await state.call(state.operations.find_own, client, id)
    if request.phase != "completed":
        raise Refused(409, "The run has no answer, so it cannot be asked again.")
    runtime, hook = state.deployment.runtime, state.deployment.redact or str
    try:
        again = await run_in_threadpool(lambda: Again.of(runtime.load(id), body.comment))
    except ConfigError as error:
        raise Refused(409, str(error)) from None
    new = schemas.RunRequest(
        task=again.task,
        lane=request.lane,
        conversation=request.accepted.conversation,
        history=[schemas.EarlierTurn.model_validate(turn) for turn in again.history],
        budget=body.budget,
        stream=body.stream,
    )

    def complain() -> None:
        replace(again, comment=hook(body.comment)[: schemas.MAX_COMMENT]).complain(runtime)
        state.monitor.check(runtime)

    await run_in_threadpool(complain)
    await state.call(state.operations.review_rollout, request)
    run_id = await state.call(state.operations.accept, client, new, idempotency_key, None)
    response.headers["location"] = f"../{run_id}"
    return await _view_after(state, client, run_id, wait)


def _disclosure(state: AppState, client: Client) -> Disclosure:
    return Disclosure(state.deployment.redact, shows_definitions=client.access == "server")


def _viewer(state: AppState, client: Client) -> pages.Viewer:
    name, lanes = state.deployment.service.name, [*state.deployment.lanes]
    return pages.Viewer(name, client, lanes, _disclosure(state, client))


@clients.get("/runs/{id}/report", response_class=HTMLResponse)
async def report(id: RunId, state: StateDep, client: ClientDep, content: bool = True) -> str:
    """The run's page, with its report. Without `content` it has only names and figures."""
    store, viewer = state.operations.store, _viewer(state, client)
    with state.rendering:
        run = await state.call(state.operations.find_reported, client, id)
        return await state.call(pages.run_page, store, run, viewer, content)


@clients.get("/runs/{id}/transcript")
async def transcript(
    id: RunId,
    state: StateDep,
    client: ClientDep,
    role: str | None = None,
    item: str | None = None,
    failed: bool = False,
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> list[Exchange]:
    """What each model was sent and what it answered, a page at a time. An intake comes first."""
    with state.rendering:
        runs = await state.call(state.operations.reported, client, id)
        if item is not None:  # an intake has no items
            runs = runs[-1:]
        if role is not None:  # if neither has it, the team's run names the roles that it has
            runs = [r for r in runs if role in (each.name for each in r.preview.roles)] or runs[-1:]

        def read() -> list[Exchange]:
            views = (disclosing(run, _disclosure(state, client)) for run in runs)
            parts = [view.transcript(role=role, item=item, failed=failed) for view in views]
            return list(islice(chain(*parts), offset, offset + limit))

        try:
            return await run_in_threadpool(read)
        except ConfigError as error:
            raise Refused(422, str(error)) from None


@clients.get("/", response_class=HTMLResponse)
async def page(
    state: StateDep, client: ClientDep, query: Annotated[pages.ListQuery, Query()]
) -> str:
    """A page that lists the client's runs: those that wait for a person, then the newest."""
    store, viewer = state.operations.store, _viewer(state, client)
    with state.rendering:
        ids = await state.call(state.operations.listed, client)
        return await state.call(pages.list_page, store, ids, viewer, query)


@clients.get("/runs/{id}/page", response_class=HTMLResponse)
async def run_page(id: RunId, state: StateDep, client: ClientDep) -> str:
    """The run's page. It has the report if the run has begun and the client may see it."""
    store, viewer = state.operations.store, _viewer(state, client)
    with state.rendering:
        request = await state.call(state.operations.find, client, id)
        return await state.call(pages.run_page, store, ListedRun(request.main, request), viewer)


@clients.post("/runs/{id}/decision", include_in_schema=False)
async def decision(id: RunId, state: StateDep, client: ClientDep, request: Request) -> Response:
    """Takes the form of a run's page. Programs use `approve` and `reject`."""
    require_own_page(request.headers)
    fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
    text = fields.get("text", "").replace("\r\n", "\n").strip()
    try:
        form = schemas.DecisionForm.model_validate(fields | {"text": text})
        approved = form.choice == "approve"
        await state.call(state.operations.decide, client, id, form.request, approved, text)
    except ValidationError as error:
        fault = error.errors()[0]
        return HTMLResponse(pages.refusal_page(f"{fault['loc'][0]}: {fault['msg']}.", text), 422)
    except Refused as refusal:
        return HTMLResponse(pages.refusal_page(str(refusal), text), refusal.status)
    await _view_after(state, client, id, DECISION_WAIT)
    return RedirectResponse("page", 303)


@anyone.get("/health", responses={503: {"model": schemas.Problem, "description": _ERRORS[503]}})
async def health(state: StateDep) -> schemas.Health:
    """Whether the server can reach its store. It needs no token."""
    await state.call(list_switches, state.operations.store)
    return schemas.Health(status="ok", leader=state.operations.scheduler.is_leader)


@operators.get("/metrics", response_class=PlainTextResponse)
async def prometheus(state: StateDep) -> Response:
    """Prometheus metrics of the whole store, and of this service's queues and rollouts."""
    with state.rendering:
        text = await run_in_threadpool(metrics, state.deployment.runtime)
        text += await state.call(gauges, state.operations)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@operators.get("/switches")
async def switches(state: StateDep) -> dict[str, bool]:
    """Whether safe mode is on, and the same for each tool."""
    stored = await state.call(list_switches, state.operations.store)
    return dict.fromkeys(state.deployment.tools, True) | stored


@operators.put("/switches/{name}")
async def switch(
    name: Annotated[str, Path(examples=[SAFE_MODE])], body: schemas.SwitchRequest, state: StateDep
) -> dict[str, bool]:
    """Turns `safe-mode`, or a tool, on or off for every run on the store."""
    if not state.deployment.has_tool_sources and name not in (known := await switches(state)):
        raise Refused(404, f"There is no such switch. There are: {', '.join(known)}.")
    await state.call(set_switch, state.operations.store, name, body.on)
    return await switches(state)


@operators.get("/rollouts")
async def rollouts(state: StateDep) -> list[schemas.RolloutView]:
    """The stage of each lane's new version, and how it got there."""
    lanes = state.operations.scheduler.controllers
    return [await state.call(state.operations.rollout, lane) for lane in lanes]


@operators.put("/rollouts/{lane}")
async def move_rollout(
    lane: str, body: schemas.StageRequest, state: StateDep
) -> schemas.RolloutView:
    """Moves a new version to a stage, whose count starts afresh."""
    return await state.call(state.operations.rollout, lane, body.stage)
