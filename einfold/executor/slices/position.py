"""The nested loops over a problem's sliced labels, and where they are."""

from collections.abc import Iterable, Iterator
from math import prod

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.lowering import Problem
from einfold.planner.passes.slices.boxes import followers, read_windows, with_axes
from einfold.planner.passes.slices.split import Widths

_ALL = slice(None)


class Position:
    """The level of a loop is 1 for the outermost, 2 for the next, and so on."""

    def __init__(self, problem: Problem, widths: Widths) -> None:
        self.widths, self.sizes = widths, problem.sizes
        self._windows = read_windows(problem.pairings)
        self._counts = {n: divide_up(self.sizes[n], width) for n, width in widths.items()}
        following = followers(problem.pairings)
        self._moved = {moved for label in widths for moved in (label, *following.get(label, ()))}
        self._levels = {
            moved: level
            for level, label in enumerate(widths, 1)
            if self._counts[label] > 1
            for moved in (label, *following.get(label, ()))
        }
        self.count = prod(self._counts.values())
        """How many chunks there are."""
        self.number = 0
        """How many come before this one."""
        self.box: dict[int, range] = {}
        """This chunk's indices of the sliced labels."""
        self.spans = self.box
        """The same, with the axes under their windows."""

    def walk(self, first: int = 0) -> Iterator[int]:
        """Go to each chunk from this number on. It yields the level of the outermost loop that has
        advanced, or 0 at the start. The loops inside that one have started again."""
        self.spans = self.box = box = dict.fromkeys(self.widths, range(0))
        sizes, rest = self.sizes, first
        loops = [(at, n, width, sizes[n]) for at, (n, width) in enumerate(self.widths.items(), 1)]
        loops.reverse()
        for _, label, width, size in loops:
            rest, index = divmod(rest, self._counts[label])
            box[label] = range(index * width, min((index + 1) * width, size))
        level, self.number = 0, first
        while self.number < self.count:
            if self._windows:
                self.spans = with_axes(box, self._windows, sizes)
            yield level
            self.number += 1
            for level, label, width, size in loops:  # noqa: B007
                start = box[label].stop % size
                box[label] = range(start, min(start + width, size))
                if start:
                    break

    def level_of(self, labels: Iterable[int]) -> int:
        """That of the innermost loop that moves any of these labels, or 0 if none does."""
        return max([self._levels.get(label, 0) for label in labels], default=0)

    def moving(self, labels: Iterable[int]) -> list[int]:
        """Those of the labels that are in `spans`."""
        return [label for label in labels if label in self._moved]

    def index(self, axes: Labels) -> tuple[object, ...]:
        """This chunk of an array that has an axis for each of these labels."""
        spans = self.spans
        return (*[slice(spans[n].start, spans[n].stop) if n in spans else _ALL for n in axes], ...)

    def slices_before(self) -> int:
        done, across = 0, 1
        for label, span in self.box.items():
            done = done * self.sizes[label] + across * span.start
            across *= len(span)
        return done
