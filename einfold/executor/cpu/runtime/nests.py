"""The loops around the blocks. They are the same for every dtype."""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import (
    ADD,
    NEST_BYTES,
    STORE,
    WORKSPACE_SLOT,
    Address,
    BlockCalls,
    EncodedNest,
    Factors,
    Header,
    Job,
    Loop,
    Task,
    TileCall,
    bytes_of,
)
from einfold.executor.cpu.runtime.fetch import FETCHER_BYTES, fetch_a_share, start_fetching
from einfold.executor.cpu.runtime.job import is_interrupted
from einfold.native.words import WORD
from einfold.planner.cpu.nest import LEFT, RESULT, RIGHT, TENSORS

Position = list[Word]
"""The addresses of left, right and result, and of the `BlockCalls` to run there."""
_BLOCK = 3
_BLOCKS_BETWEEN_CHECKS = 32  # No block takes more than a millisecond or two.


def emit_run_task(module: ir.Module) -> None:
    """`run_task(job, task, worker)`"""
    f = Function(module, "run_task", 3)
    job, at_task, worker = f.arguments
    program, slots = f.read(Job, job).program, job + bytes_of(Job)
    head, task = f.read(Header, program), f.read(Task, at_task)
    workspace = f.load(slots + (head.operands + WORKSPACE_SLOT) * WORD)
    blocks = _Blocks(f, job, worker, workspace + head.private_offset + worker * head.private_bytes)
    for piece in f.range(task.piece, task.piece_end):
        for at_nest in f.rows(program + task.nests, program + task.nests_end, NEST_BYTES):
            nest = f.read(EncodedNest, at_nest)
            places = [
                f.read(Address, at_nest + bytes_of(EncodedNest) + n * bytes_of(Address))
                for n in TENSORS
            ]
            origin = [
                f.load(slots + p.slot * WORD) + p.offset + worker * p.per_worker for p in places
            ]
            origin.append(program + nest.blocks)
            first_write = f.variable(STORE)
            origin = _advance(f, origin, program + nest.pieces, program + nest.kept, piece)
            with f.when(nest.is_scaled):
                first_write.value = f.read(Factors, f.read(Job, job).factors).first_write
            nest = nest._replace(first_write=f.maximum(first_write.value, nest.first_write))
            blocks.begin(at_nest)
            for is_one_block in f.either(nest.kept.equals(nest.loops_end)):
                if is_one_block:  # As every small step is. It needs no divisions.
                    blocks.push(origin, nest.first_write, is_first=1, is_last=1)
                else:
                    _push_iterations(f, program, nest, task, origin, blocks)
    blocks.run_waiting()
    f.leave()


