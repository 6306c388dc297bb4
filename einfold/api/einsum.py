"""The one-shot call, with NumPy's signature, served from bounded caches."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from einfold.api.assembly import contraction_of
from einfold.api.blueprint import draw_up
from einfold.api.contraction import Contraction, require_array
from einfold.api.dispatch import stand_in_for, unlisted
from einfold.api.intake import form_of
from einfold.api.placement import Device, as_arrays, common_device
from einfold.api.recall import latest, learn, recall
from einfold.api.shortcuts import taking_numbers
from einfold.errors import EquationError
from einfold.executor.backend import ArrayForm
from einfold.executor.cpu.drafts import draft_for
from einfold.options import Options
from einfold.planner.bind import bind
from einfold.planner.dtypes import DType, promote, read_dtype, require_cast, result_dtype
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation, parse, parse_interleaved

_CALLS_KEPT = 512
_MISSING: Any = object()
_TEXT = (str, bytes)
_latest_for = latest.get  # A method of an imported name is bound afresh on every call.
_OPTIMIZING = {
    (None, "K", "safe", ("optimize", how)) for how in (True, False, "auto", "greedy", "optimal")
}


def einsum(
    equation: Any = _MISSING,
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
    # Four ways, the quickest first. The key's latest shortcuts need no parsing. A draft takes
    # light pairs of any shapes, and declines one that has earned a plan. Older shortcuts are found
    # by their operands' forms. The general way plans, and leaves a shortcut for the next call.
    is_plain = not options and dtype is None and order == "K" and casting == "safe"
    key: Hashable = equation
    arrays = operands
    try:
        if not isinstance(equation, _TEXT):
            key, arrays = _split_interleaved((equation, *operands))
        if out is not None:
            key, arrays = (key, "out"), (*arrays, out)
        if not is_plain:
            key = (key, dtype, order, casting, *options.items())
        shortcuts = _latest_for(key, ())
    except TypeError:  # Something cannot be hashed, such as a path in a list.
        key, shortcuts = None, ()
    for shortcut in shortcuts:
        result = shortcut(arrays)
        if result is not None:
            return result

    parsed, operands = read_call(equation, operands)
    is_pair = len(operands) == 2 and out is None and type(operands[0]) is np.ndarray
    if is_pair and (is_plain or _says_only_to_optimize(key)):
        draft = draft_for(parsed)
        if draft and (result := draft(operands)) is not None:
            return result
    if shortcuts and (result := recall(key, arrays)) is not None:
        return result

    options = {**options, "order": order, "casting": casting}
    if stand_in := stand_in_for(operands if out is None else (*operands, out)):
        return stand_in(parsed, operands, out, dtype, options)
    checked = read_options_and_strategy(options)
    given = as_arrays(operands)
    requested = None if dtype is None else read_dtype(dtype)
    if out is not None:
        requested = _dtype_with_out(given, out, requested, checked.casting)
    forms = tuple(map(form_of, given))
    find = _contraction.__wrapped__ if checked.is_watched else _contraction
    contraction = find(parsed, forms, requested, checked, common_device(given))
    result = contraction(*given, out=out)
    learnt = contraction._shortcuts if out is None else contraction._shortcuts_into
    if key is not None and learnt:
        learn(key, arrays, taking_numbers(learnt[0], arrays))
    return result


def read_call(equation: Any, operands: tuple[Any, ...]) -> tuple[Equation, tuple[Any, ...]]:
    """The equation and the operands of a call in either form."""
    if equation is _MISSING:
        raise EquationError("einsum needs an equation and at least one operand")
    if isinstance(equation, bytes):
        equation = equation.decode(errors="backslashreplace")
    if isinstance(equation, str):
        return parse(equation), unlisted(operands)
    return parse_interleaved((equation, *operands))


def _says_only_to_optimize(key: Any) -> bool:
    """NumPy's users pass `optimize` by habit, and a pair has only one order."""
    return key is not None and key[1:] in _OPTIMIZING


def _split_interleaved(arguments: tuple[Any, ...]) -> tuple[Hashable, tuple[Any, ...]]:
    """The label lists as a key, and the operands."""
    end = len(arguments) - len(arguments) % 2
    labels = (*arguments[1::2], *arguments[end:])
    if not set(map(type, labels)) <= {list, tuple}:
        raise TypeError  # Reading an iterator would use it up.
    return (end, *map(tuple, labels)), arguments[:end:2]


@lru_cache(maxsize=_CALLS_KEPT)
def _contraction(
    equation: Equation,
    forms: tuple[ArrayForm, ...],
    dtype: DType | None,
    options: Options,
    device: Device,
) -> Contraction:
    shapes, dtypes = [form.shape for form in forms], [form.dtype for form in forms]
    network = bind(equation, shapes, dtypes, dtype, options)
    return contraction_of(draw_up(network, options, device, {}), forms)


def _dtype_with_out(arrays: Sequence[Any], out: Any, dtype: DType | None, casting: str) -> DType:
    """As in NumPy, `out` takes part in promotion, and must be castable both ways."""
    require_array(out)
    if dtype is None:
        dtypes = [array.dtype for array in arrays] or [out.dtype]
        dtype = promote([result_dtype(dtypes, None, "unsafe"), out.dtype])
    require_cast(out.dtype, dtype, casting, "out")
    return dtype
