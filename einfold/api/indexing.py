"""NumPy's indexing and joining functions, alike on every library's arrays and on traced values.

Each returns new arrays. A negative index counts from the end. One that is still out of range is
an error, or is clamped with `mode="clip"`, or wraps around with `mode="wrap"`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfold.adapters.arrays import as_arrays
from einfold.adapters.dispatch import run_graph
from einfold.engine.call import require_array
from einfold.engine.operands import is_stored, require_plain
from einfold.errors import ArgumentError, ShapeError, TraceError
from einfold.options import shown
from einfold.planner.dtypes import read_dtype, require_cast
from einfold.program.checks import integers
from einfold.program.functions import Function
from einfold.program.primitives import indexing, shapes
from einfold.program.promotion import number_as
from einfold.program.tracer import Tracer, as_array, form_of


def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    """The slices of `a` at `indices` along `axis`, or its elements if that is None."""
    return _into(out, "same_kind", *_apply(indexing.take, (a, indices), axis=axis, mode=mode))


def take_along_axis(arr: Any, indices: Any, axis: Any = -1, *, mode: str = "raise") -> Any:
    """In each lane along `axis`, the elements at that lane's indices."""
    return _apply(indexing.take_along_axis, (arr, indices), axis=axis, mode=mode)[0]


def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise") -> Any:
    """A copy of `arr` with `values` at `indices`. The last of repeated indices wins."""
    return _apply(
        indexing.put_along_axis, _with_values(arr, indices, values), axis=axis, mode=mode
    )[0]


def scatter_add(arr: Any, indices: Any, values: Any, axis: Any, *, mode: str = "raise") -> Any:
    """A copy of `arr` with `values` added at `indices`. Repeated indices all count."""
    return _apply(indexing.scatter_add, _with_values(arr, indices, values), axis=axis, mode=mode)[0]


def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    """The arrays joined along an axis that they have, or flattened and joined if that is None."""
    return _join(shapes.concatenate, arrays, axis, out, dtype, casting)


def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    """Arrays of one shape, joined along a new axis."""
    return _join(shapes.stack, arrays, axis, out, dtype, casting)


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    """The parts between the given positions along `axis`, or so many equal parts."""
    cuts = integers(indices_or_sections, "indices_or_sections")
    given = cuts if np.ndim(indices_or_sections) else cuts[0]
    return _apply(shapes.split, (ary,), indices_or_sections=given, axis=axis)


def _with_values(arr: Any, indices: Any, values: Any) -> tuple[Any, Any, Any]:
    """A Python integer must fit the array's dtype, as in NumPy."""
    if type(values) is int:
        values = number_as(values, form_of(as_array(arr)).dtype)
    return arr, indices, values


def _join(join: Any, arrays: Any, axis: Any, out: Any, dtype: Any, casting: str) -> Any:
    if not hasattr(arrays, "__getitem__") or getattr(arrays, "ndim", None) == 0:
        raise ArgumentError(f"arrays must be a sequence, not a {type(arrays).__name__}")
    dtype = getattr(out, "dtype", None) if dtype is None else read_dtype(dtype)
    joined = _apply(_joined, arrays, join=join, axis=axis, dtype=dtype, casting=casting)
    return _into(out, casting, *joined)


def _joined(*arrays: Any, join: Any, **keywords: Any) -> Any:
    return join(arrays, **keywords)


def _apply(function: Callable[..., Any], given: Sequence[Any], **keywords: Any) -> list[Any]:
    """A direct call is a program too, so it cannot differ from a traced one."""
    given = list(given)
    arrays = list(map(as_array, given))
    if Tracer in map(type, arrays):
        return _listed(function(*given, **keywords))
    try:
        hash(tuple(keywords.values()))
    except TypeError:
        raise ArgumentError(f"axis and mode must be single values, not {shown(keywords)}") from None
    # With its type in the key, an axis of 1.0 is not taken for 1.
    named = tuple([(name, value, type(value)) for name, value in keywords.items()])
    compiled = Function(_called, (function, named)).compiled_for(arrays)
    # Lists and numbers have no device of their own.
    return run_graph(compiled, arrays, [at for at, x in enumerate(arrays) if x is not given[at]])


def _called(function: Callable[..., Any], named: Sequence[Any], *inputs: Tracer) -> list[Tracer]:
    return _listed(function(*inputs, **{name: value for name, value, _ in named}))


def _listed(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def _into(out: Any, casting: str, result: Any) -> Any:
    if out is None:
        return result
    if isinstance(result, Tracer):
        raise TraceError("out= is not supported on a traced value")
    if not is_stored(out):
        require_array(out)
        require_plain(out, "out")
    result = as_arrays([result])[0]
    require_cast(result.dtype, out.dtype, casting, "the result")
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    out[...] = result
    return out
