"""`vmap` and the derivatives. Each traces its function and transforms the graph."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from einfold.adapters.transforms import (
    TracedCall,
    matched_seeds,
    require_real_scalar,
    run_with_captured,
    where_inexact,
)
from einfold.engine.operands import is_foreign
from einfold.errors import ArgumentError, DTypeError, ShapeError
from einfold.program import derivatives
from einfold.program.batching import batched, sample_form
from einfold.program.checks import integers, read_axis
from einfold.program.compiled import CompiledGraph, transformed
from einfold.program.custom import with_custom_rules
from einfold.program.graph import open_levels
from einfold.program.primitives.elementwise import StopGradient
from einfold.program.pytree import flatten, row
from einfold.program.recording import traced
from einfold.program.tracer import Tracer, as_numbers, form_of

_Function = Callable[..., Any]
_COPIED = ("__name__", "__doc__")


def vmap(fn: _Function, in_axes: Any = 0, out_axes: Any = 0) -> _Function:
    """`fn` over a batch, as one graph with no loop.

    `in_axes` gives the batch's axis in all the arguments, or in each. An argument with None, like
    a keyword argument, has no batch and reaches `fn` as it is. `out_axes` does so for the results.
    """

    @wraps(fn, _COPIED, ())
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        leaves: list[Any] = []
        pytree = flatten(arguments, leaves)
        given = pytree.leaves_of(in_axes, "in_axes", spreads=True)
        arrays = {at: as_numbers(leaves[at]) for at, axis in enumerate(given) if axis is not None}
        batches = list(map(form_of, arrays.values()))
        axes = [read_axis(given[at], len(form.shape)) for at, form in zip(arrays, batches)]
        sizes = {form.shape[axis]: at for at, form, axis in zip(arrays, batches, axes)}
        if len(sizes) != 1:
            found = " and ".join(f"{size} in array {at}" for size, at in sizes.items())
            raise ShapeError(f"vmap needs one size for the batch, but has {found or 'no axis'}")
        forms = list(map(sample_form, batches, axes))

        def of_one(*inputs: Tracer) -> Any:
            samples = dict(zip(arrays, inputs))
            return fn(*pytree.filled(map(samples.get, range(len(leaves)), leaves)), **keywords)

        (graph, captured), results = traced(of_one, row(len(forms)), list(arrays.values()), forms)
        targets = results.leaves_of(out_axes, "out_axes", spreads=True)
        targets = [None if axis is None else integers([axis], "out_axes")[0] for axis in targets]
        sources = (*axes, *[None] * len(captured))
        compiled = transformed(batched, graph, *sizes, sources, tuple(targets))
        return results.filled(iter(run_with_captured(compiled, list(arrays.values()), captured)))

    return mapped


def grad(fn: _Function, argnums: Any = 0) -> _Function:
    """The gradient of `fn`, whose result is a real scalar, for one argument or a tuple of them.

    The other arguments reach `fn` as they are.
    """
    return _with_gradient(fn, argnums, has_value=False)


def value_and_grad(fn: _Function, argnums: Any = 0) -> _Function:
    """As `grad`, but the function gives `(value, gradient)`, from one forward pass."""
    return _with_gradient(fn, argnums, has_value=True)


def _with_gradient(fn: _Function, argnums: Any, has_value: bool) -> _Function:
    given = integers(argnums, "argnums")
    derivative = derivatives.value_and_gradient if has_value else derivatives.gradient

    @wraps(fn, _COPIED, ())
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        count = len(arguments)
        positions = [at % count for at in given if -count <= at < count]
        if len(set(positions)) < len(given):
            raise ArgumentError(
                f"argnums={argnums} does not name distinct ones of {count} argument(s)"
            )

        def of_chosen(*inputs: Any) -> Any:
            return fn(*map(dict(zip(positions, inputs)).get, range(count), arguments), **keywords)

        call = TracedCall.of(of_chosen, [arguments[at] for at in positions])
        for form in call.forms:
            if not form.is_inexact:
                raise DTypeError(f"an argument of dtype {form.dtype} has no gradient")
        require_real_scalar(call)
        outputs = call.run(derivative, call.inexact)
        gradients = call.arguments.filled(iter(outputs[has_value:]))
        found = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (outputs[0], found) if has_value else found

    return gradient


def vjp(fn: _Function, primals: Any, cotangent: Any) -> tuple[Any, Any]:
    """`fn(*primals)`, and a tuple with the cotangent of each primal: None for an integer one.

    `cotangent` is shaped like the result.
    """
    call = TracedCall.of(fn, primals)
    forms = call.graph.results
    seeds = matched_seeds(call.results.leaves_of(cotangent, "the cotangent"), forms, "cotangent")
    outputs = iter(call.run(derivatives.pulled_back, call.inexact, list(seeds.values())))
    return call.results.filled(outputs), where_inexact(call.arguments, call.forms, outputs)


def jvp(fn: _Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`fn(*primals)`, and its derivative along `tangents`, in which None holds a primal fixed."""
    call = TracedCall.of(fn, primals)
    leaves = call.arguments.leaves_of(tangents, "the tangents")
    seeds = matched_seeds(leaves, call.forms, "tangent", may_lack=True)
    outputs = iter(call.run(derivatives.pushed_forward, tuple(seeds), list(seeds.values())))
    return call.results.filled(outputs), where_inexact(call.results, call.graph.results, outputs)


def stop_gradient(x: Any) -> Any:
    """The value, which every derivative takes for a constant."""
    leaves: list[Any] = []
    pytree = flatten(x, leaves)
    return pytree.filled(
        StopGradient()(each) if isinstance(each, Tracer) else each for each in leaves
    )


def custom_rules(
    fn: _Function, jvp: _Function | None = None, vmap: _Function | None = None
) -> _Function:
    """`fn` with a derivative or a batching rule of its own. Both are traced, as `fn` is.

    `jvp(primals, tangents)` gives `(value, tangent)`, and must be linear in the tangents, since
    `grad` and `vjp` transpose it. `vmap(primals, axes)` gives `(value, axis)`, where an axis says
    where an array has the batch, or is None. The primals are the tuple of positional arguments.
    """
    for name, given in (("fn", fn), ("jvp", jvp), ("vmap", vmap)):
        if not callable(given) and (given is not None or name == "fn"):
            raise ArgumentError(f"{name} must be a function, not a {type(given).__name__}")

    @wraps(fn, _COPIED, ())
    def with_rules(*arguments: Any, **keywords: Any) -> Any:
        leaves: list[Any] = []
        flatten(arguments, leaves)
        if not open_levels and not any(map(is_foreign, leaves)):
            return fn(*arguments, **keywords)
        rules = (rule and partial(rule, **keywords) for rule in (jvp, vmap))
        call = TracedCall.of(partial(fn, **keywords), arguments)
        marked = with_custom_rules(call.graph, call.arguments, call.results, *rules)
        outputs = run_with_captured(CompiledGraph(*marked), call.arrays, call.captured)
        return call.results.filled(iter(outputs))

    return with_rules
