"""Any library's arrays as the plain NumPy or CuPy arrays that the engine takes, or as forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.engine.factors import Factors
from einfold.engine.operands import Kind, as_plain, is_stored, kind_of, read_form, require_plain
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.executor.backend import Array
from einfold.lazy import loading
from einfold.planner.form import Form


def as_array(value: Any, owner: str) -> Array:
    """The elements, in place where they are in memory. It raises if they would lose their meaning,
    such as a mask or units. `owner` is what the error calls the value."""
    if (kind := kind_of(value)) is Kind.DASK:  # Its blocks may have a mask, or be sparse.
        return as_array(value.compute(), owner)
    if kind is not Kind.TORCH:
        return as_plain(value, owner)
    with loading():
        from einfold.adapters.torch.memory import to_array

    return to_array(value)


def as_arrays(operands: Sequence[Any]) -> list[Array]:
    """`as_array` for each operand. One that is given twice is read or computed once."""
    arrays: dict[int, Array] = {}
    for at, x in enumerate(operands):
        if type(x) is not np.ndarray and id(x) not in arrays:
            arrays[id(x)] = as_array(x, f"operand {at}")
    return [arrays.get(id(x), x) for x in operands]


def as_constant(value: Any, owner: str) -> Array:
    """`as_array`, for a value that is kept, and so can get no gradient."""
    if kind_of(value) is Kind.TORCH and value.requires_grad:
        raise ArgumentError(
            f"{owner} requires a gradient, which a constant cannot get; "
            "pass it at each call, or detach() it"
        )
    return as_array(value, owner)


def unread_forms(operands: Sequence[Any]) -> dict[int, Form]:
    """The forms, by position, of the operands that planning must not turn into arrays."""
    return {
        at: read_form(x)
        for at, x in enumerate(operands)
        if kind_of(x) not in (Kind.PLAIN, Kind.SPARSE, Kind.TORCH) or is_stored(x)
    }


def contract_into(
    out: Any, template: Template, arrays: Sequence[Array], factors: Factors | None = None
) -> Any:
    """`template.contract`, whose `out` may also be stored, as an HDF5 dataset is."""
    if out is not None and is_stored(out):
        is_read = factors and factors[1]
        held = np.array(as_plain(out, "out")) if is_read else np.empty(out.shape, out.dtype)
        out[...] = template.contract(arrays, held, factors)
        return out
    if isinstance(out, np.ndarray):
        require_plain(out, "out")
    return template.contract(arrays, out, factors)
