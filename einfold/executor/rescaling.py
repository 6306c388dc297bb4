"""Measuring NumPy's and CuPy's arrays, and scaling them by powers of two."""

from collections.abc import Sequence
from math import inf

import numpy as np

from einfold.executor.backend import Array, Backend
from einfold.executor.commands import CommandRunner
from einfold.executor.devices import move
from einfold.lazy import lazy
from einfold.planner.lowering import Schedule
from einfold.planner.passes.commands import Rescale
from einfold.planner.passes.rescaling import Rescaled

Exponent = float
"""A whole power of two, or minus infinity for a tensor of zeros."""


class _OutOfRange(Exception):
    """A subtree's result does not prove that its steps stayed in range."""


class RescalingRunner:
    """It runs a schedule from `lower_rescaled`."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._code: Rescaled = schedule.code
        self._backend, self._quick = backend, CommandRunner(self._code.quick, backend)
        self.nbytes = self._quick.nbytes

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> Exponent:
        """The true result is what it writes, times 2 to the power that it returns."""
        try:
            return _run(self._quick, operands, result)
        except _OutOfRange:
            pass  # The traceback holds the first workspace until here.
        return _run(self._step_by_step, operands, result)

    @lazy
    def _step_by_step(self) -> CommandRunner:
        return CommandRunner(self._code.step_by_step, self._backend)


def _run(runner: CommandRunner, operands: Sequence[Array], result: Array) -> Exponent:
    removed: list[Exponent] = []

    def rescale(array: Array, command: Rescale) -> None:
        exponent = _measure(array)
        if command.floor is not None and (exponent is None or exponent < command.floor):
            raise _OutOfRange
        removed.append(_bring(array, exponent, command.ceiling))

    runner.run(operands, result, rescale=rescale)
    return sum(removed)


def normalize(array: Array) -> Exponent:
    """Scale an array in place, so that its largest real or imaginary part is at least 0.5 and less
    than 1. Returns the power of two that was taken out."""
    return _bring(array, _measure(array), 0)


def normalize_rows(matrices: Sequence[Array]) -> Exponent:
    """`normalize` for each row of some contiguous matrices. Returns the sum of the powers."""
    removed = []
    for matrix in matrices:
        parts = matrix.view(matrix.real.dtype)
        sizes = np.abs(parts)
        _, exponents = np.frexp(np.where(np.isfinite(sizes), sizes, 0).max(axis=1, keepdims=True))
        for half in (exponents // 2, exponents - exponents // 2):  # The whole may be out of range.
            parts *= np.ldexp(np.ones_like(half, parts.dtype), -half)
        removed.append(exponents)
    return int(np.concatenate(removed).sum())


def shift(array: Array, bits: int) -> None:
    """Multiply in place by `2**bits`, which need not be within the dtype's range."""
    facts = np.finfo(array.dtype)
    most = -int(facts.minexp)
    bits = max(bits, -3 * most)  # That leaves nothing of any number.
    while bits:
        now = max(min(bits, most), -most)
        array *= np.ldexp(facts.dtype.type(1), now)
        bits -= now


def _measure(array: Array) -> Exponent | None:
    """The exponent of the largest real or imaginary part, or None if one is not finite."""
    ends = [end for each in _parts(array) for end in (each.max(), each.min())]
    if not isinstance(array, np.ndarray):  # One wait for the device is enough.
        ends = move(np.concatenate([end.reshape(1) for end in ends]), None)
    largest = np.abs(ends).max()
    return None if not largest < inf else int(np.frexp(largest)[1]) if largest else -inf


def _bring(array: Array, exponent: Exponent | None, ceiling: int) -> Exponent:
    if exponent is None:  # Infinities and NaN stay, and the finite elements set the scale.
        finite = [np.where(np.isfinite(each), each, 0) for each in _parts(array)]
        exponent = max(_measure(each) or 0 for each in finite)
        exponent = ceiling if exponent == -inf else exponent
    if exponent > -inf:
        for each in _parts(array):
            shift(each, ceiling - int(exponent))
    return exponent - ceiling


def _parts(array: Array) -> list[Array]:
    """Real views that cover the array."""
    if array.dtype.kind != "c":
        return [array]
    if array.flags.c_contiguous:
        return [array.reshape(-1).view(array.real.dtype)]
    return [array.real, array.imag]
