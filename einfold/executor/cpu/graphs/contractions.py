"""A graph's contraction as a problem for the CPU's planner."""

from einfold.executor.cpu.backend import cpu_problem
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planner import summary_of
from einfold.executor.host import worker_count
from einfold.planner.bind import Labels
from einfold.planner.cpu.problem import CpuProblem
from einfold.planner.graphs.operations import Access, Contraction, Operation
from einfold.planner.lowering import Problem, Tensor, layout_of
from einfold.planner.pairing import Pairing


def problem_of(operation: Operation, workers: int) -> tuple[CpuProblem, Family]:
    """Its sizes are those of a piece, so some may be 1. Such labels are left out."""
    contraction: Contraction = operation.function
    sizes, result = operation.sizes, operation.result

    def strides(access: Access, labels: Labels) -> dict[int, int]:
        return {n: access.strides[n] // access.dtype.itemsize for n in labels if sizes[n] > 1}

    def trimmed(step: Pairing) -> Pairing:
        groups = step.batch, step.rows, step.columns, step.summed
        batch, rows, columns, summed = (tuple(n for n in x if sizes[n] > 1) for x in groups)
        return Pairing(step.inputs, step.result, batch, rows, columns, summed)

    problem = Problem(
        sizes,
        tuple(
            Tensor(number, strides(access, term), access.dtype)
            for number, (access, term) in enumerate(zip(operation.operands, contraction.terms))
        ),
        tuple(map(trimmed, contraction.pairings)) if 1 in sizes else contraction.pairings,
        result.dtype,
        strides(result, contraction.pairings[-1].kept) if result.strides else None,
        "highest",
        contraction.semiring,
        contraction.alpha != 1 or contraction.adds,
    )
    return cpu_problem(problem, workers)


def best_layout(operation: Operation) -> Labels:
    """The labels of a result that has no strides yet, as the planner would lay them out."""
    steps, _ = summary_of(problem_of(operation, worker_count())[0])
    return layout_of(dict(steps[-1][2]))
