"""Estimates of a sliced problem's memory and time, quick enough to compare many ways to slice.

Counts are base-2 logarithms, since they can pass the range of a float. Arrays run over the tensors,
operands first, or over the steps.
"""

from collections import defaultdict
from math import log2, prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einfold.planner.bind import Labels
from einfold.planner.dtypes import working_dtype
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.planner.passes.slices.lower import stored_elements, sum_buffers
from einfold.planner.passes.slices.overheads import CPU, GPU
from einfold.planner.passes.slices.split import Sliceable, Widths, axes_of, turns

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

_WASTED_BYTES_PER_RUN = (
    64  # Where an operand is cut across its rows: half a cache line at each end.
)
_ELEMENTS_PER_CALL = 1000  # Calling NumPy takes as long as passing over this many.
_LARGEST_LOG = 1000  # A sum of many such powers of two is still a float.
_TENSORS_TRIED = 3  # For labels to slice: about as many as one step has.


class _Label(NamedTuple):
    """Where one label is."""

    in_tensor: Flags
    in_step: Flags
    below: Flags
    """Whether a tensor has it, or is made from one that does."""


class Memory(NamedTuple):
    """What one way of slicing stores."""

    elements: Floats
    """In a pass's piece of each tensor."""
    nbytes: Floats
    """Of working memory for each tensor. Not a logarithm."""
    is_held: Flags
    """Whether a tensor's memory is taken throughout."""
    alive: Floats
    """Bytes at each step. Not a logarithm."""


