"""The support of an intermediate: those of its elements that have at least one term.

Padding can leave out every term of an element. That element is stored as zero, but a later step
must not multiply it, because zero times infinity is NaN. Summing `[x+k-5]` over 3 taps, for
example, leaves no term unless x >= 3, so later steps leave out their own terms where that fails.

A support is a set of conditions on the labels' positions. Summing a label projects the set along
it, by Fourier-Motzkin elimination. Among integers that can be inexact, as when a stride leaves
regular gaps. Such a label is not summed yet, so that a support is never a guess.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from math import gcd

from einfold.planner.bind import Labels
from einfold.planner.windows import Condition, Window

Support = tuple[Condition, ...]
"""Without a condition, every element has a term."""

_NOWHERE: Support = (Condition((), -1),)
_MOST_CONDITIONS = 64  # Each projection can square their number.
_MOST_REACH = 2**62  # A GPU tests conditions in 64 bits.


def in_bounds(window: Window, sizes: Sequence[int]) -> Support:
    """Where a window that is read keeps its term."""
    if window.clamps:
        return ()
    return between(Condition(window.terms, window.offset), sizes[window.axis] - 1, sizes)


def on_its_axis(window: Window, sizes: Sequence[int]) -> Support:
    """Where the position of a window that is written equals that of its axis."""
    return between(Condition((*window.terms, (window.axis, -1)), window.offset), 0, sizes)


def project(support: Support, summed: Labels, sizes: Sequence[int]) -> Support:
    """The support of a sum over these labels. Those that it still names must not be summed."""
    support = _simplified(support, sizes)
    for label in sorted(labels_in(support).intersection(summed)):
        if (projected := _without(support, label, sizes)) is not None:
            return project(projected, summed, sizes)
    return support


def substituted(support: Support, window: Window) -> Support:
    """The conditions with the position of a window in place of that along its axis."""
    position = Condition((*window.terms, (window.axis, -1)), window.offset)
    sums = (_combined(each, 1, position, dict(each.terms).get(window.axis, 0)) for each in support)
    return tuple(Condition(tuple(t for t in terms if t[1]), offset) for terms, offset in sums)


def labels_in(support: Support) -> set[int]:
    return {label for condition in support for label, _ in condition.terms}


def extremes(condition: Condition, sizes: Sequence[int]) -> tuple[int, int]:
    """The least value that a condition's sum takes, and the greatest."""
    ends = [times * (sizes[label] - 1) for label, times in condition.terms]
    return (
        condition.offset + sum(end for end in ends if end < 0),
        condition.offset + sum(end for end in ends if end > 0),
    )


def between(value: Condition, most: int, sizes: Sequence[int]) -> Support:
    """Where a condition's sum is from 0 to `most`."""
    return _simplified([value, _combined(Condition((), most), 1, value, -1)], sizes)


def _without(support: Support, label: int, sizes: Sequence[int]) -> Support | None:
    """Where some position of the label meets every condition, or None if no conditions say that.

    There is such a position if there is one between each lower bound, a*x >= l, and each upper
    bound, b*x <= u. If a or b is 1, that is so just where a*u - b*l >= 0. Otherwise it is certain
    only where that gap is at least (a - 1)*(b - 1), as in Pugh's Omega test.
    """
    own_range = Condition(((label, 1),), 0), Condition(((label, -1),), sizes[label] - 1)
    bounds = [(dict(each.terms).get(label, 0), each) for each in (*support, *own_range)]
    lower = [(times, each) for times, each in bounds if times > 0]
    upper = [(-times, each) for times, each in bounds if times < 0]
    found = [each for times, each in bounds if not times]
    for (a, below), (b, above) in product(lower, upper):
        gap = _combined(below, b, above, a)
        least, greatest = extremes(gap, sizes)
        if least < (a - 1) * (b - 1):
            if min(a, b) > 1 or max(-least, greatest) > _MOST_REACH:
                return None
            found.append(gap)
    projected = _simplified(found, sizes)
    return projected if len(projected) <= _MOST_CONDITIONS else None


def _combined(first: Condition, first_times: int, second: Condition, times: int) -> Condition:
    terms = Counter({label: n * first_times for label, n in first.terms})
    terms.update({label: n * times for label, n in second.terms})
    return Condition(tuple(terms.items()), first.offset * first_times + second.offset * times)


def _simplified(conditions: Iterable[Condition], sizes: Sequence[int]) -> Support:
    """The same set in lowest terms, without the conditions that always hold or are repeated."""
    tightest: dict[tuple[tuple[int, int], ...], int] = {}
    for condition in conditions:
        least, greatest = extremes(condition, sizes)
        if greatest < 0:
            return _NOWHERE
        if least < 0:
            moving = sorted((n, times) for n, times in condition.terms if times and sizes[n] > 1)
            divisor = gcd(*(times for _, times in moving))
            terms = tuple((label, times // divisor) for label, times in moving)
            offset = condition.offset // divisor
            tightest[terms] = min(offset, tightest.get(terms, offset))
    return tuple(Condition(*each) for each in sorted(tightest.items()))
