"""The `lopt` command. It parses flags and prints, and imports JAX only when a command needs it."""

from lopt.cli.commands import app


def main() -> None:
    """Runs the command line."""
    app(prog_name="lopt")
