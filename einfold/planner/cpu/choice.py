"""Which kind of tile suits a step, which input is on which side, and which tensors are packed."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from einfold.planner.cpu.costs import ADD_LATENCY, COPY, best_pack, best_tile
from einfold.planner.cpu.machine import SUM_PRODUCT_CYCLES, Machine
from einfold.planner.cpu.nest import (
    BATCH,
    LEFT,
    RESULT,
    RIGHT,
    SUMMED,
    TENSORS,
    Axis,
    Group,
    Groups,
    Storage,
    by_stride,
    packed_groups,
    run_length,
    vector_count,
    vector_group,
    volume,
)

NO_TENSOR = -1
_SCALAR_TERM, _SCALAR_RESULT = 1.2, 2.5  # Cycles.
_PACK_OVERHEAD = 30
_VECTORS_TO_CROSS, _COLUMNS_WORTH_CROSSING = 2, 1024
_TERMS_WORTH_A_SECOND_PASS, _WORTH_A_SECOND_PASS = 16, 0.9
# A right factor read in place is misaligned and scattered, and each row of tiles pays for that.
_IN_PLACE_DRAG = 1.1
# Rows that are not neighbours along the sum take a new cache line for every few terms.
_STRIDED_LEFT_DRAG = 1.03
# A stream's left factor this small fits one block, and stays packed from that block to the next.
_REUSED_ELEMENTS = 512


class Product(NamedTuple):
    """One step, before anything is decided. Every axis's extent is its size."""

    groups: Groups
    machine: Machine
    storages: tuple[Storage, Storage, Storage]
    ones: int
    """The input that stands for the constant 1 in a step that only sums, or `NO_TENSOR`."""
    is_free: bool
    """Whether the result's strides are still to be chosen."""
    cold: tuple[bool, bool, bool]
    """Whether each tensor is likely to be far from the core."""
    is_swapped: bool = False
    """Whether left and right are the step's second and first input."""

    def swapped(self) -> "Product":
        batch, rows, columns, summed = [
            [Axis(n, size, (b, a, c), extent) for n, size, (a, b, c), extent in group]
            for group in self.groups
        ]
        return self._replace(
            groups=(batch, columns, rows, summed),
            ones=NO_TENSOR if self.ones == NO_TENSOR else LEFT + RIGHT - self.ones,
            storages=(self.storages[RIGHT], self.storages[LEFT], self.storages[RESULT]),
            cold=(self.cold[RIGHT], self.cold[LEFT], self.cold[RESULT]),
            is_swapped=not self.is_swapped,
        )

    def elements(self) -> tuple[int, int, int]:
        """How many elements left, right and result have."""
        batch, rows, columns, summed = self.groups
        shared = volume(batch) * volume(summed)
        return (
            1 if self.ones == LEFT else shared * volume(rows),
            1 if self.ones == RIGHT else shared * volume(columns),
            volume(batch) * volume(rows) * volume(columns),
        )

    def converted(self) -> list[int]:
        """The tensors that must be packed, because they are stored in another dtype."""
        return [n for n in TENSORS if self.storages[n].conversion]

    def has_strides(self, tensor: int) -> bool:
        return tensor != self.ones and not (tensor == RESULT and self.is_free)


class Choice(NamedTuple):
    """A way to compute a product."""

    cycles: float
    kind: str
    product: Product
    groups: Groups
    """As the kind wants them, with the vectors' group in its final order."""
    unbroken: Sequence[int]
    """The tensors in which each vector is neighbouring elements."""
    packed: Sequence[int]


def best_choice(product: Product) -> Choice:
    """The cheapest of all the sensible ways."""
    best = scalar_choice(product)
    cycles = best.cycles * product.machine.term_cycles / SUM_PRODUCT_CYCLES
    best = best._replace(cycles=inf if product.converted() else cycles)  # It cannot pack.
    for unpacked in sorted(_unpacked_choices(product), key=lambda choice: choice.cycles):
        if unpacked.cycles < best.cycles:
            choice = _with_packing(unpacked)
            best = choice if choice.cycles < best.cycles else best
    return best


def is_better_summed_last(product: Product, label: int) -> bool:
    """Whether a step is quicker if it keeps a summed label, and a second pass sums that.

    A dot tile must gather inputs whose fastest summed labels differ, as in `ij,ji->`. With one of
    those kept, the other input can be transposed in registers.
    """
    batch, rows, columns, summed = product.groups
    kept = [axis for axis in summed if axis.label == label]
    others = [axis for axis in summed if axis.label != label]
    if volume(others) < _TERMS_WORTH_A_SECOND_PASS:
        return False
    keeping = product._replace(groups=([*batch, *kept], rows, columns, others), is_free=True)
    return best_choice(keeping).cycles < best_choice(product).cycles * _WORTH_A_SECOND_PASS


def scalar_choice(product: Product) -> Choice:
    batch, rows, columns, summed = product.groups
    kept = [*batch, *rows, *columns]
    per_term = product.machine.parts * _SCALAR_TERM if volume(kept) >= ADD_LATENCY else ADD_LATENCY
    cycles = volume(kept) * (_SCALAR_RESULT + per_term * volume(summed))
    return Choice(cycles, "scalar", product, ((), (), kept, summed), (), ())


