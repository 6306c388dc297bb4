"""The one-shot call, with NumPy's signature."""

from collections.abc import Hashable
from typing import Any

from einfold.adapters.dispatch import contract
from einfold.engine.arguments import MISSING, look_up_with_sizes, read_template, split_interleaved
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

    The interleaved form `einsum(a, [0, 1], b, [1, 2], [0, 2])` takes any hashable labels. The
    options are in the manual, in docs/api.md.
    """
    if not isinstance(equation, _TEXT):
        equation, operands = split_interleaved((equation, *operands))
    key: Hashable = equation
    if options or dtype is not None or order != "K" or casting != "safe":
        key = (equation, dtype, order, casting, *options.items())
    try:
        template = _template_for(key)
    except TypeError:  # Something cannot be hashed, such as `sizes` or a path in a list.
        key, template = look_up_with_sizes(equation, dtype, order, casting, options)
    if template is None:
        template = read_template(equation, dtype, order, casting, options, key)
    for fast_path in template.fast_paths:
        result = fast_path(operands, out)
        if result is not None:
            return result
    return contract(template, operands, out)
