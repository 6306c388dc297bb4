"""The functions that Python calls, written as CPython built-ins.

Checking operands, allocating the result and running a small plan take a fifth of a microsecond
here. The same checks in Python would cost more than `numpy.einsum` does in all. Each function takes
a closure, which is a tuple that starts with an array of words, and a tuple of arrays.
"""

from llvmlite import ir

from einfold.executor.cpu.kernels import objects
from einfold.executor.cpu.kernels.emit import Function, Word
from einfold.executor.cpu.kernels.job import Job
from einfold.executor.cpu.kernels.objects import known_object, read_array, tuple_item
from einfold.executor.cpu.records import (
    EXTRA_SLOTS,
    PROGRAM_SLOT,
    RESULT_SLOT,
    WORD,
    WORKSPACE_SLOT,
    Form,
    Program,
    Signature,
    size_of,
)
from einfold.planner.cpu.machine import CACHE_LINE

# Fresh memory costs a page fault per page, so one workspace is kept between calls, up to this size.
_MOST_KEPT_BYTES = 2**30
_UINT8 = 2


def emit_entries(module: ir.Module) -> None:
    _emit_execute(module)
    _emit_run(module)
    _FastPath(module, "fast_path").allocate_and_run()
    _FastPath(module, "fast_path_into").run_into_last()


def _emit_run(module: ir.Module) -> None:
    """The words are a program, and the arrays its operands and its result. Nothing is checked."""
    f = Function(module, "run", 3)
    closure, arrays, result = f.arguments[0], f.load(f.arguments[1]), f.load(f.arguments[1] + WORD)
    count = objects.tuple_length(f, arrays)
    program = read_array(f, tuple_item(f, closure, 0)).data
    with f.when(f.call("execute", program, arrays, count, 0, result)):
        f.leave(0)
    objects.leave_with(f, known_object(f, "none"))


