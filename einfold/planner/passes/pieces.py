"""Cutting a result into pieces, so that what is done to it after its sum needs little memory."""

from collections.abc import Mapping

from einfold.planner.arithmetic import divide_up

_MOST_PIECES = 16  # Each is lowered by itself, and reads the operands that it shares again.
_LEAST_ELEMENTS = 2**15  # Enough to hide the cost of a call of the array library.


def piece_widths(lengths: Mapping[int, int], elements: int) -> dict[int, int]:
    """A piece's length along the axes that are cut. `lengths` are those of the axes that may be,
    slowest first, in a result of this many `elements`. A small result is one piece."""
    wanted, widths = min(elements // _LEAST_ELEMENTS, _MOST_PIECES), {}
    for axis, length in lengths.items():
        if (count := min(length, wanted)) > 1:
            widths[axis], wanted = divide_up(length, count), divide_up(wanted, count)
    return widths
