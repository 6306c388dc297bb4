"""A `Contraction` on tensors. It runs as it was compiled, unless PyTorch has to see the call."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from einfold.adapters.templates import unfolded
from einfold.adapters.torch import state
from einfold.adapters.torch.dtypes import AUTOCAST, mixed_dtype, numpy_dtype, promoted
from einfold.adapters.torch.kernels import kernel_for
from einfold.adapters.torch.memory import to_tensor
from einfold.adapters.torch.operands import as_tensors
from einfold.adapters.torch.prepared import Evaluator, Prepared
from einfold.engine.call import Call
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors, dtype_for
from einfold.engine.template import Template
from einfold.executor.backend import dense_form
from einfold.executor.devices import move
from einfold.options import Options
from einfold.planner.bind import Network
from einfold.planner.dtypes import is_half

_NUMBERS = (bool, int, float, complex)
_Unfolded = tuple[Template, dict[int, Any]]
_unfolded: WeakKeyDictionary[Compiled, dict[Any, _Unfolded]] = WeakKeyDictionary()
"""By device, the template that takes the constants as operands, and those as tensors."""


def read_examples(
    given: Sequence[Any], constants: Iterable[Any], dtype: Any, options: Options
) -> tuple[tuple[Any, ...], Any, Options]:
    """The examples, the dtype and the options of `compile` or `plan`, with PyTorch's rules for
    promotion and half precision. TF32 is left open, since a call follows its own time's setting."""
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    every = [x for x in (*given, *constants) if type(x) not in _NUMBERS]
    if dtype is None and all(isinstance(x, torch.Tensor) for x in every):
        dtype = mixed_dtype({numpy_dtype(x.dtype) for x in every})
        options = options if dtype is None else options._replace(casting="unsafe")
    if options.precision == "auto" and all(x.is_cuda and x.element_size() == 2 for x in tensors):
        options = options._replace(precision="half")
    examples = tuple(as_tensors([x, *tensors])[0] if type(x) in _NUMBERS else x for x in given)
    return examples, dtype, options


def kernel_of(
    compiled: Compiled, tensors: Sequence[Any], factors: Factors | None
) -> Evaluator | None:
    """None if the call has to run `as_einsum`."""
    if state.is_tracked(tensors) or state.autocast_dtype(tensors[0]):
        return None
    return _kernel(compiled, tensors, factors) if factors else _kernels.get(compiled, tensors)


def as_einsum(compiled: Compiled, tensors: Sequence[Any]) -> tuple[Template, list[Any]]:
    """The same call in the same order, with the constants among the operands."""
    _require_fit(compiled, tensors)
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    by_device = _unfolded.setdefault(compiled, {})
    if device not in by_device:
        by_device[device] = unfolded(compiled), _constants_on(device, compiled)
    (template, constants), every = by_device[device], list(tensors)
    is_traced = state.who_runs(tensors) is state.Runs.OPERATION
    for position, constant in constants.items():
        every.insert(position, torch.ops.aten.lift_fresh(constant) if is_traced else constant)
    return template, every


def _kernel(
    compiled: Compiled, tensors: Sequence[Any], factors: Factors | None = None
) -> Evaluator | None:
    network = _require_fit(compiled, tensors)
    if state.who_runs(tensors) is not state.Runs.KERNELS or len({x.device for x in tensors}) > 1:
        return None
    if promoted(compiled, network.operands, None) is not compiled:
        return None
    if factors:
        dtype_for(factors, network.dtype, True, compiled.options)  # Only for its checks.
    return kernel_for(compiled, tensors, network, factors)


_kernels = Prepared(_kernel)


def _require_fit(compiled: Compiled, tensors: Sequence[Any]) -> Network:
    """Under autocast, each of the dtypes that it casts may stand for another."""
    dtypes = [numpy_dtype(x.dtype) for x in tensors]
    if state.autocast_dtype(tensors[0]):
        for at, (tensor, form) in enumerate(zip(tensors, compiled.first.forms)):
            if tensor.dtype in AUTOCAST and (is_half(form.dtype) or form.dtype == "float32"):
                dtypes[at] = form.dtype
    forms = tuple(dense_form(tuple(map(int, x.shape)), dtype) for x, dtype in zip(tensors, dtypes))
    return compiled.order(Call(forms, (True,) * len(forms), None)).network


def _constants_on(device: Any, compiled: Compiled) -> dict[int, Any]:
    """They outlive this call, so no mode that is active now may have a hand in them."""
    constants = {}
    with state.without_modes(), torch.inference_mode(False):
        for position, array in sorted(compiled.ordered.originals.items()):
            constants[position] = to_tensor(move(array, None)).to(device)
    return constants
