"""How a tile's finished sums reach the result: scaled, added to what is there, and stored."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from einfold.executor.cpu.emit import Function, Value, Variable, Word
from einfold.executor.cpu.kernels.vectors import Vectors
from einfold.executor.cpu.records import ADD, SCALE_AND_ADD, STREAM, Factors
from einfold.planner.cpu.machine import CACHE_LINE


class Writer:
    """Emits the end of a tile. Whole vectors go row by row, which is how they lie in memory. Short
    ones go column by column, since a column has one mask."""

    def __init__(
        self,
        f: Function,
        vectors: Vectors,
        sums: Sequence[Sequence[Variable]],
        rows: Sequence[Word],
        columns: Sequence[Word],
        bits: Sequence[Word],
    ) -> None:
        """A sum's address is its row's plus its column's offset. `bits` are the columns' masks."""
        self._f, self._vectors, self._sums = f, vectors, sums
        self._rows, self._columns, self._bits = rows, columns, bits

    def write(self, how: Word, factors: Word | None) -> None:
        """`factors` is the address of a `Factors`, or 0. It is None if the semiring has none."""
        f, vectors = self._f, self._vectors
        if factors is not None:
            self._apply(factors, how)
        if vectors.lanes == 1:
            self._write_whole(how)
            return
        for is_full in f.either(vectors.is_full(self._bits)):
            if is_full:
                self._write_whole(how)
            else:
                self._write_masked(how)

    def _apply(self, at_factors: Word, how: Word) -> None:
        f, vectors = self._f, self._vectors
        with f.when(at_factors):
            factors = f.fields(Factors, at_factors)
            with f.when(f.load(factors.has_alpha)):
                for row in self._sums:
                    for total in row:
                        total.value = vectors.scaled(total.value, factors.alpha)
            with f.when(how.equals(SCALE_AND_ADD)):
                for addresses, sums, mask in self._by_column():
                    held = vectors.load_all(addresses, mask)
                    self._add(sums, [vectors.scaled(each, factors.beta) for each in held])

    def _write_whole(self, how: Word) -> None:
        f, vectors = self._f, self._vectors
        sums = [total for row in self._sums for total in row]

        def addresses() -> list[Word]:
            return [row + column for row in self._rows for column in self._columns]

        with f.when(how.equals(ADD)):
            self._add(sums, vectors.load_all(addresses()))
        values = [total.value for total in sums]
        if vectors.lanes * vectors.itemsize != CACHE_LINE:
            vectors.store_all(addresses(), values)
            return
        is_aligned = (reduce(or_, (*self._rows, *self._columns)) % CACHE_LINE).equals(0)
        for streams in f.either(how.equals(STREAM) & is_aligned):
            for address, value in zip(addresses(), values):
                (vectors.stream if streams else vectors.store)(address, value)

    def _write_masked(self, how: Word) -> None:
        for addresses, sums, mask in self._by_column():
            with self._f.when(how.equals(ADD)):
                self._add(sums, self._vectors.load_all(addresses, mask))
            self._vectors.store_all(addresses, [total.value for total in sums], mask)

    def _by_column(self) -> Iterator[tuple[list[Word], Sequence[Variable], Value]]:
        """Each column's addresses, sums and mask. Where masks are not free, a masked store can take
        twenty cycles, so only the columns that need one get one."""
        vectors, are_free = self._vectors, self._f.module.isa.free_masks
        for column, sums, bits in zip(self._columns, zip(*self._sums), self._bits):
            addresses = [row + column for row in self._rows]
            for (mask,) in vectors.masks([bits], are_free) if vectors.lanes > 1 else [[None]]:
                yield addresses, sums, mask

    def _add(self, sums: Sequence[Variable], held: Sequence[Value]) -> None:
        for total, value in zip(sums, held):
            total.value = self._vectors.add(total.value, value)
