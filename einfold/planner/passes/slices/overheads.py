"""What takes time in a sliced run apart from its arithmetic."""

from typing import NamedTuple


class Overheads(NamedTuple):
    """Times, in the multiply-adds that could be done meanwhile."""

    per_chunk: int
    per_step: int
    per_buffered_element: int
    per_chunk_on_disk: int
    longest_chunk: int
    """Between two chances to save a run, or to stop it."""


# At 1e11 multiply-adds a second: 3 microseconds of Python, 0.1 to start a nest, a nanosecond,
# 5 milliseconds for the calls of a storage library, and a second.
CPU = Overheads(300_000, 10_000, 100, 5 * 10**8, 10**11)
# At 1e13 a second: 20 microseconds of Python, 2 for a launch, 0.2 nanoseconds, and the same again.
GPU = Overheads(200_000_000, 20_000_000, 2_000, 5 * 10**10, 10**13)


def overheads_of(is_gpu: bool) -> Overheads:
    return GPU if is_gpu else CPU
