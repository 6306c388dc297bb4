"""Choosing the adapter for a call from its operands' kinds. Each adapter loads on its first use."""

from collections.abc import Collection, Sequence
from functools import cache
from sys import modules
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from einfold.adapters.arrays import as_array, as_arrays, contract_into, on_disk
from einfold.adapters.templates import order_for, promoted_by, unfolded, with_constants
from einfold.adapters.traceable import is_traced, outside_graph
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors, is_widened, widest_type
from einfold.engine.operands import Kind, is_foreign, is_sparse, kind_of, leading_kind
from einfold.engine.template import Template
from einfold.errors import TraceError
from einfold.executor.devices import is_cupy
from einfold.lazy import loading
from einfold.options import NO_OPTIONS, ByLabel

if TYPE_CHECKING:
    from einfold.adapters.library import Library
    from einfold.program.compiled import CompiledGraph

_NUMPY = {np.ndarray}
_NUMPY_AND_NUMBERS = {np.ndarray, int, float, complex, *(np.dtype(code).type for code in "lfdFD")}
_tensor_classes: set[type] = set()
"""Filled in once PyTorch's adapter has loaded. It spares a small call the search for a kind."""


def contract(
    template: Template, operands: tuple[Any, ...], out: Any, factors: Factors | None = None
) -> Any:
    """The result of operands of any kind."""
    if out is None or type(out) is np.ndarray:
        if _NUMPY.issuperset(map(type, operands)):
            return template.contract(operands, out, factors)
        if _NUMPY_AND_NUMBERS.issuperset(map(type, operands)):
            return template.contract(tuple(map(np.asarray, operands)), out, factors)
    if out is None and operands and is_cupy(operands[0]) and all(map(is_cupy, operands)):
        return template.contract(operands, out, factors)
    if operands and _tensor_classes.issuperset(map(type, operands)) and out is None:
        return _torch().contract(template, operands, out, factors)
    operands = unlisted(operands)
    if "einfold.api.quantize" in modules and any(map(is_quantized, operands)):
        is_plain = template.options.order != "F" and not template.options.is_watched
        is_plain = is_plain and not any(map(is_sparse, operands))
        if is_plain and out is None and not factors and not isinstance(template, Compiled):
            return run_graph(*_quantized().as_program(template, operands))[0]
        operands = tuple(x.dequantize() if is_quantized(x) else x for x in operands)
    kind = leading_kind(operands if out is None else (*operands, out))
    if kind is Kind.TORCH:
        return _torch().contract(template, operands, out, factors)
    if kind is Kind.SPARSE or (kind is not Kind.PLAIN and any(map(is_sparse, operands))):
        return _sparse().contract(template, operands, out, factors)
    if kind is Kind.PLAIN or (out is not None and kind is not Kind.TRACED):
        return contract_into(out, template, as_arrays(on_disk(operands)), factors)
    given = _for_library(kind, operands)
    if isinstance(template, Compiled):
        order_for(template, given)
        given, template = with_constants(template, given), unfolded(template)
    if kind is Kind.TRACED and (out is not None or template.options.is_watched):
        raise TraceError("einsum takes none of out, executor and progress with a traced value")
    if factors:
        template = promoted_by(factors, template, given)
    if kind is Kind.TRACED:
        if any(map(_tracing().stands_for_tensor, given)):
            template = _torch().promoted(template, list(map(_tracing().as_tracer, given)), factors)
        result = _tracing().einsum(template.equation, given, template.dtype, template.options)
    else:
        result = _library(kind, given).einsum(template, given)
    return result * factors[0] if factors and factors[0] != 1 else result


def contract_scaled(
    template: Template, operands: tuple[Any, ...], out: Any, factors: Factors
) -> Any:
    """`contract` with alpha or beta, by a fast path if one takes the call."""
    for fast_path in template.scaled_paths:
        if (result := fast_path(operands, out, factors)) is not None:
            return result
    if isinstance(template, Compiled) and (
        not operands or is_widened(template.ordered.network.dtype, widest_type(factors))
    ):  # What was compiled has another dtype, or has no step that could scale.
        given = _for_library(Kind.TRACED, unlisted(operands))
        order_for(template, given)
        operands, template = tuple(with_constants(template, given)), unfolded(template)
    return contract(template, operands, out, factors)


def run_graph(
    compiled: "CompiledGraph",
    inputs: Sequence[Any],
    movable: Collection[int] = (),
    options: ByLabel = NO_OPTIONS,
) -> list[Any]:
    """The outputs for arrays of any library. The arguments are those of `CompiledGraph.run`."""
    if is_traced():
        return outside_graph(run_graph)(compiled, inputs, movable, options)  # type: ignore[no-any-return]
    if set(map(type, inputs)) == _NUMPY or (kind := leading_kind(inputs)) is Kind.PLAIN:
        return compiled.run(inputs, movable, options)
    if kind is Kind.TRACED:
        return compiled.replay(inputs)
    if kind is Kind.TORCH:
        return _torch().run_graph(compiled, inputs, movable, options)  # type: ignore[no-any-return]
    given = [*_for_library(kind, inputs), *compiled.constants]
    return _library(kind, given).run(compiled.graph, given, options)


def unlisted(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """As `torch.einsum` does, a call may give all its tensors in one list."""
    if len(operands) == 1 and type(operands[0]) in (list, tuple):
        members = operands[0]
        if members and all(kind_of(member) is Kind.TORCH for member in members):
            return tuple(members)
    return operands


def _for_library(kind: Kind, operands: Sequence[Any]) -> list[Any]:
    """Tracing can capture any library's arrays, and a dispatching library may wrap another's.
    Python's numbers stay as they are, since JAX promotes them in its own way."""
    takes_any = kind in (Kind.TRACED, Kind.DISPATCHING)
    given = list(operands)
    for at, operand in enumerate(operands):
        is_taken = is_foreign(operand) if takes_any else kind_of(operand) is kind
        if not is_taken and type(operand) not in (int, float, complex):
            given[at] = as_array(operand, f"operand {at}")
    return given


def _library(kind: Kind, operands: Sequence[Any]) -> "Library":
    with loading():
        if kind is Kind.JAX:
            from einfold.adapters.jax import Jax

            return Jax()
        if kind is Kind.DASK:
            from einfold.adapters.dask import Dask

            return Dask()
        from einfold.adapters.dispatching import Dispatching

    return Dispatching(operands)


@cache
def _torch() -> ModuleType:
    with loading():
        from einfold.adapters.torch import calls, state

    _tensor_classes.update(state.ORDINARY)
    return calls


def is_quantized(operand: Any) -> bool:
    return isinstance(operand, getattr(modules.get("einfold.api.quantize"), "Quantized", ()))


@cache
def _quantized() -> ModuleType:
    with loading():
        from einfold.adapters import quantized

    return quantized


@cache
def _sparse() -> ModuleType:
    with loading():
        from einfold.adapters.sparse import calls

    return calls


@cache
def _tracing() -> ModuleType:
    with loading():
        from einfold.program import contracting

    return contracting
