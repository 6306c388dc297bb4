"""Estimates of a sliced problem's memory and time, quick enough to compare many ways to slice.

Counts are base-2 logarithms, since they can pass the range of a float. Arrays run over the tensors,
operands first, or over the steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import gcd, log2
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einfold.planner.arithmetic import divide_up, size_of
from einfold.planner.bind import Labels
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import axes_of
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.planner.passes.slices.boxes import followers, read_windows, sizes_within
from einfold.planner.passes.slices.lower import stored_elements, sum_buffers
from einfold.planner.passes.slices.overheads import Overheads
from einfold.planner.passes.slices.split import MOST_NESTED, Sliceable, Widths

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Counts: TypeAlias = NDArray[np.intp]

# Where an operand is cut across its rows, half a cache line is wasted at each end.
_WASTED_BYTES_PER_RUN = 64
_ELEMENTS_PER_CALL = 1000  # Calling NumPy takes as long as reading this many.
_ADDING = 2  # Adding a chunk's result to a sum takes some four times as long as writing it.
_LARGEST_LOG = 1000  # A sum of many such powers of two is still a float.


class Slicing(NamedTuple):
    """One way to slice a problem. `Estimator.changed` gives its neighbours."""

    widths: Widths
    elements: Floats
    """In a chunk of each tensor."""
    shares: Floats
    """How many different chunks each tensor has."""
    step_shares: Floats
    """Among how many chunks each step's arithmetic is shared out."""
    waste: Floats
    """How many times as much as its chunks hold is read of each operand."""
    reached_by: Counts
    """How many sliced labels each tensor has, or is made from. It is not a logarithm."""
    levels: Counts
    """How many loops are around each tensor."""
    addends: int
    """How many chunks add up to each element of the result. It is not a logarithm."""


class Memory(NamedTuple):
    """The working memory of one way to slice, in bytes and not in their logarithms."""

    nbytes: Floats
    """For each tensor."""
    is_held: Flags
    """Whether a tensor's memory is taken throughout."""
    alive: Floats
    """At each step."""


class _Places(NamedTuple):
    """Where one label is."""

    in_tensor: Flags
    in_step: Flags
    reaches: Flags
    """Whether a tensor has it, or is made from one that does."""


