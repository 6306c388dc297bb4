"""The records that the encoder writes and the kernels read. Every field is a 64-bit word.

A field that points to another record or table holds its distance in bytes from the start of the
program. A table is given by its start and its end. The encoder fills the fields with integers,
and a kernel gets the same records filled with the values that it loaded.
"""

from typing import Any, NamedTuple, TypeAlias

from einfold.planner.cpu.machine import MOST_ROWS

Field: TypeAlias = Any
WORD = 8
DOT_WAYS = 4
"""Small dot tiles keep this many separate sums, so their table has a multiple of it."""


STORE, ADD, STREAM = range(3)
"""How a tile writes its sums. A streamed store passes the caches by, and never reads the line."""


class Entry(NamedTuple):
    """One row of a tile's table: byte offsets into the three tensors."""

    left: Field
    right: Field
    result: Field
    mask: Field
    """In the table that the vectors run along, one bit for each lane in use."""


class Term(NamedTuple):
    """One row of the table of summed positions, where no vector runs along them."""

    left: Field
    right: Field


class TileCall(NamedTuple):
    """Cover part of a block with tiles of one shape."""

    function: Field
    batch: Field
    batch_end: Field
    rows: Field
    rows_end: Field
    columns: Field
    columns_end: Field
    summed: Field
    summed_end: Field


class Line(NamedTuple):
    """One row of a pack's table: byte offsets into the tensor and into its packed copy."""

    tensor: Field
    packed: Field


class Run(NamedTuple):
    """A `Line` that starts `count` neighbouring elements, at most a vector of them."""

    tensor: Field
    packed: Field
    mask: Field
    count: Field


class Window(NamedTuple):
    """A vector's width of a tensor, from which some lanes of a packed vector are picked."""

    tensor: Field
    read: Field
    """The mask of the window's lanes that are read."""
    written: Field
    """The mask of the packed vector's lanes that they go to."""
    sources_low: Field
    """A byte for each lane of the packed vector: the window's lane that it takes."""
    sources_high: Field


class PackCall(NamedTuple):
    """Copy a block between a tensor and whole vectors."""

    function: Field
    vectors: Field
    vectors_end: Field
    vector_bytes: Field
    """The size of a row of `vectors`, whose form depends on the function."""
    inner: Field
    inner_end: Field
    outer: Field
    outer_end: Field
    inner_stride: Field
    """Between the packed vectors of neighbouring inner positions."""


class Footprint(NamedTuple):
    """The memory that a block of one tensor takes up: runs of equal length."""

    runs: Field
    """A table of their offsets."""
    runs_end: Field
    run_bytes: Field
    lines: Field
    """About how many cache lines that is."""


class Block(NamedTuple):
    """What runs at one position of a nest's loops. A pack that is not needed is 0."""

    pack_left: Field
    pack_right: Field
    unpack_result: Field
    calls: Field
    calls_end: Field
    tiles: Field
    """How many tiles the calls come to."""
    left_footprint: Field
    """0 unless the tensor is fetched ahead, while the block before is being worked on."""
    right_footprint: Field
    result_footprint: Field


class Loop(NamedTuple):
    """A loop around a block. The fastest comes first."""

    count: Field
    left: Field
    right: Field
    result: Field
    edge: Field
    """How far on, in its last turn, the `Block` for a shorter extent is. 0 if it divides evenly."""


class Place(NamedTuple):
    """An address: a slot's, plus `offset`, plus `per_worker` times the worker's number."""

    slot: Field
    offset: Field
    per_worker: Field


class Nest(NamedTuple):
    """One step. The `Place`s of its left, right and result follow it."""

    blocks: Field
    pieces: Field
    """The loops over the pieces of a fused group. Each list of loops ends where the next starts."""
    kept: Field
    summed: Field
    loops_end: Field
    kept_turns: Field
    summed_turns: Field
    splits: Field
    """The summed turns are shared among this many partial results."""
    split_stride: Field
    first_write: Field
    """`STORE` or `STREAM`: how the first summed turn writes. The others `ADD`."""
    chunk: Field
    """This many kept turns go through one summed turn before any goes on to the next."""
    packed_left: Field
    """Where the packed copy is, in the worker's own memory."""
    packed_right: Field
    packed_result: Field


class Task(NamedTuple):
    """What one worker takes at a time: for some pieces, some turns of some nests."""

    nests: Field
    nests_end: Field
    piece: Field
    piece_end: Field
    turn: Field
    turn_end: Field
    """Counting kept turns, for one split after another. It may lie past the last."""
    stage_end: Field
    """The number of the first task that must wait for this one."""


class Program(NamedTuple):
    """The head of an encoded schedule."""

    tasks: Field
    task_count: Field
    workers: Field
    releases_gil: Field
    operands: Field
    """How many there are. Their slots come first; see `RESULT_SLOT` for the rest."""
    workspace_bytes: Field
    private_offset: Field
    """Where the workers' own memory starts in the workspace."""
    private_bytes: Field


# The slots that follow the operands'.
RESULT_SLOT, WORKSPACE_SLOT, PROGRAM_SLOT, EXTRA_SLOTS = range(4)


class Form(NamedTuple):
    """What an array must look like. `axes` points to its shape and then its strides."""

    dtype: Field
    rank: Field
    axes: Field
    start: Field
    """Where its lowest byte is, from its address."""
    end: Field


class Signature(NamedTuple):
    """The head of a shortcut. `forms` has one for each operand of a call, then the result's."""

    program: Field
    """An address."""
    variables: Field
    forms: Field
    constants: Field
    """The addresses of the program's remaining operands."""
    allocator: Field
    """The address of a NumPy memory handler for the result, or 0 for the usual one."""


class Pair(NamedTuple):
    """The head of a draft: an equation of two operands, for any shapes."""

    first_rank: Field
    second_rank: Field
    result_rank: Field
    batch: Field
    """Four tables of `Label`s, each of which ends where the next starts."""
    first: Field
    """The labels that only the first operand and the result have."""
    second: Field
    summed: Field
    end: Field
    kits: Field
    """The address of a `Kit` for each of the light dtypes."""
    allocator: Field


class Label(NamedTuple):
    """The axis that has a label in each tensor, or -1."""

    first: Field
    second: Field
    result: Field


class Kit(NamedTuple):
    """One dtype's kernels and figures. Its fields are addresses, and all 0 until it is loaded."""

    dtype: Field
    itemsize: Field
    parts: Field
    lanes: Field
    packed_bytes: Field
    """How much of the right operand is packed at a time."""
    copy: Field
    transpose: Field
    gather: Field
    scalar_tiles: Field
    """A `Tiles` record."""
    outer_tiles: Field


class Tiles(NamedTuple):
    """A table follows, with a row of `TILES_ROW` words for each width from 1 on: the height of
    the tallest tile, and then the function of each height from 1 on."""

    widest: Field


TILES_ROW = 1 + MOST_ROWS


def size_of(record: Any) -> int:
    """The bytes that one record of this class takes."""
    return WORD * len(record._fields)


NEST_BYTES = size_of(Nest) + 3 * size_of(Place)
