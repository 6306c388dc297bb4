"""Vectors of one dtype: how they are loaded, stored, multiplied and added."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from operator import and_

from llvmlite import ir

from einfold.executor.cpu.emit import I1, I32, I64, Function, Value, Word
from einfold.executor.cpu.records import CONJUGATES_LEFT, CONJUGATES_RIGHT, ONLY_SUMS
from einfold.native.words import WORD
from einfold.planner.cpu.machine import AVX2
from einfold.planner.dtypes import DType

Factor = tuple[Value, ...]
"""A left factor: a vector, or for complex numbers its real and imaginary parts, each doubled.
A running sum has as many parts, so a complex product is two plain multiply-adds."""


@cache
def _lane_numbers(lanes: tuple[int, ...]) -> Value:
    """A constant keeps its text, which for a wide vector takes long to write."""
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))


class Vectors:
    """Emits operations on `lanes` elements at a time. A mask has one bit per real number."""

    def __init__(self, f: Function, dtype: DType, lanes: int, fused: bool = True) -> None:
        self._f, self._kind, self._fused = f, dtype.kind, fused
        self.lanes, self.itemsize = lanes, dtype.itemsize
        self.parts = 2 if dtype.kind == "c" else 1
        bits = 8 * dtype.itemsize // self.parts
        self._is_float = dtype.kind in "fc"
        floats = {32: ir.FloatType(), 64: ir.DoubleType()}
        self._number = floats[bits] if self._is_float else ir.IntType(bits)
        self._bits, self._width = bits, lanes * self.parts
        self._type = ir.VectorType(self._number, self._width)
        self._suffix = f"v{self._width}{'f' if self._is_float else 'i'}{bits}"
        # Without an instruction LLVM tests each lane in turn, which takes seconds to compile.
        has_masked_load = f.module.isa.free_masks or (f.module.isa == AVX2 and bits >= 32)
        self._loads_in_pieces = self._width > 2 and not has_masked_load
        self.zero = ir.Constant(self._type, None)
        self.one = ir.Constant(self._type, [1, 0][: self.parts] * lanes)
        self.empty_sum: Factor = (self.zero,) * self.parts

    def mask(self, bits: Word) -> Value:
        narrow = self._f.ir.trunc(bits.value, ir.IntType(self._width))
        return self._f.ir.bitcast(narrow, ir.VectorType(I1, self._width))

    def masks(self, bits: Sequence[Word], free: bool) -> Iterator[list[Value]]:
        """The masks to emit a body with. Unless they are free, full vectors get a body without."""
        if free:
            yield list(map(self.mask, bits))
        else:
            for full in self._f.either(self.is_full(bits)):
                yield [None if full else self.mask(each) for each in bits]

    def is_full(self, bits: Sequence[Word]) -> Word:
        return reduce(and_, bits).equals((1 << self._width) - 1)

    def load(self, address: Word, mask: Value = None) -> Value:
        return self.load_all([address], mask)[0]

    def store(self, address: Word, vector: Value, mask: Value = None) -> None:
        self.store_all([address], [vector], mask)

    def load_all(self, addresses: Sequence[Word], mask: Value = None) -> list[Value]:
        """Lanes outside the mask are not read, and come out zero. Vectors with one mask are best
        taken together, since they then share any branches on it."""
        f = self._f
        if mask is None:
            return [f.load_as(self._type, address) for address in addresses]
        if self._loads_in_pieces:
            return self._load_first(addresses, self._count(mask))
        name = f"llvm.masked.load.{self._suffix}.p0"
        return [
            f.intrinsic(name, self._type, [f.pointer(address), I32(1), mask, self.zero])
            for address in addresses
        ]

    def store_all(
        self, addresses: Sequence[Word], vectors: Sequence[Value], mask: Value = None
    ) -> None:
        """Unless masks are free, one must leave some lane out, as those from `masks` do."""
        f = self._f
        if mask is not None and not f.module.isa.free_masks:
            self._store_first(addresses, vectors, self._count(mask))
            return
        for address, vector in zip(addresses, vectors):
            if mask is None:
                f.store(address, vector)
            else:
                arguments = [vector, f.pointer(address), I32(1), mask]
                f.intrinsic(f"llvm.masked.store.{self._suffix}.p0", ir.VoidType(), arguments)

    def _count(self, mask: Value) -> Word:
        """A mask other than a `Shuffle`'s has its first lanes set, and no others."""
        f = self._f
        bits = f.ir.zext(f.ir.bitcast(mask, ir.IntType(self._width)), I64)
        return Word(f, f.intrinsic("llvm.ctpop.i64", I64, [bits]))

    def _load_first(self, addresses: Sequence[Word], count: Word) -> list[Value]:
        """Load the vectors' first numbers, in pieces as `_store_first` stores them."""
        f, width = self._f, self._width
        loaded = [f.variable(self.zero) for _ in addresses]
        for is_whole in f.either(count.equals(width)):
            if is_whole:
                for vector, address in zip(loaded, addresses):
                    vector.value = f.load_as(self._type, address)
                continue
            for length in (1 << bit for bit in range(width.bit_length() - 1)):  # The last first.
                lanes = [n if n < length else width + n - length for n in range(width)]
                for offset in self._piece(count, length):
                    for vector, address in zip(loaded, addresses):
                        piece = f.load_as(ir.VectorType(self._number, length), address + offset)
                        piece = self.shuffle(piece, piece, (n % length for n in range(width)))
                        vector.value = self.shuffle(piece, vector.value, lanes)
        return [vector.value for vector in loaded]

    def _store_first(
        self, addresses: Sequence[Word], vectors: Sequence[Value], count: Word
    ) -> None:
        """Store fewer numbers than a vector has: a half, a quarter and so on, as the count's bits
        say. AVX2's masked store takes some twenty cycles on AMD's processors."""
        f, length = self._f, self._width
        rests = list(map(f.variable, vectors))
        while length > self.parts:
            length //= 2
            lanes = [(n + length) % self._width for n in range(self._width)]
            for offset in self._piece(count, length):
                for rest, address in zip(rests, addresses):
                    f.store(address + offset, self.shuffle(rest.value, rest.value, range(length)))
                    if length > self.parts:
                        rest.value = self.shuffle(rest.value, rest.value, lanes)

    def _piece(self, count: Word, length: int) -> Iterator[Word]:
        """A branch for the piece of this many numbers, if there is one, with its offset."""
        with self._f.when(count & length):
            yield (count & -2 * length) * (self._bits // 8)

    def stream(self, address: Word, vector: Value) -> None:
        """Store a whole, aligned cache line straight to memory."""
        store = self._f.ir.store(vector, self._f.pointer(address), align=self.lanes * self.itemsize)
        store.set_metadata("nontemporal", self._f.module.add_metadata([I32(1)]))

    def broadcast(self, address: Word) -> Factor:
        """The element at `address`, in every lane."""
        offsets = range(0, self.itemsize, self._bits // 8)
        return tuple(self._splat(self._f.load_as(self._number, address + at)) for at in offsets)

    def factor(self, vector: Value) -> Factor:
        if self.parts == 1:
            return (vector,)
        lanes = range(self._width)
        return tuple(
            self.shuffle(vector, vector, (n & ~1 | part for n in lanes)) for part in (0, 1)
        )

    def add_product(self, left: Factor, right: Value, total: Factor) -> Factor:
        """A running sum with one more term."""
        return tuple(self._multiply_add(part, right, running) for part, running in zip(left, total))

    def multiply(self, a: Value, b: Value) -> Value:
        if self.parts == 1 and self._is_float:
            return self._f.ir.fmul(a, b)
        return self.finish(
            self.add_product(self.factor(a), b, self.empty_sum), Word(self._f, I64(0))
        )

    def join(self, a: Factor, b: Factor) -> Factor:
        """Two running sums as one."""
        return tuple(map(self.add, a, b))

    def _multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        builder = self._f.ir
        if self._kind == "b":  # Any byte but 0 is true, so AND is the smaller of the two.
            return builder.or_(total, self._smaller(left, right))
        if not self._is_float:
            return builder.add(total, builder.mul(left, right))
        if not self._fused:
            return builder.fadd(total, builder.fmul(left, right))
        return self._f.intrinsic(f"llvm.fmuladd.{self._suffix}", self._type, [left, right, total])

    def finish(self, total: Factor, flags: Word) -> Value:
        """The elements that a running sum stands for, given a `TileCall`'s flags."""
        if self._kind == "b":
            return self._smaller(total[0], ir.Constant(self._type, [1] * self._width))
        if self.parts == 1:
            return total[0]
        f, (by_real, by_imaginary) = self._f, total

        def signs(condition: Word, real: float, imaginary: float) -> Value:
            chosen = ir.Constant(self._type, [real, imaginary] * self.lanes)
            return f.ir.select(f.truth(condition), chosen, self._ones)

        left, right = flags & CONJUGATES_LEFT, flags & CONJUGATES_RIGHT
        crossed = f.ir.fmul(signs(left.equals(0), -1.0, 1.0), signs(left, 1.0, -1.0))
        crossed = f.ir.fmul(crossed, signs(right, -1.0, 1.0))
        straight = f.ir.fmul(by_real, signs(right, 1.0, -1.0))
        products = self._multiply_add(self._swapped(by_imaginary), crossed, straight)
        # A sum's other factor is 1 in both parts. 1 + 0j would spread an infinity, as NaN.
        sums = self.shuffle(
            by_real, by_imaginary, (n + n % 2 * self._width for n in range(self._width))
        )
        sums = f.ir.fmul(sums, signs(left | right, 1.0, -1.0))
        return f.ir.select(f.truth(flags & ONLY_SUMS), sums, products)

    def scaled(self, vector: Value, at_factor: Word) -> Value:
        """A vector times alpha or beta, as `Factors` has them."""
        builder, parts = self._f.ir, []
        for part in range(self.parts):
            kind = ir.DoubleType() if self._is_float else I64
            number = self._f.load_as(kind, at_factor + part * WORD)
            narrow = builder.fptrunc if self._is_float else builder.trunc
            parts.append(self._splat(narrow(number, self._number)))
        if not self._is_float:
            return (
                self._smaller(vector, parts[0])
                if self._kind == "b"
                else builder.mul(vector, *parts)
            )
        product = builder.fmul(vector, parts[0])
        if self.parts == 1:
            return product
        signed = builder.fmul(parts[1], ir.Constant(self._type, [-1.0, 1.0] * self.lanes))
        return self._multiply_add(self._swapped(vector), signed, product)

    @property
    def _ones(self) -> Value:
        return ir.Constant(self._type, [1.0] * self._width)

    def _swapped(self, vector: Value) -> Value:
        return self.shuffle(vector, vector, (n ^ 1 for n in range(self._width)))

    def _splat(self, number: Value) -> Value:
        first = self._f.ir.insert_element(self.zero, number, I32(0))
        return self.shuffle(first, first, [0] * self._width)

    def add(self, a: Value, b: Value) -> Value:
        builder = self._f.ir
        return (
            builder.fadd if self._is_float else builder.or_ if self._kind == "b" else builder.add
        )(a, b)

    def add_lanes(self, vector: Value) -> Value:
        """A vector of one element: the sum of all the lanes, added in pairs."""
        width = self._width
        while width > self.parts:
            width //= 2
            halves = (self.shuffle(vector, vector, range(at, at + width)) for at in (0, width))
            vector = self.add(*halves)
        return vector

    def transposed(self, rows: list[Value]) -> list[Value]:
        """A square of vectors, flipped by interleaving them log2(lanes) times."""
        half = self.lanes // 2
        zips = [
            [
                side * self._width + (start + lane) * self.parts + part
                for lane in range(half)
                for side in (0, 1)
                for part in range(self.parts)
            ]
            for start in (0, half)
        ]
        for _ in range(self.lanes.bit_length() - 1):
            rows = [self.shuffle(rows[n], rows[n + half], z) for n in range(half) for z in zips]
        return rows

    def permuted(self, vector: Value, sources: Word) -> Value:
        """Each lane takes the lane named by its byte at `sources`, in one instruction."""
        builder = self._f.ir
        indices = self._f.load_as(ir.VectorType(ir.IntType(8), self._width), sources)
        if self._bits > 8:
            indices = builder.zext(indices, ir.VectorType(ir.IntType(self._bits), self._width))
        result = self.zero
        for lane in map(I32, range(self._width)):
            picked = builder.extract_element(vector, builder.extract_element(indices, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    def shuffle(self, a: Value, b: Value, lanes: Iterable[int]) -> Value:
        return self._f.ir.shuffle_vector(a, b, _lane_numbers(tuple(lanes)))

    def _smaller(self, a: Value, b: Value) -> Value:
        return self._f.intrinsic(f"llvm.umin.{self._suffix}", self._type, [a, b])
