"""Tracing a function for `vmap` or a derivative, and running the graph that comes of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from einfold.adapters.dispatch import run_graph
from einfold.errors import ArgumentError, DTypeError, ShapeError
from einfold.planner.dtypes import working_dtype
from einfold.planner.form import Form
from einfold.program.compiled import CompiledGraph, transformed
from einfold.program.functions import of_cast
from einfold.program.graph import Graph
from einfold.program.pytree import LEAF, PyTree, flatten
from einfold.program.recording import traced
from einfold.program.tracer import as_numbers, form_of


class TracedCall(NamedTuple):
    """A function that was traced for its primals."""

    arguments: PyTree
    arrays: list[Any]
    graph: Graph
    captured: tuple[Any, ...]
    results: PyTree

    @classmethod
    def of(cls, fn: Callable[..., Any], primals: Any) -> "TracedCall":
        if not isinstance(primals, tuple | list):
            raise ArgumentError(f"primals must be a tuple, not a {type(primals).__name__}")
        leaves: list[Any] = []
        arguments = flatten(tuple(primals), leaves, opens_sparse=True)
        arrays = list(map(as_numbers, leaves))
        closure, results = traced(fn, arguments, leaves, list(map(form_of, arrays)))
        return cls(arguments, arrays, *closure, results)

    @property
    def forms(self) -> tuple[Form, ...]:
        return self.graph.inputs[: len(self.arrays)]

    @property
    def inexact(self) -> tuple[int, ...]:
        return tuple(at for at, form in enumerate(self.forms) if form.is_inexact)

    def run(
        self, derivative: Any, varying: tuple[int, ...], seeds: Sequence[Any] = ()
    ) -> list[Any]:
        return run_with_captured(
            transformed(derivative, self.graph, varying), self.arrays, self.captured, seeds
        )


def run_with_captured(
    compiled: CompiledGraph, arrays: list[Any], captured: Sequence[Any], seeds: Sequence[Any] = ()
) -> list[Any]:
    """What the function captured on the host follows its arguments to their device."""
    movable = range(len(arrays), len(arrays) + len(captured))
    return run_graph(compiled, [*arrays, *captured, *seeds], movable)


def require_real_scalar(call: TracedCall) -> None:
    if call.results != LEAF:
        raise ShapeError(f"grad needs a real scalar result, not a {call.results.kind.__name__}")
    (form,) = call.graph.results
    if form.shape or working_dtype(form.dtype).kind != "f":
        error = ShapeError if form.shape else DTypeError
        raise error(f"grad needs a real scalar result, not {form}")


def matched_seeds(
    leaves: Sequence[Any], forms: Sequence[Form], owner: str, may_lack: bool = False
) -> dict[int, Any]:
    """By position, the tangents or cotangents of the inexact values, cast to their dtypes."""
    seeds = {}
    for at, (leaf, form) in enumerate(zip(leaves, forms)):
        if not form.is_inexact or (leaf is None and may_lack):
            continue
        if leaf is None:
            raise ArgumentError(f"{owner} {at} is None, but belongs to {form}")
        seed = as_numbers(leaf)
        shape, dtype = form_of(seed)
        if shape != form.shape or (dtype.kind == "c" and form.dtype.kind != "c"):
            error = ShapeError if shape != form.shape else DTypeError
            raise error(f"{owner} {at} is {form_of(seed)}, but belongs to {form}")
        if dtype != form.dtype:
            seed = as_numbers(run_graph(of_cast(form.dtype).compiled_for([seed]), [seed])[0])
        seeds[at] = seed
    return seeds


def where_inexact(pytree: PyTree, forms: Sequence[Form], derived: Any) -> Any:
    return pytree.filled(next(derived) if form.is_inexact else None for form in forms)
