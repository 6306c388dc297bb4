"""The steps of a fused kernel: how warps cover each, and how the tile lies between them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.chain import Chain, stages
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    VECTOR_BYTES,
    WARP,
    Loop,
    Loops,
    by_stride,
    merged,
    vector_width,
)
from einfold.planner.cuda.tiles import TERMS_PER_STEP, padded_pitch, warp_units
from einfold.planner.cuda.types import Types
from einfold.planner.lowering import Strides, dense_strides

_MOST_UNROLLED_PRODUCTS = 512


class FusedStep(NamedTuple):
    """Its loops' result strides lead to the places from which the next step reads."""

    types: Types
    rows: Loops
    columns: Loops
    terms: Loops
    tensor_cores: bool
    tile: tuple[int, int, int]
    """The rows, columns and terms, rounded up to what its warps cover."""
    warps: tuple[int, int]
    """Along the rows and along the columns."""

    def pitch(self, side: int) -> int:
        """Elements from one term to the next in the tile, for `LEFT`, or in the matrix."""
        length = self.tile[side - LEFT]
        return padded_pitch(length, True, self.types.register_bytes, self.tensor_cores)

    @property
    def matrix_size(self) -> int:
        return self.pitch(RIGHT) * self.tile[2]

    @property
    def held(self) -> int:
        """The sums of one thread."""
        return self.tile[0] * self.tile[1] // (WARP * prod(self.warps))

    @property
    def unroll(self) -> int:
        products = self.held * self.types.instructions * TERMS_PER_STEP
        return max(min(_MOST_UNROLLED_PRODUCTS // products, self.tile[2] // TERMS_PER_STEP), 1)

    @property
    def width(self) -> int:
        """How many neighbouring rows are also neighbours for the next step."""
        return vector_width(self.rows, self.columns, RESULT, self.types.register_bytes)


class Layout(NamedTuple):
    """A tile in shared memory."""

    strides: Strides
    size: int


def steps_on(tile: Chain, threads: int, gpu: Gpu) -> tuple[list[FusedStep], list[Layout]]:
    """The steps, with the tile's layout before each and after the last. It has a line per term."""
    if not tile.steps:
        return [], [_copy_layout(tile)]
    sizes, steps, groups, layouts = tile.sizes, [], [], []
    for labels, step in zip(stages(tile), tile.steps):
        rows = [label for label in labels if label not in step.summed]
        terms = [label for label in labels if label in step.summed]
        sides = [prod(sizes[label] for label in group) for group in (rows, step.made, terms)]
        steps.append(covered := _covered(step.types, sides, threads // WARP, gpu))
        groups.append((rows, terms))
        layouts.append(_in_lines(rows, terms, covered.pitch(LEFT), covered.tile[2], sizes))
    made = sorted(step.made, key=lambda label: abs(tile.result[label]))
    pitch = padded_pitch(sides[0], True, tile.types.register_bytes, False)
    layouts.append(_in_lines(rows, made, pitch, sides[1], sizes))

    for at, (step, (rows, terms), (target, _)) in enumerate(zip(tile.steps, groups, layouts[1:])):
        columns = (Loop(sizes[n], 0, stride, target[n]) for n, stride in step.made.items())
        steps[at] = steps[at]._replace(
            rows=merged(Loop(sizes[n], 0, 0, target[n]) for n in rows),
            columns=merged(by_stride(columns, RESULT)),
            terms=merged(Loop(sizes[n], 0, step.summed[n], 0) for n in terms),
        )
    return steps, layouts


def _copy_layout(tile: Chain) -> Layout:
    """A copy's tile in its input's order, with a new line at each step of the result's fastest."""
    (labels,) = stages(tile)
    at = max(labels.index(min(labels, key=lambda label: abs(tile.result[label]))), 1)
    length, lines = (prod(tile.sizes[n] for n in part) for part in (labels[:at], labels[at:]))
    pitch = padded_pitch(length, True, tile.types.register_bytes, False)
    return _in_lines(labels[:at], labels[at:], pitch, lines, tile.sizes)


def _in_lines(
    along: list[int], across: list[int], pitch: int, lines: int, sizes: Mapping[int, int]
) -> Layout:
    """Both lists of labels start with the fastest."""
    between = {label: n * pitch for label, n in dense_strides(across[::-1], sizes).items()}
    return Layout(dense_strides(along[::-1], sizes) | between, pitch * lines)


def _covered(types: Types, sides: Sequence[int], warps: int, gpu: Gpu) -> FusedStep:
    """A step without its loops, on the grid of warps that covers it quickest."""
    (rows, columns, terms), cores = sides, gpu.multiplies_on_tensor_cores(types)
    row_unit, column_unit = warp_units(cores)
    steps = []
    for across in (1 << power for power in range(warps.bit_length())):
        height, width = (
            round_up(rows, warps // across * row_unit),
            round_up(columns, across * column_unit),
        )
        tile = height, width, round_up(terms, TERMS_PER_STEP)
        steps.append(FusedStep(types, (), (), (), cores, tile, (warps // across, across)))
    return min(steps, key=lambda step: (work := step_work(step))[0] + 2 * work[1])


def step_work(step: FusedStep) -> tuple[float, float, float]:
    """A thread's instructions, its warp's cycles of shared memory, and its real multiply-adds."""
    (rows, columns, terms), types = step.tile, step.types
    sides, words = (rows // step.warps[0], columns // step.warps[1]), types.register_bytes // 4
    products = step.held * terms * types.instructions
    if step.tensor_cores:
        loads = sum(sides) * terms / WARP
        cycles, issued, stores = loads * words, products / 4, step.held
    else:
        vector = VECTOR_BYTES // types.register_bytes
        held = sides[0] // 8, sides[1] // 4
        loads = terms * sum(values / gcd(values, vector) for values in held)
        cycles, issued, stores = 2 * loads, products, step.held // gcd(held[0], step.width)
    is_slow = types.value.real_bytes == 8 and not step.tensor_cores
    staged = step.held * words * bank_conflicts(step.rows, RESULT, step.width, words)
    return loads + issued + 4 * stores, cycles + staged, products * (1 + is_slow)


def bank_conflicts(loops: Loops, side: int, width: int, words: int) -> float:
    """How many times as long as it must a warp takes to move vectors along these loops."""
    lanes, offsets = WARP // (width * words), [0]
    for loop in loops:
        wanted = range(min(loop.size, divide_up(lanes * width, len(offsets))))
        offsets = [offset + n * loop[side] for n in wanted for offset in offsets]
    banks = Counter(offset * words % WARP for offset in offsets[: lanes * width : width])
    return max(banks.values())
