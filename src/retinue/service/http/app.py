"""Puts the middleware, the routes and a runtime together as an ASGI app."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from retinue.coordinator.hooks import AfterRun
from retinue.coordinator.runtime import Runtime
from retinue.models.model import Model
from retinue.monitoring import Monitor, Tracing, tracing_from_environment
from retinue.monitoring.traces.exporter import with_redaction
from retinue.protocol.errors import ConfigError, RetinueError, clip
from retinue.service.config import Service
from retinue.service.deployment import Deployment
from retinue.service.errors import Refused
from retinue.service.examples import sorter_of
from retinue.service.http import routes
from retinue.service.http.auth import AuthMiddleware, problem
from retinue.service.http.state import AppState

logger = logging.getLogger("retinue")

PRIVATE: dict[str, Any] = {
    "docs_url": None,
    "redoc_url": None,
    "telemetry": {"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
}
"""FastAPI's own pages would fetch scripts from a CDN, and its telemetry would export unredacted."""


def make_app(
    service: Service,
    ray: str | None,
    store: str | os.PathLike[str] | None,
    models: Mapping[str, Model | str] | None,
    after_run: Sequence[AfterRun],
) -> FastAPI:
    # A mistake is raised here.
    redact = Deployment(service, Runtime(ray, store, models, after_run=after_run)).redact
    sorter = sorter_of(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        monitor = Monitor(service.alerts)
        hooks: list[AfterRun] = [monitor, *tracing_from_environment(), *after_run]
        if redact:
            hooks = [with_redaction(h, redact) if isinstance(h, Tracing) else h for h in hooks]
        runtime = Runtime(ray, store, models, after_run=hooks)
        state = AppState(Deployment(service, runtime, sorter), monitor)
        async with state.opened():
            app.state.service, app.state.runtime = state, runtime
            try:
                yield
            finally:
                app.state.service = None

    app = FastAPI(
        title=service.name,
        version=version("retinue"),
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RetinueError: _refuse, RequestValidationError: _refuse_invalid},
        **PRIVATE,
    )
    app.state.service = None
    for router in (routes.clients, routes.operators, routes.anyone):
        app.include_router(router)
    # AuthMiddleware refuses an announced length first, since this one would do so in plain text.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=service.max_body)
    app.add_middleware(AuthMiddleware, service=service)
    if service.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower() for origin in service.origins],
            allow_methods=["GET", "POST", "PUT"],
            allow_headers=["authorization", "idempotency-key", "last-event-id", "traceparent"],
            expose_headers=["location", "retry-after"],
        )
    return app


async def _refuse(request: Request, error: RetinueError) -> Response:
    if not isinstance(error, Refused | ConfigError):  # its text would say where the store is
        logger.error("%s %r failed. %s", request.method, request.url.path, error)
        return problem(503, "The store cannot be used at present.")
    state = request.app.state.service
    hook = (state and state.deployment.redact) or str
    return problem(error.status if isinstance(error, Refused) else 422, hook(str(error)))


async def _refuse_invalid(_: Request, error: RequestValidationError) -> Response:
    """Names the fields, without repeating what was in them."""
    if isinstance(error.body, bytes):
        return problem(422, "Send JSON, with the header `Content-Type: application/json`.")
    if (first := error.errors()[0])["type"] == "json_invalid":
        cause = first["ctx"]["error"].removesuffix(" at")
        return problem(422, f"The body is not JSON: {cause} at character {first['loc'][1]}.")
    faults = (
        f"{clip('.'.join(map(str, each['loc'])), 100)}: {each['msg']}."
        for each in error.errors()[:5]
    )
    return problem(422, " ".join(faults))
