"""The steps of a network with windows: which opens each window, and which closes it.

A window that is read stays one stored axis, like any other label, until a step meets or sums one of
its labels. That step opens it, so `[y+i][x+j],i,j->yx` costs the sum of the tap counts. A window of
the output is closed, and becomes a stored axis, once no operand is left that has one of its labels.

A step that meets only some of a window's labels opens it only that far. In `[x+j+k],j,k->x` the
first step sums `j` over `[y+j]`, for a new label `y` that is as long as `x+k` reaches. That is the
axis of the window `[x+k]`, which the next step opens. So filters in a row add their costs.
A window of the output is closed in stages too: `x,j,k->[x+j+k]` writes `[x+j]` first.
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
from einfold.planner.passes.regions import Terms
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


class _Part(NamedTuple):
    """A new label that stands for some `labels` of the output's window on `axis`. Together they add
    `step * (position + low)` to that window's position."""

    axis: int
    labels: frozenset[int]
    step: int
    low: int


class Pairer:
    """It works out the steps of a network that is not plain."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.sizes = sizes = list(network.sizes)
        """Those of the network's labels, and then of the new ones."""
        self._names = list(network.names)
        self._axes: dict[Condition, int] = {}  # The new labels, by the windows that read them.
        self._parts: dict[int, _Part] = {}
        self._part_labels: dict[_Part, int] = {}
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
        return self._step(
            [left, right], read, self._written if is_last and not self._spread else None
        )

    def _step(
        self,
        inputs: Sequence[Node],
        read: Sequence[Window],
        written: Sequence[Window] | None,
        spread: Labels = (),
    ) -> tuple[Pairing, Node]:
        """With None for `written`, it closes what it can of the output's windows."""
        network, members = self._network, sum(node.members for node in inputs)
        read = (
            [self._partly(window, inputs) for window in read]
            if members != self._everything
            else read
        )
        left, right = (*(_opened(node.labels, read) for node in inputs), ())[:2]
        every = tuple(dict.fromkeys((*left, *right, *spread)))
        summed = tuple(n for n in every if n not in self._read and not self._is_needed(n, members))
        if written is None:
            written = list(self._closable(members, every))
        else:
            written = [self._remaining(w, every) for w in written if w.axis not in every]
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
        members = sum(node.members for node in inputs)
        others = [w for node in inputs for w in self._unopened(node) if w != window]
        met = {*(n for node in inputs for n in node.labels), *(n for w in others for n in w.labels)}
        rest = tuple(
            (label, times)
            for label, times in window.terms
            if times and label not in met and self._is_needed(label, members)
        )
        if not 1 < len(rest) < len(window.terms) or not (joined := self._joined(rest)):
            return window
        later, step = joined
        if (axis := self._axes.get(later)) is None:
            axis = self._axes[later] = self._new_label(later)
            self._read[axis] = Window(axis, *later, False)
        now = (*(term for term in window.terms if term not in rest), (axis, step))
        return window._replace(terms=now, offset=window.offset - step * later.offset)

    def _joined(self, terms: Terms) -> tuple[Condition, int] | None:
        """Some terms of a window as a position that starts at 0, and the step that it moves by.
        None unless it has fewer places than the terms' labels have together."""
        step = gcd(*(times for _, times in terms))
        terms = tuple((label, times // step) for label, times in terms)
        low, high = extremes(Condition(terms, 0), self.sizes)
        is_shorter = high - low + 1 < prod(self.sizes[label] for label, _ in terms)
        return (Condition(terms, -low), step) if is_shorter and not self._network.is_empty else None

    def _new_label(self, position: Condition) -> int:
        named = tuple((str(self._names[n]), times) for n, times in position.terms)
        self._names.append(_NewAxis(Affine(named, position.offset)))
        self.sizes.append(extremes(position, self.sizes)[1] + 1)
        return len(self.sizes) - 1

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
        is_output = label in self._output_uses or label in self._parts
        return is_output or bool(self._holders[label] & ~members)

    def _is_thin(self, window: Window) -> bool:
        """Whether its labels take up no more room than its axis, or there is no such axis."""
        sizes = self.sizes
        length = sizes[window.axis]
        return length == 1 or prod(sizes[label] for label in window.labels) <= length

    def _closable(self, members: int, every: Labels) -> Iterator[Window]:
        """The output's windows, or parts of them, that a step with these labels can close and be
        the smaller for it."""
        busy = {n for label in every if label in self._read for n in self._read[label].labels}

        def is_complete(label: int) -> bool:
            is_held = self._holders[label] & ~members or self._output_uses.count(label) > 1
            return label in every and label not in busy and not is_held

        for whole in (window for window in self._written if window.axis not in every):
            window = self._remaining(whole, every)
            if all(map(is_complete, window.labels)):
                yield from [window] * (not self._is_thin(window))
                continue
            terms = tuple(term for term in window.terms if term[1] and is_complete(term[0]))
            if len(terms) > 1 and (joined := self._joined(terms)):
                yield self._part(whole, terms, *joined)

    def _part(self, whole: Window, terms: Terms, position: Condition, step: int) -> Window:
        """The window that writes some terms of one of the output's to a new label."""
        covered = (self._parts[n].labels if n in self._parts else {n} for n, _ in terms)
        labels = frozenset(label for each in covered for label in each)
        # Every way to a part gives it the same label, whose name has the equation's own.
        own = tuple((label, times // step) for label, times in whole.terms if label in labels)
        part = _Part(whole.axis, labels, step, extremes(Condition(own, 0), self.sizes)[0])
        if part not in self._part_labels:
            self._part_labels[part] = label = self._new_label(Condition(own, -part.low))
            self._parts[label] = part
        return Window(self._part_labels[part], *position, False)

    def _remaining(self, window: Window, every: Labels) -> Window:
        """A window of the output, with each part that has been closed in place of its labels."""
        for label in every:
            if (part := self._parts.get(label)) and part.axis == window.axis:
                terms = (*(x for x in window.terms if x[0] not in part.labels), (label, part.step))
                window = window._replace(terms=terms, offset=window.offset + part.step * part.low)
        return window

    def _is_finished(self, last: Pairing) -> bool:
        """Whether no window is left to open or to close."""
        closed = [w.axis for w in last.windowing.written] if last.windowing else []
        return set(last.kept) == set(self._network.kept) and all(
            window.axis in last.kept or window.axis in closed for window in self._written
        )


def _opened(labels: Iterable[int], windows: Iterable[Window]) -> Labels:
    """The labels, with the axis of each of these windows replaced by that window's labels."""
    under = {window.axis: window.labels for window in windows}
    return tuple(dict.fromkeys(n for label in labels for n in under.get(label, (label,))))
