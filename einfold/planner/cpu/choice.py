"""Which kind of tile suits a step, which input is on which side, and which tensors are packed."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from einfold.planner.cpu.costs import ADD_LATENCY, COPY, best_pack, best_tile
from einfold.planner.cpu.machine import Isa, term_cycles
from einfold.planner.cpu.nest import (
    BATCH,
    LEFT,
    PACKED_GROUPS,
    RESULT,
    RIGHT,
    SUMMED,
    VECTOR_GROUP,
    Axis,
    Groups,
    by_stride,
    run_length,
    vector_count,
    volume,
)
from einfold.planner.dtypes import DType
from einfold.planner.semiring import SUM_PRODUCT

_SCALAR_TERM, _SCALAR_RESULT = 1.2, 2.5  # Cycles.
_PACK_OVERHEAD = 30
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
    dtype: DType
    """Of the arithmetic."""
    stored: tuple[DType, ...]
    """Each tensor's dtype in memory."""
    ones: int | None
    """The input that stands for the constant 1, in a step that only sums."""
    is_free: bool
    """Whether the result's strides are still to be chosen."""
    cold: tuple[bool, ...]
    """Whether each tensor is likely to be far from the core."""
    is_chained: bool = False
    """Whether each sum must be one chain of multiply-adds, in the order of the summed group."""
    is_swapped: bool = False
    """Whether left and right are the step's second and first input."""

    def swapped(self) -> "Product":
        batch, rows, columns, summed = (
            tuple([Axis(n, size, (b, a, c), extent) for n, size, (a, b, c), extent in group])
            for group in self.groups
        )
        return self._replace(
            groups=(batch, columns, rows, summed),
            ones=None if self.ones is None else 1 - self.ones,
            stored=(self.stored[RIGHT], self.stored[LEFT], self.stored[RESULT]),
            cold=(self.cold[RIGHT], self.cold[LEFT], self.cold[RESULT]),
            is_swapped=not self.is_swapped,
        )

    def elements(self) -> list[int]:
        """How many elements left, right and result have."""
        batch, rows, columns, summed = map(volume, self.groups)
        counts = [batch * rows * summed, batch * columns * summed, batch * rows * columns]
        return [1 if tensor == self.ones else count for tensor, count in enumerate(counts)]

    def converted(self) -> tuple[int, ...]:
        """The tensors that must be packed, because they are stored in another dtype."""
        return tuple([tensor for tensor, dtype in enumerate(self.stored) if dtype != self.dtype])

    def has_strides(self, tensor: int) -> bool:
        return tensor != self.ones and not (tensor == RESULT and self.is_free)


class Choice(NamedTuple):
    """A way to compute a product."""

    cycles: float
    kind: str
    product: Product
    groups: Groups
    """As the kind wants them, with the vectors' group in its final order."""
    unbroken: tuple[int, ...]
    """The tensors in which each vector is neighbouring elements."""
    packed: tuple[int, ...]


def best_choice(product: Product, isa: Isa) -> Choice:
    """The cheapest of all the sensible ways."""
    best = scalar_choice(product)
    best = best._replace(cycles=best.cycles * term_cycles(isa.semiring) / term_cycles(SUM_PRODUCT))
    if product.converted() or product.is_chained:  # The scalar tile neither packs nor fuses.
        best = best._replace(cycles=inf)
    for unpacked in sorted(_unpacked_choices(product, isa), key=lambda choice: choice.cycles):
        if unpacked.cycles < best.cycles:
            choice = _with_packing(unpacked, isa)
            best = choice if choice.cycles < best.cycles else best
    return best


def is_better_summed_last(product: Product, label: int, isa: Isa) -> bool:
    """Whether a step is quicker if it keeps a summed label, and a second pass sums that.

    A dot tile must gather inputs whose fastest summed labels differ, as in `ij,ji->`. With one of
    those kept, the other input can be transposed in registers.
    """
    batch, rows, columns, summed = product.groups
    kept = tuple(axis for axis in summed if axis.label == label)
    others = tuple(axis for axis in summed if axis.label != label)
    if volume(others) < _TERMS_WORTH_A_SECOND_PASS:
        return False
    keeping = product._replace(groups=(batch + kept, rows, columns, others), is_free=True)
    return (
        best_choice(keeping, isa).cycles < best_choice(product, isa).cycles * _WORTH_A_SECOND_PASS
    )


