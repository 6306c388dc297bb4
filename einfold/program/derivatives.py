"""Derivatives, as functions from a graph to a graph. Reverse mode transposes forward mode."""

from collections import defaultdict
from collections.abc import Sequence

from einfold.errors import DTypeError
from einfold.planner.form import Form
from einfold.program.cotangents import CotangentSum
from einfold.program.graph import (
    Closure,
    Graph,
    GraphStep,
    ancestry,
    repeat,
    trace,
    variables,
)
from einfold.program.primitive import ZERO, Tangent, zeros
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, as_tracer

_Dual = tuple[Tracer, Tangent]


def pushed_forward(graph: Graph, varying: Sequence[int]) -> Closure:
    """The new graph takes the inputs, and the tangents of those at `varying`. It gives the outputs,
    and the tangents of those that are inexact."""
    count = len(graph.inputs)

    def function(*given: Tracer) -> list[Tracer]:
        duals = _linearise(graph, given[:count], dict(zip(varying, given[count:])))
        inexact = [dual for dual in duals if dual[0].form.is_inexact]
        return [x for x, _ in duals] + [zeros(x.form) if dx is ZERO else dx for x, dx in inexact]

    return trace(function, [*graph.inputs, *(graph.inputs[at] for at in varying)])


def pulled_back(graph: Graph, varying: Sequence[int]) -> Closure:
    """The new graph takes the inputs, and the cotangents of the inexact outputs. It gives the
    outputs, and the cotangents of the inputs at `varying`."""
    count = len(graph.inputs)

    def function(*given: Tracer) -> list[Tracer]:
        results, cotangents = _backwards(graph, given[:count], varying, given[count:])
        return results + cotangents

    return trace(function, [*graph.inputs, *(form for form in graph.results if form.is_inexact)])


def value_and_gradient(graph: Graph, varying: Sequence[int], skipped: int = 0) -> Closure:
    """The new graph gives the one output and then its gradients, but for the first `skipped`."""

    def function(*inputs: Tracer) -> list[Tracer]:
        value, gradients = _backwards(graph, inputs, varying, [astype(1, graph.results[0].dtype)])
        return (value + gradients)[skipped:]

    return trace(function, graph.inputs)


def gradient(graph: Graph, varying: Sequence[int]) -> Closure:
    """The new graph does not compute the output itself."""
    return value_and_gradient(graph, varying, 1)


def _backwards(
    graph: Graph,
    inputs: Sequence[Tracer],
    varying: Sequence[int],
    cotangents: Sequence[Tracer],
) -> tuple[list[Tracer], list[Tracer]]:
    """The results, and the cotangents of the inputs at `varying`.

    The tangents get a level of their own, which marks the operations that are linear in them.
    Conjugating at both ends gives PyTorch's convention, with no conjugates in between.
    """
    level, sources = variables(inputs[at].form for at in varying)
    duals = _linearise(graph, inputs, dict(zip(varying, sources)))
    sums: defaultdict[int, CotangentSum] = defaultdict(CotangentSum)

    def add(node: Tracer, cotangent: Tracer) -> None:
        sums[node.serial].add(_summed_to(cotangent, node.form))

    tangents = [tangent for result, tangent in duals if result.form.is_inexact]
    seeds = [(node, seed) for node, seed in zip(tangents, cotangents) if node is not ZERO]
    for node, seed in seeds:
        add(node, seed.conj())
    operations, _ = ancestry([node for node, _ in seeds], level)
    for node in reversed(operations):
        if node.level == level:
            total = sums.pop(node.serial).total(node.form)
            for at, operand in enumerate(node.operands):
                if operand.level == level:
                    add(operand, node.primitive.transpose(total, node.operands, at))
    found = [sums[x.serial].total(x.form).conj() for x in sources]
    return [result for result, _ in duals], found


def _linearise(graph: Graph, inputs: Sequence[Tracer], tangents: dict[int, Tangent]) -> list[_Dual]:
    duals = [(x, tangents.get(at, ZERO)) for at, x in enumerate(inputs)]
    needed = _reach_the_outputs(graph)
    for step in graph.steps:
        if not step.form.is_inexact and step.form.dtype.kind not in "biu":
            raise DTypeError(f"a derivative cannot pass through dtype {step.form.dtype}")
        duals.append(_push(step, [duals[n] for n in step.operands], len(duals) in needed))
    return [duals[number] for number in graph.outputs]


def _reach_the_outputs(graph: Graph) -> set[int]:
    """The values whose tangents matter. The others need no rule."""
    needed = set(graph.outputs)
    for number, (primitive, operands, form) in reversed(
        list(enumerate(graph.steps, len(graph.inputs)))
    ):
        if number in needed and form.is_inexact:
            needed.update(operands[primitive.ignored_tangents :])
    return needed


def _push(step: GraphStep, duals: list[_Dual], is_needed: bool) -> _Dual:
    operands, tangents = zip(*duals)
    varies = [tangent is not ZERO for tangent in tangents]
    if not (is_needed and any(varies) and step.form.is_inexact):
        return repeat(step, operands), ZERO
    forms = [operand.form for operand in operands]
    if simpler := step.primitive.decompose(forms, varies):
        graph, constants = trace(lambda *given: [simpler(*given)], forms)
        inputs = [*operands, *map(as_tracer, constants)]
        return _linearise(graph, inputs, dict(enumerate(tangents)))[0]
    result = repeat(step, operands)
    tangent = step.primitive.linearise(result, operands, tangents)
    if tangent is not ZERO:
        tangent = broadcast_to(astype(tangent, result.dtype), result.shape)
    return result, tangent


def _summed_to(cotangent: Tracer, form: Form) -> Tracer:
    """The transpose of broadcasting and casting a value of this form."""
    if cotangent.shape != form.shape:
        padded = (1,) * (cotangent.ndim - len(form.shape)) + form.shape
        axes = [axis for axis, length in enumerate(cotangent.shape) if length != padded[axis]]
        cotangent = reshape(cotangent.sum(axes), form.shape)
    return astype(cotangent, form.dtype)
