"""Reaching a server from the command line, and the words that name its tensors."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

import einfold
from einfold.cli.inputs import file_of
from einfold.errors import ArgumentError
from einfold.schemas.names import Reference

if TYPE_CHECKING:
    from einfold.client.clients import Client


def connect(server: str | None, token: str | None, progress: bool | None = None) -> "Client":
    if not (url := server or os.environ.get("EINFOLD_SERVER")):
        raise ArgumentError("this needs a server: give --server URL, or set EINFOLD_SERVER")
    return einfold.Client(url, token, progress=progress)


def is_resident(word: str) -> bool:
    """Whether the word is `@NAME` or `@OWNER:NAME`, and not a file that happens to be called so."""
    return word.startswith("@") and not os.path.exists(file_of(word))


def read_reference(word: str) -> Reference:
    """`@OWNER:NAME`, or else one's own `NAME` or `@NAME`. `@:a:b` is one's own `a:b`."""
    if not word.startswith("@"):
        return Reference(word)
    owner, colon, name = word[1:].partition(":")
    return Reference(name, owner or None) if colon else Reference(owner)


def target_of(client: "Client", word: str) -> Any:
    """What the client takes for the tensor that a word names: its own name, or else a handle."""
    name, owner = read_reference(word)
    return name if owner is None else client.tensor(name, owner)


def pass_flags_on(context: typer.Context) -> bool:
    """Give the flags that came before a subcommand to it. Returns whether there is one."""
    if subcommand := context.invoked_subcommand:
        context.default_map = {subcommand: {key: x for key, x in context.params.items() if x}}
    return bool(subcommand)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