class Estimator:
    """It holds one problem's tree as arrays."""

    def __init__(self, source: Sliceable, costs: Sequence[int] | None = None) -> None:
        """`costs` are those that a search gave the unsliced steps. As in the search, every repeated
        step then runs in every chunk. By default they are multiply-adds, in nested loops."""
        self.nests = costs is None
        problem = source.problem
        operands, steps, sizes = problem.operands, problem.pairings, problem.sizes
        self._source, self._sizes, self._kept = source, sizes, frozenset(source.kept)
        self._first = first = len(operands)
        own: list[Labels] = [tuple(t.strides) for t in operands] + [s.kept for s in steps]
        self._windows, self._followers = read_windows(steps), followers(steps)
        self.labels = [self._with_leaders(labels) for labels in own] if self._windows else own
        """Those that make each tensor smaller if they are sliced."""
        numbers = [t.number for t in operands] + [step.result for step in steps]
        places = {number: place for place, number in enumerate(numbers)}
        readers, counts = [len(numbers) - 1] * len(numbers), [1] * len(numbers)
        for place, step in enumerate(steps, first):
            for number in step.inputs:
                readers[places[number]] = place
                counts[place] += counts[places[number]]
        self._reader = np.array(readers)
        # In a depth-first order of the tensors, each subtree is one range.
        starts = [0] * len(numbers)
        for place, step in reversed(list(enumerate(steps, first))):
            start = starts[place] + 1
            for number in step.inputs:
                starts[places[number]], start = start, start + counts[places[number]]
        self._starts, self._stops = np.array(starts), np.add(starts, counts)

        self._stored = stored = [axes_of(t.strides) for t in operands] + own[first:]
        self._holders = defaultdict(list)
        for place, labels in enumerate(own):
            for label in labels:
                self._holders[label].append(place)
        self._openers = defaultdict(list)  # The steps that have a label through a window.
        for place, step in enumerate(steps, first):
            for window in step.windowing.read if step.windowing else ():
                self._openers[window.axis].append(place)
        self._grains = {places[number]: grains for number, grains in source.grains.items()}
        inmost = [labels[-1] if labels else -1 for labels in stored[:first]]
        self._fastest = np.array(inmost + [-1] * len(steps))  # An operand's label of least stride.
        self._costs = np.array([log2(n) for n in costs or [step.terms(sizes) for step in steps]])
        working = working_dtype(problem.dtype).itemsize
        self._itemsize = np.array([t.dtype.itemsize for t in operands] + [working] * len(steps))
        self._is_buffered = np.array([number in source.buffered for number in numbers])
        self._copied_bytes = sum(
            stored_elements(tensor, sizes) * tensor.dtype.itemsize
            for tensor in operands
            if tensor.number in source.copied
        )
        elements = np.array([log2(size_of(labels, sizes)) for labels in stored])
        none, never = np.zeros(len(numbers)), np.zeros(len(numbers), np.intp)
        self.unsliced = Slicing({}, elements, none, none[first:], none, never, never, 1)
        self._known: dict[int, _Places] = {}
        self.effort = 0
        """What estimates have cost so far, in elements of arrays that they have read."""

    def changed(self, slicing: Slicing, label: int, width: int | None) -> Slicing:
        """The slicing with a label at this width, or with None no longer sliced. A new label's loop
        is as far inside as it may be."""
        self.effort += len(self.labels) + _ELEMENTS_PER_CALL
        size, widths = self._sizes[label], dict(slicing.widths)
        old = widths.pop(label, None) if width is None else widths.get(label)
        if width is not None:
            widths[label] = width
        before, after = divide_up(size, old or size), divide_up(size, width or size)
        places, more = self._places(label), log2(after / before)
        elements = slicing.elements + places.in_tensor * log2((width or size) / (old or size))
        shares = slicing.shares + places.in_tensor * more
        step_shares = slicing.step_shares + places.in_step * more
        if label in self._followers:
            was, now = (
                sizes_within(self._sizes, n, self._windows) for n in (slicing.widths, widths)
            )
            for axis in self._followers[label]:
                on_axis, less = self._places(axis), log2(was[axis] / now[axis])
                elements -= on_axis.in_tensor * less
                shares += on_axis.in_tensor * less
                step_shares += (on_axis.in_step & ~places.in_step) * less
        waste = slicing.waste
        if self.nests:
            waste = waste + self._waste(label, width or size) - self._waste(label, old or size)
        addends = slicing.addends if label in self._kept else slicing.addends // before * after
        slicing = Slicing(
            widths,
            elements,
            shares,
            step_shares,
            waste,
            slicing.reached_by,
            slicing.levels,
            addends,
        )
        if old and width:
            return slicing
        reached_by = slicing.reached_by + places.reaches * (bool(width) - bool(old))
        return self.nested(slicing._replace(reached_by=reached_by), list(widths))

    def nested(self, slicing: Slicing, loops: Sequence[int]) -> Slicing:
        """The slicing with its loops in this order, as far as the result's labels allow."""
        widths = slicing.widths
        if not self.nests or len(loops) > MOST_NESTED:
            return slicing._replace(levels=(slicing.reached_by > 0) * len(loops))
        self.effort += len(loops) * _ELEMENTS_PER_CALL // 10
        widths = self._source.loops({label: widths[label] for label in loops})
        levels = np.zeros(len(self.labels), np.intp)
        for level, label in enumerate(widths, 1):
            levels[self._places(label).reaches] = level
        return slicing._replace(widths=widths, levels=levels)

    def of(self, widths: Widths) -> Slicing:
        slicing = self.unsliced
        for label, width in widths.items():
            slicing = self.changed(slicing, label, width)
        return slicing

    def count_holders(self, label: int, among: Flags) -> int:
        """How many of some tensors have a label."""
        return int(among[self._holders[label]].sum())

    def reach(self, label: int) -> float:
        """The cost of the unsliced steps that depend on a label."""
        return _total(self._costs[self._places(label).reaches[self._first :]])

    def oversize(self, slicing: Slicing, max_size: int) -> Floats:
        """How far each intermediate, and the result's partial sum, is past a number of elements."""
        # The half keeps rounding from mattering.
        excess: Floats = np.maximum(slicing.elements - (log2(2 * max_size + 1) - 1), 0)
        excess[: self._first] = 0
        excess[-1] *= slicing.addends > 1 or self._source.buffers_result
        return excess

    def memory(self, slicing: Slicing) -> Memory:
        first, steps, levels = self._first, len(self._costs), slicing.levels
        is_doubled = (levels == (len(slicing.widths) or -1)) & self._source.is_streamed
        copies = self._is_buffered * (1.0 + is_doubled)
        copies[first:] = 1
        copies[-1] = sum_buffers(self._source, slicing.addends)
        nbytes = np.exp2(np.minimum(slicing.elements, _LARGEST_LOG)) * self._itemsize * copies
        is_held = levels < levels[self._reader]
        is_held[:first] = is_held[-1] = True

        made = nbytes[first:] * ~is_held[first:]
        freed = np.bincount(self._reader[first:] - first, made, steps)
        by_level, alive = np.argsort(levels[first:], kind="stable"), np.empty(steps)
        alive[by_level] = np.cumsum((made - freed)[by_level]).clip(0)
        return Memory(nbytes, is_held, alive + freed + nbytes[is_held].sum() + self._copied_bytes)

    def is_alive(self, memory: Memory, step: int) -> Flags:
        """Which tensors are stored while a step runs."""
        now, places = self._first + step, np.arange(len(self.labels))
        is_alive: Flags = memory.is_held | (places <= now) & (self._reader >= now)
        return is_alive

    def cost(self, slicing: Slicing) -> float:
        """The sum of the steps' costs over all chunks."""
        return _total(self._costs + self._runs(slicing)[self._first :] - slicing.step_shares)

    def longest_chunk(self, slicing: Slicing) -> float:
        """The cost of a chunk in which every step runs."""
        return _total(self._costs - slicing.step_shares)

    def time(self, slicing: Slicing, overheads: Overheads) -> float:
        """`cost`, and what it takes to start the stages and move their data, in multiply-adds."""
        self.effort += 4 * (len(self.labels) + _ELEMENTS_PER_CALL)
        first, runs, levels = self._first, self._runs(slicing), slicing.levels
        chunk = self.unsliced.elements - slicing.shares
        moved = chunk + log2(MULTIPLY_ADDS_PER_ELEMENT)
        is_started = np.zeros(len(levels), bool)
        is_started[first:] = levels[first:] < levels[self._reader[first:]]
        is_started[-1] = True
        costs = [
            self._costs + runs[first:] - slicing.step_shares,
            moved + runs[self._reader] + slicing.waste * ~self._is_buffered,
            (moved + runs)[first:],  # Written as well as read.
            (moved + runs + _ADDING)[-1:] if slicing.addends > 1 else moved[:0],
            (chunk + runs + slicing.waste)[self._is_buffered]
            + log2(overheads.per_buffered_element),
            runs[first:] + log2(overheads.per_step),
            runs[self._is_buffered] + log2(overheads.per_buffered_chunk),
            slicing.shares[-1:][: self._source.is_streamed] + log2(overheads.per_buffered_chunk),
            runs[is_started] + log2(overheads.per_chunk),
            (runs + slicing.waste)[list(self._grains)] + log2(overheads.per_chunk_on_disk),
        ]
        return _total(np.concatenate(costs))

    def _runs(self, slicing: Slicing) -> Floats:
        """How often each tensor is made or fetched."""
        counts = (log2(divide_up(self._sizes[n], width)) for n, width in slicing.widths.items())
        return np.array([0.0, *accumulate(counts)])[slicing.levels]

    def _waste(self, label: int, width: int) -> Floats | float:
        """Cache lines, and the blocks of an operand on disk, are read whole."""
        if width == self._sizes[label]:
            return 0.0
        run_bytes = float(width) * self._itemsize
        waste: Floats = np.log2(1 + _WASTED_BYTES_PER_RUN / run_bytes) * (self._fastest == label)
        for place, grains in self._grains.items():
            grain = grains.get(label, 1)
            waste[place] += log2(min(width + grain - gcd(width, grain), self._sizes[label]) / width)
        return waste

    def _with_leaders(self, labels: Labels) -> Labels:
        leaders = (n for n, axes in self._followers.items() if not axes.isdisjoint(labels))
        return (*labels, *leaders)

    def _places(self, label: int) -> _Places:
        if label not in self._known:
            count, holders = len(self.labels), np.array(self._holders[label], np.intp)
            in_tensor, in_step = np.zeros((2, count), bool)
            in_tensor[holders] = True
            for operand in holders[holders < self._first]:  # A stride of 0 stores nothing.
                in_tensor[operand] = label in self._stored[operand]
            in_step[self._reader[holders]] = True
            for window in self._windows:
                in_step[self._openers[window.axis]] |= label in window.labels
            moved = [n for axis in self._followers.get(label, ()) for n in self._holders[axis]]
            starts = self._starts[[*holders, *moved]]
            before = np.cumsum(np.bincount(starts + 1, None, count + 1))
            reaches = before[self._stops] > before[self._starts]
            self._known[label] = _Places(in_tensor, in_step[self._first :], reaches)
        return self._known[label]


def _total(logs: Floats) -> float:
    largest = float(logs.max())
    return largest + log2(np.exp2(np.maximum(logs - largest, -_LARGEST_LOG)).sum())
