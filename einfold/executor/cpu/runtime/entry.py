"""The functions that Python calls, written as CPython built-ins.

Checking operands, allocating the result and running a small plan take a fifth of a microsecond
here. The same checks in Python would cost more than `numpy.einsum` does in all. Each function takes
a closure, which is a tuple, and its arguments. A fast path returns None for a call it declines.
"""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.internals import IS_WRITEABLE
from einfold.executor.cpu.records import (
    PLAN_SLOT_BITS,
    STORE,
    Factors,
    ResultRecord,
    Span,
    bytes_of,
)
from einfold.executor.cpu.runtime import objects
from einfold.executor.cpu.runtime.factors import emit_read_factors
from einfold.executor.cpu.runtime.objects import (
    bytes_data,
    known_object,
    leave_with_none,
    owned,
    read_array,
    tuple_item,
)
from einfold.executor.cpu.runtime.signature import emit_signatures, hash_dtypes
from einfold.native.words import WORD
from einfold.planner.cpu.machine import BYTES_WORTH_RECYCLING

_EQUAL = 2  # `Py_EQ`
_SEEN = 2048  # How many recent calls are remembered, by their hashes.


def emit_entries(module: ir.Module) -> None:
    emit_signatures(module)
    emit_read_factors(module)
    _emit_run_plan(module)
    _emit_run(module)
    _emit_run_if_same(module)
    _emit_run_any(module)

    f = Function(module, "release_memory", 3)
    f.call("free_workspace")
    f.call("free_spares")
    leave_with_none(f)


def _items(f: Function, closure: Word, count: int) -> list[Word]:
    return [tuple_item(f, closure, position) for position in range(count)]


def _arguments(f: Function, count: int) -> list[Word]:
    return [f.load(f.arguments[1] + position * WORD) for position in range(count)]


def _factors(f: Function, position: int) -> Word:
    """The optional argument `(alpha, beta)`, or 0."""
    factors = f.variable(0)
    with f.when(f.arguments[2] > position):
        given = f.load(f.arguments[1] + position * WORD)
        factors.value = f.select(objects.is_none(f, given), 0, given)
    found: Word = factors.value
    return found


def _emit_run(module: ir.Module) -> None:
    """`run(operands, result, factors)` with the closure `(program,)`. Nothing is checked. The
    factors are a record as `bytes`."""
    f = Function(module, "run", 3)
    (program,), (arrays, result, factors) = _items(f, f.arguments[0], 1), _arguments(f, 3)
    with f.when(f.call("execute", bytes_data(program), arrays, 0, result, bytes_data(factors))):
        f.leave(0)
    leave_with_none(f)


def _emit_run_if_same(module: ir.Module) -> None:
    """`run_if_same(operands, out, factors=None)`, the fast path of one plan."""
    f = Function(module, "run_if_same", 3)
    allocator, signature, plan, dtype, constants = _items(f, f.arguments[0], 5)
    (arrays, out), factors = _arguments(f, 2), _factors(f, 2)
    _decline_if(f, f.call("has_signature", arrays, out, factors.differs(0), signature).equals(0))
    f.leave(f.call("run_plan", plan, arrays, constants, out, factors, dtype, allocator))


def _emit_run_any(module: ir.Module) -> None:
    """`run_any(pattern, operands, out, factors=None)`, the fast path of a template, for any shapes.

    `entries` is a list of None or `(pattern, signature, plan, dtype)`. A call's entry is in the
    slot of its hash, or the one beside. If not, `add(slot, pattern, signature, key)` makes it. The
    key is a hash of the dtypes and of the pattern's first word, which says how they promote.

    Many shapes never come again, so the first call on each keeps nothing if it can do without
    Python: if the log is off, and `planners[key]` is `(compiled planner, target, dtype)`.
    """
    f = Function(module, "run_any", 3)
    allocator, entries, add, planners, is_logged = _items(f, f.arguments[0], 5)
    (pattern, arrays, out), factors = _arguments(f, 3), _factors(f, 3)
    call = arrays, out, factors.differs(0)
    hashed = f.call("hash_signature", *call, f.call("PyObject_Hash", pattern))
    _decline_if(f, hashed.equals(0))
    slot = hashed >> 64 - PLAN_SLOT_BITS

    def run(entry: Word) -> None:
        *_, plan, dtype = _items(f, entry, 4)
        result = f.call("run_plan", plan, arrays, 0, out, factors, dtype, allocator)
        f.call("Py_DecRef", entry)
        f.leave(result)

    for neighbour in f.range(0, 2):
        entry = f.call("PySequence_GetItem", entries, slot ^ neighbour)
        with f.when(objects.is_none(f, entry).equals(0)):
            own_pattern, signature = _items(f, entry, 2)
            with f.when(f.call("has_signature", *call, signature)):
                is_same = f.call_int("PyObject_RichCompareBool", pattern, own_pattern, _EQUAL)
                with f.when(is_same.equals(1)):
                    run(entry)
        f.call("Py_DecRef", entry)

    key = f.call("PyLong_FromLongLong", hash_dtypes(f, arrays, out, f.load(bytes_data(pattern))))
    signature, result = f.call("new_signature", *call), f.variable(0)
    is_open = f.variable(key.differs(0) & signature.differs(0))  # No result, and no exception.
    last_seen = f.shared("seen", _SEEN * WORD) + slot % _SEEN * WORD
    with f.when(is_open.value & f.atomic("xchg", last_seen, hashed).differs(hashed)):
        found = f.call("PyObject_GetItem", planners, key)
        is_open.value = found
        with f.when(found), f.when(objects.is_none(f, found).equals(0)):
            (planner, target, dtype), logs = _items(f, found, 3), _call(f, is_logged)
            is_open.value = logs
            with f.when(logs.equals(known_object(f, "false"))):
                plan = _call(f, planner, pattern, signature, target)  # It never raises.
                with f.when(objects.has_type(f, plan, "bytes")), f.when(objects.length(f, plan)):
                    is_open.value = 0
                    result.value = f.call(
                        "run_plan", plan, arrays, 0, out, factors, dtype, allocator
                    )
                f.call("Py_DecRef", plan)
            f.call("Py_DecRef", logs)
        f.call("Py_DecRef", found)
    added = f.variable(0)
    with f.when(is_open.value), f.when(at := f.call("PyLong_FromLongLong", slot)):
        added.value = _call(f, add, at, pattern, signature, key)
        f.call("Py_DecRef", at)
    for made in (key, signature):
        f.call("Py_DecRef", made)
    with f.when(added.value):
        run(added.value)
    f.leave(result.value)


