"""A problem split into what no slice changes and what one pass does.

A slice fixes each sliced label at one index. A pass runs a box of neighbouring slices at once,
which keeps matrix products from turning into products of vectors.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Strides, Tensor, dense_strides, layout_of
from einfold.planner.pairing import Pairing

Widths = Mapping[int, int]
"""For each sliced label, how many of its indices a pass covers."""


class Sliceable(NamedTuple):
    """A whole problem, and how its arrays reach the device."""

    problem: Problem
    """Its result has strides."""
    promoted: DType
    """What the operands are rounded to, which may be narrower than the dtype they are read in."""
    staged: frozenset[int] = frozenset()
    """Operands that are copied to a buffer piece by piece, to convert or to upload them."""
    stages_result: bool = False
    """Whether the result is copied from a buffer piece by piece, to round or to download it."""
    is_layout_free: bool = False
    """Whether the result's labels may be put in another order."""
    whole: frozenset[int] = frozenset()
    """Labels that must not be sliced."""
    copied: frozenset[int] = frozenset()
    """Operands that would be staged, but are small enough to be copied whole, once."""

    @property
    def kept(self) -> Labels:
        return self.problem.pairings[-1].kept

    def loops(self, sliced: Iterable[int]) -> list[int]:
        """Outermost first. The result's labels lead, so that one sum is under way at a time."""
        kept = self.kept
        return sorted(sliced, key=lambda label: (label not in kept, label))


def axes_of(strides: Strides) -> Labels:
    """The labels that move through memory, slowest first."""
    return tuple(label for label in layout_of(strides) if strides[label])


def packed(strides: Strides, sizes: Sequence[int]) -> dict[int, int]:
    """The strides of a copy without gaps."""
    return dict.fromkeys(strides, 0) | dense_strides(axes_of(strides), sizes)


def sizes_within(sizes: Sequence[int], extents: Widths) -> tuple[int, ...]:
    return tuple(extents.get(label, size) for label, size in enumerate(sizes))


def turns(size: int, width: int) -> int:
    """How many passes cover a label."""
    return -(-size // width)


def split(
    problem: Problem, sliced: Collection[int]
) -> tuple[list[tuple[Pairing, ...]], tuple[Pairing, ...]]:
    """The subtrees that have no sliced label, and the steps that are repeated."""
    if not sliced:
        return [], problem.pairings
    varies = {t.number for t in problem.operands if any(label in sliced for label in t.strides)}
    for pairing in problem.pairings:
        if not varies.isdisjoint(pairing.inputs):
            varies.add(pairing.result)
    roots: dict[int, int] = {}
    subtrees: dict[int, list[Pairing]] = {}
    for pairing in reversed(problem.pairings):
        if pairing.result not in varies:
            root = roots.get(pairing.result, pairing.result)
            roots |= dict.fromkeys(pairing.inputs, root)
            subtrees.setdefault(root, []).append(pairing)
    once = [tuple(reversed(steps)) for steps in reversed(subtrees.values())]
    return once, tuple(pairing for pairing in problem.pairings if pairing.result in varies)


def part_of(problem: Problem, pairings: Sequence[Pairing], known: Mapping[int, Tensor]) -> Problem:
    """Some of a problem's steps, which read those of the `known` tensors that they name."""
    made = {pairing.result for pairing in pairings}
    inputs = [known[n] for pairing in pairings for n in pairing.inputs if n not in made]
    return problem._replace(operands=tuple(inputs), pairings=tuple(pairings))


def restrict(problem: Problem, extents: Widths) -> Problem:
    """The problem over a box of indices. A label that is left with one index disappears."""
    fixed = {label for label, extent in extents.items() if extent == 1}

    def free(labels: Iterable[int]) -> Labels:
        return tuple(label for label in labels if label not in fixed)

    def free_strides(strides: Strides) -> Strides:
        return {label: strides[label] for label in free(strides)}

    return problem._replace(
        sizes=sizes_within(problem.sizes, extents),
        operands=tuple(t._replace(strides=free_strides(t.strides)) for t in problem.operands),
        pairings=tuple(
            step._replace(
                batch=free(step.batch),
                rows=free(step.rows),
                columns=free(step.columns),
                summed=free(step.summed),
            )
            for step in problem.pairings
        ),
        result=None if problem.result is None else free_strides(problem.result),
    )
