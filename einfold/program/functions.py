"""Functions from traced values to lists of them, in a form that can be hashed and pickled.

Another library's autograd takes such a function as one operation. Each derivative of one is again
such a function, so there are derivatives of every order, and each is compiled once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from einfold.options import Options
from einfold.planner.dtypes import DType
from einfold.planner.parse import Equation
from einfold.program import batching, contracting, derivatives
from einfold.program.compiled import CompiledGraph, transformed
from einfold.program.graph import Closure, Graph, replay, trace
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, form_of


@dataclass(frozen=True, slots=True)
class Function:
    """`functools.partial`, but equal to another that has the same parts."""

    rule: Callable[..., Sequence[Tracer]]
    parameters: tuple[Any, ...]

    def __call__(self, *operands: Tracer) -> Sequence[Tracer]:
        return self.rule(*self.parameters, *operands)

    def compiled_for(self, operands: Sequence[Any]) -> CompiledGraph:
        return transformed(trace, self, tuple(map(form_of, operands)))

    def pulled_back(self, count: int, varying: tuple[int, ...]) -> "Function":
        """The new function takes the `count` operands and a cotangent for each result. It gives the
        cotangents of the `varying` operands."""
        return Function(_pulled_back, (self, count, varying))

    def pushed_forward(self, count: int, varying: tuple[int, ...]) -> "Function":
        """The new function takes the `count` operands and the tangents of the `varying` ones. It
        gives the tangents of the inexact results."""
        return Function(_pushed_forward, (self, count, varying))

    def batched(self, axes: tuple[int | None, ...]) -> "Function":
        """The function over a batch, which is the first axis of every result."""
        return Function(_batched, (self, axes))


def of_einsum(equation: Equation, dtype: DType | None, options: Options) -> Function:
    if options.is_watched:
        options = options._replace(executor=None, progress=False)
    return Function(_einsum, (equation, dtype, options))


def of_graph(graph: Graph) -> Function:
    return Function(_replayed, (graph,))


def of_cast(dtype: DType) -> Function:
    return Function(_cast, (dtype,))


def _einsum(equation: Equation, dtype: Any, options: Options, *operands: Tracer) -> list[Tracer]:
    return [contracting.einsum(equation, operands, dtype, options)]


def _replayed(graph: Graph, *inputs: Tracer) -> list[Tracer]:
    """The inputs are cast first, since JAX may have narrowed them."""
    return replay(graph, [astype(x, form.dtype) for x, form in zip(inputs, graph.inputs)])


def _cast(dtype: DType, x: Tracer) -> list[Tracer]:
    return [astype(x, dtype)]


def _applied(closure: Closure, *inputs: Any) -> list[Tracer]:
    return _replayed(closure.graph, *inputs, *closure.captured)


def _pulled_back(
    function: Function, count: int, varying: tuple[int, ...], *given: Tracer
) -> list[Tracer]:
    graph, captured = trace(function, [x.form for x in given[:count]])
    seeds = [x for x, form in zip(given[count:], graph.results) if form.is_inexact]
    outputs = _applied(derivatives.pulled_back(graph, varying), *given[:count], *captured, *seeds)
    return outputs[len(graph.outputs) :]


def _pushed_forward(
    function: Function, count: int, varying: tuple[int, ...], *given: Tracer
) -> list[Tracer]:
    graph, captured = trace(function, [x.form for x in given[:count]])
    derivative = derivatives.pushed_forward(graph, varying)
    return _applied(derivative, *given[:count], *captured, *given[count:])[len(graph.outputs) :]


def _batched(function: Function, axes: tuple[int | None, ...], *given: Tracer) -> list[Tracer]:
    forms = [batching.sample_form(x.form, axis) for x, axis in zip(given, axes)]
    graph, captured = trace(function, forms)
    size = next(x.shape[axis] for x, axis in zip(given, axes) if axis is not None)
    in_axes, out_axes = (*axes, *[None] * len(captured)), (0,) * len(graph.outputs)
    return _applied(batching.batched(graph, size, in_axes, out_axes), *given, *captured)
