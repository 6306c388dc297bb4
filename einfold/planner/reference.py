"""Lowering for the `numpy` backend: every step is a sum, a product or one `matmul`."""

from itertools import pairwise
from math import prod

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.lowering import Problem, Schedule, Step, Strides, dense_strides
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import SUM_PRODUCT

# BLAS adds terms one after another, which loses digits on a very long sum. Cutting the sum into
# pieces of this many terms, and adding those in pairs, keeps the accuracy of `numpy.sum`.
TERMS_PER_PIECE = 1024
TERMS_PER_BLOCK = 2**15  # Of another semiring. They are multiplied at once, and fit a cache.
_BLOCKS_ALIVE = 4  # The products, and the temporaries of a logarithm of summed exponentials.
_ELEMENTS_UNFOLDED = 2**15  # Enough to hide the cost of a NumPy call.
_UFUNC_BUFFER = 8192  # Elements of each input that a ufunc may copy at a time.


def lower(problem: Problem) -> Schedule:
    """Its `code` is None, or the extents of the blocks in which its one step runs."""
    extents = _unfolding_block(problem)
    if extents is None:
        return _lower_whole(problem)
    block = _lower_whole(problem._replace(sizes=extents))
    (step,) = block.steps
    # A piece of an axis never merges with its neighbour, so each input may be copied.
    copies = sum(prod(extents[label] for label in t.strides) for t in problem.operands)
    return Schedule(
        problem,
        (step._replace(kernel=f"{step.kernel}, a piece at a time"),),
        problem.result or dense_strides(step.layout, problem.sizes),
        block.peak_bytes + copies * problem.dtype.itemsize,
        extents,
    )


def _unfolding_block(problem: Problem) -> list[int] | None:
    """Making a matrix of overlapping windows unfolds them, so it is done a piece at a time."""
    if len(problem.pairings) > 1:
        return None
    extents, summed = list(problem.sizes), problem.pairings[0].summed
    for tensor in problem.operands:
        strides = tensor.strides
        span = 1 + sum(abs(stride) * (problem.sizes[n] - 1) for n, stride in strides.items())
        if prod(problem.sizes[label] for label in strides) > span:
            while prod(extents[label] for label in strides) > _ELEMENTS_UNFOLDED:
                label = max(strides, key=lambda n: (extents[n] > 1, n not in summed, extents[n]))
                extents[label] = divide_up(extents[label], 2)
    return None if extents == list(problem.sizes) else extents


def _lower_whole(problem: Problem) -> Schedule:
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

    def gathered_bytes(strides: Strides, *sides: Labels) -> int:
        """`matmul` copies a matrix that BLAS cannot step through, unless it meets a vector."""
        steps = sorted(strides[side[-1]] for side in sides if side)
        return 0 if steps[0] == 1 and steps.count(1) == 1 else nbytes(sum(sides, ()))

    steps = []
    tensors = {tensor.number: tensor.strides for tensor in problem.operands}
    held: dict[int, int] = {}
    live = peak = 0
    for pairing in problem.pairings:
        batch, rows, columns, summed = pairing.batch, pairing.rows, pairing.columns, pairing.summed
        left, *right = map(tensors.pop, pairing.inputs)
        inputs = list(zip((left, *right), (rows, columns)))
        if problem.semiring == SUM_PRODUCT and not right:
            is_dense = left == dense_strides(rows + summed, problem.sizes)
            kernel, copies = "sum", 0 if is_dense else nbytes(rows + summed)
        elif problem.semiring == SUM_PRODUCT and summed:
            kernel = "matmul"
            copies = _halves_bytes(problem, pairing) + sum(
                copied_bytes(strides, batch, own, summed)
                or gathered_bytes(strides, own, summed) * bool(rows and columns)
                for strides, own in inputs
            )
        else:
            kernel = "broadcast and reduce, in blocks" if summed else "multiply"
            most = _BLOCKS_ALIVE * TERMS_PER_BLOCK if summed else 2 * _UFUNC_BUFFER
            copies = (
                min(_BLOCKS_ALIVE * pairing.terms(problem.sizes), most) * problem.dtype.itemsize
            )
            copies += sum(copied_bytes(strides, batch, own, summed) for strides, own in inputs)
            copies += _halves_bytes(problem, pairing)
        steps.append(Step(pairing, kernel, pairing.kept, None))
        tensors[pairing.result] = dense_strides(pairing.kept, problem.sizes)
        held[pairing.result] = nbytes(pairing.kept)
        live += held[pairing.result]
        peak = max(peak, live + copies)
        live -= sum(held.pop(tensor, 0) for tensor in pairing.inputs)
    result = problem.result or dense_strides(steps[-1].layout, problem.sizes)
    return Schedule(problem, tuple(steps), result, peak)


def _halves_bytes(problem: Problem, pairing: Pairing) -> int:
    """Each halving of a long sum keeps one half's result while the other's is made."""
    batch, rows, columns, terms = (
        prod([problem.sizes[label] for label in group])
        for group in (pairing.batch, pairing.rows, pairing.columns, pairing.summed)
    )
    if problem.semiring == SUM_PRODUCT:
        halvings = ((terms - 1) // max(TERMS_PER_PIECE, rows * columns)).bit_length()
        elements = batch * rows * columns * (halvings + (halvings > 0))
    else:  # The longest side is halved first, so the others shrink with the sum.
        lengths = [terms >> level for level in range(terms.bit_length() - 1)]
        elements = sum(min(batch, n) * min(rows, n) * min(columns, n) for n in lengths)
    return elements * problem.dtype.itemsize
