"""Places for intermediates in one block of memory, fixed before the run."""

from einfold.planner.arithmetic import round_up


class Workspace:
    """Hands out offsets in the order of the run, reusing the space of dead tensors."""

    def __init__(self, alignment: int) -> None:
        self.size = 0
        """The bytes needed to hold everything reserved so far."""
        self._alignment = alignment
        self._starts: list[int] = []  # In rising order.
        self._ends: list[int] = []

    def reserve(self, nbytes: int) -> int:
        """The offset of the lowest gap that holds `nbytes`."""
        nbytes = round_up(max(nbytes, 1), self._alignment)
        offset = position = 0
        for start, end in zip(self._starts, self._ends):
            if start - offset >= nbytes:
                break
            offset, position = end, position + 1
        self._starts.insert(position, offset)
        self._ends.insert(position, offset + nbytes)
        self.size = max(self.size, offset + nbytes)
        return offset

    def release(self, offset: int) -> None:
        """Give back what `reserve` placed at `offset`, unless that has been done."""
        if offset in self._starts:
            position = self._starts.index(offset)
            self._starts.pop(position)
            self._ends.pop(position)
