"""A step's loops, sorted into the four groups of a batched matrix product, and their orders."""

from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.loops import (
    LEFT,
    LINE_BYTES,
    RESULT,
    RIGHT,
    SECTOR_BYTES,
    WARP,
    Loop,
    Loops,
    by_stride,
    count,
    interleaved,
    merged,
    power_of_two_above,
)
from einfold.planner.cuda.types import Types

CACHED_BYTES = 2**14
"""A tensor this small stays in the first-level cache, in whatever order it is read."""

# In float32 a thread's sum is no longer than this. Two levels of 128 terms each, as in the direct
# kernels, lose about as much as `numpy.sum`. Tiles add up in one level.
_MOST_CHUNKED_TERMS, _MOST_PLAIN_TERMS = 2**14, 2**13
_RUN_BYTES = 2 * SECTOR_BYTES  # Neighbours that are worth moving together.
_SMALL_RATIO = 16  # A tensor this much smaller than another gives way where their orders clash.
_TINY_RATIO = 64


class LoopNest(NamedTuple):
    """One step. Its left input is the larger."""

    loops: Loops
    types: Types
    groups: tuple[Loops, Loops, Loops, Loops]
    """The batch, rows, columns and terms, each in no particular order."""
    sizes: tuple[int, int, int, int]
    """The number of indices of each group."""
    outputs: int
    nbytes: tuple[int, int, int, int]
    """What the loops visit of all three tensors together, and of `LEFT`, `RIGHT` and `RESULT`."""
    fastest: tuple[Loop, Loop, Loop, Loop]
    """By `LEFT`, `RIGHT` and `RESULT`, the loop with the least stride in that tensor."""
    reach: int
    """No flat index and no offset is larger."""

    @property
    def kept(self) -> Loops:
        return self.groups[0] + self.groups[1] + self.groups[2]


_NO_LOOP = Loop(1, 2**62, 2**62, 2**62)


def nest_of(loops: Loops, types: Types) -> LoopNest:
    """This runs for every step of every new shape, so it takes one pass."""
    batch = rows = columns = terms = loops[:0]
    batch_size = row_size = column_size = term_size = left_size = right_size = 1
    left_reach = right_reach = result_reach = 0
    in_left = in_right = in_result = _NO_LOOP
    for loop in loops:
        size, left, right, result = loop.size, abs(loop.left), abs(loop.right), abs(loop.result)
        if not result:
            terms, term_size = (*terms, loop), term_size * size
        elif not right:
            rows, row_size = (*rows, loop), row_size * size
        elif left:
            batch, batch_size = (*batch, loop), batch_size * size
        else:
            columns, column_size = (*columns, loop), column_size * size
        if left:
            left_size, left_reach = left_size * size, left_reach + (size - 1) * left
            in_left = loop if left < abs(in_left.left) else in_left
        if right:
            right_size, right_reach = right_size * size, right_reach + (size - 1) * right
            in_right = loop if right < abs(in_right.right) else in_right
        if result:
            result_reach += (size - 1) * result
            in_result = loop if result < abs(in_result.result) else in_result
    outputs = batch_size * row_size * column_size
    left, right = left_size * types.left.itemsize, right_size * types.itemsize(RIGHT)
    result = outputs * types.result.itemsize
    return LoopNest(
        loops,
        types,
        (batch, rows, columns, terms),
        (batch_size, row_size, column_size, term_size),
        outputs,
        (left + right + result, left, right, result),
        (_NO_LOOP, in_left, in_right, in_result),
        max(left_reach, right_reach, result_reach, term_size),
    )


def tile_orders(nest: LoopNest) -> tuple[Loops, Loops, Loops, Loops]:
    """The four groups, in the orders in which tiles should cover them."""
    batch, rows, columns, terms = nest.groups
    return (
        merged(by_stride(batch, LEFT)) if len(batch) > 1 else batch,
        _in_tile_order(rows, nest, LEFT, RESULT),
        _in_tile_order(columns, nest, RIGHT, RESULT),
        _in_tile_order(terms, nest, LEFT, RIGHT),
    )


