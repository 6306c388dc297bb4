"""Tiny problems in NumPy, to the same bits as the scalar tile.

A script that makes a few small calls then loads no kernels, and gets the answers that it would
have got from them.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.views import view_by_strides
from einfold.planner.cpu.nest import SUMMED
from einfold.planner.lowering import Schedule


def run(schedule: Schedule, operands: Sequence[Array], result: Array) -> None:
    """Run a schedule for which `is_tiny` holds."""
    sizes = schedule.problem.sizes
    tensors = {
        tensor.number: (view_by_strides(array, tensor.strides, sizes), tuple(tensor.strides))
        for tensor, array in zip(schedule.problem.operands, operands)
    }
    for step, stage in zip(schedule.steps, schedule.code.stages):
        # The tile's table has the first summed label fastest.
        summed = [axis.label for axis in reversed(stage.nests[0].tiling.groups[SUMMED])]
        labels = [*summed, *step.layout]
        factors = [_spread(*tensors.pop(number), labels) for number in step.pairing.inputs]
        left, right = (*factors, np.ones((), result.dtype))[:2]
        shape = [prod(sizes[label] for label in summed), *(sizes[label] for label in step.layout)]
        with np.errstate(all="ignore"):
            tensors[step.pairing.result] = _sum_of_products(left, right, shape), step.layout
    ((value, layout),) = tensors.values()
    view_by_strides(result, {label: schedule.result[label] for label in layout}, sizes)[...] = value


def _spread(array: Array, own: Sequence[int], labels: Sequence[int]) -> Array:
    """An array with an axis for each of `labels`, of length 1 for those it lacks."""
    ordered = array.transpose([own.index(label) for label in labels if label in own])
    return ordered[(*(slice(None) if label in own else None for label in labels), ...)]


def _sum_of_products(left: Array, right: Array, shape: Sequence[int]) -> Array:
    """Each product is rounded, then added to a running sum that starts at zero."""
    if left.dtype.kind != "c":
        terms = np.multiply(left, right).reshape(shape)
        return np.add(
            np.zeros((), terms.dtype), np.add.accumulate(terms, dtype=terms.dtype)[-1, ...]
        )
    (rr, ri), (ir, ii) = (
        [_sum_of_products(a, b, shape) for b in (right.real, right.imag)]
        for a in (left.real, left.imag)
    )
    total = np.empty(shape[1:], left.dtype)
    total.real, total.imag = rr - ii, ri + ir
    return total
