"""A step as the launch of a general kernel. The fields follow the structures in its template."""

from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.general import (
    HALF_VECTOR,
    OUTPUTS_HELD,
    SHORT_SUMS,
    SIMPLEST,
    THREADS,
    TRANSPOSE,
    General,
    TileShape,
    sharing,
    transposed_side,
)
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    Loops,
    by_stride,
    count,
    fits_32_bits,
    merged,
    vector_width,
)
from einfold.planner.cuda.nest import (
    are_rows_fastest,
    is_batch_fastest,
    least_splits,
    lies_along_first,
    output_orders,
    rows_as_written,
    term_orders,
    tile_orders,
)
from einfold.planner.cuda.types import Types

FEW_LOOPS = 32
"""A general kernel's arguments hold this many loops, unless its family is the large one."""
LOOP_FIELDS = 8

_IS_SCALED, _FIRST_OWN_FLAG = 8, 16
_LEAST_TRANSPOSED_RUN = 16  # With fewer neighbours in either tensor, a tile saves no sectors.


class GeneralLaunch(NamedTuple):
    member: int
    """Which of the family's kernels it is."""
    is_large: bool
    """Whether it needs the family that has 64-bit indices, and room for the most loops."""
    blocks: int
    header: tuple[int, ...]
    """The arguments that follow the tensors' addresses. The range of each group's loops is last."""
    loops: tuple[int, ...]
    """The fields of all the loops."""


def general_launch(kernel: General, gpu: Gpu) -> GeneralLaunch:
    tile = kernel.choice.tile
    if tile is not None:
        return _tiled_launch(kernel, tile)
    transposing = _transposing_launch(kernel, gpu)
    return _direct_launch(kernel, gpu, True) if transposing is None else transposing


def simplest_launch(kernel: General, gpu: Gpu) -> GeneralLaunch:
    """The simplest kernel can run any step, so it replaces one that is not yet compiled."""
    return _direct_launch(kernel, gpu, False)


