"""`draft(closure, arrays)`: plan a light product and run it, for any shapes, in one call.

The closure holds a `Pair`, and the Python function that counts the workers. Like a shortcut it
returns None for whatever the general path should handle, which includes a product that has
recurred often enough to earn a tuned plan. `planner.cpu.light` has the rules that both follow.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from einfold.executor.allocation import BYTES_WORTH_RECYCLING
from einfold.executor.cpu.kernels import objects
from einfold.executor.cpu.kernels.draft_programs import Method, Product, write_program
from einfold.executor.cpu.kernels.emit import Function, Word
from einfold.executor.cpu.kernels.entry import (
    decline_if,
    decline_unless_array,
    leave_if_failed,
    new_result,
)
from einfold.executor.cpu.kernels.objects import read_array, tuple_item
from einfold.executor.cpu.kernels.pairs import (
    AXIS_BYTES,
    FIRST,
    SECOND,
    Axis,
    Group,
    emit_groups,
    read_group,
)
from einfold.executor.cpu.records import WORD, Field, Kit, Pair, size_of
from einfold.planner.bind import MOST_AXES
from einfold.planner.cpu import light
from einfold.planner.cpu.machine import CYCLES_WORTH_WAKING

# A tuned plan takes about this many cycles to make, and saves up to a quarter of a draft's. Short
# products gain little in all, but are tuned after some tens of calls to shave the last microsecond.
_PLANNING_CYCLES, _SAVED_SHARE, _MOST_CALLS = 3_000_000, 4, 64
_TALLIES_BITS = 12
_MIXER = 0x1E3779B97F4A7C15  # Odd, with no pattern in its bits.


class _Tally(NamedTuple):
    """What a tuned plan would have saved so far. Products that collide start each other again."""

    digest: Field
    saved: Field


def emit_draft(module: ir.Module) -> None:
    emit_groups(module)
    _Draft(module).emit()


class _Draft:
    def __init__(self, module: ir.Module) -> None:
        self._f = f = Function(module, "draft", 2)
        self._closure, self._given = f.arguments
        self._words = read_array(f, tuple_item(f, self._closure, 0)).data
        self._pair = f.read(Pair, self._words)
        decline_if(f, objects.tuple_length(f, self._given).differs(2))
        self._arrays = tuple(tuple_item(f, self._given, position) for position in range(2))
        for array, rank in zip(self._arrays, (self._pair.first_rank, self._pair.second_rank)):
            decline_unless_array(f, array, rank)
        self._kit = self._find_kit()

    def emit(self) -> None:
        f, pair, kit = self._f, self._pair, self._kit
        # The kept groups lie in the order of a tiny result, fastest first.
        bounds = [(pair.second, pair.summed), (pair.first, pair.second), (pair.batch, pair.first)]
        groups, end = [], f.local(2 * MOST_AXES * AXIS_BYTES)
        for start, stop in (*bounds, (pair.summed, pair.end)):
            labels = self._words + start, self._words + stop
            groups.append(read_group(f, labels, self._arrays, kit.itemsize, end))
            end = groups[-1].end
            decline_if(f, end.equals(0))
        product, cycles = self._settle(*groups)
        self._tally(Group(groups[0].start, end), cycles)
        workers = self._workers(cycles)

        result = self._allocate(product)
        program = write_program(f, kit, product, cycles, workers)
        with f.when(program.equals(0)):
            f.call("Py_DecRef", result)
            decline_if(f, program.equals(0))
        failed = f.call("execute", program, self._given, 2, 0, result)
        f.call("free", program)
        leave_if_failed(f, failed, result)
        f.leave(f.call("einfold_array_or_scalar", result))

    def _find_kit(self) -> Kit:
        f, kits = self._f, self._pair.kits
        first, second = (read_array(f, array).dtype for array in self._arrays)
        found = f.variable(0)
        for at_kit in f.range(kits, kits + len(light.LIGHT_DTYPES) * size_of(Kit), size_of(Kit)):
            dtype = f.read(Kit, at_kit).dtype
            is_sought = dtype.differs(0) & found.value.equals(0)
            with f.when(is_sought), f.when(objects.is_same_dtype(f, first, dtype)):
                found.value = at_kit
        decline_if(f, found.value.equals(0) | objects.is_same_dtype(f, first, second).equals(0))
        return f.read(Kit, found.value)

    def _settle(
        self, second: Group, first: Group, batch: Group, summed: Group
    ) -> tuple[Product, Word]:
        """The product as `light.settle` has it, and its cycles."""
        f, kit = self._f, self._kit
        rows, columns, batches, terms = (g.volume(f) for g in (first, second, batch, summed))
        summed.sort(f, f.select(rows >= columns, FIRST, SECOND))
        count = rows * columns * terms
        nothing = Group(batch.end, batch.end)
        tiny = *nothing, *nothing, second.start, batch.end, FIRST, Method.SCALAR, count * batches
        chosen = list(map(f.variable, tiny))
        with f.when((count > light.TINY_TERMS) | (count * batches > light.TINY_TERMS)):
            a, b = self._side(first, FIRST, summed), self._side(second, SECOND, summed)
            decline_if(f, light.is_light(a, b, terms, batches, kit.lanes).equals(0))
            along_a = light.costs(a, columns, terms, kit.lanes, kit.parts)
            along_b = light.costs(b, rows, terms, kit.lanes, kit.parts)
            swaps = light.prefers_first(along_a, along_b)
            swapped: Any = *second, *first, SECOND, self._method(along_a), along_a.least * batches
            plain: Any = *first, *second, FIRST, self._method(along_b), along_b.least * batches
            for variable, yes, no in zip(chosen, (*batch, *swapped), (*batch, *plain)):
                variable.value = f.select(swaps, yes, no)
        *ends, left, method, cycles = (variable.value for variable in chosen)
        batch, row_axes, column_axes = map(Group, ends[::2], ends[1::2])
        return Product(batch, row_axes, column_axes, summed, left, method), cycles

    def _side(self, kept: Group, operand: int, summed: Group) -> light.Side:
        """An operand, whose kept axes are put in its order."""
        f, itemsize = self._f, self._kit.itemsize
        kept.sort(f, operand)
        runs = (group.run(f, operand, itemsize) for group in (kept, summed))
        return light.Side(kept.volume(f), *runs)

    def _method(self, costs: light.Costs) -> Word:
        f = self._f
        scatters = f.select(costs.transpose < costs.gather, Method.TRANSPOSE, Method.GATHER)
        return f.select(costs.copy.equals(costs.least), Method.COPY, scatters)

    def _tally(self, axes: Group, cycles: Word) -> None:
        """Decline once a tuned plan would have paid for itself."""
        f = self._f
        digest = f.variable(self._words + self._kit.dtype)
        for word in f.range(*axes, WORD):
            digest.value = (digest.value + f.load(word)) * _MIXER
            digest.value += digest.value // 2**32
        tallies = f.shared("tallies", size_of(_Tally) << _TALLIES_BITS)
        at_tally = tallies + digest.value // 2 ** (64 - _TALLIES_BITS) * size_of(_Tally)
        tally = f.read(_Tally, at_tally)
        saved = tally.saved * tally.digest.equals(digest.value)
        is_due = saved >= _PLANNING_CYCLES
        saved += cycles // _SAVED_SHARE + _PLANNING_CYCLES // _MOST_CALLS
        f.write(at_tally, _Tally(digest.value, f.select(is_due, 0, saved)))
        decline_if(f, is_due)

    def _workers(self, cycles: Word) -> Word:
        f = self._f
        workers = f.variable(1)
        with f.when(cycles >= CYCLES_WORTH_WAKING):
            allowed = f.call("PyObject_CallNoArgs", tuple_item(f, self._closure, 1))
            with f.when(allowed.equals(0)):
                f.leave(0)
            useful = cycles // CYCLES_WORTH_WAKING + 1
            workers.value = f.minimum(f.call("PyLong_AsLong", allowed), useful)
            f.call("Py_DecRef", allowed)
        counted: Word = workers.value
        return counted

    def _allocate(self, product: Product) -> Word:
        """The result, with the columns fastest. Its strides go into the axes too."""
        f, kit, rank = self._f, self._kit, self._pair.result_rank
        shape, strides = f.local(MOST_AXES * WORD), f.local(MOST_AXES * WORD)
        for place in f.range(0, rank * WORD, WORD):
            f.store(shape + place, 1)
            f.store(strides + place, kit.itemsize)
        nbytes = f.variable(kit.itemsize)
        for group in (product.columns, product.rows, product.batch):
            for at_axis in group.axes(f):
                axis = f.read(Axis, at_axis)
                f.store(shape + axis.result_axis * WORD, axis.size)
                f.store(strides + axis.result_axis * WORD, nbytes.value)
                f.store(f.fields(Axis, at_axis).result, nbytes.value)
                nbytes.value *= axis.size
        allocator = f.select(nbytes.value >= BYTES_WORTH_RECYCLING, self._pair.allocator, 0)
        return new_result(f, allocator, kit.dtype, rank, shape, strides)
