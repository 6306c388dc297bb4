"""From the arguments of a call to a request, with the checks and errors of a local call."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from einfold.adapters.arrays import as_arrays, unread_forms
from einfold.adapters.compiling import is_shape, read_dtypes
from einfold.adapters.sparse.calls import read_operands
from einfold.client.handles import Handle, reference_to, require_no_names
from einfold.engine.arguments import read_call, template_of
from einfold.engine.call import form_of, order_of
from einfold.engine.factors import dtype_for, sole_alpha
from einfold.engine.operands import Kind, is_sparse, leading_kind
from einfold.engine.sparse.arrays import SCIPY, SparseArray, write_sparse
from einfold.errors import ArgumentError, ShapeError
from einfold.executor.backend import dense_form
from einfold.executor.devices import Device, common_device, move
from einfold.executor.sparse.checks import require_in_range
from einfold.lazy import loading
from einfold.options import Options
from einfold.planner.bind import bind
from einfold.planner.dtypes import read_dtype
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation
from einfold.planner.plan import SavedOrder
from einfold.planner.semiring import SEMIRINGS, SUM_PRODUCT, Semiring
from einfold.schemas.binary import Encoded, encode
from einfold.schemas.forms import HostTensor, dtype_name
from einfold.schemas.results import Stored
from einfold.schemas.sparse import for_wire
from einfold.schemas.text import write_number

_LOCAL_ONLY = ("out", "executor")


class ResultFormat(NamedTuple):
    """The layout and the device that a result is given. On the wire it is row-major."""

    order: str = "C"
    device: Device = None

    def __call__(self, array: HostTensor | Stored | int) -> Any:
        if isinstance(array, int):  # An exponent.
            return array
        if isinstance(array, dict):
            return Handle._read(array)
        if isinstance(array, SparseArray):
            return write_sparse(replace(array, library=SCIPY))
        if self.order == "F":
            array = np.asarray(array, order="F")
        return array[()] if self.device is None and not array.ndim else move(array, self.device)


def contraction_request(
    equation: Any,
    operands: tuple[Any, ...],
    options: dict[str, Any],
    into: Any = None,
    **extra: Any,
) -> tuple[Encoded, ResultFormat]:
    alpha = sole_alpha(options.pop("alpha", 1), options.pop("beta", 0))
    parsed, operands, checked, request = _read(equation, operands, options)
    factors = None if alpha is None else (alpha, 0)
    if alpha is not None:
        request["alpha"] = write_number(alpha)
    handles = {at: each for at, each in enumerate(operands) if isinstance(each, Handle)}
    local = [0 if at in handles else each for at, each in enumerate(operands)]
    arrays = read_tensors(local, SEMIRINGS[checked.semiring])
    device = common_device([x for x in arrays if not isinstance(x, SparseArray)])
    sent = [handles.get(at, x) for at, x in enumerate(arrays)]
    is_torch = leading_kind(x for at, x in enumerate(operands) if at not in handles) is Kind.TORCH
    if is_torch and "dtype" not in request and "scaled" not in extra:
        with loading():
            from einfold.adapters.torch.dtypes import promoted

        typed = promoted(template_of(parsed, None, checked), sent, factors)
        if typed.dtype is not None:  # The server sees only arrays.
            checked = typed.options
            request |= {"dtype": typed.dtype.name, "casting": checked.casting}
    if not handles:  # A mistake costs no upload. A handle may be stale, so then the server checks.
        dtype = read_dtype(request["dtype"]) if "dtype" in request else None
        made = bind(parsed, [x.shape for x in arrays], [x.dtype for x in arrays], dtype, checked)
        if factors:
            dtype_for(factors, made.dtype, dtype is not None, checked)
    forms = [
        dense_form(x.shape, x.dtype) if isinstance(x, Handle | SparseArray) else form_of(x)
        for x in sent
    ]
    order = "C" if is_torch and checked.order == "K" else order_of(checked.order, forms)
    if order == "F" or "order" in request:  # The server sees only row-major operands.
        request["order"] = "F" if order == "F" else "C"

    if into is not None:
        request["into"] = write_target(into)
    request["operands"], attached = attach(sent)
    return encode(attached, request | extra), ResultFormat(request.get("order", "C"), device)


def read_tensors(operands: Sequence[Any], semiring: Semiring = SUM_PRODUCT) -> list[Any]:
    """Each as a NumPy or CuPy array, or as a checked sparse array that is ready to be sent."""
    if not any(map(is_sparse, operands)):
        return as_arrays(operands)
    arrays, ready = read_operands(operands, semiring), {}
    for at, array in enumerate(arrays):
        if isinstance(array, SparseArray) and id(array) not in ready:
            if not array.shape:
                raise ShapeError(f"operand {at} is sparse and has no axes; give it as a number")
            require_in_range(array.entries, f"operand {at}")
            ready[id(array)] = for_wire(array)
    return [ready.get(id(array), array) for array in arrays]


def on_host(array: Any) -> Any:
    """For what `read_tensors` gives."""
    return array if isinstance(array, SparseArray) else move(array, None)


def _entries_of(operand: Any) -> int | None:
    if isinstance(operand, SparseArray):
        return len(operand.data)
    return operand.entries if isinstance(operand, Handle) else None


def write_target(tensor: Any) -> Any:
    """How a request names the tensor that a result is stored as."""
    reference = reference_to(tensor)
    return reference.name if reference.owner is None else reference.as_json()


def attach(operands: Sequence[Any]) -> tuple[list[dict[str, str]], dict[str, HostTensor]]:
    """How a request names each array or handle, and the arrays by their keys."""
    keys: dict[int, str] = {}  # An array that is given twice is sent once.
    entries, attached = [], {}
    for position, operand in enumerate(operands):
        if isinstance(operand, Handle):
            entries.append(reference_to(operand).as_json())
            continue
        key = keys.setdefault(id(operand), str(position))
        if key not in attached:
            attached[key] = on_host(operand)
        entries.append({"tensor": key})
    return entries, attached


def plan_request(
    equation: Any, given: tuple[Any, ...], dtypes: Any, options: dict[str, Any]
) -> dict[str, Any]:
    _, given, checked, request = _read(equation, given, options)
    shapes = {at: tuple(map(int, each)) for at, each in enumerate(given) if is_shape(each)}
    dtypes = read_dtypes(dtypes, len(shapes), request.get("dtype"))
    forms = dict(zip(shapes, zip(shapes.values(), dtypes)))
    forms |= unread_forms(given)
    unread = [0 if at in forms else each for at, each in enumerate(given)]
    arrays = read_operands(unread, SEMIRINGS[checked.semiring])
    entries = [_entries_of(x if at in forms else arrays[at]) for at, x in enumerate(given)]
    if entries.count(None) < len(entries):
        request["entries"] = entries
    every = [forms.get(at, (array.shape, array.dtype)) for at, array in enumerate(arrays)]
    names = [dtype_name(dtype) for _, dtype in every]
    return request | {"shapes": [shape for shape, _ in every], "dtypes": names}


def _read(
    equation: Any, operands: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Equation, tuple[Any, ...], Options, dict[str, Any]]:
    """The parsed equation, the operands, the checked options, and the request without operands."""
    parsed, operands = read_call(equation, operands)
    require_no_names(operands)
    for name in _LOCAL_ONLY:
        if options.pop(name, None) is not None:
            raise ArgumentError(f"{name} cannot cross the wire, so a remote call does not take it")
    dtype = options.pop("dtype", None)
    checked = read_options_and_strategy(options)
    request = {name: getattr(checked, name) for name in options}
    text = str(parsed) if parsed.groups and isinstance(equation, bytes) else equation
    request["equation"] = text if isinstance(text, str) else _write_labels(parsed)
    if "optimize" in request:
        request["optimize"] = _write_strategy(checked.optimize)
    if checked.max_size is not None:  # `optimize` can set it too.
        request["max_size"] = checked.max_size
    if "sizes" in request:
        request["sizes"] = {str(label): size for label, size in checked.sizes.items()}
    if dtype is not None:
        request["dtype"] = dtype_name(read_dtype(dtype))
    return parsed, operands, checked, request


def _write_strategy(strategy: Hashable) -> Any:
    if callable(strategy):
        raise ArgumentError(
            "an optimiser object cannot cross the wire; pass optimize=einfold.plan(...) instead"
        )
    return strategy.to_dict() if isinstance(strategy, SavedOrder) else strategy


def _write_labels(equation: Equation) -> dict[str, Any]:
    """The interleaved form as JSON. A label that is no integer or string goes as its text."""
    labels = dict.fromkeys(label for term in (*equation.terms, equation.output) for label in term)
    names: dict[Hashable, Any] = {each: each for each in labels if isinstance(each, int | str)}
    taken = set(names)
    for label in [each for each in labels if each not in names]:
        name = str(label)
        while name in taken:
            name += "'"
        names[label] = name
        taken.add(name)

    def spell(term: Sequence[Hashable]) -> list[Any]:
        return [None if label is ... else names[label] for label in term]

    return {"terms": list(map(spell, equation.terms)), "output": spell(equation.output)}
