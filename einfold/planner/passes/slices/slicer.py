"""The slicer, which chooses the labels to slice and the widths of their chunks, by estimates.

The search for an order asks it about each tree that it weighs, and `fit` about the real problem.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf, log2, prod
from time import perf_counter

import numpy as np

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.order.graph import HOPELESS_BITS
from einfold.planner.passes.slices.estimate import Estimator, Floats, Slicing
from einfold.planner.passes.slices.lower import unlike_starts
from einfold.planner.passes.slices.overheads import CPU, Overheads
from einfold.planner.passes.slices.split import MOST_NESTED, Limits, Sliceable, Widths

_LEAST_HARM = 1e-3  # Among labels that repeat next to nothing, the one that frees most wins.
_DIGITS = 6  # Merits that agree this far are equal but for rounding.
# A tensor past `max_size` must lose a label of its own. A limit on bytes is for all that are alive,
# so the labels of this many are tried: about as many as one step has.
_TENSORS_TRIED = 3
_LEAST_SAVING = log2(1.01)  # Wider chunks that are not this much quicker only take more memory.
_GROWTH = (2, 1.4)  # A width that cannot double may still grow by less.
_DIVISORS_TRIED = 4096  # Past this width a narrower last chunk costs nothing that shows.
# A second or two of estimates. Only plans with far too many slices ever to run come near it.
_MOST_EFFORT = 5 * 10**7
# An element of effort takes as long as 3,000 multiply-adds, and may cost a tenth of a run.
_MULTIPLY_ADDS_PER_EFFORT, _MOST_EFFORT_TO_IMPROVE = 30_000, 10**7
MOST_SCHEDULES = 27
"""For the unlike chunks of one stage. That is three padded axes, or four narrower last chunks."""
_TIME_SHARE, _LEAST_SECONDS = 0.1, 0.1  # Of a time limit. With less, chunks would stay narrow.
_MOST_BYTES = 2**1020  # Above every estimate, and still a float.

Check = Callable[[Widths], bool]
"""Has the last word on widths that the estimates say will fit."""


class Slicer:
    """It slices one problem to fit its limits, so that little work is repeated."""

    def __init__(
        self,
        source: Sliceable,
        limits: Limits,
        overheads: Overheads = CPU,
        costs: Sequence[int] | None = None,
    ) -> None:
        """`costs` are as in `Estimator`."""
        self._source, self._limits, self._overheads = source, limits, overheads
        self._sizes = source.problem.sizes
        self._grains: dict[int, int] = {}
        for grains in source.grains.values():
            self._grains |= {n: max(each, self._grains.get(n, 1)) for n, each in grains.items()}
        self.estimator = estimator = Estimator(source, costs)
        seconds = max(_TIME_SHARE * (limits.time_limit or inf), _LEAST_SECONDS)
        self._deadline = perf_counter() + seconds
        self._is_hopeless = estimator.cost(estimator.unsliced) > HOPELESS_BITS

    def ranked(self, slicing: Slicing) -> list[int]:
        """The labels that would help to meet the limits, best first. None do once those are met."""
        return self._by_merit(self._culprits(slicing, self._limits), slicing, self._limits)

    def narrow(self, slicing: Slicing, spared: int | None = None) -> Slicing:
        """Slice more labels, until it fits or no label would help but one that is `spared`."""
        while labels := tuple(n for n in self._culprits(slicing, self._limits) if n != spared):
            slicing = self._with_best(labels, slicing, self._limits)
        return slicing

    def start(self, labels: Collection[int]) -> Slicing:
        """These labels at their narrowest, with those outermost on which most work depends."""
        loops = sorted(labels, key=self.estimator.reach, reverse=True)
        return self.estimator.of(self._source.narrowest(loops))

    def halve(self, slicing: Slicing, limits: Limits, spared: int | None) -> Slicing | None:
        """Halve one width after another until it meets these limits, always the one that frees most
        for the time that it adds. Where several labels must shrink, that keeps them in balance.
        The label that is `spared` stays whole."""
        while excess := self._excess(slicing, limits):
            time, merits = self.time(slicing), {}
            labels = self._culprits(slicing, limits, may_narrow=True)
            for label in (n for n in labels if n != spared):
                for option in filter(self._has_few_schedules, self._halved(slicing, label)):
                    gain = max(excess - self._excess(option, limits), _LEAST_HARM)
                    merits[gain / (max(self.time(option) - time, 0) + _LEAST_HARM)] = option
            if not merits or self.is_late:
                return None
            slicing = merits[max(merits)]
        return slicing

    def rearrange(self, slicing: Slicing) -> Slicing:
        """Move each loop to where it repeats least."""
        estimator, is_worthwhile = self.estimator, self._allowance(slicing)
        for label in list(slicing.widths)[::-1]:
            if is_worthwhile() and 1 < len(slicing.widths) <= MOST_NESTED:
                rest, excess = [n for n in slicing.widths if n != label], self.excess(slicing)
                orders = ([*rest[:at], label, *rest[at:]] for at in range(len(rest) + 1))
                options = [slicing, *(estimator.nested(slicing, loops) for loops in orders)]
                slicing = min((n for n in options if self.excess(n) <= excess), key=self.time)
        return slicing

    def improve(self, slicing: Slicing, pinned: Collection[int] = ()) -> Slicing:
        """Try to do without each label in turn, since one that was best when it was chosen may be
        a poor match for those that followed. It takes a small share of one run's time."""
        estimator, untried = self.estimator, list(slicing.widths)
        least, cost = estimator.cost(estimator.unsliced), estimator.cost(slicing)
        is_worthwhile, excess = self._allowance(slicing), self.excess(slicing)
        while untried and cost > least + _LEAST_SAVING and is_worthwhile():
            if (label := untried.pop(0)) in slicing.widths and label not in pinned:
                other = self.narrow(estimator.changed(slicing, label, None), label)
                other = self.restore(other, pinned)
                is_cheaper = estimator.cost(other) < cost - _LEAST_SAVING
                if is_cheaper and self.excess(other) <= excess:
                    slicing, cost, untried = other, estimator.cost(other), list(other.widths)
        return slicing

    def narrow_further(
        self, slicing: Slicing, peak_bytes: int, spared: int | None
    ) -> Slicing | None:
        """Slice another label, if one is left, since lowering has found that `peak_bytes` are
        really needed."""
        # Gaps in the workspace make an estimate somewhat low. If it is far too low, the memory is
        # the kernels' own, which shrinks only with the tensors that they work on.
        estimate, aim = int(self.estimator.memory(slicing).alive.max()), self._limits
        if 2 * estimate > peak_bytes:
            aim = aim._replace(nbytes=estimate // 2)
        labels = self._culprits(slicing, aim) or self._free_labels(slicing.elements + 1, slicing)
        labels = tuple(n for n in labels if n != spared) or labels
        return self._with_best(labels, slicing, aim) if labels else None

    def restore(
        self, slicing: Slicing, pinned: Collection[int] = (), check: Check = lambda _: True
    ) -> Slicing:
        """Stop slicing the labels that later ones have made needless, unless they are pinned."""
        times = {
            label: self.time(fewer)
            for label in slicing.widths
            if label not in pinned and (fewer := self._if_it_fits(slicing, label, None))
        }
        for label in sorted(times, key=times.__getitem__):
            if (fewer := self._if_it_fits(slicing, label, None)) and check(fewer.widths):
                slicing = fewer
        return slicing

    def widen(self, slicing: Slicing, pinned: Collection[int], check: Check) -> Slicing:
        """Restore what is needless, then widen the chunks for as long as that pays."""
        slicing = self.restore(slicing, pinned, check)
        factors = {label: list(_GROWTH) for label in slicing.widths}  # Those that have not failed.
        while not self._is_spent and (options := dict(self._wider(slicing, pinned, factors))):
            times = {label: self.time(wider) for label, wider in options.items()}
            label = min(times, key=times.__getitem__)
            if times[label] > self.time(slicing) - _LEAST_SAVING or self._is_spent:
                break
            if check(options[label].widths):
                slicing = options[label]
            else:
                del factors[label][0]
        return slicing

    def _wider(
        self, slicing: Slicing, pinned: Collection[int], factors: dict[int, list[float]]
    ) -> Iterator[tuple[int, Slicing]]:
        """Each label's largest growth that may fit. The factors that cannot are struck out."""
        for label, width in slicing.widths.items():
            size, left = self._sizes[label], factors[label]
            while left and width < size and not self._is_spent:
                wider = _next_width(size, width, left[0], self._grains.get(label, 1))
                is_restored = wider == size and label not in pinned
                if option := self._if_it_fits(slicing, label, None if is_restored else wider):
                    yield label, option
                    break
                del left[0]

    def time(self, slicing: Slicing) -> float:
        """The base-2 logarithm of its running time, in multiply-adds."""
        return inf if self._is_spent else self.estimator.time(slicing, self._overheads)

    def excess(self, slicing: Slicing) -> float:
        return self._excess(slicing, self._limits)

    def _halved(self, slicing: Slicing, label: int) -> Iterator[Slicing]:
        """A label that is newly sliced may be the innermost loop or the outermost."""
        size, grain = self._sizes[label], self._grains.get(label, 1)
        aim = divide_up(slicing.widths.get(label, size), 2)
        aim = max(aim if aim < grain else aim // grain * grain, self._least_width(label))
        if self._has_few_schedules(option := self.estimator.changed(slicing, label, aim)):
            yield option
        else:
            width = next((n for n in range(aim, 0, -1)[:_DIVISORS_TRIED] if size % n == 0), 1)
            width = max(width, self._least_width(label))
            yield (option := self.estimator.changed(slicing, label, width))
        if slicing.widths and label not in slicing.widths:
            yield self.estimator.nested(option, [label, *slicing.widths])

    def _allowance(self, slicing: Slicing) -> Callable[[], bool]:
        """A test of whether estimates, from now on, have taken only a small share of one run."""
        estimator, start = self.estimator, self.estimator.effort
        share = estimator.cost(slicing) - log2(_MULTIPLY_ADDS_PER_EFFORT)
        allowed: float = 2 ** min(share, log2(_MOST_EFFORT_TO_IMPROVE))
        return lambda: estimator.effort < start + allowed and not self.is_late

    @property
    def _is_spent(self) -> bool:
        return self._is_hopeless or self.estimator.effort > _MOST_EFFORT

    @property
    def is_late(self) -> bool:
        """Whether there is no time left to improve on slices that fit."""
        return self._is_spent or perf_counter() > self._deadline

    def _least_width(self, label: int) -> int:
        return self._source.narrowest([label])[label]

    def _has_few_schedules(self, slicing: Slicing) -> bool:
        return count_schedules(self._source, slicing.widths) <= MOST_SCHEDULES

    def _if_it_fits(self, slicing: Slicing, label: int, width: int | None) -> Slicing | None:
        changed = self.estimator.changed(slicing, label, width)
        is_lowerable = width is None or self._has_few_schedules(changed)
        return changed if is_lowerable and not self.excess(changed) else None

    def _excess(self, slicing: Slicing, limits: Limits) -> float:
        """By how many bits the steps and the intermediates are past the limits, all told."""
        excess = 0.0
        if limits.max_size is not None:
            excess += self.estimator.oversize(slicing, limits.max_size).sum()
        if limits.nbytes is not None:
            alive, most = self.estimator.memory(slicing).alive, _as_float(limits.nbytes)
            excess += np.log2(np.maximum(alive, most) / most).sum()
        return float(excess)

    def _culprits(self, slicing: Slicing, limits: Limits, may_narrow: bool = False) -> Labels:
        """The free labels of the largest tensors that help to break a limit."""
        estimator, weights = self.estimator, slicing.elements + 1
        is_guilty = np.zeros(len(weights), bool)
        if limits.max_size is not None:
            is_guilty |= estimator.oversize(slicing, limits.max_size) > 0
        if limits.nbytes is not None:
            memory = estimator.memory(slicing)
            weights, worst = memory.nbytes, int(memory.alive.argmax())
            if memory.alive[worst] > _as_float(limits.nbytes):
                is_guilty |= estimator.is_alive(memory, worst)
        return self._free_labels(weights * is_guilty, slicing, may_narrow)

    def _free_labels(self, weights: Floats, slicing: Slicing, may_narrow: bool = False) -> Labels:
        """Those of the heaviest tensors that have any. If it `may_narrow`, a sliced label is free
        until it has its least width."""
        taken = {
            n for n, w in slicing.widths.items() if not may_narrow or w <= self._least_width(n)
        }
        taken |= self._source.whole
        found: list[list[int]] = []
        most = 1 if self._limits.nbytes is None else _TENSORS_TRIED
        for place in np.argsort(-weights, kind="stable"):
            if weights[place] <= 0 or len(found) == most:
                break
            if free := [label for label in self.estimator.labels[place] if label not in taken]:
                found.append(free)
        return tuple(dict.fromkeys(label for labels in found for label in labels))

    def _with_best(self, labels: Labels, slicing: Slicing, limits: Limits) -> Slicing:
        """Slice the best of the labels. Once the time to weigh them is spent, that is the one that
        the most large tensors have."""
        estimator = self.estimator
        if self._is_spent:
            weights = estimator.oversize(slicing, limits.max_size or 1) > 0
            best = max(labels, key=lambda label: estimator.count_holders(label, weights))
        else:
            best = self._by_merit(labels, slicing, limits)[0]
        return estimator.changed(slicing, best, self._least_width(best))

    def _by_merit(self, labels: Labels, slicing: Slicing, limits: Limits) -> list[int]:
        """First comes the label that does most to meet the limits, for the work that it repeats.
        Among equals it is one of the result, whose slices need no adding up."""
        estimator, kept = self.estimator, self._source.kept
        excess, cost = self._excess(slicing, limits), estimator.cost(slicing)

        def merit(label: int) -> tuple[float, bool, int]:
            sliced = estimator.changed(slicing, label, self._least_width(label))
            gain = max(excess - self._excess(sliced, limits), _LEAST_HARM)
            harm = max(estimator.cost(sliced) - cost, 0) + _LEAST_HARM
            return round(log2(gain / harm), _DIGITS), label in kept, self._sizes[label]

        return sorted(labels, key=merit, reverse=True)


def count_schedules(source: Sliceable, widths: Widths) -> int:
    """The most that one stage can need."""
    sizes = source.problem.sizes
    uneven = [n for n, width in widths.items() if sizes[n] % width or n in source.interiors]
    return prod(len(unlike_starts(source, label, widths[label])) for label in uneven)


def _as_float(nbytes: int) -> float:
    return min(nbytes, _MOST_BYTES) + 0.25  # The quarter keeps rounding from mattering.


def _next_width(size: int, width: int, factor: float, grain: int) -> int:
    """About `factor` times the width. If possible it is a multiple of the grain of the operands on
    disk, or else a divisor of the size, which leaves no narrower chunk."""
    aim = max(int(width * factor), width + 1)
    if aim >= size:
        return size
    if 1 < grain <= aim:
        return min(max(aim // grain, width // grain + 1) * grain, size)
    candidates = range(aim, (width + aim) // 2, -1)[:_DIVISORS_TRIED]
    even = divide_up(size, divide_up(size, aim))
    return next((n for n in candidates if size % n == 0), even if even > width else aim)
