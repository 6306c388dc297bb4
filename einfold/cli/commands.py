"""The commands and their flags."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import einfold
from einfold.cli import running
from einfold.cli.arguments import options_from, read_alpha, read_words
from einfold.cli.inputs import ArrayInFile
from einfold.cli.outputs import check_output, output_dataset, write
from einfold.errors import ArgumentError
from einfold.lazy import loading
from einfold.options import CHOICES
from einfold.schemas.notation import read_equation, shapes_by_label

# A traceback with locals could show the tokens. Rich's markup would swallow brackets in the help.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _one_of(option: str) -> Any:
    return Option(help=f"{', '.join(CHOICES[option])}. The first is the default.", metavar="NAME")


Equation = Annotated[str, Argument(help="In quotes, such as 'ij,jk->ik'.")]
Dtype = Annotated[str | None, Option(help="Of the arithmetic and the result.", metavar="NAME")]
Optimize = Annotated[
    str | None,
    Option(help="auto, anneal, false, a strategy of opt_einsum, a path, or a plan's JSON file."),
]
Minimize = Annotated[str | None, _one_of("minimize")]
TimeLimit = Annotated[float | None, Option(help="For the order search.", metavar="SECONDS")]
Seed = Annotated[int | None, Option(help="Of the order search.")]
MemoryLimit = Annotated[str | None, Option(help="Working memory, such as 2GiB.", metavar="SIZE")]
MaxSize = Annotated[float | None, Option(help="Of the largest intermediate.", metavar="ELEMENTS")]
Backend = Annotated[str | None, _one_of("backend")]
Precision = Annotated[str | None, _one_of("precision")]
Semiring = Annotated[str | None, _one_of("semiring")]
Sizes = Annotated[str | None, Option(help="Of labels that no axis fixes, such as x=64,y=64.")]
Boundary = Annotated[str | None, Option(help="zero, clamp, normalize, or such as x=zero,y=clamp.")]
Server = Annotated[str | None, Option(help="Do the work on this server.", metavar="URL")]
Token = Annotated[str | None, Option(help="For the server.", envvar="EINFOLD_TOKEN")]
Progress = Annotated[
    bool | None,
    Option("--progress/--no-progress", help="By default, shown for long work on a terminal."),
]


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
        Argument(help="Such as 9x8, 9,8 or '(9, 8)'; sizes such as i=9; or files."),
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
    given, lengths = read_words(equation, shapes or [])
    options = options_from(context.params, lengths)
    operands: list[Any] = [
        each.placeholder() if isinstance(each, ArrayInFile) else each for each in given
    ]
    if not operands:
        operands, options["sizes"] = shapes_by_label(read_equation(equation), options["sizes"])
    with running.open_runner(server, token, progress) as runner:
        found = runner.plan(equation, operands, options)
    typer.echo(json.dumps(found.to_dict()) if as_json else str(found))


@app.command()
def run(
    context: typer.Context,
    equation: Equation,
    files: Annotated[
        list[str], Argument(help=".npy, .npz, safetensors, HDF5 or Zarr. FILE:NAME picks an array.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .npy, .npz, .safetensors or .h5[:NAME]. Or else print."),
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
    progress: Progress = None,
) -> None:
    """Contract arrays that are in files."""
    # Unwinding removes an unfinished output, and cancels a remote job.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    given, lengths = read_words(equation, files)
    in_files = [each for each in given if isinstance(each, ArrayInFile)]
    if len(in_files) < len(given):
        raise ArgumentError("run takes files, not shapes; did you mean plan?")
    options = options_from(context.params, lengths)
    factor = read_alpha(alpha)
    form = running.checked_result(equation, in_files, options, factor)
    scaling = {} if factor is None else {"alpha": factor}
    if scaling:  # It is planned for the dtype that alpha gives.
        options["dtype"] = form.dtype
    # HDF5 opens a file for reading that is open for writing, but not the other way round.
    with output_dataset(output, form) as dataset:
        if output and dataset is None:
            check_output(output, form.dtype, files)
        arrays = [each.load() for each in in_files]
        for position, array in enumerate(arrays if dtype else ()):
            running.require_in_range(array, form.dtype, position)
        is_streamed = dataset is not None and server is None
        with running.open_runner(server, token, progress) as runner:
            keywords = {**scaling, "out": dataset} if is_streamed else scaling
            result = runner.run(equation, arrays, options, keywords)
            if dataset is not None and not is_streamed:
                dataset[...] = result
            elif output and dataset is None:
                write(output, result)
    if not output:
        typer.echo(str(result))


@app.command()
def serve(
    host: Annotated[
        str | None, Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.", show_default="8000")] = None,
    data_dir: Annotated[
        Path | None,
        Option(help="Where tensors and jobs are kept.", show_default="einfold-data"),
    ] = None,
    backend: Annotated[str | None, Option(help="cpu, cuda or numpy.", show_default="cpu")] = None,
) -> None:
    """Run the HTTP service. Every setting is also an EINFOLD_* environment variable."""
    with loading():
        from einfold.server.run import serve_until_stopped
        from einfold.server.settings import read_settings

    given = {"host": host, "port": port, "data_dir": data_dir, "backend": backend}
    serve_until_stopped(read_settings(**{k: v for k, v in given.items() if v is not None}))
