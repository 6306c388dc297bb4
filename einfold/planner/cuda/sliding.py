"""Tiles for the direct kernel on a window, where neighbouring outputs share most of their terms.

A thread takes a few neighbours and all their taps at once, and the compiler then loads each
element that they share only once.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from einfold.planner.cuda.loops import LEFT, Loop, Loops, by_stride, count, cut, is_windowed, merged

_NEIGHBOURS = (1, 2, 4, 8)  # Along each of the two fastest axes that have a window.
_MOST_NEIGHBOURS = 16
_MOST_TAPS = 128


class Slide(NamedTuple):
    """A step's loops, in four groups."""

    outputs: Loops
    neighbours: Loops
    terms: Loops
    taps: Loops


def slides(kept: Loops, summed: Loops) -> Iterator[Slide]:
    """The ways to give a thread neighbouring outputs. There are none unless the left input has a
    window."""
    taps, terms, axes = list[Loop](), list[Loop](), set[Loop]()
    for tap in by_stride(summed, LEFT):
        partners = {loop for loop in kept if is_windowed((loop, tap), LEFT)}
        if partners and count(taps) * tap.size <= _MOST_TAPS:
            taps.append(tap)
            axes |= partners
        else:
            terms.append(tap)
    sliding = by_stride([loop for loop in kept if loop in axes], LEFT)[:2]
    for lengths in product(_NEIGHBOURS, repeat=len(sliding)) if sliding else ():
        pieces = {loop: cut(loop, min(n, loop.size)) for loop, n in zip(sliding, lengths)}
        neighbours = merged(inner for inner, _ in pieces.values())
        if count(neighbours) <= _MOST_NEIGHBOURS:
            outputs = [pieces[loop][1] if loop in pieces else loop for loop in kept]
            yield Slide(merged(by_stride(outputs, LEFT)), neighbours, merged(terms), tuple(taps))
