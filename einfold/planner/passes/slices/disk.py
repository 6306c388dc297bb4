"""What slicing knows of an array on disk: the blocks that it is stored in, and read in."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from einfold.planner.bind import Shape

# A chunk is read in pieces, each through memory of the library's own. A compressed one takes that
# several times over, so a piece is a small share of its chunk.
_LEAST_PIECES, _COPIES_OF_A_PIECE = 16, 4
_MOST_PIECE_ELEMENTS = 2**20


class Blocks(NamedTuple):
    """An array's shape and strides as it is stored, and the shape of its blocks."""

    shape: Shape
    strides: tuple[int, ...]
    block: Shape

    def grains(self, strides: Mapping[int, int]) -> dict[int, int]:
        """For the labels of a view with these strides, how many indices share a block."""
        return {
            label: max(block * own // stride, 1)
            for label, stride in strides.items()
            for length, own, block in zip(*self)
            if own <= stride < own * length
        }


def piece_elements(chunk_elements: int) -> int:
    """The most that are read or written at once, unless they all lie in one block."""
    return min(chunk_elements // _LEAST_PIECES, _MOST_PIECE_ELEMENTS)


def elements_in_transit(grains: Mapping[int, int], widest: Mapping[int, int]) -> int:
    """The memory that it takes to read or write a chunk whose labels have these sizes."""
    in_block = prod([min(grains.get(label, 1), size) for label, size in widest.items()])
    return max(_COPIES_OF_A_PIECE * piece_elements(prod(widest.values())), in_block)
