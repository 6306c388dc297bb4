"""Keeping NumPy's and CuPy's arrays in range, by powers of two."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any, Protocol, cast

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend, FastPath
from einfold.executor.backends import get_backend
from einfold.executor.commands import CommandRunner
from einfold.executor.devices import device_of
from einfold.lazy import lazy
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Schedule
from einfold.planner.passes.commands import CommandList
from einfold.planner.passes.rescaling import Rescaled

Exponent = float
"""A whole power of two, or minus infinity for a tensor of zeros."""


class Scaler(Protocol):
    """It scales some contiguous arrays of one dtype, each by a power of two of its own. Real and
    imaginary parts count as separate numbers. Infinities and NaN stay, and set no scale."""

    def rescale(self, array: Array, ceiling: int) -> None:
        """Bring the largest magnitude in a vector to just under `2**ceiling`, within one bit."""

    def copy_rows(self, sources: Sequence[Array], matrix: Array) -> None:
        """Copy an array to each row of a matrix, and rescale it to a ceiling of 0."""

    def largest(self) -> Array:
        """A NumPy array of the largest finite magnitude that each array had. Its sign is set if the
        array also had an infinity or a NaN."""


def new_scaler(backend: Backend, dtype: DType, count: int) -> Scaler:
    """One for up to `count` arrays. A backend may have its own."""
    own = getattr(backend, "scaler", None)
    return own(dtype, count) if own else _ReferenceScaler()


def total_exponent(largest: Array) -> Exponent:
    """The sum of the powers of two that brought arrays to a ceiling of 0."""
    if np.count_nonzero(largest) < len(largest) and not np.signbit(largest[largest == 0]).all():
        return -inf
    return int(np.frexp(largest)[1].sum())


def as_integer(exponent: Exponent) -> int:
    return int(exponent) if exponent > -inf else 0


class RescalingWay(Protocol):
    """One of the two schedules of a `Rescaled`, ready to run."""

    nbytes: int

    def specialise(self) -> None: ...

    def run(self, operands: Sequence[Array], result: Array, stream: Any = None) -> Array:
        """Returns `Scaler.largest`. The stream is as in `CudaRunner.run_on`."""


class RescalingRunner:
    """It runs a schedule from `lower_rescaled`."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._code: Rescaled = schedule.code
        self._backend = backend
        self._quick = _load(self._code.quick, len(self._code.floors), backend)
        self.nbytes, self.specialise = self._quick.nbytes, self._quick.specialise
        self._floors = np.exp2(np.array(self._code.floors, np.finfo(schedule.problem.dtype).dtype))

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> Exponent:
        """The true result is what it writes, times 2 to the power that it returns."""
        return self.run_on(None, operands, result)

    def run_on(
        self, stream: Any, operands: Sequence[Array], result: Array, factors: None = None
    ) -> Exponent:
        return self._checked(self._quick.run(operands, result, stream), operands, result, stream)

    def fast_path(self, operands: Sequence[ArrayForm], result: ArrayForm) -> FastPath | None:
        """From operands of these forms to a new result and its exponent, on some backends."""
        if not hasattr(self._quick, "fast_path"):
            return None
        quick = self._quick.fast_path(operands, result)

        def run_if_same(arrays: Sequence[Array], out: None) -> tuple[Array, int] | None:
            if (found := quick(arrays)) is None:
                return None
            made, largest = found
            return made, as_integer(self._checked(largest, arrays, made, None))

        return run_if_same

    def _checked(
        self, largest: Array, operands: Sequence[Array], result: Array, stream: Any
    ) -> Exponent:
        """The exponent of the quick way's result, or else of one that is worked out again."""
        if np.count_nonzero(largest >= self._floors) == len(largest):
            return total_exponent(largest)
        largest = self._step_by_step.run(operands, result, stream)
        return total_exponent(largest) - self._code.careful.ceiling * (len(largest) - 1)

    @lazy
    def _step_by_step(self) -> RescalingWay:
        return _load(self._code.step_by_step, len(self._code.careful.tensors), self._backend)


def _load(schedule: Schedule, count: int, backend: Backend) -> RescalingWay:
    if isinstance(schedule.code, CommandList):
        return _Commands(schedule, count, backend)
    return cast(RescalingWay, cast(Any, backend).load_rescaling(schedule, count))


class _Commands:
    """A list of commands, `count` of which rescale."""

    def __init__(self, schedule: Schedule, count: int, backend: Backend) -> None:
        self._runner = runner = CommandRunner(schedule, backend)
        self._new_scaler = partial(new_scaler, backend, schedule.problem.dtype, count)
        self.nbytes, self.specialise = runner.nbytes, runner.specialise

    def run(self, operands: Sequence[Array], result: Array, stream: Any = None) -> Array:
        scaler = self._new_scaler()
        self._runner.run(operands, result, rescale=partial(_rescale, scaler))
        return scaler.largest()


def normalize(array: Array) -> Exponent:
    """Scale an array in place, so that its largest real or imaginary part is at least 0.5 and less
    than 1. Returns the power of two that was taken out."""
    device = device_of(array)
    scaler = new_scaler(get_backend("numpy" if device is None else "cuda", device), array.dtype, 1)
    _rescale(scaler, array, 0)
    return total_exponent(scaler.largest())


def shift(array: Array, bits: int) -> None:
    """Multiply in place by `2**bits`, which need not be within the dtype's range."""
    facts = np.finfo(array.dtype)
    most = -int(facts.minexp)
    bits = max(bits, -3 * most)  # That leaves nothing of any number.
    # A complex product would make NaN of the other part of an infinity.
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    while bits:
        now = max(min(bits, most), -most)
        for part in parts:
            part *= np.ldexp(facts.dtype.type(1), now)
        bits -= now


def _rescale(scaler: Scaler, array: Array, ceiling: int) -> None:
    """The array has gaps only if it is the diagonal of a result."""
    scaler.rescale(vector := array.ravel(), ceiling)
    if not array.flags.c_contiguous:
        array[...] = vector.reshape(array.shape)


class _ReferenceScaler:
    def __init__(self) -> None:
        self._found: list[Array] = []

    def rescale(self, array: Array, ceiling: int) -> None:
        numbers = array.view(array.real.dtype)
        largest = abs(max(numbers.max(), -numbers.min()))
        if not largest < inf:
            largest = -np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
        shift(numbers, ceiling - int(np.frexp(largest)[1]))
        self._found.append(largest)

    def copy_rows(self, sources: Sequence[Array], matrix: Array) -> None:
        np.concatenate(sources, None, matrix.reshape(-1), casting="unsafe")
        for row in matrix:
            self.rescale(row, 0)

    def largest(self) -> Array:
        return np.array(self._found)
