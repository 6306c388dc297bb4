"""What Python and NumPy allocate in a block."""

import tracemalloc
from contextlib import contextmanager


class Allocations:
    peak = None
    """The most bytes that were held at once. It is known when the block has ended."""

    @property
    def held(self):
        """The bytes that are held now, of those allocated in the block so far."""
        return tracemalloc.get_traced_memory()[0]


@contextmanager
def allocations():
    traced = Allocations()
    tracemalloc.start()
    try:
        yield traced
        traced.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
