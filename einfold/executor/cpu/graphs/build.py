"""The elementwise loops that NumPy lacks as ufuncs, or in whose place einfold has its own."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word, assemble, new_module
from einfold.executor.cpu.graphs.functions import Functions
from einfold.native.words import WORD
from einfold.planner.cpu.machine import ISAS
from einfold.planner.dtypes import DType

_VECTORS_AT_ONCE = 2  # Their chains of multiplications overlap, and still fit the registers.


def build(isa: str, function: str, *names: str) -> bytes:
    """`loop(context, addresses, length, strides, data)`, for the operands' dtypes and then the
    result's. Vectors serve if the result is dense and each operand is dense or one number."""
    machine, dtypes = ISAS[isa], list(map(np.dtype, names))
    lanes = _VECTORS_AT_ONCE * machine.vector_bytes // max(dtype.itemsize for dtype in dtypes)
    module = new_module()
    f = Function(module, "loop", 5)
    _, at_addresses, at_length, at_strides, _ = f.arguments
    starts = [f.load(at_addresses + n * WORD) for n in range(len(dtypes))]
    strides = [f.load(at_strides + n * WORD) for n in range(len(dtypes))]
    length, done = f.load(at_length), f.variable(0)

    def cover(lanes: int, starts: Sequence[Word], steps: Sequence[Word]) -> None:
        *sources, target = places = list(map(f.variable, starts))
        for _ in f.while_(lambda: done.value + lanes <= length):
            values = [f.load_as(_vector(d, lanes), x.value) for d, x in zip(dtypes, sources)]
            f.store(target.value, _apply(f, function, dtypes, lanes, values))
            for place, step in zip(places, steps):
                place.value += step * lanes
            done.value += lanes

    is_dense = strides[-1].equals(dtypes[-1].itemsize) & (length >= lanes)
    for dtype, stride in zip(dtypes[:-1], strides):
        is_dense &= stride.equals(dtype.itemsize) | stride.equals(0)
    with f.when(is_dense):
        sources = [
            f.select(stride, start, _repeated(f, dtype, lanes, start))
            for dtype, start, stride in zip(dtypes[:-1], starts, strides)
        ]
        cover(lanes, [*sources, starts[-1]], strides)
    cover(1, [start + stride * done.value for start, stride in zip(starts, strides)], strides)
    f.leave()
    return assemble(module, machine.llvm_cpu, machine.llvm_features)


def _vector(dtype: DType, lanes: int) -> ir.VectorType:
    floats = {"f": ir.FloatType(), "d": ir.DoubleType()}
    return ir.VectorType(floats.get(dtype.char) or ir.IntType(8 * dtype.itemsize), lanes)


def _repeated(f: Function, dtype: DType, lanes: int, address: Word) -> Word:
    """The address of a vector that is filled with one element."""
    one, memory = f.load_as(_vector(dtype, 1), address), f.local(lanes * dtype.itemsize + WORD)
    f.store(memory, f.ir.shuffle_vector(one, one, ir.Constant(ir.VectorType(I32, lanes), None)))
    return memory


def _apply(
    f: Function, function: str, dtypes: Sequence[DType], lanes: int, values: Sequence[Value]
) -> Value:
    if function == "copy":
        return values[0]
    if function == "where":
        return f.ir.select(_is_true(f, dtypes[0], values[0]), *values[1:])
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
    builder, kind, grows = f.ir, _vector(target, lanes), target.itemsize > source.itemsize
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
