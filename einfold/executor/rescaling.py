"""Keeping NumPy's and CuPy's arrays in range, by powers of two."""

from collections.abc import Sequence
from math import inf
from typing import Protocol

import numpy as np

from einfold.executor.backend import Array, Backend
from einfold.executor.backends import get_backend
from einfold.executor.commands import CommandRunner
from einfold.executor.devices import device_of
from einfold.lazy import lazy
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Schedule
from einfold.planner.passes.commands import Rescale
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


class RescalingRunner:
    """It runs a schedule from `lower_rescaled`."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._code: Rescaled = schedule.code
        self._backend, self._quick = backend, _Commands(self._code.quick, backend)
        self.nbytes = self._quick.runner.nbytes
        self._floors = np.ldexp(np.finfo(schedule.problem.dtype).dtype.type(1), self._code.floors)

    def specialise(self) -> None:
        self._quick.runner.specialise()

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> Exponent:
        """The true result is what it writes, times 2 to the power that it returns."""
        largest, exponent = self._quick.run(operands, result)
        if (largest >= self._floors).all():
            return exponent
        return self._step_by_step.run(operands, result)[1]

    @lazy
    def _step_by_step(self) -> "_Commands":
        return _Commands(self._code.step_by_step, self._backend)


class _Commands:
    """A list of commands, some of which rescale."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self.runner, self._backend = CommandRunner(schedule, backend), backend
        self._ceilings = [x.ceiling for x in schedule.code.commands if isinstance(x, Rescale)]
        self._dtype = schedule.problem.dtype

    def run(self, operands: Sequence[Array], result: Array) -> tuple[Array, Exponent]:
        """Returns `Scaler.largest`, and the power of two that the result lacks."""
        scaler = new_scaler(self._backend, self._dtype, len(self._ceilings))
        self.runner.run(operands, result, rescale=lambda x, ceiling: _rescale(scaler, x, ceiling))
        largest = scaler.largest()
        return largest, total_exponent(largest) - sum(self._ceilings)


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
