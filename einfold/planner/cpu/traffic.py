"""How a step's blocks go through memory: the order of its loops, the layout of its result, and
what is fetched ahead or written past the caches."""

from collections.abc import Callable, Sequence
from math import prod

from einfold.planner.bind import Labels
from einfold.planner.cpu.choice import Choice
from einfold.planner.cpu.machine import CACHE_LINE, RECYCLED_BYTES, Machine
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    LEFT,
    PACKED_GROUPS,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    TENSORS,
    VECTOR_GROUP,
    Group,
    Groups,
    by_stride,
    run_length,
    volume,
)

_RESULT_RUN_BYTES = 512  # Shorter runs of stores waste memory bandwidth.
_FETCHED_SHARE = 0.4  # Of the cache. A larger block would push out the one being worked on.
# From this many caches' size a tensor is in the shared cache at best. The hardware then fetches it
# well only if a block has runs this long, or no more than this many.
_DISTANT_CACHES, _FOLLOWED_RUN_BYTES, _FOLLOWED_RUNS = 4, 1024, 32
_LONE_TILE = 4  # Sums.
_STREAMED_CACHES = 16  # A result of this many caches' size would not stay in the shared cache.


def loops(choice: Choice, groups: Sequence[Group]) -> tuple[Group, int]:
    """The loops over some groups, fastest first, and how many turns reuse a packed block."""
    elements = choice.product.elements()
    largest = LEFT if elements[LEFT] >= elements[RIGHT] else RIGHT
    # The larger input's block is dearer to pack, except that an outer tile's is the right one.
    dearest = {"outer": RIGHT, "stream": LEFT}.get(choice.kind, largest)
    reused = next((n for n in (dearest, LEFT + RIGHT - dearest) if n in choice.packed), largest)
    axes = [axis for group in groups for axis in group if axis.extent < axis.size]
    axes.sort(key=lambda axis: (axis.strides[reused] != 0, abs(axis.strides[largest])))
    turns = prod([axis.turns for axis in axes if not axis.strides[reused]])
    return tuple(axes), turns if reused in choice.packed else 1


def result_layout(choice: Choice, groups: Groups, urgency: Callable[[int], int]) -> Labels:
    """The labels in the order they are written, for as long as the stores need that, then in the
    order that later steps want. The slowest comes first."""
    along = VECTOR_GROUP[choice.kind]
    nesting = [at for at in dict.fromkeys((along, COLUMNS, ROWS, BATCH)) if at != SUMMED]
    written = [axis for at in nesting for axis in groups[at] if axis.extent > 1]
    written += [axis for axis in loops(choice, groups[:SUMMED])[0] if axis.extent == 1]
    settled, run_bytes = 0, choice.product.dtype.itemsize
    while stores_vectors(choice) and run_bytes < _RESULT_RUN_BYTES and settled < len(written):
        settled, run_bytes = settled + 1, run_bytes * written[settled].size
    labels = [axis.label for axis in written]
    labels[settled:] = sorted(labels[settled:], key=urgency)
    return tuple(reversed(labels))


def stores_vectors(choice: Choice) -> bool:
    return choice.kind not in ("dot", "scalar")


def streams(choice: Choice, groups: Groups, stored_elements: int, machine: Machine) -> bool:
    """Whether the result is huge, and each of its vectors is a cache line that is written once."""
    dtype, vectors = choice.product.dtype, groups[VECTOR_GROUP[choice.kind]]
    lanes = machine.isa.lanes(dtype)
    # Past what is recycled the pages are fresh, and clearing them has just put them in the cache.
    least, most = machine.cache_bytes * _STREAMED_CACHES, RECYCLED_BYTES
    least //= 2 if choice.product.cold[RESULT] else 1  # Its inputs take the other half.
    if (
        not least < stored_elements * dtype.itemsize <= most
        or RESULT in choice.packed
        or RESULT not in choice.unbroken
        or lanes * dtype.itemsize != CACHE_LINE
        or any(axis.extent < axis.size for axis in groups[SUMMED])
    ):
        return False
    run = run_length(vectors, choice.unbroken)
    return all(
        axis.strides[RESULT] % lanes == 0 or (axis in vectors and axis.strides[RESULT] < run)
        for group in groups[:SUMMED]
        for axis in group
    )


def fetched(choice: Choice, groups: Groups, is_streamed: bool, machine: Machine) -> tuple[int, ...]:
    """The tensors whose next block is worth fetching during the work on this one."""
    if (
        choice.kind == "dot"
        and prod(map(volume, groups[:SUMMED])) <= _LONE_TILE
        and not choice.packed
    ):
        return ()  # It reads a few long streams, which the hardware follows better by itself.
    most = machine.cache_bytes * _FETCHED_SHARE / choice.product.dtype.itemsize
    return tuple(
        tensor
        for tensor in TENSORS
        if (choice.product.cold[tensor] or _is_scattered(choice, groups, tensor, machine))
        and not (is_streamed and tensor == RESULT)
        and prod(volume(groups[at]) for at in PACKED_GROUPS[choice.kind][tensor]) <= most
    )


def _is_scattered(choice: Choice, groups: Groups, tensor: int, machine: Machine) -> bool:
    itemsize = choice.product.dtype.itemsize
    if choice.product.elements()[tensor] * itemsize < machine.cache_bytes * _DISTANT_CACHES:
        return False
    axes = by_stride((axis for group in groups for axis in group if axis.strides[tensor]), tensor)
    run = run_length(axes, (tensor,))
    return run * itemsize < _FOLLOWED_RUN_BYTES and volume(axes) > run * _FOLLOWED_RUNS
