"""Copying chunks of the operands to buffers, and blocks of the result out of them."""

from einfold.executor.backend import Array
from einfold.executor.stored import StoredArray
from einfold.executor.sums import combine
from einfold.planner.dtypes import DType, is_rounded_first


class Transfers:
    """Those of one run, whose arrays are on its own device."""

    def __init__(self, promoted: DType) -> None:
        self._promoted = promoted

    def fill(self, number: int, chunk: Array, buffer: Array) -> Array:
        """Copy a chunk of an operand to the start of its flat buffer. Returns where it now is."""
        start = buffer[: chunk.size]
        self.write(chunk, start.reshape(chunk.shape))
        return start

    def write(self, chunk: Array, target: Array) -> None:
        """Convert some of an operand's elements, as the contraction's dtype has it."""
        if isinstance(chunk, StoredArray):
            is_rounded = is_rounded_first(chunk.dtype, self._promoted, target.dtype)
            chunk.read_into(target, self._promoted if is_rounded else None)
        else:
            target[...] = self.rounded(chunk, target.dtype)

    def rounded(self, chunk: Array, stored: DType) -> Array:
        if is_rounded_first(chunk.dtype, self._promoted, stored):
            return chunk.astype(self._promoted, copy=False)
        return chunk

    def deliver(self, total: Array, block: Array, factors: Array | None, spare: Array) -> None:
        """Put a finished sum in its block of the result, by the time that `wait` returns."""
        if factors is None:
            block[...] = total
        else:
            combine(block, total, factors, spare)

    def wait(self) -> None:
        """Return once every block that was delivered is in the result."""

    def close(self) -> None:
        """Return once nothing is being copied to the run's buffers, which may then be freed."""
