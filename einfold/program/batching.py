"""`vmap`, as a function from a graph to a graph."""

from collections.abc import Sequence

from einfold.errors import ShapeError
from einfold.planner.form import Form
from einfold.program.checks import read_axis
from einfold.program.graph import Closure, Graph, GraphStep, interpret, repeat, trace
from einfold.program.primitives.shapes import broadcast_to, move_axis
from einfold.program.tracer import Tracer

Axes = Sequence[int | None]
_Value = tuple[Tracer, bool]
"""A value, and whether it is mapped. If so, the batch is its first axis."""


def batched(graph: Graph, size: int, in_axes: Axes, out_axes: Axes) -> Closure:
    """Each input and output has the batch at its axis, or not at all where that is None."""

    def perform(step: GraphStep, values: list[_Value]) -> _Value:
        operands, is_mapped = zip(*values)
        if not any(is_mapped):
            return repeat(step, operands), False
        return step.primitive.batch(operands, is_mapped), True

    def deliver(position: int, value: Tracer, is_mapped: bool) -> Tracer:
        if (axis := out_axes[position]) is None:
            if is_mapped:
                raise ShapeError(f"result {position} varies with the batch, but has out_axes=None")
            return value
        value = value if is_mapped else broadcast_to(value, (size, *value.shape))
        return move_axis(value, 0, read_axis(axis, value.ndim))

    def function(*inputs: Tracer) -> list[Tracer]:
        values = [
            (x, False) if n is None else (move_axis(x, n, 0), True) for x, n in zip(inputs, in_axes)
        ]
        return [deliver(at, *value) for at, value in enumerate(interpret(graph, values, perform))]

    forms = (
        Form(shape if axis is None else (*shape[:axis], size, *shape[axis:]), dtype)
        for (shape, dtype), axis in zip(graph.inputs, in_axes)
    )
    return trace(function, forms)


def sample_form(batch: Form, axis: int | None) -> Form:
    """The form of one sample, if the batch is along `axis`."""
    shape, dtype = batch
    return batch if axis is None else Form(shape[:axis] + shape[axis + 1 :], dtype)
