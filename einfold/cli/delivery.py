"""Giving a command's array to the user: in a file, or printed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from einfold.cli.outputs import check_output, output_dataset, write
from einfold.engine.operands import is_sparse
from einfold.planner.form import Form


def deliver(
    path: Path | None, form: Form, compute: Callable[[Any], Any], inputs: Sequence[str] = ()
) -> None:
    """Check the place, and only then call `compute`. That gets an HDF5 dataset, which it may fill
    and return, or else None. `inputs` are the words that name the operands."""
    # HDF5 opens a file for reading that is open for writing, but not the other way round.
    with output_dataset(path, form) as dataset:
        if path and dataset is None:
            check_output(path, form.dtype, inputs)
        result = compute(dataset)
        if path is None:
            typer.echo(str(result))
        elif dataset is None or is_sparse(result):
            write(path, result)
        elif result is not dataset:
            dataset[...] = result
