"""From the arguments of `compile` and `plan` to what the engine compiles."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from einfold.adapters.arrays import as_arrays
from einfold.adapters.dispatch import unlisted
from einfold.engine.arguments import read_call
from einfold.engine.call import call_of
from einfold.engine.compiled import Compiled
from einfold.errors import ArgumentError, OptionError, ShapeError
from einfold.executor.backend import Array, ArrayForm, dense_form
from einfold.executor.devices import common_device
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.order.search import read_options_and_strategy


def unprepared(
    equation: Any,
    given: tuple[Any, ...],
    dtypes: Any,
    constants: Any,
    options: dict[str, Any],
    fits_device: bool = True,
) -> Compiled:
    """It is lowered for the strides that it is first called with, or when its plan is read."""
    parsed, given = read_call(equation, given)
    given = unlisted(given)
    dtype = options.pop("dtype", None)
    checked = read_options_and_strategy(options)
    fixed = _read_constants(constants, len(parsed.terms))
    if fixed and not isinstance(equation, str | bytes):
        raise ArgumentError("constants need the equation as a string, not in the interleaved form")
    if checked.order == "A" and not all(array.flags.f_contiguous for array in fixed.values()):
        checked = checked._replace(order="C")
    if fixed and len(fixed) + len(given) != len(parsed.terms):
        raise ShapeError(
            f"the equation has {len(parsed.terms)} operand(s), but {len(given)} were given "
            f"beside {len(fixed)} constant(s)"
        )

    shapes = {at: operand for at, operand in enumerate(given) if is_shape(operand)}
    arrays = as_arrays([0 if at in shapes else operand for at, operand in enumerate(given)])
    first = call_of(arrays)
    forms = list(first.forms)
    for (at, shape), shape_dtype in zip(shapes.items(), read_dtypes(dtypes, len(shapes), dtype)):
        forms[at] = _read_shape(at, shape, shape_dtype)
    for position in sorted(fixed):
        arrays.insert(position, fixed[position])
    first = first._replace(forms=tuple(forms), home=common_device(arrays))
    requested = None if dtype is None else read_dtype(dtype)
    is_placed = not shapes or len(shapes) < len(given)
    return Compiled(parsed, requested, checked, first, fixed, fits_device, is_placed)


def is_shape(operand: Any) -> bool:
    return isinstance(operand, tuple) and all(isinstance(length, Integral) for length in operand)


def _read_shape(position: int, lengths: Sequence[Any], dtype: DType) -> ArrayForm:
    shape = tuple(map(int, lengths))
    if any(length < 0 for length in shape):
        raise ShapeError(f"operand {position} has shape {shape}, with a negative length")
    return dense_form(shape, dtype)


def read_dtypes(dtypes: Any, count: int, result: Any = None) -> list[DType]:
    """The dtypes of `count` bare shapes. Without `dtypes` they have the `result`'s, or float64."""
    if not isinstance(dtypes, list | tuple):
        return [read_dtype(result if dtypes is None else dtypes)] * count
    if len(dtypes) != count:
        raise OptionError(
            f"dtypes has {len(dtypes)} entries, for {count} operand(s) given as shapes"
        )
    return list(map(read_dtype, dtypes))


def _read_constants(constants: Any, count: int) -> dict[int, Array]:
    if constants is None:
        return {}
    if not isinstance(constants, Mapping):
        raise ArgumentError("constants must map positions in the equation to arrays")
    for position in constants:
        if not isinstance(position, Integral) or not 0 <= int(position) < count:
            raise OptionError(
                f"constants has position {position!r}, but the operands are 0 to {count - 1}"
            )
    arrays = as_arrays([constants.get(position, 0) for position in range(count)])
    return {int(position): arrays[position] for position in constants}
