"""From one step's labels and strides to its tiling, and to the strides of its result."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.cpu import traffic
from einfold.planner.cpu.blocking import Block
from einfold.planner.cpu.choice import Choice, Product, best_choice, scalar_choice
from einfold.planner.cpu.costs import best_pack, best_tile
from einfold.planner.cpu.machine import Machine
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
    Axis,
    Groups,
    Pack,
    Tiling,
    by_stride,
    run_length,
    vector_count,
    volume,
)
from einfold.planner.lowering import Sizes, Strides, dense_strides

# Handing work to another core and hearing back takes about a microsecond.
CYCLES_PER_WORKER = 8000
_SCALAR_TERMS = 32  # Up to here no vector kind can win.
_BYTES_PER_CYCLE = 16  # From the shared cache to one core.
# Rounding error grows with the length of a chain of additions, so long sums are split.
_TURNS_PER_SPLIT = 32
# Partial results may take this many elements, or this share of the inputs' if that is more.
_PARTIAL_ELEMENTS, _PARTIAL_SHARE = 2**16, 1 / 16
_SHARES_PER_WORKER = 4  # With this many, an uneven division costs little.
# Packing the left block pays once this many vectors of columns, and terms, each read all of it.
_VECTORS_WORTH_PACKING_LEFT, _TERMS_WORTH_PACKING_LEFT = 12, 32


class Setting(NamedTuple):
    """What a step's tiling depends on, beyond the step."""

    machine: Machine
    urgency: Callable[[int], int]
    """Ranks labels for the result's layout. The lowest should be the fastest in memory."""
    stored_labels: Labels
    stored_sizes: Sizes
    """Of the result as it is stored, of which a fused step writes only a piece."""
    scalar_only: bool


class Tiled(NamedTuple):
    """A tiling, with what the caller needs to give it addresses."""

    tiling: Tiling
    is_swapped: bool
    result: Strides
    """The strides chosen for a free result or, if the tiling has splits, for one partial result."""


def tile(product: Product, setting: Setting) -> Tiled:
    """Choose a kernel, a block, loops and, if it is free, the result's layout."""
    machine, elements = setting.machine, product.elements()
    is_small = prod(map(volume, product.groups)) <= _SCALAR_TERMS and not product.converted()
    if setting.scalar_only or is_small:
        choice = scalar_choice(product)
    else:
        choice = best_choice(product, machine.isa)
    moving = sum(elements) * product.dtype.itemsize / _BYTES_PER_CYCLE
    choice = choice._replace(cycles=choice.cycles + moving, groups=_in_memory_order(choice))
    if setting.scalar_only or choice.cycles < CYCLES_PER_WORKER / 4:  # It is one block.
        return _finish(choice, choice.groups, 1, setting)

    block = Block(choice, machine)
    splits = _share(block, product, min(machine.workers, int(choice.cycles / CYCLES_PER_WORKER)))
    into_partials = product._replace(is_free=True, stored=(*product.stored[:RESULT], product.dtype))
    if splits > 1 and product != into_partials:
        partial = tile(into_partials, setting)
        if partial.tiling.splits > 1:
            return partial
        splits = 1
    return _finish(choice, block.groups(), splits, setting)


def _in_memory_order(choice: Choice) -> Groups:
    """Each group in the memory order of the tensor to which that matters most."""
    product, elements = choice.product, choice.product.elements()
    ranked = sorted(TENSORS, key=lambda tensor: (tensor not in choice.packed, -elements[tensor]))
    groups = list(choice.groups)
    for at, group in enumerate(groups[:SUMMED] if product.is_chained else groups):
        if len(group) > 1 and (at != VECTOR_GROUP[choice.kind] or choice.kind == "scalar"):
            holders = (
                tensor
                for tensor in ranked
                if at in PACKED_GROUPS[choice.kind][tensor] and product.has_strides(tensor)
            )
            groups[at] = by_stride(group, next(holders, RIGHT))
    return tuple(groups)


