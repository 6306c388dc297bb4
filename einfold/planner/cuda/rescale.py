"""The launches that scale arrays by powers of two, for `scaled_einsum`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up

THREADS, BATCH = 512, 16
MOST_ARRAYS = 160  # Their records fill the 4 KiB that a launch's arguments may take.
MOST_STRIPS = 512  # About as many blocks as the largest GPUs run at once.
_MOST_IN_ONE_BLOCK = 2**15  # Real numbers. More take a block longer than a second launch would.


class Rescale(NamedTuple):
    """A launch of `rescale.cu`, for several small arrays or one large one. It reads each array, and
    writes each in range and then the list of their largest magnitudes."""

    real_bytes: int
    ceiling: int
    """Each array's largest magnitude is brought to just under 2 to this power."""
    lengths: Sequence[int]
    """In real numbers."""
    positions: Sequence[int]
    """Where in the list each array's largest magnitude goes."""

    @property
    def strip(self) -> int:
        """How much of a large array one block takes. It is 0 for small ones."""
        if self.lengths[0] <= _MOST_IN_ONE_BLOCK:
            return 0
        return round_up(divide_up(self.lengths[0], MOST_STRIPS), THREADS * BATCH)

    @property
    def blocks(self) -> int:
        return divide_up(self.lengths[0], self.strip) if self.strip else len(self.lengths)

    @property
    def scratch_bytes(self) -> int:
        """For what each strip finds."""
        return 2 * self.real_bytes * self.blocks if self.strip else 0


def rescales(
    real_bytes: int, ceiling: int, lengths: Sequence[int], positions: Sequence[int]
) -> Iterator[tuple[Rescale, list[int]]]:
    """The fewest launches for some arrays, each with the indices of the arrays that it takes."""
    small = [at for at, length in enumerate(lengths) if length <= _MOST_IN_ONE_BLOCK]
    groups = [small[first : first + MOST_ARRAYS] for first in range(0, len(small), MOST_ARRAYS)]
    groups += [[at] for at, length in enumerate(lengths) if length > _MOST_IN_ONE_BLOCK]
    for group in groups:
        own = ([each[at] for at in group] for each in (lengths, positions))
        yield Rescale(real_bytes, ceiling, *own), group
