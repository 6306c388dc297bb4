"""The program of a draft, written in machine code: the records of `encode.py`, for one step.

The columns are cut into chunks that fit the cache once packed, and the batch or the rows into
parts for the workers. Each part of each chunk is a task: one block, in loops over the batch.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from einfold.executor.cpu import records
from einfold.executor.cpu.kernels.emit import Function, Word
from einfold.executor.cpu.kernels.pairs import FIRST, SECOND, Axis, Group
from einfold.executor.cpu.records import (
    NEST_BYTES,
    TILES_ROW,
    WORD,
    Block,
    Entry,
    Kit,
    Line,
    Loop,
    Nest,
    PackCall,
    Place,
    Program,
    Run,
    Task,
    Term,
    TileCall,
    Tiles,
    size_of,
)
from einfold.planner.bind import MOST_AXES
from einfold.planner.cpu.machine import CYCLES_WORTH_THE_GIL

_ENTRY = size_of(Entry)
_ROWS_WORTH_COPYING = 24  # Fewer read the vectors in place, since each is used only a few times.
_MOST_CHUNK_PANELS = 16  # A row of the result is then written in runs of up to a page.
_EVEN_SHARES = 4  # With more than this many for each worker, an uneven division costs little.
_TASK_BYTES = (
    NEST_BYTES + size_of(Task) + size_of(Block) + size_of(PackCall) + 4 * size_of(TileCall)
)

Table = tuple[Word, Word]
"""The addresses of its start and its end."""


class Method(IntEnum):
    """How the tiles get at the columns."""

    SCALAR, COPY, TRANSPOSE, GATHER = range(4)


class Product(NamedTuple):
    """A step for outer tiles or, with all its kept labels as columns, for scalar ones."""

    batch: Group
    rows: Group
    columns: Group
    summed: Group
    left: Word
    """`FIRST` or `SECOND`."""
    method: Word


def write_program(f: Function, kit: Kit, product: Product, cycles: Word, workers: Word) -> Word:
    """A program that the caller must `free`, or 0 if there was no memory."""
    writer = _Writer(f, kit, product, workers)
    with f.when(writer.program):
        writer.write(cycles)
    return writer.program


class _Writer:
    def __init__(self, f: Function, kit: Kit, product: Product, workers: Word) -> None:
        self._f, self._kit, self._product, self._workers = f, kit, product, workers
        batches, rows, columns, terms = (group.volume(f) for group in product[:4])
        self._batches, self._rows, self._terms = batches, rows, terms
        method, self._right = product.method, f.select(product.left.equals(FIRST), SECOND, FIRST)
        is_scalar, self._copies = method.equals(Method.SCALAR), method.equals(Method.COPY)
        self._packs = (method > Method.COPY) | (self._copies & (rows >= _ROWS_WORTH_COPYING))
        self._lanes = lanes = f.select(is_scalar, 1, kit.lanes)
        self._tiles = f.select(is_scalar, kit.scalar_tiles, kit.outer_tiles)
        neighbours = product.columns.run(f, self._right, kit.itemsize)
        self._run = f.select(self._copies, neighbours, columns)
        self._vectors = columns // self._run * _ceiling(self._run, lanes)
        self._width = f.minimum(self._vectors, f.read(Tiles, self._tiles).widest)
        self._term_bytes = self._width * lanes * kit.itemsize
        # One spare vector keeps the panels from meeting in the same sets of the cache.
        self._panel_bytes = self._term_bytes * terms + lanes * kit.itemsize
        self._panels = _ceiling(self._vectors, self._width)

        fitting = kit.packed_bytes // self._panel_bytes + 1
        most = f.minimum(fitting, _MOST_CHUNK_PANELS)
        chunks = f.select(is_scalar, 1, _ceiling(self._panels, most))
        # Workers that share rows each pack the same columns, so rows are the last resort.
        self._shares_batch = (batches % workers).equals(0) | (batches > workers * _EVEN_SHARES)
        shared = f.minimum(_ceiling(chunks, workers) * workers, self._panels)
        self._chunks = f.select((columns >= rows) & self._shares_batch.equals(0), shared, chunks)
        self._parts = f.select(
            self._chunks % workers,
            f.minimum(workers, f.select(self._shares_batch, batches, rows)),
            1,
        )

        self._tasks = self._chunks * self._parts
        entries = rows + columns + terms * 3 + self._vectors + 1
        self._pack_row = f.select(self._copies, size_of(Run), (lanes + 1) * WORD)
        nbytes = entries * _ENTRY + self._vectors * self._pack_row + self._tasks * _TASK_BYTES
        self.program = f.call("malloc", nbytes + size_of(Program) + MOST_AXES * size_of(Loop))
        self._free = f.variable(self.program + size_of(Program))

    def write(self, cycles: Word) -> None:
        f, product = self._f, self._product
        rows, columns, summed = (self._tabulate(group) for group in product[1:4])
        origin = self._add(Entry(0, 0, 0, 0))
        terms, lines = self._term_tables(summed)
        loops = self._batch_loops()
        tiles = self._take(self._vectors * _ENTRY)
        for vector, (first, count) in self._runs(columns, self._run):
            self._write_vector(tiles + vector * _ENTRY, first, count)

        first_task = self._take(self._tasks * size_of(Task))
        for chunk in f.range(0, self._chunks):
            panels = _share(self._panels, chunk, self._chunks)
            start, end = (
                tiles + f.minimum(n * self._width, self._vectors) * _ENTRY for n in panels
            )
            pack = f.variable(0)
            with f.when(self._packs):
                packed = self._pack_vectors((start, end))
                pack.value = self._pack_call(packed, lines, origin) - self.program
            for part in f.range(0, self._parts):
                batch = self._part(self._batches, part, self._shares_batch)
                own = self._part(self._rows, part, self._shares_batch.equals(0))
                top, bottom = (rows[0] + n * _ENTRY for n in own)
                calls = self._cover(origin, (top, bottom), (start, end), terms)
                nest = self._nest(pack.value, calls, loops) - self.program
                task = first_task + (chunk * self._parts + part) * size_of(Task)
                f.write(task, Task._make((nest, nest + NEST_BYTES, *batch, 0, 1, self._tasks)))

        private = self._packs * _ceiling(self._panels, self._chunks) * self._panel_bytes
        head = Program(
            tasks=first_task - self.program,
            task_count=self._tasks,
            workers=self._workers,
            releases_gil=cycles > CYCLES_WORTH_THE_GIL,
            operands=2,
            workspace_bytes=private * self._workers,
            private_offset=0,
            private_bytes=private,
        )
        f.write(self.program, head)

    def _part(self, count: Word, part: Word, is_shared: Word) -> tuple[Word, Word]:
        return _share(count, part * is_shared, self._f.select(is_shared, self._parts, 1))

    def _batch_loops(self) -> Table:
        f, start = self._f, self._free.value
        for at_axis in self._product.batch.axes(f):
            axis = f.read(Axis, at_axis)
            left, right = (f.load(at_axis + side) for side in (self._product.left, self._right))
            self._add(Loop(axis.size, left, right, axis.result, 0))
        return start, self._free.value

    def _tabulate(self, group: Group) -> Table:
        start = self._free.value
        self._free.value = group.tabulate(self._f, start, self._product.left)
        return start, self._free.value

    def _runs(self, table: Table, run: Word) -> Iterator[tuple[Word, tuple[Word, Word]]]:
        """For each vector its number, its first `Entry`, and how many it holds."""
        f = self._f
        number = f.variable(0)
        for start in f.range(*table, run * _ENTRY):
            for done in f.range(0, run, self._lanes):
                yield number.value, (start + done * _ENTRY, f.minimum(run - done, self._lanes))
                number.value += 1

    def _mask(self, count: Word) -> Word:
        return self._f.low_bits(count * self._kit.parts)

    def _write_vector(self, row: Word, first: Word, count: Word) -> None:
        """A vector's `Entry`. Until it is packed, outer tiles' unused `left` says where it is."""
        f = self._f
        entry = f.read(Entry, first)._replace(mask=self._mask(count))
        f.write(row, entry._replace(left=f.select(self._packs, first, entry.left)))

    def _pack_vectors(self, vectors: Table) -> Table:
        """Write the pack's row for each vector of a chunk, and point the tiles at the copy."""
        f, vector_bytes = self._f, self._lanes * self._kit.itemsize
        rows, panel = self._free.value, f.variable(0)
        for start in f.range(*vectors, self._width * _ENTRY):
            packed = f.variable(panel.value)
            for at in f.range(start, f.minimum(start + self._width * _ENTRY, vectors[1]), _ENTRY):
                vector, row = f.read(Entry, at), self._take(self._pack_row)
                for copies in f.either(self._copies):
                    if copies:
                        f.write(row, Run(vector.right, packed.value, vector.mask, 0))
                    else:
                        self._write_lanes(row, vector, packed.value)
                f.write(at, vector._replace(left=0, right=packed.value))
                packed.value += vector_bytes
            panel.value += self._panel_bytes
        return rows, self._free.value

    def _write_lanes(self, row: Word, vector: Entry, packed: Word) -> None:
        """Spare lanes repeat the last one's offset."""
        f = self._f
        f.store(row, packed)
        source = f.variable(vector.left)
        for lane in f.range(1, self._lanes + 1):
            f.store(row + lane * WORD, f.read(Entry, source.value).right)
            source.value += (vector.mask > self._mask(lane)) * _ENTRY

    def _term_tables(self, summed: Table) -> tuple[Table, Table]:
        """The tiles' terms, and the pack's inner lines."""
        f, terms = self._f, self._free.value
        for number in f.range(0, self._terms):
            entry = f.read(Entry, summed[0] + number * _ENTRY)
            self._add(
                Term(entry.left, f.select(self._packs, number * self._term_bytes, entry.right))
            )
        lines = self._free.value
        for transposes in f.either(self._product.method.equals(Method.TRANSPOSE)):
            if transposes:
                run = self._product.summed.run(f, self._right, self._kit.itemsize)
                for _, (first, count) in self._runs(summed, run):
                    packed = (first - summed[0]) // _ENTRY * self._term_bytes
                    self._add(Run(f.read(Entry, first).right, packed, self._mask(count), count))
            else:
                for number in f.range(0, self._terms * self._packs):
                    entry = f.read(Entry, summed[0] + number * _ENTRY)
                    self._add(Line(entry.right, number * self._term_bytes))
        return (terms, lines), (lines, self._free.value)

    def _pack_call(self, vectors: Table, lines: Table, origin: Word) -> Word:
        f, kit, method = self._f, self._kit, self._product.method
        scatter = f.select(method.equals(Method.TRANSPOSE), kit.transpose, kit.gather)
        function = f.select(self._copies, kit.copy, scatter)
        tables = self._offsets(lines, (origin, origin + size_of(Line)))
        call = function, *self._offsets(vectors), self._pack_row, *tables, self._term_bytes
        return self._add(PackCall._make(call))

    def _cover(self, origin: Word, rows: Table, vectors: Table, terms: Table) -> Table:
        """The calls that cover a block: whole tiles, and then what is left of each side."""
        f, calls = self._f, self._free.value
        for width, across in self._strips(vectors, self._width):
            functions = self._tiles + size_of(Tiles) + (width - 1) * (TILES_ROW * WORD)
            for height, down in self._strips(rows, f.load(functions)):
                tables = self._offsets((origin, origin + _ENTRY), down, across, terms)
                self._add(TileCall(f.load(functions + height * WORD), *tables))
        return calls, self._free.value

    def _strips(self, table: Table, side: Word) -> Iterator[tuple[Word, Table]]:
        f = self._f
        start = f.variable(table[0])
        for _ in f.while_(lambda: start.value < table[1]):
            count = (table[1] - start.value) // _ENTRY
            fitting = f.minimum(count, side)
            end = table[1] - count % fitting * _ENTRY
            yield fitting, (start.value, end)
            start.value = end

    def _nest(self, pack: Word, calls: Table, loops: Table) -> Word:
        start, end = self._offsets(calls)
        block = self._add(_zeros(Block)._replace(pack_right=pack, calls=start, calls_end=end))
        pieces, no_more = self._offsets(loops)
        head = _zeros(Nest)._replace(blocks=block - self.program, first_write=records.STORE)
        nest = self._add(head._replace(pieces=pieces, kept=no_more, loops_end=no_more))
        left_slot = self._product.left.equals(SECOND)
        for slot in (left_slot, left_slot.equals(0), 2 + records.RESULT_SLOT):
            self._add(Place(slot, 0, 0))
        return nest

    def _offsets(self, *tables: Table) -> list[Word]:
        return [address - self.program for table in tables for address in table]

    def _take(self, nbytes: Word | int) -> Word:
        start: Word = self._free.value
        self._free.value = start + nbytes
        return start

    def _add(self, record: Sequence[Word | int]) -> Word:
        start = self._take(len(record) * WORD)
        self._f.write(start, record)
        return start


def _share(count: Word, number: Word, shares: Word) -> tuple[Word, Word]:
    """Where one of some nearly equal shares starts and ends."""
    return count * number // shares, count * (number + 1) // shares


def _ceiling(count: Word, unit: Word) -> Word:
    return (count + unit - 1) // unit


def _zeros(record: Any) -> Any:
    return record._make([0] * len(record._fields))
