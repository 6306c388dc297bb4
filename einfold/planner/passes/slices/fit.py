"""Make a problem fit its limits: slice labels until it does, then widen the chunks while it does.

The search for an order has mostly chosen the labels already, by the size of the largest
intermediate. Here everything counts that takes memory, and lowering checks the slicer's estimates.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import inf, prod

from einfold.errors import OutOfMemoryError
from einfold.planner.passes.slices.lower import MOST_RAGGED, Slices, lower_slices, stored_elements
from einfold.planner.passes.slices.overheads import CPU, GPU
from einfold.planner.passes.slices.slicer import Slicer
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths
from einfold.planner.passes.target import Target
from einfold.planner.render import format_bytes

_STEPS_WORTH_TRYING = 4000  # Lowering these takes a second or two.
# Whole copies of operands may take a quarter of a limit, or without one about what a cache holds.
_SHARE_FOR_COPIES, _UNLIMITED_COPIES_BYTES = 4, 2**22
# With every label sliced, no device needs more than this, and this for each step.
_SCALAR_BYTES, _BYTES_PER_SCALAR_STEP = 2**20, 2**12


def is_within(limits: Limits, slices: Slices) -> bool:
    return (limits.nbytes is None or slices.peak_bytes <= limits.nbytes) and (
        limits.max_size is None or largest_chunk(slices) <= limits.max_size
    )


def largest_chunk(slices: Slices) -> int:
    """The most elements in an intermediate or a partial sum."""
    sizes, steps = slices.full_chunk.problem.sizes, slices.source.problem.pairings
    stored = steps if slices.sums else steps[:-1]
    return max((prod([sizes[label] for label in step.kept]) for step in stored), default=0)


def fit(
    source: Sliceable,
    start: Widths,
    limits: Limits,
    target: Target,
    is_pinned: bool = False,
    unsliced_bytes: float = inf,
) -> Slices:
    """The quickest chunks found within the limits. If `start` is pinned, it is taken as it is if
    it fits, and its labels stay sliced if not. `unsliced_bytes` is the caller's other way out."""
    # A saved plan does not say what limit it was made for, and must not take more than it did.
    is_frugal = is_pinned and limits.nbytes is None
    lighter = source if is_frugal else _with_whole_copies(source, limits)
    if lighter.copied:
        with suppress(OutOfMemoryError):
            return _fit(lighter, start, limits, target, is_pinned, unsliced_bytes)
    return _fit(source, start, limits, target, is_pinned, unsliced_bytes)


def _with_whole_copies(source: Sliceable, limits: Limits) -> Sliceable:
    """Copying a small operand once is quicker than copying a chunk of it for every chunk."""
    room = _UNLIMITED_COPIES_BYTES if limits.nbytes is None else limits.nbytes // _SHARE_FOR_COPIES
    nbytes = {
        tensor.number: stored_elements(tensor, source.problem.sizes) * tensor.dtype.itemsize
        for tensor in source.problem.operands
        if tensor.number in source.buffered
    }
    smallest = sorted(nbytes, key=nbytes.__getitem__)
    totals = accumulate(nbytes[number] for number in smallest)
    copied = frozenset(number for number, total in zip(smallest, totals) if total <= room)
    return source._replace(buffered=source.buffered - copied, copied=copied)


def _fit(
    source: Sliceable,
    start: Widths,
    limits: Limits,
    target: Target,
    is_pinned: bool,
    unsliced_bytes: float,
) -> Slices:
    if is_pinned:
        ragged = [label for label, width in start.items() if source.problem.sizes[label] % width]
        given = lower_slices(source, {**start, **dict.fromkeys(ragged[MOST_RAGGED:], 1)}, target)
        if is_within(limits, given):
            return given
    source = _able_to_fit(source, limits, target, unsliced_bytes)
    start = {label: width for label, width in start.items() if label not in source.whole}
    return _sliced(source, start, limits, target, start.keys() if is_pinned else ())


def finest_slices(source: Sliceable, target: Target) -> list[Slices]:
    """The two ways that can take least memory: with every label sliced, or else with only those of
    the result, which needs no partial sums."""
    labels = {label for t in source.problem.operands for label in t.strides} - source.whole
    sources = source, source._replace(whole=source.whole | labels.difference(source.kept))
    return [lower_slices(each, dict.fromkeys(labels - each.whole, 1), target) for each in sources]


def _able_to_fit(
    source: Sliceable, limits: Limits, target: Target, unsliced_bytes: float
) -> Sliceable:
    """A source that meets the limits once all its free labels are sliced, or else an error."""
    nbytes, max_size = limits
    for_scalars = _SCALAR_BYTES + _BYTES_PER_SCALAR_STEP * len(source.problem.pairings)
    if not (source.whole or source.copied) and (nbytes is None or nbytes > for_scalars):
        return source
    finest = finest_slices(source, target)
    for slices in filter(partial(is_within, limits), finest):
        return slices.source
    cause = ", because a window's labels are never sliced" * bool(source.whole)
    small = list(filter(partial(is_within, Limits(max_size=max_size)), finest))
    if not small:
        raise OutOfMemoryError(
            f"max_size={max_size} cannot be met{cause}; "
            f"the least that would do is {min(map(largest_chunk, finest))}"
        )
    least = int(min(unsliced_bytes, *(slices.peak_bytes for slices in small)))
    rounded = f" ({format_bytes(least)})" if least >= 1024 else ""
    raise OutOfMemoryError(
        f"the working memory cannot be held to {format_bytes(nbytes or 0)}{cause}; "
        f"the least memory_limit that would do is {least} bytes{rounded}"
    )


def _sliced(
    source: Sliceable, start: Widths, limits: Limits, target: Target, pinned: Collection[int]
) -> Slices:
    slicer = Slicer(source, limits, GPU if target.is_gpu else CPU)
    lowered: dict[frozenset[tuple[int, int]], Slices] = {}
    tries = iter(range(max(_STEPS_WORTH_TRYING // len(source.problem.pairings), 1)))

    def lower(widths: Widths) -> Slices:
        if (key := frozenset(widths.items())) not in lowered:
            lowered[key] = lower_slices(source, widths, target)
        return lowered[key]

    def check(widths: Widths) -> bool:
        return next(tries, None) is not None and is_within(limits, lower(widths))

    narrow = slicer.narrow(slicer.estimator.of(dict.fromkeys(start, 1)))
    if len(narrow.widths) > len(start):
        narrow = slicer.improve(narrow, pinned)
    while not is_within(limits, slices := lower(narrow.widths)):
        narrow = slicer.narrow_further(narrow, slices.peak_bytes)
    # The estimates are mostly right, so at first only the end is checked.
    hopeful = lower(slicer.widen(narrow, pinned, lambda _: True).widths)
    if is_within(limits, hopeful):
        return hopeful
    return lower(slicer.widen(narrow, pinned, check).widths)
