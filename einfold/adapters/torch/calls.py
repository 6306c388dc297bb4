"""What `einsum` and a `Contraction` do when an operand is a tensor."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch

from einfold.adapters.arrays import as_arrays, is_tensor
from einfold.adapters.torch.autograd import Operation, is_tracked
from einfold.adapters.torch.memory import as_torch_would, numpy_dtype, unwrapped
from einfold.api.einsum import einsum as einsum_of_arrays
from einfold.engine.compiled import Compiled
from einfold.errors import ArgumentError
from einfold.executor.views import diagonals_and_order
from einfold.options import DEFAULTS, Options
from einfold.planner.bind import Shape, bind, require_count
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.order.paths import path_from_tree
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation

_USUAL = {"order": "K", "casting": "safe"}
_operations: WeakKeyDictionary[Compiled, Operation] = WeakKeyDictionary()


def einsum(
    equation: Equation, operands: Sequence[Any], out: Any, dtype: Any, options: Mapping[str, Any]
) -> Any:
    if torch.compiler.is_dynamo_compiling():  # There is no Python here that it could compile.
        return torch.compiler.disable(einsum)(equation, operands, out, dtype, options)
    require_count(equation, len(operands))
    checked = DEFAULTS
    if options != _USUAL:
        checked = read_options_and_strategy(options)
    dtype = None if dtype is None else read_dtype(dtype)
    if out is not None:
        return _into(out, partial(_contract, equation, dtype, _changed(checked)), operands)
    if len(operands) == 1 and dtype is None and checked == DEFAULTS:
        (tensor,) = operands
        if view_of := _viewer(equation, tuple(tensor.shape), numpy_dtype(tensor.dtype)):
            return view_of(tensor)
    find = _operation.__wrapped__ if checked.is_watched else _operation
    return find(equation, dtype, checked)(*operands)[0]


def call(contraction: Compiled, operands: Sequence[Any], out: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(call)(contraction, operands, out)
    if out is not None:
        return _into(
            out, lambda *arrays, out: contraction.contract(as_arrays(arrays), out), operands
        )
    if contraction not in _operations:
        _operations[contraction] = operation_of(contraction)
    return _operations[contraction](*operands)[0]


def with_constants(build: Callable[[], Compiled], constants: Mapping[int, Any]) -> Compiled:
    """A contraction with tensors among its constants, which its derivatives will need unfolded."""
    with as_torch_would(list(constants.values())):
        contraction = build()
        arrays = as_arrays(list(constants.values()))
        originals = {at: array.copy() for at, array in zip(constants, arrays)}
        contraction.ordered = contraction.ordered._replace(originals=originals)
    return contraction


def operation_of(contraction: Compiled) -> Operation:
    """Its derivatives follow its own order."""
    ordered, constants = contraction.ordered, dict(contraction.ordered.originals)
    network = ordered.network
    options = ordered.options._replace(optimize=path_from_tree(ordered.tree))
    traced = _traceable(network.equation, network.dtype, options)

    def traceable(*variables: Any) -> Any:
        given = constants | dict(zip(ordered.variables, variables))
        if len(given) < len(network.operands):
            raise ArgumentError("for derivatives, give `compile` its constants as tensors too")
        return traced(*(given[at] for at in sorted(given)))

    # The contraction keeps the operation, so a strong reference would be a cycle.
    weakly = proxy(contraction)
    return Operation(
        traceable, lambda *arrays: (_owned(weakly.contract(as_arrays(arrays)), ordered.rearranges),)
    )


@lru_cache(maxsize=512)
def _operation(equation: Equation, dtype: Any, options: Options) -> Operation:
    contract = partial(_contract, equation, dtype, _changed(options))
    is_lone = len(equation.terms) == 1
    return Operation(
        _traceable(equation, dtype, options), lambda *arrays: (_owned(contract(*arrays), is_lone),)
    )


def _traceable(equation: Equation, dtype: Any, options: Options) -> Callable[..., Any]:
    keywords = _changed(options._replace(executor=None, progress=False))
    return lambda *arrays: (_contract(equation, dtype, keywords, *arrays),)


def _contract(
    equation: Equation, dtype: Any, keywords: Mapping[str, Any], *arrays: Any, out: Any = None
) -> Any:
    interleaved = chain.from_iterable(zip(arrays, equation.terms))
    return einsum_of_arrays(*interleaved, equation.output, out=out, dtype=dtype, **keywords)


def _changed(options: Options) -> dict[str, Any]:
    return {
        name: value
        for name, value, usual in zip(Options._fields, options, DEFAULTS)
        if value != usual
    }


def _owned(result: Any, may_be_view: bool) -> Any:
    """Autograd would not know that a view shares its operand's memory."""
    return result.copy("K") if may_be_view and result.base is not None else result


@lru_cache(maxsize=512)
def _viewer(equation: Equation, shape: Shape, dtype: DType) -> Callable[[Any], Any] | None:
    """To a transpose or diagonal as PyTorch's own view. None if the equation is more than that."""
    network = bind(equation, [shape], [dtype])
    axes = network.operands[0].axes
    if not network.is_plain or sorted(set(axes)) != sorted(network.output):
        return None
    diagonals, order = diagonals_and_order(axes, network.output)

    def view_of(tensor: Any) -> Any:
        for first, second in diagonals:
            tensor = tensor.diagonal(0, first, second)
        return tensor.permute(order)

    return view_of


def _into(out: Any, contract: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if is_tracked((*operands, out)):
        raise ArgumentError("out= cannot be differentiated; leave it out, or use torch.no_grad()")
    if is_tensor(out) and (out.is_conj() or out.is_neg()):
        raise ArgumentError("out cannot be a lazily conjugated or negated view")
    with as_torch_would((*operands, out)):
        *arrays, target = unwrapped((*operands, out))
        contract(*arrays, out=target)
    if is_tensor(out):  # So that autograd notices, if it had saved the old values.
        torch.autograd.graph.increment_version(out)
    return out
