"""Every buffer's place: in a worker's own memory, over a dead operand, or in the workspace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einfold.planner.graphs.grouping import alone
from einfold.planner.graphs.operations import (
    Access,
    Buffer,
    Contraction,
    Cut,
    Group,
    Home,
    Operation,
    Policy,
)
from einfold.planner.pairing import pair_terms
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.workspace import Workspace

ZERO_BYTES = 16
"""The literals start with this many zeros."""


class Placed(NamedTuple):
    groups: list[Group]
    buffers: list[Buffer]
    shared_bytes: int
    private_bytes: int
    """For each worker."""


def place(groups: Sequence[Group], given: Sequence[Buffer], policy: Policy) -> Placed:
    buffers = list(given)
    users: defaultdict[int, set[int]] = defaultdict(set)
    for number, group in enumerate(groups):
        for operation in group.operations:
            for access in operation.accesses:
                users[access.buffer].add(number)
    local = {n for n, own in users.items() if len(own) == 1 and buffers[n].home is Home.SHARED}
    groups = [_with_private_buffers(group, local, buffers) for group in groups]
    groups = [each for group in groups for each in _with_partial_sums(group, buffers, policy)]
    groups = _in_place(groups, buffers)
    shared = _reserve(Home.SHARED, [group.operations for group in groups], buffers, policy)
    private = (
        _reserve(Home.PRIVATE, [[x] for x in each.operations], buffers, policy) for each in groups
    )
    return Placed(groups, buffers, shared, max(private, default=0))


def _with_private_buffers(group: Group, local: set[int], buffers: list[Buffer]) -> Group:
    """A buffer that only this group touches shrinks to one piece, without gaps."""
    if not group.cuts:
        return group
    cut_axes: dict[int, list[tuple[int, Cut]]] = {}
    for at, result in enumerate(operation.result for operation in group.operations):
        if result.buffer in local:
            cut_axes[result.buffer] = [(result.strides[cut.labels[at]], cut) for cut in group.cuts]
            buffers[result.buffer] = Buffer(Home.PRIVATE, result.nbytes(group.piece_sizes(at)))

    def narrow(access: Access) -> Access:
        strides = access.strides
        for own, (_, size, extent) in sorted(cut_axes.get(access.buffer, ()), reverse=True):
            strides = tuple([n // size * extent if n > own else n for n in strides])
        return access._replace(strides=strides)

    operations = (
        x._replace(operands=tuple(map(narrow, x.operands)), result=narrow(x.result))
        for x in group.operations
    )
    return group._replace(operations=tuple(operations))


def _with_partial_sums(group: Group, buffers: list[Buffer], policy: Policy) -> Iterator[Group]:
    """A contraction that sums along a cut has a copy of its result for each task. The copies are
    added up after the group, and cleared before it if its pieces add to them."""
    if group.tasks == 1 and not policy.adds_in_memory:
        yield group
        return
    operations, totals = list(group.operations), []
    for at in filter(group.sums_along_cuts, range(len(operations))):
        function, sizes, _, result, _ = operation = operations[at]
        semiring = function.semiring if operation.is_contraction else SUM_PRODUCT
        if operation.is_contraction:
            function = function._replace(adds=policy.adds_in_memory)
        kept = sorted(
            (n for n, x in enumerate(result.strides) if x), key=result.strides.__getitem__
        )
        strides, nbytes = [0] * len(sizes), result.dtype.itemsize
        for label in kept:
            strides[label], nbytes = nbytes, nbytes * sizes[label]
        buffers += [Buffer(Home.SHARED, nbytes * group.tasks), Buffer(Home.LITERAL, ZERO_BYTES)]
        partial = Access(len(buffers) - 2, 0, tuple(strides), result.dtype)
        operations[at] = operation._replace(function=function, result=partial)
        lengths = (*(sizes[n] for n in kept), *[group.tasks] * (group.tasks > 1))
        labels = tuple(range(len(lengths)))
        copies = partial._replace(strides=(*(strides[n] for n in kept), nbytes)[: len(labels)])
        result = result._replace(strides=(*(result.strides[n] for n in kept), 0)[: len(labels)])
        zero = Access(len(buffers) - 1, 0, (0,) * len(labels), result.dtype)
        if policy.adds_in_memory:
            yield alone(Operation("copy", lengths, (zero,), copies), policy)
        pairings = tuple(pair_terms([labels], labels[: len(kept)], len(labels), ()))
        total = Contraction((labels,), pairings, semiring, adds=operation.adds)
        totals.append(Group((Operation(total, lengths, (copies,), result),)))
    yield group._replace(operations=tuple(operations))
    yield from totals


def _in_place(groups: Sequence[Group], buffers: list[Buffer]) -> list[Group]:
    """An elementwise result takes the memory of an operand that nothing reads later. That may be
    the operand of an earlier operation in its group."""
    ends = {
        access.buffer: (number, at)
        for number, group in enumerate(groups)
        for at, operation in enumerate(group.operations)
        for access in operation.accesses
    }
    heirs: dict[int, int] = {}
    written = set()
    for number, group in enumerate(groups):
        for at, operation in enumerate(group.operations):
            result = operation.result.buffer
            if not operation.is_contraction and result not in written:
                first = at if buffers[result].home is Home.PRIVATE else 0
                read = [
                    x.buffer for each in group.operations[first : at + 1] for x in each.operands
                ]
                for old in reversed(read):
                    is_free = ends[old] <= (number, at) and old not in heirs
                    if is_free and _fits(group, at, old, buffers):
                        heirs[old] = result
                        break
            written.add(result)
    for buffer in reversed(heirs):
        heirs[buffer] = heirs.get(heirs[buffer], heirs[buffer])

    def inherited(operation: Operation) -> Operation:
        *operands, result = (
            x._replace(buffer=heirs[x.buffer]) if x.buffer in heirs else x
            for x in operation.accesses
        )
        return operation._replace(operands=tuple(operands), result=result)

    return [
        each
        for group in groups
        if (each := _without_idle_copies(group, list(map(inherited, group.operations)))).operations
    ]


def _fits(group: Group, position: int, operand: int, buffers: Sequence[Buffer]) -> bool:
    """Whether each element is written only after its last reading, in whatever order pieces run."""
    operation = group.operations[position]
    result, old, new = operation.result, buffers[operand], buffers[operation.result.buffer]
    home = Home.PRIVATE if new.home is Home.PRIVATE else Home.SHARED
    sizes = group.piece_sizes(position) if home is Home.PRIVATE else operation.sizes
    if old.home is not home or not old.nbytes == new.nbytes == result.nbytes(sizes):
        return False
    footprint = result.footprint(operation.sizes)
    return all(
        access.footprint(other.sizes) == footprint
        and all(access.strides[n[at]] == result.strides[n[position]] for n, _, _ in group.cuts)
        and (at != position or access.strides == result.strides)
        for at, other in enumerate(group.operations)
        for access in other.accesses
        if access.buffer == operand
    )


def _without_idle_copies(group: Group, operations: Sequence[Operation]) -> Group:
    kept = [
        at for at, x in enumerate(operations) if x.function != "copy" or x.operands != (x.result,)
    ]
    cuts = (cut._replace(labels=tuple(cut.labels[at] for at in kept)) for cut in group.cuts)
    return group._replace(operations=tuple(operations[at] for at in kept), cuts=tuple(cuts))


def _reserve(
    home: Home, stages: Sequence[Sequence[Operation]], buffers: list[Buffer], policy: Policy
) -> int:
    """Give offsets to the buffers of one home, and return the bytes that they need."""
    touched = [
        {x.buffer for each in stage for x in each.accesses if buffers[x.buffer].home is home}
        for stage in stages
    ]
    ends = {buffer: at for at, own in enumerate(touched) for buffer in own}
    workspace = Workspace(policy.alignment)
    offsets: dict[int, int] = {}
    for at, own in enumerate(touched):
        for buffer in sorted(n for n in own if n not in offsets):
            offsets[buffer] = workspace.reserve(buffers[buffer].nbytes)
            buffers[buffer] = buffers[buffer]._replace(position=offsets[buffer])
        for buffer in own:
            if ends[buffer] == at:
                workspace.release(offsets[buffer])
    return workspace.size
