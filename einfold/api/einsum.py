"""One-shot calls with NumPy's signatures, served from two bounded caches."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import index
from typing import Any

import numpy as np

from einfold.api.blueprint import draw_up
from einfold.api.contraction import Contraction, require_array
from einfold.api.dispatch import stand_in_for, with_shapes
from einfold.api.intake import form_of
from einfold.api.placement import Device, as_arrays, common_device
from einfold.api.shortcuts import Shortcuts, with_shortcut
from einfold.errors import ArgumentError, EquationError, ShapeError
from einfold.executor.backend import ArrayForm
from einfold.options import Options, read_options
from einfold.planner.bind import bind
from einfold.planner.dtypes import DType, promote, read_dtype, require_cast, result_dtype
from einfold.planner.order.search import read_strategy
from einfold.planner.parse import Equation, parse, parse_interleaved

_CALLS_KEPT = 512
_MISSING: Any = object()
_TEXT = (str, bytes)

_shortcuts: dict[Hashable, Shortcuts] = {}
"""By equation and options, the shortcuts of the latest calls."""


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
        shortcuts = _shortcuts.get(key, ())
    except TypeError:  # Something cannot be hashed, such as a path in a list.
        key, shortcuts = None, ()
    for shortcut in shortcuts:
        result = shortcut(arrays)
        if result is not None:
            return result

    parsed, operands = read_call(equation, operands)
    options = {**options, "order": order, "casting": casting}
    if stand_in := stand_in_for(operands):
        return stand_in(parsed, operands, out, dtype, options)
    checked = read_options(options)
    checked = checked._replace(optimize=read_strategy(checked.optimize))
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
        if len(_shortcuts) >= _CALLS_KEPT:
            _shortcuts.clear()
        _shortcuts[key] = with_shortcut(shortcuts, learnt[0])
    return result


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sum products over paired axes, as `numpy.tensordot` does. It takes `einsum`'s options."""
    a, b = with_shapes((a, b))
    try:
        count = index(axes)
    except TypeError:
        try:
            a_axes, b_axes = axes
        except (TypeError, ValueError):
            raise ArgumentError("axes must be a count, or a pair of sequences of axes") from None
    else:
        if count < 0:
            raise ShapeError(f"axes={count} is negative")
        a_axes, b_axes = range(-count, 0), range(count)
    a_axes, b_axes = _read_axes(a_axes, a.ndim), _read_axes(b_axes, b.ndim)
    a_sizes, b_sizes = [a.shape[n] for n in a_axes], [b.shape[n] for n in b_axes]
    if a_sizes != b_sizes:
        raise ShapeError(
            f"axes {a_axes} of operand 0 have sizes {a_sizes}, "
            f"but axes {b_axes} of operand 1 have sizes {b_sizes}"
        )
    left = list(range(a.ndim))
    right = [a_axes[b_axes.index(n)] if n in b_axes else a.ndim + n for n in range(b.ndim)]
    output = [label for label in left + right if label not in a_axes]
    result = einsum(f"{_letters(left)},{_letters(right)}->{_letters(output)}", a, b, **options)
    return np.asarray(result) if isinstance(result, np.generic) else result


def transpose(a: Any, axes: Any = None) -> Any:
    """A view with its axes permuted, as `numpy.transpose` gives."""
    array = a if isinstance(a, np.ndarray) else with_shapes((a,))[0]  # A subclass stays one.
    order = range(array.ndim)[::-1] if axes is None else _read_axes(axes, array.ndim)
    if len(order) != array.ndim:
        raise ShapeError(f"axes {order} do not name all {array.ndim} axes of the operand")
    if not isinstance(a, np.ndarray) and stand_in_for([a]):
        return einsum(f"{_letters(range(a.ndim))}->{_letters(order)}", a)
    return array.transpose(tuple(order))


def read_call(equation: Any, operands: tuple[Any, ...]) -> tuple[Equation, tuple[Any, ...]]:
    """The equation and the operands of a call in either form."""
    if equation is _MISSING:
        raise EquationError("einsum needs an equation and at least one operand")
    if isinstance(equation, bytes):
        equation = equation.decode(errors="backslashreplace")
    if isinstance(equation, str):
        return parse(equation), operands
    return parse_interleaved((equation, *operands))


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
    return Contraction(draw_up(network, options, device, {}), forms)


def _dtype_with_out(arrays: Sequence[Any], out: Any, dtype: DType | None, casting: str) -> DType:
    """As in NumPy, `out` takes part in promotion, and must be castable both ways."""
    require_array(out)
    if dtype is None:
        dtypes = [array.dtype for array in arrays] or [out.dtype]
        dtype = promote([result_dtype(dtypes, None, "unsafe"), out.dtype])
    require_cast(out.dtype, dtype, casting, "out")
    return dtype


def _read_axes(axes: Any, rank: int) -> list[int]:
    try:
        given = [index(axis) for axis in axes] if hasattr(axes, "__iter__") else [index(axes)]
    except TypeError:
        raise ArgumentError(f"axes must be integers, not {axes!r}") from None
    if any(not -rank <= axis < rank for axis in given) or len({n % rank for n in given}) < len(
        given
    ):
        raise ShapeError(f"axes {given} are not distinct axes of an operand with {rank}")
    return [axis % rank for axis in given]


def _letters(labels: Sequence[int]) -> str:
    return "".join(chr(0x100 + label) for label in labels)
