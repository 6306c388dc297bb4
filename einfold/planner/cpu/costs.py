"""The cost model: what tiles and packs cost, and so which shape and which method are best.

Costs are cycles of one core that does two vector multiply-adds and two vector loads per cycle.
They leave out main memory, which costs every choice about the same. The constants start from those
rates, and were adjusted by timing every choice on some hundreds of random pairs.
"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

from einfold.planner.cpu.machine import Isa, pack_methods, term_cycles, tile_shapes
from einfold.planner.cpu.nest import PACKED_GROUPS, RESULT, Group, Pack, run_length, volume
from einfold.planner.dtypes import DType

TileShape = tuple[int, int]

ADD_LATENCY = 4
COPY = 2  # Per vector.
_TILE_OVERHEAD = 5
_STORE = 1.5
# A dot tile adds up each sum's lanes. A lanes tile stores each one far from the others.
_FINISH = {"dot": 4, "lanes": 1.8}
_LOADS_PER_CYCLE = 1.6
# Where both factors are vectors, twice as many loads straddle two cache lines.
_TWO_VECTOR_DRAG = 1.25
_OVERLAPPED_TERMS = 8  # A sum this short overlaps with the next tile's, which hides its latency.
_GATHER, _GATHER_SETUP = 0.7, 1.5  # Per element.
_TRANSPOSE_ROUND = 0.6  # Per vector.
_WINDOW = 2


@lru_cache(maxsize=1024)
def best_tile(
    kind: str, isa: Isa, dtype: DType, batch: int, rows: int, columns: int, summed: int
) -> tuple[float, TileShape]:
    """The cycles and the shape of the best tile. The vectors' group is counted in vectors."""
    per_term, per_tile = _tile_costs(kind, isa, dtype, summed > _OVERLAPPED_TERMS)
    options = []
    for width, heights in _heights(kind, isa, dtype).items():
        if width <= columns:
            tallest = heights[min(rows, len(heights) - 1)]
            balanced = -(-rows // -(-rows // tallest))
            tile = (balanced if (balanced, width) in per_term else tallest, width)
            cycles = 0.0
            for shape, _, _, down, across in cover(kind, isa, dtype, tile, rows, columns):
                cycles += down * across * (summed * per_term[shape] + per_tile[shape])
            options.append((cycles * batch, tile))
    return min(options)


def cover(
    kind: str, isa: Isa, dtype: DType, tile: TileShape, rows: int, columns: int
) -> Iterator[tuple[TileShape, int, int, int, int]]:
    """Cover a block with `tile`, and its edges with smaller shapes.

    Yields a shape, its first row and column, and how many of it go down and across.
    """
    heights = _heights(kind, isa, dtype)
    (tallest, width), column = tile, 0
    while column < columns:
        while width not in heights or width > columns - column:
            width, tallest = width - 1, rows
        across, row = (columns - column) // width, 0
        while row < rows:
            height = heights[width][min(tallest, rows - row, len(heights[width]) - 1)]
            down = (rows - row) // height
            yield (height, width), row, column, down, across
            row += down * height
        column += across * width


@cache
def _heights(kind: str, isa: Isa, dtype: DType) -> dict[int, list[int]]:
    """For each width of tile and each number of rows, the tallest tile that fits."""
    heights: dict[int, list[int]] = {}
    for height, width in sorted(tile_shapes(isa, dtype, kind)):
        fits = heights.setdefault(width, [0])
        fits += [fits[-1]] * (height - len(fits)) + [height]
    return heights


@cache
def _tile_costs(
    kind: str, isa: Isa, dtype: DType, is_long: bool
) -> tuple[dict[TileShape, float], dict[TileShape, float]]:
    """For each shape, the cycles for each term, and those for the tile itself."""
    parts = 2 if dtype.kind == "c" else 1
    per_term, per_tile = {}, {}
    for shape in tile_shapes(isa, dtype, kind):
        height, width = shape
        loads = {"outer": height * parts / 2 + width, "stream": 2 * width}.get(kind, height + width)
        cycles = max(
            height * width * parts * term_cycles(isa.semiring), (loads + 1) / _LOADS_PER_CYCLE
        )
        cycles += (height + width) / 20  # Between equals, the squarer tile moves less.
        cycles *= 1 if kind == "outer" else _TWO_VECTOR_DRAG
        per_term[shape] = max(cycles, ADD_LATENCY) if is_long and kind != "dot" else cycles
        per_sum = _FINISH.get(kind, _STORE) + parts - 1
        per_tile[shape] = height * width * per_sum + _TILE_OVERHEAD + height + width
    return per_term, per_tile


def best_pack(
    kind: str, groups: Sequence[Group], tensor: int, unbroken: Sequence[int], isa: Isa, lanes: int
) -> tuple[float, Pack]:
    """The cycles per vector of the best way to pack a tensor, and that way."""
    along, inner, outer = PACKED_GROUPS[kind][tensor]
    inner_pace, outer_pace = _pace(groups[inner], tensor), _pace(groups[outer], tensor)
    if volume(groups[inner]) == 1 or 0 < outer_pace < inner_pace:
        inner = outer
    if tensor in unbroken or (not unbroken and _holds_whole_vectors(groups[along], tensor, lanes)):
        return COPY, Pack("copy", inner)
    # The lanes' offsets are loaded once for all the inner lines.
    options = [((_GATHER + _GATHER_SETUP / volume(groups[inner])) * lanes + 1, "gather")]
    run = run_length(groups[inner], (tensor,))
    if run > 1:
        padding = -(-run // lanes) * lanes / run
        options.append(((lanes.bit_length() + 1) * _TRANSPOSE_ROUND * padding, "transpose"))
    if "shuffle" in pack_methods(isa, lanes, inward=tensor != RESULT):
        options.append((_STORE + _WINDOW * _windows(groups[along], tensor, lanes), "shuffle"))
    cycles, method = min(options)
    return cycles, Pack(method, inner)


def _holds_whole_vectors(group: Group, tensor: int, lanes: int) -> bool:
    """Whether each vector of a group is neighbours in a tensor, at the block's edges too."""
    axes = [axis for axis in group if axis.extent > 1]
    if not axes or axes[0].strides[tensor] != 1:
        return False
    if axes[0].size % lanes == axes[0].extent % lanes == 0:
        return True
    is_one_run = run_length(axes, (tensor,)) == volume(axes)
    return is_one_run and all(axis.extent == axis.size for axis in axes[:-1])


def _pace(group: Group, tensor: int) -> int:
    for axis in group:
        if axis.extent > 1:
            return abs(axis.strides[tensor])
    return 0


def _windows(group: Group, tensor: int, lanes: int) -> int:
    """How many vector-wide windows of a tensor hold the worst of a group's first few vectors."""
    if all(abs(axis.strides[tensor]) >= lanes for axis in group):
        return lanes
    sample, offsets = 3 * lanes, [0]
    for axis in group:
        if len(offsets) < sample:
            steps = range(min(axis.extent, -(-sample // len(offsets))))
            offsets = [step * axis.strides[tensor] + offset for step in steps for offset in offsets]
    # Runs that do not divide into vectors are straddled sooner or later.
    most = 2 if 1 < run_length(group, (tensor,)) < volume(group) else 1
    for start in range(0, min(len(offsets), sample), lanes):
        count, end = 0, None
        for offset in sorted(offsets[start : start + lanes]):
            if end is None or offset >= end:
                count, end = count + 1, offset + lanes
        most = max(most, count)
    return most
