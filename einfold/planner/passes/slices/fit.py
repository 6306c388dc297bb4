"""Make a problem fit its limits: slice labels until it does, then widen the chunks while it does.

The search for an order has mostly chosen the labels already, by the size of the largest
intermediate. Here everything counts that takes memory, and lowering checks the slicer's estimates.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import inf, log2
from operator import attrgetter

from einfold.errors import OutOfMemoryError
from einfold.planner.arithmetic import round_up, size_of
from einfold.planner.lowering import Problem
from einfold.planner.passes.slices.boxes import followers, read_windows, sizes_within
from einfold.planner.passes.slices.estimate import Slicing
from einfold.planner.passes.slices.lower import Slices, lower_slices, stored_elements
from einfold.planner.passes.slices.overheads import overheads_of
from einfold.planner.passes.slices.slicer import MOST_SCHEDULES, Slicer, count_schedules
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths
from einfold.planner.passes.target import Target
from einfold.planner.render import format_bytes

_STEPS_WORTH_TRYING = 4000  # Lowering these takes a second or two.
_LEAST_GAIN = log2(1.1)
_MOST_HALVED = 32  # Labels. So many are all narrow, and halving would only choose them again.
_MOST_SPARED = 4  # Labels. Among more, no one choice matters as much.
_RESTART_BITS = 31  # Halving again takes some 20 ms, or about as long as 2**31 multiply-adds.
_MOST_AIMS = 5  # Each is lower than the last by as much as lowering showed the estimate to be.
_BY_MEMORY = attrgetter("peak_bytes")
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
    steps = slices.source.problem.pairings
    sizes = sizes_within(slices.source.problem.sizes, slices.widths, read_windows(steps))
    stored = steps if slices.sums else steps[:-1]
    return max((size_of(step.kept, sizes) for step in stored), default=0)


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
    lighter = source if is_frugal and not source.is_rescaled else _with_whole_copies(source, limits)
    if lighter.copied:
        with suppress(OutOfMemoryError):
            return _fit(lighter, start, limits, target, is_pinned, unsliced_bytes)
    return _fit(source, start, limits, target, is_pinned, unsliced_bytes)


def _with_whole_copies(source: Sliceable, limits: Limits) -> Sliceable:
    """Copying a small operand once is quicker than copying a chunk of it for every chunk."""
    copied = copied_whole(source.problem, source.buffered, limits.nbytes)
    return source._replace(buffered=source.buffered - copied, copied=copied)


def copied_whole(
    problem: Problem, wanted: Collection[int], limit: int | None, alignment: int = 1
) -> frozenset[int]:
    """The smallest of the `wanted` operands, as many as a limit in bytes leaves room to copy."""
    room = _UNLIMITED_COPIES_BYTES if limit is None else limit // _SHARE_FOR_COPIES
    nbytes = {
        tensor.number: round_up(
            stored_elements(tensor, problem.sizes) * tensor.dtype.itemsize, alignment
        )
        for tensor in problem.operands
        if tensor.number in wanted
    }
    smallest = sorted(nbytes, key=nbytes.__getitem__)
    totals = accumulate(nbytes[number] for number in smallest)
    return frozenset(number for number, total in zip(smallest, totals) if total <= room)


def _fit(
    source: Sliceable,
    start: Widths,
    limits: Limits,
    target: Target,
    is_pinned: bool,
    unsliced_bytes: float,
) -> Slices:
    if is_pinned:
        given = lower_slices(source, _lowerable(source, start), target)
        if is_within(limits, given):
            return given
    source = _able_to_fit(source, limits, target, unsliced_bytes)
    start = {label: width for label, width in start.items() if label not in source.whole}
    return _sliced(source, start, limits, target, start.keys() if is_pinned else ())


def _lowerable(source: Sliceable, widths: Widths) -> Widths:
    """Any widths that a plan may name, changed so that they need few schedules."""
    least = source.narrowest(widths)
    widths = {label: max(width, least[label]) for label, width in widths.items()}
    for label in reversed(least):
        if count_schedules(source, widths) > MOST_SCHEDULES:
            widths[label] = source.problem.sizes[label] if label in source.interiors else 1
    return widths


def finest_slices(source: Sliceable, target: Target) -> list[Slices]:
    """The two ways that can take least memory: with every label sliced, or else with only those of
    the result, which needs no partial sums."""
    steps = source.problem.pairings
    labels = {label for t in source.problem.operands for label in t.strides} | {*followers(steps)}
    sources = source, source._replace(whole=source.whole | labels.difference(source.kept))
    return [
        lower_slices(each, _lowerable(each, each.narrowest(sorted(labels - each.whole))), target)
        for each in sources
    ]


def _able_to_fit(
    source: Sliceable, limits: Limits, target: Target, unsliced_bytes: float
) -> Sliceable:
    """A source that meets the limits once all its free labels are sliced, or else an error."""
    nbytes, max_size, _ = limits
    for_scalars = _SCALAR_BYTES + _BYTES_PER_SCALAR_STEP * len(source.problem.pairings)
    if not (source.whole or source.copied) and (nbytes is None or nbytes > for_scalars):
        return source
    finest = finest_slices(source, target)
    for slices in filter(partial(is_within, limits), finest):
        return slices.source
    cause = ", because some labels of its windows cannot be sliced" * bool(source.whole)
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
    """The quickest of several ways: widening from single slices, and halving from no slices at all.
    A label that frees most at first can be a dead end, so halving also tries to do without each."""
    fitting = _Fitting(source, limits, target, pinned)
    best = fitting.widened(fitting.narrowed(start))
    untried: list[int | None] = [None] * (not pinned)
    for spared in untried:
        if not fitting.may_gain(best):
            break
        # Halving fails where most of the memory is the kernels' own, which estimates leave out.
        if narrow := fitting.halved(spared) or (
            spared is not None and fitting.narrowed((), spared)
        ):
            other = fitting.widened(narrow)
            best = other if fitting.time(other) < fitting.time(best) - _LEAST_GAIN else best
        if len(best.widths) <= _MOST_SPARED and fitting.is_worth_restarting(best):
            untried += [label for label in best.widths if label not in untried]
    return fitting.lower(best.widths)


class _Fitting:
    """The slicer's estimates, checked by lowering."""

    def __init__(
        self, source: Sliceable, limits: Limits, target: Target, pinned: Collection[int]
    ) -> None:
        self._source, self._limits, self._target, self._pinned = source, limits, target, pinned
        self._slicer = Slicer(source, limits, overheads_of(target.is_gpu))
        self._lowered: dict[tuple[tuple[int, int], ...], Slices] = {}

    def lower(self, widths: Widths) -> Slices:
        if (key := tuple(widths.items())) not in self._lowered:
            self._lowered[key] = lower_slices(self._source, widths, self._target)
        return self._lowered[key]

    def time(self, slicing: Slicing) -> float:
        return self._slicer.estimator.time(slicing, overheads_of(self._target.is_gpu))

    def may_gain(self, slicing: Slicing) -> bool:
        """Whether other slices could be quicker by enough to be worth looking for."""
        whole = self.time(self._slicer.estimator.unsliced)
        is_open = len(slicing.widths) <= _MOST_HALVED and not self._slicer.is_late
        return is_open and self.time(slicing) > whole + _LEAST_GAIN

    def is_worth_restarting(self, slicing: Slicing) -> bool:
        """Whether slicing has doubled the time of a run that is longer than another try."""
        return self.time(slicing) > max(
            self.time(self._slicer.estimator.unsliced) + 1, _RESTART_BITS
        )

    def narrowed(self, start: Collection[int], spared: int | None = None) -> Slicing:
        """Single slices of these labels, and of as many more as it takes to fit."""
        slicer = self._slicer
        narrow = slicer.narrow(slicer.rearrange(slicer.start(start)), spared)
        if len(narrow.widths) > len(start):
            narrow = slicer.rearrange(slicer.improve(narrow, self._pinned))
        while not is_within(self._limits, slices := self.lower(narrow.widths)):
            if (further := slicer.narrow_further(narrow, slices.peak_bytes, spared)) is None:
                # Only the order of the loops can differ from that of the finest slices, which fit.
                finest = min(finest_slices(self._source, self._target), key=_BY_MEMORY)
                return slicer.estimator.of(finest.widths)
            narrow = further
        return narrow

    def halved(self, spared: int | None) -> Slicing | None:
        slicer, aim = self._slicer, self._limits
        slicing: Slicing | None = slicer.estimator.unsliced
        for _ in range(_MOST_AIMS):
            if slicing is None or (slicing := slicer.halve(slicing, aim, spared)) is None:
                break
            if is_within(self._limits, slices := self.lower(slicing.widths)):
                rearranged = slicer.rearrange(slicing)
                return rearranged if self._fits(rearranged.widths) else slicing
            estimate = slicer.estimator.memory(slicing).alive.max()
            aim = aim._replace(
                nbytes=int(estimate * (self._limits.nbytes or 0) / slices.peak_bytes)
            )
        return None

    def widened(self, narrow: Slicing) -> Slicing:
        tries = iter(range(max(_STEPS_WORTH_TRYING // len(self._source.problem.pairings), 1)))

        def check(widths: Widths) -> bool:
            return next(tries, None) is not None and not self._slicer.is_late and self._fits(widths)

        # The estimates are mostly right, so at first only the end is checked.
        hopeful = self._slicer.widen(narrow, self._pinned, lambda _: True)
        if self._fits(hopeful.widths):
            return hopeful
        return self._slicer.widen(narrow, self._pinned, check)

    def _fits(self, widths: Widths) -> bool:
        return is_within(self._limits, self.lower(widths))
