"""What takes time in a sliced run apart from its arithmetic."""

from typing import NamedTuple

from einfold.planner.lowering import Problem
from einfold.planner.semiring import SUM_PRODUCT


class Overheads(NamedTuple):
    """Times, in the multiply-adds that could be done meanwhile."""

    per_chunk: int
    per_step: int
    per_buffered_chunk: int
    per_buffered_element: int
    per_chunk_on_disk: int


# At 1e11 multiply-adds a second: 5 microseconds of Python, 0.1 to start a nest, 3 and a nanosecond
# an element for a copy, and 5 milliseconds for the calls of a storage library.
CPU = Overheads(500_000, 10_000, 300_000, 100, 5 * 10**8)
# At 2e13 a second: 20 microseconds, 3 for a launch, 100 and 0.2 nanoseconds an element for an
# upload, and the same for storage.
GPU = Overheads(4 * 10**8, 6 * 10**7, 2 * 10**9, 4_000, 10**11)


def overheads_of(is_gpu: bool) -> Overheads:
    return GPU if is_gpu else CPU


def longest_chunk(problem: Problem, backend: str) -> int:
    """The terms that take a second or two: the most between two chances to save or stop a run."""
    dtype, terms = problem.dtype, 10**13 if backend == "cuda" else 10**11
    has_blas = problem.semiring == SUM_PRODUCT and dtype.char in "fdFDe"
    if problem.semiring.add == "logaddexp" or (backend == "numpy" and not has_blas):
        return terms // 50
    return terms // 4 if dtype.kind == "c" or dtype.char in "lLqQ" else terms
