"""Running the indexing and joining functions on any library's arrays, or on traced values."""

from collections.abc import Callable, Sequence
from typing import Any

from einfold.adapters.arrays import as_arrays
from einfold.adapters.dispatch import run_graph
from einfold.engine.call import require_array
from einfold.engine.operands import is_stored, require_plain
from einfold.errors import ArgumentError, ShapeError, TraceError
from einfold.options import shown
from einfold.planner.dtypes import read_dtype, require_cast
from einfold.program.functions import Function
from einfold.program.promotion import number_as
from einfold.program.tracer import Tracer, as_array, form_of


def with_values(arr: Any, indices: Any, values: Any) -> tuple[Any, Any, Any]:
    """A Python integer must fit the array's dtype, as in NumPy."""
    if type(values) is int:
        values = number_as(values, form_of(as_array(arr)).dtype)
    return arr, indices, values


def join_arrays(join: Any, arrays: Any, axis: Any, out: Any, dtype: Any, casting: str) -> Any:
    if not hasattr(arrays, "__getitem__") or getattr(arrays, "ndim", None) == 0:
        raise ArgumentError(f"arrays must be a sequence, not a {type(arrays).__name__}")
    dtype = getattr(out, "dtype", None) if dtype is None else read_dtype(dtype)
    joined = apply_function(_joined, arrays, join=join, axis=axis, dtype=dtype, casting=casting)
    return into_out(out, casting, *joined)


def _joined(*arrays: Any, join: Any, **keywords: Any) -> Any:
    return join(arrays, **keywords)


def apply_function(
    function: Callable[..., Any], given: Sequence[Any], **keywords: Any
) -> list[Any]:
    """An untraced call is a program too, so it cannot differ from a traced one."""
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


def into_out(out: Any, casting: str, result: Any) -> Any:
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
