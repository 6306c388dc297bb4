"""A lowered problem as a program: one list of words, in the records that the kernels read."""

from collections.abc import Sequence

from einfold.executor.cpu.numbering import pack_number, tile_number
from einfold.executor.cpu.records import (
    BLOCK_BYTES,
    CONJUGATES_LEFT,
    CONJUGATES_RIGHT,
    ENTRY_BYTES,
    HEADER_BYTES,
    LOOP_BYTES,
    ONLY_SUMS,
    PROGRAM_SLOT,
    RESULT_SLOT,
    STORE,
    STREAM,
    WORKSPACE_SLOT,
    Address,
    BlockCalls,
    EncodedNest,
    Footprint,
    Header,
    Loop,
    PackCall,
    TileCall,
)
from einfold.executor.cpu.tables import BlockTables, Table
from einfold.executor.cpu.tasks import cut_into_tasks
from einfold.native.words import WORD
from einfold.planner.cpu.costs import cover
from einfold.planner.cpu.lower import Lowered
from einfold.planner.cpu.machine import CACHE_LINE, CYCLES_WORTH_THE_GIL
from einfold.planner.cpu.nest import (
    BATCH,
    COLUMNS,
    LEFT,
    RESULT,
    RIGHT,
    ROWS,
    SUMMED,
    Groups,
    Nest,
    Place,
    Tiling,
    iterations,
    packed_groups,
)
from einfold.planner.cpu.problem import CpuProblem


def encode(problem: CpuProblem, lowered: Lowered, kernels: int) -> list[int]:
    """`kernels` is the address of the table of kernels."""
    return _Encoder(problem, lowered).program(kernels)


