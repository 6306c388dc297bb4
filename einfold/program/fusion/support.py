"""Which steps the compiled call can perform, and the layouts that spare it copies."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from einfold.executor.backend import Array, Backend
from einfold.executor.graphs import Fuser
from einfold.options import NO_OPTIONS
from einfold.planner.dtypes import is_narrow_float, is_numpy_only
from einfold.planner.form import Form
from einfold.planner.semiring import SEMIRINGS
from einfold.program.fusion.arrays import Order
from einfold.program.fusion.contractions import paired
from einfold.program.graph import Graph
from einfold.program.primitive import Machine, Primitive
from einfold.program.primitives.dequantize import Dequantize
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Real, StopGradient, Ufunc, Where
from einfold.program.primitives.functions import Erf, Power
from einfold.program.primitives.joining import Concatenate
from einfold.program.primitives.reductions import Reduction
from einfold.program.primitives.shapes import Reshape, Transpose, ViewOf
from einfold.program.primitives.slices import AddSlices, Embed, SetSlice
from einfold.program.promotion import Cast
from einfold.program.subscripts import Subscripts, has_window, labels_of

_REDUCING = {
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "any": np.logical_or,
    "all": np.logical_and,
}
# What is larger is left to the engine, which slices it or says why it cannot run.
_MOST_ELEMENTS, _MOST_TERMS = 2**40, 2**60
_LARGEST_SHARE = 16  # Of the device's memory, for an intermediate inside an einsum.


def function_of(primitive: Primitive) -> Any:
    """The elementwise function that performs it."""
    if isinstance(primitive, Ufunc):
        return primitive.ufunc
    if isinstance(primitive, Dequantize):
        return f"dequantize{primitive.bits}"
    if isinstance(primitive, Erf):
        return primitive.evaluate(Machine(np), Form((), np.dtype(float)))
    return "where" if isinstance(primitive, Where) else _REDUCING[primitive.name]


def as_einsum(reduction: Reduction, x: Form) -> Einsum:
    """The largest or the smallest, as a sum in a semiring. New labels keep the axes' places."""
    labels = tuple(range(len(x.shape)))
    output = tuple(n + len(labels) * (n in reduction.axes) for n in labels)
    subscripts = Subscripts((labels,), output, x.shape + (1,) * len(labels))
    return Einsum(subscripts, f"{reduction.name}-plus", NO_OPTIONS, None)


def is_literal(constant: Array) -> bool:
    return isinstance(constant, np.ndarray) and constant.size == 1


def is_storable(form: Form) -> bool:
    is_number = form.dtype.kind in "biufc" or is_narrow_float(form.dtype)
    return is_number and not is_numpy_only(form.dtype) and 0 < prod(form.shape) < _MOST_ELEMENTS


def is_fusible(fuser: Fuser, primitive: Primitive, result: Form, *operands: Form) -> bool:
    if not all(map(is_storable, (result, *operands))):
        return False
    dtypes = tuple(form.dtype for form in (*operands, result))
    match primitive:
        case ViewOf() | Real() | StopGradient() | Concatenate() | Embed() | SetSlice() | Where():
            return True
        case Einsum() if _is_plain(primitive):
            return primitive.may_be_view or _has_kernels(fuser.backend, primitive, dtypes)
        case Cast() if dtypes[0] == dtypes[1]:
            return True
        case Cast():
            is_checked = primitive.is_checked and result.dtype.kind in "iu"
            is_truth = result.dtype == bool and dtypes[0].kind == "c"
            parts = tuple(np.finfo(x).dtype if x.kind == "c" else x for x in dtypes)
            return fuser.has_loop("cast", parts) and not is_checked and not is_truth
        case Power() if result.dtype.kind in "iu":  # Its exponents have to be checked.
            return False
        case Ufunc() | Erf() | Dequantize():
            return fuser.has_loop(function_of(primitive), dtypes)
        case Reduction() if not fuser.reduces_by_ufunc:
            return primitive.name in ("max", "min") and result.dtype.char in "fd"
        case Reduction() if result.dtype.kind != "c":
            return fuser.has_loop(function_of(primitive), (result.dtype,) * 3)
        case AddSlices():
            return fuser.has_loop(np.add, (result.dtype,) * 3)
    return False


def _is_plain(einsum: Einsum) -> bool:
    terms, output, _ = einsum.subscripts
    held = labels_of(axis for term in terms for axis in term)
    is_dense = len(set(output)) == len(output) and set(output) <= set(held)
    return is_dense and not has_window(einsum.subscripts.axes)


def _has_kernels(backend: Backend, einsum: Einsum, dtypes: Sequence[Any]) -> bool:
    *given, dtype = dtypes
    is_usual = (
        einsum.options.get("backend", "auto") in ("auto", backend.name)
        and not einsum.is_limited
        and not SEMIRINGS[einsum.semiring].takes_no_negatives
        and (len(given) <= 2 or (einsum.path is not None and einsum.options.get("optimize", True)))
        and dtype.kind != "b"
        and backend.storage_dtype(dtype) == dtype
        and all(each == dtype or backend.converts(each, dtype) for each in given)
    )
    if not is_usual:
        return False
    labels, _, steps = paired(einsum)
    sizes = [einsum.subscripts.sizes[label] for label in labels]
    largest = max((prod(sizes[n] for n in step.kept) for step in steps[:-1]), default=0)
    is_countable = all(step.terms(sizes) < _MOST_TERMS for step in steps)
    return is_countable and largest * dtype.itemsize * _LARGEST_SHARE <= backend.capacity


def wanted_orders(graph: Graph) -> dict[int, Order]:
    """The layouts in which values reach an output, or a reshape that merges axes, with no copy."""
    forms = graph.forms
    wanted: dict[int, Order] = {n: range(len(forms[n].shape)) for n in graph.outputs}
    for number, step in reversed(list(enumerate(graph.steps, len(graph.inputs)))):
        primitive, (first, *_), form = step
        order = wanted.get(number)
        if isinstance(primitive, Reshape):
            if primitive.merges(forms[first]) or (
                order is not None and list(order) == sorted(order)
            ):
                wanted.setdefault(first, range(len(forms[first].shape)))
        elif order is not None and isinstance(primitive, Transpose):
            wanted.setdefault(first, [primitive.axes[axis] for axis in order])
        elif order is not None and not isinstance(primitive, Einsum):
            for operand in step.operands:
                if forms[operand].shape == form.shape:
                    wanted.setdefault(operand, order)
    return wanted
