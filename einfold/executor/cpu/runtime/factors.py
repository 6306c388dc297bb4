"""Reading a call's alpha and beta from Python's numbers."""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import ADD, SCALE_AND_ADD, STORE, Factors
from einfold.executor.cpu.runtime import objects

_DOUBLE = ir.DoubleType()


def emit_read_factors(module: ir.Module) -> None:
    """`read_factors(pair, parts, factors)` fills the record, and returns whether it could. It
    takes only what leaves the dtype as it is: `int` and `float`, and for two parts `complex`."""
    f = Function(module, "read_factors", 3)
    pair, parts, at_factors = f.arguments
    fields = f.fields(Factors, at_factors)
    with f.when(parts.equals(0)):
        f.leave(0)

    def read(position: int, at_real: Word, at_imaginary: Word) -> tuple[Word, Word]:
        """Whether the number is 0, and whether it is 1."""
        number = objects.tuple_item(f, pair, position)
        is_real = objects.has_type(f, number, "float") | objects.has_type(f, number, "int")
        with f.when((is_real | objects.has_type(f, number, "complex") & (parts > 1)).equals(0)):
            f.leave(0)
        real = f.intrinsic("PyComplex_RealAsDouble", _DOUBLE, [number.value])
        with f.when(f.call("PyErr_Occurred")):  # An integer past the range of a float.
            f.call("PyErr_Clear")
            f.leave(0)
        imaginary = f.intrinsic("PyComplex_ImagAsDouble", _DOUBLE, [number.value])
        f.store(at_real, real)
        f.store(at_imaginary, imaginary)
        is_zero, is_one, has_one_part = (
            f.word(f.ir.fcmp_ordered("==", part, _DOUBLE(value)))
            for part, value in ((real, 0.0), (real, 1.0), (imaginary, 0.0))
        )
        return is_zero & has_one_part, is_one & has_one_part

    _, is_one = read(0, fields.alpha, fields.alpha_imaginary)
    f.store(fields.has_alpha, is_one.equals(0))
    is_zero, is_one = read(1, fields.beta, fields.beta_imaginary)
    f.store(fields.first_write, f.select(is_zero, STORE, f.select(is_one, ADD, SCALE_AND_ADD)))
    f.leave(1)