def _direct_launch(kernel: General, gpu: Gpu, may_hold_several: bool) -> GeneralLaunch:
    nest, splits = kernel.nest, kernel.choice.splits
    lanes, sum_threads = sharing(nest, gpu)
    if least_splits(nest, sum_threads, False) > splits:  # It was split for tiles.
        lanes, sum_threads = 1, THREADS
    # A second tensor has a say in the order only if it is about as large as the first.
    largest = max(nest.nbytes[LEFT], nest.nbytes[RIGHT], nest.nbytes[RESULT])
    order = output_orders(nest, largest // 8)[:2][-1]
    outputs, member, per_block = count(order), SIMPLEST, THREADS // sum_threads
    are_many = outputs >= 2 * gpu.multiprocessors * THREADS * OUTPUTS_HELD
    if may_hold_several and are_many and sum_threads == 1:
        member, per_block = SHORT_SUMS, THREADS * OUTPUTS_HELD
    blocks = divide_up(outputs, per_block)
    flags = tensor_flags(nest.types) + _FIRST_OWN_FLAG * (nest.types.right is not None)
    bits = [lanes.bit_length() - 1, sum_threads.bit_length() - 1]
    header = [outputs, nest.sizes[3], blocks, splits, nest.outputs, *bits, flags]
    return _with_loops(kernel, member, blocks * splits, header, [order, term_orders(nest)[-1]])


def _transposing_launch(kernel: General, gpu: Gpu) -> GeneralLaunch | None:
    """None unless the step is a copy that would fill the GPU with tiles."""
    nest = kernel.nest
    if nest.types.right is not None or nest.sizes[3] != 1:
        return None
    side, loops = transposed_side(nest.types.value.itemsize), merged(by_stride(nest.kept, RESULT))
    if len(loops) < 2 or nest.outputs < gpu.multiprocessors * side * side:
        return None
    read, written = by_stride(loops, LEFT)[0], loops[0]
    if read == written or min(read.size, written.size) < _LEAST_TRANSPOSED_RUN:
        return None
    rows, rest = _covering(by_stride(loops[1:], LEFT), side)
    columns, batch = _covering(by_stride((written, *rest), RESULT), side)
    if 4 * min(count(rows), count(columns)) < 3 * side:
        return None
    blocks = count(batch) * divide_up(count(rows), side) * divide_up(count(columns), side)
    header = [count(rows), count(columns), tensor_flags(nest.types)]
    return _with_loops(kernel, TRANSPOSE, blocks, header, [batch, rows, columns])


def _covering(loops: Loops, indices: int) -> tuple[Loops, Loops]:
    """The first whole loops that have this many indices, and the rest."""
    taken = 1
    while taken < len(loops) and count(loops[:taken]) < indices:
        taken += 1
    return loops[:taken], loops[taken:]


def _tiled_launch(kernel: General, tile: TileShape) -> GeneralLaunch:
    nest, splits = kernel.nest, kernel.choice.splits
    batch, rows, columns, terms = tile_orders(nest)
    written, row_period = rows_as_written(rows, tile.rows)
    along_rows = lies_along_first(written, columns, RESULT)
    switches = [
        not lies_along_first(rows, terms, LEFT),
        not lies_along_first(columns, terms, RIGHT),
        not along_rows,
        is_batch_fastest(batch, nest.types),
        are_rows_fastest(along_rows, nest.sizes[2], nest.sizes[3]),
    ]
    if tile.in_halves:
        switches.append(_in_vectors(rows, terms, batch, LEFT))
        switches.append(_in_vectors(columns, terms, batch, RIGHT))
        switches.append(row_period == 1 and _in_vectors(rows, columns, batch, RESULT))
    flags = sum(_FIRST_OWN_FLAG << at for at, is_on in enumerate(switches) if is_on)
    sizes = [count(batch), count(rows), count(columns), count(terms)]
    steps = divide_up(sizes[3], splits * tile.terms)
    header = [*sizes, splits, steps, nest.outputs, row_period, flags + tensor_flags(nest.types)]
    blocks = sizes[0] * divide_up(sizes[1], tile.rows) * divide_up(sizes[2], tile.columns) * splits
    return _with_loops(kernel, tile.member, blocks, header, [batch, rows, columns, terms])


def _in_vectors(first: Loops, second: Loops, batch: Loops, side: int) -> bool:
    """Whether a tensor's tile is made of whole, aligned vectors of halves."""
    along, other = (first, second) if lies_along_first(first, second, side) else (second, first)
    return vector_width(along, other + batch, side, 2) == HALF_VECTOR


def _with_loops(
    kernel: General, member: int, blocks: int, header: list[int], groups: list[Loops]
) -> GeneralLaunch:
    loops: Loops = ()
    for group in groups:
        header.extend([len(loops), len(group)])
        loops = loops + group
    nest = kernel.nest
    largest = max(nest.reach, 2 * nest.outputs * kernel.choice.splits)  # Outputs may overlap.
    is_large = len(loops) > FEW_LOOPS or not fits_32_bits(largest)
    return GeneralLaunch(member, is_large, blocks, tuple(header), loop_fields(loops, is_large))


def loop_fields(loops: Loops, is_large: bool) -> tuple[int, ...]:
    """Each loop has its rounded-up reciprocal, which divides any index without the top bit."""
    fields: list[int] = []
    for size, left, right, result, step, overlap in loops:
        shift = (size - 1).bit_length()
        multiplier = divide_up(1 << (63 if is_large else 31) + shift, size)
        fields.extend([size, multiplier, shift - 1, step, (size - 1) * step - overlap])
        fields.extend([left // step, right // step, result // step])
    return tuple(fields)


def tensor_flags(types: Types) -> int:
    """`Flag` in general.cuh."""
    sides = [n for n in (LEFT, RIGHT, RESULT) if types.stored(n).is_converted_to(types.value)]
    return sum(1 << side - LEFT for side in sides) + _IS_SCALED * types.is_scaled
