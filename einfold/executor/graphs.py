"""What a backend needs to run a list of contractions and elementwise operations as a whole."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.graphs.operations import Access, Buffer, Contraction, Group, Operation
from einfold.planner.lowering import Problem, Tensor
from einfold.planner.pairing import Pairing


class OperationList(NamedTuple):
    operations: Sequence[Operation]
    buffers: Sequence[Buffer]
    literals: bytes
    inputs: Sequence[ArrayForm]
    constants: Sequence[Array]
    """Their buffers' positions follow those of the inputs."""
    outputs: Sequence[Form]
    """They are row-major."""


class GraphRunner(Protocol):
    groups: Sequence[Group]
    workspace_bytes: int
    nbytes: int
    """About how much host memory it holds."""

    def fast_path(self) -> Callable[[tuple[Any, ...]], Any]:
        """The function from a tuple of inputs to a tuple of new outputs. It gives None unless they
        are the device's plain arrays, of the forms that were planned for."""


class Fuser(Protocol):
    """A device's part in fusing."""

    backend: Backend
    reduces_by_ufunc: bool
    """If not, it takes the largest or the smallest of floats as a contraction."""
    most_unrolled_terms: int
    """A sum this short is best written out, where that lets it join elementwise steps."""

    def has_loop(self, function: Any, dtypes: tuple[DType, ...]) -> bool:
        """Whether it has this elementwise function, for the operands' and the result's dtypes."""

    def best_layout(self, operation: Operation) -> Labels:
        """The labels of a contraction's result that has no strides yet, from the slowest on."""

    def readable(self, array: Array) -> Array:
        """The array itself, or a copy if the kernels cannot step through that."""

    def plan(self, listed: OperationList, most_bytes: int | None) -> GraphRunner: ...


def problem_of(operation: Operation) -> Problem:
    """Its sizes may be those of a piece, so some may be 1. Such labels are left out."""
    contraction: Contraction = operation.function
    sizes, result = operation.sizes, operation.result

    def strides(access: Access, labels: Labels) -> dict[int, int]:
        return {n: access.strides[n] // access.dtype.itemsize for n in labels if sizes[n] > 1}

    def trimmed(step: Pairing) -> Pairing:
        groups = step.batch, step.rows, step.columns, step.summed
        batch, rows, columns, summed = (tuple(n for n in x if sizes[n] > 1) for x in groups)
        return Pairing(step.inputs, step.result, batch, rows, columns, summed)

    return Problem(
        sizes,
        tuple(
            Tensor(number, strides(access, term), access.dtype)
            for number, (access, term) in enumerate(zip(operation.operands, contraction.terms))
        ),
        tuple(map(trimmed, contraction.pairings)) if 1 in sizes else contraction.pairings,
        result.dtype,
        strides(result, contraction.pairings[-1].kept) if result.strides else None,
        contraction.precision,
        contraction.semiring,
        contraction.is_scaled,
    )