class Estimator:
    def __init__(self, source: Sliceable, is_gpu: bool) -> None:
        problem = source.problem
        operands, steps = problem.operands, problem.pairings
        self._source, self._sizes, self._overheads = source, problem.sizes, GPU if is_gpu else CPU
        self._first = first = len(operands)
        self._labels = [tuple(t.strides) for t in operands] + [step.kept for step in steps]
        numbers = [t.number for t in operands] + [step.result for step in steps]
        places = {number: place for place, number in enumerate(numbers)}
        self._reader = np.full(len(numbers), len(numbers) - 1)
        for place, step in enumerate(steps, first):
            self._reader[[places[number] for number in step.inputs]] = place

        stored = [axes_of(t.strides) for t in operands] + self._labels[first:]
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        for place, labels in enumerate(self._labels):
            for label in labels:
                self._holders[label].append(place)
        self._stored = stored
        inmost = [labels[-1] if labels else -1 for labels in stored[:first]]
        self._fastest = np.array(inmost + [-1] * len(steps))  # An operand's label of least stride.
        self._elements = np.array([log2(prod([self._sizes[n] for n in each])) for each in stored])
        self._terms = np.array([log2(step.terms(self._sizes)) for step in steps])
        working = working_dtype(problem.dtype).itemsize
        self._itemsize = np.array([t.dtype.itemsize for t in operands] + [working] * len(steps))
        self._is_staged = np.array([number in source.staged for number in numbers])
        self._copied_bytes = sum(
            stored_elements(tensor, self._sizes) * tensor.dtype.itemsize
            for tensor in operands
            if tensor.number in source.copied
        )
        self._known: dict[int, _Label] = {}
        self.effort = 0
        """Spent on estimates so far, in elements of arrays passed over."""

    def memory(self, widths: Widths) -> Memory:
        first, steps = self._first, len(self._terms)
        elements, varies = self._elements.copy(), self._varies(widths)
        for label, width in widths.items():
            elements -= self._label(label).in_tensor * log2(self._sizes[label] / width)
        copies = self._is_staged.astype(float)
        copies[first:] = 1
        copies[-1] = sum_buffers(self._source, widths)
        nbytes = np.exp2(np.minimum(elements, _LARGEST_LOG)) * self._itemsize * copies
        is_held = varies[self._reader] & ~varies
        is_held[:first] = is_held[-1] = True

        alive = np.full(steps, nbytes[is_held].sum() + self._copied_bytes)
        ends = self._reader[first:] - first + 1
        for phase in (varies[first:], ~varies[first:]):
            made = nbytes[first:] * (phase & ~is_held[first:])
            alive += phase * np.cumsum(made - np.bincount(ends, made, steps + 1)[:steps]).clip(0)
        return Memory(elements, nbytes, is_held, alive)

    def excess(self, widths: Widths, nbytes: float, max_size: float) -> float:
        """How far the steps and the intermediates are past their bounds, all told."""
        memory = self.memory(widths)
        over_bytes = np.log2(np.maximum(memory.alive, nbytes) / nbytes)
        return float(over_bytes.sum() + self._oversize(memory, max_size).sum())

    def culprits(self, widths: Widths, nbytes: float, max_size: float) -> Labels:
        """The free labels of the largest tensors that help to break a bound."""
        memory = self.memory(widths)
        is_guilty = self._oversize(memory, max_size) > 0
        worst = int(memory.alive.argmax())
        if memory.alive[worst] > nbytes:
            now, places = self._first + worst, np.arange(len(is_guilty))
            is_guilty |= memory.is_held | (places <= now) & (self._reader >= now)
        return self._free_labels(memory.nbytes * is_guilty, widths)

    def bulkiest(self, widths: Widths) -> Labels:
        """The free labels of the largest tensors, whether or not they take working memory."""
        return self._free_labels(self.memory(widths).elements + 1, widths)

    def multiply_adds(self, widths: Widths) -> float:
        return float(np.logaddexp2.reduce(self._work(widths, self._varies(widths))))

    def time(self, widths: Widths) -> float:
        """In multiply-adds."""
        varies, overheads = self._varies(widths), self._overheads
        moved, staged = self._elements.copy(), self._elements.copy()
        refreshes = np.zeros(len(moved), bool)  # A staged piece stays while only inner loops turn.
        passes = 0.0
        for label in reversed(self._source.loops(widths)):
            has, count = self._label(label).in_tensor, self._log_turns(label, widths)
            moved += count * (varies[self._reader] & ~has)
            staged += count * (refreshes & ~has)
            run_bytes = float(widths[label]) * self._itemsize
            wasted = np.log2(1 + _WASTED_BYTES_PER_RUN / run_bytes) * (self._fastest == label)
            moved += wasted * ~self._is_staged
            staged += wasted
            refreshes |= has
            passes += count
        steps = int(varies[self._first :].sum())
        overhead = overheads.per_pass + overheads.per_step * steps
        costs = [
            self._work(widths, varies),
            moved + log2(MULTIPLY_ADDS_PER_ELEMENT),
            moved[self._first :] + log2(MULTIPLY_ADDS_PER_ELEMENT),  # Written as well as read.
            staged[self._is_staged] + log2(overheads.per_staged_element),
            np.array([passes + log2(overhead)]),
        ]
        return float(np.logaddexp2.reduce(np.concatenate(costs)))

    def _work(self, widths: Widths, varies: Flags) -> Floats:
        """Each step's multiply-adds over all passes."""
        repeats = np.zeros(len(self._terms))
        for label in widths:
            repeats += self._log_turns(label, widths) * ~self._label(label).in_step
        work: Floats = self._terms + repeats * varies[self._first :]
        return work

    def _oversize(self, memory: Memory, max_size: float) -> Floats:
        is_intermediate = memory.nbytes > 0
        is_intermediate[: self._first] = False
        return np.where(is_intermediate, memory.elements - log2(max_size + 0.5), 0).clip(0)

    def _free_labels(self, weights: Floats, widths: Widths) -> Labels:
        found: list[list[int]] = []
        for place in np.argsort(-weights, kind="stable"):
            if weights[place] <= 0 or len(found) == _TENSORS_TRIED:
                break
            labels = [n for n in self._labels[place] if n not in widths]
            if free := [label for label in labels if label not in self._source.whole]:
                found.append(free)
        return tuple(dict.fromkeys(label for labels in found for label in labels))

    def _log_turns(self, label: int, widths: Widths) -> float:
        return log2(turns(self._sizes[label], widths[label]))

    def _varies(self, widths: Widths) -> Flags:
        """Every estimate starts here, and makes a few passes for each label."""
        self.effort += len(widths) * (len(self._labels) + _ELEMENTS_PER_CALL)
        varies = np.full(len(self._labels), not widths)
        for label in widths:
            varies |= self._label(label).below
        return varies

    def _label(self, label: int) -> _Label:
        if label not in self._known:
            holders = self._holders[label]
            in_tensor, in_step, below = np.zeros((3, len(self._labels)), bool)
            in_tensor[[place for place in holders if label in self._stored[place]]] = True
            in_step[self._reader[holders]] = True
            for place in holders:
                while not below[place]:
                    below[place], place = True, self._reader[place]
            self._known[label] = _Label(in_tensor, in_step[self._first :], below)
        return self._known[label]
