"""The CPU's gather kernel. `records` describes what it reads.

It checks each index and pointer as it loads it, since a pass of its own would take a third as long
as a product with a vector does.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value, Word, assemble, new_module, raw
from einfold.executor.cpu.kernels.semirings import vectors_of
from einfold.executor.cpu.kernels.vectors import Factor, Vectors
from einfold.executor.cpu.records import HEADER_BYTES, Job, Task, bytes_of
from einfold.executor.sparse.records import DOT, ROWS, STRIDED_TILE, Sweep, Variant, variant_from
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE, ISAS
from einfold.planner.dtypes import read_dtype
from einfold.planner.semiring import SEMIRINGS

_FLOAT32 = read_dtype("float32")
_SUM_REGISTERS = 8  # Enough to keep two multiply-adds a cycle in flight.
_ENTRIES_AHEAD = 12  # How early a factor's row is fetched: about the misses that a core can hold.
_MOST_FETCHED_BYTES = 8 * CACHE_LINE  # The processor fetches the rest of a longer row by itself.


def build(*names: str) -> bytes:
    """An object file with `run_task(job, task, worker)` for the variant that has these names."""
    variant, module = variant_from(*names), new_module()
    module.isa = isa = ISAS[variant.isa]
    _Kernel(module, variant)
    return assemble(module, isa.llvm_cpu, isa.llvm_features)


class _Kernel:
    """Its *tensors* are the factors and then the result."""

    def __init__(self, module: ir.Module, variant: Variant) -> None:
        self.variant, self.f = variant, Function(module, "run_task", 3)
        f, dtype, semiring = self.f, read_dtype(variant.dtype), SEMIRINGS[variant.semiring]
        lanes = module.isa.lanes(dtype) if variant.columns == "contiguous" else 1
        self.vectors, self.scalars = (vectors_of(f, dtype, semiring, n) for n in (lanes, 1))
        self.itemsizes = [
            _FLOAT32.itemsize if variant.widened >> at & 1 else dtype.itemsize
            for at in range(len(variant.loops))
        ]
        self.no_flags = Word(f, raw(0))

        job, task = f.arguments[0], f.read(Task, f.arguments[1])
        program, count = f.read(Job, job).program, len(variant.loops)
        self.sweep = sweep = f.read(Sweep, program + HEADER_BYTES)
        self.fault = job + bytes_of(Job)
        self.values, *slots = self._words(self.fault + WORD, 1 + count + variant.axes)
        starts, self.indices = slots[:count], slots[count:]
        loops, loop_bytes = program + HEADER_BYTES + bytes_of(Sweep), (1 + count) * WORD
        (width, *self.column_strides), *self.axes = (
            self._words(loops + n * loop_bytes, 1 + count) for n in range(1 + variant.axes)
        )
        if variant.columns == "unit":
            strides = [Word(f, raw(itemsize)) for itemsize in self.itemsizes]
            self.axes = [[length, *strides] for length, *_ in self.axes]
        outer = loops + (1 + variant.axes) * loop_bytes, program + sweep.outer_end, loop_bytes

        if (axis := variant.compressed) >= 0:
            last = self._index(axis, self.axes[axis][0])
            self._stop_if(self._index(axis, Word(f, raw(0))) | last ^ sweep.entries)
        for unit in f.range(task.iteration, task.iteration_end):
            self.chunk, rest = unit % sweep.chunks, unit // sweep.chunks
            column = rest % sweep.blocks * sweep.block_columns
            self.width = f.minimum(width - column, sweep.block_columns)
            owns = sweep.owned_bytes
            first = self._boundary(f.select(owns, 0, self.chunk))
            end = self._boundary(f.select(owns, sweep.chunks, self.chunk + 1))
            for summed in f.range(0, sweep.summed_positions):
                position = f.variable(rest // sweep.blocks * sweep.summed_positions + summed)
                bases = [f.variable(a + column * n) for a, n in zip(starts, self.column_strides)]
                bases[-1].value += self.chunk * sweep.part_bytes
                for loop in f.range(*outer):
                    size, *strides = self._words(loop, 1 + count)
                    for base, stride in zip(bases, strides):
                        base.value += position.value % size * stride
                    position.value //= size
                self._emit_chunk(first, end, [base.value for base in bases])
        f.leave()

    def _boundary(self, chunk: Word) -> Word:
        """A chunk's first entry, or else its first row. Each has as many entries and rows."""
        f, sweep, axis = self.f, self.sweep, self.variant.compressed
        if axis < 0:
            first: Word = sweep.entries * chunk // sweep.chunks
            return first
        rows = self.axes[axis][0]
        target, low, high = (
            (sweep.entries + rows) * chunk // sweep.chunks,
            *map(f.variable, (0, rows)),
        )
        for _ in f.while_(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            is_before = self._compare(self._index(axis, middle) + middle, "<", target)
            low.value = f.select(is_before, middle + 1, low.value)
            high.value = f.select(is_before, high.value, middle)
        row: Word = low.value
        return row

    def _emit_chunk(self, first: Word, end: Word, bases: list[Word]) -> None:
        f, axis = self.f, self.variant.compressed
        self.owned_start = bases[-1] + self.chunk * self.sweep.owned_bytes
        emit = {ROWS: self._emit_row, DOT: self._emit_dots}.get(self.variant.method)
        emit = emit or self._emit_scatter
        if axis < 0:
            emit(first, end, bases)
            return
        for row in f.range(first, end):
            moved = [
                base + row * stride if self._moves(at, 1 + axis) else base
                for at, (base, stride) in enumerate(zip(bases, self.axes[axis][1:]))
            ]
            start, stop = self._index(axis, row), self._index(axis, row + 1)
            self._stop_if(self._compare(stop, ">", self.sweep.entries))
            self._stop_if(self._compare(start, ">", stop))
            emit(start, stop, moved)

    def _emit_row(self, first: Word, end: Word, bases: list[Word]) -> None:
        """Each tile of the row's columns stays in registers while the entries go by."""
        f, v = self.f, self.vectors
        for column, count, bits in self._tiles():
            starts = self._at_column(bases, column)
            sums = [list(map(f.variable, v.empty_sum)) for _ in range(count)]
            for entry in f.range(first, end):
                addresses = self._at_entry(starts, entry)
                self._prefetch(starts, entry, count * v.lanes * v.itemsize)
                weight = self._weight(v, entry, addresses)
                for n, running in enumerate(sums):
                    mask = v.mask(bits) if bits is not None and n == count - 1 else None
                    factors = self._load(self._at_column(addresses, n * v.lanes), mask)
                    total = self._add_term(v, [weight, *factors], tuple(x.value for x in running))
                    for variable, part in zip(running, total):
                        variable.value = part
            for adds in f.either(self.sweep.adds):
                for n, running in enumerate(sums):
                    total = v.finish(tuple(x.value for x in running), self.no_flags)
                    address = self._at_column(starts, n * v.lanes)[-1]
                    masks: Iterable[list[Value]] = [[None]]
                    if bits is not None and n == count - 1:
                        masks = v.masks([bits], f.module.isa.free_masks)
                    for (mask,) in masks:
                        written = v.add(v.load(address, mask), total) if adds else total
                        v.store(address, written, mask)

    def _tiles(self) -> Iterator[tuple[Word | int, int, Word | None]]:
        """A loop over the block's tiles: the first column, the number of vectors, and the bits of
        the last one's mask. The body is emitted for each number."""
        f, v = self.f, self.vectors
        if not self.variant.has_columns:
            yield 0, 1, None
            return
        most = STRIDED_TILE if v.lanes == 1 else _SUM_REGISTERS // len(v.empty_sum)
        for column in f.range(0, self.width, most * v.lanes):
            left = f.minimum(self.width - column, most * v.lanes)
            for count in range(most, 0, -1):
                with f.when(((left + (v.lanes - 1)) // v.lanes).equals(count)):
                    last = left - (count - 1) * v.lanes
                    yield column, count, self._bits(last) if v.lanes > 1 else None

    def _emit_scatter(self, first: Word, end: Word, bases: list[Word]) -> None:
        v = self.vectors
        for entry, addresses in self._entries(first, end, bases):
            weight = self._weight(v, entry, addresses)
            for column, mask in self._columns():
                moved = self._at_column(addresses, column)
                term = reduce(v.multiply, self._load(moved, mask), weight)
                v.store(moved[-1], v.add(v.load(moved[-1], mask), term), mask)

    def _emit_dots(self, first: Word, end: Word, bases: list[Word]) -> None:
        f, v, scalars = self.f, self.vectors, self.scalars
        for entry, addresses in self._entries(first, end, bases):
            term = self._weight(scalars, entry, addresses)
            if self.variant.has_columns:
                running = list(map(f.variable, v.empty_sum))
                for column, mask in self._columns():
                    factors = self._load(self._at_column(addresses, column), mask)
                    total = self._add_term(v, factors, tuple(x.value for x in running))
                    for variable, part in zip(running, total):
                        variable.value = part
                total = v.finish(tuple(x.value for x in running), self.no_flags)
                term = scalars.multiply(term, v.add_lanes(total))
            for adds in f.either(self.sweep.adds) if self.variant.is_sampled else [True]:
                address = addresses[-1]
                scalars.store(address, scalars.add(scalars.load(address), term) if adds else term)

    def _entries(
        self, first: Word, end: Word, bases: list[Word]
    ) -> Iterator[tuple[Word, list[Word]]]:
        """A loop over the entries that this chunk writes, with their addresses in the tensors."""
        f, owned = self.f, self.sweep.owned_bytes
        limit = f.select(owned, owned, -1)
        fetched = f.minimum(self.width * self.vectors.itemsize, _MOST_FETCHED_BYTES)
        for entry in f.range(first, end):
            addresses = self._at_entry(bases, entry)
            if not self.variant.has_columns:  # Then no chunk owns a part of the result.
                yield entry, addresses
                continue
            offset = addresses[-1] - self.owned_start
            with f.when(self._compare(offset, "<", limit)):
                self._prefetch(bases, entry, fetched)
                yield entry, addresses

    def _columns(self) -> Iterator[tuple[Word | int, Value]]:
        """A loop over the block's vectors: each one's first column, and its mask."""
        f, v = self.f, self.vectors
        whole = self.width & -v.lanes
        for column in f.range(0, whole, v.lanes):
            yield column, None
        if v.lanes > 1:
            with f.when(whole < self.width):
                yield whole, v.mask(self._bits(self.width - whole))

    def _prefetch(self, bases: list[Word], entry: Word, nbytes: Word | int) -> None:
        f = self.f
        if self.vectors.lanes == 1:
            return
        ahead = f.minimum(entry + _ENTRIES_AHEAD, self.sweep.entries - 1)
        later = self._at_entry(bases, ahead, is_checked=False)  # A prefetch cannot fault.
        rows = [a for at, a in enumerate(later) if a is not bases[at] and self._moves(at, 0)]
        loop = range if isinstance(nbytes, int) else f.range
        for offset in loop(0, nbytes, CACHE_LINE):  # type: ignore[arg-type]
            for row in rows:
                f.prefetch(row + offset)

    def _weight(self, v: Vectors, entry: Word, addresses: list[Word]) -> Value:
        """In every lane, the entry's value times the factors that have no columns."""
        weight = self.scalars.load(self.values + entry * v.itemsize)
        for at, address in enumerate(addresses[:-1]):
            if not self._moves(at, 0):
                weight = self.scalars.multiply(weight, self._load_factor(self.scalars, at, address))
        return v.shuffle(weight, weight, list(range(v.parts)) * v.lanes)

    def _load(self, addresses: list[Word], mask: Value) -> list[Value]:
        """A vector of each factor that has columns."""
        return [
            self._load_factor(self.vectors, at, address, mask)
            for at, address in enumerate(addresses[:-1])
            if self._moves(at, 0)
        ]

    def _load_factor(self, v: Vectors, factor: int, address: Word, mask: Value = None) -> Value:
        if self.itemsizes[factor] == v.itemsize:
            return v.load(address, mask)
        return self.f.ir.fpext(Vectors(self.f, _FLOAT32, v.lanes).load(address, mask), v.zero.type)

    def _add_term(self, v: Vectors, factors: Sequence[Value], total: Factor) -> Factor:
        *others, last = factors
        left = reduce(v.multiply, others) if others else v.one
        return v.add_product(v.factor(left), last, total)

    def _at_entry(self, bases: list[Word], entry: Word, is_checked: bool = True) -> list[Word]:
        addresses = list(bases)
        for axis, (length, *strides) in enumerate(self.axes):
            if axis == self.variant.compressed:
                continue
            index = self._index(axis, entry)
            if is_checked:
                self._stop_if(self._compare(index, ">=", length))
            for at, stride in enumerate(strides):
                if self._moves(at, 1 + axis):
                    addresses[at] += index * stride
        if self.variant.is_sampled:
            addresses[-1] += entry * self.vectors.itemsize
        return addresses

    def _at_column(self, addresses: list[Word], column: Word | int) -> list[Word]:
        is_contiguous = self.variant.columns == "contiguous"
        return [
            address + (column * self.itemsizes[at] if is_contiguous else stride * column)
            if self._moves(at, 0)
            else address
            for at, (address, stride) in enumerate(zip(addresses, self.column_strides))
        ]

    def _moves(self, tensor: int, loop: int) -> bool:
        """Loop 0 is the columns, and the axes follow."""
        return bool(self.variant.loops[tensor] >> loop & 1)

    def _index(self, axis: int, number: Word) -> Word:
        load = self.f.load if self.variant.index_bytes == WORD else self.f.load_int
        return load(self.indices[axis] + number * self.variant.index_bytes)

    def _compare(self, left: Word, operator: str, right: Word) -> Word:
        """As unsigned numbers, so that a negative one is too large for any bound."""
        return self.f.word(self.f.ir.icmp_unsigned(operator, left.value, right.value))

    def _stop_if(self, is_wrong: Word) -> None:
        with self.f.ir.if_then(self.f.truth(is_wrong), likely=False):
            self.f.store(self.fault, 1)
            self.f.leave()

    def _bits(self, columns: Word) -> Word:
        """Those of the mask of a vector's first columns."""
        return Word(self.f, self.f.ir.shl(raw(1), (columns * self.vectors.parts).value)) - 1

    def _words(self, address: Word, count: int) -> list[Word]:
        return [self.f.load(address + n * WORD) for n in range(count)]