def scalar_choice(product: Product) -> Choice:
    batch, rows, columns, summed = product.groups
    kept = batch + rows + columns
    parts = 2 if product.dtype.kind == "c" else 1
    per_term = parts * _SCALAR_TERM if volume(kept) >= ADD_LATENCY else ADD_LATENCY
    cycles = volume(kept) * (_SCALAR_RESULT + per_term * volume(summed))
    return Choice(cycles, "scalar", product, ((), (), kept, summed), (), ())


def _unpacked_choices(product: Product, isa: Isa) -> Iterator[Choice]:
    """The vector kinds that apply, each with the cost of its tiles alone."""
    for side in (product, product.swapped()):
        batch, rows, columns, summed = side.groups
        if columns:
            yield from _vector_choices("outer", side, side.groups, isa)
        if (batch or not (columns or summed)) and volume(columns) >= volume(rows):
            yield from _vector_choices("stream", side, ((), rows, batch + columns, summed), isa)
    batch, rows, columns, summed = product.groups
    if batch and (rows or columns):
        yield from _vector_choices("lanes", product, product.groups, isa)
    if summed and not product.is_chained:
        yield from _vector_choices("dot", product, product.groups, isa)


def _vector_choices(kind: str, product: Product, groups: Groups, isa: Isa) -> Iterator[Choice]:
    along, lanes = VECTOR_GROUP[kind], isa.lanes(product.dtype)
    holders = [
        tensor
        for tensor, (vectors, _, _) in enumerate(PACKED_GROUPS[kind])
        if vectors == along and product.has_strides(tensor)
    ]
    counts = list(map(volume, groups))
    length = counts[along]
    for order in dict.fromkeys(by_stride(groups[along], tensor) for tensor in holders):
        ordered = (*groups[:along], order, *groups[along + 1 :])
        runs = {tensor: run_length(order, (tensor,)) for tensor in holders}
        # Vectors break wherever a tensor read in place does. Packing it can make them fewer.
        counts[along] = length + 1
        for shortest in sorted({*runs.values(), length + 1} - {1}):
            unbroken = tuple([tensor for tensor in holders if runs[tensor] >= shortest])
            vectors = vector_count(order, unbroken, lanes)
            if vectors < counts[along]:
                counts[along] = vectors
                cycles, _ = best_tile(kind, isa, product.dtype, *counts)
                packed = tuple([tensor for tensor in holders if tensor not in unbroken])
                yield Choice(cycles, kind, product, ordered, unbroken, packed)


def _with_packing(choice: Choice, isa: Isa) -> Choice:
    cycles, kind, product, groups, unbroken, packed = choice
    along, lanes = VECTOR_GROUP[kind], isa.lanes(product.dtype)
    volumes = list(map(volume, groups))
    vectors = vector_count(groups[along], unbroken, lanes)
    packed += tuple([tensor for tensor in product.converted() if tensor not in packed])
    if kind == "outer":
        if RIGHT not in packed:
            copying = vectors * volumes[SUMMED] * volumes[BATCH] * COPY + _PACK_OVERHEAD
            if copying < cycles * (_IN_PLACE_DRAG - 1) and volumes[SUMMED] > 2:
                packed += (RIGHT,)
            else:
                cycles *= _IN_PLACE_DRAG
        if all(axis.strides[LEFT] > 1 for axis in groups[SUMMED]):
            cycles *= _STRIDED_LEFT_DRAG
    for tensor in packed:
        own, first, second = PACKED_GROUPS[kind][tensor]
        whole = unbroken if own == along else ()
        lines, copied = volumes[first] * volumes[second], vector_count(groups[own], whole, lanes)
        if kind == "stream" and tensor == LEFT:
            varying = volume(axis for axis in groups[along] if axis.strides[LEFT])
            if varying * lines <= _REUSED_ELEMENTS:
                copied = min(vectors, _REUSED_ELEMENTS)
        in_its_order = [g if at == along else by_stride(g, tensor) for at, g in enumerate(groups)]
        per_vector: float = COPY
        if product.has_strides(tensor):
            per_vector, _ = best_pack(kind, in_its_order, tensor, whole, isa, lanes)
        cycles += per_vector * copied * lines + _PACK_OVERHEAD
    return choice._replace(cycles=cycles, packed=packed)
