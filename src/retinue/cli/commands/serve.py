"""`retinue serve` and `retinue ui`."""

from __future__ import annotations

import logging
import socket
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o
from retinue.protocol.errors import ConfigError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from retinue.service import Service

CONNECTION_GRACE = 5
"""For answers that are being sent when the server is told to stop."""

commands = typer.Typer()


@commands.command()
def serve(
    address: Annotated[
        str,
        Argument(metavar="TEAM.py[:name]", help="A file, and a name if not `service` or `team`."),
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(
            "--token",
            metavar="TOKEN",
            envvar="RETINUE_TOKEN",
            help="Require this token. Others can read an argument, so prefer the variable.",
        ),
    ] = None,
    hosts: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME", help="A name by which clients reach the server."),
    ] = None,
    redact: Annotated[
        bool, Option("--redact", help="Mask phone, card and e-mail details in what is sent.")
    ] = False,
    usd: o.Usd = None,
    tokens: o.Tokens = None,
    seconds: o.Seconds = None,
    shared: o.Shared = None,
    models: o.Models = None,
    ray: o.Ray = "local",
    store: o.Store = None,
) -> None:
    """Serve a team over HTTP.

    The limits are those of each run. With neither --budget nor --tokens, each spends $1 at most.
    """
    from retinue.cli import arguments
    from retinue.cli.inputs import InputReader
    from retinue.service import Client
    from retinue.service.config import is_loopback, lanes_of
    from retinue.service.deployment import cap_of

    service = _load_service(address)
    if token is not None and service.clients is not None:
        raise ConfigError("The service has clients of its own, so it takes no other token.")
    own = arguments.models_of(*(lane.team for lane in lanes_of(service).values()))
    names = arguments.pairs("--model", models)
    if unknown := names.keys() - own.keys():
        raise ConfigError(f"--model names {min(unknown)!r}, which is no role with a model.")
    overrides = {role: arguments.find_model(name, own[role]) for role, name in names.items()}
    values = arguments.read_shared(shared, InputReader())
    limits = arguments.BudgetOptions(usd, tokens, seconds)
    lanes = [
        replace(
            lane,
            budget=limits.apply(lane.budget or service.budget, partial(cap_of, lane, overrides)),
            shared={**lane.shared, **values},
        )
        for lane in lanes_of(service).values()
    ]
    service = replace(
        service,
        lanes=lanes,
        clients=service.clients if token is None else {token: Client("local", access="server")},
        hosts=[*service.hosts, *(hosts or ())],
        redact=service.redact or redact,
    )
    if service.clients is None and not is_loopback(host):
        raise ConfigError(
            f"Other machines could reach {host or 'that address'}, so it needs a token. Set "
            "RETINUE_TOKEN, or give the service clients."
        )
    app = service.app(arguments.RuntimeOptions(ray, store).ray_address, store, overrides)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("retinue").setLevel(logging.INFO)
    with _listen(host, port) as listener:
        _run_server(app, listener, service.name)


@commands.command()
def ui(
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8001,
    store: o.Store = None,
) -> None:
    """Browse a store's runs, read-only and from this machine only."""
    from retinue.cli.arguments import require_store
    from retinue.coordinator.runtime import Runtime

    try:
        from retinue.service.http.ui import make_ui
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The pages need {error.name}. Install it with: pip install 'retinue[serve]'"
        ) from None
    require_store(store, called="one")
    with Runtime(None, store) as runtime:
        runtime.runs(1)  # a store that cannot be read is reported now
        with _listen("127.0.0.1", port) as listener:
            _run_server(make_ui(runtime), listener, "the store's runs")


def _load_service(address: str) -> Service:
    from retinue.cli.loader import import_file, split_address, suggest_names
    from retinue.roles.team import Team
    from retinue.service import Service

    file, name = split_address(address)
    names = import_file(file)
    for each in [name] if name else ["service", "team"]:
        if isinstance(found := names.get(each), Service | Team):
            return found if isinstance(found, Service) else Service(found)
    hint = suggest_names(file, names, Service, Team)
    raise ConfigError(f"{file} has no service or team named {name or 'service or team'}.{hint}")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def _run_server(app: FastAPI, listener: socket.socket, name: str) -> None:
    from retinue.cli.output import say

    try:
        import uvicorn
    except ImportError:
        raise ConfigError("Serving needs uvicorn: pip install 'retinue[serve]'") from None

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                host, port = listener.getsockname()[:2]
                say(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if state := app.state.service:
                await state.call(state.operations.scheduler.close_streams)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=CONNECTION_GRACE,
    )
    with suppress(KeyboardInterrupt):  # raised again by uvicorn, once it has shut down
        Server(config).run([listener])
