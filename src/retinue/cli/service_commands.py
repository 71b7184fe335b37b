"""`retinue serve`."""

from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as o

commands = typer.Typer()


@commands.command()
def serve(
    file: Annotated[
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
    from retinue.cli import service_host
    from retinue.cli.job import Limits, Place

    changes = service_host.Changes(
        token, hosts or [], redact, Limits(usd, tokens, seconds), shared or [], models or []
    )
    service_host.serve(file, changes, Place(ray, store), host, port)
