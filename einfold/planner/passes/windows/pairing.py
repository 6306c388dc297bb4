"""Which step opens each window, and which closes each window of the output.

A window that is read stays one stored axis, like any other label, until a step meets or sums one of
its labels. So `[y+i][x+j],i,j->yx` costs the sum of the tap counts. A window of the output becomes
a stored axis as soon as no operand is left that has one of its labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.bind import Labels, Network
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import Pairing, Windowing
from einfold.planner.windows import Window

# Summing one window at a time takes a pass over memory for each, so it must save this much.
_WORTH_SEPARATING = 2


class Joined(NamedTuple):
    """A tensor that holds some of the operands."""

    number: int
    members: int
    """A bit for each of those operands."""
    labels: Labels
    """As it is stored."""


class Joiner:
    """Works out the steps of a network that is not plain."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._read = {w.axis: w for w in network.windows if w.axis not in network.output}
        self._written = [w for w in network.windows if w.axis in network.output]
        self._spread = tuple(label for label in network.spread if network.sizes[label] != 1)
        self._everything = (1 << len(network.operands)) - 1
        self._holders: defaultdict[int, int] = defaultdict(int)
        self.operands = []
        for number, operand in enumerate(network.operands):
            # A windowed axis of length 1 is no label of its operand, but it still has to be opened.
            axes = dict.fromkeys((*operand.labels, *(n for n in operand.axes if n in self._read)))
            self.operands.append(Joined(number, 1 << number, tuple(axes)))
            for label in _opened(axes, self._read.values()):
                self._holders[label] |= 1 << number
        self._output_uses = [*network.kept, *(n for w in self._written for n in w.labels)]

    def pairings(self, tree: Tree) -> tuple[Pairing, ...]:
        """All the steps of a tree."""
        steps: list[Pairing] = []
        count = len(self.operands)

        def add(pairing: Pairing, members: int) -> Joined:
            steps.append(pairing._replace(result=count + len(steps)))
            return Joined(steps[-1].result, members, pairing.kept)

        def take(node: int) -> Joined:
            tensor = tensors[node]
            while node < count and (pairing := self.sum_alone(tensor)):
                tensor = add(pairing, tensor.members)
            return tensor

        tensors = list(self.operands)
        for pair in tree:
            left, right = map(take, pair)
            tensors.append(add(self.join(left, right), left.members | right.members))
        last = tensors[-1] if tree else take(0)
        if self._spread or not steps or not self._is_finished(steps[-1]):
            add(self._step([last], self._pending(last), self._written, self._spread), 0)
        return tuple(steps)

    def sum_alone(self, tensor: Joined) -> Pairing | None:
        """The next step that sums labels of one operand alone, if it has any."""
        sizes, pending = self._network.sizes, self._pending(tensor)
        pooled = [
            w for w in pending if not all(self._is_needed(n, tensor.members) for n in w.labels)
        ]
        plain = (label for label in tensor.labels if label not in self._read)
        if not pooled and all(self._is_needed(label, tensor.members) for label in plain):
            return None
        overlap = [prod(sizes[n] for n in w.labels) / max(sizes[w.axis], 1) for w in pooled]
        labels = [label for window in pooled for label in window.labels]
        if len(set(labels)) == len(labels) and prod(overlap) > _WORTH_SEPARATING * sum(overlap):
            unshared = set(labels).isdisjoint(tensor.labels)
            pooled = pooled[:1] if unshared else pooled
        return self._step([tensor], [w for w in pending if w in pooled or self._is_thin(w)], [])

    def join(self, left: Joined, right: Joined) -> Pairing:
        """The step that contracts two tensors. Its result has no number yet."""
        members = left.members | right.members
        is_last = members == self._everything

        def opens(window: Window, other: Joined) -> bool:
            met = _opened((n for n in other.labels if n != window.axis), self._pending(other))
            return (
                is_last
                or self._is_thin(window)
                or any(n in met or not self._is_needed(n, members) for n in window.labels)
            )

        sides = (left, right), (right, left)
        read = [w for tensor, other in sides for w in self._pending(tensor) if opens(w, other)]
        if is_last and not self._spread:
            return self._step([left, right], read, self._written)
        closed = [w for tensor in (left, right) for w in self._pending(tensor) if w not in read]
        busy = {label for window in closed for label in window.labels}
        return self._step([left, right], read, list(self._complete(members, busy)))

    def _step(
        self,
        tensors: Sequence[Joined],
        read: Sequence[Window],
        written: Sequence[Window],
        spread: Labels = (),
    ) -> Pairing:
        network, members = self._network, sum(tensor.members for tensor in tensors)
        left, right = (*(_opened(tensor.labels, read) for tensor in tensors), ())[:2]
        every = tuple(dict.fromkeys((*left, *right, *spread)))
        kept = [n for n in every if n in self._read or self._is_needed(n, members)]
        written = [window for window in written if window.axis not in every]
        pairing = Pairing(
            tuple(tensor.number for tensor in tensors),
            -1,
            tuple(label for label in kept if label in left and label in right),
            tuple(label for label in kept if label not in right),
            tuple(label for label in kept if label in right and label not in left),
            tuple(label for label in every if label not in kept),
        )
        if not (read or written or spread):
            return pairing
        gone = tuple(n for window in written for n in window.labels if n not in network.output)
        made = tuple(window.axis for window in written if network.sizes[window.axis] != 1)
        windowing = Windowing(tuple(dict.fromkeys(read)), tuple(written), gone, made)
        return pairing._replace(windowing=windowing)

    def _pending(self, tensor: Joined) -> list[Window]:
        return [self._read[label] for label in tensor.labels if label in self._read]

    def _is_needed(self, label: int, members: int) -> bool:
        return bool(self._holders[label] & ~members) or label in self._output_uses

    def _is_thin(self, window: Window) -> bool:
        """Whether its labels take up no more room than its axis, or there is no such axis."""
        sizes = self._network.sizes
        length = sizes[window.axis]
        return length == 1 or prod(sizes[label] for label in window.labels) <= length

    def _complete(self, members: int, busy: set[int]) -> Iterator[Window]:
        """The output's windows that these operands can close, and are the smaller for it."""
        for window in self._written:
            if not self._is_thin(window) and all(
                0 < self._holders[label] == self._holders[label] & members
                and self._output_uses.count(label) == 1
                and label not in busy
                for label in window.labels
            ):
                yield window

    def _is_finished(self, last: Pairing) -> bool:
        """Whether no window is left to open or to close."""
        closed = last.windowing.written if last.windowing else ()
        return set(last.kept) == set(self._network.kept) and all(
            window.axis in last.kept or window in closed for window in self._written
        )


def _opened(labels: Iterable[int], windows: Iterable[Window]) -> Labels:
    """With the axis of each of these windows replaced by its labels."""
    under = {window.axis: window.labels for window in windows}
    return tuple(dict.fromkeys(n for label in labels for n in under.get(label, (label,))))
