"""A result put together from chunks: each block is added up, and delivered when it is whole."""

import sys
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.devices import device_of, is_cupy, move
from einfold.executor.rescaling import Exponent, shift
from einfold.executor.slices.position import Position
from einfold.executor.slices.sums import Cascade
from einfold.executor.slices.transfers import Transfers
from einfold.planner.lowering import axes_of
from einfold.planner.passes.slices.lower import Slices, terms_per_sum
from einfold.planner.passes.slices.split import Widths
from einfold.progress import State

_STATE_VERSION = 1
# A chunk may pass the scale of the sums by this many bits before they are all scaled down for it.
_HEADROOM = 32


class Gatherer:
    """For each chunk in turn: write it to `target`, and call `take`. Without buffers, the chunks
    write the result themselves, and only `state` and `restore` are of use."""

    def __init__(
        self,
        slices: Slices,
        position: Position,
        result: Array,
        buffers: Sequence[Array],
        factors: Array | None,
        transfers: Transfers,
    ) -> None:
        """The result has an axis for each of `axes_of` its strides. `buffers` are flat."""
        self._slices, self._position, self._result = slices, position, result
        self._buffers, self._factors, self._transfers = buffers, factors, transfers
        self._axes = axes_of(slices.result)
        self._block_level = position.level_of(self._axes)
        self._cascade: Cascade | None = None
        self.exponent: Exponent = -inf
        """What a rescaled result, and its sums, have been divided by."""

    def target(self, level: int) -> Array:
        """Where the chunk goes that `Position.walk` has just gone to."""
        if self._cascade is None or 0 < level <= self._block_level:
            self._deliver()
            self._cascade = self._begin()
        return self._cascade.target

    def take(self, exponent: Exponent) -> None:
        assert self._cascade is not None
        if self._slices.source.is_rescaled and exponent > -inf:
            if exponent > self.exponent + _HEADROOM:
                if self.exponent > -inf:
                    self._transfers.wait()
                    for array in (self._result, *self._cascade.sums()):
                        shift(array, int(self.exponent - exponent))
                self.exponent = exponent
            shift(self._cascade.target, int(exponent - self.exponent))
        self._cascade.take()

    def finish(self) -> None:
        self._deliver()
        self._transfers.wait()

    def state(self, level: int) -> State:
        """All that has been done before the chunk that `Position.walk` has just gone to."""
        position = self._position
        if self._buffers:
            self.target(level)
        self._transfers.wait()
        has_blocks = any(position.box[n].start for n in self._axes if n in position.box)
        arrays = [self._result] * has_blocks + (self._cascade.sums() if self._cascade else [])
        facts = _identity(self._slices, position.widths) | {
            "chunks": position.number,
            "slices": position.slices_before(),
            "has_blocks": has_blocks,
            "counts": list(self._cascade.counts) if self._cascade else [],
            "exponent": self.exponent if self.exponent > -inf else None,
        }
        return State(facts, [move(array, None) for array in arrays])

    def restore(self, state: State | None) -> int:
        """Take up a state, if it is one of these loops. Returns the number of the next chunk."""
        position = self._position
        if state is None or not _has(state.position, _identity(self._slices, position.widths)):
            return 0
        facts, arrays = state.position, iter(state.arrays)
        next(position.walk(facts["chunks"]))
        cascade = self._begin() if self._buffers else None
        if any(facts["counts"]) and (not cascade or len(cascade.counts) != len(facts["counts"])):
            return 0
        targets = [self._result] * facts["has_blocks"]
        if cascade and any(facts["counts"]):
            targets += cascade.resume(facts["counts"])
        for target in targets:
            target[...] = move(next(arrays).reshape(target.shape), device_of(target))
        self._cascade = cascade
        self.exponent = -inf if facts["exponent"] is None else facts["exponent"]
        return int(facts["chunks"])

    def _begin(self) -> Cascade:
        problem = self._slices.source.problem
        self._block = block = self._result[self._position.index(self._axes)]
        buffers = [buffer[: block.size] for buffer in self._buffers]
        arrays = sys.modules["cupy"] if is_cupy(buffers[0]) else np
        return Cascade(buffers, getattr(arrays, problem.semiring.add), terms_per_sum(problem))

    def _deliver(self) -> None:
        if (cascade := self._cascade) and any(cascade.counts):
            total, spare = (x.reshape(self._block.shape) for x in (cascade.total(), cascade.spare))
            self._transfers.deliver(total, self._block, self._factors, spare)


def saved_widths(state: State | None, slices: Slices) -> Widths | None:
    """The loops of a state, if it belongs to this problem."""
    if state is None or not _has(state.position, _problem_identity(slices)):
        return None
    return dict(state.position["loops"])


def _identity(slices: Slices, widths: Widths) -> dict[str, Any]:
    return _problem_identity(slices) | {"loops": [list(loop) for loop in widths.items()]}


def _problem_identity(slices: Slices) -> dict[str, Any]:
    """A sum over chunks does not depend on the order of the steps, nor on the device."""
    source = slices.source
    return {
        "version": _STATE_VERSION,
        "sizes": list(source.problem.sizes),
        "axes": list(axes_of(slices.result)),
        "dtype": source.promoted.name,
        "is_rescaled": source.is_rescaled,
    }


def _has(position: Any, facts: Mapping[str, Any]) -> bool:
    return isinstance(position, Mapping) and all(position.get(k) == v for k, v in facts.items())
