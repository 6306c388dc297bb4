"""The one-shot call, with NumPy's signature."""

from collections.abc import Hashable
from typing import Any

from numpy import ndarray

from einfold.adapters.dispatch import contract, contract_scaled
from einfold.adapters.registry import functions
from einfold.adapters.traceable import is_traced, record
from einfold.engine.arguments import MISSING, look_up_frozen, read_template, split_interleaved
from einfold.engine.factors import read_factors
from einfold.engine.template import templates

_TEXT = (str, bytes)
_template_for = templates.get  # A method of an imported name is bound afresh on every call.


def einsum(
    equation: Any = MISSING,
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    **options: Any,
) -> Any:
    """Evaluate an equation as `numpy.einsum` does, in the best order that einfold can find.

    >>> einsum("ij,jk->ik", [[1, 2]], [[3], [4]])
    array([[11]])

    The interleaved form `einsum(a, [0, 1], b, [1, 2], [0, 2])` takes any hashable labels. With
    `alpha=1, beta=0, conjugate=()` it gives `alpha * product + beta * out`, with the operands at
    the positions in `conjugate` conjugated. The other options are in the manual, in docs/api.md.
    """
    if is_traced():
        options = {"out": out, "dtype": dtype, "order": order, "casting": casting, **options}
        return record("einsum", equation, *operands, **options)
    if not isinstance(equation, _TEXT):
        equation, operands = split_interleaved((equation, *operands))
    key: Hashable = equation
    factors = None
    if options or dtype is not None or order != "K" or casting != "safe":
        if "alpha" in options or "beta" in options:  # As parameters, they would slow every call.
            factors = read_factors(out, options.pop("alpha", 1), options.pop("beta", 0))
        # It has the types too, since `optimize=1` is refused but equals `optimize=True`.
        key = (equation, dtype, order, casting, *options.items(), *map(type, options.values()))
    try:
        template = _template_for(key)
    except TypeError:  # Something cannot be hashed, such as `sizes` or a path in a list.
        key, template = look_up_frozen(equation, dtype, order, casting, options)
    if template is None:
        template = read_template(equation, dtype, order, casting, options, key)
        if key and operands and type(operands[0]) is ndarray:  # It saves the new call a detour.
            template.add_direct_path()
    if factors:
        return contract_scaled(template, operands, out, factors)
    for fast_path in template.fast_paths:
        result = fast_path(operands, out)
        if result is not None:
            return result
    return contract(template, operands, out)


functions["einsum"] = einsum
