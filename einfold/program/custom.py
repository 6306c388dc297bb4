"""Functions with rules of their own. A step marks each result, and the transformations ask it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from einfold.errors import ArgumentError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.planner.form import Form
from einfold.program.batching import batched, sample_form
from einfold.program.checks import read_axis
from einfold.program.graph import Closure, Graph, GraphStep, interpret, repeat, replay, trace
from einfold.program.primitive import ZERO, Machine, Primitive, Tangent, zeros
from einfold.program.primitives.shapes import all_mapped, broadcast_to, move_axis
from einfold.program.promotion import astype
from einfold.program.pytree import PyTree
from einfold.program.spellings.wrappers import with_wrappers
from einfold.program.tracer import Tracer, as_tracer

_Rule = Callable[..., Any]


@dataclass(frozen=True)
class Custom(Primitive, is_abstract=True):
    """Its value is its first operand: one result of a function. The function's arguments follow,
    and then what it captured. It holds code, so it is never stored."""

    count: int
    """How many arguments there are."""
    tangent: _Rule | None
    """From the arguments and a tangent for each, to a list of this result's tangent."""
    batching: _Rule | None
    """From the arguments and which of them have a batch, to this result with the batch first."""

    may_be_view: ClassVar[bool] = True

    @property
    def ignored_tangents(self) -> int:
        return int(self.tangent is not None)

    def infer(self, result: Form, *operands: Form) -> Form:
        return result

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return lambda result, *_: result

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        arguments, maps = operands[1 : 1 + self.count], is_mapped[1 : 1 + self.count]
        result = all_mapped(operands, is_mapped)[0]
        if self.batching:
            _require_none(is_mapped[1 + self.count :], "a batch")
            result = self.batching(result.form, arguments, maps)
        tangent = self.tangent and partial(_over_a_batch, self.tangent, len(result), maps)
        outer = self.batching and partial(_over_two_batches, self.batching, maps)
        return replace(self, tangent=tangent, batching=outer)(result, *operands[1:])

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        if self.tangent is None:
            return tangents[0]
        _require_none([dx is not ZERO for dx in tangents[1 + self.count :]], "a derivative")
        arguments, changes = operands[1 : 1 + self.count], tangents[1:]
        if all(dx is ZERO for dx in changes):
            return ZERO
        filled = [zeros(x.form) if dx is ZERO else dx for x, dx in zip(arguments, changes)]
        found = _alone(self.tangent, [*arguments, *filled])
        is_constant = found.level < max(dx.level for dx in filled)
        return ZERO if is_constant else found


def with_custom_rules(
    graph: Graph, arguments: PyTree, results: PyTree, jvp: _Rule | None, vmap: _Rule | None
) -> Closure:
    """The graph of a function, with each result marked."""
    count, forms = len(arguments.leaves_of(0, "arguments", spreads=True)), graph.results

    def tangent(at: int, *given: Tracer) -> list[Tracer]:
        primals, changes = given[:count], (x if x.form.is_inexact else None for x in given[count:])
        pair = jvp and jvp(arguments.filled(iter(primals)), arguments.filled(changes))
        change = results.leaves_of(_pair(pair, "jvp", "tangent")[1], "the rule's tangent")[at]
        found = zeros(forms[at]) if change is None else as_tracer(change)
        return [_fitted(found, forms[at], "jvp")]

    def batching(at: int, form: Form, given: Sequence[Tracer], maps: Sequence[bool]) -> Tracer:
        def rule(*primals: Tracer) -> list[Tracer]:
            axes = arguments.filled(0 if is_mapped else None for is_mapped in maps)
            pair = _pair(vmap and vmap(arguments.filled(iter(primals)), axes), "vmap", "axis")
            value = as_tracer(results.leaves_of(pair[0], "the rule's value")[at])
            axis = results.leaves_of(pair[1], "the rule's axis", spreads=True)[at]
            if axis is None:
                return [broadcast_to(value, (form.shape[0], *value.shape))]
            return [move_axis(value, read_axis(axis, value.ndim), 0)]

        return _fitted(_alone(rule, given), form, "vmap")

    def marked(*inputs: Tracer) -> list[Tracer]:
        return [
            Custom(count, jvp and partial(tangent, at), vmap and partial(batching, at))(x, *inputs)
            for at, x in enumerate(replay(graph, inputs))
        ]

    return trace(marked, graph.inputs)


def without_custom_rules(graph: Graph) -> Graph:
    """The graph that computes the same values."""
    if not any(isinstance(step.primitive, Custom) for step in graph.steps):
        return graph

    def perform(step: GraphStep, operands: list[Tracer]) -> Tracer:
        return operands[0] if isinstance(step.primitive, Custom) else repeat(step, operands)

    return trace(lambda *inputs: interpret(graph, inputs, perform), graph.inputs).graph


def _alone(rule: _Rule, given: Sequence[Tracer]) -> Tracer:
    """The one result of a rule, which runs after the trace that it was written in has ended."""
    graph, captured = with_wrappers(lambda: trace(rule, [x.form for x in given]))
    if Tracer in map(type, captured):
        raise TraceError("a custom rule uses a traced value from outside; make that an argument")
    return replay(graph, [*given, *captured])[0]


def _mapped(rule: _Rule, size: int, given: Sequence[Tracer], axes: Sequence[int | None]) -> Tracer:
    graph, captured = trace(rule, [sample_form(x.form, axis) for x, axis in zip(given, axes)])
    graph, more = batched(graph, size, (*axes, *[None] * len(captured)), (0,))
    return replay(graph, [*given, *captured, *more])[0]


def _over_a_batch(rule: _Rule, size: int, maps: Sequence[bool], *given: Tracer) -> list[Tracer]:
    return [_mapped(rule, size, given, [0 if m else None for m in (*maps, *maps)])]


def _over_two_batches(
    rule: _Rule,
    inner: Sequence[bool],
    form: Form,
    given: Sequence[Tracer],
    outer: Sequence[bool],
) -> Tracer:
    """The rule takes the inner batch, and what it does is mapped over the outer one."""
    sample, axes = sample_form(form, 0), [0 if m else None for m in outer]
    return _mapped(lambda *xs: [rule(sample, xs, inner)], form.shape[0], given, axes)


def _pair(returned: Any, rule: str, second: str) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ArgumentError(f"the rule {rule} must return the pair (value, {second})")
    return returned


def _fitted(found: Tracer, form: Form, rule: str) -> Tracer:
    if found.shape != form.shape:
        raise ShapeError(f"the rule {rule} gives {found.form} where {form} is needed")
    return astype(found, form.dtype)


def _require_none(flags: Sequence[bool], what: str) -> None:
    if any(flags):
        raise TraceError(
            f"a function with custom rules uses a value from outside that has {what}, "
            "which its rule cannot see; make that an argument"
        )
