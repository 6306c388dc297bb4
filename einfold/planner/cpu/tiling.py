"""From one step's labels and strides to its tiling, and to the strides of its result."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cpu import traffic
from einfold.planner.cpu.blocking import Block, strip_width
from einfold.planner.cpu.choice import Choice, Product, best_choice, scalar_choice
from einfold.planner.cpu.costs import best_pack, best_tile
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    LEFT,
    RESULT,
    ROWS,
    SUMMED,
    Axis,
    Group,
    Groups,
    Pack,
    Storage,
    Tiling,
    axes_in,
    by_stride,
    packed_groups,
    run_length,
    vector_count,
    vector_group,
    volume,
)
from einfold.planner.lowering import Strides, dense_strides

# Handing work to another core and hearing back takes about a microsecond.
CYCLES_PER_WORKER = 8000
_SCALAR_TERMS = 32  # Up to here no vector kind can win.
_BYTES_PER_CYCLE = 16  # From the shared cache to one core.
# Rounding error grows with the length of a chain of additions, so long sums are split.
_ITERATIONS_PER_SPLIT = 32
# Partial results may take this many elements, or this share of the inputs' if that is more.
_PARTIAL_ELEMENTS, _PARTIAL_SHARE = 2**16, 1 / 16
_ONE_BLOCK_POSITIONS = 256  # Of each group.
_IN_PLACE_WEIGHT = 4
_SHARES_PER_WORKER = 4  # With this many, an uneven division costs little.
# Packing the left block pays once this many vectors of columns, and terms, each read all of it.
_VECTORS_WORTH_PACKING_LEFT, _TERMS_WORTH_PACKING_LEFT = 12, 32


class Setting(NamedTuple):
    """What a step's tiling depends on, beyond the step."""

    urgency: Mapping[int, int]
    """Ranks the result's labels for its layout. The lowest should be the fastest in memory."""
    stored_sizes: Sequence[int]
    """Of the result as it is stored, of which a fused step writes only a piece."""
    stored_elements: int
    is_tiny: bool


class Tiled(NamedTuple):
    """A tiling, with what the caller needs to give it addresses."""

    tiling: Tiling
    is_swapped: bool
    result: Strides | None
    """The strides chosen for a free result or, if the tiling has splits, for one partial result."""


def tile(product: Product, setting: Setting) -> Tiled:
    """Choose a kernel, a block, loops and, if it is free, the result's layout."""
    machine, terms = product.machine, prod(volume(group) for group in product.groups)
    is_tiny = (setting.is_tiny or terms <= _SCALAR_TERMS) and not product.converted()
    choice = scalar_choice(product) if is_tiny else best_choice(product)
    moving = sum(product.elements()) * machine.itemsize / _BYTES_PER_CYCLE
    choice = choice._replace(cycles=choice.cycles + moving, groups=_in_memory_order(choice))
    if is_tiny or _is_one_block(choice):
        return _finish(choice, choice.groups, 1, setting, is_small=not any(product.cold))

    block = Block(choice)
    splits = _share(block, product, min(machine.workers, int(choice.cycles / CYCLES_PER_WORKER)))
    if splits > 1 and (not product.is_free or RESULT in product.converted()):
        left, right, _ = product.storages
        partials = product._replace(is_free=True, storages=(left, right, Storage(machine.itemsize)))
        into_partials = tile(partials, setting)
        if into_partials.tiling.splits > 1:
            return into_partials
        splits = 1
    return _finish(choice, block.groups(), splits, setting, is_small=False)


def _is_one_block(choice: Choice) -> bool:
    """Whether a step is too short to share, and too small for blocks to pay for their planning."""
    if choice.cycles < CYCLES_PER_WORKER / 4:
        return True
    is_alone = choice.cycles < 2 * CYCLES_PER_WORKER
    return is_alone and all(volume(group) <= _ONE_BLOCK_POSITIONS for group in choice.groups)


def _in_memory_order(choice: Choice) -> Groups:
    """Each group in the memory order of the largest tensor that has it. Being read in place counts
    for much, since packing can follow any order."""
    kind, product, groups = choice.kind, choice.product, list(choice.groups)
    for at, group in enumerate(choice.groups):
        if len(group) > 1 and (at != vector_group(kind) or kind == "scalar"):
            weights = [
                elements * (1 if n in choice.packed else _IN_PLACE_WEIGHT)
                if at in packed_groups(kind, n) and product.has_strides(n)
                else 0
                for n, elements in enumerate(product.elements())
            ]
            groups[at] = by_stride(group, weights.index(max(weights)))
    return groups


