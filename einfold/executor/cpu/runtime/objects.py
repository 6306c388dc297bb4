"""Reading and making Python's and NumPy's objects, at the offsets in `internals`."""

from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu import internals
from einfold.executor.cpu.emit import I64, Function, Word
from einfold.native.words import WORD


class Array(NamedTuple):
    data: Word
    rank: Word
    shape: Word
    strides: Word
    dtype: Word
    flags: Word


def known_object(f: Function, name: str) -> Word:
    """One of the objects whose addresses the loader supplies."""
    if f"einfold_{name}" not in f.module.globals:
        ir.GlobalVariable(f.module, I64, f"einfold_{name}")
    return f.address_of(f"einfold_{name}")


def is_none(f: Function, instance: Word) -> Word:
    return instance.equals(known_object(f, "none"))


def has_type(f: Function, instance: Word, name: str) -> Word:
    """A subclass does not count."""
    return f.load(instance + internals.TYPE).equals(known_object(f, f"{name}_type"))


def read_array(f: Function, array: Word) -> Array:
    return Array(
        f.load(array + internals.DATA),
        f.load_int(array + internals.RANK),
        f.load(array + internals.SHAPE),
        f.load(array + internals.STRIDES),
        f.load(array + internals.DTYPE),
        f.load_int(array + internals.FLAGS),
    )


def new_array(
    f: Function,
    dtype: Word,
    rank: Word | int,
    shape: Word,
    strides: Word | int,
    data: Word | int = 0,
    flags: Word | int = 0,
) -> Word:
    """It takes over the reference to `dtype`, and is 0 if there was no memory."""
    array_type = known_object(f, "ndarray_type")
    return f.call("einfold_new_array", array_type, dtype, rank, shape, strides, data, flags, 0)


def length(f: Function, items: Word) -> Word:
    """Of a tuple or of `bytes`."""
    return f.load(items + internals.LENGTH)


def tuple_item(f: Function, items: Word, position: Word | int) -> Word:
    return f.load(items + internals.TUPLE_ITEMS + position * WORD)


def bytes_data(data: Word) -> Word:
    return data + internals.BYTES_DATA


def owned(f: Function, instance: Word) -> Word:
    f.call("Py_IncRef", instance)
    return instance


def leave_with_none(f: Function) -> None:
    f.leave(owned(f, known_object(f, "none")))
