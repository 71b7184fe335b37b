from tests.cli.conftest import cli, refused, teams, write  # noqa: F401
