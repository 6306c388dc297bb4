"""A contraction whose value may be past the range of its dtype."""

from typing import Any

from einfold.adapters.rescaling import contract_rescaled
from einfold.engine.arguments import MISSING, look_up_frozen, read_template, split_interleaved
from einfold.errors import ArgumentError
from einfold.options import FACTORS


def scaled_einsum(
    equation: Any = MISSING,
    *operands: Any,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    **options: Any,
) -> tuple[Any, int]:
    """`einsum` as `(mantissa, exponent)`, whose value is `mantissa * 2**exponent`.

    >>> mantissa, exponent = scaled_einsum("i,i->", [2.0**900], [2.0**900])
    >>> float(mantissa), exponent
    (0.5, 1801)

    No intermediate overflows or underflows as a whole. The largest magnitude in the mantissa is
    between 0.5 and 2, unless it is all zero. The options are `einsum`'s, apart from `out`, `alpha`
    and `beta`. Integers are contracted as float64.
    """
    for name in options.keys() & {"out", *FACTORS}:
        raise ArgumentError(f"scaled_einsum takes no {name}, as its result has a scale of its own")
    if not isinstance(equation, str | bytes):
        equation, operands = split_interleaved((equation, *operands))
    key, template = look_up_frozen(equation, dtype, order, casting, options)
    template = template or read_template(equation, dtype, order, casting, options, key)
    return contract_rescaled(template, operands)
