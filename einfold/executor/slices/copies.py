"""The operands that a sliced run copies whole. There may be thousands of tiny ones, so they go end
to end into one buffer, in a few calls of the array library."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np

from einfold.cache import MIB
from einfold.executor.backend import Array, Backend
from einfold.executor.devices import move
from einfold.executor.rescaling import Exponent, normalize_each
from einfold.executor.slices.transfers import Transfers
from einfold.planner.passes.slices.lower import Slices

# Making a view of each copy takes longer than filling it, so a small buffer is kept with its views.
_MOST_KEPT_BYTES = MIB


class Copies:
    def __init__(self, slices: Slices, backend: Backend) -> None:
        self._source = source = slices.source
        self._backend, self._numbers = backend, sorted(source.copied)
        self._dtype = backend.storage_dtype(source.promoted)
        self._lengths = np.array([slices.buffers[number].elements for number in self._numbers], int)
        conjugated = (tensor.number for tensor in source.problem.operands if tensor.is_conjugated)
        self._conjugated = source.copied.intersection(conjugated)
        nbytes = int(self._lengths.sum()) * self._dtype.itemsize
        self.nbytes = nbytes if nbytes <= _MOST_KEPT_BYTES and backend.device is None else 0
        """What it keeps between runs."""
        self._kept = deque[tuple[Array, dict[int, Array]]](maxlen=int(bool(self.nbytes)))

    @contextmanager
    def made(self, tensors: dict[int, Array], transfers: Transfers) -> Iterator[Exponent]:
        """Put the copies in their operands' places, for as long as a run lasts. It gives the power
        of two that rescaling has taken out of them."""
        if not self._numbers:
            yield 0
            return
        try:
            flat, views = self._kept.pop()
        except IndexError:  # It is the first run, or another thread has the buffer.
            flat, views = self._new_buffer()
        exponent = self._fill(flat, list(map(tensors.__getitem__, self._numbers)), transfers)
        for number in self._conjugated:
            np.conjugate(views[number], out=views[number])
        tensors |= views
        yield exponent
        self._kept.append((flat, views))

    def _new_buffer(self) -> tuple[Array, dict[int, Array]]:
        edges = [0, *accumulate(self._lengths.tolist())]
        flat = self._backend.arrays.empty(edges[-1], self._dtype)
        return flat, {
            n: flat[start:stop] for n, (start, stop) in zip(self._numbers, pairwise(edges))
        }

    def _fill(self, flat: Array, operands: list[Array], transfers: Transfers) -> Exponent:
        source, is_on_host = self._source, self._backend.device is None
        if self._dtype != source.promoted:
            operands = [transfers.rounded(operand, self._dtype) for operand in operands]
        if is_on_host or source.is_streamed:
            joined = flat if is_on_host else np.empty(flat.shape, flat.dtype)
            np.concatenate(operands, None, joined, casting="unsafe")
        else:
            converted = [operand.astype(flat.dtype, copy=False).ravel() for operand in operands]
            self._backend.arrays.concatenate(converted, out=flat)
            if not source.is_rescaled:
                return 0
            joined = move(flat, None)
        exponent = normalize_each(joined, self._lengths) if source.is_rescaled else 0
        if joined is not flat:
            flat.set(joined)
        return exponent
