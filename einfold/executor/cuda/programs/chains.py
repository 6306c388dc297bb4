"""A group of operations as one kernel, which takes sizes and strides as arguments."""

import struct
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.executor.cuda.definitions import arithmetic
from einfold.executor.cuda.factors import NO_FACTORS, pack_factors
from einfold.executor.cuda.programs.expressions import HELPERS, TYPES, definition
from einfold.executor.cuda.source import Source
from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.types import number_of
from einfold.planner.dtypes import working_dtype
from einfold.planner.graphs.operations import Access, Group, Home, LoopAxis, Operation, merged_axes
from einfold.planner.graphs.registers import THREADS
from einfold.planner.graphs.storage import Placed

_ELEMENTS_HELD, _MOST_ARRAYS_HELD = 4, 6  # By a thread. More pointers would not fit its registers.


class ChainKernel(NamedTuple):
    source: Source
    arrays: list[Access]
    """Its argument starts with their addresses."""
    rest: bytes
    blocks: int


def factors_of(contraction: Operation) -> bytes:
    function, dtype = contraction.function, working_dtype(contraction.result.dtype)
    given = np.array((function.alpha, int(function.adds)), dtype)
    return pack_factors(given) if function.is_scaled else NO_FACTORS


def chain_kernel(group: Group, placed: Placed) -> ChainKernel:
    chain = _Chain(group, placed)
    axes = [
        (cut.size, tuple(array.strides[n] for array in chain.arrays))
        for n, cut in reversed(list(enumerate(group.cuts)))
    ]
    if chain.sum is not None:
        return _reduction(chain, chain.sum, axes, group, placed)
    count, loops = _loops(axes, chain)
    source = Source("elementwise.cu", chain.definitions(count, len(loops)), is_general=False)
    blocks = divide_up(count, chain.held * THREADS)
    return ChainKernel(source, chain.arrays, _packed([count], loops), blocks)


def _reduction(
    chain: "_Chain", total: Operation, axes: Sequence[LoopAxis], group: Group, placed: Placed
) -> ChainKernel:
    outputs, kept = _loops([axis for axis in axes if axis[1][-1]], chain)
    terms, summed = _loops([axis for axis in axes if not axis[1][-1]], chain)
    lanes, splits = group.workers, group.tasks
    lane_step = THREADS // lanes if axes[0][1][-1] else 1
    split_stride = placed.buffers[total.result.buffer].nbytes // splits
    rest = _packed([outputs, terms, lanes, lane_step, splits, split_stride], [*kept, *summed])
    rest += struct.pack("q", total.function.is_scaled)
    rest += bytes((8 * len(chain.arrays) + len(rest)) % 16) + factors_of(total)
    lines = (
        arithmetic(number_of(total.result.dtype), total.function.semiring),
        f"constexpr int SUMMED_RANK = {len(summed)};",
        chain.definitions(outputs * terms, len(kept)),
    )
    source = Source("reduction.cu", "\n".join(lines), is_general=False)
    return ChainKernel(source, chain.arrays, rest, divide_up(outputs, THREADS // lanes) * splits)


def _loops(axes: Sequence[LoopAxis], chain: "_Chain") -> tuple[int, list[LoopAxis]]:
    """How many elements the axes cover, and at least one loop for them."""
    loops = merged_axes(axes) or [(1, (0,) * len(chain.arrays))]
    return prod(size for size, _ in loops), loops


def _packed(numbers: Sequence[int], loops: Sequence[LoopAxis]) -> bytes:
    words = [*numbers, *(word for size, strides in loops for word in (size, *strides))]
    return struct.pack(f"{len(words)}q", *words)


class _Chain:
    """The statements that take one element through a group's operations."""

    def __init__(self, group: Group, placed: Placed) -> None:
        self.arrays: list[Access] = []
        """With a stride for each cut. A sum's result comes last."""
        self.sum: Operation | None = None
        self._members: list[str] = []
        self._reads: list[str] = []
        self._steps: list[str] = []
        self._variables: dict[Any, str] = {}  # The one that holds what is in each place.
        stores, term = {}, ""
        for at, operation in enumerate(group.operations):
            *operands, result = (
                x._replace(strides=tuple(x.strides[cut.labels[at]] for cut in group.cuts))
                for x in operation.accesses
            )
            names = list(map(self._variable, operands))
            if operation.is_contraction:
                self.sum, term = operation._replace(result=result), " * ".join(names)
                continue
            function = getattr(operation.function, "__name__", operation.function)
            self._steps.append(definition(f"y{at}", function, result, operands, self._variables))
            self._variables[result] = f"y{at}"
            if placed.buffers[result.buffer].home is not Home.PRIVATE:
                stores[result.buffer] = result, f"y{at}"  # In place, only the last value counts.
        self._steps += [f"{self._element(access)} = {name};" for access, name in stores.values()]
        if self.sum is not None:
            self._steps.append(f"return {term};")
            self.arrays.append(self.sum.result)
        self.held = _ELEMENTS_HELD if len(self.arrays) <= _MOST_ARRAYS_HELD else 1

    def definitions(self, count: int, rank: int) -> str:
        """Those that chain.cuh asks for."""
        returned = "void" if self.sum is None else "Value"
        largest = max([count, *(abs(n) for array in self.arrays for n in array.strides)])
        stride = "int" if largest < 2**31 else "long long"  # A GPU has 32-bit multipliers.
        lines = [
            HELPERS,
            f"constexpr int ARRAYS = {len(self.arrays)}, RANK = {rank};",
            f"constexpr int THREADS = {THREADS}, HELD = {self.held};",
            f"using Stride = {stride}; using Index = unsigned {stride};",
            f"struct Inputs {{ {' '.join(self._members)} }};",
            *("DEVICE void read(Inputs& in, char* const* at) {", *self._reads, "}"),
            *(
                f"DEVICE {returned} compute(const Inputs& in, char* const* at) {{",
                *self._steps,
                "}",
            ),
        ]
        return "\n".join(lines)

    def _variable(self, access: Access) -> str:
        if access not in self._variables:
            name = f"x{len(self._members)}"
            self._members.append(f"{TYPES[access.dtype.name]} {name};")
            self._reads.append(f"in.{name} = {self._element(access)};")
            self._variables[access] = f"in.{name}"
        return self._variables[access]

    def _element(self, access: Access) -> str:
        if access not in self.arrays:
            self.arrays.append(access)
        return f"*({TYPES[access.dtype.name]}*)at[{self.arrays.index(access)}]"
