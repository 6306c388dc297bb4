"""The CPU's kernel that checks a sparse operand's indices."""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value, Word, assemble, new_module, raw
from einfold.executor.cpu.records import HEADER_BYTES, Job, Task, bytes_of
from einfold.executor.sparse.records import Check
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE, ISAS


def build(isa: str, index_bytes: str) -> bytes:
    """An object file with `run_task(job, task, worker)`. The job's slots hold a flag, which a task
    sets if it finds a fault, and then the address of each axis's indices."""
    module, width = new_module(), int(index_bytes)
    f = Function(module, "run_task", 3)
    task, flag = f.read(Task, f.arguments[1]), f.arguments[0] + bytes_of(Job)
    at_check = f.read(Job, f.arguments[0]).program + HEADER_BYTES
    check, number = f.read(Check, at_check), ir.IntType(8 * width)

    def any_exceeds(count: Word, held: Word, bound: Word | None) -> None:
        """Look at this task's share of the numbers. With no bound, the next is its bound."""
        first, end = (count * unit // check.units for unit in (task.iteration, task.iteration_end))
        for lanes in (CACHE_LINE // width, 1):
            kind, stop = ir.VectorType(number, lanes), first + ((end - first) & -lanes)
            found = f.variable(ir.Constant(ir.VectorType(ir.IntType(1), lanes), None))
            limit = None if bound is None else _in_every_lane(f, bound, kind)
            for at in f.range(held + first * width, held + stop * width, lanes * width):
                if limit is None:
                    wrong = f.ir.icmp_signed(">", f.load_as(kind, at), f.load_as(kind, at + width))
                else:  # As unsigned numbers, negative ones are too large as well.
                    wrong = f.ir.icmp_unsigned(">=", f.load_as(kind, at), limit)
                found.value = f.ir.or_(found.value, wrong)
            with f.when(f.word(f.ir.bitcast(found.value, ir.IntType(lanes)))):
                f.store(flag, 1)
            first = stop

    load = f.load if width == WORD else f.load_int
    for axis in f.range(0, check.axes):
        held, length = (
            f.load(flag + (axis + 1) * WORD),
            f.load(at_check + bytes_of(Check) + axis * WORD),
        )
        for is_compressed in f.either(axis.equals(check.compressed)):
            any_exceeds(
                length if is_compressed else check.entries, held, None if is_compressed else length
            )
            if is_compressed:
                with f.when(load(held) | load(held + length * width) ^ check.entries):
                    f.store(flag, 1)
    f.leave()
    return assemble(module, ISAS[isa].llvm_cpu, ISAS[isa].llvm_features)


def _in_every_lane(f: Function, word: Word, kind: ir.VectorType) -> Value:
    vector = ir.Constant(kind, None)
    for lane in range(kind.count):
        vector = f.ir.insert_element(vector, f.ir.trunc(word.value, kind.element), raw(lane))
    return vector
