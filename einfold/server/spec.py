"""A contraction without its data, and the calls into the library that it stands for."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from einfold.api.compile import compile, plan
from einfold.api.contraction import Contraction
from einfold.api.einsum import einsum
from einfold.engine.budget import unoptimized_limit
from einfold.engine.factors import dtype_for
from einfold.errors import LimitError, OutOfMemoryError, RequestError
from einfold.executor.backend import Array
from einfold.executor.backends import choose_backend
from einfold.executor.devices import Device, is_cupy, move
from einfold.options import Options
from einfold.planner.dtypes import DType, result_dtype
from einfold.planner.form import Form
from einfold.planner.parse import Equation
from einfold.planner.plan import SavedOrder, effort_of, saved_order
from einfold.schemas.forms import HostArray, read_form
from einfold.schemas.text import write_json

_Value = TypeVar("_Value")


class ContractionSpec(NamedTuple):
    """A contraction without its data. It is hashable, so that it keys the cache of costs."""

    equation: str | Equation
    """Text, or the interleaved form."""
    forms: tuple[Form, ...]
    dtype: DType | None
    options: Options
    """The options, with `optimize` from `read_strategy` and a backend that is not `"auto"`."""
    alpha: complex | None = None

    @property
    def factors(self) -> dict[str, Any]:
        """As keywords of a call."""
        return {} if self.alpha is None else {"alpha": self.alpha}

    def promoted(self) -> "ContractionSpec":
        """With the dtype that alpha gives, so that its plan is that of the spec without alpha."""
        if self.alpha is None or not self.forms:
            return self
        dtype = result_dtype([form.dtype for form in self.forms], self.dtype, "unsafe")
        is_fixed = self.dtype is not None
        return self._replace(dtype=dtype_for((self.alpha, 0), dtype, is_fixed, self.options))

    def arguments(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        if isinstance(self.equation, str):
            return (self.equation, *operands)
        return (*chain.from_iterable(zip(operands, self.equation.terms)), self.equation.output)


class ContractionCost(NamedTuple):
    """What admission needs of a plan."""

    order: SavedOrder
    multiply_adds: int
    """The plan's multiply-adds, with an allowance for each chunk of slices."""
    peak_bytes: int
    intermediate_bytes: int
    """The most that the steps' results take up at once, the last apart."""
    result: Form
    slice_count: int


def prepare(spec: ContractionSpec, order: SavedOrder) -> Contraction:
    """What `contract` would run, with its kernels loaded."""
    return _from_forms(compile, spec, optimize=order, order="C")


def _from_forms(function: Callable[..., _Value], spec: ContractionSpec, **changes: Any) -> _Value:
    shapes, dtypes = [form.shape for form in spec.forms], [form.dtype for form in spec.forms]
    options = spec.options._asdict() | changes
    return function(*spec.arguments(shapes), dtypes=dtypes, dtype=spec.dtype, **options)


def plan_as_json(spec: ContractionSpec) -> bytes:
    data = _from_forms(plan, spec).to_dict()
    try:
        return write_json(data).encode()
    except RequestError:
        raise LimitError(
            "the plan's cost has too many digits to write, and is past max_job_multiply_adds",
            "max_job_multiply_adds",
        ) from None


def contraction_cost(spec: ContractionSpec) -> ContractionCost:
    """The cost of `contract`, whose result is row-major, like everything on the wire."""
    made = _from_forms(plan, spec, order="C")
    result = read_form(made.to_dict()["output"])
    array_bytes = sum(form.nbytes for form in (*spec.forms, result))
    if limit := unoptimized_limit(spec.options, made.peak_bytes, array_bytes):
        # A local call slices this by itself, but here the order is saved before the call.
        with suppress(OutOfMemoryError):
            made = _from_forms(plan, spec, order="C", memory_limit=limit)
    alive: dict[int, int] = {}
    held = most = 0
    for step in made.steps[:-1]:
        alive[step["result"]] = step["result_bytes"]
        held += step["result_bytes"]
        most = max(most, held)
        held -= sum(alive.pop(tensor, 0) for tensor in step["inputs"])
    return ContractionCost(
        saved_order(made), effort_of(made), made.peak_bytes, most, result, made.slice_count
    )


def device_for(backend: str) -> Device:
    return choose_backend(backend, None, np.dtype(float)).device if backend == "cuda" else None


def contract(spec: ContractionSpec, order: SavedOrder, operands: Sequence[Array]) -> HostArray:
    """Contract in the order of its cost. The operands may be on the host or the device."""
    device = device_for(spec.options.backend) if spec.options.executor is None else None
    options = spec.options._replace(optimize=order, order="C")._asdict() | spec.factors
    placed = [move(operand, device) for operand in operands]
    return on_host(einsum(*spec.arguments(placed), dtype=spec.dtype, **options))


def on_host(result: Any) -> HostArray:
    return np.asarray(move(result, None) if is_cupy(result) else result, order="C")
