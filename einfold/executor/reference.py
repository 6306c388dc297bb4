"""The `numpy` backend: views and `matmul`. The readable reference for the compiled ones."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from types import ModuleType

import numpy as np

from einfold.executor.backend import Array, ArrayForm
from einfold.executor.host import memory_bytes
from einfold.executor.interruption import look
from einfold.executor.sums import add_up
from einfold.executor.views import view_by_strides
from einfold.planner import reference
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import SUM_PRODUCT, Semiring

_TERMS_PER_CALL, _TERMS_PER_CALL_WITHOUT_BLAS = 2**32, 2**26  # A tenth of a second or so.


class ReferenceRunner:
    """Runs a schedule one NumPy call at a time."""

    nbytes = 0

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._sizes = schedule.problem.sizes

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> None:
        problem = self._schedule.problem
        tensors = {
            tensor.number: (
                view_by_strides(array, tensor.strides, self._sizes),
                tuple(tensor.strides),
            )
            for tensor, array in zip(problem.operands, operands)
        }
        kept = problem.pairings[-1].kept
        target = view_by_strides(result, {n: self._schedule.result[n] for n in kept}, self._sizes)
        with np.errstate(all="ignore"):  # As in `numpy.einsum`, overflow is silent.
            if self._schedule.code:
                self._run_in_blocks(tensors, target)
                return
            for pairing in problem.pairings:
                value = self._contract(pairing, *(tensors.pop(n) for n in pairing.inputs))
                shape = [self._sizes[label] for label in pairing.kept]
                tensors[pairing.result] = (value.reshape(shape), pairing.kept)
        target[...] = tensors[pairing.result][0]

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> None:
        return None

    def _run_in_blocks(self, tensors: Mapping[int, tuple[Array, Labels]], target: Array) -> None:
        problem, extents = self._schedule.problem, self._schedule.code
        (pairing,), add = problem.pairings, getattr(np, problem.semiring.add)
        labels = pairing.kept + pairing.summed
        for starts in product(*(range(0, self._sizes[n], extents[n]) for n in labels)):
            spans = {n: slice(start, start + extents[n]) for n, start in zip(labels, starts)}
            *inputs, (block, _) = (
                (array[(*map(spans.get, own), ...)], own)
                for array, own in (
                    *map(tensors.__getitem__, pairing.inputs),
                    (target, pairing.kept),
                )
            )
            value = self._contract(pairing, *inputs).reshape(block.shape)
            block[...] = add(block, value) if any(starts[block.ndim :]) else value

    def _contract(self, pairing: Pairing, *inputs: tuple[Array, Labels]) -> Array:
        left = _matrices(*inputs[0], pairing.batch, pairing.rows, pairing.summed)
        semiring = self._schedule.problem.semiring
        if len(inputs) == 2:
            right = _matrices(*inputs[1], pairing.batch, pairing.summed, pairing.columns)
        elif semiring == SUM_PRODUCT:
            return _sum_last_axis(left)
        else:
            right = np.broadcast_to(left.dtype.type(semiring.one), (1, left.shape[-1], 1))
        if not pairing.summed:
            return getattr(np, semiring.multiply)(left, right, order="C")
        if semiring == SUM_PRODUCT:
            return _matmul(left, right)
        result = np.empty((*left.shape[:2], right.shape[2]), left.dtype)
        _matmul_in_blocks(semiring, left, right, result)
        return result


def _matrices(array: Array, labels: Labels, *groups: Labels) -> Array:
    """The array with one axis for each group."""
    order = [labels.index(label) for group in groups for label in group]
    lengths = dict(zip(labels, array.shape))
    return array.transpose(order).reshape([prod(map(lengths.__getitem__, g)) for g in groups])


def _sum_last_axis(array: Array) -> Array:
    # NumPy adds in pairs only along a contiguous axis.
    return np.ascontiguousarray(array).sum(-1, dtype=array.dtype)


def _matmul(left: Array, right: Array) -> Array:
    terms = left.shape[-1]
    # Halving a sum costs a pass over its result, so a large result takes longer pieces.
    if terms <= max(reference.TERMS_PER_PIECE, left.shape[-2] * right.shape[-1]):
        return _matmul_in_bands(left, right)
    half = terms // 2
    return _matmul(left[..., :half], right[:, :half]) + _matmul(left[..., half:], right[:, half:])


def _matmul_in_bands(left: Array, right: Array, out: Array | None = None) -> Array:
    """Nothing interrupts a call of `matmul`, so a long one is halved along its result."""
    sides = len(left), left.shape[1], right.shape[2]
    most = _TERMS_PER_CALL if left.dtype.char in "fdFD" else _TERMS_PER_CALL_WITHOUT_BLAS
    if prod(sides) * left.shape[2] <= most or max(sides) == 1:
        look()
        return np.matmul(left, right, out=out)
    out = np.empty(sides, left.dtype) if out is None else out
    axis = 0 if sides[0] > 1 else 1 if sides[1] >= sides[2] else 2
    for half in slice(sides[axis] // 2), slice(sides[axis] // 2, None):
        batch, rows, columns = (half if at == axis else slice(None) for at in range(3))
        _matmul_in_bands(left[batch, rows], right[batch, :, columns], out[batch, rows, columns])
    return out


def _matmul_in_blocks(semiring: Semiring, left: Array, right: Array, out: Array) -> None:
    """Halve the longest side of the product until it is small enough to form."""
    batch, rows, _, terms = sides = (*out.shape, left.shape[-1])
    longest = max(sides)
    first, second = halves = slice(longest // 2), slice(longest // 2, None)
    if prod(sides) <= reference.TERMS_PER_BLOCK:
        multiply = getattr(np, semiring.multiply)
        products = multiply(left[:, :, None], right.swapaxes(1, 2)[:, None], order="C")
        out[...] = add_up(semiring, products, -1)
    elif longest == terms:
        other = np.empty_like(out)
        _matmul_in_blocks(semiring, left[..., first], right[:, first], out)
        _matmul_in_blocks(semiring, left[..., second], right[:, second], other)
        getattr(np, semiring.add)(out, other, out=out)
    else:
        for half in halves:
            if longest == batch:
                _matmul_in_blocks(semiring, left[half], right[half], out[half])
            elif longest == rows:
                _matmul_in_blocks(semiring, left[:, half], right, out[:, half])
            else:
                _matmul_in_blocks(semiring, left, right[..., half], out[..., half])


class ReferenceBackend:
    """The only backend for object and long double operands."""

    name = "numpy"
    device: int | None = None
    arrays: ModuleType = np
    capacity = memory_bytes()
    scales_and_conjugates = False

    def storage_dtype(self, dtype: DType) -> DType:
        return working_dtype(dtype)

    def converts(self, given: DType, dtype: DType) -> bool:
        return False

    def lower(self, problem: Problem) -> Schedule:
        return reference.lower(problem)

    def load(self, schedule: Schedule) -> ReferenceRunner:
        return ReferenceRunner(schedule)