def _unpacked_choices(product: Product) -> list[Choice]:
    """The vector kinds that apply, each with the cost of its tiles alone."""
    found: list[Choice] = []
    for side in (product, product.swapped()):
        batch, rows, columns, summed = side.groups
        if columns:
            _add_choices(found, "outer", side, side.groups)
        if len(columns) > 1 and volume(columns) >= _COLUMNS_WORTH_CROSSING:
            _add_crossed_choices(found, side)
        if (batch or not (columns or summed)) and volume(columns) >= volume(rows):
            _add_choices(found, "stream", side, ((), rows, [*batch, *columns], summed))
    batch, rows, columns, summed = product.groups
    if batch and (rows or columns):
        _add_choices(found, "lanes", product, product.groups)
    if summed:
        _add_choices(found, "dot", product, product.groups)
    return found


def _add_crossed_choices(found: list[Choice], product: Product) -> None:
    """Where the right and the result run along different columns, the right's fastest can count as
    batch. Packing can then transpose it, where otherwise it would gather."""
    batch, rows, columns, summed = product.groups
    if not (product.has_strides(RIGHT) and product.has_strides(RESULT)):
        return
    enough = _VECTORS_TO_CROSS * product.machine.lanes
    own = _fastest(columns, RESULT, enough, ())
    crossing = _fastest(columns, RIGHT, enough, own)
    if own and crossing:
        rest = [axis for axis in columns if axis.label not in crossing]
        as_batch = [axis for axis in columns if axis.label in crossing]
        _add_choices(found, "outer", product, ([*as_batch, *batch], rows, rest, summed))


def _fastest(axes: Group, tensor: int, enough: int, taken: Sequence[int]) -> list[int]:
    """The labels of a run of neighbours in a tensor, until it is long enough or one is taken."""
    labels: list[int] = []
    run = 1
    for axis in by_stride(axes, tensor):
        if axis.strides[tensor] != run or run >= enough or axis.label in taken:
            break
        labels.append(axis.label)
        run *= axis.size
    return labels


def _add_choices(found: list[Choice], kind: str, product: Product, groups: Groups) -> None:
    along, machine = vector_group(kind), product.machine
    holders = [n for n in TENSORS if packed_groups(kind, n)[0] == along and product.has_strides(n)]
    counts = [volume(group) for group in groups]
    length = counts[along]
    tried: list[list[int]] = []
    for holder in holders:
        order = by_stride(groups[along], holder)
        labels = [axis.label for axis in order]
        if labels in tried:
            continue
        tried.append(labels)
        ordered = _with_group(groups, along, order)
        runs = [run_length(order, tensor) for tensor in holders]
        # Vectors break wherever a tensor read in place does. Packing it can make them fewer.
        counts[along] = length + 1
        for shortest in sorted([*[run for run in runs if run > 1], length + 1]):
            unbroken = [tensor for tensor, run in zip(holders, runs) if run >= shortest]
            vectors = vector_count(order, unbroken, machine.lanes)
            if vectors < counts[along]:
                counts[along] = vectors
                cycles, _ = best_tile(kind, machine, counts)
                packed = [tensor for tensor in holders if tensor not in unbroken]
                found.append(Choice(cycles, kind, product, ordered, unbroken, packed))


def _with_group(groups: Groups, position: int, group: Group) -> Groups:
    return [group if at == position else each for at, each in enumerate(groups)]


def _with_packing(choice: Choice) -> Choice:
    cycles, kind, product, groups, unbroken, _ = choice
    along, lanes = vector_group(kind), product.machine.lanes
    volumes = [volume(group) for group in groups]
    vectors = vector_count(groups[along], unbroken, lanes)
    packed = [*choice.packed, *[n for n in product.converted() if n not in choice.packed]]
    if kind == "outer":
        if RIGHT not in packed:
            copying = vectors * volumes[SUMMED] * volumes[BATCH] * COPY + _PACK_OVERHEAD
            if copying < cycles * (_IN_PLACE_DRAG - 1) and volumes[SUMMED] > 2:
                packed.append(RIGHT)
            else:
                cycles *= _IN_PLACE_DRAG
        if all(axis.strides[LEFT] > 1 for axis in groups[SUMMED]):
            cycles *= _STRIDED_LEFT_DRAG
    for tensor in packed:
        own, first, second = packed_groups(kind, tensor)
        whole = unbroken if own == along else ()
        lines, copied = volumes[first] * volumes[second], vector_count(groups[own], whole, lanes)
        if kind == "stream" and tensor == LEFT:
            varying = volume(axis for axis in groups[along] if axis.strides[LEFT])
            if varying * lines <= _REUSED_ELEMENTS:
                copied = min(vectors, _REUSED_ELEMENTS)
        per_vector = COPY
        if product.has_strides(tensor):
            own_order = [g if at == along else by_stride(g, tensor) for at, g in enumerate(groups)]
            per_vector, _ = best_pack(kind, own_order, tensor, whole, product.machine)
        cycles += per_vector * copied * lines + _PACK_OVERHEAD
    return choice._replace(cycles=cycles, packed=packed)
