"""The operands that a sliced run copies whole. There may be thousands of tiny ones, so they go end
to end into one buffer, in a few calls of the array library."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from einfold.cache import MIB
from einfold.executor.backend import Array, Backend
from einfold.executor.rescaling import Exponent, normalize_rows
from einfold.executor.slices.transfers import Transfers
from einfold.planner.passes.slices.lower import Slices

# Making a view of each copy takes longer than filling it, so a small buffer is kept with its views.
_MOST_KEPT_BYTES = MIB


class _Buffer(NamedTuple):
    flat: Array
    matrices: list[Array]
    views: dict[int, Array]
    """By operand."""


class Copies:
    def __init__(self, slices: Slices, backend: Backend) -> None:
        self._source = source = slices.source
        self._backend, self._dtype = backend, backend.storage_dtype(source.promoted)
        # Those of one length lie together, as the rows of a matrix.
        self._numbers = sorted(source.copied, key=lambda n: (slices.buffers[n].elements, n))
        self._lengths = [slices.buffers[number].elements for number in self._numbers]
        conjugated = (tensor.number for tensor in source.problem.operands if tensor.is_conjugated)
        self._conjugated = source.copied.intersection(conjugated)
        nbytes = sum(self._lengths) * self._dtype.itemsize
        self.nbytes = nbytes if nbytes <= _MOST_KEPT_BYTES and backend.device is None else 0
        """What it keeps between runs."""
        self._kept = deque[_Buffer](maxlen=int(bool(self.nbytes)))

    @contextmanager
    def made(self, tensors: dict[int, Array], transfers: Transfers) -> Iterator[Exponent]:
        """Put the copies in their operands' places, for as long as a run lasts. It gives the power
        of two that rescaling has taken out of them."""
        if not self._numbers:
            yield 0
            return
        try:
            buffer = self._kept.pop()
        except IndexError:  # It is the first run, or another thread has the buffer.
            buffer = self._new_buffer()
        self._fill(buffer.flat, list(map(tensors.__getitem__, self._numbers)), transfers)
        for number in self._conjugated:
            np.conjugate(buffer.views[number], out=buffer.views[number])
        tensors |= buffer.views
        yield normalize_rows(buffer.matrices) if self._source.is_rescaled else 0
        self._kept.append(buffer)

    def _new_buffer(self) -> _Buffer:
        flat = self._backend.arrays.empty(sum(self._lengths), self._dtype)
        matrices, start = [], 0
        for length, count in Counter(self._lengths).items():
            matrices.append(flat[start : start + count * length].reshape(count, length))
            start += count * length
        rows = (matrix[at] for matrix in matrices for at in range(len(matrix)))
        return _Buffer(flat, matrices, dict(zip(self._numbers, rows)))

    def _fill(self, flat: Array, operands: list[Array], transfers: Transfers) -> None:
        if self._dtype != self._source.promoted:
            operands = [transfers.rounded(operand, self._dtype) for operand in operands]
        if self._backend.device is None:
            np.concatenate(operands, None, flat, casting="unsafe")
        elif self._source.is_streamed:
            flat.set(np.concatenate(operands, None, dtype=flat.dtype, casting="unsafe"))
        else:
            converted = [operand.astype(flat.dtype, copy=False).ravel() for operand in operands]
            self._backend.arrays.concatenate(converted, out=flat)