class _Encoder:
    def __init__(self, problem: CpuProblem, lowered: Lowered) -> None:
        self._machine, self._operands = problem.machine, len(problem.operands)
        self._lowered = lowered
        self._words = [0] * (HEADER_BYTES // WORD)
        self._start_by_checksum: dict[int, int] = {}
        self._used: list[int] = []
        first = lowered.stages[0].nests[0].tiling
        self._is_one_block = len(lowered.steps) == 1 and not (
            first.kept_loops or first.summed_loops
        )

    def program(self, kernels: int) -> list[int]:
        lowered, cycles = self._lowered, 0.0
        nests: Table = []
        for stage in lowered.stages:
            cycles += stage.cycles
            for nest in stage.nests:
                nests.extend(self._nest(nest))
                for place in nest.places:
                    nests.extend(self._address(place))
        tasks = cut_into_tasks(lowered, self._append(nests)[0])
        first_task = len(self._words) * WORD
        for task in tasks:
            self._append(task)
        used, used_end = self._append(self._used)
        header: Sequence[int] = Header(
            tasks=first_task,
            task_count=len(tasks),
            workers=lowered.workers,
            releases_gil=cycles > CYCLES_WORTH_THE_GIL,
            operands=self._operands,
            workspace_bytes=lowered.workspace_bytes,
            private_offset=lowered.shared_bytes,
            private_bytes=lowered.private_bytes,
            kernels=kernels,
            used=used,
            used_end=used_end,
        )
        for position, word in enumerate(header):
            self._words[position] = word
        return self._words

    def _nest(self, nest: Nest) -> EncodedNest:
        tiling = nest.tiling
        ragged: list[int] = []  # The labels whose last block is shorter.
        loops: Table = []
        for axis in (*nest.pieces, *tiling.kept_loops, *tiling.summed_loops):
            left, right, result = [
                n * axis.extent * each.itemsize for n, each in zip(axis.strides, tiling.storages)
            ]
            edge = BLOCK_BYTES << len(ragged) if axis.size % axis.extent else 0
            loops.extend(Loop(axis.iterations, left, right, result, edge))
            if edge:
                ragged.append(axis.label)
        flags = ONLY_SUMS * any(place.home == "ones" for place in nest.places)
        flags |= CONJUGATES_LEFT * tiling.storages[LEFT].is_conjugated
        flags |= CONJUGATES_RIGHT * tiling.storages[RIGHT].is_conjugated
        blocks: Table = []
        for edges in range(1 << len(ragged)):
            short = [label for at, label in enumerate(ragged) if edges >> at & 1]
            blocks.extend(self._block(nest, _shortened(tiling.groups, short), flags))
        pieces, loops_end = self._append(loops)
        kept = pieces + LOOP_BYTES * len(nest.pieces)
        return EncodedNest(
            blocks=self._append(blocks)[0],
            pieces=pieces,
            kept=kept,
            summed=kept + LOOP_BYTES * len(tiling.kept_loops),
            loops_end=loops_end,
            kept_iterations=iterations(tiling.kept_loops),
            summed_iterations=iterations(tiling.summed_loops),
            splits=tiling.splits,
            split_stride=nest.split_stride * self._machine.itemsize,
            first_write=STREAM if tiling.streams else STORE,
            is_scaled=nest.is_scaled,
            chunk=tiling.chunk,
            packed_left=nest.buffers[LEFT],
            packed_right=nest.buffers[RIGHT],
            packed_result=nest.buffers[RESULT],
        )

    def _address(self, place: Place) -> Address:
        lowered, extra = self._lowered, self._operands
        if place.home == "operand":
            return Address(place.operand, place.offset, 0)
        if place.home == "ones":
            ones, _ = self._share([self._machine.one] * (CACHE_LINE // WORD))
            return Address(extra + PROGRAM_SLOT, ones, 0)
        if place.home == "private":
            offset = lowered.shared_bytes + place.offset
            return Address(extra + WORKSPACE_SLOT, offset, lowered.private_bytes)
        slot = RESULT_SLOT if place.home == "result" else WORKSPACE_SLOT
        return Address(extra + slot, place.offset, 0)

    def _block(self, nest: Nest, groups: Groups, flags: int) -> BlockCalls:
        tiling = nest.tiling
        tables = BlockTables(tiling, groups, self._machine)
        batch, batch_end = self._share(tables.for_tiles(BATCH))
        rows, rows_end = self._share(tables.for_tiles(ROWS))
        columns, columns_end = self._share(tables.for_tiles(COLUMNS))
        summed, summed_end = self._share(tables.for_tiles(SUMMED))
        height, width = (rows_end - rows) // ENTRY_BYTES, (columns_end - columns) // ENTRY_BYTES
        calls, tiles = len(self._words) * WORD, 0
        patches = [
            patch._replace(column=start + patch.column)
            for start in range(0, width, tiling.strip)
            for patch in cover(
                tiling.kind, self._machine, tiling.tile, height, min(tiling.strip, width - start)
            )
        ]
        for patch in patches:
            top, left = rows + patch.row * ENTRY_BYTES, columns + patch.column * ENTRY_BYTES
            bottom = top + patch.down * patch.height * ENTRY_BYTES
            right = left + patch.across * patch.width * ENTRY_BYTES
            tiles += patch.down * patch.across
            kernel = self._use(tile_number(tiling.kind, patch.height, patch.width))
            self._append(
                TileCall(
                    kernel,
                    flags,
                    batch,
                    batch_end,
                    top,
                    bottom,
                    left,
                    right,
                    summed,
                    summed_end,
                )
            )
        calls_end = len(self._words) * WORD
        return BlockCalls(
            pack_left=self._pack(tables, tiling, LEFT),
            pack_right=self._pack(tables, tiling, RIGHT),
            pack_result=self._pack(tables, tiling, RESULT) if nest.is_scaled else 0,
            unpack_result=self._pack(tables, tiling, RESULT, inward=False),
            calls=calls,
            calls_end=calls_end,
            tiles=tiles * ((batch_end - batch) // ENTRY_BYTES),
            left_footprint=self._footprint(tables, tiling, LEFT),
            right_footprint=self._footprint(tables, tiling, RIGHT),
            result_footprint=self._footprint(tables, tiling, RESULT),
        )

    def _pack(self, tables: BlockTables, tiling: Tiling, tensor: int, inward: bool = True) -> int:
        """Blocks that pack a tensor alike share the call, so the loops know not to repeat it."""
        pack = tiling.packs[tensor]
        if pack is None:
            return 0
        _, first, second = packed_groups(tiling.kind, tensor)
        table, row_words = tables.vectors_for_pack(tensor, pack.method)
        vectors, vectors_end = self._share(table)
        table, inner_stride = tables.lines_for_pack(tensor, pack.inner, pack)
        inner, inner_end = self._share(table)
        other = first + second - pack.inner
        outer, outer_end = self._share(tables.lines_for_pack(tensor, other, pack)[0])
        call = PackCall(
            self._use(pack_number(pack.method, inward, tiling.storages[tensor].conversion)),
            vectors,
            vectors_end,
            row_words * WORD,
            inner,
            inner_end,
            outer,
            outer_end,
            inner_stride,
        )
        return self._share(call)[0]

    def _footprint(self, tables: BlockTables, tiling: Tiling, tensor: int) -> int:
        if tensor not in tiling.fetched:
            return 0
        runs, run_bytes = tables.footprint(tensor)
        start, end = self._share(runs)
        lines = len(runs) * (run_bytes // CACHE_LINE + 1)
        return self._share(Footprint(start, end, run_bytes, lines))[0]

    def _use(self, kernel: int) -> int:
        if kernel not in self._used:
            self._used.append(kernel)
        return kernel

    def _append(self, table: Sequence[int]) -> tuple[int, int]:
        """Where a table starts and ends."""
        start = len(self._words)
        self._words.extend(table)
        return start * WORD, len(self._words) * WORD

    def _share(self, table: Sequence[int]) -> tuple[int, int]:
        """`_append`, unless an equal table is there already."""
        if self._is_one_block:
            return self._append(table)
        checksum = len(table) + 1021 * sum(word & 0xFFFFFFFF for word in table)
        start = self._start_by_checksum.get(checksum, 0)
        if start and self._words[start : start + len(table)] == list(table):
            return start * WORD, (start + len(table)) * WORD
        self._start_by_checksum[checksum] = len(self._words)
        return self._append(table)


def _shortened(groups: Groups, labels: Sequence[int]) -> Groups:
    """The groups as they are in the last iteration along these labels."""
    if not labels:
        return groups
    return [
        [a._replace(extent=a.size % a.extent) if a.label in labels else a for a in group]
        for group in groups
    ]
