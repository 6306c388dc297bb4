"""A graph's values as strided views of buffers, and the list of operations that fills those."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.executor.backend import ArrayForm
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.graphs.operations import Access, Buffer, Home, Operation
from einfold.planner.graphs.storage import ZERO_BYTES
from einfold.planner.lowering import dense_strides, label_strides
from einfold.program.primitives.slices import Span

Order = Sequence[int]
"""Axes, from the slowest in memory to the fastest."""
SMALL_ELEMENTS = 1024
"""Up to this many, an array's layout makes no difference."""


class Strided(NamedTuple):
    buffer: int
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    """In bytes. It is 0 along an axis of length 1."""
    dtype: DType
    factor: float = 1
    """What the elements have yet to be multiplied by. A contraction takes it into its alpha."""
    is_spare: bool = False
    """Whether it is a whole buffer that nothing else reads, which its one user may write to."""

    @property
    def form(self) -> Form:
        return Form(self.shape, self.dtype)

    @property
    def order(self) -> Order:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_full(self) -> bool:
        """Whether it repeats no element."""
        return all(stride or length == 1 for length, stride in zip(self.shape, self.strides))

    def viewed(self, shape: Shape, strides: Sequence[int], offset: int = 0) -> "Strided":
        strides = tuple([stride * (length > 1) for length, stride in zip(shape, strides)])
        is_spare = self.is_spare and prod(shape) == prod(self.shape)
        return self._replace(
            offset=self.offset + offset, shape=shape, strides=strides, is_spare=is_spare
        )

    def by_label(self, term: Any) -> dict[Any, int]:
        """The strides of an einsum's labels. A diagonal adds those of its axes."""
        return label_strides(term, self.shape, self.strides)

    def transposed(self, axes: Sequence[int]) -> "Strided":
        return self.viewed(tuple(self.shape[n] for n in axes), [self.strides[n] for n in axes])

    def scaled(self, factor: float) -> "Strided | None":
        """None if multiplying later would round otherwise."""
        is_exact = abs(factor) == 1 or (abs(self.factor) == 1 and self.dtype.kind == "f")
        return self._replace(factor=self.factor * factor) if is_exact else None

    def broadcast(self, shape: Shape) -> "Strided":
        return self.viewed(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def sliced(self, spans: Sequence[Span]) -> "Strided":
        shape = tuple(span.length for span in spans)
        offset = sum(span.start * stride for span, stride in zip(spans, self.strides))
        strides = [span.step * stride for span, stride in zip(spans, self.strides)]
        return self.viewed(shape, strides, offset)._replace(is_spare=False)

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None if its strides do not allow that without a copy."""
        axes = [axis for axis in zip(self.shape, self.strides) if axis[0] > 1]
        strides: list[int] = []
        left, stride = 1, 0  # What remains of a run of evenly spaced elements.
        for length in reversed(shape):
            while left % length:
                more, own = axes.pop()
                if left > 1 and own != left * stride:
                    return None
                left, stride = left * more, stride if left > 1 else own
            strides.append(stride)
            left, stride = left // length, stride * length
        return self.viewed(shape, strides[::-1])

    def part(self, is_imaginary: bool) -> "Strided":
        dtype = np.finfo(self.dtype).dtype
        offset = self.offset + is_imaginary * dtype.itemsize
        return self._replace(offset=offset, dtype=dtype, is_spare=False)


class Listing:
    """The operations so far, with their buffers."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.buffers: list[Buffer] = []
        self.literals = bytearray(ZERO_BYTES)
        self.numbers: dict[int, Any] = {}
        """The buffers that hold one number which is known, as a NumPy scalar."""
        self.origin = 0
        """The number of the value that is being lowered."""

    def buffer(self, home: Home, nbytes: int, position: int = 0) -> int:
        self.buffers.append(Buffer(home, nbytes, position))
        return len(self.buffers) - 1

    def given(self, position: int, form: ArrayForm) -> Strided:
        shape, strides, dtype = form
        buffer = self.buffer(Home.INPUT, prod(shape) * dtype.itemsize, position)
        return Strided(buffer, 0, shape, (), dtype).viewed(shape, strides)

    def new(self, form: Form, order: Order | None = None) -> Strided:
        """By default it is row-major."""
        shape, dtype = form
        strides = dense_strides(range(len(shape)) if order is None else order, shape)
        whole = Strided(self.buffer(Home.SHARED, form.nbytes), 0, shape, (), dtype, is_spare=True)
        return whole.viewed(shape, [strides[n] * dtype.itemsize for n in range(len(shape))])

    def literal(self, number: Any, form: Form) -> Strided:
        buffer = self.buffer(Home.LITERAL, form.dtype.itemsize, len(self.literals))
        self.numbers[buffer] = np.array(number, form.dtype)[()]
        self.literals += self.numbers[buffer].tobytes().ljust(ZERO_BYTES)
        return Strided(buffer, 0, form.shape, (0,) * len(form.shape), form.dtype)

    def number_in(self, x: Strided) -> Any:
        """The number that all its elements are, or None."""
        number = self.numbers.get(x.buffer)
        if number is None or number.dtype != x.dtype:
            return None
        with np.errstate(all="ignore"):
            return number if x.factor == 1 else -number if x.factor == -1 else number * x.factor

    def write(self, result: Strided, function: Any, *operands: Strided) -> Strided:
        """Apply an elementwise function. A result that is broadcast makes it a reduction."""
        shape = result.shape
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        *read, written = (
            Access(x.buffer, x.offset, tuple([x.strides[n] for n in axes]), x.dtype)
            for x in (each.broadcast(shape) for each in (*operands, result))
        )
        sizes = tuple([shape[n] for n in axes])
        self.operations.append(Operation(function, sizes, tuple(read), written, self.origin))
        return result

    def copy(self, x: Strided, order: Order | None = None) -> Strided:
        return self.write(self.new(x.form, order), "copy", x)

    def filled(self, number: Any, form: Form, order: Order | None = None) -> Strided:
        return self.copy(self.literal(number, form), order)
