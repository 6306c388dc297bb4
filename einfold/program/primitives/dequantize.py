"""Reading weights that are stored as small integers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from einfold.errors import DTypeError
from einfold.executor.backend import Array
from einfold.planner.dtypes import require_cast
from einfold.planner.form import Form
from einfold.program.checks import broadcast_shapes, same_dtype
from einfold.program.primitive import Linear, Machine
from einfold.program.primitives.elementwise import Elementwise
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer

BITS = (8, 4)


@dataclass(frozen=True)
class Dequantize(Elementwise, Linear):
    """`scales * level + offsets`, where the level is a byte of the codes. With 4 bits it is
    that byte's upper half where `halves` is true, and else its lower."""

    bits: int

    arity = 4

    def infer(self, codes: Form, halves: Form, scales: Form, offsets: Form) -> Form:
        dtype = same_dtype(scales, offsets)
        require_cast(halves.dtype, np.dtype(bool), "no", "the choice of halves")
        if self.bits not in BITS or codes.dtype != np.uint8 or dtype.char not in "fd":
            raise DTypeError(f"{self.name} needs 8 or 4 bits of uint8, and float32 or float64")
        return Form(broadcast_shapes(*(x.shape for x in (codes, halves, scales, offsets))), dtype)

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        return 3 * super().cost(result, *operands)[0], 3 * result.nbytes

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        def dequantize(codes: Array, halves: Array, scales: Array, offsets: Array) -> Array:
            shifts = halves * np.uint8(8 - self.bits)
            return (codes >> shifts & np.uint8(2**self.bits - 1)) * scales + offsets

        return dequantize

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        return (
            self(*operands[:2], cotangent, astype(0, cotangent.dtype))
            if position == 2
            else cotangent
        )
