"""Ways to split a step with windows into regions that plain kernels can run.

A padded convolution, `[x+k-1],k->x`, becomes an interior that is read in place and two edges that
are read from small copies with margins:

    x = 0 | x = 1 .. n-2 | x = n-1
    edge  |   interior   |  edge
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, product
from math import gcd, prod

from einfold.planner.passes.commands import view_of
from einfold.planner.passes.regions import Axis, Box, Region, trimmed

# Cutting the edges off a step spares its interior a copy. That pays if the copy would be large and
# a fair part of the work, and if the interior keeps most of the axis, in long runs of memory.
_LEAST_ELEMENTS_SPARED = 2**17
_MOST_TERMS_PER_ELEMENT = 256
_LEAST_INTERIOR_SHARE = 0.75
_LEAST_RUN = 256
_LEAST_BAND = 256  # Matrix kernels lose speed on fewer rows.
_MOST_REGIONS = 64  # Each is lowered, and every window of the output can double their number.


def disjoint_regions(region: Region) -> list[Region] | None:
    """Regions that write no element twice, the main one first, or None if there are no such."""
    phases = _as_gathers(region)
    cut = chain.from_iterable(map(_interior_and_edges, filter(None, map(trimmed, phases))))
    regions = list(filter(None, map(trimmed, cut)))
    if len(regions) == 1:
        is_disjoint = _writes_once(regions[0])
    else:
        is_disjoint = _writes_once(_hull(phases)) and not any(
            before.terms
            and not after.terms  # Clamping has moved it to an edge that another writes.
            for each in regions
            for before, after in zip(region.result.axes, each.result.axes)
        )
    is_worthwhile = len(regions) <= _MOST_REGIONS and all(map(_is_worth_margins, regions))
    return regions if is_disjoint and is_worthwhile else None


def in_bands(region: Region, terms: float) -> list[Region]:
    """The region cut along the longest label of its result, into bands of about this many terms."""
    box = region.box
    label = max(sorted(region.kept), key=lambda n: len(box[n]), default=None)
    # A band that lies wholly past a clamped edge would write where its neighbour does.
    is_clamped = any(axis.clamps and axis.leaves(box) for axis in region.result.axes)
    if label is None or is_clamped or region.terms // 2 < terms:
        return [region]
    start, length = box[label].start, len(box[label])
    count = max(min(region.terms // int(terms), length // _LEAST_BAND), 1)
    edges = (start + length * at // count for at in range(count + 1))
    bands = (trimmed(region.within(label, range(*ends))) for ends in pairwise(edges))
    return list(filter(None, bands))


def _hull(regions: Sequence[Region]) -> Region:
    """The least region that holds these, which differ only in their boxes."""
    boxes = [region.box for region in regions]
    box = {
        label: range(min(box[label].start for box in boxes), max(box[label].stop for box in boxes))
        for label in boxes[0]
    }
    return regions[0]._replace(box=box)


def _writes_once(region: Region) -> bool:
    """Whether it is plain to see that the result's labels never meet in one element."""
    known = {label for label, positions in region.box.items() if len(positions) == 1}
    unsolved = list(region.result.axes)
    while solved := [axis for axis in unsolved if _is_one_to_one(axis, region.box, known)]:
        known.update(label for axis in solved for label, _ in axis.terms)
        unsolved = [axis for axis in unsolved if axis not in solved]
    return not unsolved


def _is_one_to_one(axis: Axis, box: Box, known: set[int]) -> bool:
    steps = sorted((abs(times), len(box[n])) for n, times in axis.terms if n not in known)
    if len(steps) == 2:
        (a, a_count), (b, b_count) = steps
        return a_count <= b // gcd(a, b) or b_count <= a // gcd(a, b)
    span = 0
    for step, length in steps:
        if step <= span:
            return False
        span += step * (length - 1)
    return True


def _as_gathers(region: Region) -> list[Region]:
    """Turn sums into overlapping windows of the result into windows that are read.

    In `s*x + d*k`, with `m = s / gcd(s, d)`, put `k = m*j + p` and `x = q - (m*d / s)*j`. That
    gives `s*q + d*p`, which meets no element twice, and `j` is summed.
    """
    regions, first_free = [region], max(region.box, default=0) + 1
    for at, axis in enumerate(region.result.axes):
        if len(axis.terms) > 1 and not _is_one_to_one(axis, region.box, set()):
            regions = [phase for each in regions for phase in _gathered(each, at, first_free)]
        if len(regions) > _MOST_REGIONS:
            return [region]
    return regions


