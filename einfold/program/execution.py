"""Running a planned graph. A value is freed after its last use, or overwritten by its last user."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from einfold.errors import EinfoldError, OutOfMemoryError
from einfold.executor.backend import Array
from einfold.executor.interruption import look
from einfold.planner.dtypes import is_narrow_float
from einfold.planner.form import Form
from einfold.program.graph import Graph
from einfold.program.primitive import Machine, Primitive
from einfold.program.primitives.contracting import Contracting
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Ufunc
from einfold.program.primitives.shapes import Reshape, Transpose
from einfold.program.promotion import Cast


class Lifetimes:
    """Which values share memory, and when each is last used."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._forms, first = graph, graph.forms, len(graph.inputs)
        self.owners = list(range(first))
        """For each value, the value whose memory it may be a view of, or else itself."""
        self._is_whole = [True] * first
        self._last_use: dict[int, int] = {}
        for number, (primitive, operands, form) in enumerate(graph.steps, first):
            base = operands[0] if primitive.may_be_view else 0
            self.owners.append(self.owners[base] if primitive.may_be_view else number)
            self._is_whole.append(
                not primitive.may_be_view
                or (self._is_whole[base] and form.nbytes == self._forms[base].nbytes)
            )
            self._last_use |= dict.fromkeys(operands, number)
        self._last_use |= dict.fromkeys(graph.outputs, len(self.owners))
        self.ends = [0] * len(self.owners)
        """For each owner, the last use of it or of any view of it."""
        for number, use in self._last_use.items():
            self.ends[self.owners[number]] = max(self.ends[self.owners[number]], use)

    def freed_by(self, number: int) -> list[int]:
        return [n for n in set(self._operands(number)) if self._last_use[n] == number]

    def overwritten_by(self, number: int) -> int | None:
        """An operand that a ufunc can write its result to, which saves faulting in fresh pages."""
        operands, form = self._operands(number), self._forms[number]
        for n in operands:
            if (
                n >= len(self._graph.inputs)
                and self.ends[n] == number
                and self._forms[n] == form
                and all(other == n or self.owners[other] != n for other in operands)
            ):
                return n
        return None

    def copied_outputs(self) -> list[bool]:
        """Whether each output must be copied, to be a new, dense array that overlaps no other."""
        taken, copied = set(range(len(self._graph.inputs))), []
        for number in self._graph.outputs:
            copied.append(self.owners[number] in taken or not self._is_whole[number])
            if not copied[-1]:
                taken.add(self.owners[number])
        return copied

    def _operands(self, number: int) -> tuple[int, ...]:
        return self._graph.steps[number - len(self._graph.inputs)].operands


class _Instruction(NamedTuple):
    function: Callable[..., Array]
    operands: tuple[int, ...]
    out: int | None
    is_scalar: bool
    freed: list[int]


class Interpreter:
    """A planned graph with its functions ready. Any number of threads may run it at once."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        graph = without_casts_for_einsums(graph) if machine.arrays is np else graph
        needed = graph.uses
        forms, lifetimes = graph.forms, Lifetimes(graph)
        function, row_major = cache(partial(_function, machine)), _row_major_steps(graph)
        # CuPy works in row-major order, so it is slow in any other layout that an operand has.
        overwrites = machine.arrays is np
        self._as_array = machine.arrays.asarray
        self._outputs = list(zip(graph.outputs, lifetimes.copied_outputs()))
        self._instructions = [
            _Instruction(
                _skip
                if number not in needed and isinstance(primitive, Cast)
                else function(
                    "C" if number in row_major else "any",
                    primitive,
                    form,
                    *(forms[n] for n in operands),
                ),
                operands,
                lifetimes.overwritten_by(number)
                if overwrites and isinstance(primitive, Ufunc)
                else None,
                not form.shape and number in needed,
                lifetimes.freed_by(number),
            )
            for number, (primitive, operands, form) in enumerate(graph.steps, len(graph.inputs))
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, as new row-major arrays."""
        values = list(inputs)
        try:
            with np.errstate(all="ignore"):  # As silent as einsum, and as a GPU.
                for function, operands, out, is_scalar, freed in self._instructions:
                    if out is None:
                        values.append(function(*[values[n] for n in operands]))
                    else:
                        values.append(function(*[values[n] for n in operands], out=values[out]))
                    if is_scalar:
                        values[-1] = self._as_array(values[-1])
                    for number in freed:
                        values[number] = None
                    look()
            return [
                values[n].copy("C") if is_copied or not values[n].flags.c_contiguous else values[n]
                for n, is_copied in self._outputs
            ]
        except MemoryError as error:
            raise as_own_error(error) from None


def as_own_error(error: MemoryError) -> MemoryError:
    return error if isinstance(error, EinfoldError) else OutOfMemoryError(f"out of memory: {error}")


def without_casts_for_einsums(graph: Graph) -> Graph:
    """Einsums read past the safe casts that only they use, whose steps are left unused. The CPU's
    kernels convert as they read, and so need no copy."""
    forms, needed, casts = graph.forms, set(graph.outputs), {}
    for number, (primitive, operands, form) in enumerate(graph.steps, len(graph.inputs)):
        if isinstance(primitive, Cast) and np.can_cast(forms[operands[0]].dtype, form.dtype):
            casts[number] = operands[0]
        if not isinstance(primitive, Einsum) or primitive.may_be_view:
            needed.update(operands)
    casts = {number: operand for number, operand in casts.items() if number not in needed}
    steps = (
        step._replace(operands=tuple([casts.get(n, n) for n in step.operands]))
        for step in graph.steps
    )
    return graph._replace(steps=tuple(steps)) if casts else graph


def _skip(array: Array) -> None:
    """A step whose result nothing reads."""


def _row_major_steps(graph: Graph) -> set[int]:
    """The contractions whose layout reaches an output, or a reshape that merges axes. In any layout
    but C's, either would need a copy."""
    forms, inherited, found = graph.forms, set(graph.outputs), set()
    for number, step in reversed(list(enumerate(graph.steps, len(graph.inputs)))):
        if isinstance(step.primitive, Reshape) and step.primitive.merges(forms[step.operands[0]]):
            inherited.add(number)
        if number not in inherited or isinstance(step.primitive, Transpose):
            continue
        if not isinstance(step.primitive, Contracting):
            count = prod(step.form.shape)
            inherited.update(n for n in step.operands if prod(forms[n].shape) == count)
        elif not step.primitive.may_be_view:
            found.add(number)
    return found


def _function(
    machine: Machine, order: str, primitive: Primitive, result: Form, *operands: Form
) -> Callable[..., Array]:
    function = primitive.evaluate(machine._replace(order=order, dtype=result.dtype), *operands)
    if machine.arrays is np or not is_narrow_float(result.dtype):
        return function
    # Some of CuPy's functions, such as `where`, widen bfloat16.
    return lambda *arrays: function(*arrays).astype(result.dtype, copy=False)
