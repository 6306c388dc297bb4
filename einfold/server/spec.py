"""A contraction without its data, and the calls into the library that it stands for."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import inf, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from einfold.api.compile import compile, plan
from einfold.api.contraction import Contraction
from einfold.api.einsum import einsum
from einfold.api.scaled import scaled_einsum
from einfold.engine.factors import dtype_for
from einfold.engine.rescaled import mantissa_dtype
from einfold.engine.sparse.arrays import SparseArray
from einfold.engine.sparse.steps import PAIR_BYTES
from einfold.errors import ArgumentError, LimitError, RequestError
from einfold.executor.backend import Array
from einfold.executor.backends import choose_backend
from einfold.executor.devices import Device, is_cupy, move
from einfold.executor.interruption import look
from einfold.executor.sparse.terms import run_counting
from einfold.options import Options
from einfold.planner.dtypes import DType, result_dtype, working_dtype
from einfold.planner.form import Form
from einfold.planner.parse import Equation
from einfold.planner.passes.progress import most_bytes
from einfold.planner.plan import SavedOrder, effort_of, saved_order
from einfold.schemas.forms import HostTensor, TensorForm, read_form
from einfold.schemas.results import EXPONENT
from einfold.schemas.sparse import SparseForm, for_wire
from einfold.schemas.text import write_json
from einfold.server.settings import Settings

_Value = TypeVar("_Value")
_LONG_MULTIPLY_ADDS, _GPU_SPEEDUP = 2**32, 256
_SLACK_BYTES = 2**21  # So that a plan that needs next to nothing is not refused a few buffers.
_SPARSE_GROWTH = 8  # Of an intermediate that is stored with its indices, as a NaN can require.


class ContractionSpec(NamedTuple):
    """A contraction without its data. It is hashable, so that it keys the cache of costs."""

    equation: str | Equation
    """Text, or the interleaved form."""
    forms: tuple[TensorForm, ...]
    dtype: DType | None
    options: Options
    """The options, with `optimize` from `read_strategy` and a backend that is not `"auto"`."""
    alpha: complex | None = None
    is_scaled: bool = False
    """Whether it is a `scaled_einsum`."""

    @property
    def factors(self) -> dict[str, Any]:
        """As keywords of a call."""
        return {} if self.alpha is None else {"alpha": self.alpha}

    @property
    def sparse_counts(self) -> list[int]:
        """The number of entries of each sparse operand."""
        return [form.entries for form in self.forms if isinstance(form, SparseForm)]

    def promoted(self) -> "ContractionSpec":
        """With the dtype that alpha gives, so that its plan is that of the spec without alpha."""
        if self.alpha is None or not self.forms:
            return self
        dtype = result_dtype([form.dtype for form in self.forms], self.dtype, "unsafe")
        is_fixed = self.dtype is not None
        return self._replace(dtype=dtype_for((self.alpha, 0), dtype, is_fixed, self.options))

    def limited_to(self, nbytes: int) -> "ContractionSpec":
        return self._replace(options=self.options._replace(memory_limit=nbytes))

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
    outputs: tuple[TensorForm, ...]
    """The result, or else a mantissa and its exponent. A sparse one's size is an estimate."""
    slice_count: int


def prepare(spec: ContractionSpec, order: SavedOrder) -> Contraction:
    """What `contract` would run, with its kernels loaded."""
    return _from_forms(compile, spec, optimize=order, order="C")


def _from_forms(function: Callable[..., _Value], spec: ContractionSpec, **changes: Any) -> _Value:
    shapes = [x.placeholder() if isinstance(x, SparseForm) else x.shape for x in spec.forms]
    dtypes = [form.dtype for form in spec.forms if not isinstance(form, SparseForm)]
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
    if spec.is_scaled:
        if spec.sparse_counts:
            raise ArgumentError("a scaled einsum takes no sparse operand")
        dtype = mantissa_dtype([form.dtype for form in spec.forms], spec.dtype, spec.options)
        options = spec.options._replace(casting="unsafe")
        cost = contraction_cost(ContractionSpec(*spec[:2], working_dtype(dtype), options))
        (summed,) = cost.outputs
        peak_bytes = cost.peak_bytes + summed.nbytes * (summed.dtype != dtype)
        return cost._replace(peak_bytes=peak_bytes, outputs=(Form(summed.shape, dtype), EXPONENT))
    made = _from_forms(plan, spec, order="C")
    result = read_form(made.to_dict()["output"])
    if spec.sparse_counts and (entries := made.steps[-1]["entries"]) is not None:
        first = next(form for form in spec.forms if isinstance(form, SparseForm))
        name = first.format if len(result.shape) == 2 else "coo"
        result = SparseForm(result.shape, result.dtype, entries, name)
    alive: dict[int, int] = {}
    held = most = 0
    for step in made.steps[:-1]:
        alive[step["result"]] = step["result_bytes"]
        held += step["result_bytes"]
        most = max(most, held)
        held -= sum(alive.pop(tensor, 0) for tensor in step["inputs"])
    return ContractionCost(
        saved_order(made), effort_of(made), made.peak_bytes, most, (result,), made.slice_count
    )