def _gathered(region: Region, at: int, first_free: int) -> list[Region]:
    box, written = region.box, region.result.axes[at]
    elsewhere = [axis for n, axis in enumerate(region.result.axes) if n != at]
    if {n for axis in elsewhere for n, _ in axis.terms} & {n for n, _ in written.terms}:
        return [region]

    def is_bounded_by_inputs(label: int) -> bool:
        """Leaving the label's range must be the same as leaving the axes that have it."""
        axes = [a for access in region.inputs for a in access.axes if label in dict(a.terms)]
        plain = Axis(len(box[label]), 0, ((label, 1),))
        return box[label].start == 0 and {a._replace(stride=0) for a in axes} == {plain}

    candidates = [term for term in written.terms if is_bounded_by_inputs(term[0])]
    if not candidates or len(written.terms) > _MOST_REGIONS.bit_length():
        return [region]
    x, s = max(candidates, key=lambda term: abs(term[1]) * len(box[term[0]]))
    regions = [region]
    for k, d in written.terms:
        if k != x:
            j = first_free + k
            regions = [phase for each in regions for phase in _split(each, x, s, k, d, j)]
    return regions


def _split(region: Region, x: int, s: int, k: int, d: int, j: int) -> Iterator[Region]:
    """`q` takes over the number of `x`, and `p` that of `k`."""
    m = abs(s) // gcd(s, d)
    shift = -m * d // s
    replaced = [_with_term(_with_term(axis, k, j, m), x, j, shift) for axis in region.axes]
    taps, xs = region.box[k], region.box[x]
    rounds, rest = divmod(len(taps), m)
    for phases, length in ((taps[:rest], rounds + 1), (taps[rest:m], rounds)):
        if phases and length:
            ends = (0, -shift * (length - 1))
            qs = range(xs.start + min(ends), xs.stop + max(ends))
            box = {**region.box, k: phases, j: range(length), x: qs}
            yield region.with_axes(replaced)._replace(box=box)


def _with_term(axis: Axis, label: int, new: int, times: int) -> Axis:
    """With `label + times*new` in place of `label`."""
    terms = dict(axis.terms)
    terms[new] = terms.get(new, 0) + terms.get(label, 0) * times
    return axis._replace(terms=tuple(term for term in terms.items() if term[1]))


def tap_by_tap(region: Region) -> Iterator[Region]:
    """Regions that are wholly in bounds, each writing its elements once, that add up to this one.

    It takes any windows at all, and multiplies nothing by padding, but there may be many of them.
    """
    box, looped = region.box, _tap_labels(region)
    for positions in product(*(box[label] for label in looped)):
        fixed = {label: range(at, at + 1) for label, at in zip(looped, positions)}
        yield from _in_bounds(region._replace(box={**box, **fixed}))


def most_taps(region: Region) -> int:
    """A bound on the regions of `tap_by_tap`. A clamped axis has an inside and two outsides."""
    clamped = sum(axis.clamps and axis.leaves(region.box) for axis in region.axes)
    taps: int = prod(len(region.box[label]) for label in _tap_labels(region)) * 3**clamped
    return min(taps, region.terms)


def _tap_labels(region: Region) -> set[int]:
    """All but the longest label of each axis that is written, or that leaves its bounds."""
    box, looped = region.box, set[int]()
    awkward = [axis for axis in region.axes if axis.leaves(box) or axis in region.result.axes]
    for axis in awkward:
        free = sorted((n for n, _ in axis.terms if n not in looped), key=lambda n: len(box[n]))
        looped.update(free[:-1])
    return looped


def _in_bounds(region: Region | None) -> Iterator[Region]:
    """Each axis that leaves its bounds has one label that moves."""
    if region := region and trimmed(region):
        box = region.box
        axis = next((axis for axis in region.axes if axis.leaves(box)), None)
        if axis is None:
            yield region
            return
        label = next(label for label, _ in axis.terms if len(box[label]) > 1)
        for positions in _around(box[label], axis.inside(box, label, always=True)):
            yield from _in_bounds(region.within(label, positions))


def _around(every: range, middle: range) -> list[range]:
    """The middle of a range, then what is before it and after it, leaving out what is empty."""
    spans = middle, range(every.start, middle.start), range(middle.stop, every.stop)
    return [span for span in spans if span]


def _interior_and_edges(region: Region) -> list[Region]:
    """An interior that reads the largest input in place, then its edges; or else the region."""
    largest = max(region.inputs, key=lambda access: view_of(access).size)
    elements = view_of(largest).size
    if elements < _LEAST_ELEMENTS_SPARED or region.terms > elements * _MOST_TERMS_PER_ELEMENT:
        return [region]
    interior, edges, kept = region, [], region.kept
    for axis in sorted(largest.axes, key=lambda axis: -abs(axis.stride)):
        box = interior.box
        if axis.leaves(box):
            label = max((n for n, _ in axis.terms), key=lambda n: (n in kept, len(box[n])))
            middle = axis.inside(box, label, always=True)
            if (
                label not in kept
                or len(middle) < len(box[label]) * _LEAST_INTERIOR_SHARE
                or len(middle) * abs(axis.stride) < _LEAST_RUN
            ):
                return [region]
            edges += [interior.within(label, span) for span in _around(box[label], middle)[1:]]
            interior = interior.within(label, middle)
    return [interior, *edges]


def _is_worth_margins(region: Region) -> bool:
    """Whether no window strides so far past its axis that its margins would be mostly gaps."""
    box = region.box
    return all(
        len(axis.reach(box)) <= axis.length + 2 * prod(len(box[label]) for label, _ in axis.terms)
        for axis in region.stored_axes
    )
