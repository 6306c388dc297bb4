"""What the API needs of a backend."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule, contiguous_strides

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

FastPath = Callable[..., Any]
"""From a call's operands and its `out` to the result, or to None if it is not the call expected.
One for direct calls or for a problem that `is_scaled` also takes the tuple `(alpha, beta)`."""


class ArrayForm(NamedTuple):
    """All there is to an array but its address."""

    shape: Shape
    strides: tuple[int, ...]
    """In bytes."""
    dtype: DType


def dense_form(shape: Shape, dtype: DType, order: str = "C") -> ArrayForm:
    """The form of a new array."""
    strides = tuple(stride * dtype.itemsize for stride in contiguous_strides(shape, order))
    return ArrayForm(shape, strides, dtype)


class Runner(Protocol):
    """A schedule that is ready to run, from any number of threads at once."""

    nbytes: int
    """About how much host memory it holds, beside the schedule."""

    def run(self, operands: Sequence[Array], result: Array, factors: Any = None) -> None:
        """Write every element of the result. Only the arrays' addresses matter: the strides are
        the schedule's. `result` overlaps no operand.

        If the problem `is_scaled`, `factors` is the NumPy array `[alpha, beta]` in the working
        dtype, and the result becomes `alpha * product + beta * result`. At a `beta` of 0 nothing
        is read from it."""

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath | None:
        """The quickest way to check a call against these forms and run it, if the backend has one.
        The schedule's operands are the call's, then `constants`. If the result `is_out`, the call
        brings it, and is declined if that overlaps an operand. Otherwise it is allocated.

        It is asked for once: after the first `run`, or before any by `compile`."""


class Backend(Protocol):
    """One way to run plans, on one device."""

    name: str
    device: int | None
    """The number of its GPU, or None for the host."""
    arrays: ModuleType
    """NumPy or CuPy."""
    capacity: int
    """The device's memory, in bytes."""
    scales_and_conjugates: bool
    """Whether it takes problems that have `is_scaled`, or a tensor that `is_conjugated`."""

    def storage_dtype(self, dtype: DType) -> DType:
        """The dtype in which it reads and writes the arrays of a `dtype` contraction."""

    def converts(self, given: DType, dtype: DType) -> bool:
        """Whether a `dtype` contraction can read an aligned operand of another dtype in place."""

    def lower(self, problem: Problem) -> Schedule:
        """Plan for this device."""

    def load(self, schedule: Schedule) -> Runner:
        """Get the schedule's kernels ready."""


def prepare(runner: object) -> None:
    """Wait now for whatever a runner would make only once its call recurs, if it has such work."""
    if specialise := getattr(runner, "specialise", None):
        specialise()