class _FastPath:
    """The words are a `Signature`. It returns None for whatever the general path should handle."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self._f = f = Function(module, name, 3)
        closure, arguments, _ = f.arguments
        self._arrays, self._out = f.load(arguments), f.load(arguments + WORD)
        self._words = read_array(f, tuple_item(f, closure, 0)).data
        self._signature = f.read(Signature, self._words)

    def allocate_and_run(self) -> None:
        f, signature = self._f, self._signature
        decline_if(f, self._out.differs(known_object(f, "none")))
        self._require_forms(signature.variables)
        form = self._form(signature.variables)
        shape = self._words + form.axes
        strides = shape + form.rank * WORD
        result = new_result(f, signature.allocator, form.dtype, form.rank, shape, strides)
        self._run(result)
        f.leave(f.call("einfold_array_or_scalar", result))

    def run_into_last(self) -> None:
        f, count = self._f, self._signature.variables
        self._require_forms(count + 1)
        out = self._out
        decline_if(f, (read_array(f, out).flags & objects.IS_WRITEABLE).equals(0))
        out_start, out_end = self._span(count)
        for position in f.range(0, count):
            start, end = self._span(position)
            decline_if(f, (start < out_end) & (out_start < end))
        f.call("Py_IncRef", out)
        self._run(out)
        f.leave(out)

    def _run(self, result: Word) -> None:
        f, signature = self._f, self._signature
        operands = self._arrays, signature.variables, self._words + signature.constants
        leave_if_failed(f, f.call("execute", signature.program, *operands, result), result)

    def _require_forms(self, count: Word) -> None:
        f = self._f
        decline_if(f, objects.tuple_length(f, self._arrays).differs(self._signature.variables))
        for position in f.range(0, count):
            given, form = self._array(position), self._form(position)
            decline_unless_array(f, given, form.rank)
            array = read_array(f, given)
            decline_if(f, objects.is_same_dtype(f, array.dtype, form.dtype).equals(0))
            shape = self._words + form.axes
            strides = shape + form.rank * WORD
            for axis in f.range(0, form.rank * WORD, WORD):
                decline_if(f, f.load(array.shape + axis).differs(f.load(shape + axis)))
                decline_if(f, f.load(array.strides + axis).differs(f.load(strides + axis)))

    def _span(self, position: Word) -> tuple[Word, Word]:
        data, form = (
            read_array(self._f, self._array(position)).data,
            self._form(position),
        )
        return data + form.start, data + form.end

    def _array(self, position: Word) -> Word:
        f, array = self._f, self._f.variable(self._out)
        with f.when(position < self._signature.variables):
            array.value = tuple_item(f, self._arrays, position)
        found: Word = array.value
        return found

    def _form(self, position: Word) -> Form:
        return self._f.read(Form, self._words + self._signature.forms + position * size_of(Form))


def decline_if(f: Function, condition: Word) -> None:
    with f.when(condition):
        objects.leave_with(f, known_object(f, "none"))


def decline_unless_array(f: Function, given: Word, rank: Word) -> None:
    decline_if(f, objects.type_of(f, given).differs(known_object(f, "ndarray_type")))
    array = read_array(f, given)
    decline_if(f, array.rank.differs(rank) | (array.flags & objects.IS_ALIGNED).equals(0))


def new_result(
    f: Function, allocator: Word, dtype: Word, rank: Word, shape: Word, strides: Word
) -> Word:
    """An array from `allocator`, or from the usual one for 0. It declines if there is no memory."""
    usual = f.variable(0)
    with f.when(allocator):
        usual.value = f.call("einfold_set_allocator", allocator)
    f.call("Py_IncRef", dtype)
    result = objects.new_array(f, dtype, rank, shape, strides)
    with f.when(result.equals(0)):
        f.call("PyErr_Clear")  # The general path fails in the same way, with a better message.
    with f.when(usual.value):
        f.call("Py_DecRef", f.call("einfold_set_allocator", usual.value))
        f.call("Py_DecRef", usual.value)
    decline_if(f, result.equals(0))
    return result


def leave_if_failed(f: Function, failed: Word, result: Word) -> None:
    """Drop the result of an `execute` that failed, and decline if it only lacked memory."""
    with f.when(failed):
        f.call("Py_DecRef", result)
        with f.when(f.call_int("PyErr_ExceptionMatches", known_object(f, "memory_error"))):
            f.call("PyErr_Clear")
            objects.leave_with(f, known_object(f, "none"))
        f.leave(0)


def _emit_execute(module: ir.Module) -> None:
    """`execute(program, arrays, count, constants, result)` returns 1 if an exception is set."""
    f = Function(module, "execute", 5)
    program, arrays, count, constants, result = f.arguments
    head = f.read(Program, program)
    job_bytes = (head.operands + EXTRA_SLOTS + head.task_count) * WORD + size_of(Job)
    memory = _take_workspace(f, job_bytes + head.workspace_bytes + 2 * CACHE_LINE)

    job = read_array(f, memory).data
    slots = job + size_of(Job)
    extra = slots + head.operands * WORD
    f.store(f.fields(Job, job).program, program)
    f.store(f.fields(Job, job).taken, extra + EXTRA_SLOTS * WORD)
    for position in f.range(0, count):
        f.store(slots + position * WORD, read_array(f, tuple_item(f, arrays, position)).data)
    for position in f.range(count, head.operands):
        f.store(slots + position * WORD, f.load(constants + (position - count) * WORD))
    f.store(extra + RESULT_SLOT * WORD, read_array(f, result).data)
    f.store(extra + WORKSPACE_SLOT * WORD, (job + job_bytes + CACHE_LINE) & -CACHE_LINE)
    f.store(extra + PROGRAM_SLOT * WORD, program)
    interrupted = f.call("run_job", job)

    for keeps in f.either(_length(f, memory) <= _MOST_KEPT_BYTES):
        dropped = f.atomic("xchg", f.shared("kept_workspace"), memory) if keeps else memory
        f.call("Py_DecRef", dropped)
    f.leave(interrupted)


def _take_workspace(f: Function, needed: Word) -> Word:
    """An array of at least `needed` bytes that no other call has."""
    memory = f.variable(f.atomic("xchg", f.shared("kept_workspace"), 0))
    with f.when(memory.value), f.when(_length(f, memory.value) < needed):
        f.call("Py_DecRef", memory.value)
        memory.value = 0
    with f.when(memory.value.equals(0)):
        shape = f.local(WORD)
        f.store(shape, needed)
        memory.value = objects.new_array(
            f, f.call("einfold_dtype_from_number", _UINT8), 1, shape, 0
        )
        with f.when(memory.value.equals(0)):
            f.leave(1)
    taken: Word = memory.value
    return taken


def _length(f: Function, array: Word) -> Word:
    return f.load(read_array(f, array).shape)