def _share(block: Block, product: Product, workers: int) -> int:
    """Make enough blocks to keep the workers busy, and return into how many the sum is split."""
    left, right, result = product.elements()
    summed_turns = block.turns(SUMMED)
    room = max(_PARTIAL_ELEMENTS, int((left + right) * _PARTIAL_SHARE)) // result
    most_splits = max(1, min(room, summed_turns))
    splits = 1
    if product.dtype.kind in "fc" and summed_turns > 2 * _TURNS_PER_SPLIT:
        splits = min(-(-summed_turns // _TURNS_PER_SPLIT), most_splits)
    if workers < 2:
        return splits

    def shares() -> int:
        return block.turns(BATCH, ROWS, COLUMNS) * splits

    enough = _SHARES_PER_WORKER * workers
    if shares() < enough and most_splits >= 2 * workers:
        # Splitting the sum repeats no packing, and each worker reads its own stretch of memory.
        splits = min(most_splits, enough) // workers * workers
    while shares() % workers and shares() < 1.5 * enough:
        if not block.halve():
            splits = max(splits, min(most_splits, enough))
            break
    return splits


def _finish(choice: Choice, groups: Groups, splits: int, setting: Setting) -> Tiled:
    kind, product, machine = choice.kind, choice.product, setting.machine
    along, lanes = VECTOR_GROUP[kind], 1 if kind == "scalar" else machine.isa.lanes(product.dtype)
    if kind == "outer" and LEFT not in choice.packed and _left_is_worth_packing(groups, lanes):
        choice = choice._replace(packed=(*choice.packed, LEFT))

    result: Strides = {}
    if product.is_free:
        own_sizes = {axis.label: axis.size for group in groups for axis in group}
        layout = traffic.result_layout(choice, groups, setting.urgency)
        result = dense_strides(layout, own_sizes if splits > 1 else setting.stored_sizes)
        groups = tuple(
            tuple([Axis(n, size, (a, b, result.get(n, 0)), e) for n, size, (a, b, _), e in group])
            for group in groups
        )
        if traffic.stores_vectors(choice):
            choice = choice._replace(unbroken=(*choice.unbroken, RESULT))

    counts = list(map(volume, groups))
    counts[along] = vector_count(groups[along], choice.unbroken, lanes)
    packs: list[Pack | None] = [None, None, None]
    for tensor in choice.packed:
        unbroken = choice.unbroken if PACKED_GROUPS[kind][tensor][0] == along else ()
        _, packs[tensor] = best_pack(kind, groups, tensor, unbroken, machine.isa, lanes)
    kept_loops, reuse = traffic.loops(choice, groups[:SUMMED])
    stored = prod([setting.stored_sizes[label] for label in setting.stored_labels])
    streams = splits == 1 and traffic.streams(choice, groups, stored, machine)
    tiling = Tiling(
        kind=kind,
        groups=groups,
        stored=product.stored,
        tile=best_tile(kind, machine.isa, product.dtype, *counts)[1],
        packs=tuple(packs),
        unbroken=choice.unbroken,
        fetched=traffic.fetched(choice, groups, streams, machine),
        streams=streams,
        kept_loops=kept_loops,
        summed_loops=traffic.loops(choice, groups[SUMMED:])[0],
        chunk=1 if packs[RESULT] else reuse,  # The result's buffer holds one block's sums.
        splits=splits,
        cycles=choice.cycles,
    )
    return Tiled(tiling, product.is_swapped, result)


def _left_is_worth_packing(groups: Groups, lanes: int) -> bool:
    """Read in place, rows that lie side by side would take a new cache line for every term."""
    return (
        volume(groups[COLUMNS]) >= _VECTORS_WORTH_PACKING_LEFT * lanes
        and volume(groups[SUMMED]) >= _TERMS_WORTH_PACKING_LEFT
        and run_length(groups[SUMMED], (LEFT,)) < 4
        and abs(groups[SUMMED][0].strides[LEFT]) > 4 * lanes
    )
