"""The loops around the blocks. They are the same for every dtype."""

from llvmlite import ir

from einfold.executor.cpu.kernels.emit import Function, Word
from einfold.executor.cpu.records import (
    NEST_BYTES,
    WORD,
    WORKSPACE_SLOT,
    Block,
    Loop,
    Nest,
    Place,
    Program,
    Task,
    TileCall,
    size_of,
)

Position = list[Word]
"""The addresses of left, right and result, and of the `Block` to run there."""


def emit_run_task(module: ir.Module) -> None:
    """`run_task(program, task, slots, worker)`"""
    f = Function(module, "run_task", 4)
    program, at_task, slots, worker = f.arguments
    head, task = f.read(Program, program), f.read(Task, at_task)
    workspace = f.load(slots + (head.operands + WORKSPACE_SLOT) * WORD)
    private = workspace + head.private_offset + worker * head.private_bytes
    for piece in f.range(task.piece, task.piece_end):
        for at_nest in f.rows(program + task.nests, program + task.nests_end, NEST_BYTES):
            nest = f.read(Nest, at_nest)
            origin = []
            for tensor in range(3):
                place = f.read(Place, at_nest + size_of(Nest) + tensor * size_of(Place))
                origin.append(
                    f.load(slots + place.slot * WORD) + place.offset + worker * place.per_worker
                )
            origin.append(program + nest.blocks)
            origin = _advance(f, origin, program + nest.pieces, program + nest.kept, piece)
            last = f.minimum(task.turn_end, nest.kept_turns * nest.splits)
            with f.when(last.equals(1) & nest.summed_turns.equals(1)):
                # One block, as in every small step: skip the divisions.
                _Blocks(f, program, nest, private).run(origin, accumulate=0, unpack=last)
            with f.when(last.differs(1) | nest.summed_turns.differs(1)):
                _run_turns(f, program, nest, private, origin, task.turn, last)
    f.leave()


def _run_turns(
    f: Function, program: Word, nest: Nest, private: Word, origin: Position, first: Word, last: Word
) -> None:
    blocks = _Blocks(f, program, nest, private)
    turn = f.variable(first)
    for _ in f.while_(lambda: turn.value < last):
        split, kept = turn.value // nest.kept_turns, turn.value % nest.kept_turns
        count = f.minimum(f.minimum(nest.chunk, last - turn.value), nest.kept_turns - kept)
        begin, end = (nest.summed_turns * n // nest.splits for n in (split, split + 1))
        start = [*origin[:2], origin[2] + split * nest.split_stride, origin[3]]
        for summed in f.range(begin, end):
            partway = _advance(f, start, program + nest.summed, program + nest.loops_end, summed)
            for index in f.range(kept, kept + count):
                position = _advance(f, partway, program + nest.kept, program + nest.summed, index)
                blocks.run(position, accumulate=summed > begin, unpack=end.equals(summed + 1))
        turn.value += count


def _advance(f: Function, start: Position, loops: Word, loops_end: Word, turn: Word) -> Position:
    """Where some loops are after `turn` turns."""
    position = [f.variable(address) for address in start]
    rest = f.variable(turn)
    for at_loop in f.range(loops, loops_end, size_of(Loop)):
        loop = f.read(Loop, at_loop)
        index = rest.value % loop.count
        rest.value //= loop.count
        for address, stride in zip(position, (loop.left, loop.right, loop.result)):
            address.value += index * stride
        position[3].value += f.select(index.equals(loop.count - 1), loop.edge, 0)
    return [address.value for address in position]


class _Blocks:
    """Runs blocks, packing an input only when it is another than the last block's."""

    def __init__(self, f: Function, program: Word, nest: Nest, private: Word) -> None:
        self._f, self._program = f, program
        self._buffers = [
            private + at for at in (nest.packed_left, nest.packed_right, nest.packed_result)
        ]
        # With zero strides, blocks of different extents can start at one address.
        self._held = [(f.variable(0), f.variable(0)) for _ in range(2)]

    def run(self, position: Position, accumulate: Word | int, unpack: Word) -> None:
        f, program = self._f, self._program
        block = f.read(Block, position[3])
        packs = block.pack_left, block.pack_right, block.unpack_result
        for pack, tensor, buffer, (source, method) in zip(
            packs, position, self._buffers, self._held
        ):
            with f.when(
                pack.differs(0) & (tensor.differs(source.value) | pack.differs(method.value))
            ):
                self._pack(pack, tensor, buffer)
                source.value, method.value = tensor, pack
        tensors = [f.select(pack, *both) for pack, *both in zip(packs, self._buffers, position)]
        for call in f.rows(program + block.calls, program + block.calls_end, size_of(TileCall)):
            f.call(f.load(call), program, call, *tensors, accumulate)
        with f.when(block.unpack_result.differs(0) & unpack):
            self._pack(block.unpack_result, position[2], self._buffers[2])

    def _pack(self, pack: Word, tensor: Word, buffer: Word) -> None:
        call = self._program + pack
        self._f.call(self._f.load(call), self._program, call, tensor, buffer)
