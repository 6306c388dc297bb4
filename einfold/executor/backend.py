"""What the API needs of a backend."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule, contiguous_strides

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

Shortcut = Callable[[tuple[Any, ...]], Any]
"""From a call's operands to a new result, or to None if they are not the ones it expects."""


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


class Executable(Protocol):
    """A schedule that is ready to run, from any number of threads at once."""

    def run(self, operands: Sequence[Array], result: Array) -> None:
        """Write every element of the result. Only the arrays' addresses matter: the strides are
        the schedule's. `result` overlaps no operand."""

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut | None:
        """The quickest way to check operands against their forms, allocate the result and run,
        if the backend has one. The schedule's operands are the call's, then `constants`.

        It is asked for after each `run`, or before any if the caller means to call many times."""


@runtime_checkable
class WritesQuickly(Protocol):
    """An executable that also has a shortcut for calls with `out`."""

    def shortcut_into(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], out: ArrayForm
    ) -> Shortcut | None:
        """It takes the operands and then `out`, and declines if they overlap."""


class Backend(Protocol):
    """One way to run plans, on one device."""

    name: str
    device: int | None
    """The number of its GPU, or None for the host."""
    arrays: ModuleType
    """NumPy or CuPy."""
    capacity: int
    """The device's memory, in bytes."""

    def storage_dtype(self, dtype: DType) -> DType:
        """The dtype in which it reads and writes the arrays of a `dtype` contraction."""

    def lower(self, problem: Problem) -> Schedule:
        """Plan for this device."""

    def load(self, schedule: Schedule) -> Executable:
        """Get the schedule's kernels ready."""


_MODULES = {"numpy": "reference", "cpu": "cpu.backend", "cuda": "cuda.backend"}


@cache
def get_backend(name: str, device: int | None = None) -> Backend:
    """Load a backend on first use. `device` is the number of a GPU."""
    module = import_module(f"einfold.executor.{_MODULES[name]}")
    backend: Backend = module.open_backend() if device is None else module.open_backend(device)
    return backend
