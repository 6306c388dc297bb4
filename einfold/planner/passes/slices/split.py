"""A problem split into stages: subtrees that run inside the same loops over sliced labels."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.slices.boxes import followers
from einfold.planner.passes.slices.overheads import Overheads

Widths = Mapping[int, int]
"""For each sliced label, how many of its indices a chunk covers. The labels are in the order of
their loops, outermost first."""

MOST_NESTED = 64
"""With more loops than this, which no run would finish, every repeated step is in the innermost."""


class Limits(NamedTuple):
    """What slicing must hold a problem to. None is no limit."""

    nbytes: int | None = None
    """The most working memory."""
    max_size: int | None = None
    """The most elements in an intermediate."""
    time_limit: float | None = None
    """For all of planning. After a share of it, slicing stops improving its first choices."""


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
    interiors: Mapping[int, range] = {}
    """For the labels of padded windows, the indices at which no read leaves its axis."""
    grains: Mapping[int, Mapping[int, int]] = {}
    """By tensor on disk, how many indices of each label are stored in one block."""
    is_streamed: bool = False
    """Whether the buffered operands and the result are on the host, and the kernels are not."""
    is_rescaled: bool = False
    """Whether tensors are kept in range by powers of two, which the run adds up."""
    small: frozenset[int] = frozenset()
    """Operands that the device's own lowering then brings into range, in copies."""

    @property
    def kept(self) -> Labels:
        return self.problem.pairings[-1].kept

    def loops(self, widths: Widths) -> dict[int, int]:
        """The same widths with the result's labels outermost, to add up one sum at a time."""
        kept = self.kept
        return {label: widths[label] for label in sorted(widths, key=lambda n: n not in kept)}

    def narrowest(self, labels: Iterable[int]) -> dict[int, int]:
        """The least width of each label. A window's padding stays within the chunks at its ends,
        because each chunk that meets it needs a schedule of its own."""
        widths = dict.fromkeys(labels, 1)
        for label in self.interiors.keys() & widths.keys():
            size, interior = self.problem.sizes[label], self.interiors[label]
            widths[label] = min(max(interior.start, size - interior.stop, 1), size)
        return widths


def runs_by_level(sizes: Sequence[int], widths: Widths) -> list[int]:
    """How often something runs that is inside no loop, inside the outermost, and so on."""
    return [1, *accumulate((divide_up(sizes[n], width) for n, width in widths.items()), mul)]


def levels_of(problem: Problem, widths: Widths) -> dict[int, int]:
    """For each tensor, the number of loops down to the innermost one that changes it."""
    following = followers(problem.pairings)
    of_label = {
        moved: level if len(widths) <= MOST_NESTED else len(widths)
        for level, label in enumerate(widths, 1)
        for moved in (label, *following.get(label, ()))
    }
    levels = {
        tensor.number: max([of_label.get(label, 0) for label in tensor.strides], default=0)
        for tensor in problem.operands
    }
    for pairing in problem.pairings:
        levels[pairing.result] = max(levels[number] for number in pairing.inputs)
    return levels


def split(
    problem: Problem, widths: Widths, overheads: Overheads
) -> list[tuple[int, tuple[Pairing, ...]]]:
    """The stages with their levels, each after those that it reads. A subtree that is quicker to
    repeat than to start by itself stays in the stage that reads it."""
    levels, runs = levels_of(problem, widths), runs_by_level(problem.sizes, widths)
    in_chunk = [widths.get(label, size) for label, size in enumerate(problem.sizes)]
    work: dict[int, int] = {}
    for step in problem.pairings if len(widths) > 1 else ():
        below = sum(work.get(n, 0) for n in step.inputs if levels[n] == levels[step.result])
        work[step.result] = below + step.terms(in_chunk) + overheads.per_step

    stages: list[tuple[int, list[Pairing]]] = []
    readers: dict[int, tuple[int, tuple[int, list[Pairing]]]] = {}  # Their levels and stages.
    for step in reversed(problem.pairings):
        level = levels[step.result]
        above, stage = readers.get(step.result, (-1, (0, [])))
        saved = work.get(step.result, 0) * (runs[stage[0]] - runs[level])
        if above != level and (above < 0 or not level or saved > overheads.per_chunk * runs[level]):
            stages.append(stage := (level, []))
        stage[1].append(step)
        readers |= dict.fromkeys(step.inputs, (level, stage))
    return [(level, tuple(reversed(steps))) for level, steps in reversed(stages)]


def subproblem(
    problem: Problem, pairings: Sequence[Pairing], known: Mapping[int, Tensor]
) -> Problem:
    """Some of a problem's steps, which read those of the `known` tensors that they name."""
    made = {pairing.result for pairing in pairings}
    inputs = sorted(n for pairing in pairings for n in pairing.inputs if n not in made)
    return problem._replace(operands=tuple(known[n] for n in inputs), pairings=tuple(pairings))
