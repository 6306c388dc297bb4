"""Lowering for the `numpy` backend: every step is a sum, a product or one `matmul`."""

from itertools import pairwise
from math import prod

from einfold.planner.bind import Labels
from einfold.planner.lowering import Problem, Schedule, Step, Strides, dense_strides
from einfold.planner.semiring import SUM_PRODUCT


def lower(problem: Problem) -> Schedule:
    """Each result is laid out as batch, rows, columns, which is how `matmul` returns it."""

    def nbytes(labels: Labels) -> int:
        return prod([problem.sizes[label] for label in labels]) * problem.dtype.itemsize

    def copied_bytes(strides: Strides, *groups: Labels) -> int:
        """Making an input a stack of matrices copies it, unless each group merges into one axis."""
        merges = all(
            strides[outer] == strides[inner] * problem.sizes[inner]
            for group in groups
            for outer, inner in pairwise(group)
        )
        return 0 if merges else nbytes(tuple(strides))

    steps = []
    tensors = {tensor.number: tensor.strides for tensor in problem.operands}
    held: dict[int, int] = {}
    live = peak = 0
    for pairing in problem.pairings:
        batch, rows, columns, summed = pairing.batch, pairing.rows, pairing.columns, pairing.summed
        left, *right = map(tensors.pop, pairing.inputs)
        if right:
            kernel = "matmul" if summed else "multiply"
            copies = copied_bytes(left, batch, rows, summed) + copied_bytes(
                right[0], batch, summed, columns
            )
        else:
            kernel, copies = "sum", copied_bytes(left, rows + summed)
        if problem.semiring != SUM_PRODUCT:
            kernel = "broadcast and reduce, in blocks"
        steps.append(Step(pairing, kernel, pairing.kept, None))
        tensors[pairing.result] = dense_strides(pairing.kept, problem.sizes)
        held[pairing.result] = nbytes(pairing.kept)
        live += held[pairing.result]
        peak = max(peak, live + copies)
        live -= sum(held.pop(tensor, 0) for tensor in pairing.inputs)
    result = problem.result or dense_strides(steps[-1].layout, problem.sizes)
    return Schedule(problem, tuple(steps), result, peak)
