"""Python's and NumPy's objects, by the layouts that every compiled NumPy extension relies on."""

from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.kernels.emit import I64, Function, Word
from einfold.executor.cpu.records import WORD, Field

IS_ALIGNED, IS_WRITEABLE = 0x100, 0x400
_HEAD = object.__basicsize__  # The type is its last word.


class Array(NamedTuple):
    """NumPy's `PyArrayObject`, after the head."""

    data: Field
    rank: Field
    shape: Field
    strides: Field
    base: Field
    dtype: Field
    flags: Field


def known_object(f: Function, name: str) -> Word:
    """One of the objects whose addresses the loader supplies."""
    if f"einfold_{name}" not in f.module.globals:
        ir.GlobalVariable(f.module, I64, f"einfold_{name}")
    return f.address_of(f"einfold_{name}")


def type_of(f: Function, instance: Word) -> Word:
    return f.load(instance + _HEAD - WORD)


def read_array(f: Function, array: Word) -> Array:
    fields = f.fields(Array, array + _HEAD)
    words = f.read(Array, array + _HEAD)
    return words._replace(rank=f.load_int(fields.rank), flags=f.load_int(fields.flags))


def is_same_dtype(f: Function, a: Word, b: Word) -> Word:
    """An unpickled dtype, such as numba gives its results, is another object than NumPy's own."""
    is_same = f.variable(a.equals(b))
    with f.when(a.differs(b)):
        is_same.value = (f.call("einfold_equivalent_dtypes", a, b) & 0xFF).differs(0)
    answer: Word = is_same.value
    return answer


def new_array(f: Function, dtype: Word, rank: Word | int, shape: Word, strides: Word | int) -> Word:
    """It takes over the reference to `dtype`, and is 0 if there was no memory."""
    array_type = known_object(f, "ndarray_type")
    return f.call("einfold_new_array", array_type, dtype, rank, shape, strides, 0, 0, 0)


def tuple_length(f: Function, items: Word) -> Word:
    return f.load(items + _HEAD)


def tuple_item(f: Function, items: Word, position: Word | int) -> Word:
    return f.load(items + tuple.__basicsize__ + position * WORD)


def leave_with(f: Function, instance: Word) -> None:
    f.call("Py_IncRef", instance)
    f.leave(instance)
