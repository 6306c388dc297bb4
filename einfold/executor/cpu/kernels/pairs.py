"""Reading two arrays as a product of labels, in machine code, for a draft."""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.kernels.emit import Function, Word
from einfold.executor.cpu.kernels.objects import read_array
from einfold.executor.cpu.records import WORD, Entry, Field, Label, size_of

_MOST_POSITIONS = 2**20  # Of a group. No product of three overflows.


class Axis(NamedTuple):
    """A label of size 2 or more. Strides are in bytes."""

    size: Field
    first: Field
    second: Field
    result: Field
    result_axis: Field


AXIS_BYTES = size_of(Axis)
FIRST, SECOND = (WORD * Axis._fields.index(name) for name in ("first", "second"))
"""Where an `Axis` has its stride in each operand."""


class Group(NamedTuple):
    """A table of `Axis` rows, the fastest first."""

    start: Word
    end: Word

    def axes(self, f: Function) -> Iterator[Word]:
        return f.range(self.start, self.end, AXIS_BYTES)

    def volume(self, f: Function) -> Word:
        return f.call("group_volume", *self)

    def sort(self, f: Function, operand: Word | int) -> None:
        """Order the axes by their strides in an operand. Equals keep their order."""
        f.call("sort_group", *self, operand)

    def run(self, f: Function, operand: Word | int, itemsize: Word) -> Word:
        """How many of the first positions are neighbours in an operand."""
        return f.call("group_run", *self, operand, itemsize)

    def tabulate(self, f: Function, table: Word, left: Word | int) -> Word:
        """Write an `Entry` for each position, with one operand on the left. Returns the end."""
        return f.call("tabulate_group", *self, table, left)


def read_group(
    f: Function, labels: tuple[Word, Word], arrays: tuple[Word, ...], itemsize: Word, into: Word
) -> Group:
    """Write the axes of some `Label`s, last label first. The group's end is 0 if the operands
    disagree, or have a size or a stride that no draft takes."""
    return Group(into, f.call("read_group", *labels, *arrays, itemsize, into))


def emit_groups(module: ir.Module) -> None:
    for emit in (_emit_read, _emit_volume, _emit_sort, _emit_run, _emit_tabulate):
        emit(module)


def _emit_read(module: ir.Module) -> None:
    f = Function(module, "read_group", 6)
    labels, labels_end, *arrays, itemsize, into = f.arguments
    end, volume = f.variable(into), f.variable(1)
    for done in f.range(0, labels_end - labels, size_of(Label)):
        label = f.read(Label, labels_end - done - size_of(Label))
        size, strides = f.variable(-1), [f.variable(0), f.variable(0)]
        for array, axis, stride in zip(arrays, label, strides):
            with f.when(axis >= 0):
                fields = read_array(f, array)
                length = f.load(fields.shape + axis * WORD)
                stride.value = f.load(fields.strides + axis * WORD)
                is_odd = (stride.value <= 0) | (stride.value & (itemsize - 1)).differs(0)
                disagrees = (size.value >= 0) & size.value.differs(length)
                with f.when(disagrees | length.equals(0) | ((length > 1) & is_odd)):
                    f.leave(0)
                size.value = length
        volume.value *= size.value
        with f.when((size.value > _MOST_POSITIONS) | (volume.value > _MOST_POSITIONS)):
            f.leave(0)
        with f.when(size.value > 1):
            first, second = (stride.value for stride in strides)
            f.write(end.value, Axis(size.value, first, second, 0, label.result))
            end.value += AXIS_BYTES
    f.leave(end.value)


def _emit_volume(module: ir.Module) -> None:
    f = Function(module, "group_volume", 2)
    volume = f.variable(1)
    for axis in Group(*f.arguments).axes(f):
        volume.value *= f.read(Axis, axis).size
    f.leave(volume.value)


def _emit_sort(module: ir.Module) -> None:
    f = Function(module, "sort_group", 3)
    start, end, operand = f.arguments
    for unsorted in Group(start, end).axes(f):
        for done in f.range(0, unsorted - start, AXIS_BYTES):
            later = unsorted - done
            earlier = later - AXIS_BYTES
            with f.when(f.load(earlier + operand) > f.load(later + operand)):
                rows = f.read(Axis, earlier), f.read(Axis, later)
                f.write(later, rows[0])
                f.write(earlier, rows[1])
    f.leave()


def _emit_run(module: ir.Module) -> None:
    f = Function(module, "group_run", 4)
    start, end, operand, itemsize = f.arguments
    run = f.variable(1)
    for axis in Group(start, end).axes(f):
        with f.when(f.load(axis + operand).differs(run.value * itemsize)):
            f.leave(run.value)
        run.value *= f.read(Axis, axis).size
    f.leave(run.value)


def _emit_tabulate(module: ir.Module) -> None:
    f = Function(module, "tabulate_group", 4)
    start, end, table, left = f.arguments
    right = left.equals(FIRST) * (SECOND - FIRST) + FIRST
    f.write(table, Entry(0, 0, 0, 0))
    filled = f.variable(size_of(Entry))
    for at_axis in Group(start, end).axes(f):
        axis, span = f.read(Axis, at_axis), filled.value
        steps = f.load(at_axis + left), f.load(at_axis + right), axis.result
        for row in f.range(table, table + span * (axis.size - 1), size_of(Entry)):
            moved = (offset + step for offset, step in zip(f.read(Entry, row), steps))
            f.write(row + span, (*moved, 0))
        filled.value = span * axis.size
    f.leave(table + filled.value)
