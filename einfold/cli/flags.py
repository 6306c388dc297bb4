"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from einfold.options import CHOICES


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
Server = Annotated[
    str | None,
    Option(
        help="Use this server. Where one is needed, the default is EINFOLD_SERVER.", metavar="URL"
    ),
]
Token = Annotated[str | None, Option(help="For the server. By default EINFOLD_TOKEN.")]
Progress = Annotated[
    bool | None,
    Option("--progress/--no-progress", help="By default, shown for long work on a terminal."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Output = Annotated[
    Path | None,
    Option("--output", "-o", help="A .npy, .npz, .safetensors or .h5[:NAME]. Or else print."),
]
