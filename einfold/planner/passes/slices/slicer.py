"""The slicer, which chooses the labels to slice and the widths of their chunks, by estimates.

The search for an order asks it about each tree that it weighs, and `fit` about the real problem.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf, log2

import numpy as np

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.passes.slices.estimate import Estimator, Floats, Slicing
from einfold.planner.passes.slices.lower import MOST_RAGGED
from einfold.planner.passes.slices.overheads import CPU, Overheads
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths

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
        """`costs` are those of the unsliced steps, and by default their multiply-adds."""
        self._source, self._limits, self._overheads = source, limits, overheads
        self._sizes = source.problem.sizes
        self.estimator = Estimator(source, costs)

    def ranked(self, slicing: Slicing) -> list[int]:
        """The labels that would help to meet the limits, best first. None do once those are met."""
        return self._by_merit(self._culprits(slicing, self._limits), slicing, self._limits)

    def narrow(self, slicing: Slicing, spared: int | None = None) -> Slicing:
        """Slice more labels, until it fits or no label would help but one that is `spared`."""
        while labels := tuple(n for n in self._culprits(slicing, self._limits) if n != spared):
            slicing = self._with_best(labels, slicing, self._limits)
        return slicing

    def improve(self, slicing: Slicing, pinned: Collection[int] = ()) -> Slicing:
        """Try to do without each label in turn, since one that was best when it was chosen may be
        a poor match for those that followed. It takes a small share of one run's time."""
        estimator, untried = self.estimator, list(slicing.widths)
        least, cost = estimator.cost(estimator.unsliced), estimator.cost(slicing)
        start, excess = estimator.effort, self._excess(slicing, self._limits)
        allowed = 2 ** min(cost - log2(_MULTIPLY_ADDS_PER_EFFORT), log2(_MOST_EFFORT_TO_IMPROVE))
        while untried and cost > least + _LEAST_SAVING and estimator.effort < start + allowed:
            if (label := untried.pop(0)) in slicing.widths and label not in pinned:
                other = self.narrow(estimator.changed(slicing, label, None), label)
                other = self.restore(other, pinned)
                is_cheaper = estimator.cost(other) < cost - _LEAST_SAVING
                if is_cheaper and self._excess(other, self._limits) <= excess:
                    slicing, cost, untried = other, estimator.cost(other), list(other.widths)
        return slicing

    def narrow_further(self, slicing: Slicing, peak_bytes: int) -> Slicing:
        """Slice another label, since lowering has found that `peak_bytes` are really needed."""
        # Gaps in the workspace make an estimate somewhat low. If it is far too low, the memory is
        # the kernels' own, which shrinks only with the tensors that they work on.
        estimate, aim = int(self.estimator.memory(slicing).alive.max()), self._limits
        if 2 * estimate > peak_bytes:
            aim = aim._replace(nbytes=estimate // 2)
        labels = self._culprits(slicing, aim) or self._free_labels(slicing.elements + 1, slicing)
        return self._with_best(labels, slicing, aim)

    def restore(
        self, slicing: Slicing, pinned: Collection[int] = (), check: Check = lambda _: True
    ) -> Slicing:
        """Stop slicing the labels that later ones have made needless, unless they are pinned."""
        times = {
            label: self._time(fewer)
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
            times = {label: self._time(wider) for label, wider in options.items()}
            label = min(times, key=times.__getitem__)
            if times[label] > self._time(slicing) - _LEAST_SAVING or self._is_spent:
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
                wider = _next_width(size, width, left[0])
                is_restored = wider == size and label not in pinned
                if option := self._if_it_fits(slicing, label, None if is_restored else wider):
                    yield label, option
                    break
                del left[0]

    @property
    def _is_spent(self) -> bool:
        return self.estimator.effort > _MOST_EFFORT

    def _time(self, slicing: Slicing) -> float:
        return inf if self._is_spent else self.estimator.time(slicing, self._overheads)

    def _if_it_fits(self, slicing: Slicing, label: int, width: int | None) -> Slicing | None:
        changed = self.estimator.changed(slicing, label, width)
        ragged = sum(self._sizes[n] % each > 0 for n, each in changed.widths.items())
        return None if ragged > MOST_RAGGED or self._excess(changed, self._limits) else changed

    def _excess(self, slicing: Slicing, limits: Limits) -> float:
        """By how many bits the steps and the intermediates are past the limits, all told."""
        excess = 0.0
        if limits.max_size is not None:
            excess += self.estimator.oversize(slicing, limits.max_size).sum()
        if limits.nbytes is not None:
            alive, most = self.estimator.memory(slicing).alive, _as_float(limits.nbytes)
            excess += np.log2(np.maximum(alive, most) / most).sum()
        return float(excess)

    def _culprits(self, slicing: Slicing, limits: Limits) -> Labels:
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
        return self._free_labels(weights * is_guilty, slicing)

    def _free_labels(self, weights: Floats, slicing: Slicing) -> Labels:
        """Those of the heaviest tensors that have any."""
        found: list[list[int]] = []
        most = 1 if self._limits.nbytes is None else _TENSORS_TRIED
        for place in np.argsort(-weights, kind="stable"):
            if weights[place] <= 0 or len(found) == most:
                break
            labels = [n for n in self.estimator.labels[place] if n not in slicing.widths]
            if free := [label for label in labels if label not in self._source.whole]:
                found.append(free)
        return tuple(dict.fromkeys(label for labels in found for label in labels))

    def _with_best(self, labels: Labels, slicing: Slicing, limits: Limits) -> Slicing:
        """Slice the best of the labels. Once the time to weigh them is spent, that is the one that
        the most large tensors have."""
        estimator = self.estimator
        if self._is_spent:
            weights = estimator.oversize(slicing, limits.max_size or 1) > 0
            best = max(labels, key=lambda label: weights[estimator.holders[label]].sum())
        else:
            best = self._by_merit(labels, slicing, limits)[0]
        return estimator.changed(slicing, best)

    def _by_merit(self, labels: Labels, slicing: Slicing, limits: Limits) -> list[int]:
        """First comes the label that does most to meet the limits, for the work that it repeats.
        Among equals it is one of the result, whose slices need no adding up."""
        estimator, kept = self.estimator, self._source.kept
        excess, cost = self._excess(slicing, limits), estimator.cost(slicing)

        def merit(label: int) -> tuple[float, bool, int]:
            sliced = estimator.changed(slicing, label)
            gain = max(excess - self._excess(sliced, limits), _LEAST_HARM)
            harm = estimator.cost(sliced) - cost + _LEAST_HARM
            return round(log2(gain / harm), _DIGITS), label in kept, self._sizes[label]

        return sorted(labels, key=merit, reverse=True)


def _as_float(nbytes: int) -> float:
    return min(nbytes, _MOST_BYTES) + 0.25  # The quarter keeps rounding from mattering.


def _next_width(size: int, width: int, factor: float) -> int:
    """About `factor` times the width, and if possible a divisor, which leaves no narrower chunk."""
    aim = max(int(width * factor), width + 1)
    if aim >= size:
        return size
    candidates = range(aim, (width + aim) // 2, -1)[:_DIVISORS_TRIED]
    even = divide_up(size, divide_up(size, aim))
    return next((n for n in candidates if size % n == 0), even if even > width else aim)
