"""This module reads the arguments of `compile` and `plan`, and has the engine order them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, Any

from einfold.adapters.arrays import as_arrays, as_constant, on_disk, unread_forms
from einfold.adapters.dispatch import contract, unlisted
from einfold.engine.arguments import read_call, template_of
from einfold.engine.call import call_of
from einfold.engine.compiled import Compiled
from einfold.engine.operands import Kind, is_sparse, leading_kind
from einfold.engine.pickled import read_state, write_state
from einfold.errors import ArgumentError, OptionError, ShapeError
from einfold.executor.backend import ArrayForm, dense_form
from einfold.executor.devices import common_device
from einfold.lazy import loading
from einfold.options import shown
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.order.search import read_options_and_strategy

if TYPE_CHECKING:
    from einfold.adapters.sparse.compiled import SparseCompiled


def unprepared(
    equation: Any,
    given: tuple[Any, ...],
    dtypes: Any,
    constants: Any,
    options: dict[str, Any],
    fits_device: bool = True,
) -> "Compiled | SparseCompiled":
    """The ordered contraction. It is lowered on its first call, or when its plan is read."""
    parsed, given = read_call(equation, given)
    given = tuple(on_disk(unlisted(given)))
    dtype = options.pop("dtype", None)
    checked = read_options_and_strategy(options)
    fixed = _read_positions(constants, len(parsed.terms))
    if fixed and not isinstance(equation, str | bytes):
        raise ArgumentError("constants need the equation as a string, not in the interleaved form")
    if fixed and len(fixed) + len(given) != len(parsed.terms):
        raise ShapeError(
            f"the equation has {len(parsed.terms)} operand(s), but {len(given)} were given "
            f"beside {len(fixed)} constant(s)"
        )

    if leading_kind(given) is Kind.TORCH:
        with loading():
            from einfold.adapters.torch.contractions import read_examples

        given, dtype, checked = read_examples(given, fixed.values(), dtype, checked)
    shapes = {at: operand for at, operand in enumerate(given) if is_shape(operand)}
    requested = None if dtype is None else read_dtype(dtype)
    shaped = {
        at: _read_shape(at, shape, shape_dtype)
        for (at, shape), shape_dtype in zip(shapes.items(), read_dtypes(dtypes, len(shapes), dtype))
    }
    if any(map(is_sparse, (*given, *fixed.values()))):
        examples = [shaped.get(at, x) for at, x in enumerate(given)]
        return _sparse().of(template_of(parsed, requested, checked), examples, fixed, contract)
    fixed = {at: as_constant(value, f"operand {at}") for at, value in fixed.items()}
    unread = unread_forms(given)
    arrays = as_arrays([0 if at in shapes or at in unread else x for at, x in enumerate(given)])
    first = call_of(arrays)
    forms = [shaped.get(at, form) for at, form in enumerate(first.forms)]
    for at, form in unread.items():
        forms[at] = dense_form(*form)
    for position in sorted(fixed):
        arrays.insert(position, fixed[position])
    first = first._replace(forms=tuple(forms), home=common_device(arrays))
    is_placed = not shapes or len(shapes) < len(given)
    return Compiled(parsed, requested, checked, first, fixed, fits_device, is_placed)


def state_of(compiled: "Compiled | SparseCompiled") -> dict[str, Any]:
    """What a pickle holds."""
    return write_state(compiled) if isinstance(compiled, Compiled) else compiled.state()


def from_state(state: Mapping[str, Any]) -> "Compiled | SparseCompiled":
    is_dense = "sparse_operands" not in state
    return read_state(state) if is_dense else _sparse().from_state(state, contract)


def where_constants_live(constants: Any) -> AbstractContextManager[Any]:
    """A context in which constants are read after the work that their library has queued."""
    if not isinstance(constants, Mapping) or leading_kind(constants.values()) is not Kind.TORCH:
        return nullcontext()
    with loading():
        from einfold.adapters.torch.memory import as_torch_would

    return as_torch_would(list(constants.values()))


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


def _read_positions(constants: Any, count: int) -> dict[int, Any]:
    if constants is None:
        return {}
    if not isinstance(constants, Mapping):
        raise ArgumentError("constants must map positions in the equation to arrays")
    for position in constants:
        if not isinstance(position, Integral) or not 0 <= int(position) < count:
            raise OptionError(
                f"constants has position {shown(position)}, but the operands are 0 to {count - 1}"
            )
    return {int(at): value for at, value in constants.items()}


def _sparse() -> "type[SparseCompiled]":
    with loading():
        from einfold.adapters.sparse.compiled import SparseCompiled

    return SparseCompiled
