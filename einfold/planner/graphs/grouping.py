"""Which operations run together. Neighbours join while that saves time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise

from einfold.planner.bind import Labels
from einfold.planner.graphs.operations import (
    STORED_SHARE,
    Buffer,
    Choice,
    Group,
    Home,
    Operation,
    Policy,
)
from einfold.planner.semiring import SUM_PRODUCT

_MOST_OPERATIONS = 48  # Each join estimates the whole group again.

_Axis = dict[int, int]
"""A label in each operation of a group, by the operation's number."""


class _Node:
    """A group, and the groups that must run before and after it."""

    def __init__(self, members: list[int], axes: list[_Axis], choice: Choice) -> None:
        self.members, self.axes, self.choice = members, axes, choice
        self.before: set[_Node] = set()
        self.after: set[_Node] = set()


def group(
    operations: Sequence[Operation], buffers: Sequence[Buffer], policy: Policy
) -> list[Group]:
    """The groups, in an order in which they can run."""
    grouping = _Grouping(operations, buffers, policy)
    for number in range(len(operations)):
        grouping.add(number)
    grouping.join_readers()
    return [node.choice.group for node in _in_order(set(grouping.nodes))]


def alone(operation: Operation, policy: Policy) -> Group:
    axes: list[Labels] = [(label,) for label in _cuttable(operation, policy)]
    return policy.choose((operation,), axes, ()).group


class _Grouping:
    def __init__(
        self, operations: Sequence[Operation], buffers: Sequence[Buffer], policy: Policy
    ) -> None:
        self._operations, self._buffers, self._policy = operations, buffers, policy
        self._least_bytes = policy.least_bytes
        self.nodes: list[_Node] = []
        """By operation."""
        self._last_writers: dict[int, int] = {}
        self._tried: set[tuple[_Node, _Node]] = set()
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        for number, operation in enumerate(operations):
            for access in operation.accesses:
                self._users[access.buffer].add(number)

    def add(self, number: int) -> None:
        operation = self._operations[number]
        axes = [{number: label} for label in _cuttable(operation, self._policy)]
        if max([x.nbytes(operation.sizes) for x in operation.accesses]) < self._least_bytes:
            node = _Node([number], axes, Choice(Group((operation,)), 0, 0))
        else:
            node = self._node([number], axes)
        self.nodes.append(node)
        written = {x.buffer for x in operation.accesses}.intersection(self._last_writers)
        edges = sorted((self._buffers[n].nbytes, self._last_writers[n], n) for n in written)
        self._last_writers[operation.result.buffer] = number
        for _, writer, _ in edges:
            node.before.add(self.nodes[writer])
            self.nodes[writer].after.add(node)
        for nbytes, writer, buffer in reversed(edges):
            if nbytes >= self._least_bytes:
                self._try_to_join(self.nodes[writer], self.nodes[number], buffer)

    def join_readers(self) -> None:
        """Groups that read one large buffer can share a pass over it. This comes last, since it
        saves less than the joins that it could prevent."""
        for buffer, users in self._users.items():
            if self._buffers[buffer].nbytes >= self._least_bytes:
                for first, second in pairwise(sorted(users)):
                    self._try_to_join(self.nodes[first], self.nodes[second], buffer)

    def _try_to_join(self, first: _Node, second: _Node, buffer: int) -> None:
        """Whatever must run between the two joins as well."""
        members = first.members + second.members
        if first is second or len(members) > _MOST_OPERATIONS or (first, second) in self._tried:
            return
        self._tried.add((first, second))
        axes = self._common_axes(first.members, first.axes, second, buffer)
        between = (_between(first, second) or _between(second, first)) if axes else []
        for node in between:
            is_short = len(members) + len(node.members) <= _MOST_OPERATIONS
            axes = self._common_axes(members, axes, node) if is_short and axes else []
            members = members + node.members
        if not axes:
            return
        parts, most = {first, second, *between}, self._policy.most_bytes
        joined = self._node(sorted(members), axes)
        home, nbytes, _ = self._buffers[buffer]
        is_needed = most is not None and home is Home.SHARED and nbytes > most // STORED_SHARE
        saves = joined.choice.cycles <= sum([part.choice.cycles for part in parts])
        if not (joined.choice.group.cuts and (saves or is_needed)):
            return
        joined.before = {node for part in parts for node in part.before} - parts
        joined.after = {node for part in parts for node in part.after} - parts
        for neighbours in (*(x.after for x in joined.before), *(x.before for x in joined.after)):
            neighbours -= parts
            neighbours.add(joined)
        for number in members:
            self.nodes[number] = joined

    def _node(self, members: list[int], axes: list[_Axis]) -> _Node:
        operations = tuple(self._operations[n] for n in members)
        private = {
            n
            for n in (operation.result.buffer for operation in operations)
            if self._buffers[n].home is Home.SHARED and self._users[n].issubset(members)
        }
        labels: list[Labels] = [tuple(axis[n] for n in members) for axis in axes]
        return _Node(members, axes, self._policy.choose(operations, labels, private))

    def _common_axes(
        self, others: list[int], axes: list[_Axis], node: _Node, *read: int
    ) -> list[_Axis]:
        """Those along which each piece touches only its own part of what passes between a node and
        some other operations, and of the buffers that both sides `read`."""
        operations, members = self._operations, others + node.members
        links = [
            [(n, x) for n in members for x in operations[n].accesses if x.buffer == buffer]
            for buffer in {*read, *(operations[n].result.buffer for n in members)}
            if not any(map(self._users[buffer].isdisjoint, (others, node.members)))
        ]
        for link in links:
            footprints = [access.footprint(operations[n].sizes) for n, access in link]
            if footprints.count(footprints[0]) < len(link):
                return []

        def is_common(axis: _Axis) -> bool:
            strides = ({access.strides[axis[n]] for n, access in link} for link in links)
            has_one_size = len({operations[n].sizes[label] for n, label in axis.items()}) == 1
            return has_one_size and all(len(each) == 1 and each != {0} for each in strides)

        return list(filter(is_common, (a | b for a in axes for b in node.axes)))


def _cuttable(operation: Operation, policy: Policy) -> list[int]:
    """The result's labels, and those that it adds up, which can have partial sums."""
    has_partial_sums = operation.adds or (
        operation.is_contraction
        and (operation.function.semiring == SUM_PRODUCT or not policy.adds_in_memory)
        and operation.result.dtype.char in "fdFD"
    )
    return [n for n, stride in enumerate(operation.result.strides) if stride or has_partial_sums]


def _between(first: _Node, second: _Node) -> list[_Node]:
    """The groups that must run after the first and before the second."""
    later, pending = set(first.after), list(first.after)
    for node in pending:  # It grows as it is read.
        pending += node.after - later
        later |= node.after
    found = [second]
    for node in found:
        found += sorted(node.before & later, key=lambda x: x.members)
        later -= node.before
    return found[1:]


def _in_order(nodes: Iterable[_Node]) -> Iterable[_Node]:
    """As near to the order of their last operations as they can be."""
    waits = {node: len(node.before) for node in nodes}
    ready = [(node.members[-1], node) for node, count in waits.items() if not count]
    heapify(ready)
    while ready:
        _, node = heappop(ready)
        yield node
        for later in node.after:
            waits[later] -= 1
            if not waits[later]:
                heappush(ready, (later.members[-1], later))
