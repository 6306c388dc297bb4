"""What takes time in a sliced run apart from its arithmetic."""

from typing import NamedTuple


class Overheads(NamedTuple):
    """Times, in the multiply-adds that could be done meanwhile."""

    per_chunk: int
    per_step: int
    per_buffered_element: int


# At 1e11 multiply-adds a second: 3 microseconds of Python, 0.1 to start a nest, and a nanosecond.
CPU = Overheads(300_000, 10_000, 100)
# At 1e13 a second: 20 microseconds of Python, 2 for a launch, and a nanosecond.
GPU = Overheads(200_000_000, 20_000_000, 10_000)
