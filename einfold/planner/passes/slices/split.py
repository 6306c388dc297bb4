"""A problem split into what no slice changes and what one chunk does."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Strides, Tensor, dense_strides, layout_of
from einfold.planner.pairing import Pairing

Widths = Mapping[int, int]
"""For each sliced label, how many of its indices a chunk covers."""


class Limits(NamedTuple):
    """What slicing must hold a problem to. None is no limit."""

    nbytes: int | None = None
    """The most working memory."""
    max_size: int | None = None
    """The most elements in an intermediate."""


class Sliceable(NamedTuple):
    """A whole problem, and how its arrays reach the device."""

    problem: Problem
    """Its result always has strides."""
    promoted: DType
    """What the operands are rounded to, which may be narrower than the dtype they are read in."""
    buffered: frozenset[int] = frozenset()
    """Operands that are copied to a buffer a chunk at a time, to convert or to upload them."""
    buffers_result: bool = False
    """Whether the result is copied from a buffer a chunk at a time, to round or to download it."""
    is_layout_free: bool = False
    """Whether the result's labels may be put in another order."""
    whole: frozenset[int] = frozenset()
    """Labels that must not be sliced."""
    copied: frozenset[int] = frozenset()
    """Operands that would be buffered, but are small enough to be copied whole, once."""

    @property
    def kept(self) -> Labels:
        return self.problem.pairings[-1].kept

    def loops(self, sliced: Iterable[int]) -> list[int]:
        """The sliced labels, outermost first. The result's lead, to add up one sum at a time."""
        kept = self.kept
        return sorted(sliced, key=lambda label: (label not in kept, label))


def unsliceable(network: Network) -> frozenset[int]:
    """The labels that a slice cannot fix by an offset alone."""
    in_windows = (label for window in network.windows for label in (window.axis, *window.labels))
    return frozenset((*in_windows, *network.spread))


def axes_of(strides: Strides) -> Labels:
    """The labels that move through memory, slowest first."""
    return tuple(label for label in layout_of(strides) if strides[label])


def packed(strides: Strides, sizes: Sequence[int]) -> dict[int, int]:
    """The strides of a copy without gaps."""
    return dict.fromkeys(strides, 0) | dense_strides(axes_of(strides), sizes)


def sizes_within(sizes: Sequence[int], extents: Widths) -> tuple[int, ...]:
    return tuple(extents.get(label, size) for label, size in enumerate(sizes))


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


def subproblem(
    problem: Problem, pairings: Sequence[Pairing], known: Mapping[int, Tensor]
) -> Problem:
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
