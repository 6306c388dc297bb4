"""The two functions that Python calls, written as CPython built-ins.

Checking operands, allocating the result and running a small plan take a fifth of a microsecond
here. The same checks in Python would cost more than `numpy.einsum` does in all. They rely only on
the object layouts that every compiled NumPy extension relies on.
"""

from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.kernels.emit import I64, Function, Word
from einfold.executor.cpu.kernels.job import Job
from einfold.executor.cpu.records import (
    EXTRA_SLOTS,
    PROGRAM_SLOT,
    RESULT_SLOT,
    WORD,
    WORKSPACE_SLOT,
    Field,
    Form,
    Program,
    Signature,
    size_of,
)
from einfold.planner.cpu.machine import CACHE_LINE

# Fresh memory costs a page fault per page, so one workspace is kept between calls, up to this size.
_MOST_KEPT_BYTES = 2**30
_HEAD = object.__basicsize__  # The type is its last word.
_IS_ALIGNED = 0x100
_UINT8 = 2


class _Array(NamedTuple):
    """NumPy's `PyArrayObject`, after the head."""

    data: Field
    rank: Field
    shape: Field
    strides: Field
    base: Field
    dtype: Field
    flags: Field


def emit_entries(module: ir.Module) -> None:
    """`run((words,), (*operands, result))` and `shortcut((words, ...), operands)`."""
    for name in ("ndarray_type", "none", "memory_error"):  # The loader supplies their addresses.
        ir.GlobalVariable(module, I64, f"einfold_{name}")
    _emit_execute(module)

    f = Function(module, "run", 2)
    closure, arrays = f.arguments
    count = f.load(arrays + _HEAD) - 1
    program = _array(f, _item(f, closure, 0)).data
    with f.when(f.call("execute", program, arrays, count, 0, _item(f, arrays, count))):
        f.leave(0)
    _leave_with_none(f)

    f = Function(module, "shortcut", 2)
    closure, arrays = f.arguments
    words = _array(f, _item(f, closure, 0)).data
    signature = f.read(Signature, words)
    with f.when(f.load(arrays + _HEAD).differs(signature.variables)):
        _leave_with_none(f)
    for position in f.range(0, signature.variables):
        form = f.read(Form, words + signature.forms + position * size_of(Form))
        _require_form(f, _item(f, arrays, position), form, words)
    form = f.read(Form, words + signature.forms + signature.variables * size_of(Form))
    f.call("Py_IncRef", form.dtype)
    shape = words + form.axes
    usual = f.variable(0)
    with f.when(signature.allocator):
        usual.value = f.call("einfold_set_allocator", signature.allocator)
    result = _new_array(f, form.dtype, form.rank, shape, shape + form.rank * WORD)
    with f.when(result.equals(0)):
        f.call("PyErr_Clear")  # The general path fails in the same way, with a better message.
    with f.when(usual.value):
        f.call("Py_DecRef", f.call("einfold_set_allocator", usual.value))
        f.call("Py_DecRef", usual.value)
    with f.when(result.equals(0)):
        _leave_with_none(f)
    constants = words + signature.constants
    with f.when(
        f.call("execute", signature.program, arrays, signature.variables, constants, result)
    ):
        f.call("Py_DecRef", result)
        with f.when(f.call_int("PyErr_ExceptionMatches", f.address_of("einfold_memory_error"))):
            f.call("PyErr_Clear")
            _leave_with_none(f)
        f.leave(0)
    f.leave(f.call("einfold_array_or_scalar", result))


def _require_form(f: Function, operand: Word, form: Form, words: Word) -> None:
    with f.when(f.load(operand + _HEAD - WORD).differs(f.address_of("einfold_ndarray_type"))):
        _leave_with_none(f)
    array, fields = _array(f, operand), f.fields(_Array, operand + _HEAD)
    with f.when(
        f.load_int(fields.rank).differs(form.rank)
        | (f.load_int(fields.flags) & _IS_ALIGNED).equals(0)
    ):
        _leave_with_none(f)
    with f.when(array.dtype.differs(form.dtype)):
        same = f.call("einfold_equivalent_dtypes", array.dtype, form.dtype) & 0xFF
        with f.when(same.equals(0)):
            _leave_with_none(f)
    for axis in f.range(0, form.rank * WORD, WORD):
        length = f.load(words + form.axes + axis)
        stride = f.load(words + form.axes + form.rank * WORD + axis)
        with f.when(
            f.load(array.shape + axis).differs(length)
            | f.load(array.strides + axis).differs(stride)
        ):
            _leave_with_none(f)


def _emit_execute(module: ir.Module) -> None:
    """`execute(program, arrays, count, constants, result)` returns 1 if an exception is set."""
    f = Function(module, "execute", 5)
    program, arrays, count, constants, result = f.arguments
    head = f.read(Program, program)
    job_bytes = (head.operands + EXTRA_SLOTS + head.task_count) * WORD + size_of(Job)
    needed = job_bytes + head.workspace_bytes + 2 * CACHE_LINE
    memory = _take_workspace(f, needed)

    job = _array(f, memory).data
    slots = job + size_of(Job)
    f.store(f.fields(Job, job).program, program)
    for position in f.range(0, count):
        f.store(slots + position * WORD, _array(f, _item(f, arrays, position)).data)
    for position in f.range(count, head.operands):
        f.store(slots + position * WORD, f.load(constants + (position - count) * WORD))
    extra = slots + head.operands * WORD
    f.store(f.fields(Job, job).taken, extra + EXTRA_SLOTS * WORD)
    f.store(extra + RESULT_SLOT * WORD, _array(f, result).data)
    f.store(extra + WORKSPACE_SLOT * WORD, (job + job_bytes + CACHE_LINE) & -CACHE_LINE)
    f.store(extra + PROGRAM_SLOT * WORD, program)
    interrupted = f.call("run_job", job)

    for keeps in f.either(_length(f, memory) <= _MOST_KEPT_BYTES):
        f.call(
            "Py_DecRef",
            f.atomic("xchg", f.shared("kept_workspace"), memory) if keeps else memory,
        )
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
        memory.value = _new_array(f, f.call("einfold_dtype_from_number", _UINT8), 1, shape, 0)
        with f.when(memory.value.equals(0)):
            f.leave(1)
    taken: Word = memory.value
    return taken


def _new_array(
    f: Function, dtype: Word, rank: Word | int, shape: Word, strides: Word | int
) -> Word:
    array_type = f.address_of("einfold_ndarray_type")
    return f.call("einfold_new_array", array_type, dtype, rank, shape, strides, 0, 0, 0)


def _array(f: Function, array: Word) -> _Array:
    return f.read(_Array, array + _HEAD)


def _length(f: Function, array: Word) -> Word:
    return f.load(_array(f, array).shape)


def _item(f: Function, items: Word, position: Word | int) -> Word:
    return f.load(items + tuple.__basicsize__ + position * WORD)


def _leave_with_none(f: Function) -> None:
    f.call("Py_IncRef", f.address_of("einfold_none"))
    f.leave(f.address_of("einfold_none"))
