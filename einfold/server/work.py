"""What a job does: the record that is saved with it, and running that in a worker process."""

from collections.abc import Callable
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from einfold.errors import DeviceError
from einfold.lazy import loading
from einfold.options import read_options
from einfold.planner.dtypes import read_dtype
from einfold.planner.order.search import read_strategy
from einfold.planner.parse import Equation
from einfold.planner.passes.progress import most_bytes
from einfold.planner.plan import SavedOrder
from einfold.schemas.binary import Encoded, sole_header
from einfold.schemas.forms import HostArray, dtype_name, form_of
from einfold.schemas.programs import outputs_header
from einfold.schemas.text import read_number, write_number
from einfold.server import disk
from einfold.server.programs import run_as_job
from einfold.server.spec import ContractionCost, ContractionSpec, contract

_Report = Callable[[Any], None]
"""A function that takes the fraction of the work that is done."""


class JobWork(NamedTuple):
    """What a job computes. It is saved, so it has only JSON's types. New fields need defaults."""

    equation: str | list[list[Any]]
    """Text, or else the terms and then the output, with None for an ellipsis."""
    dtype: str | None
    options: dict[str, Any]
    """The options, with the plan that was admitted as `optimize`."""
    operands: list[tuple[str, int]]
    """For each operand, the name of a file and the number of a tensor in it."""
    memory_bytes: int
    in_stages: bool
    """Whether it has no slices, and `memory_bytes` allows for reporting its progress."""
    program: dict[str, Any] | None = None
    """The program to run, if any. Then `equation`, `dtype` and `in_stages` mean nothing."""
    remote_bytes: int = 0
    """Working memory that is not in `memory_bytes`, since a cluster is to provide it."""
    alpha: Any = None
    """As `write_number` gives it."""


def may_report_progress(spec: ContractionSpec, cost: ContractionCost, spare_bytes: int) -> bool:
    """Whether a job without slices can afford reports, for which intermediates are stored whole."""
    if cost.slice_count > 1 or spec.options.memory_limit or spec.options.max_size:
        return False
    return cost.intermediate_bytes <= min(most_bytes(cost.peak_bytes), spare_bytes)


def describe_work(
    spec: ContractionSpec,
    order: SavedOrder,
    operands: list[tuple[str, int]],
    memory_bytes: int,
    in_stages: bool,
) -> JobWork:
    equation: Any = spec.equation
    if isinstance(equation, Equation):
        terms = (*equation.terms, equation.output)
        equation = [[None if label is ... else label for label in term] for term in terms]
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    options = spec.options._replace(optimize=order.to_dict())._asdict()
    alpha = None if spec.alpha is None else write_number(spec.alpha)
    return JobWork(equation, dtype, options, operands, memory_bytes, in_stages, alpha=alpha)


def run_job(
    work: JobWork,
    inputs: dict[str, disk.FileRecord],
    result: Path,
    cluster: str | None,
    report: _Report,
) -> int:
    """Read the operands from `inputs`, write `result`, and return its checksum."""
    loaded = {name: disk.load(record) for name, record in inputs.items()}
    operands = [loaded[name][number] for name, number in work.operands]
    if work.program:
        arrays, results = run_as_job(work.program, work.options["backend"], operands, report)
        header = outputs_header(list(map(form_of, arrays)), results)
    else:
        arrays = [_contract(work, operands, cluster, report)]
        header = sole_header("result", form_of(arrays[0]))
    result.unlink(missing_ok=True)  # An interrupted attempt may have written part of it.
    return disk.append(result, Encoded(header, arrays).chunks(), True)


def _contract(
    work: JobWork, operands: list[HostArray], cluster: str | None, report: _Report
) -> HostArray:
    equation: Any = work.equation
    if not isinstance(equation, str):
        *terms, output = (tuple(... if n is None else n for n in term) for term in equation)
        equation = Equation(tuple(terms), output)
    dtype = None if work.dtype is None else read_dtype(work.dtype)
    alpha = None if work.alpha is None else read_number(work.alpha, "alpha")
    spec = ContractionSpec(
        equation, tuple(map(form_of, operands)), dtype, read_options(work.options), alpha
    )
    order: Any = read_strategy(spec.options.optimize)
    if not order.slices and not work.in_stages:
        return contract(spec, order, operands)
    with _connect(cluster) if cluster and order.slices else nullcontext() as client:
        options = spec.options._replace(
            executor=client, progress=lambda done, total: report(Fraction(done, total))
        )
        return contract(spec._replace(options=options), order, operands)


def _connect(address: str) -> Any:
    """A Dask client. When this process is killed, Dask's scheduler drops the client's tasks."""
    with loading():
        from distributed import Client

    try:
        return Client(address, set_as_default=False)
    except OSError:
        raise DeviceError("the server's cluster cannot be reached; submit the job again") from None
