"""What einfold's own elementwise loops have in common: they run along rows of a `Map`."""

from collections.abc import Iterator

from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Value, Word
from einfold.executor.cpu.graphs.records import AXIS_BYTES
from einfold.native.words import WORD
from einfold.planner.dtypes import DType


class Rows:
    """The arguments of `loop(context, addresses, length, strides, data)`, and the axis that follows
    them. The result is the last of the arrays."""

    def __init__(self, f: Function, arrays: int) -> None:
        _, addresses, length, strides, _ = f.arguments
        self._f, self.length, self.count = f, f.load(length), f.load(length + AXIS_BYTES)
        self.firsts, self.strides, self.row_strides = (
            [f.load(table + n * WORD) for n in range(arrays)]
            for table in (addresses, strides, strides + AXIS_BYTES)
        )

    def starts(self) -> Iterator[list[Word]]:
        """A loop over the rows, which gives where each array's starts."""
        starts = list(map(self._f.variable, self.firsts))
        for _ in self._f.range(0, self.count):
            yield [start.value for start in starts]
            for start, stride in zip(starts, self.row_strides):
                start.value += stride


def vector_of(dtype: DType, lanes: int) -> ir.VectorType:
    floats = {"f": ir.FloatType(), "d": ir.DoubleType()}
    return ir.VectorType(floats.get(dtype.char) or ir.IntType(8 * dtype.itemsize), lanes)


def repeated(f: Function, dtype: DType, lanes: int, address: Word) -> Value:
    """One element, in every lane."""
    return spread(f, f.load_as(vector_of(dtype, 1), address), lanes)


def spread(f: Function, one: Value, lanes: int) -> Value:
    return f.ir.shuffle_vector(one, one, ir.Constant(ir.VectorType(I32, lanes), None))
