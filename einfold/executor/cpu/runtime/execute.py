"""Running a program on arrays, with the workspace that is kept between calls."""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.internals import UINT8
from einfold.executor.cpu.records import (
    EXTRA_SLOTS,
    PROGRAM_SLOT,
    RESULT_SLOT,
    WORKSPACE_SLOT,
    Header,
    Job,
    bytes_of,
    job_bytes,
)
from einfold.executor.cpu.runtime import objects
from einfold.executor.cpu.runtime.objects import read_array, tuple_item
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE

# Fresh memory costs a page fault per page, so one workspace is kept between calls, up to this size.
_MOST_KEPT_BYTES = 2**30


def emit_execute(module: ir.Module) -> None:
    """`execute(program, arrays, constants, result, factors)`, which returns 1 if an exception is
    set, and `free_workspace()`. The operands are in two tuples, of which the second may be 0."""
    f = Function(module, "execute", 5)
    program, arrays, constants, result, factors = f.arguments
    head, count = f.read(Header, program), objects.length(f, arrays)
    memory = take_workspace(f, job_bytes(head) + head.workspace_bytes + 2 * CACHE_LINE, failure=1)
    job = read_array(f, memory).data
    slots = job + bytes_of(Job)
    for position in f.range(0, count):
        f.store(slots + position * WORD, read_array(f, tuple_item(f, arrays, position)).data)
    for position in f.range(count, head.operands):
        constant = tuple_item(f, constants, position - count)
        f.store(slots + position * WORD, read_array(f, constant).data)
    f.store(slots + (head.operands + RESULT_SLOT) * WORD, read_array(f, result).data)
    start_job(f, job, program, factors)
    interrupted = f.call("run_job", job)
    keep_workspace(f, memory)
    f.leave(interrupted)

    f = Function(module, "free_workspace", 0)
    f.leave(f.call("Py_DecRef", _exchange_kept(f, 0)))


def start_job(f: Function, job: Word, program: Word, factors: Word) -> None:
    """Fill in all but the slots of the operands and the result. The workspace follows the job."""
    head, fields = f.read(Header, program), f.fields(Job, job)
    extra = job + bytes_of(Job) + head.operands * WORD
    f.store(fields.program, program)
    f.store(fields.run_task, f.address_of("run_task"))
    f.store(fields.factors, factors)
    f.store(fields.taken, extra + EXTRA_SLOTS * WORD)
    f.store(extra + WORKSPACE_SLOT * WORD, (job + job_bytes(head) + CACHE_LINE) & -CACHE_LINE)
    f.store(extra + PROGRAM_SLOT * WORD, program)


def keep_workspace(f: Function, memory: Word) -> None:
    for keeps in f.either(_length(f, memory) <= _MOST_KEPT_BYTES):
        f.call("Py_DecRef", _exchange_kept(f, memory) if keeps else memory)


def take_workspace(f: Function, needed: Word, failure: int) -> Word:
    """An array of at least `needed` bytes that no other call has. If there is no memory for it,
    the function returns `failure`."""
    memory = f.variable(_exchange_kept(f, 0))
    with f.when(memory.value), f.when(_length(f, memory.value) < needed):
        f.call("Py_DecRef", memory.value)
        memory.value = 0
    with f.when(memory.value.equals(0)):
        shape = f.local(WORD)
        f.store(shape, needed)
        memory.value = objects.new_array(f, f.call("einfold_dtype_from_number", UINT8), 1, shape, 0)
        with f.when(memory.value.equals(0)):
            f.leave(failure)
    taken: Word = memory.value
    return taken


def _exchange_kept(f: Function, memory: Word | int) -> Word:
    return f.atomic("xchg", f.shared("kept_workspace"), memory)


def _length(f: Function, array: Word) -> Word:
    return f.load(read_array(f, array).shape)
