"""JAX's arrays and tracers. JAX does the arithmetic where it can, in einfold's order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from einfold.adapters.arrays import as_arrays
from einfold.adapters.library import Library, run_plainly
from einfold.adapters.templates import is_numpys, order_for, spell_for_numpy
from einfold.engine.template import Template
from einfold.options import Options
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.order.paths import path_from_tree
from einfold.program.functions import Function, of_einsum
from einfold.program.tracer import form_of

_narrowed = jax.dtypes.canonicalize_dtype  # To 32 bits, unless JAX's 64 are switched on.


class Jax(Library):
    namespace = jnp

    def contract(self, template: Template, operands: Sequence[Any]) -> Any:
        ordered, options = order_for(template, operands), template.options
        network = ordered.network
        if not is_numpys(network) or _needs_the_engine(options):
            if not _are_traced(operands):
                return jnp.asarray(template.contract(as_arrays(operands)))
            function = of_einsum(template.equation, template.dtype, options)
            return self.apply("einsum", function, operands)
        dtype = jnp.result_type(*operands) if template.dtype is None else _narrowed(network.dtype)
        result = jnp.einsum(
            spell_for_numpy(network),
            *[self.cast(x, dtype) for x in operands],
            optimize=list(path_from_tree(ordered.tree)) if ordered.tree else "auto",
            precision="tensorfloat32" if options.precision == "tf32" else "highest",
            preferred_element_type=working_dtype(dtype),
        )
        return result.astype(dtype)

    def apply(self, name: str, function: Function, operands: Sequence[Any]) -> Any:
        return _call_back(function, operands)[0]

    def cast(self, array: Any, dtype: DType) -> Any:
        return jnp.asarray(array).astype(_narrowed(dtype))

    def stop_gradient(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)


def _needs_the_engine(options: Options) -> bool:
    is_limited = options.memory_limit or options.max_size
    return bool(is_limited) or options.is_watched or options.backend != "auto"


def _are_traced(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in operands)


def _call_back(function: Function, operands: Sequence[Any]) -> list[Any]:
    """The function's results by einfold's kernels, as an operation that JAX can transform."""
    if not _are_traced(operands):
        return list(map(jnp.asarray, run_plainly(function, operands)))
    operands = list(map(jnp.asarray, operands))
    forms = function.compiled_for(operands).graph.results
    results = [jax.ShapeDtypeStruct(shape, _narrowed(dtype)) for shape, dtype in forms]

    def on_the_host(*arrays: Any) -> list[Any]:
        found = run_plainly(function, arrays)
        return [np.asarray(x, like.dtype) for x, like in zip(found, results)]

    def call(*given: Any) -> Any:
        return jax.pure_callback(on_the_host, results, *given, vmap_method="sequential")

    operation = jax.custom_vjp(call)
    operation.defvjp(lambda *given: (operation(*given), given), partial(_backward, function))
    return list(operation(*operands))


def _backward(function: Function, operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """JAX's cotangents are the conjugates of einfold's."""
    varying = tuple(at for at, x in enumerate(operands) if form_of(x).is_inexact)
    derivative = function.pulled_back(len(operands), varying)
    found = _call_back(derivative, [*operands, *map(jnp.conj, cotangents)])
    return tuple(map(dict(zip(varying, map(jnp.conj, found))).get, range(len(operands))))