def _share(block: Block, product: Product, workers: int) -> int:
    """Make enough blocks to keep the workers busy, and return into how many the sum is split."""
    left, right, result = product.elements()
    summed = block.count(SUMMED)
    room = max(_PARTIAL_ELEMENTS, int((left + right) * _PARTIAL_SHARE)) // result
    most_splits = max(1, min(room, summed))
    splits = 1
    if product.machine.is_inexact and summed > 2 * _ITERATIONS_PER_SPLIT:
        splits = min(divide_up(summed, _ITERATIONS_PER_SPLIT), most_splits)
    if workers < 2:
        return splits
    enough = _SHARES_PER_WORKER * workers
    if _shares(block, splits) < enough and most_splits >= 2 * workers:
        # Splitting the sum repeats no packing, and each worker reads its own stretch of memory.
        splits = min(most_splits, enough) // workers * workers
    while _shares(block, splits) % workers and _shares(block, splits) < 1.5 * enough:
        if not block.halve():
            return max(splits, min(most_splits, enough))
    return splits


def _shares(block: Block, splits: int) -> int:
    return block.count(BATCH) * block.count(ROWS) * block.count(COLUMNS) * splits


def _finish(choice: Choice, groups: Groups, splits: int, setting: Setting, is_small: bool) -> Tiled:
    """A step that `is_small` is one block, which the caches hold."""
    kind, product, machine = choice.kind, choice.product, choice.product.machine
    along, lanes = vector_group(kind), 1 if kind == "scalar" else machine.lanes
    if kind == "outer" and LEFT not in choice.packed and _left_is_worth_packing(groups, lanes):
        choice = choice._replace(packed=(*choice.packed, LEFT))

    result: Strides | None = None
    if product.is_free:
        sizes = _own_sizes(groups, setting) if splits > 1 else setting.stored_sizes
        result = dense_strides(traffic.result_layout(choice, groups, setting.urgency), sizes)
        groups = [
            [Axis(n, size, (a, b, result.get(n, 0)), e) for n, size, (a, b, _), e in group]
            for group in groups
        ]
        if traffic.stores_vectors(choice):
            choice = choice._replace(unbroken=(*choice.unbroken, RESULT))

    counts = [volume(group) for group in groups]
    counts[along] = vector_count(groups[along], choice.unbroken, lanes)
    packs: list[Pack | None] = [None, None, None]
    for tensor in choice.packed:
        unbroken = choice.unbroken if packed_groups(kind, tensor)[0] == along else ()
        _, packs[tensor] = best_pack(kind, groups, tensor, unbroken, machine)
    kept_loops: Group = ()
    summed_loops: Group = ()
    fetched: Sequence[int] = ()
    reuse, streams = 1, False
    if not is_small:
        kept_loops, reuse = traffic.loops(choice, groups[:SUMMED])
        summed_loops, _ = traffic.loops(choice, groups[SUMMED:])
        streams = splits == 1 and traffic.streams(choice, groups, setting.stored_elements)
        fetched = traffic.fetched(choice, groups, streams)
    _, shape = best_tile(kind, machine, counts)
    if kind == "dot" and traffic.has_short_rows(choice, groups):
        shape = 1, 1
    tiling = Tiling(
        kind=kind,
        groups=groups,
        storages=product.storages,
        tile=shape,
        strip=strip_width(machine, counts, shape[1]) if kind == "outer" else counts[COLUMNS],
        packs=packs,
        unbroken=choice.unbroken,
        fetched=fetched,
        streams=streams,
        kept_loops=kept_loops,
        summed_loops=summed_loops,
        chunk=1 if packs[RESULT] else reuse,  # The result's buffer holds one block's sums.
        splits=splits,
        cycles=choice.cycles,
    )
    return Tiled(tiling, product.is_swapped, result)


def _own_sizes(groups: Groups, setting: Setting) -> Sequence[int]:
    """A partial result has only the piece that its step works on."""
    sizes = list(setting.stored_sizes)
    for axis in axes_in(groups[:SUMMED]):
        sizes[axis.label] = axis.size
    return sizes


def _left_is_worth_packing(groups: Groups, lanes: int) -> bool:
    """Read in place, rows that lie side by side would take a new cache line for every term."""
    return (
        volume(groups[COLUMNS]) >= _VECTORS_WORTH_PACKING_LEFT * lanes
        and volume(groups[SUMMED]) >= _TERMS_WORTH_PACKING_LEFT
        and run_length(groups[SUMMED], LEFT) < 4
        and abs(groups[SUMMED][0].strides[LEFT]) > 4 * lanes
    )
