"""A GPU's groups: a piece is one element, so what passes between operations stays in registers."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.graphs.operations import Choice, Cut, Group, Operation

_MOST_WORDS = 480  # A kernel's arguments may take 4 KiB.


class RegisterPolicy(NamedTuple):
    alignment: int
    least_bytes: int = 0
    """Each join saves a launch, however small the buffer is."""
    most_bytes: int | None = None

    def choose(
        self, operations: tuple[Operation, ...], axes: Sequence[Labels], private: Collection[int]
    ) -> Choice:
        """Only elementwise operations on one shape can join, and then they always do."""
        arrays = sum(x.buffer not in private for each in operations for x in each.accesses)
        can_join = all(len(x.sizes) == len(axes) and not x.is_contraction for x in operations)
        if not can_join or (operations[1:] and arrays * (len(axes) + 1) > _MOST_WORDS):
            return Choice(Group(operations), 0, 0)
        cuts = tuple(Cut(labels, operations[0].sizes[labels[0]], 1) for labels in axes)
        return Choice(Group(operations, cuts), 0, 0)
