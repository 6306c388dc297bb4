"""The records of an encoded graph. They follow the conventions of `executor.cpu.records`."""

from typing import NamedTuple

from einfold.executor.cpu.records import Field
from einfold.native.words import WORD

CONTRACT, MAP, PIECES = range(3)
"""The kinds of launch."""
MOST_ARRAYS = 6
"""Of an elementwise loop, with its result."""
# The slots that follow those of the inputs and the outputs.
WORKSPACE_SLOT, LITERALS_SLOT, EXTRA_SLOTS = range(3)
AXIS_BYTES = (1 + MOST_ARRAYS) * WORD


class GraphHeader(NamedTuple):
    launches: Field
    launches_end: Field
    inputs: Field
    outputs: Field
    """How many there are of each."""
    output_forms: Field
    """A table with an `OutputForm` for each output."""
    literals: Field
    workspace_bytes: Field
    has_large_outputs: Field
    """Whether they should come from the allocator that recycles."""


class OutputForm(NamedTuple):
    rank: Field
    shape: Field


class Launch(NamedTuple):
    kind: Field
    code: Field
    """A contraction's program, a `Map`, or a `Header` with `Pieces` after it."""
    places: Field
    """A `Place` for each operand, for the result, and last for the launch's own scratch memory."""
    places_end: Field
    factors: Field


class Position(NamedTuple):
    """Where a launch is running: the piece's index along each cut, the task and the worker."""

    first: Field
    second: Field
    third: Field
    task: Field
    worker: Field


class Place(NamedTuple):
    """A slot's address, plus `offset`. A `Position` follows, with a step for each index."""

    slot: Field
    offset: Field


class Map(NamedTuple):
    """An elementwise loop, in the form of NumPy's inner loops. Axes follow it, each a length and
    `MOST_ARRAYS` strides: that of the loop itself, and then at least one around it."""

    loop: Field
    context: Field
    data: Field
    takes_rows: Field
    """Whether the loop runs along the second axis too, as einfold's own do."""
    axes_end: Field
    repeats: Field
    """The product of the lengths after the first two."""


class Pieces(NamedTuple):
    """The tasks of its `Header` have launches in the place of nests."""

    first_count: Field
    second_count: Field
    third_count: Field
    edge: Field
    """How far on the launches are for the last piece along the third cut, which may be shorter."""
