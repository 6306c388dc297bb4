"""Places for intermediates in one block of memory, fixed before the run."""

from bisect import insort


class Workspace:
    """Hands out offsets in the order of the run, reusing the space of dead tensors."""

    def __init__(self, alignment: int) -> None:
        self.size = 0
        """The bytes needed to hold everything reserved so far."""
        self._alignment = alignment
        self._taken: list[tuple[int, int]] = []  # Start and end, sorted.

    def reserve(self, nbytes: int) -> int:
        """The offset of the lowest gap that holds `nbytes`."""
        nbytes = -(-max(nbytes, 1) // self._alignment) * self._alignment
        offset = 0
        for start, end in self._taken:
            if start - offset >= nbytes:
                break
            offset = end
        insort(self._taken, (offset, offset + nbytes))
        self.size = max(self.size, offset + nbytes)
        return offset

    def release(self, offset: int) -> None:
        """Give back what `reserve` placed at `offset`."""
        self._taken = [span for span in self._taken if span[0] != offset]
