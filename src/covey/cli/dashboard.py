"""The command that shows runs in a browser."""

from typing import Annotated

import typer

from covey.cli.output import reported


def dashboard(
    path: Annotated[
        str, typer.Argument(metavar="RUN_OR_FOLDER", help="A run's folder, or a folder of runs.")
    ],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="127.0.0.1:7462 by default. Beyond loopback it needs a token."
        ),
    ] = None,
) -> None:
    """Show a run live in a browser, or a folder's runs side by side. It only reads."""
    from covey import watching

    with reported("The dashboard has stopped."):
        watching.dashboard(path, listen=watching.DEFAULT_ADDRESS if listen is None else listen)
