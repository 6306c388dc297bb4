"""Reading a call's signature from its arrays. `executor.cpu.plans` has the format."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from einfold.executor.cpu import internals
from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.runtime import objects
from einfold.native.words import WORD

_MULTIPLIER = 0x1E3779B97F4A7C15  # Odd, and from the golden ratio, so that near words hash apart.


def emit_signatures(module: ir.Module) -> None:
    """Three functions that take the tuple of operands, `out` or None, whether the call has alpha
    and beta, and then:

    - `has_signature(..., signature)`, which returns whether they have it;
    - `hash_signature(..., seed)`, which returns 0 if they have none;
    - `new_signature(...)`, which returns it as `bytes`, or 0.
    """
    f = Function(module, "has_signature", 4)
    expected = f.variable(objects.bytes_data(f.arguments[3]))
    for word in _words(f, f.leave):  # Each count comes before what it counts, so none is overrun.
        with f.when(word.differs(f.load(expected.value))):
            f.leave(0)
        expected.value += WORD
    f.leave(1)

    f = Function(module, "hash_signature", 4)
    mixed = f.variable(f.arguments[3])
    for word in _words(f, f.leave):
        mixed.value = (mixed.value + word) * _MULTIPLIER
    f.leave(mixed.value | 1)

    f = Function(module, "new_signature", 3)
    nbytes = f.variable(0)
    for _ in _words(f, f.leave):
        nbytes.value += WORD
    made = f.call("PyBytes_FromStringAndSize", 0, nbytes.value)
    with f.when(made):
        cursor = f.variable(objects.bytes_data(made))
        for word in _words(f, f.leave):
            f.store(cursor.value, word)
            cursor.value += WORD
    f.leave(made)


def hash_dtypes(f: Function, arrays: Word, out: Word, seed: Word) -> Word:
    """A hash of the dtypes alone of a call that has a signature."""
    mixed = f.variable(seed)

    def mix(array: Word) -> None:
        code = f.load(objects.read_array(f, array).dtype + internals.DTYPE_CODE)
        mixed.value = (mixed.value + code) * _MULTIPLIER

    for position in f.range(0, objects.length(f, arrays)):
        mix(objects.tuple_item(f, arrays, position))
    with f.when(objects.is_none(f, out).equals(0)):
        mixed.value += 1
        mix(out)
    hashed: Word = mixed.value
    return hashed


def _words(f: Function, reject: Callable[[], None]) -> Iterator[Word]:
    """Only plain, aligned NumPy arrays have a signature, and `out` must be writeable."""
    arrays, out, is_scaled = f.arguments[:3]
    count, has_out = objects.length(f, arrays), objects.is_none(f, out).equals(0)
    yield count
    yield has_out + is_scaled * 2
    for position in f.range(0, count + has_out):
        given, flags = f.variable(out), f.variable(internals.IS_ALIGNED | internals.IS_WRITEABLE)
        with f.when(position < count):
            given.value, flags.value = objects.tuple_item(f, arrays, position), internals.IS_ALIGNED
        with f.when(objects.has_type(f, given.value, "ndarray").equals(0)):
            reject()
        array = objects.read_array(f, given.value)
        with f.when((array.flags & flags.value).differs(flags.value)):
            reject()
        yield f.load(array.dtype + internals.DTYPE_CODE)
        yield array.rank
        for numbers in (array.shape, array.strides):
            for axis in f.range(0, array.rank * WORD, WORD):
                yield f.load(numbers + axis)
