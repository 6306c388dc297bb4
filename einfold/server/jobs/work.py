"""What a job does: the record that is saved with it, and running that in a worker process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from einfold.options import read_options
from einfold.planner.dtypes import read_dtype
from einfold.planner.order.search import read_strategy
from einfold.planner.parse import Equation
from einfold.planner.plan import SavedOrder
from einfold.program.pytree import LEAF, PyTree
from einfold.schemas.binary import Encoded, sole_header
from einfold.schemas.forms import HostTensor, TensorForm, dtype_name, form_of
from einfold.schemas.results import Stored, describe_form, einsum_header, outputs_header
from einfold.schemas.text import read_number, write_number
from einfold.server import disk
from einfold.server.jobs.checkpoints import Journal, JournalSetup
from einfold.server.jobs.einsums import EinsumProgress, contract_in_job
from einfold.server.jobs.programs import StagedRun
from einfold.server.spec import ContractionSpec, contract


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
    """Whether it reports its progress and saves checkpoints, even if it has no slices."""
    program: dict[str, Any] | None = None
    """The program to run, if any. Then `equation`, `dtype` and `in_stages` mean nothing."""
    remote_bytes: int = 0
    """Working memory that is not in `memory_bytes`, since a cluster is to provide it."""
    alpha: Any = None
    """As `write_number` gives it."""
    is_scaled: bool = False


class JobOutputs(NamedTuple):
    """Where a job's outputs go."""

    paths: list[Path]
    """The job's result, and then a file for each of `into`."""
    into: dict[str, Stored]
    """The outputs that become resident tensors, by their positions."""


class Written(NamedTuple):
    """What came of `JobOutputs`. The size of a sparse result is not known before."""

    checksums: list[int]
    result_bytes: int
    into: dict[str, Stored]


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
    return JobWork(
        equation,
        dtype,
        options,
        operands,
        memory_bytes,
        in_stages,
        alpha=alpha,
        is_scaled=spec.is_scaled,
    )


def result_header(
    forms: Sequence[TensorForm], into: Mapping[str, Stored], results: PyTree, is_program: bool
) -> bytes:
    if not (is_program or into):
        return einsum_header(forms)
    return outputs_header([into.get(str(at), form) for at, form in enumerate(forms)], results)


def run_job(
    work: JobWork,
    inputs: dict[str, disk.FileRecord],
    outputs: JobOutputs,
    cluster: str | None,
    setup: JournalSetup,
    send: Callable[[Any], None],
) -> Written:
    """Read the operands from `inputs`, and write `outputs`."""
    loaded = {name: disk.load(record) for name, record in inputs.items()}
    operands = [loaded[name][number] for name, number in work.operands]
    journal = Journal(setup, send)
    if work.program:
        staged = StagedRun(work.program, work.options["backend"], cluster, journal)
        arrays, results = staged.run(operands), staged.results
    else:
        arrays, results = _contract(work, operands, cluster, journal), LEAF
    forms = list(map(form_of, arrays))
    into = {at: info | describe_form(forms[int(at)]) for at, info in outputs.into.items()}
    header = result_header(forms, into, results, bool(work.program))
    files = [Encoded(header, [x for at, x in enumerate(arrays) if str(at) not in outputs.into])]
    for array in (arrays[int(at)] for at in outputs.into):
        files.append(Encoded(sole_header("tensor", form_of(array)), [array]))
    for path in outputs.paths:
        path.unlink(missing_ok=True)  # An interrupted attempt may have written part of it.
    checksums = [disk.append(path, file.chunks(), True) for path, file in zip(outputs.paths, files)]
    return Written(checksums, files[0].nbytes, into)


def _contract(
    work: JobWork, operands: list[HostTensor], cluster: str | None, journal: Journal
) -> list[HostTensor]:
    equation: Any = work.equation
    if not isinstance(equation, str):
        *terms, output = (tuple(... if n is None else n for n in term) for term in equation)
        equation = Equation(tuple(terms), output)
    dtype = None if work.dtype is None else read_dtype(work.dtype)
    alpha = None if work.alpha is None else read_number(work.alpha, "alpha")
    spec = ContractionSpec(
        equation,
        tuple(map(form_of, operands)),
        dtype,
        read_options(work.options),
        alpha,
        work.is_scaled,
    )
    order: Any = read_strategy(spec.options.optimize)
    if not order.slices and not work.in_stages:
        return contract(spec, order, operands)
    progress = EinsumProgress(journal, journal.restore())
    return contract_in_job(spec, order, operands, cluster, progress)