def is_long(spec: ContractionSpec, cost: ContractionCost) -> bool:
    """Whether it may take seconds."""
    speed = _GPU_SPEEDUP if spec.options.backend == "cuda" else 1
    return cost.multiply_adds >= _LONG_MULTIPLY_ADDS * speed


def with_headroom(
    spec: ContractionSpec, cost: ContractionCost, spare_bytes: int
) -> tuple[ContractionSpec, int]:
    """The spec held to its plan's memory and some of `spare_bytes`, and how many of those.

    A run that reports, saves checkpoints or rescales may store intermediates whole that its plan
    fuses, and may add partial sums. Under a limit the library does so only as far as that allows.
    How many entries of two sparse operands meet is known only once they are read, so they get up
    to half of what is spare.
    """
    most = spec.options.memory_limit or inf
    if counts := spec.sparse_counts:
        joined = prod(filter(None, counts)) * PAIR_BYTES if len(counts) > 1 else 0
        wanted = min(joined + cost.intermediate_bytes * _SPARSE_GROWTH, spare_bytes // 2)
    else:
        wanted = min(cost.intermediate_bytes, most_bytes(cost.peak_bytes))
        wanted += 2 * cost.outputs[0].nbytes
    headroom = int(max(min(wanted, spare_bytes, most - cost.peak_bytes), 0))
    return spec.limited_to(int(min(cost.peak_bytes + headroom + _SLACK_BYTES, most))), headroom


def for_request(
    spec: ContractionSpec, cost: ContractionCost, spare_bytes: int
) -> tuple[ContractionSpec, int]:
    """The spec with which a request runs, and its headroom. The CPU's kernels can be stopped at any
    moment, but the other backends only when they report their progress."""
    reports = spec.options.backend != "cpu" and (cost.slice_count > 1 or is_long(spec, cost))
    if reports:
        spec = spec._replace(options=spec.options._replace(progress=lambda *_: look()))
    needs_headroom = reports or spec.is_scaled or spec.sparse_counts
    return with_headroom(spec, cost, spare_bytes) if needs_headroom else (spec, 0)


def within_work(
    settings: Settings, limit: str, function: Callable[..., _Value], *arguments: Any
) -> _Value:
    """Call a function, and hold the work that its plan only estimated to the setting `limit`."""
    subject = "the products of sparse operands have at least {} multiply-adds"
    return run_counting(lambda total: settings.require(limit, total, subject), function, *arguments)


def device_for(backend: str) -> Device:
    return choose_backend(backend, None, np.dtype(float)).device if backend == "cuda" else None


def contract(
    spec: ContractionSpec, order: SavedOrder, operands: Sequence[Array]
) -> list[HostTensor]:
    """The cost's `outputs`, in the cost's order. The operands may be on the host or the device."""
    device = device_for(spec.options.backend) if spec.options.executor is None else None
    options = spec.options._replace(optimize=order, order="C")._asdict() | spec.factors
    arguments = spec.arguments([on_device(operand, device) for operand in operands])
    if not spec.is_scaled:
        return [on_host(einsum(*arguments, dtype=spec.dtype, **options))]
    mantissa, exponent = scaled_einsum(*arguments, dtype=spec.dtype, **options)
    return [on_host(mantissa), np.array(exponent, EXPONENT.dtype)]


def on_device(tensor: Any, device: Device) -> Any:
    return tensor.moved(device) if isinstance(tensor, SparseArray) else move(tensor, device)


def on_host(result: Any) -> HostTensor:
    if isinstance(result, SparseArray):
        return for_wire(result)
    return np.asarray(move(result, None) if is_cupy(result) else result, order="C")
