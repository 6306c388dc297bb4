"""A GPU's groups: a piece is one element, so what passes between operations stays in registers."""

from collections.abc import Collection, Sequence
from math import inf, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.cuda.loops import WARP, power_of_two_above
from einfold.planner.graphs.operations import Choice, Cut, Group, Operation
from einfold.planner.semiring import SUM_PRODUCT

THREADS = 256
"""Of a block."""
_MOST_WORDS = 480  # A kernel's arguments may take 4 KiB.
_THREADS_WANTED = 2**17  # About as many as a large GPU runs at once.
# A sum is shared among more threads, and then among more blocks, only while each thread keeps:
_LEAST_TERMS_OF_A_LANE, _LEAST_TERMS_OF_A_SPLIT = 4, 16


class RegisterPolicy(NamedTuple):
    alignment: int
    least_bytes: int = 0
    """Each join saves a launch, however small the buffer is."""
    most_bytes: int | None = None
    adds_in_memory: bool = False

    def choose(
        self, operations: tuple[Operation, ...], axes: Sequence[Labels], private: Collection[int]
    ) -> Choice:
        """Operations on one shape always join, if all are elementwise but for one sum. The cuts
        follow the largest array in memory, so that neighbouring threads touch neighbours there."""
        arrays = [
            (access.nbytes(each.sizes), at, n, access.strides)
            for at, each in enumerate(operations)
            for n, access in enumerate(each.accesses)
            if access.buffer not in private
        ]
        sums = [at for at, each in enumerate(operations) if each.is_contraction]
        if (
            any(len(each.sizes) != len(axes) for each in operations)
            or (operations[1:] and len(arrays) * (len(axes) + 2) > _MOST_WORDS)
            or (sums and not (len(sums) == 1 < len(operations) and _fits(operations[sums[0]])))
        ):
            return Choice(Group(operations), 0, 0)
        _, at, _, strides = max(arrays, default=(0, -1, 0, operations[-1].result.strides))
        ordered = sorted(axes, key=lambda labels: -(abs(strides[labels[at]]) or inf))
        cuts = tuple(Cut(labels, operations[0].sizes[labels[0]], 1) for labels in ordered)
        group = Group(operations, cuts)
        return Choice(_with_shared_sums(group, sums[0], all(strides)) if sums else group, 0, 0)


def _fits(contraction: Operation) -> bool:
    """Whether it is a sum that a thread can add its own terms to."""
    dtype = contraction.result.dtype
    return (
        (contraction.function.semiring == SUM_PRODUCT or len(contraction.operands) == 1)
        and not all(contraction.result.strides)
        and dtype.char in "fd"
        and all(access.dtype == dtype for access in contraction.operands)
    )


def _with_shared_sums(group: Group, position: int, follows_memory: bool) -> Group:
    """Its workers are the threads of a block that share a sum, and its tasks the blocks that do."""
    strides = group.operations[position].result.strides
    kept = [cut for cut in group.cuts if strides[cut.labels[position]]]
    summed = [cut for cut in group.cuts if cut not in kept]
    cuts = group.cuts if follows_memory else (*kept, *summed)
    outputs, terms = (prod(cut.size for cut in each) for each in (kept, summed))
    wanted = power_of_two_above(divide_up(_THREADS_WANTED, outputs))
    if cuts[-1] in summed:  # A warp runs along the sum, or else along the outputs.
        lanes = min(max(wanted, WARP), THREADS)
    else:
        lanes = min(wanted, THREADS // min(power_of_two_above(outputs), WARP))
    lanes = min(lanes, power_of_two_above(divide_up(terms, _LEAST_TERMS_OF_A_LANE)))
    splits = min(_THREADS_WANTED // outputs, terms // _LEAST_TERMS_OF_A_SPLIT) // lanes
    return group._replace(cuts=cuts, workers=lanes, tasks=max(splits, 1))
