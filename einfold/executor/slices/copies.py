"""The operands that a sliced run copies whole. There may be thousands of tiny ones, so they go end
to end into one buffer, in a few calls of the array library."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from einfold.cache import MIB
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, Backend, dense_form
from einfold.executor.rescaling import Exponent, new_scaler, total_exponent
from einfold.executor.slices.transfers import Transfers
from einfold.planner.passes.slices.lower import Slices

# Making a view of each copy takes longer than filling it, so a small buffer is kept with its views.
_MOST_KEPT_BYTES = MIB


class _Buffer(NamedTuple):
    flat: Array
    matrices: list[Array]
    """Copies of one length lie together, as the rows of a matrix."""
    views: dict[int, Array]
    """By operand."""


class Copies:
    def __init__(self, slices: Slices, backend: Backend) -> None:
        self._source = source = slices.source
        self._backend, self._dtype = backend, backend.storage_dtype(source.promoted)
        self._numbers = sorted(source.copied, key=lambda n: (slices.buffers[n].elements, n))
        positions = {tensor.number: at for at, tensor in enumerate(source.problem.operands)}
        self._positions = [positions[number] for number in self._numbers]
        self._lengths = [slices.buffers[number].elements for number in self._numbers]
        conjugated = (tensor.number for tensor in source.problem.operands if tensor.is_conjugated)
        self._conjugated = source.copied.intersection(conjugated)
        nbytes = sum(self._lengths) * self._dtype.itemsize
        # Another stream may use a GPU's buffer next only if the run waits, as a rescaled one does.
        is_kept = nbytes <= _MOST_KEPT_BYTES and (backend.device is None or source.is_rescaled)
        self.nbytes = nbytes * is_kept
        """What it keeps between runs."""
        self._irregular: list[int] | None = None
        """Those that a GPU must first convert or make contiguous. Every run has the same forms."""
        self._kept = deque[_Buffer](maxlen=int(is_kept))

    @contextmanager
    def made(
        self, operands: Sequence[Array], transfers: Transfers
    ) -> Iterator[tuple[dict[int, Array], Exponent]]:
        """The copies by number, which last as long as the context, and the power of two that
        rescaling has taken out of them."""
        if not self._numbers:
            yield {}, 0
            return
        try:
            buffer = self._kept.pop()
        except IndexError:  # It is the first run, or another thread has the buffer.
            buffer = self._new_buffer()
        exponent = self._fill(buffer, list(map(operands.__getitem__, self._positions)), transfers)
        for number in self._conjugated:
            np.conjugate(buffer.views[number], out=buffer.views[number])
        yield buffer.views.copy(), exponent
        self._kept.append(buffer)

    def _new_buffer(self) -> _Buffer:
        flat = allocate(self._backend, dense_form((sum(self._lengths),), self._dtype))
        matrices, start = [], 0
        for length, count in Counter(self._lengths).items():
            matrices.append(flat[start : start + count * length].reshape(count, length))
            start += count * length
        rows = (matrix[at] for matrix in matrices for at in range(len(matrix)))
        return _Buffer(flat, matrices, dict(zip(self._numbers, rows)))

    def _fill(self, buffer: _Buffer, operands: list[Array], transfers: Transfers) -> Exponent:
        source, dtype, is_host = self._source, self._dtype, self._backend.device is None
        if dtype != source.promoted:
            operands = [transfers.rounded(operand, dtype) for operand in operands]
        if source.is_streamed:
            buffer.flat.set(np.concatenate(operands, None, dtype=dtype, casting="unsafe"))
            operands = list(buffer.views.values())
        elif not is_host:
            if self._irregular is None:
                are_dense = (x.flags.c_contiguous and x.dtype == dtype for x in operands)
                self._irregular = [at for at, is_dense in enumerate(are_dense) if not is_dense]
            for at in self._irregular:
                operands[at] = operands[at].astype(dtype, "C")
        if source.is_rescaled:
            scaler, first = new_scaler(self._backend, dtype, len(operands)), 0
            for matrix in buffer.matrices:
                scaler.copy_rows(operands[first : first + len(matrix)], matrix)
                first += len(matrix)
            return total_exponent(scaler.largest())
        if is_host:
            np.concatenate(operands, None, buffer.flat, casting="unsafe")
        elif not source.is_streamed:
            self._backend.arrays.concatenate([each.ravel() for each in operands], out=buffer.flat)
        return 0
