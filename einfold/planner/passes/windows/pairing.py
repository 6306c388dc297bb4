"""The steps of a network with windows: which opens each window, and which closes it.

A window that is read stays one stored axis, like any other label, until a step meets or sums one of
its labels. That step opens it, so `[y+i][x+j],i,j->yx` costs the sum of the tap counts. A window of
the output is closed, and becomes a stored axis, once no operand is left that has one of its labels.

A step that meets only some of a window's labels opens it only that far. In `[x+j+k],j,k->x` the
first step sums `j` over `[y+j]`, for a new label `y` that is as long as `x+k` reaches. That is the
axis of the window `[x+k]`, which the next step opens. So filters in a row add their costs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from math import gcd, prod
from typing import NamedTuple

from einfold.planner.bind import Labels, Network
from einfold.planner.brackets import Affine
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import Pairing, Windowing
from einfold.planner.passes.windows.support import (
    Support,
    extremes,
    in_bounds,
    labels_in,
    on_its_axis,
    project,
    substituted,
)
from einfold.planner.windows import Condition, Window

# Summing one window at a time takes a sweep over memory for each, so it must save this much.
_WORTH_SEPARATING = 2


class Node(NamedTuple):
    """A tensor of the tree: an operand, or the result of a step."""

    number: int
    members: int
    """It has a bit for each operand that the tensor is made from."""
    labels: Labels
    """These are its stored axes, so a window that is not open yet is one label."""
    support: Support = ()


class _NewAxis(NamedTuple):
    """The name of a new label. The mark sets it apart from an axis under the same window."""

    affine: Affine

    def __str__(self) -> str:
        return f"{self.affine}'"


class Pairer:
    """It works out the steps of a network that is not plain."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.sizes = sizes = list(network.sizes)
        """Those of the network's labels, and then of the new ones."""
        self._names = list(network.names)
        self._axes: dict[Condition, int] = {}  # The new labels, by the windows that read them.
        self._read = {w.axis: w for w in network.windows if w.axis not in network.output}
        self._written = [w for w in network.windows if w.axis in network.output]
        self._spread = tuple(label for label in network.spread if sizes[label] != 1)
        self._everything = (1 << len(network.operands)) - 1
        self._holders: defaultdict[int, int] = defaultdict(int)
        self.operands = []
        for number, operand in enumerate(network.operands):
            # A windowed axis of length 1 is no label of its operand, but it still has to be opened.
            axes = dict.fromkeys((*operand.labels, *(n for n in operand.axes if n in self._read)))
            self.operands.append(Node(number, 1 << number, tuple(axes)))
            for label in _opened(axes, self._read.values()):
                self._holders[label] |= 1 << number
        self._output_uses = [*network.kept, *(n for w in self._written for n in w.labels)]
        self._zero_absorbs_all = network.dtype.kind in "biu" or network.is_empty
        # A search for the order asks these the same few things thousands of times.
        self._in_bounds = cache(partial(in_bounds, sizes=sizes))
        self._project = cache(partial(project, sizes=sizes))

    @property
    def network(self) -> Network:
        """The network with the new labels of the steps so far."""
        return self._network._replace(sizes=tuple(self.sizes), names=tuple(self._names))

    def pairings(self, tree: Tree) -> tuple[Pairing, ...]:
        """All the steps of a tree."""
        steps: list[Pairing] = []
        count = len(self.operands)

        def add(pairing: Pairing, result: Node) -> Node:
            steps.append(pairing._replace(result=count + len(steps)))
            return result._replace(number=steps[-1].result)

        def take(at: int) -> Node:
            node = nodes[at]
            while at < count and (step := self.sum_alone(node)):
                node = add(*step)
            return node

        nodes = list(self.operands)
        for pair in tree:
            nodes.append(add(*self.pair(*map(take, pair))))
        last = nodes[-1] if tree else take(0)
        if self._spread or not steps or not self._is_finished(steps[-1]):
            add(*self._step([last], self._unopened(last), self._written, self._spread))
        return tuple(steps)

    def sum_alone(self, node: Node) -> tuple[Pairing, Node] | None:
        """The next step that sums labels of one operand alone, if it has any, and its result."""
        sizes, unopened = self.sizes, self._unopened(node)
        pooled = [
            w for w in unopened if not all(self._is_needed(n, node.members) for n in w.labels)
        ]
        overlap = [prod(sizes[n] for n in w.labels) / max(sizes[w.axis], 1) for w in pooled]
        labels = [label for window in pooled for label in window.labels]
        if len(set(labels)) == len(labels) and prod(overlap) > _WORTH_SEPARATING * sum(overlap):
            unshared = set(labels).isdisjoint(node.labels)
            pooled = pooled[:1] if unshared else pooled
        step = self._step([node], [w for w in unopened if w in pooled or self._is_thin(w)], [])
        return step if step[0].summed else None

    def pair(self, left: Node, right: Node) -> tuple[Pairing, Node]:
        """The step that contracts two tensors, and its result. That has no number yet."""
        members = left.members | right.members
        is_last = members == self._everything

        def opens(window: Window, other: Node) -> bool:
            met = _opened((n for n in other.labels if n != window.axis), self._unopened(other))
            return (
                is_last
                or self._is_thin(window)
                or any(n in met or not self._is_needed(n, members) for n in window.labels)
            )

        sides = (left, right), (right, left)
        read = [w for node, other in sides for w in self._unopened(node) if opens(w, other)]
        if is_last and not self._spread:
            return self._step([left, right], read, self._written)
        unread = [w for node in (left, right) for w in self._unopened(node) if w not in read]
        busy = {label for window in unread for label in window.labels}
        return self._step([left, right], read, list(self._complete(members, busy)))

    def _step(
        self,
        inputs: Sequence[Node],
        read: Sequence[Window],
        written: Sequence[Window],
        spread: Labels = (),
    ) -> tuple[Pairing, Node]:
        network, members = self._network, sum(node.members for node in inputs)
        read = (
            [self._partly(window, inputs) for window in read]
            if members != self._everything
            else read
        )
        left, right = (*(_opened(node.labels, read) for node in inputs), ())[:2]
        every = tuple(dict.fromkeys((*left, *right, *spread)))
        summed = tuple(n for n in every if n not in self._read and not self._is_needed(n, members))
        written = [window for window in written if window.axis not in every]
        conditions = tuple(dict.fromkeys(each for node in inputs for each in node.support))
        for window in (each for each in read if each.axis >= len(network.sizes)):
            conditions = substituted(conditions, window)
        support: Support = ()
        if members != self._everything and not self._zero_absorbs_all:
            bounds = (each for window in read for each in self._in_bounds(window))
            support, written = self._support((*conditions, *bounds), summed, written)
            summed = tuple(label for label in summed if label not in labels_in(support))
        kept = [label for label in every if label not in summed]
        pairing = Pairing(
            tuple(node.number for node in inputs),
            -1,
            tuple(label for label in kept if label in left and label in right),
            tuple(label for label in kept if label not in right),
            tuple(label for label in kept if label in right and label not in left),
            summed,
        )
        if read or written or spread or conditions:
            gone = tuple(n for window in written for n in window.labels if n not in network.output)
            made = tuple(window.axis for window in written if self.sizes[window.axis] != 1)
            pairing = pairing._replace(
                windowing=Windowing(
                    tuple(dict.fromkeys(read)), tuple(written), gone, made, conditions
                )
            )
        return pairing, Node(-1, members, pairing.kept, support)

    def _partly(self, window: Window, inputs: Sequence[Node]) -> Window:
        """The window with one new label for those that the step neither meets nor sums, if that is
        shorter than they are together."""
        sizes, members = self.sizes, sum(node.members for node in inputs)
        others = [w for node in inputs for w in self._unopened(node) if w != window]
        met = {*(n for node in inputs for n in node.labels), *(n for w in others for n in w.labels)}
        rest = tuple(
            (label, times)
            for label, times in window.terms
            if times and label not in met and self._is_needed(label, members)
        )
        if not 1 < len(rest) < len(window.terms) or self._network.is_empty:
            return window
        step = gcd(*(times for _, times in rest))
        terms = tuple((label, times // step) for label, times in rest)
        low, high = extremes(Condition(terms, 0), sizes)
        if high - low + 1 >= prod(sizes[label] for label, _ in rest):
            return window
        if (axis := self._axes.get(later := Condition(terms, -low))) is None:
            axis = self._axes[later] = len(sizes)
            self._read[axis] = Window(axis, *later, False)
            sizes.append(high - low + 1)
            named = Affine(tuple((str(self._names[n]), times) for n, times in terms), -low)
            self._names.append(_NewAxis(named))
        now = (*(term for term in window.terms if term not in rest), (axis, step))
        return window._replace(terms=now, offset=window.offset + step * low)

    def _support(
        self, conditions: Support, summed: Labels, closable: Sequence[Window]
    ) -> tuple[Support, list[Window]]:
        """The support of a step's result, and the windows that it can close with that known."""
        support, closed = self._project(conditions, summed), []
        for window in closable:
            landing = on_its_axis(window, self.sizes)
            after = self._project((*support, *landing), summed + window.labels)
            # Writes that are clamped only add to the support, so a full one is still exact.
            if labels_in(after).isdisjoint(window.labels) and not (window.clamps and after):
                support = after
                closed.append(window)
        return support, closed

    def _unopened(self, node: Node) -> list[Window]:
        return [self._read[label] for label in node.labels if label in self._read]

    def _is_needed(self, label: int, members: int) -> bool:
        return bool(self._holders[label] & ~members) or label in self._output_uses

    def _is_thin(self, window: Window) -> bool:
        """Whether its labels take up no more room than its axis, or there is no such axis."""
        sizes = self.sizes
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
    """The labels, with the axis of each of these windows replaced by that window's labels."""
    under = {window.axis: window.labels for window in windows}
    return tuple(dict.fromkeys(n for label in labels for n in under.get(label, (label,))))
