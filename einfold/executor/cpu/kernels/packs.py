"""Packing: copying a block of a tensor into whole, aligned vectors, or back.

Each function is `function(program, call, tensor, packed)`. It walks three tables: the vectors, and
two of lines, which hold the block's other labels. Lanes past the end of a short vector repeat its
last element or are zero, so the tiles never meet stale bits, which could be slow subnormals.
"""

from collections.abc import Iterator

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.kernels.conversions import ConvertedVectors
from einfold.executor.cpu.kernels.vectors import Vectors
from einfold.executor.cpu.numbering import Family, pack_number, symbol
from einfold.executor.cpu.records import Line, PackCall, Run, Shuffle, bytes_of
from einfold.native.words import WORD
from einfold.planner.dtypes import DType


class Pack:
    """Emits the function for one method, in one direction."""

    def __init__(
        self,
        module: ir.Module,
        family: Family,
        stored: DType,
        method: str,
        inward: bool,
        conversion: int,
    ) -> None:
        self._f = f = Function(module, symbol(pack_number(method, inward, conversion)), 4)
        self._isa, self._inward = family.isa, inward
        counts = family.isa.lanes(family.dtype), 1
        self._vectors, self._single = (Vectors(f, family.dtype, lanes) for lanes in counts)
        self._outside, self._single_outside = self._vectors, self._single  # The tensor's side.
        if conversion:
            self._outside, self._single_outside = (
                ConvertedVectors(f, stored, family.dtype, lanes) for lanes in counts
            )
        self._program, call_address, tensor, packed = f.arguments
        self._call = f.read(PackCall, call_address)
        for at_outer in self._rows(self._call.outer, self._call.outer_end, bytes_of(Line)):
            outer = f.read(Line, at_outer)
            getattr(self, f"_{method}")(tensor + outer.tensor, packed + outer.packed)
        f.leave()

    def _copy(self, tensor: Word, packed: Word) -> None:
        """The lanes are neighbours in the tensor. A vector's row is a `Run`."""
        f, vectors = self._f, self._vectors
        for line in self._lines():
            for at_vector in self._vector_rows():
                run = f.read(Run, at_vector)
                strided, dense = (
                    tensor + line.tensor + run.tensor,
                    packed + line.packed + run.packed,
                )
                for (mask,) in vectors.masks([run.mask], self._isa.free_masks):
                    if self._inward:
                        vectors.store(dense, self._outside.load(strided, mask))
                    else:
                        self._outside.store(strided, vectors.load(dense), mask)

    def _shuffle(self, tensor: Word, packed: Word) -> None:
        """The lanes lie in a few windows. A vector's row is its packed offset, then `Shuffle`s."""
        f, vectors = self._f, self._vectors
        for line in self._lines():
            for at_vector in self._vector_rows():
                vector = f.variable(vectors.zero)
                for at in f.rows(
                    at_vector + WORD, at_vector + self._call.vector_bytes, bytes_of(Shuffle)
                ):
                    window = f.read(Shuffle, at)
                    loaded = self._outside.load(
                        tensor + line.tensor + window.tensor, vectors.mask(window.read)
                    )
                    picked = vectors.permuted(loaded, f.fields(Shuffle, at).sources_low)
                    vector.value = f.ir.select(vectors.mask(window.written), picked, vector.value)
                vectors.store(packed + line.packed + f.load(at_vector), vector.value)

    def _transpose(self, tensor: Word, packed: Word) -> None:
        """The inner lines are `Run`s of neighbours, so squares are flipped in registers."""
        f, vectors, call = self._f, self._vectors, self._call
        for start, lanes in self._scattered_vectors(tensor, packed):
            for at_run in self._rows(call.inner, call.inner_end, bytes_of(Run)):
                run = f.read(Run, at_run)
                dense = start + run.packed
                strided = [at + run.tensor for at in lanes]
                for (mask,) in vectors.masks([run.mask], self._isa.free_masks):
                    if self._inward:
                        rows = vectors.transposed(self._outside.load_all(strided, mask))
                        for n, row in enumerate(rows):
                            with f.when(run.count > n):
                                vectors.store(dense + call.inner_stride * n, row)
                    else:
                        kept = (f.minimum(run.count - 1, n) for n in range(vectors.lanes))
                        rows = [vectors.load(dense + call.inner_stride * n) for n in kept]
                        self._outside.store_all(strided[::-1], vectors.transposed(rows)[::-1], mask)

    def _gather(self, tensor: Word, packed: Word) -> None:
        """Any strides, one element at a time."""
        single = self._single
        for start, lanes in self._scattered_vectors(tensor, packed):
            for line in self._lines():
                for lane, at in reversed(list(enumerate(lanes))):
                    strided, dense = at + line.tensor, start + line.packed + lane * single.itemsize
                    if self._inward:
                        single.store(dense, self._single_outside.load(strided))
                    else:
                        self._single_outside.store(strided, single.load(dense))

    def _scattered_vectors(self, tensor: Word, packed: Word) -> Iterator[tuple[Word, list[Word]]]:
        """A vector's row is its packed offset, then each lane's offset in the tensor.

        Spare lanes repeat the last one's offset, so they must be written back before it.
        """
        for at in self._vector_rows():
            start, *lanes = (self._f.load(at + WORD * n) for n in range(self._vectors.lanes + 1))
            yield packed + start, [tensor + lane for lane in lanes]

    def _lines(self) -> Iterator[Line]:
        for at in self._rows(self._call.inner, self._call.inner_end, bytes_of(Line)):
            yield self._f.read(Line, at)

    def _vector_rows(self) -> Iterator[Word]:
        return self._rows(self._call.vectors, self._call.vectors_end, self._call.vector_bytes)

    def _rows(self, start: Word, end: Word, step: Word | int) -> Iterator[Word]:
        return self._f.rows(self._program + start, self._program + end, step)
