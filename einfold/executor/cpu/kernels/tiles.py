"""The arithmetic: a tile of sums held in registers while the summed positions go by.

Every address is a base plus offsets from tables, so one compiled tile serves any strides. The five
kinds differ only in which group of labels the vectors run along; see `planner.cpu.machine`.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value, Variable, Word
from einfold.executor.cpu.kernels.semirings import vectors_of
from einfold.executor.cpu.kernels.vectors import Factor
from einfold.executor.cpu.kernels.writes import Writer
from einfold.executor.cpu.numbering import Family, symbol, tile_number
from einfold.executor.cpu.records import Entry, Term, TileCall, bytes_of
from einfold.executor.cpu.runtime.fetch import fetch_a_share
from einfold.planner.cpu.machine import DOT_WAYS
from einfold.planner.semiring import SUM_PRODUCT

_ENTRY = bytes_of(Entry)
# Even where masks are free, hardware prefetchers follow masked loads badly: they read main memory a
# third slower. So sums that are longer than this, and all dot tiles, load full vectors plainly.
_TERMS_WORTH_UNMASKING = 3

Totals = list[list[list[Variable]]]
"""The running sums by row, column and part."""


class Tile:
    """Emits `function(program, call, left, right, result, how, fetcher, factors)` for one shape.
    `factors` is 0 unless the result is scaled."""

    def __init__(
        self, module: ir.Module, family: Family, kind: str, height: int, width: int
    ) -> None:
        self._f = f = Function(module, symbol(tile_number(kind, height, width)), 8)
        isa, dtype, semiring = family
        self._can_scale = semiring == SUM_PRODUCT
        self._isa, self._kind = isa, kind
        # The scalar tile rounds each product, as NumPy's loops do.
        self._single = vectors_of(f, dtype, semiring, 1, fused=False)
        self._vectors = (
            self._single if kind == "scalar" else vectors_of(f, dtype, semiring, isa.lanes(dtype))
        )
        program, call_address, left, right, result, self._how, fetcher, self._factors_at = (
            f.arguments
        )
        call = TileCall(*(program + field for field in f.read(TileCall, call_address)))
        self._summed = call.summed, call.summed_end
        self._at_flags = f.fields(TileCall, call_address).flags

        loops = [
            (call.batch, call.batch_end, _ENTRY),
            (call.rows, call.rows_end, _ENTRY * height),
            (call.columns, call.columns_end, _ENTRY * width),
        ]
        # The vectors' group goes innermost, so that neighbouring tiles are neighbours in memory.
        order = (1, 2, 0) if kind == "lanes" else (0, 1, 2)
        for first in f.rows(*loops[order[0]]):
            for second in f.rows(*loops[order[1]]):
                for third in f.rows(*loops[order[2]]):
                    at = dict(zip(order, (first, second, third)))
                    batch = f.read(Entry, at[0])
                    starts = left + batch.left, right + batch.right, result + batch.result
                    fetch_a_share(f, fetcher)
                    self._tile(Entry(*starts, batch.mask), at[1], height, at[2], width)
        f.leave()

    def _tile(self, base: Entry, at_rows: Word, height: int, at_columns: Word, width: int) -> None:
        f, vectors = self._f, self._vectors
        rows, columns = self._entries(at_rows, height), self._entries(at_columns, width)
        lefts = [base.left + row.left for row in rows]
        rights = [base.right + column.right for column in columns]
        totals = self._zeros(height, width)
        if self._kind == "dot":
            self._sum_along_vectors(totals, lefts, rights)
            self._write(totals, base, at_rows, at_columns)
            return
        bits = self._mask_bits(base, columns)
        plain: list[Value] = [None] * width

        def add_terms(masks: list[Value]) -> None:
            for at_term in f.rows(*self._summed, bytes_of(Term)):
                term = f.read(Term, at_term)
                loaded = [vectors.load(at + term.right, mask) for at, mask in zip(rights, masks)]
                for left, sums in zip(lefts, totals):
                    self._add_products(
                        sums, self._factors(left + term.left, columns, masks), loaded
                    )

        if self._kind == "scalar":
            add_terms(plain)
        else:
            unmasks = vectors.is_full(bits)
            if self._isa.free_masks:
                terms_bytes = self._summed[1] - self._summed[0]
                unmasks &= terms_bytes > _TERMS_WORTH_UNMASKING * bytes_of(Term)
            for is_plain in f.either(unmasks):
                add_terms(plain if is_plain else list(map(vectors.mask, bits)))
        self._write(totals, base, at_rows, at_columns)

    def _factors(
        self, left: Word, columns: Sequence[Entry], masks: Sequence[Value]
    ) -> list[Factor]:
        """One row's left factor for each column."""
        vectors = self._vectors
        if self._kind == "outer":
            return [vectors.broadcast(left)] * len(columns)
        if self._kind == "lanes":
            return [vectors.factor(vectors.load(left, masks[0]))] * len(columns)
        return [vectors.factor(vectors.load(left + c.left, m)) for c, m in zip(columns, masks)]

    def _sum_along_vectors(self, totals: Totals, lefts: list[Word], rights: list[Word]) -> None:
        f, vectors = self._f, self._vectors
        # Separate sums hide the latency of an addition, and shorten its chain of roundings.
        count = max(1, DOT_WAYS // (len(lefts) * len(rights)))
        ways = [totals, *(self._zeros(len(lefts), len(rights)) for _ in range(count - 1))]
        for at_terms in f.rows(*self._summed, _ENTRY * count):
            for way, term in zip(ways, self._entries(at_terms, count)):
                for (mask,) in vectors.masks([term.mask], free=False):
                    loaded = vectors.load_all([right + term.right for right in rights], mask)
                    for left, sums in zip(lefts, way):
                        factor = vectors.factor(vectors.load(left + term.left, mask))
                        self._add_products(sums, [factor] * len(loaded), loaded)
        for copies in zip(*map(chain.from_iterable, ways)):
            _assign(copies[0], reduce(vectors.join, map(_values, copies)))

    def _zeros(self, height: int, width: int) -> Totals:
        f, empty = self._f, self._vectors.empty_sum
        return [[list(map(f.variable, empty)) for _ in range(width)] for _ in range(height)]

    def _add_products(
        self, sums: list[list[Variable]], factors: list[Factor], rights: list[Value]
    ) -> None:
        for total, factor, right in zip(sums, factors, rights):
            _assign(total, self._vectors.add_product(factor, right, _values(total)))

    def _write(self, totals: Totals, base: Entry, at_rows: Word, at_columns: Word) -> None:
        f, vectors = self._f, self._vectors
        stored = self._single if self._kind == "dot" else vectors
        # Read again, or the offsets would hold registers all through the sum.
        rows, columns = (
            self._entries(at_rows, len(totals)),
            self._entries(at_columns, len(totals[0])),
        )
        starts, flags = [base.result + row.result for row in rows], f.load(self._at_flags)
        bits = self._mask_bits(base, columns)

        def finished(total: Sequence[Variable]) -> Variable:
            value = vectors.finish(_values(total), flags)
            return f.variable(vectors.add_lanes(value) if self._kind == "dot" else value)

        sums = [list(map(finished, row)) for row in totals]
        writer = Writer(f, stored, sums, starts, [column.result for column in columns], bits)
        writer.write(self._how, self._factors_at if self._can_scale else None)

    def _mask_bits(self, batch: Entry, columns: Sequence[Entry]) -> list[Word]:
        return [batch.mask if self._kind == "lanes" else column.mask for column in columns]

    def _entries(self, address: Word, count: int) -> list[Entry]:
        return [self._f.read(Entry, address + _ENTRY * n) for n in range(count)]


def _values(total: Sequence[Variable]) -> Factor:
    return tuple(part.value for part in total)


def _assign(total: Sequence[Variable], values: Factor) -> None:
    for part, value in zip(total, values):
        part.value = value
