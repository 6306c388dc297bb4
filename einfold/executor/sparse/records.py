"""What the CPU's sparse kernels are compiled for, and the records that they read.

A gather's program is a `Header`, a `Sweep`, the loops and the tasks. Each loop is its size and then
a stride in bytes for each factor and for the result: first the columns, then the entries' axes,
then the outer loops. The job's first slot is 0, until the kernel finds an index out of range. The
others hold the addresses of the values, the factors, the result and the indices.
"""

from typing import NamedTuple

from einfold.executor.cpu.records import Field

ROWS, SCATTER, DOT = "rows", "scatter", "dot"
STRIDED_TILE = 4
"""Columns that are not contiguous are taken so many at a time."""


class Variant(NamedTuple):
    """All that a kernel is fixed to. Sizes and strides are not among it."""

    isa: str
    dtype: str
    semiring: str
    method: str
    """`ROWS` sums a compressed row in registers. `SCATTER` adds each entry's columns to the result.
    `DOT` sums each entry's columns first."""
    columns: str
    """They are `"contiguous"` or `"strided"`, or there are `"none"`. `"unit"` is `"none"` with
    every stride 0 or 1, as in a product with a vector. It saves each entry a multiplication."""
    index_bytes: int
    axes: int
    compressed: int
    """The axis, or -1."""
    is_sampled: int
    widened: int
    """A bit for each factor that is stored in float32, in a kernel for float64."""
    loops: tuple[int, ...]
    """For each factor and the result, a bit for each loop that moves it, up to the last axis."""

    @property
    def has_columns(self) -> bool:
        return self.columns in ("contiguous", "strided")

    def names(self) -> tuple[str, ...]:
        return tuple(map(str, (*self[:-1], *self.loops)))


def variant_from(*names: str) -> Variant:
    numbers = [int(name) for name in names[5:]]
    return Variant(*names[:5], *numbers[:5], tuple(numbers[5:]))  # type: ignore[arg-type, call-arg]


class Sweep(NamedTuple):
    """A task runs a range of *units*. A unit is a chunk of the entries, by a block of the columns,
    at one position of the kept outer loops. No two units write the same element."""

    entries: Field
    chunks: Field
    blocks: Field
    block_columns: Field
    summed_positions: Field
    outer_end: Field
    """Where the last loop ends, from the start of the program."""
    adds: Field
    """Whether sums are added to the result. If not, each of its elements is stored once."""
    part_bytes: Field
    """If not 0, each chunk has a result of its own, so far from the last."""
    owned_bytes: Field
    """If not 0, every chunk looks at all entries, and takes those within so much of the result."""


class Rows(NamedTuple):
    """The addresses of a matrix whose rows are compressed."""

    values: Field
    pointers: Field
    indices: Field


class Sampling(NamedTuple):
    """In the slots of a sampled product's job, it follows the `Rows` of the wanted entries, whose
    values take the sums, and those of the two factors."""

    has_term: Field
    """The address of a word for each wanted entry."""
    marks: Field
    """The address of a word for each worker and column, which starts out as -1."""
    columns: Field
