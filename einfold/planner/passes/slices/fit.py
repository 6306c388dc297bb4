"""Make a problem fit its limits: slice labels until it does, then widen the passes while it does.

The order search has mostly chosen the labels already, by the size of the largest intermediate. Here
everything counts that takes memory, and the estimates are checked by lowering.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import accumulate
from math import inf, log2, prod
from typing import NamedTuple

from einfold.errors import OutOfMemoryError
from einfold.planner.passes.slices.estimate import Estimator
from einfold.planner.passes.slices.lower import Slices, lower_slices, stored_elements
from einfold.planner.passes.slices.split import Sliceable, Widths, turns
from einfold.planner.passes.target import Target
from einfold.planner.render import format_bytes

_LEAST_HARM = 1e-3  # Among labels that repeat next to nothing, the one that frees most wins.
_LEAST_SAVING = log2(1.01)  # Wider passes that are not this much quicker only take more memory.
_GROWTH = (2, 1.4)  # A width that cannot double may still grow by a part.
_STEPS_WORTH_TRYING = 4000  # Lowering these takes a second or two.
# About a second of estimates. Only plans with far too many slices ever to run come near it.
_MOST_EFFORT = 5 * 10**7
_MOST_RAGGED = 3  # Each doubles the number of schedules.
_DIVISORS_TRIED = 4096  # Past this width a narrower last turn costs nothing that shows.
# Whole copies of operands may take a quarter of a limit, or without one about what a cache holds.
_SHARE_FOR_COPIES, _UNLIMITED_COPIES_BYTES = 4, 2**22
# With every label sliced, no device needs more than this, and this for each step.
_SCALAR_BYTES, _BYTES_PER_SCALAR_STEP = 2**20, 2**12
_UNBOUNDED = 2.0**1020  # Above every estimate, and still a float.


class Limits(NamedTuple):
    nbytes: int | None = None
    """Of working memory."""
    max_size: int | None = None
    """Elements in an intermediate."""

    def admit(self, slices: Slices) -> bool:
        return (self.nbytes is None or slices.peak_bytes <= self.nbytes) and (
            self.max_size is None or largest_piece(slices) <= self.max_size
        )


def largest_piece(slices: Slices) -> int:
    """The most elements in an intermediate or a partial sum."""
    sizes, steps = slices.full_pass.problem.sizes, slices.source.problem.pairings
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
    """The quickest passes found within the limits. If `start` is pinned, it is taken as it is if
    it fits, and its labels stay sliced if not. `unsliced_bytes` is the caller's other way out."""
    # A saved plan does not say what limit it was made for, and must not take more than it did.
    is_frugal = is_pinned and limits.nbytes is None
    lighter = source if is_frugal else _with_whole_copies(source, limits)
    if lighter.copied:
        with suppress(OutOfMemoryError):
            return _fit(lighter, start, limits, target, is_pinned, unsliced_bytes)
    return _fit(source, start, limits, target, is_pinned, unsliced_bytes)


def _with_whole_copies(source: Sliceable, limits: Limits) -> Sliceable:
    """Copying a small operand once is quicker than copying a piece of it for every pass."""
    room = _UNLIMITED_COPIES_BYTES if limits.nbytes is None else limits.nbytes // _SHARE_FOR_COPIES
    nbytes = {
        tensor.number: stored_elements(tensor, source.problem.sizes) * tensor.dtype.itemsize
        for tensor in source.problem.operands
        if tensor.number in source.staged
    }
    smallest = sorted(nbytes, key=nbytes.__getitem__)
    totals = accumulate(nbytes[number] for number in smallest)
    copied = frozenset(number for number, total in zip(smallest, totals) if total <= room)
    return source._replace(staged=source.staged - copied, copied=copied)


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
        given = lower_slices(source, {**start, **dict.fromkeys(ragged[_MOST_RAGGED:], 1)}, target)
        if limits.admit(given):
            return given
    source = _able_to_fit(source, limits, target, unsliced_bytes)
    start = {label: width for label, width in start.items() if label not in source.whole}
    fitter = _Fitter(source, limits, target, start.keys() if is_pinned else ())
    narrow = fitter.narrow(dict.fromkeys(start, 1))
    # The estimates are mostly right, so at first only the end is checked.
    hopeful = fitter.widen(narrow, lambda widths: True)
    return fitter.lower(hopeful if fitter.fits(hopeful) else fitter.widen(narrow, fitter.may_try))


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
    for slices in filter(limits.admit, finest):
        return slices.source
    cause = ", because a window's labels are never sliced" * bool(source.whole)
    small = list(filter(Limits(max_size=max_size).admit, finest))
    if not small:
        raise OutOfMemoryError(
            f"max_size={max_size} cannot be met{cause}; "
            f"the least that would do is {min(map(largest_piece, finest))}"
        )
    least = int(min(unsliced_bytes, *(slices.peak_bytes for slices in small)))
    rounded = f" ({format_bytes(least)})" if least >= 1024 else ""
    raise OutOfMemoryError(
        f"the working memory cannot be held to {format_bytes(nbytes or 0)}{cause}; "
        f"the least memory_limit that would do is {least} bytes{rounded}"
    )


