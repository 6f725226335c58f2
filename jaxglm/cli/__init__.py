"""The command line: `run`, `fit` and `predict`."""

from collections.abc import Sequence

from jaxglm.cli.commands import app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    app(arguments, prog_name="jaxglm")
