"""A function as a frozen list of steps: made by tracing, and replayed to transform it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from einfold.planner.form import Form
from einfold.program.primitive import Primitive
from einfold.program.snapshots import SMALL_BYTES
from einfold.program.tracer import Tracer, as_tracer, clock

_Value = TypeVar("_Value")
open_levels: set[int] = set()
"""The levels of the traces whose functions have not returned yet, in any thread."""


class GraphStep(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    form: Form


class Graph(NamedTuple):
    """The inputs are values 0 to n - 1, and each step's result takes the next number."""

    inputs: tuple[Form, ...]
    steps: tuple[GraphStep, ...]
    outputs: tuple[int, ...]

    @property
    def forms(self) -> list[Form]:
        """The form of each value, by its number."""
        return [*self.inputs, *(step.form for step in self.steps)]

    @property
    def uses(self) -> Counter[int]:
        """How often each value is an operand or an output."""
        return Counter([*self.outputs, *(n for step in self.steps for n in step.operands)])

    @property
    def results(self) -> list[Form]:
        return list(map(self.forms.__getitem__, self.outputs))


class Closure(NamedTuple):
    """A graph, with the values of its last inputs. It holds no data, so it can key a cache."""

    graph: Graph
    captured: tuple[Any, ...]
    """Arrays, and tracers of the traces around this one."""


def variables(forms: Iterable[Form]) -> tuple[int, list[Tracer]]:
    """Begin a trace. Returns its level and its variables."""
    level = next(clock)
    return level, [Tracer(form, level) for form in forms]


def trace(function: Callable[..., Sequence[Any]], forms: Iterable[Form]) -> Closure:
    """The graph of a function from tracers to a list of values."""
    level, inputs = variables(forms)
    open_levels.add(level)
    try:
        return close(level, inputs, function(*inputs))
    finally:
        open_levels.remove(level)


def close(level: int, inputs: Sequence[Tracer], results: Sequence[Any]) -> Closure:
    """End a trace. Only what the results need is kept, and equal expressions are kept once."""
    outputs = list(map(as_tracer, results))
    inner, outer = ancestry(outputs, level)
    numbers = {variable.serial: number for number, variable in enumerate(inputs)}
    known: dict[Hashable, int] = {}
    forms, captured = [variable.form for variable in inputs], []
    for node in outer:
        if node.serial not in numbers:
            numbers[node.serial] = known.setdefault(_identity(node), len(forms))
            if numbers[node.serial] == len(forms):
                forms.append(node.form)
                captured.append(node.apart() if node.array is None else node.array)
    steps: dict[GraphStep, int] = {}
    for node in inner:
        step = GraphStep(
            node.primitive, tuple([numbers[n.serial] for n in node.operands]), node.form
        )
        numbers[node.serial] = steps.setdefault(step, len(forms) + len(steps))
    graph = Graph(tuple(forms), tuple(steps), tuple([numbers[node.serial] for node in outputs]))
    return Closure(graph, tuple(captured))


def ancestry(outputs: Sequence[Tracer], level: int) -> tuple[list[Tracer], list[Tracer]]:
    """The operations of a trace that the outputs are made from, oldest first, and what those start
    from: variables, constants, and values of the traces around it."""
    inner: dict[int, Tracer] = {}
    outer: dict[int, Tracer] = {}
    pending = list(outputs)
    for node in pending:  # It grows as it is read.
        if node.primitive is None or 0 < node.level < level:
            outer[node.serial] = node
        elif node.serial not in inner:
            inner[node.serial] = node
            pending += node.operands
    return [inner[serial] for serial in sorted(inner)], list(outer.values())


def _identity(node: Tracer) -> Hashable:
    if type(node.array) is np.ndarray and node.array.nbytes <= SMALL_BYTES:
        return node.array.dtype, node.shape, node.array.tobytes()
    return id(node if node.array is None else node.array)


def interpret(
    graph: Graph, inputs: Sequence[_Value], perform: Callable[[GraphStep, list[_Value]], _Value]
) -> list[_Value]:
    """The outputs, given what a step does with its operands."""
    values = list(inputs)
    for step in graph.steps:
        values.append(perform(step, [values[number] for number in step.operands]))
    return [values[number] for number in graph.outputs]


def replay(graph: Graph, inputs: Sequence[Any]) -> list[Tracer]:
    """The graph as a part of the trace that the inputs belong to."""
    return interpret(graph, list(map(as_tracer, inputs)), repeat)


def repeat(step: GraphStep, operands: Sequence[Tracer]) -> Tracer:
    level = max([operand.level for operand in operands])
    return Tracer(step.form, level, step.primitive, tuple(operands))
