"""A step's dtypes and semiring, as records that compiled code can read."""

from functools import cache
from typing import NamedTuple

from einfold.planner.dtypes import DType
from einfold.planner.lowering import Tensor
from einfold.planner.semiring import SEMIRINGS, SUM_PRODUCT, Semiring


class Number(NamedTuple):
    """A dtype, as a tensor is stored in it. It is `NUMBERS[code]`."""

    code: int
    name: str
    kind: str
    """NumPy's letter for it."""
    itemsize: int
    is_conjugated: bool = False
    """Whether the values are the conjugates of those in memory. That is one more conversion."""

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("f", "c")

    @property
    def real_bytes(self) -> int:
        """The size of a float, or of each part of a complex number. It is 0 for other kinds."""
        return self.itemsize // (2 if self.kind == "c" else 1) if self.is_inexact else 0

    @property
    def working(self) -> "Number":
        """What sums and intermediates are kept as."""
        return NUMBERS[_FLOAT32] if self.is_half else self

    @property
    def is_half(self) -> bool:
        return self.real_bytes == 2

    def is_converted_to(self, value: "Number") -> bool:
        """Whether a kernel that computes in `value` converts it. It widens all under 4 bytes."""
        return self != value or value.itemsize < 4


_PLAIN = [
    ("float32", "f", 4),
    ("float64", "f", 8),
    ("float16", "f", 2),
    ("bfloat16", "f", 2),
    ("complex64", "c", 8),
    ("complex128", "c", 16),
    ("bool", "b", 1),
    *((f"int{8 * itemsize}", "i", itemsize) for itemsize in (1, 2, 4, 8)),
    *((f"uint{8 * itemsize}", "u", itemsize) for itemsize in (1, 2, 4, 8)),
]
_FIELDS = [(*each, False) for each in _PLAIN] + [(*n, True) for n in _PLAIN if n[1] == "c"]
NUMBERS = tuple(Number(code, *fields) for code, fields in enumerate(_FIELDS))
_FLOAT32 = 0
_MAX_PLUS = SEMIRINGS["max-plus"]
# Per term, in float32 and in float64, counted in the compiled kernels.
_INSTRUCTIONS = {"maximum": (2, 5), "minimum": (2, 5), "logaddexp": (9, 45)}


@cache
def number_of(dtype: DType, is_conjugated: bool = False) -> Number:
    wanted = dtype.name, is_conjugated and dtype.kind == "c"
    return next(each for each in NUMBERS if (each.name, each.is_conjugated) == wanted)


def stored_as(tensor: Tensor) -> Number:
    return number_of(tensor.dtype, tensor.is_conjugated)


class Rounding(NamedTuple):
    """What the option `precision` allows. Sums are never kept in less than float32."""

    to_tf32: bool
    """Whether the factors of a matrix product in float32 may be rounded to TF32."""
    to_half: bool
    """Whether intermediates may be stored in a result's float16 or bfloat16. That halves their
    traffic, and lets the steps that read them use the tensor cores at their full rate."""

    @staticmethod
    def of(precision: str) -> "Rounding":
        return Rounding(precision == "tf32", precision == "half")


class Types(NamedTuple):
    """The dtypes of a step's tensors in memory, and the dtype and semiring that it computes in."""

    value: Number
    left: Number
    right: Number | None
    """A sum or a copy has one input, and None here."""
    result: Number
    semiring: Semiring = SUM_PRODUCT
    tf32: bool = False
    """Whether factors may be rounded to TF32: the caller allows it, or both have half precision,
    which TF32 holds exactly."""
    is_scaled: bool = False
    """Whether the result becomes `alpha * sum + beta * result`."""

    def stored(self, side: int) -> Number:
        """The dtype of `LEFT`, `RIGHT` or `RESULT`. The left input stands for a missing right."""
        return (self.left, self.right or self.left, self.result)[side - 1]

    def itemsize(self, side: int) -> int:
        return 0 if side == 2 and self.right is None else self.stored(side).itemsize

    def for_one_term(self) -> "Types":
        """Of one term, the logarithm of the sum is the greatest, and that is quicker to find."""
        return self._replace(semiring=_MAX_PLUS) if self.semiring.add == "logaddexp" else self

    def for_partial_sums(self) -> "Types":
        """They are neither rounded nor scaled."""
        return self._replace(result=self.value, is_scaled=False)

    @property
    def converted(self) -> Number:
        """The dtype of those tensors that are not stored as `value`, if there are any. A general
        kernel converts one such dtype."""
        for each in (self.result, self.left):
            if each != self.value:
                return each
        return self.stored(2)

    @property
    def multiplies_halves(self) -> bool:
        """Whether tensor cores can take both inputs in half precision, as they are stored."""
        return self.left.is_half and self.left == self.right and self.value == self.left.working

    @property
    def is_sum_product(self) -> bool:
        return self.semiring.add == "add"

    @property
    def register_bytes(self) -> int:
        """The size of a value in registers and shared memory, where none is narrower than 4."""
        return max(self.value.itemsize, 4)

    @property
    def sum_bytes(self) -> int:
        """The size of a running sum, which in `log` is two values."""
        return self.register_bytes * (2 if self.semiring.add == "logaddexp" else 1)

    @property
    def instructions(self) -> int:
        """What it takes to add one product to a sum."""
        if self.is_sum_product:
            return 4 if self.value.kind == "c" else 1
        return _INSTRUCTIONS[self.semiring.add][self.value.real_bytes == 8]

    @property
    def loses_digits(self) -> bool:
        """Whether a long sum must be made of short ones."""
        return self.value.real_bytes == 4 and self.semiring.add in ("add", "logaddexp")
