"""The `einfold` command."""

from pathlib import Path
from typing import Annotated

import typer

from einfold.errors import EinfoldError

# A traceback with locals could show the tokens.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _einfold() -> None:
    """Plan and run tensor contractions."""


@app.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 picks a free one.", show_default="8000")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="Where tensors and jobs are kept.", show_default="einfold-data"),
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help="cpu, cuda or numpy.", show_default="cpu")
    ] = None,
) -> None:
    """Run the HTTP service. Every setting is also an EINFOLD_* environment variable."""
    from einfold.server import run, settings

    given = {"host": host, "port": port, "data_dir": data_dir, "backend": backend}
    run.serve(settings.read_settings(**{k: v for k, v in given.items() if v is not None}))


def main() -> None:
    try:
        app()
    except EinfoldError as error:
        raise SystemExit(f"einfold: {error}") from None
