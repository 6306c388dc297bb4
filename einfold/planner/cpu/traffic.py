"""How a step's blocks go through memory: the order of its loops, the layout of its result, and
what is fetched ahead or written past the caches."""

from collections.abc import Mapping
from math import prod

from einfold.planner.cpu.choice import Choice
from einfold.planner.cpu.machine import CACHE_LINE, RECYCLED_BYTES
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    LEFT,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    TENSORS,
    Group,
    Groups,
    axes_in,
    by_stride,
    common_run,
    packed_groups,
    run_length,
    vector_group,
    volume,
)

_RESULT_RUN_BYTES = 512  # Shorter runs of stores waste memory bandwidth.
_FETCHED_SHARE = 0.4  # Of the cache. A larger block would push out the one being worked on.
# From this many caches' size a tensor is in the shared cache at best. The hardware then fetches it
# well only if a block has runs this long, or no more than this many.
_DISTANT_CACHES, _FOLLOWED_RUN_BYTES, _FOLLOWED_RUNS = 4, 1024, 32
_PACKED_SHARE = 2.0
_PAGE_BYTES, _FEW_RUNS = 4096, 8
_SHORTEST_ROW_BYTES = 512  # For a tile of one sum, whose lanes must be added up at its end.
_LONE_TILE = 4  # Sums.
_STREAMED_CACHES = 16  # A result of this many caches' size would not stay in the shared cache.


def loops(choice: Choice, groups: Groups) -> tuple[Group, int]:
    """The loops over some groups, fastest first, and how many iterations reuse a packed block."""
    axes = [axis for group in groups for axis in group if axis.extent < axis.size]
    if not axes:
        return axes, 1
    left, right, _ = choice.product.elements()
    largest = reused = LEFT if left >= right else RIGHT
    # The larger input's block is dearer to pack, except that an outer tile's is the right one.
    dearest = RIGHT if choice.kind == "outer" else LEFT if choice.kind == "stream" else largest
    for tensor in (LEFT + RIGHT - dearest, dearest):
        reused = tensor if tensor in choice.packed else reused
    axes = sorted(axes, key=lambda axis: (axis.strides[reused] != 0, abs(axis.strides[largest])))
    count = prod(axis.iterations for axis in axes if not axis.strides[reused])
    return axes, count if reused in choice.packed else 1


def result_layout(choice: Choice, groups: Groups, urgency: Mapping[int, int]) -> list[int]:
    """The labels in the order they are written, for as long as the stores need that, then in the
    order that later steps want. The slowest comes first."""
    nesting = (BATCH, COLUMNS, ROWS) if choice.kind == "lanes" else (COLUMNS, ROWS, BATCH)
    written = [axis for at in nesting for axis in groups[at] if axis.extent > 1]
    written.extend([axis for axis in loops(choice, groups[:SUMMED])[0] if axis.extent == 1])
    settled, run_bytes = 0, choice.product.machine.itemsize
    while stores_vectors(choice) and run_bytes < _RESULT_RUN_BYTES and settled < len(written):
        settled, run_bytes = settled + 1, run_bytes * written[settled].size
    labels = [axis.label for axis in written]
    return list(reversed(labels[:settled] + sorted(labels[settled:], key=lambda n: urgency[n])))


def stores_vectors(choice: Choice) -> bool:
    return choice.kind not in ("dot", "scalar")


def has_short_rows(choice: Choice, groups: Groups) -> bool:
    """Whether a matrix in main memory meets a vector, and its rows lie so close that reading
    several at once would look like jumping about within a page."""
    for matrix, own, other in ((LEFT, ROWS, COLUMNS), (RIGHT, COLUMNS, ROWS)):
        if groups[own] and not groups[other] and choice.product.cold[matrix]:
            row_bytes = abs(groups[own][0].strides[matrix]) * choice.product.machine.itemsize
            return matrix not in choice.packed and _SHORTEST_ROW_BYTES <= row_bytes < _PAGE_BYTES
    return False


def streams(choice: Choice, groups: Groups, stored_elements: int) -> bool:
    """Whether the result is huge, and each of its vectors is a cache line that is written once."""
    machine, along = choice.product.machine, vector_group(choice.kind)
    # Past what is recycled the pages are fresh, and clearing them has just put them in the cache.
    least, most = machine.cache_bytes * _STREAMED_CACHES, RECYCLED_BYTES
    least //= 2 if choice.product.cold[RESULT] else 1  # Its inputs take the other half.
    if (
        not least < stored_elements * machine.itemsize <= most
        or RESULT in choice.packed
        or RESULT not in choice.unbroken
        or machine.lanes * machine.itemsize != CACHE_LINE
        or any(axis.extent < axis.size for axis in groups[SUMMED])
    ):
        return False
    run = common_run(groups[along], choice.unbroken)
    return all(
        axis.strides[RESULT] % machine.lanes == 0 or (at == along and axis.strides[RESULT] < run)
        for at in range(SUMMED)
        for axis in groups[at]
    )


def fetched(choice: Choice, groups: Groups, is_streamed: bool) -> list[int]:
    """The tensors whose next block is worth fetching during the work on this one."""
    machine, elements = choice.product.machine, choice.product.elements()
    if (
        choice.kind == "dot"
        and not choice.packed
        and volume(axes_in(groups[:SUMMED])) <= _LONE_TILE
    ):
        return []  # It reads a few long streams, which the hardware follows better by itself.
    # With next to no arithmetic there is nothing to hide behind, and the hardware follows a few
    # long streams better by itself.
    is_single_pass = choice.kind != "dot" and volume(groups[ROWS]) == 1
    distant = machine.cache_bytes * _DISTANT_CACHES // machine.itemsize
    found: list[int] = []
    for tensor in TENSORS:
        is_far = choice.product.cold[tensor] or elements[tensor] >= distant
        if not is_far or (is_streamed and tensor == RESULT):
            continue
        axes = by_stride([axis for axis in axes_in(groups) if axis.strides[tensor]], tensor)
        run = run_length(axes, tensor)
        run_bytes, runs = run * machine.itemsize, volume(axes) // run
        if choice.kind == "lanes" and tensor == RESULT and tensor not in choice.packed:
            is_wanted = run_bytes < _FOLLOWED_RUN_BYTES // 4  # Its tiles write along the runs.
        elif choice.product.cold[tensor]:
            is_wanted = not (is_single_pass and run_bytes >= _PAGE_BYTES and runs <= _FEW_RUNS)
        else:
            is_wanted = run_bytes < _FOLLOWED_RUN_BYTES and runs > _FOLLOWED_RUNS
        # What is only read to be packed may as well wait in the next cache.
        share = _PACKED_SHARE if tensor == RIGHT and tensor in choice.packed else _FETCHED_SHARE
        block = prod(volume(groups[at]) for at in packed_groups(choice.kind, tensor))
        if is_wanted and block * machine.itemsize <= machine.cache_bytes * share:
            found.append(tensor)
    return found
