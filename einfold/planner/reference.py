"""Lowering for the `numpy` backend: every step is a sum, a product or one `matmul`."""

from math import prod

from einfold.planner.lowering import Problem, Schedule, Step, dense_strides


def lower(problem: Problem) -> Schedule:
    """Each result is laid out as batch, rows, columns, which is how `matmul` returns it."""

    def nbytes(labels: tuple[int, ...]) -> int:
        return prod([problem.sizes[label] for label in labels]) * problem.dtype.itemsize

    steps = []
    held: dict[int, int] = {}
    live = peak = 0
    for pairing in problem.pairings:
        kernel = "sum" if len(pairing.inputs) == 1 else "matmul" if pairing.summed else "multiply"
        steps.append(Step(pairing, kernel, pairing.kept, None))
        held[pairing.result] = nbytes(pairing.kept)
        live += held[pairing.result]
        # At worst each input is copied to make it a stack of matrices.
        sides = (pairing.rows, pairing.columns)[: len(pairing.inputs)]
        peak = max(peak, live + sum(nbytes(pairing.batch + s + pairing.summed) for s in sides))
        live -= sum(held.pop(tensor, 0) for tensor in pairing.inputs)
    result = problem.result or dense_strides(steps[-1].layout, problem.sizes)
    return Schedule(problem, tuple(steps), result, peak)
