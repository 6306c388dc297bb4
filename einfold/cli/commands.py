"""The commands and their flags."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import einfold
from einfold.cli import jobs, running, tensors
from einfold.cli.arguments import options_from, read_alpha, read_words
from einfold.cli.delivery import deliver
from einfold.cli.flags import (
    Backend,
    Boundary,
    Dtype,
    Equation,
    MaxSize,
    MemoryLimit,
    Minimize,
    Optimize,
    Precision,
    Progress,
    Seed,
    Semiring,
    Server,
    Sizes,
    TimeLimit,
    Token,
)
from einfold.cli.inputs import ArrayInFile
from einfold.cli.resident import is_resident
from einfold.errors import ArgumentError
from einfold.lazy import loading
from einfold.schemas.notation import read_equation, shapes_by_label

# A traceback with locals could show the tokens. Rich's markup would swallow brackets in the help.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(jobs.app, name="jobs")
app.add_typer(tensors.app, name="tensors")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"einfold {einfold.__version__}")
        raise typer.Exit


@app.callback()
def _einfold(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Plan and run tensor contractions."""


@app.command()
def plan(
    context: typer.Context,
    equation: Equation,
    shapes: Annotated[
        list[str] | None,
        Argument(help="Such as 9x8, 9,8 or '(9, 8)'; sizes such as i=9; files; or @TENSOR."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print data, which --optimize takes.")] = False,
    dtype: Dtype = None,
    optimize: Optimize = None,
    minimize: Minimize = None,
    time_limit: TimeLimit = None,
    seed: Seed = None,
    memory_limit: MemoryLimit = None,
    max_size: MaxSize = None,
    backend: Backend = None,
    precision: Precision = None,
    semiring: Semiring = None,
    sizes: Sizes = None,
    boundary: Boundary = None,
    server: Server = None,
    token: Token = None,
    progress: Progress = None,
) -> None:
    """Show the steps of a contraction, and what they cost."""
    words = shapes or []
    with running.open_runner(server, token, progress, any(map(is_resident, words))) as runner:
        given, lengths = read_words(equation, words, runner.operands_in)
        options = options_from(context.params, lengths)
        operands: list[Any] = [
            each.placeholder() if isinstance(each, ArrayInFile) else each for each in given
        ]
        if not operands:
            operands, options["sizes"] = shapes_by_label(read_equation(equation), options["sizes"])
        found = runner.plan(equation, operands, options)
    typer.echo(json.dumps(found.to_dict()) if as_json else str(found))


@app.command()
def run(
    context: typer.Context,
    equation: Equation,
    files: Annotated[
        list[str],
        Argument(
            help=".npy, .npz, safetensors, HDF5 or Zarr. FILE:NAME picks an array. "
            "@NAME is a tensor on the server, and @OWNER:NAME one that is shared."
        ),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            help="A .npy, .npz, .safetensors or .h5[:NAME], or @NAME on the server. Or else print.",
        ),
    ] = None,
    alpha: Annotated[
        str | None, Option(help="A factor of the result, such as -0.5 or 1+2j.", metavar="NUMBER")
    ] = None,
    conjugate: Annotated[
        str | None, Option(help="The operands to conjugate, such as 0,2.", metavar="POSITIONS")
    ] = None,
    dtype: Dtype = None,
    optimize: Optimize = None,
    minimize: Minimize = None,
    time_limit: TimeLimit = None,
    seed: Seed = None,
    memory_limit: MemoryLimit = None,
    max_size: MaxSize = None,
    backend: Backend = None,
    precision: Precision = None,
    semiring: Semiring = None,
    sizes: Sizes = None,
    boundary: Boundary = None,
    server: Server = None,
    token: Token = None,
    detach: Annotated[
        bool, Option("--detach", help="Submit a job, print its id and leave it to the server.")
    ] = False,
    name: Annotated[str | None, Option(help="For the job that --detach submits.")] = None,
    progress: Progress = None,
) -> None:
    """Contract arrays that are in files, or on a server."""
    # Unwinding removes an unfinished output, and cancels a remote job.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    into = output if output and output.startswith("@") else None
    path = Path(output) if output and not into else None
    if name is not None and not detach:
        raise ArgumentError("--name is for the job that --detach submits")
    if detach and path:
        raise ArgumentError("with --detach, write the file later: einfold jobs result JOB -o FILE")
    needs_server = bool(detach or into or any(map(is_resident, files)))
    with running.open_runner(server, token, progress, needs_server) as runner:
        operands, lengths = read_words(equation, files, runner.operands_in)
        if any(type(each) is tuple for each in operands):
            raise ArgumentError("run takes files, not shapes; did you mean plan?")
        options, factor = options_from(context.params, lengths), read_alpha(alpha)
        form = running.checked_result(equation, operands, options, factor)
        scaling = {} if factor is None else {"alpha": factor}
        if scaling:  # It is planned for the dtype that alpha gives.
            options["dtype"] = form.dtype

        def arrays() -> list[Any]:
            loaded = [x.load() if isinstance(x, ArrayInFile) else x for x in operands]
            for position, array in enumerate(loaded if dtype else ()):
                runner.require_in_range(array, form.dtype, position)
            return loaded

        if isinstance(runner, running.LocalRunner):
            deliver(
                path, form, lambda out: runner.run(equation, arrays(), options, scaling, out), files
            )
        elif detach:
            typer.echo(runner.submit(equation, arrays(), options, scaling, into, name).id)
        elif into:
            runner.run(equation, arrays(), options, scaling, into)
        else:
            deliver(path, form, lambda _: runner.run(equation, arrays(), options, scaling), files)


@app.command()
def serve(
    context: typer.Context,
    host: Annotated[
        str | None, Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.", show_default="8000")] = None,
    data_dir: Annotated[
        Path | None,
        Option(help="Where tensors and jobs are kept.", show_default="einfold-data"),
    ] = None,
    backend: Annotated[str | None, Option(help="cpu, cuda or numpy.", show_default="cpu")] = None,
    tls_certificate: Annotated[
        Path | None, Option(help="Serve HTTPS with this PEM certificate chain.", metavar="FILE")
    ] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's key.", metavar="FILE")] = None,
) -> None:
    """Run the HTTP service. Every setting is also an EINFOLD_* environment variable."""
    with loading():
        from einfold.server.run import serve_until_stopped
        from einfold.server.settings import read_settings

    serve_until_stopped(read_settings(**{k: v for k, v in context.params.items() if v is not None}))