def _in_tile_order(group: Loops, nest: LoopNest, first: int, second: int) -> Loops:
    """A group follows those of its two tensors whose fastest loops are in it."""
    if len(group) < 2:
        return group

    if nest.nbytes[second] > nest.nbytes[first]:
        first, second = second, first
    ratio = nest.nbytes[first] // nest.nbytes[second]
    # Beside a tiny tensor, even the larger one's whole cache lines count for more.
    first_cares = _cares(nest, group, first, _RUN_BYTES if ratio < _TINY_RATIO else 2 * LINE_BYTES)
    second_cares = _cares(nest, group, second, _RUN_BYTES)
    if second_cares and not first_cares:
        return merged(by_stride(group, second))
    order = merged(by_stride(group, first))
    matters = first_cares and second_cares and ratio < _SMALL_RATIO
    if matters and by_stride(order, second)[:1] != order[:1]:
        mixed = interleaved(order, first, second, SECTOR_BYTES // nest.types.register_bytes)
        return mixed if may_replace(mixed, order, nest.types) else order
    return order


def may_replace(cut: Loops, whole: Loops, types: Types) -> bool:
    """Loops that overlap write some outputs twice, which would scale them twice."""
    return not types.is_scaled or count(cut) == count(whole)


def _cares(nest: LoopNest, group: Loops, side: int, near_bytes: int) -> bool:
    """Whether a group has a tensor's fastest loop, or one that moves less than `near_bytes`."""
    near = near_bytes // nest.types.itemsize(side)
    return nest.fastest[side] in group or any(0 < abs(loop[side]) < near for loop in group)


def lies_along_first(first: Loops, second: Loops, side: int) -> bool:
    """Whether a tensor's tile is more nearly contiguous along the first of its two groups."""
    return 0 < abs(first[0][side]) <= abs(second[0][side]) or not second[0][side]


def rows_as_written(rows: Loops, tile_rows: int) -> tuple[Loops, int]:
    """The order in which a tile's rows are best written, and how many rows apart the result's
    neighbours are. If that is 1, the order is unchanged."""
    at = rows.index(by_stride(rows, RESULT)[0]) if len(rows) > 1 else 0
    period = count(rows[:at])
    if not at or 4 * period > tile_rows:
        return rows, 1
    nearest = rows[at].scaled(min(rows[at].size, tile_rows // period), 1)
    return (nearest, *rows[:at], *rows[at + 1 :]), period


def is_batch_fastest(batch: Loops, types: Types) -> bool:
    """Whether neighbouring blocks should differ in batch, because they then share sectors."""
    strides = [abs(loop[side]) for loop in batch[:1] for side in (LEFT, RIGHT, RESULT)]
    return any(stride * types.register_bytes < LINE_BYTES for stride in strides)


def are_rows_fastest(result_along_rows: bool, columns: int, terms: int) -> bool:
    """Whether neighbouring blocks should differ in rows. They follow the result if it is the
    largest tensor, and otherwise share their part of the left input."""
    return result_along_rows and columns > 8 * terms


def output_orders(nest: LoopNest, ignored_bytes: int = 0) -> list[Loops]:
    """Orders of the outputs among threads. The first suits the largest tensor, and any others
    suit it and a second one at once, which is larger than `ignored_bytes`."""
    kept, nbytes = nest.kept, nest.nbytes
    if len(kept) < 2:
        return [kept]
    by_size = sorted((RESULT, LEFT, RIGHT), key=lambda side: -nbytes[side])
    first = by_size[0]
    in_result = by_stride(kept, RESULT)
    in_first = in_result if first == RESULT else by_stride(in_result, first)
    orders = [merged(in_first)]
    for second in by_size[1:]:
        matters = nbytes[second] > max(ignored_bytes, CACHED_BYTES)
        if matters and by_stride(in_first, second)[0] != in_first[0]:
            # Stores that fill part of a sector cost more than loads that use part of one.
            leader, follower = (second, first) if second == RESULT else (first, second)
            run = _RUN_BYTES // nest.types.itemsize(first)
            mixed = interleaved(orders[0], leader, follower, run)
            if may_replace(mixed, kept, nest.types):
                orders.append(mixed)
    return orders


def term_orders(nest: LoopNest) -> list[Loops]:
    """Orders of the terms among threads. The first suits the left input, and any other both."""
    summed = nest.groups[3]
    if len(summed) < 2:
        return [summed]
    in_left = by_stride(summed, LEFT)
    order = merged(in_left)
    if nest.nbytes[RIGHT] > CACHED_BYTES and by_stride(in_left, RIGHT)[0] != in_left[0]:
        return [order, interleaved(order, LEFT, RIGHT, _RUN_BYTES // nest.types.left.itemsize)]
    return [order]


def output_lanes(outputs: Loops, terms: Loops) -> int:
    """How many neighbouring threads should have different outputs, if threads share sums. They
    follow the left input: first over the outputs that lie between two terms."""
    gap = min([abs(loop.left) for loop in terms if loop.left] or [0])
    between = count([loop for loop in outputs if 0 < abs(loop.left) < gap])
    lanes = min(power_of_two_above(between), WARP)
    return lanes // 2 if between < lanes and count(outputs) > between else lanes


def least_splits(nest: LoopNest, sum_threads: int, is_tiled: bool) -> int:
    """How many blocks must share a sum to keep its digits, if `sum_threads` threads of each do."""
    terms = nest.sizes[3]
    if terms <= _MOST_CHUNKED_TERMS or not nest.types.loses_digits:
        return 1
    if not is_tiled:
        return divide_up(terms, sum_threads * _MOST_CHUNKED_TERMS)
    if terms <= 4 * _MOST_PLAIN_TERMS:
        return 1
    # Unless the partial sums would outweigh the inputs.
    return divide_up(terms, max(_MOST_PLAIN_TERMS, int(nest.outputs**0.5) * 16))
