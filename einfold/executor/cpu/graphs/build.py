"""The elementwise loops that NumPy lacks as ufuncs, or in whose place einfold has its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import Function, Value, assemble, new_module
from einfold.executor.cpu.graphs.functions import Functions
from einfold.executor.cpu.graphs.quantized import QuantizedLoop
from einfold.executor.cpu.graphs.rows import Rows, repeated, vector_of
from einfold.native.words import WORD
from einfold.planner.cpu.machine import ISAS
from einfold.planner.dtypes import DType
from einfold.planner.graphs.operations import UNPACKING

_VECTORS_AT_ONCE = 2  # Their chains of multiplications overlap, and still fit the registers.
_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}


def build(isa: str, function: str, *names: str) -> bytes:
    """The function `loop`, for the operands' dtypes and then the result's."""
    machine, dtypes, module = ISAS[isa], list(map(np.dtype, names)), new_module()
    f = Function(module, "loop", 5)
    rows = Rows(f, len(dtypes))
    if function in (*UNPACKING, *UNPACKING.values()):
        QuantizedLoop(f, rows, int(function[-1]), dtypes[-1], machine.vector_bytes).emit()
    else:
        widest = max(dtype.itemsize for dtype in dtypes)
        _emit(f, rows, function, dtypes, _VECTORS_AT_ONCE * machine.vector_bytes // widest)
    return assemble(module, machine.llvm_cpu, machine.llvm_features)


def _emit(f: Function, rows: Rows, function: str, dtypes: Sequence[DType], lanes: int) -> None:
    """Vectors serve if the result is dense and each operand is dense or one number in each row."""
    length, strides, done = rows.length, rows.strides, f.variable(0)
    narrow = lanes // 4  # For short rows, and for the ends of long ones.

    def cover(lanes: int, places: Sequence[Any]) -> None:
        *sources, target = places
        for _ in f.while_(lambda: done.value + lanes <= length):
            values = [f.load_as(vector_of(d, lanes), x.value) for d, x in zip(dtypes, sources)]
            f.store(target.value, _apply(f, function, dtypes, lanes, values))
            for place, stride in zip(places, strides):
                place.value += stride * lanes
            done.value += lanes

    is_dense = strides[-1].equals(dtypes[-1].itemsize) & (length >= narrow)
    for dtype, stride in zip(dtypes[:-1], strides):
        is_dense &= stride.equals(0) | stride.equals(dtype.itemsize)
    for starts in rows.starts():
        done.value = 0
        with f.when(is_dense):
            places = list(map(f.variable, starts))
            for dtype, start, stride, place in zip(dtypes[:-1], starts, strides, places):
                with f.when(stride.equals(0)):
                    place.value = f.local(lanes * dtype.itemsize + WORD)
                    f.store(place.value, repeated(f, dtype, lanes, start))
            cover(lanes, places)
            cover(narrow, places)
        cover(1, [f.variable(start + n * done.value) for start, n in zip(starts, strides)])
    f.leave()


def _apply(
    f: Function, function: str, dtypes: Sequence[DType], lanes: int, values: Sequence[Value]
) -> Value:
    if function == "copy":
        return values[0]
    if function == "where":
        return f.ir.select(_is_true(f, dtypes[0], values[0]), *values[1:])
    if function in _INSTRUCTIONS:
        return getattr(f.ir, _INSTRUCTIONS[function])(*values)
    if function == "negative":
        return (f.ir.fneg if dtypes[0].kind == "f" else f.ir.neg)(values[0])
    if function == "cast":
        return _cast(f, values[0], dtypes[0], dtypes[1], lanes)
    return getattr(Functions(f, dtypes[0], lanes), function)(*values)


def _is_true(f: Function, dtype: DType, x: Value) -> Value:
    compare = f.ir.fcmp_unordered if dtype.kind == "f" else f.ir.icmp_unsigned
    return compare("!=", x, ir.Constant(x.type, None))


def _cast(f: Function, x: Value, source: DType, target: DType, lanes: int) -> Value:
    """Never from a float to an integer."""
    builder, kind, grows = f.ir, vector_of(target, lanes), target.itemsize > source.itemsize
    if "b" in (source.kind, target.kind):
        x = _is_true(f, source, x)
        return builder.uitofp(x, kind) if target.kind == "f" else builder.zext(x, kind)
    if source.kind == "f":
        return (builder.fpext if grows else builder.fptrunc)(x, kind)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(x, kind)
    return ((builder.sext if source.kind == "i" else builder.zext) if grows else builder.trunc)(
        x, kind
    )
