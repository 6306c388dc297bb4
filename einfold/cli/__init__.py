"""The `einfold` command."""

import sys

import typer

from einfold.cli.commands import app
from einfold.errors import EinfoldError

_UsageError = typer.BadParameter.__mro__[1]  # Click's, or typer's copy of it.


def main() -> None:
    if len(sys.argv) == 1:
        app()
    try:
        sys.exit(app(standalone_mode=False))
    except EinfoldError as error:
        _fail(str(error), 1)
    except MemoryError as error:
        _fail(f"out of memory: {error}", 1)
    except OSError as error:  # Files are reported where they are opened, so this is the terminal.
        sys.stdout = sys.stderr  # Or else Python would try again to flush it, as it exits.
        _fail(f"cannot print: {error.strerror}", 1)
    except _UsageError as error:  # type: ignore[misc]
        _fail(f"{error.format_message().rstrip('.')} (see --help)", 2)


def _fail(message: str, status: int) -> None:
    """Print the message's first line, and exit. The others only point at a place in the input."""
    print(f"einfold: {message.splitlines()[0].removesuffix(':')}", file=sys.stderr)
    sys.exit(status)
