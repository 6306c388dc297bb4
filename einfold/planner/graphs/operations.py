"""Operations on buffers. A transpose, slice or broadcast is only an offset and strides here."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple, Protocol

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import SUM_PRODUCT, Semiring

SHORTEST_LOOP = 8
"""A shorter elementwise loop costs more in calls than a long strided one does in loads."""
STORED_SHARE = 16
"""Under a limit, avoiding a buffer of more than this share of it is worth any time."""
UNPACKING = {"dequantize8": "accumulate8", "dequantize4": "accumulate4"}
"""The second of each pair has one more operand, and adds its product with that to the result."""


class Home(Enum):
    """Where a buffer's memory is."""

    INPUT = auto()
    OUTPUT = auto()
    LITERAL = auto()
    """A number that is stored with the code."""
    SHARED = auto()
    """In the workspace."""
    PRIVATE = auto()
    """In the workspace, where each worker has one piece of it."""


class Buffer(NamedTuple):
    home: Home
    nbytes: int
    position: int = 0
    """Its number among the inputs or the outputs, or else its offset in bytes."""


class Access(NamedTuple):
    """The elements of a buffer that an operation reads or writes."""

    buffer: int
    offset: int
    strides: tuple[int, ...]
    """In bytes, for each of the operation's labels."""
    dtype: DType

    def nbytes(self, sizes: Sequence[int]) -> int:
        return self.dtype.itemsize * prod([n for n, stride in zip(sizes, self.strides) if stride])

    def footprint(self, sizes: Sequence[int]) -> Any:
        """It is equal for two accesses to the same elements, however their labels divide those."""
        axes = [(size, (stride,)) for stride, size in sorted(zip(self.strides, sizes)) if stride]
        return self.offset, self.dtype.itemsize, merged_axes(axes)


class Contraction(NamedTuple):
    terms: tuple[Labels, ...]
    pairings: tuple[Pairing, ...]
    semiring: Semiring = SUM_PRODUCT
    alpha: complex = 1
    adds: bool = False
    """Whether it adds to what the result holds."""
    precision: str = "highest"

    @property
    def is_scaled(self) -> bool:
        return self.alpha != 1 or self.adds


class Operation(NamedTuple):
    """A buffer may have several writers, which all come before any other reader."""

    function: Any
    """A `Contraction`, or an elementwise function: a ufunc, `"copy"`, `"cast"`, `"where"`, or one
    in `UNPACKING`. A ufunc reduces along the labels that its result lacks, and has that as its
    first operand too."""
    sizes: tuple[int, ...]
    """Of each label. None is 0 or 1."""
    operands: tuple[Access, ...]
    result: Access
    origin: int = 0
    """What its author knows it by."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*self.operands, self.result)

    @property
    def is_contraction(self) -> bool:
        return type(self.function) is Contraction

    @property
    def adds(self) -> bool:
        """Whether it adds up its terms onto what the result holds."""
        return self.function.adds if self.is_contraction else self.function in UNPACKING.values()

    @property
    def anonymous(self) -> "Operation":
        """It is equal for operations that one kernel can do, given addresses and factors."""
        function = self.function
        if self.is_contraction:
            function = function._replace(alpha=1, adds=function.is_scaled)
        *operands, result = (x._replace(buffer=0, offset=0) for x in self.accesses)
        return Operation(function, self.sizes, tuple(operands), result)


class Cut(NamedTuple):
    """An axis along which a group of operations is cut into pieces."""

    labels: Labels
    """Its label in each operation."""
    size: int
    extent: int
    """How much of it a piece covers. The last may cover less."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return divide_up(self.size, self.extent)


class Group(NamedTuple):
    """Operations that all run on one piece before any goes on to the next."""

    operations: tuple[Operation, ...]
    cuts: tuple[Cut, ...] = ()
    """Only the last has an extent above 1. With none, each operation runs whole."""
    workers: int = 1
    tasks: int = 1
    """The pieces are dealt into this many runs. Each has its own sums along the cuts."""

    def piece_sizes(self, position: int, is_last: bool = False) -> tuple[int, ...]:
        """The sizes of one operation's labels in a piece."""
        sizes = list(self.operations[position].sizes)
        for labels, size, extent in self.cuts:
            sizes[labels[position]] = (size % extent or extent) if is_last else extent
        return tuple(sizes)

    def sums_along_cuts(self, position: int) -> bool:
        strides = self.operations[position].result.strides
        return not all(strides[cut.labels[position]] for cut in self.cuts)


class Choice(NamedTuple):
    group: Group
    cycles: float
    nbytes: int
    """For its pieces and its partial sums."""


class Policy(Protocol):
    """How a device runs groups."""

    @property
    def alignment(self) -> int: ...

    @property
    def least_bytes(self) -> int:
        """A smaller buffer is no reason to join two operations."""

    @property
    def most_bytes(self) -> int | None:
        """If it is given, the plan tries to stay within this workspace, whatever time it takes."""

    @property
    def adds_in_memory(self) -> bool:
        """Whether each piece of a sum adds to the result, and not to a total in registers."""

    def choose(
        self, operations: tuple[Operation, ...], axes: Sequence[Labels], private: Collection[int]
    ) -> Choice:
        """An axis has a label in each operation. No other group touches the `private` buffers.
        Several operations with no cuts mean that they cannot be one group."""


LoopAxis = tuple[int, tuple[int, ...]]
"""A length, and a stride for each array."""


def merged_axes(axes: Sequence[LoopAxis]) -> list[LoopAxis]:
    """The fastest comes first. Neighbours that lie as one axis in every array become one."""
    merged: list[LoopAxis] = []
    for size, strides in axes:
        if merged and strides == tuple(merged[-1][0] * n for n in merged[-1][1]):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, strides))
    return merged
