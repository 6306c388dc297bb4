"""The records that the encoder writes and the kernels read. Every field is a 64-bit word.

A field that points to another record or table holds its distance in bytes from the start of the
program. A table is given by its start and its end. The encoder fills the fields with integers,
and a kernel gets the same records filled with the values that it loaded.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from einfold.native.words import WORD

if TYPE_CHECKING:
    Field: TypeAlias = Any
else:
    Field = int
PLAN_SLOT_BITS = 14
"""The table of plans has 2 to this power slots."""


STORE, STREAM, ADD, SCALE_AND_ADD = range(4)
"""How a tile writes its sums. A streamed store passes the caches by, and never reads the line.
The last multiplies what is there by beta first."""
ONLY_SUMS, CONJUGATES_LEFT, CONJUGATES_RIGHT = 1, 2, 4
"""The flags of a `TileCall`. The first says that one factor is the constant 1."""


class Factors(NamedTuple):
    """A call's alpha and beta. Each part is a double, or for integer dtypes a word."""

    has_alpha: Field
    """Whether it is not 1."""
    first_write: Field
    """`STORE` if beta is 0, `ADD` if it is 1, or else `SCALE_AND_ADD`."""
    alpha: Field
    alpha_imaginary: Field
    beta: Field
    beta_imaginary: Field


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

    kernel: Field
    """Its number in the program's table of kernels."""
    flags: Field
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


class Shuffle(NamedTuple):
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

    kernel: Field
    vectors: Field
    vectors_end: Field
    vector_bytes: Field
    """The size of a row of `vectors`, whose form depends on the kernel."""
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


class BlockCalls(NamedTuple):
    """What runs at one position of a nest's loops. A pack that is not needed is 0."""

    pack_left: Field
    pack_right: Field
    pack_result: Field
    """It runs only if beta is not 0."""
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
    """How far on the `BlockCalls` of its shorter last iteration is. 0 if it divides evenly."""


class Address(NamedTuple):
    """An address: a slot's, plus `offset`, plus `per_worker` times the worker's number."""

    slot: Field
    offset: Field
    per_worker: Field


class EncodedNest(NamedTuple):
    """One step. The `Address`s of its left, right and result follow it."""

    blocks: Field
    pieces: Field
    """The loops over the pieces of a fused group. Each list of loops ends where the next starts."""
    kept: Field
    summed: Field
    loops_end: Field
    kept_iterations: Field
    summed_iterations: Field
    splits: Field
    """The summed iterations are shared among this many partial results."""
    split_stride: Field
    first_write: Field
    """`STORE` or `STREAM`: how the first summed iteration writes. The others `ADD`."""
    is_scaled: Field
    chunk: Field
    """This many kept iterations go through one summed iteration before any goes on to the next."""
    packed_left: Field
    """Where the packed copy is, in the worker's own memory."""
    packed_right: Field
    packed_result: Field


class Task(NamedTuple):
    """What one worker takes at a time: for some pieces, some iterations of some nests."""

    nests: Field
    nests_end: Field
    piece: Field
    piece_end: Field
    iteration: Field
    iteration_end: Field
    """Counting kept iterations, for one split after another. It may lie past the last."""
    stage_end: Field
    """The number of the first task that must wait for this one."""


class Header(NamedTuple):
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
    kernels: Field
    """The address of a table that has each kernel's address."""
    used: Field
    """A table of the numbers of the kernels that it calls."""
    used_end: Field


class Job(NamedTuple):
    """One run of a program. The slots follow it."""

    program: Field
    run_task: Field
    """The address of the function that runs one of the program's tasks."""
    factors: Field
    """The address of the call's `Factors`, if its program is scaled."""
    thread_state: Field
    """The caller's, if it has let go of the GIL."""
    taken: Field
    """The address of a word for each task."""
    tasks_done: Field
    interrupted: Field
    """Whether a signal handler or `interruption.look` has raised."""
    next_look: Field
    float_mode: Field
    """The address of the caller's `fenv_t`, which says whether subnormals are flushed."""


# The slots that follow the operands'.
RESULT_SLOT, WORKSPACE_SLOT, PROGRAM_SLOT, EXTRA_SLOTS = range(4)


class ResultRecord(NamedTuple):
    """How a call's result is made. It follows the program, if there is one, in a plan.

    After it come the result's shape and its strides, a `Span` for each operand and for the
    result, and last the size of all this in bytes.
    """

    rank: Field
    is_view: Field
    """Whether the result is the first operand's memory, and there is no program."""
    factor_parts: Field
    """2 if alpha and beta may be complex, 1 if they are floats, and 0 for integers."""


class Span(NamedTuple):
    """Where an array's bytes start and end, from its address."""

    start: Field
    end: Field


def bytes_of(record: Any) -> int:
    """The bytes that one record of this class takes."""
    return WORD * len(record._fields)


def job_bytes(head: Header) -> Field:
    """A `Job` with its slots, and a word for each task."""
    return (head.operands + EXTRA_SLOTS + head.task_count) * WORD + bytes_of(Job)


NEST_BYTES = bytes_of(EncodedNest) + 3 * bytes_of(Address)
HEADER_BYTES, BLOCK_BYTES, LOOP_BYTES, ENTRY_BYTES = map(
    bytes_of, (Header, BlockCalls, Loop, Entry)
)