class _Fitter:
    def __init__(
        self, source: Sliceable, limits: Limits, target: Target, pinned: Collection[int]
    ) -> None:
        self._source, self._limits, self._target, self._pinned = source, limits, target, pinned
        self._sizes = source.problem.sizes
        self._estimator = Estimator(source, target.is_gpu)
        self._nbytes, self._max_size = (
            _UNBOUNDED if limit is None else min(limit, _UNBOUNDED) + 0.25 for limit in limits
        )
        self._lowered: dict[frozenset[tuple[int, int]], Slices] = {}
        self._tries_left = max(_STEPS_WORTH_TRYING // len(source.problem.pairings), 1)

    def lower(self, widths: Widths) -> Slices:
        key = frozenset(widths.items())
        if key not in self._lowered:
            self._lowered[key] = lower_slices(self._source, widths, self._target)
        return self._lowered[key]

    def fits(self, widths: Widths) -> bool:
        return self._limits.admit(self.lower(widths))

    def may_try(self, widths: Widths) -> bool:
        """`fits`, until the time for lowering is spent."""
        self._tries_left -= 1
        return self._tries_left >= 0 and self.fits(widths)

    def narrow(self, widths: dict[int, int]) -> Widths:
        """Slice more labels until it fits."""
        estimator = self._estimator
        while labels := estimator.culprits(widths, self._nbytes, self._max_size):
            widths |= self._most_useful(labels, widths, self._nbytes)
        while not self.fits(widths):
            # Gaps in the workspace make an estimate somewhat low. If it is far too low, the memory
            # is the kernels' own, which shrinks only with the tensors that they work on.
            estimate = float(estimator.memory(widths).alive.max())
            aim = estimate / 2 if 2 * estimate > self.lower(widths).peak_bytes else self._nbytes
            labels = estimator.culprits(widths, aim, self._max_size) or estimator.bulkiest(widths)
            widths |= self._most_useful(labels, widths, aim)
        return widths

    def widen(self, widths: Widths, fits: Callable[[Widths], bool]) -> Widths:
        """Restore the labels that later ones made needless, then widen passes while that pays."""
        time = self._estimator.time
        loose = [n for n in widths if n not in self._pinned and self._may_fit(_without(widths, n))]
        for label in sorted(loose, key=lambda label: time(_without(widths, label))):
            if self._may_fit(fewer := _without(widths, label)) and fits(fewer):
                widths = fewer

        factors = {label: list(_GROWTH) for label in widths}  # Those that have not failed yet.
        while options := dict(self._wider(widths, factors)):
            times = {label: time(wider) for label, wider in options.items()}
            label = min(times, key=times.__getitem__)
            if times[label] > time(widths) - _LEAST_SAVING:
                break
            if fits(options[label]):
                widths = options[label]
            else:
                del factors[label][0]
        return widths

    def _wider(
        self, widths: Widths, factors: dict[int, list[float]]
    ) -> Iterator[tuple[int, Widths]]:
        """Each label's largest growth that may fit. The factors that cannot are struck out."""
        for label, width in widths.items():
            size, left = self._sizes[label], factors[label]
            while left and width < size:
                wider: Widths = {**widths, label: _next_width(size, width, left[0])}
                if wider[label] == size and label not in self._pinned:
                    wider = _without(widths, label)
                if self._may_fit(wider):
                    yield label, wider
                    break
                del left[0]

    @property
    def _is_spent(self) -> bool:
        return self._estimator.effort > _MOST_EFFORT

    def _may_fit(self, widths: Widths) -> bool:
        if self._is_spent:
            return False
        ragged = sum(self._sizes[label] % width > 0 for label, width in widths.items())
        return ragged <= _MOST_RAGGED and not self._estimator.excess(
            widths, self._nbytes, self._max_size
        )

    def _most_useful(self, labels: Collection[int], widths: Widths, nbytes: float) -> Widths:
        """The label that does most to meet the bounds, for the work that it repeats. Once the time
        for weighing them is spent, it is all of them."""
        if self._is_spent:
            return dict.fromkeys(labels, 1)
        estimator = self._estimator
        excess = estimator.excess(widths, nbytes, self._max_size)
        work = estimator.multiply_adds(widths)

        def merit(label: int) -> tuple[float, bool, int]:
            sliced = {**widths, label: 1}
            gain = max(excess - estimator.excess(sliced, nbytes, self._max_size), _LEAST_HARM)
            harm = max(estimator.multiply_adds(sliced) - work, _LEAST_HARM)
            return gain / harm, label in self._source.kept, self._sizes[label]

        return {max(labels, key=merit): 1}


def _without(widths: Widths, label: int) -> Widths:
    return {other: width for other, width in widths.items() if other != label}


def _next_width(size: int, width: int, factor: float) -> int:
    """About `factor` times as wide, and if possible a divisor, which leaves no narrower turn."""
    aim = max(int(width * factor), width + 1)
    if aim >= size:
        return size
    candidates = range(aim, (width + aim) // 2, -1)[:_DIVISORS_TRIED]
    even = turns(size, turns(size, aim))
    return next((n for n in candidates if size % n == 0), even if even > width else aim)
