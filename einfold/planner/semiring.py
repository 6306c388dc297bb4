"""What "sum" and "product" stand for."""

from math import inf
from typing import NamedTuple


class Semiring(NamedTuple):
    """Two operations, by the names of their NumPy and CuPy ufuncs, and their neutral elements."""

    name: str
    add: str
    multiply: str
    zero: float
    """An empty sum."""
    one: float
    takes_no_negatives: bool = False
    """A negative factor turns the largest term into the smallest, so no step could sum early."""


SUM_PRODUCT = Semiring("sum-product", "add", "multiply", 0, 1)
SEMIRINGS = {
    semiring.name: semiring
    for semiring in (
        SUM_PRODUCT,
        Semiring("max-plus", "maximum", "add", -inf, 0),
        Semiring("min-plus", "minimum", "add", inf, 0),
        Semiring("max-times", "maximum", "multiply", 0, 1, takes_no_negatives=True),
        Semiring("log", "logaddexp", "add", -inf, 0),
    )
}
