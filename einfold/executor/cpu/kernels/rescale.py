"""The kernel of `executor.cpu.scaler`, which scales each row of a matrix by a power of two."""

from collections.abc import Iterator

from llvmlite import ir

from einfold.executor.cpu.emit import I32, I64, Function, Value, Word, assemble, new_module
from einfold.executor.cpu.internals import IS_C_CONTIGUOUS
from einfold.executor.cpu.runtime import objects
from einfold.planner.cpu.machine import ISAS

_DOUBLE = ir.DoubleType()
_STEP_BYTES = 128  # Of one iteration: several vectors, so that their maxima overlap.


def build(isa: str, real_bytes: str) -> bytes:
    module = new_module()
    _emit_are_dense(module)
    _Rows(Function(module, "rescale_rows", 7), int(real_bytes)).emit()
    return assemble(module, ISAS[isa].llvm_cpu, ISAS[isa].llvm_features)


def _emit_are_dense(module: ir.Module) -> None:
    """`are_dense(sources, matrix)`: whether a tuple has only contiguous arrays of its dtype."""
    f = Function(module, "are_dense", 2)
    sources, matrix = f.arguments
    for position in f.range(0, objects.length(f, sources)):
        source = objects.tuple_item(f, sources, position)
        with f.when(objects.has_type(f, source, "ndarray").equals(0)):
            f.leave(0)
        array = objects.read_array(f, source)
        is_other = array.dtype.differs(objects.read_array(f, matrix).dtype)
        with f.when(is_other | (array.flags & IS_C_CONTIGUOUS).equals(0)):
            f.leave(0)
    f.leave(1)


class _Rows:
    """`rescale_rows(sources, matrix, found, first, rows, length, ceiling)`. Each row is read from
    its array in the tuple `sources`, or from itself if that is empty. The array `found` gets each
    row's `Scaler.largest`, from the place `first` on."""

    def __init__(self, f: Function, real_bytes: int) -> None:
        self._f, self._bytes = f, real_bytes
        self._real = _DOUBLE if real_bytes == 8 else ir.FloatType()

    def emit(self) -> None:
        f = self._f
        sources, matrix, found, first, rows, length, ceiling = f.arguments
        nbytes = length * self._bytes
        for row in f.range(0, rows):
            target = objects.read_array(f, matrix).data + row * nbytes
            source = f.variable(target)
            with f.when(objects.length(f, sources)):
                source.value = objects.read_array(f, objects.tuple_item(f, sources, row)).data
            largest = self._largest(start := source.value, nbytes)
            f.store(objects.read_array(f, found).data + (first + row) * self._bytes, largest)
            bits = ceiling - self._exponent(largest)
            # The whole factor may be past the dtype's range, but its halves are not.
            half = Word(f, f.ir.ashr(bits.value, I64(1)))
            factors = [self._power_of_two(each) for each in (half, bits - half)]
            position = f.variable(0)
            for kind, step in self._kinds():
                spread = [self._spread(factor, kind) for factor in factors]
                for _ in f.while_(lambda: position.value + step <= nbytes):  # noqa: B023
                    numbers = f.load_as(kind, start + position.value)
                    f.store(
                        target + position.value, f.ir.fmul(f.ir.fmul(numbers, spread[0]), spread[1])
                    )
                    position.value += step
        f.leave()

    def _kinds(self) -> Iterator[tuple[ir.VectorType, int]]:
        """The vectors of the main loop and of the rest, with their lengths in bytes."""
        for step in (_STEP_BYTES, self._bytes):
            yield ir.VectorType(self._real, step // self._bytes), step

    def _largest(self, start: Word, nbytes: Word) -> Value:
        """The bits of a magnitude are in the same order as its value, so they are compared."""
        f, whole = self._f, ir.IntType(8 * self._bytes)
        sign = 1 << whole.width - 1
        infinity = sign - (1 << (52 if self._bytes == 8 else 23))
        position, finite, any_kind = f.variable(0), whole(0), whole(0)
        for floats, step in self._kinds():
            kind = ir.VectorType(whole, floats.count)
            name = f"v{kind.count}i{whole.width}"
            maxima = [f.variable(kind(None)) for _ in range(2)]
            for _ in f.while_(lambda: position.value + step <= nbytes):  # noqa: B023
                loaded = f.load_as(kind, start + position.value)
                bits = f.ir.and_(loaded, kind([sign - 1] * kind.count))
                is_finite = f.ir.icmp_signed("<", bits, kind([infinity] * kind.count))
                for most, new in zip(maxima, (f.ir.select(is_finite, bits, kind(None)), bits)):
                    most.value = f.intrinsic(f"llvm.smax.{name}", kind, [most.value, new])
                position.value += step
            finite, any_kind = (
                f.intrinsic(
                    f"llvm.smax.i{whole.width}",
                    whole,
                    [old, f.intrinsic(f"llvm.vector.reduce.smax.{name}", whole, [most.value])],
                )
                for old, most in zip((finite, any_kind), maxima)
            )
        is_spoiled = f.ir.icmp_signed("!=", finite, any_kind)
        signed = f.ir.or_(finite, f.ir.select(is_spoiled, whole(-sign), whole(0)))
        return f.ir.bitcast(signed, self._real)

    def _exponent(self, number: Value) -> Word:
        f = self._f
        f.intrinsic("frexp", _DOUBLE, [f.ir.fpext(number, _DOUBLE), (found := f.local(8)).value])
        return f.load_int(found)

    def _power_of_two(self, bits: Word) -> Value:
        f = self._f
        power = f.intrinsic("ldexp", _DOUBLE, [_DOUBLE(1), f.ir.trunc(bits.value, I32)])
        return f.ir.fptrunc(power, self._real)

    def _spread(self, number: Value, kind: ir.VectorType) -> Value:
        first = self._f.ir.insert_element(kind(None), number, I32(0))
        return self._f.ir.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None))
