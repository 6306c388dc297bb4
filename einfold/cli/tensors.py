"""`einfold tensors`: a server's resident tensors."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from einfold.cli.delivery import deliver
from einfold.cli.flags import AsJson, Output, Progress, Server, Token
from einfold.cli.inputs import arrays_in
from einfold.cli.resident import connect, pass_flags_on, print_table, read_reference, target_of
from einfold.errors import ArgumentError
from einfold.planner.form import Form
from einfold.planner.render import format_bytes

app = typer.Typer(rich_markup_mode=None)
_Name = Annotated[str, Argument(help="Your own NAME, or @OWNER:NAME for one that is shared.")]


@app.callback(invoke_without_command=True, help="List, store, fetch and delete resident tensors.")
@app.command("list")
def list_tensors(
    context: typer.Context,
    shared: Annotated[bool, Option("--shared", help="List all owners' shared tensors.")] = False,
    as_json: AsJson = False,
    server: Server = None,
    token: Token = None,
) -> None:
    """List your tensors, as `einfold tensors` alone does."""
    if pass_flags_on(context):
        return
    with connect(server, token) as client:
        handles = client.tensors(shared)
    if as_json:
        typer.echo(json.dumps(list(map(_as_json, handles))))
        return
    rows = [
        (
            each.name,
            "x".join(map(str, each.shape)) or "()",
            each.dtype.name,
            _size_of(each),
            each.owner or "",
        )
        for each in handles
    ]
    print_table([("name", "shape", "dtype", "size", "shared by"), *rows])


def _as_json(handle: Any) -> dict[str, Any]:
    members = {name: x for name, x in vars(handle).items() if (name, x) != ("entries", None)}
    return members | {"dtype": handle.dtype.name}


def _size_of(handle: Any) -> str:
    if handle.entries is not None:
        return f"{handle.entries:,} entries"
    return format_bytes(Form(handle.shape, handle.dtype).nbytes)


@app.command()
def put(
    name: str,
    file: Annotated[str, Argument(help="As for `einfold run`. FILE:NAME picks one array.")],
    shared: Annotated[bool, Option("--shared", help="Let every owner read it.")] = False,
    server: Server = None,
    token: Token = None,
    progress: Progress = None,
) -> None:
    """Store a file's array under a name, in place of any that it had."""
    arrays = arrays_in(file)
    if len(arrays) > 1:
        raise ArgumentError(f"{file!r} holds {len(arrays)} arrays; pick one as FILE:arr_0")
    with connect(server, token, progress) as client:
        client.put(target_of(client, name), arrays[0].load(), shared)


@app.command()
def get(
    name: _Name,
    output: Output = None,
    server: Server = None,
    token: Token = None,
    progress: Progress = None,
) -> None:
    """Print a tensor, or write it to a file."""
    with connect(server, token, progress) as client:
        handle = client.tensor(*read_reference(name))
        deliver(output, Form(handle.shape, handle.dtype), lambda _: client.get(handle))


@app.command()
def delete(names: list[str], server: Server = None, token: Token = None) -> None:
    """Remove tensors. If a name is wrong, none is removed."""
    with connect(server, token) as client:
        for handle in dict.fromkeys([client.tensor(*read_reference(name)) for name in names]):
            client.delete(handle)
