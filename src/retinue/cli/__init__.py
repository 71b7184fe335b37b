"""The `retinue` command."""

import signal
import sys


def main() -> None:
    from retinue.cli.app import app
    from retinue.protocol.errors import RetinueError

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # settle, as for Ctrl-C
    try:
        app(prog_name="retinue")
    except RetinueError as error:
        from retinue.cli.output import BAD_INPUT, say

        say(f"Error: {' '.join(str(error).splitlines())}")
        sys.exit(BAD_INPUT)
