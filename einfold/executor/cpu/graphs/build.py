"""The elementwise loops that NumPy lacks as ufuncs, or in whose place einfold has its own."""

from collections.abc import Mapping, Sequence

import numpy as np
from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word, assemble, new_module
from einfold.executor.cpu.graphs.functions import Functions
from einfold.executor.cpu.graphs.records import AXIS_BYTES
from einfold.native.words import WORD
from einfold.planner.cpu.machine import ISAS
from einfold.planner.dtypes import DType

_VECTORS_AT_ONCE = 2  # Their chains of multiplications overlap, and still fit the registers.


def build(isa: str, function: str, *names: str) -> bytes:
    """`loop(context, addresses, length, strides, data)`, for the operands' dtypes and then the
    result's. It runs along the axis that follows `length` too. Vectors serve if the result is dense
    and each operand is dense or one number in each row."""
    machine, dtypes = ISAS[isa], list(map(np.dtype, names))
    lanes = _VECTORS_AT_ONCE * machine.vector_bytes // max(dtype.itemsize for dtype in dtypes)
    module = new_module()
    f = Function(module, "loop", 5)
    _, at_addresses, at_length, at_strides, _ = f.arguments
    firsts, strides, row_strides = (
        [f.load(table + n * WORD) for n in range(len(dtypes))]
        for table in (at_addresses, at_strides, at_strides + AXIS_BYTES)
    )
    length, done = f.load(at_length), f.variable(0)
    # A group's shift, scale and offset stay in registers, since its row is short.
    uniform = range(1, len(dtypes) - 1) if function.startswith("dequantize") else ()

    def cover(lanes: int, starts: Sequence[Word], held: Mapping[int, Value]) -> None:
        *sources, target = places = list(map(f.variable, starts))
        for _ in f.while_(lambda: done.value + lanes <= length):
            values = [
                held[n] if n in held else f.load_as(_vector(dtypes[n], lanes), source.value)
                for n, source in enumerate(sources)
            ]
            f.store(target.value, _apply(f, function, dtypes, lanes, values))
            for place, stride in zip(places, strides):
                place.value += stride * lanes
            done.value += lanes

    is_dense = strides[-1].equals(dtypes[-1].itemsize) & (length >= lanes)
    for n, (dtype, stride) in enumerate(zip(dtypes[:-1], strides)):
        is_dense &= stride.equals(0) | stride.equals(0 if n in uniform else dtype.itemsize)
    for row in f.range(0, f.load(at_length + AXIS_BYTES)):
        starts = [first + stride * row for first, stride in zip(firsts, row_strides)]
        done.value = 0
        with f.when(is_dense):
            sources = list(map(f.variable, starts))
            for n in (n for n in range(len(dtypes) - 1) if n not in uniform):
                with f.when(strides[n].equals(0)):
                    sources[n].value = f.local(lanes * dtypes[n].itemsize + WORD)
                    f.store(sources[n].value, _repeated(f, dtypes[n], lanes, starts[n]))
            held = {n: _repeated(f, dtypes[n], lanes, starts[n]) for n in uniform}
            cover(lanes, [source.value for source in sources], held)
        with f.when(done.value < length):
            cover(1, [start + stride * done.value for start, stride in zip(starts, strides)], {})
    f.leave()
    return assemble(module, machine.llvm_cpu, machine.llvm_features)


def _vector(dtype: DType, lanes: int) -> ir.VectorType:
    floats = {"f": ir.FloatType(), "d": ir.DoubleType()}
    return ir.VectorType(floats.get(dtype.char) or ir.IntType(8 * dtype.itemsize), lanes)


def _repeated(f: Function, dtype: DType, lanes: int, address: Word) -> Value:
    one = f.load_as(_vector(dtype, 1), address)
    return f.ir.shuffle_vector(one, one, ir.Constant(ir.VectorType(I32, lanes), None))


def _apply(
    f: Function, function: str, dtypes: Sequence[DType], lanes: int, values: Sequence[Value]
) -> Value:
    if function == "copy":
        return values[0]
    if function == "where":
        return f.ir.select(_is_true(f, dtypes[0], values[0]), *values[1:])
    if function.startswith("dequantize"):
        return _dequantize(f, int(function.removeprefix("dequantize")), dtypes[-1], *values)
    if function == "negative":
        return (f.ir.fneg if dtypes[0].kind == "f" else f.ir.neg)(values[0])
    if function == "cast":
        return _cast(f, values[0], dtypes[0], dtypes[1], lanes)
    return getattr(Functions(f, dtypes[0], lanes), function)(*values)


def _dequantize(
    f: Function, bits: int, dtype: DType, codes: Value, shifts: Value, scales: Value, offsets: Value
) -> Value:
    builder, lanes = f.ir, codes.type.count
    words = ir.VectorType(I32, lanes)
    codes, shifts = (builder.zext(each, words) for each in (codes, shifts))
    codes = builder.lshr(codes, builder.and_(shifts, ir.Constant(words, [7] * lanes)))
    levels = builder.and_(codes, ir.Constant(words, [2**bits - 1] * lanes))
    name = f"llvm.fmuladd.v{lanes}f{8 * dtype.itemsize}"
    return f.intrinsic(name, scales.type, [builder.sitofp(levels, scales.type), scales, offsets])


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
