"""Estimates of a sliced problem's memory and time, quick enough to compare many ways to slice.

Counts are base-2 logarithms, since they can pass the range of a float. Arrays run over the tensors,
operands first, or over the steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import log2, prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.dtypes import working_dtype
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.planner.passes.slices.lower import stored_elements, sum_buffers
from einfold.planner.passes.slices.overheads import Overheads
from einfold.planner.passes.slices.split import Sliceable, Widths, axes_of

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

# Where an operand is cut across its rows, half a cache line is wasted at each end.
_WASTED_BYTES_PER_RUN = 64
_ELEMENTS_PER_CALL = 1000  # Calling NumPy takes as long as reading this many.
_LARGEST_LOG = 1000  # A sum of many such powers of two is still a float.


class Slicing(NamedTuple):
    """One way to slice a problem. `Estimator.changed` gives its neighbours."""

    widths: Widths
    elements: Floats
    """In a chunk of each tensor."""
    reached_by: NDArray[np.int32]
    """How many sliced labels each tensor has, or is made from. It is not a logarithm."""
    repeats: Floats
    """How often each step's arithmetic is repeated, if a sliced label reaches it."""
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
    outside_step: Flags
    reaches: Flags
    """Whether a tensor has it, or is made from one that does."""


class Estimator:
    """It holds one problem's tree as arrays."""

    def __init__(self, source: Sliceable, costs: Sequence[int] | None = None) -> None:
        """`costs` are those of the unsliced steps, and by default their multiply-adds."""
        problem = source.problem
        operands, steps, sizes = problem.operands, problem.pairings, problem.sizes
        self._source, self._sizes, self._kept = source, sizes, frozenset(source.kept)
        self._first = first = len(operands)
        self.labels: list[Labels] = [tuple(t.strides) for t in operands] + [s.kept for s in steps]
        """Of each tensor."""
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

        self._stored = stored = [axes_of(t.strides) for t in operands] + self.labels[first:]
        holders = defaultdict(list)
        for place, labels in enumerate(self.labels):
            for label in labels:
                holders[label].append(place)
        self.holders = {label: np.array(places) for label, places in holders.items()}
        """For each label, the tensors that have it."""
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
        elements = np.array([log2(prod([sizes[n] for n in labels])) for labels in stored])
        self.unsliced = Slicing(
            {}, elements, np.zeros(len(numbers), np.int32), np.zeros(len(steps)), 1
        )
        self._known: dict[int, _Places] = {}
        self.effort = 0
        """What estimates have cost so far, in elements of arrays that they have read."""

    def changed(self, slicing: Slicing, label: int, width: int | None = 1) -> Slicing:
        """The slicing with a label at this width, or with None no longer sliced."""
        self.effort += len(self.labels) + _ELEMENTS_PER_CALL
        size, places, widths = self._sizes[label], self._places(label), dict(slicing.widths)
        old = widths.pop(label, None) if width is None else widths.get(label)
        if width is not None:
            widths[label] = width
        before, after = divide_up(size, old or size), divide_up(size, width or size)
        return Slicing(
            widths,
            slicing.elements + places.in_tensor * log2((width or size) / (old or size)),
            slicing.reached_by + places.reaches * np.int32(bool(width) - bool(old)),
            slicing.repeats + places.outside_step * log2(after / before),
            slicing.addends if label in self._kept else slicing.addends // before * after,
        )

    def of(self, widths: Widths) -> Slicing:
        slicing = self.unsliced
        for label, width in widths.items():
            slicing = self.changed(slicing, label, width)
        return slicing

    def oversize(self, slicing: Slicing, max_size: int) -> Floats:
        """How far each intermediate, and the result's partial sum, is past a number of elements."""
        # The half keeps rounding from mattering.
        excess: Floats = np.maximum(slicing.elements - (log2(2 * max_size + 1) - 1), 0)
        excess[: self._first] = 0
        excess[-1] *= slicing.addends > 1 or self._source.buffers_result
        return excess

    def memory(self, slicing: Slicing) -> Memory:
        first, steps, varies = self._first, len(self._costs), slicing.reached_by > 0
        copies = self._is_buffered.astype(float)
        copies[first:] = 1
        copies[-1] = sum_buffers(self._source, slicing.addends)
        nbytes = np.exp2(np.minimum(slicing.elements, _LARGEST_LOG)) * self._itemsize * copies
        is_held = varies[self._reader] & ~varies
        is_held[:first] = is_held[-1] = True

        alive = np.full(steps, nbytes[is_held].sum() + self._copied_bytes)
        ends = self._reader[first:] - first + 1
        for phase in (varies[first:], ~varies[first:]):
            made = nbytes[first:] * (phase & ~is_held[first:])
            alive += phase * np.cumsum(made - np.bincount(ends, made, steps + 1)[:steps]).clip(0)
        return Memory(nbytes, is_held, alive)

    def is_alive(self, memory: Memory, step: int) -> Flags:
        """Which tensors are stored while a step runs."""
        now, places = self._first + step, np.arange(len(self.labels))
        is_alive: Flags = memory.is_held | (places <= now) & (self._reader >= now)
        return is_alive

    def cost(self, slicing: Slicing) -> float:
        """The sum of the steps' costs over all chunks."""
        return _total(self._step_costs(slicing))

    def time(self, slicing: Slicing, overheads: Overheads) -> float:
        """That, and what it takes to start the chunks and move their data, in multiply-adds."""
        widths, varies = slicing.widths, slicing.reached_by > 0
        self.effort += len(widths) * (len(self.labels) + _ELEMENTS_PER_CALL)
        moved, buffered = self.unsliced.elements.copy(), self.unsliced.elements.copy()
        refills = np.zeros(len(moved), bool)  # A buffer stays while only inner loops advance.
        chunks = 0.0
        for label in reversed(self._source.loops(widths)):
            has = self._places(label).in_tensor
            count = log2(divide_up(self._sizes[label], widths[label]))
            moved += count * (varies[self._reader] & ~has)
            buffered += count * (refills & ~has)
            run_bytes = float(widths[label]) * self._itemsize
            wasted = np.log2(1 + _WASTED_BYTES_PER_RUN / run_bytes) * (self._fastest == label)
            moved += wasted * ~self._is_buffered
            buffered += wasted
            refills |= has
            chunks += count
        overhead = overheads.per_chunk + overheads.per_step * int(varies[self._first :].sum())
        costs = [
            self._step_costs(slicing),
            moved + log2(MULTIPLY_ADDS_PER_ELEMENT),
            moved[self._first :] + log2(MULTIPLY_ADDS_PER_ELEMENT),  # Written as well as read.
            buffered[self._is_buffered] + log2(overheads.per_buffered_element),
            np.array([chunks + log2(overhead)]),
        ]
        return _total(np.concatenate(costs))

    def _step_costs(self, slicing: Slicing) -> Floats:
        costs: Floats = self._costs + slicing.repeats * (slicing.reached_by[self._first :] > 0)
        return costs

    def _places(self, label: int) -> _Places:
        if label not in self._known:
            holders = self.holders[label]
            in_tensor, in_step = np.zeros((2, len(self.labels)), bool)
            in_tensor[holders] = True
            for operand in holders[holders < self._first]:  # A stride of 0 stores nothing.
                in_tensor[operand] = label in self._stored[operand]
            in_step[self._reader[holders]] = True
            before = np.cumsum(np.bincount(self._starts[holders] + 1, None, len(self.labels) + 1))
            reaches = before[self._stops] > before[self._starts]
            self._known[label] = _Places(in_tensor, ~in_step[self._first :], reaches)
        return self._known[label]


def _total(logs: Floats) -> float:
    largest = float(logs.max())
    return largest + log2(np.exp2(np.maximum(logs - largest, -_LARGEST_LOG)).sum())
