"""A traced function as an object that can be called, stored and sent."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from einfold.api.routine import Routine, open_levels
from einfold.errors import ArgumentError, DTypeError, ProgramError, ShapeError, TraceError
from einfold.executor.devices import move
from einfold.options import ByLabel
from einfold.planner.form import Form
from einfold.planner.order.search import read_options_and_strategy
from einfold.program.graph import Closure, close, variables
from einfold.program.nests import Nest, flatten
from einfold.program.primitives.einsum import require_stored
from einfold.program.promotion import astype, common_dtype, number_as
from einfold.program.render import render
from einfold.program.stored import Stored, from_document, to_document
from einfold.program.tracer import Tracer, as_array, as_numbers, form_of, is_weak


class Program:
    """A function of arrays as a graph, for fixed shapes and dtypes. Make one with `trace`."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._routine = Routine(stored.graph, stored.constants)

    @classmethod
    def trace(cls, fn: Callable[..., Any], *arrays: Any) -> Self:
        """Call `fn` once, on stand-ins with the shapes and dtypes of `arrays`, and record what it
        does. Any other array that it uses is copied into the program."""
        leaves: list[Any] = []
        arguments = flatten(arrays, leaves)
        stored = record(fn, arguments, leaves)
        return cls(stored._replace(constants=tuple(x.copy() for x in stored.constants)))

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Run where the arrays live. The options go to each einsum that did not set them."""
        graph, _, arguments, results = self._stored
        leaves = arguments.leaves_of(arrays, "the program's arguments")
        inputs = [fitted(x, form, at) for at, (x, form) in enumerate(zip(leaves, graph.inputs))]
        if options and Tracer in map(type, inputs):
            raise TraceError("a program that is called with traced values takes no options")
        return results.filled(iter(self._routine(inputs, options=read_defaults(options))))

    def to_json(self) -> str:
        """The graph with its constants, in a format that later releases read too."""
        constants = tuple(move(array, None) for array in self._stored.constants)
        document = to_document(self._stored._replace(constants=constants))
        return json.dumps(document, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. The graph is checked, and holds no code."""
        try:
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise ProgramError(f"the program is not valid JSON: {error}") from None
        return cls(from_document(data))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __str__(self) -> str:
        return render(self._stored.graph, self._stored.constants)

    def __repr__(self) -> str:
        return f"<einfold.Program of {len(self._stored.graph.steps)} step(s)>"


def traced(
    fn: Callable[..., Any], arguments: Nest, leaves: Sequence[Any], forms: Sequence[Form]
) -> tuple[Closure, Nest]:
    """Call `fn` with a variable of each form in the place of each leaf."""
    if not callable(fn):
        raise ArgumentError(f"a function is needed, not a {type(fn).__name__}")
    level, inputs = variables(forms)
    for variable, leaf in zip(inputs, leaves):
        variable.is_weak = is_weak(leaf)
    outputs: list[Any] = []
    open_levels.add(level)
    try:
        results = flatten(fn(*arguments.filled(iter(inputs))), outputs)
    finally:
        open_levels.remove(level)
    return close(level, inputs, outputs), results


def record(fn: Callable[..., Any], arguments: Nest, leaves: Sequence[Any]) -> Stored:
    """`traced`, for a function that must stand alone. Its constants are not copied. A leaf needs
    only a shape and a dtype, as a handle has."""
    forms = [
        form_of(x if isinstance(getattr(x, "dtype", None), np.dtype) else as_numbers(x))
        for x in leaves
    ]
    (graph, captured), results = traced(fn, arguments, leaves, forms)
    if Tracer in map(type, captured):
        raise TraceError("a program cannot use a value of another trace; make that an argument")
    return Stored(graph, captured, arguments, results)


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
