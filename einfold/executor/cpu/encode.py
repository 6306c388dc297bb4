"""A program as one array of words, in the records that the kernels read."""

from collections.abc import Callable, Iterable
from itertools import chain, product
from struct import pack

import numpy as np

from einfold.executor.cpu import records
from einfold.executor.cpu.records import WORD, size_of
from einfold.executor.cpu.tables import BlockTables, Table
from einfold.executor.cpu.tasks import cut_into_tasks
from einfold.planner.cpu.costs import cover
from einfold.planner.cpu.machine import CACHE_LINE, CYCLES_WORTH_THE_GIL, pack_name, tile_name
from einfold.planner.cpu.nest import (
    RESULT,
    TENSORS,
    Axis,
    Groups,
    Nest,
    Place,
    Program,
    Tiling,
)
from einfold.planner.dtypes import DType

Addresses = Callable[[DType, str], int]


class Words:
    """A growing array of words. Equal tables are stored once."""

    def __init__(self, head: type) -> None:
        self._bytes = bytearray(size_of(head))
        self._known: dict[bytes, int] = {}

    def add_bytes(self, data: bytes) -> tuple[int, int]:
        """Where the data starts and ends."""
        start = self._known.setdefault(data, len(self._bytes))
        if start == len(self._bytes):
            self._bytes += data
        return start, start + len(data)

    def add(self, rows: Iterable[Iterable[int]]) -> tuple[int, int]:
        words = list(chain.from_iterable(rows))
        return self.add_bytes(pack(f"{len(words)}q", *words))

    def finish(self, head: tuple[int, ...]) -> Table:
        self._bytes[: WORD * len(head)] = pack(f"{len(head)}q", *head)
        return np.frombuffer(self._bytes, np.int64)


def encode(program: Program, dtype: DType, operands: int, address: Addresses) -> Table:
    """`address` gives a kernel's address from its dtype and name."""
    return _Encoder(program, dtype, operands, address).words()


class _Encoder:
    def __init__(self, program: Program, dtype: DType, operands: int, address: Addresses) -> None:
        self._program, self._dtype = program, dtype
        self._operands, self._address = operands, address
        self._words = Words(records.Program)

    def words(self) -> Table:
        program = self._program
        nests = [self._nest(nest) for stage in program.stages for nest in stage.nests]
        tasks = cut_into_tasks(program, self._words.add(nests)[0])
        cycles = sum(stage.cycles for stage in program.stages)
        head = records.Program(
            tasks=self._words.add(tasks)[0],
            task_count=len(tasks),
            workers=program.workers,
            releases_gil=cycles > CYCLES_WORTH_THE_GIL,
            operands=self._operands,
            workspace_bytes=program.workspace_bytes,
            private_offset=program.shared_bytes,
            private_bytes=program.private_bytes,
        )
        return self._words.finish(head)

    def _nest(self, nest: Nest) -> tuple[int, ...]:
        tiling, itemsize = nest.tiling, self._dtype.itemsize
        axes = (*nest.pieces, *tiling.kept_loops, *tiling.summed_loops)
        ragged = [axis for axis in axes if axis.size % axis.extent]
        edges = {axis: size_of(records.Block) << at for at, axis in enumerate(ragged)}
        loops = [
            (
                axis.turns,
                *(
                    n * axis.extent * dtype.itemsize
                    for n, dtype in zip(axis.strides, tiling.stored)
                ),
                edges.get(axis, 0),
            )
            for axis in axes
        ]
        blocks = [
            self._block(
                tiling, _shortened(tiling.groups, [a for a, s in zip(ragged, reversed(short)) if s])
            )
            for short in product((False, True), repeat=len(ragged))
        ]
        pieces, loops_end = self._words.add(loops)
        kept = pieces + size_of(records.Loop) * len(nest.pieces)
        head = records.Nest(
            self._words.add(blocks)[0],
            pieces,
            kept,
            kept + size_of(records.Loop) * len(tiling.kept_loops),
            loops_end,
            tiling.kept_turns,
            tiling.summed_turns,
            tiling.splits,
            nest.split_stride * itemsize,
            records.STREAM if tiling.streams else records.STORE,
            tiling.chunk,
            *nest.buffers,
        )
        return (*head, *chain.from_iterable(map(self._place, nest.places)))

    def _place(self, place: Place) -> records.Place:
        program, workspace = self._program, self._operands + records.WORKSPACE_SLOT
        if place.home == "ones":
            one = program.machine.isa.semiring.one
            ones = np.full(CACHE_LINE // self._dtype.itemsize, one, self._dtype).tobytes()
            return records.Place(
                self._operands + records.PROGRAM_SLOT, self._words.add_bytes(ones)[0], 0
            )
        if place.home == "private":
            return records.Place(
                workspace, program.shared_bytes + place.offset, program.private_bytes
            )
        slots = {"operand": place.operand, "result": self._operands + records.RESULT_SLOT}
        return records.Place(slots.get(place.home, workspace), place.offset, 0)

    def _block(self, tiling: Tiling, groups: Groups) -> records.Block:
        isa = self._program.machine.isa
        tables = BlockTables(tiling, groups, self._dtype, isa.lanes(self._dtype))
        batch, rows, columns, summed = (self._add(tables.for_tiles(group)) for group in range(4))
        entry = size_of(records.Entry)
        counts = ((end - start) // entry for start, end in (rows, columns))
        calls, tiles = [], 0
        for shape, row, column, down, across in cover(
            tiling.kind, isa, self._dtype, tiling.tile, *counts
        ):
            top, left = rows[0] + row * entry, columns[0] + column * entry
            bottom, right = top + down * shape[0] * entry, left + across * shape[1] * entry
            tiles += down * across
            function = self._address(self._dtype, tile_name(tiling.kind, *shape))
            calls.append(records.TileCall(function, *batch, top, bottom, left, right, *summed))

        left, right, result = (self._pack(tables, tiling, tensor) for tensor in TENSORS)
        footprints = (self._footprint(tables, n) if n in tiling.fetched else 0 for n in TENSORS)
        tiles *= (batch[1] - batch[0]) // entry
        return records.Block(left, right, result, *self._words.add(calls), tiles, *footprints)

    def _pack(self, tables: BlockTables, tiling: Tiling, tensor: int) -> int:
        how = tiling.packs[tensor]
        if how is None:
            return 0
        vectors, inner, outer, inner_stride = tables.for_pack(tensor, how)
        call = records.PackCall(
            self._address(tiling.stored[tensor], pack_name(how.method, inward=tensor != RESULT)),
            *self._add(vectors),
            vectors.shape[1] * WORD,
            *self._add(inner),
            *self._add(outer),
            inner_stride,
        )
        return self._words.add([call])[0]

    def _footprint(self, tables: BlockTables, tensor: int) -> int:
        runs, run_bytes = tables.footprint(tensor)
        lines = len(runs) * (run_bytes // CACHE_LINE + 1)
        return self._words.add([records.Footprint(*self._add(runs), run_bytes, lines)])[0]

    def _add(self, table: Table) -> tuple[int, int]:
        return self._words.add_bytes(table.tobytes())


def _shortened(groups: Groups, axes: list[Axis]) -> Groups:
    """The groups as they are in the last turn of these axes."""
    return tuple(
        tuple(
            [
                axis._replace(extent=axis.size % axis.extent) if axis in axes else axis
                for axis in group
            ]
        )
        for group in groups
    )