def _push_iterations(
    f: Function, program: Word, nest: EncodedNest, task: Task, origin: Position, blocks: "_Blocks"
) -> None:
    iteration, last = (
        f.variable(task.iteration),
        f.minimum(task.iteration_end, nest.kept_iterations * nest.splits),
    )
    for _ in f.while_(lambda: iteration.value < last):
        split, kept = (
            iteration.value // nest.kept_iterations,
            iteration.value % nest.kept_iterations,
        )
        count = f.minimum(
            f.minimum(nest.chunk, last - iteration.value), nest.kept_iterations - kept
        )
        begin, end = (nest.summed_iterations * n // nest.splits for n in (split, split + 1))
        start = list(origin)
        start[RESULT] += split * nest.split_stride
        for summed in f.range(begin, end):
            partway = _advance(f, start, program + nest.summed, program + nest.loops_end, summed)
            for index in f.range(kept, kept + count):
                position = _advance(f, partway, program + nest.kept, program + nest.summed, index)
                blocks.push(
                    position, nest.first_write, summed.equals(begin), end.equals(summed + 1)
                )
        iteration.value += count


def _advance(
    f: Function, start: Position, loops: Word, loops_end: Word, iteration: Word
) -> Position:
    """Where some loops are after `iteration` iterations."""
    position = [f.variable(address) for address in start]
    rest = f.variable(iteration)
    for at_loop in f.range(loops, loops_end, bytes_of(Loop)):
        loop = f.read(Loop, at_loop)
        index = rest.value % loop.count
        rest.value //= loop.count
        for address, stride in zip(position, (loop.left, loop.right, loop.result)):
            address.value += index * stride
        position[_BLOCK].value += f.select(index.equals(loop.count - 1), loop.edge, 0)
    return [address.value for address in position]


class _Blocks:
    """Runs each block once the next is known, so that the next can be fetched meanwhile."""

    def __init__(self, f: Function, job: Word, worker: Word, private: Word) -> None:
        self._f, self._job, self._worker, self._private = f, job, worker, private
        self._program = f.read(Job, job).program
        self._pushed = f.variable(0)
        self._fetcher = f.local(FETCHER_BYTES)
        self._beginning = f.variable(0)  # A nest none of whose blocks has been pushed yet.
        # The block that waits.
        self._nest, self._write, self._reads_result, self._unpacks = map(f.variable, [0] * 4)
        self._position = [f.variable(0) for _ in range(_BLOCK + 1)]
        # What each buffer holds. With zero strides, blocks of two extents can share an address.
        self._held = [(f.variable(0), f.variable(0)) for _ in (LEFT, RIGHT)]

    def begin(self, nest: Word) -> None:
        self._beginning.value = nest

    def push(
        self, position: Position, first_write: Word, is_first: Word | int, is_last: Word | int
    ) -> None:
        """`is_first` and `is_last` count among the blocks that add to the same results."""
        f = self._f
        self._pushed.value += 1
        is_due = (self._pushed.value % _BLOCKS_BETWEEN_CHECKS).equals(0)
        with f.when(is_due), f.when(is_interrupted(f, self._job, self._worker)):
            f.leave()
        for one_waits in f.either(self._nest.value):
            if one_waits:
                self.run_waiting(position)
            else:  # With no work to hide behind, asking for the whole block at once is quickest.
                fetch_a_share(f, self._start_fetching(position, 1))
        with f.when(self._beginning.value):
            self._nest.value, self._beginning.value = self._beginning.value, 0
            for source, _ in self._held:
                source.value = 0
        for variable, address in zip(self._position, position):
            variable.value = address
        self._write.value, self._unpacks.value = f.select(is_first, first_write, ADD), is_last
        self._reads_result.value = (first_write >= ADD) & is_first

    def run_waiting(self, following: Position | None = None) -> None:
        f, program = self._f, self._program
        position = [variable.value for variable in self._position]
        nest, block = f.read(EncodedNest, self._nest.value), f.read(BlockCalls, position[_BLOCK])
        packs = block.pack_left, block.pack_right, block.unpack_result
        buffers = [
            self._private + at for at in (nest.packed_left, nest.packed_right, nest.packed_result)
        ]

        def kernel_of(call: Word) -> Word:
            return f.load(f.read(Header, program).kernels + f.load(call) * WORD)

        def pack(tensor: int, offset: Word) -> None:
            call = program + offset
            f.call(kernel_of(call), program, call, position[tensor], buffers[tensor])

        for tensor, (source, method) in enumerate(self._held):
            is_new = position[tensor].differs(source.value) | packs[tensor].differs(method.value)
            with f.when(packs[tensor].differs(0) & is_new):
                pack(tensor, packs[tensor])
                source.value, method.value = position[tensor], packs[tensor]
        with f.when(block.pack_result.differs(0) & self._reads_result.value):
            pack(RESULT, block.pack_result)
        factors = f.select(nest.is_scaled, f.read(Job, self._job).factors, 0)
        fetcher = self._start_fetching(following, block.tiles) if following else 0
        tensors = [f.select(*choice) for choice in zip(packs, buffers, position)]
        for call in f.rows(program + block.calls, program + block.calls_end, bytes_of(TileCall)):
            f.call(kernel_of(call), program, call, *tensors, self._write.value, fetcher, factors)
        with f.when(packs[RESULT].differs(0) & self._unpacks.value):
            pack(RESULT, block.unpack_result)

    def _start_fetching(self, following: Position, tiles: Word | int) -> Word:
        f, block = self._f, self._f.read(BlockCalls, following[_BLOCK])
        footprints = block.left_footprint, block.right_footprint, block.result_footprint
        is_new = [then.differs(now.value) for now, then in zip(self._position, following)]
        is_new[RIGHT] &= following[RIGHT].differs(following[LEFT])  # One array passed twice.
        wanted = [
            (f.select(new, at, 0), then) for new, at, then in zip(is_new, footprints, following)
        ]
        return start_fetching(f, self._fetcher, self._program, wanted, tiles)
