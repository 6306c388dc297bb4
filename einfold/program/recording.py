"""Tracing the function of a user, and checking the arguments of what was recorded."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from einfold.errors import ArgumentError, DTypeError, ShapeError, TraceError
from einfold.options import ByLabel
from einfold.planner.form import Form
from einfold.planner.order.search import read_options_and_strategy
from einfold.program.contracting import stands_for_tensor, tensor_levels
from einfold.program.graph import Closure, close, open_levels, variables
from einfold.program.primitives.contracting import require_stored
from einfold.program.promotion import astype, common_dtype, number_as
from einfold.program.pytree import PyTree, flatten
from einfold.program.spellings.wrappers import with_wrappers
from einfold.program.stored import Recording
from einfold.program.tracer import Tracer, as_array, as_numbers, form_of, is_weak


def require_function(fn: Any) -> None:
    if not callable(fn):
        raise ArgumentError(f"a function is needed, not a {type(fn).__name__}")


def traced(
    fn: Callable[..., Any],
    arguments: PyTree,
    leaves: Sequence[Any],
    forms: Sequence[Form],
) -> tuple[Closure, PyTree]:
    """Call `fn` with a variable of each form in the place of each leaf."""
    require_function(fn)
    return with_wrappers(partial(_traced_once, fn, arguments, leaves, forms))


def _traced_once(
    fn: Callable[..., Any], arguments: PyTree, leaves: Sequence[Any], forms: Sequence[Form]
) -> tuple[Closure, PyTree]:
    level, inputs = variables(forms)
    for variable, leaf in zip(inputs, leaves):
        variable.is_weak = is_weak(leaf)
    outputs: list[Any] = []
    open_levels.add(level)
    if any(map(stands_for_tensor, leaves)):
        tensor_levels.add(level)
    try:
        results = flatten(fn(*arguments.filled(iter(inputs))), outputs, is_result=True)
    finally:
        open_levels.remove(level)
        tensor_levels.discard(level)
    return close(level, inputs, outputs), results


def record(fn: Callable[..., Any], arguments: PyTree, leaves: Sequence[Any]) -> Recording:
    """`traced`, for a function that must stand alone. A leaf needs only a shape and a dtype, as
    a handle has. The constants may be other libraries' arrays."""
    forms = [
        form_of(x if isinstance(getattr(x, "dtype", None), np.dtype) else as_numbers(x))
        for x in leaves
    ]
    (graph, captured), results = traced(fn, arguments, leaves, forms)
    if Tracer in map(type, captured):
        raise TraceError("a program cannot use a value of another trace; make that an argument")
    return Recording(graph, captured, arguments, results)


def fitted(given: Any, form: Form, position: int) -> Any:
    """An input, which must have the form it was traced with. A Python number is cast to it."""
    if is_weak(given):
        kind = type(as_array(given).dtype.type().item())
        if common_dtype(form.dtype, kind) == form.dtype:
            given = (astype if isinstance(given, Tracer) else number_as)(given, form.dtype)
    array = as_array(given)
    require_form(form_of(array), form, position)
    return array


def require_form(given: Form, form: Form, position: int) -> None:
    if given != form:
        error = ShapeError if given.shape != form.shape else DTypeError
        raise error(f"input {position} is {given}, but the program was traced for {form}")


def read_defaults(options: Mapping[str, Any]) -> ByLabel:
    """The options of a whole program."""
    if not options:
        return ByLabel()
    require_stored(options)
    checked = read_options_and_strategy(options)
    if not isinstance(checked.optimize, str | bool):
        raise ArgumentError("a whole program takes only a strategy's name or a bool as optimize")
    names = [*options, *["max_size"] * (checked.max_size is not None)]  # `optimize` can set it.
    return ByLabel((name, getattr(checked, name)) for name in names)