def _call(f: Function, function: Word, *arguments: Word) -> Word:
    vector = f.local((len(arguments) + 1) * WORD)
    f.write(vector, arguments)
    return f.call("PyObject_Vectorcall", function, vector, len(arguments), 0)


def _emit_run_plan(module: ir.Module) -> None:
    """`run_plan(plan, operands, constants, out, factors, dtype, allocator)`. An empty plan
    declines."""
    f = Function(module, "run_plan", 7)
    plan, arrays, constants, out, given_factors, dtype, allocator = f.arguments
    _decline_if(f, objects.length(f, plan).equals(0))
    end, count = bytes_data(plan) + objects.length(f, plan), objects.length(f, arrays)
    at_record = end - f.load(end - WORD)
    rank, is_view, factor_parts = f.read(ResultRecord, at_record)
    factors = f.local(bytes_of(Factors))
    with f.when(given_factors):
        _decline_if(f, f.call("read_factors", given_factors, factor_parts, factors).equals(0))
        _decline_if(
            f, objects.is_none(f, out) & f.read(Factors, factors).first_write.differs(STORE)
        )
    shape = at_record + bytes_of(ResultRecord)
    strides, spans = shape + rank * WORD, shape + rank * 2 * WORD

    def span(array: Word, position: Word) -> Span:
        start, stop = f.read(Span, spans + position * bytes_of(Span))
        return Span(read_array(f, array).data + start, read_array(f, array).data + stop)

    def fill(result: Word) -> None:
        with f.when(f.call("execute", bytes_data(plan), arrays, constants, result, factors)):
            f.call("Py_DecRef", result)
            _fail(f)

    with f.when(objects.is_none(f, out).equals(0)):
        written = span(out, count)
        for position in f.range(0, count):
            read = span(tuple_item(f, arrays, position), position)
            _decline_if(f, (read.start < written.end) & (written.start < read.end))
        fill(owned(f, out))
        f.leave(out)
    with f.when(is_view):
        base = tuple_item(f, arrays, 0)
        data, *_, own_dtype, flags = read_array(f, base)  # Its dtype may carry metadata.
        view = objects.new_array(
            f, owned(f, own_dtype), rank, shape, strides, data, flags & IS_WRITEABLE
        )
        with f.when(view):
            f.call("einfold_set_base", view, owned(f, base))
        f.leave(f.call("einfold_array_or_scalar", view))

    usual = f.variable(0)
    with f.when(f.read(Span, spans + count * bytes_of(Span)).end >= BYTES_WORTH_RECYCLING):
        usual.value = f.call("einfold_set_allocator", allocator)
    result = objects.new_array(f, owned(f, dtype), rank, shape, strides)
    with f.when(result.equals(0)):
        f.call("PyErr_Clear")  # The general route fails in the same way, with a better message.
    with f.when(usual.value):
        f.call("Py_DecRef", f.call("einfold_set_allocator", usual.value))
        f.call("Py_DecRef", usual.value)
    _decline_if(f, result.equals(0))
    fill(result)
    f.leave(f.call("einfold_array_or_scalar", result))


def _decline_if(f: Function, condition: Word) -> None:
    with f.when(condition):
        leave_with_none(f)


def _fail(f: Function) -> None:
    """Pass on the exception, or decline if it is only for lack of memory."""
    with f.when(f.call_int("PyErr_ExceptionMatches", known_object(f, "memory_error"))):
        f.call("PyErr_Clear")
        leave_with_none(f)
    f.leave(0)
