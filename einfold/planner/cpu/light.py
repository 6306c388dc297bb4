"""Light products: pairs of operands that take less time to multiply than to plan in Python.

`executor.cpu.kernels.drafts` plans them in machine code instead, until one recurs often enough to
earn a tuned plan. A caller must not see the change, so both planners take the result's layout and
the order of the sum from the rules here, and every sum is one chain of multiply-adds.

The rules are integer arithmetic with no branches, so they work on the words of compiled code too.
"""

from math import prod
from typing import Any, NamedTuple, TypeAlias

from einfold.planner.bind import Labels
from einfold.planner.cpu.machine import Isa
from einfold.planner.lowering import Problem, Strides, dense_strides
from einfold.planner.semiring import SUM_PRODUCT

Integer: TypeAlias = Any
"""An `int`, or a `Word` of compiled code."""

LIGHT_DTYPES = "fdFD"
TINY_TERMS = 1024
"""Up to here a problem runs on scalar tiles, whose bits NumPy can reproduce."""
# These keep the rules to the products on which they cost a tuned plan nothing to speak of.
_MOST_VECTOR_TERMS = 2**23  # About a millisecond, which is what planning takes.
_MOST_VECTORS = 2**16  # In any one tensor. Larger ones need prefetching.
_LONGEST_SUM = 512
_SHORT_SUM, _NARROW_SIDE = 16, 8  # A long sum into a narrow result suits dot tiles better.
_TRANSPOSE = 3  # Cycles per vector. Copying one takes 2, and gathering one 1 for each lane.


class Side(NamedTuple):
    """One operand of a matrix product, as a candidate for the tiles' vectors."""

    kept: Integer
    """How many positions it gives the result."""
    kept_run: Integer
    """How many of them are neighbours in its memory."""
    summed_run: Integer


class Costs(NamedTuple):
    """The product's cycles, by how the vectors are read from one side."""

    copy: Integer
    transpose: Integer
    gather: Integer

    @property
    def least(self) -> Integer:
        return _smaller(self.copy, _smaller(self.transpose, self.gather))


def is_light(
    first: Side, second: Side, summed: Integer, batches: Integer, lanes: Integer
) -> Integer:
    """Whether a product that is not tiny follows the rules."""
    rows, columns = first.kept, second.kept
    narrowest, most = _smaller(rows, columns), lanes * _MOST_VECTORS // batches
    runs = _smaller(*(side.kept_run * side.summed_run for side in (first, second)))
    return (
        (summed > 1)
        & (summed <= _LONGEST_SUM)
        & ((narrowest >= _NARROW_SIDE) | (narrowest > 1) & (summed <= _SHORT_SUM))
        # Small or scattered matrices suit vectors along their batch better.
        & ((batches <= 1) | (narrowest >= _NARROW_SIDE) & (runs >= _NARROW_SIDE))
        & (rows * columns <= most)
        & (rows * summed <= most)
        & (columns * summed <= most)
        & (rows * columns * summed <= lanes * _MOST_VECTOR_TERMS // batches)
    )


def costs(side: Side, rows: Integer, summed: Integer, lanes: Integer, parts: Integer) -> Costs:
    """What vectors along `side` cost, beside `rows` of the other. Complex has two `parts`."""
    tiles = rows * (summed * parts + 3) // 2
    whole = _vectors(side.kept, side.kept, lanes)
    squares = _vectors(summed, side.summed_run, lanes)
    # Loading the rows costs as much as one more vector, which counts against a narrow side.
    return Costs(
        tiles + _vectors(side.kept, side.kept_run, lanes) * (tiles + summed * 2),
        tiles + whole * (tiles + squares * lanes * _TRANSPOSE),
        tiles + whole * (tiles + summed * lanes),
    )


def prefers_first(first: Costs, second: Costs) -> Integer:
    """Whether the vectors run along the first operand. The second gives `tensordot` the C order
    that its callers often go on to need, so it is favoured by an eighth."""
    return first.least * 9 < second.least * 8


def settle(problem: Problem, isa: Isa) -> Problem | None:
    """A light problem with its result's strides, and its summed labels fastest first."""
    (pairing, *later), sizes = problem.pairings, problem.sizes
    if (
        later
        or len(pairing.inputs) != 2
        or problem.result is not None
        or problem.semiring != SUM_PRODUCT
        or problem.dtype.char not in LIGHT_DTYPES
        or any(tensor.dtype != problem.dtype for tensor in problem.operands)
    ):
        return None

    def volume(labels: Labels) -> int:
        return prod([sizes[label] for label in labels])

    def run(labels: Labels, strides: Strides) -> int:
        length = 1
        for label in labels:
            if strides[label] != length:
                break
            length *= sizes[label]
        return length

    lanes, parts = isa.lanes(problem.dtype), 1 + (problem.dtype.kind == "c")
    rows, columns, terms = map(volume, (pairing.rows, pairing.columns, pairing.summed))
    by_number = {tensor.number: tensor.strides for tensor in problem.operands}
    a, b = (by_number[number] for number in pairing.inputs)
    summed = _fastest_first(pairing.summed, a if rows >= columns else b)
    problem = problem._replace(pairings=(pairing._replace(summed=summed),))
    if pairing.terms(sizes) <= TINY_TERMS:
        return problem._replace(result=dense_strides(pairing.kept, sizes))
    own_a, own_b = _fastest_first(pairing.rows, a), _fastest_first(pairing.columns, b)
    first = Side(rows, run(own_a, a), run(summed, a))
    second = Side(columns, run(own_b, b), run(summed, b))
    if not is_light(first, second, terms, volume(pairing.batch), lanes):
        return None
    swaps = prefers_first(
        costs(first, columns, terms, lanes, parts), costs(second, rows, terms, lanes, parts)
    )
    fastest_first = own_a + own_b if swaps else own_b + own_a
    return problem._replace(result=dense_strides(pairing.batch + fastest_first[::-1], sizes))


def _fastest_first(labels: Labels, strides: Strides) -> Labels:
    """Of equals the last comes first, as in a draft."""
    return tuple(sorted(labels, key=lambda label: -abs(strides[label])))[::-1]


def _vectors(count: Integer, run: Integer, lanes: Integer) -> Integer:
    return count // run * ((run + lanes - 1) // lanes)


def _smaller(a: Integer, b: Integer) -> Integer:
    return b + (a - b) * (a < b)
